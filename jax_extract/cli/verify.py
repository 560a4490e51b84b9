"""`jax-extract verify`"""

from typing import Annotated

import typer

import jax_extract as jx
from jax_extract.checkpoints.files.assumptions import from_flags
from jax_extract.cli import options, terminal
from jax_extract.verification import verify_result


def verify(
    folder: options.ResultFolder,
    path: options.CheckpointPath,
    digits: Annotated[
        int | None, typer.Option(help="mpmath's precision. By default, 20 more than the result's.")
    ] = None,
    layer: Annotated[
        str | None, typer.Option(help="By default, the layer that was extracted.")
    ] = None,
    step: Annotated[
        int | None, typer.Option(help="By default, the step that was extracted.")
    ] = None,
    assume: options.Assume = None,
    as_json: options.AsJson = False,
) -> None:
    """Compare a result with its checkpoint, on fresh queries in mpmath and weight by weight."""
    found = verify_result(
        jx.load(folder), path, layer=layer, step=step, digits=digits, assume=from_flags(assume)
    )
    rows = [
        ("Fresh queries", f"{found.queries} at {found.digits} digits, off by {found.residual:.1e}"),
        ("Error against the weights", f"{found.error:.1e}"),
        ("Allowed", f"{found.allowed:.1e}"),
    ]
    headline = f"The result {'agrees' if found.ok else 'does not agree'} with the checkpoint"
    terminal.show_facts(headline, found.ok, rows, stderr=as_json)
    if as_json:
        terminal.show_json(vars(found))
    raise typer.Exit(0 if found.ok else 1)
