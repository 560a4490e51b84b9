"""`jax-extract demo`"""

from typing import Annotated

import jax
import numpy as np
import typer

import jax_extract as jx
from jax_extract.checkpoints.running.folding import heads_of
from jax_extract.checkpoints.running.target import open_target
from jax_extract.cli import options, terminal
from jax_extract.cli.conclusion import Origin, claim, conclude, of_checkpoint
from jax_extract.results import summary
from jax_extract_models import Stack, SubLayer

_WIDTH = 32
_HEADS = 2
"""The paper's method is told the number of heads."""


def demo(
    transformer: Annotated[
        bool, typer.Option("--transformer", help="Recover a one-layer Transformer.")
    ] = False,
    whole_model: Annotated[
        bool, typer.Option("--whole-model", help="Recover the heads of a three-layer model.")
    ] = False,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="Also save the result here.")
    ] = None,
    device: options.OnDevice = None,
    force: options.Force = False,
    as_json: options.AsJson = False,
) -> None:
    """Recover a small model that ships with jax-extract."""
    if transformer and whole_model:
        raise ValueError("give --transformer or --whole-model, not both")
    place = None if out is None else claim(out, force)
    if place:
        place.rehearse()
    if whole_model:
        with options.on_device(device):
            result, origin = _whole_model()
        return conclude(result, origin, place, as_json)
    name = "transformer" if transformer else "attention"
    path = f"demo:{name}"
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
    return conclude(result, of_checkpoint(target, path), place, as_json)


def _whole_model() -> tuple[jx.Result, Origin]:
    terminal.tell("Querying a random three-layer model through its embeddings and its logits.")
    stack = Stack(
        SubLayer(2, 8, norm="layer"), 3, 64, positions=16, final_norm="layer", vocabulary=50
    )
    params = stack.init(jax.random.key(0), np.ones((1, _WIDTH), "float32"))["params"]
    oracle = jx.Oracle.from_flax(stack, params, width=_WIDTH, readout="all", max_length=4)
    result = jx.extract_heads(oracle, throw=False, progress=True)
    return result, Origin({}, lambda digits: heads_of(stack, params), layers=stack.layers)
