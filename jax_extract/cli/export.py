"""`jax-extract export`"""

from typing import Annotated

import typer

import jax_extract as jx
from jax_extract import files
from jax_extract.checkpoints.assumptions import from_flags
from jax_extract.cli import every_layer, options, terminal


def export(
    folder: options.ResultFolder,
    out: Annotated[str, typer.Option(metavar="CHECKPOINT", help="The folder to write.")],
    into: Annotated[
        str | None,
        typer.Option(
            metavar="PATH", help="Write a copy of this checkpoint, with the result in it."
        ),
    ] = None,
    layer: Annotated[
        str | None, typer.Option(help="With --into. By default, the layer that was extracted.")
    ] = None,
    assume: options.Assume = None,
    force: options.Force = False,
) -> None:
    """Write a recovered model as an Orbax checkpoint for Flax, or into a copy of your own."""
    if several := every_layer.results_in(files.absolute(folder)):
        if into is None:
            raise ValueError(f"{folder} holds a result for each layer; name one, or give --into")
        terminal.tell("Layers that were not recovered stay as they are.")
    result = several or jx.load(folder)
    if files.is_inside(files.absolute(folder), files.absolute(out)):
        raise ValueError(f"--out {out} holds the result itself; choose a folder apart from it")
    written = jx.export(result, out, force=force, into=into, layer=layer, assume=from_flags(assume))
    arguments = ", ".join(f"{name}={value!r}" for name, value in written.arguments.items())
    rows = [("Checkpoint", str(written.folder))]
    rows += [] if into else [("Module", f"{written.module}({arguments})")]
    for name, error in written.errors.items():
        rows.append(("Replaced", f"{name}, within {error:.1e} of its result"))
    if written.skip:
        rows.append(
            ("Residual term", f"not part of that module: add X @ skip, from {written.skip}")
        )
    terminal.show_facts("Exported", True, rows)
