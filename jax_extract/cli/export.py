"""`jax-extract export`"""

from typing import Annotated

import typer

import jax_extract as jx
from jax_extract import files
from jax_extract.cli import options, terminal


def export(
    folder: options.ResultFolder,
    out: Annotated[str, typer.Option(metavar="CHECKPOINT", help="The folder to write.")],
    force: options.Force = False,
) -> None:
    """Write a recovered model as an Orbax checkpoint for Flax."""
    result = jx.load(folder)
    if files.is_inside(files.absolute(folder), files.absolute(out)):
        raise ValueError(f"--out {out} holds the result itself; choose a folder apart from it")
    written = jx.export(result, out, force=force)
    arguments = ", ".join(f"{name}={value!r}" for name, value in written.arguments.items())
    rows = [("Checkpoint", str(written.folder)), ("Module", f"{written.module}({arguments})")]
    if written.skip:
        rows.append(
            ("Residual term", f"not part of that module: add X @ skip, from {written.skip}")
        )
    terminal.show_facts("Exported", True, rows)
