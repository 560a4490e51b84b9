"""`jax-extract demo`"""

from importlib import resources
from typing import Annotated

import typer

import jax_extract as jx
from jax_extract.checkpoints.target import open_target
from jax_extract.cli import options, terminal
from jax_extract.cli.conclusion import claim, conclude, of_checkpoint
from jax_extract.results import summary

_HEADS = 2
"""The paper's method is told the number of heads."""


def demo(
    transformer: Annotated[
        bool, typer.Option("--transformer", help="Recover a one-layer Transformer.")
    ] = False,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="Also save the result here.")
    ] = None,
    device: options.OnDevice = None,
    force: options.Force = False,
    as_json: options.AsJson = False,
) -> None:
    """Recover a small trained model that ships with jax-extract."""
    place = None if out is None else claim(out, force)
    if place:
        place.rehearse()
    name = "transformer" if transformer else "attention"
    path = str(resources.files("jax_extract_models") / "checkpoints" / name)
    with options.on_device(device):
        target = open_target(path, transformer=transformer)
        terminal.tell(f"Querying the demo's {name} model, trained on in-context regression.")
        if transformer:
            result = jx.extract_transformer(target.black_box(), throw=False, progress=True)
        else:
            if not as_json:
                method = jx.Interpolation(heads=_HEADS, affine=None)
                exact = jx.extract(target.black_box(digits=60), method, throw=False, progress=True)
                error = exact.model and jx.compare(exact.model, target.truth(60))
                headline = f"The paper's method, at 60 digits. {summary.headline(exact)}"
                terminal.show_facts(headline, exact.ok, summary.facts(exact, error))
                terminal.tell("Now from float64 answers, with no hints.")
            result = jx.extract(target.black_box(), throw=False, progress=True)
    conclude(result, of_checkpoint(target, path), place, as_json)
