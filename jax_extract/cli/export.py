"""`jax-extract export`"""

from typing import Annotated

import typer

import jax_extract as jx
from jax_extract.checkpoints.files.assumptions import from_flags
from jax_extract.cli import every_layer, options, terminal
from jax_extract.disk import files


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
    unconfirmed: Annotated[
        bool,
        typer.Option(
            "--unconfirmed", help="Export a model that fits the answers but was not confirmed."
        ),
    ] = False,
) -> None:
    """Write a recovered model as an Orbax checkpoint for Flax, or into a copy of your own."""
    several = every_layer.results_in(files.absolute(folder), unconfirmed=True)
    if several and into is None:
        raise ValueError(f"{folder} holds a result for each layer; name one, or give --into")
    # With no recovered layer, the unconfirmed ones go on to be refused with the remedy.
    chosen = [each for each in several if each.ok or unconfirmed] or several or [jx.load(folder)]
    if files.is_inside(files.absolute(folder), files.absolute(out)):
        raise ValueError(f"--out {out} holds the result itself; choose a folder apart from it")
    written = jx.export(
        chosen if several else chosen[0],
        out,
        force=force,
        into=into,
        layer=layer,
        assume=from_flags(assume),
        unconfirmed=unconfirmed,
    )
    if several:
        kept = "neither recovered nor unconfirmed" if unconfirmed else "not recovered"
        terminal.tell(f"Layers that were {kept} stay as they are.")
    if len(chosen) < len(several):
        terminal.tell("So do unconfirmed layers; give --unconfirmed to replace them too.")
    arguments = ", ".join(f"{name}={value!r}" for name, value in written.arguments.items())
    rows = [("Checkpoint", str(written.folder))]
    rows += [] if into else [("Module", f"{written.module}({arguments})")]
    for name, error in written.errors.items():
        rows.append(("Replaced", f"{name}, within {error:.1e} of its result"))
    if written.skip:
        rows.append(
            ("Residual term", f"not part of that module: add X @ skip, from {written.skip}")
        )
    doubtful = [each for each in chosen if not each.ok]
    for result in doubtful:
        name = result.source.get("layer", "the model")
        rows.append(("Unconfirmed", f"{name} fits the answers, but may be wrong"))
    terminal.show_facts("Exported, but unconfirmed" if doubtful else "Exported", True, rows)
