"""Compares a saved result with the checkpoint that it came from, by answers and by weights.

The checkpoint's layer is run in mpmath, so that its own rounding plays no part.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from jax_extract.checking.probes import informative_sizes
from jax_extract.checkpoints.files.locate import Checkpoint
from jax_extract.checkpoints.layouts.catalogue import catalogue
from jax_extract.checkpoints.running.stacks import WHOLE_SCOPES, StackTarget, stack_of
from jax_extract.checkpoints.running.target import Target, target_of
from jax_extract.common import limits
from jax_extract.extraction import check
from jax_extract.model import canonical, comparison
from jax_extract.model.heads import Heads
from jax_extract.model.stack import Stack
from jax_extract.model.transformer import Transformer
from jax_extract.numerics.arithmetic import precision, rms
from jax_extract.oracle import Oracle
from jax_extract.results.result import Result
from jax_extract.results.truth import judged_length

_LENGTHS = (1, 2, 3, 8)  # Short, since mpmath is slow. The weights are compared at every distance.
_BATCH = 6  # The queries at each length.
_SLACK = 100  # A result further off than this many times its own estimate is of other weights.
_FLOAT64_ERROR = 1e-12  # What rounding can come to through the layers of a model.


@dataclasses.dataclass(frozen=True)
class Verification:
    """How well a result agrees with a checkpoint.

    Attributes:
        ok: Whether both the answers and the weights agree.
        residual: On fresh queries, RMS error ÷ RMS of the answers about their mean.
        error: The error against the weights, as `compare` has it. For a replica, the check's.
        allowed: The largest such error that the result's own estimate and tolerance allow.
        queries: The number of fresh queries.
        digits: The precision at which they were answered.
    """

    ok: bool
    residual: float
    error: float
    allowed: float
    queries: int
    digits: int


def verify_result(
    result: Result, checkpoint: Checkpoint, layer: str | None = None, digits: int | None = None
) -> Verification:
    """Compares a result with a checkpoint.

    Args:
        result: The result of one layer, the heads of a whole model, or a replica.
        layer: The layer to compare with. By default, the one that the result came from.
        digits: The precision of the fresh queries. By default, 20 digits beyond the result's.
    """
    model = result.model
    if isinstance(model, Stack):
        return _verify_replica(result, checkpoint, layer)
    if not hasattr(model, "heads"):
        raise ValueError(f"the result holds no model of one layer to verify ({result.status})")
    target = _same_target(result, checkpoint, layer)
    truth = target.truth(model.digits)
    if truth.width != model.width:
        raise ValueError(f"the result has width {model.width} and the layer {truth.width}")
    if isinstance(target, StackTarget):
        # Heads from a whole model answer no query of it, so they run beside its own, in float64.
        digits = 16
        oracle: Any = truth
    else:
        digits = min((model.digits or 16) + 20, limits.MAX_DIGITS) if digits is None else digits
        oracle = Oracle.of(target.black_box(digits=digits))

    length = judged_length(result)
    rng = np.random.default_rng([result.seed, 1])
    # Each query has tokens of a size at which some head is neither even nor saturated.
    sizes = informative_sizes(canonical.in_floats(truth.attention), 1.0)
    sizes = np.sqrt(sizes.prod(axis=1)) if len(sizes) else np.ones(1)
    shapes = [(_BATCH, each, model.width) for each in _LENGTHS if each <= length]
    batches = [rng.choice(sizes, (_BATCH, 1, 1)) * rng.standard_normal(shape) for shape in shapes]
    with precision(digits):
        observed = np.concatenate([oracle(X) for X in batches])
        predicted = np.concatenate([model(X) for X in batches])
        residual = float(rms(observed - predicted) / (rms(observed - observed.mean(axis=0)) or 1))
    error = comparison.compare(model, truth, length=length)
    rounding = 10.0 ** -min(digits, model.digits or 15, 300)  # A float ends near 1e-308.
    explained = _SLACK * max(result.error_estimate, rounding)
    allowed = min(result.tolerance, explained)
    ok = error <= allowed and residual <= explained
    return Verification(ok, residual, error, allowed, len(observed), digits)


def _verify_replica(result: Result, checkpoint: Checkpoint, layer: str | None) -> Verification:
    """Puts a replica through the check again, against the checkpoint as Flax runs it in float64."""
    scope = result.source.get("scope")
    if scope not in WHOLE_SCOPES:
        scope = "model" if result.model.final_norm or len(result.model.blocks) > 1 else "block"
    if scope == "block" and layer is None:
        layer = catalogue(checkpoint).same_as(result.source.get("layer"))
    box = stack_of(checkpoint, layer, scope).black_box()
    oracle = Oracle.of(box, max_length=min(judged_length(result), box.max_length or math.inf))
    allowed = min(result.tolerance, _SLACK * max(result.known_error, _FLOAT64_ERROR))
    found = check(result.model, oracle, seed=result.seed + 1, tolerance=allowed)
    figures = found.residual, found.error_estimate, allowed, found.check_queries
    return Verification(found.ok, *figures, digits=16)


def _same_target(result: Result, checkpoint: Checkpoint, layer: str | None) -> Target | StackTarget:
    """Opens a layer with the scope and the readout that the result was extracted with."""
    model = result.model
    layers = catalogue(checkpoint)
    layer = layers.same_as(result.source.get("layer")) if layer is None else layer
    if isinstance(model, Heads):
        scope = result.source.get("scope", "block" if layer else "model")
        return stack_of(checkpoint, layer, "model" if scope == "model" else "block")
    scope = result.source.get("scope")
    if scope not in ("normed", "sublayer"):
        scope = "normed" if model.norm else "attention"
        scope = "sublayer" if model.attention.output_norm else scope
    readout = "all" if model.attention.outputs else result.readout
    transformer = isinstance(model, Transformer)
    return target_of(checkpoint, layers.choose(layer), readout, result.seed, transformer, scope)
