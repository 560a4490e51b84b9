"""`jax-extract demo`"""

from typing import Annotated, Any

import jax
import numpy as np

import jax_extract as jx
from jax_extract.checkpoints.running.folding import heads_of, replica_of
from jax_extract.checkpoints.running.target import Target, open_target
from jax_extract.cli import options, terminal
from jax_extract.cli.conclusion import Origin, claim, conclude, origin_of
from jax_extract.results import summary
from jax_extract_models import Stack, SubLayer

_DIGITS = 60  # Ample for the paper's method on two heads.
_WIDTH = 32  # Of the whole model: room for its six heads, and a few seconds' work.


def demo(
    running: options.Running,
    transformer: Annotated[bool, "Recover a one-layer Transformer."] = False,
    whole_model: Annotated[bool, "Recover the heads of a three-layer model."] = False,
    replica: Annotated[bool, "Recover all of a two-layer model, as a model that runs."] = False,
    out: Annotated[str | None, "Also save the result here.", "DIR"] = None,
    force: options.Force = False,
    json: options.Json = False,
) -> int:
    """Recover a small model that ships with jax-extract."""
    if transformer + whole_model + replica > 1:
        raise ValueError("give just one of --transformer, --whole-model and --replica")
    place = None if out is None else claim(out, force)
    with running.on_device():
        if whole_model or replica:
            layers = 2 if replica else 3
            terminal.tell(f"Querying {layers} random layers through their embeddings and logits.")
            box, origin = _whole_model(layers)
            extract: Any = jx.extract_replica if replica else jx.extract_heads
        else:
            name = "transformer" if transformer else "attention"
            terminal.tell(f"Querying the demo's {name} model, trained on in-context regression.")
            target = open_target(f"demo:{name}", transformer=transformer)
            if not (transformer or json):
                _show_the_papers_method(target, progress=not running.quiet)
            box = jx.Oracle.of(target.black_box())
            origin = origin_of(target, f"demo:{name}")
            extract = jx.extract_transformer if transformer else jx.extract
        result = extract(box, throw=False, progress=not running.quiet)
    return conclude(result, origin, place, json)


def _show_the_papers_method(target: Target, progress: bool) -> None:
    """Recovers the layer as the paper does: from very precise answers, told the number of heads."""
    method = jx.Interpolation(heads=target.layer.heads, affine=None)
    result = jx.extract(target.black_box(digits=_DIGITS), method, throw=False, progress=progress)
    error = result.model and jx.compare(result.model, target.truth(_DIGITS))
    headline = f"The paper's method, at {_DIGITS} digits. {summary.headline(result)}"
    terminal.show_facts(headline, result.ok, summary.facts(result, error))
    terminal.tell("Now from float64 answers, with no hints.")


def _whole_model(layers: int) -> tuple[jx.Oracle, Origin]:
    attention = SubLayer(2, 8, norm="layer")
    stack = Stack(attention, layers, units=64, positions=16, final_norm="layer", vocabulary=50)
    params = stack.init(jax.random.key(0), np.ones((1, _WIDTH), "float32"))["params"]
    oracle = jx.Oracle.from_flax(stack, params, width=_WIDTH, readout="all", max_length=4)
    heads, whole = heads_of(stack, params), replica_of(stack, params)
    return oracle, Origin({}, lambda digits: heads, layers=layers, true_replica=lambda: whole)
