"""Compare a saved result with the checkpoint that it came from."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_extract.checking.probes import informative_sizes
from jax_extract.checkpoints.files.locate import checkpoint_of
from jax_extract.checkpoints.layouts.catalogue import catalogue
from jax_extract.checkpoints.running.stacks import StackTarget, stack_of
from jax_extract.checkpoints.running.target import Target, target_of
from jax_extract.common import limits
from jax_extract.disk.files import PathLike
from jax_extract.model import canonical, comparison
from jax_extract.model.heads import Heads
from jax_extract.model.transformer import Transformer
from jax_extract.numerics import arithmetic
from jax_extract.numerics.arithmetic import rms
from jax_extract.oracle import Oracle
from jax_extract.results.result import Result
from jax_extract.results.truth import judged_length

_LENGTHS = (1, 2, 3, 8)
_QUERIES_A_LENGTH = 6
_SLACK = 100
"""A result further off than this many times its own estimate came from other weights."""


@dataclasses.dataclass(frozen=True)
class Verification:
    ok: bool
    residual: float
    error: float
    allowed: float
    queries: int
    digits: int


def verify_result(
    result: Result,
    path: PathLike,
    *,
    layer: str | None,
    step: int | None,
    digits: int | None,
    assume: Mapping[str, Any],
) -> Verification:
    model = result.model
    if model is None:
        raise ValueError(f"the result holds no model to verify ({result.status})")
    if digits is None:
        digits = min((model.digits or 16) + 20, limits.MAX_DIGITS)
    target = _reopen(result, path, layer, step, assume)
    if (truth := target.truth(model.digits)).width != model.width:
        raise ValueError(f"the result has width {model.width} and the layer {truth.width}")
    # Heads from a whole model answer no query of it, so they are run beside its own heads.
    whole = isinstance(target, StackTarget)
    oracle, digits = (truth, 16) if whole else (Oracle.of(target.black_box(digits=digits)), digits)

    rng = np.random.default_rng([result.seed, 1])
    sizes = informative_sizes(canonical.in_floats(truth.attention), 1.0)
    sizes = np.sqrt(sizes.prod(axis=1)) if len(sizes) else np.ones(1)
    batches = [
        rng.choice(sizes, (_QUERIES_A_LENGTH, 1, 1))
        * rng.standard_normal((_QUERIES_A_LENGTH, n, model.width))
        for n in _LENGTHS
        if n <= judged_length(result)
    ]
    with arithmetic.precision(digits):
        observed = np.concatenate([oracle(X) for X in batches])
        predicted = np.concatenate([model(X) for X in batches])
        residual = float(rms(observed - predicted) / (rms(observed - observed.mean(axis=0)) or 1))
    error = comparison.compare(model, truth, length=judged_length(result))
    rounding = 10.0 ** -min(digits, model.digits or 15, 300)
    explained = _SLACK * max(result.error_estimate, rounding)
    allowed = min(result.settings["tolerance"] or limits.DEFAULT_TOLERANCE, explained)
    ok = error <= allowed and residual <= explained
    return Verification(ok, residual, error, allowed, len(observed), digits)


def _reopen(
    result: Result, path: PathLike, layer: str | None, step: int | None, assume: Mapping[str, Any]
) -> Target | StackTarget:
    """The same layer, step and readout as before."""
    checkpoint = checkpoint_of(result.source, path, step, assume)
    found, transformer = catalogue(checkpoint), isinstance(result.model, Transformer)
    readout = "all" if result.model.attention.outputs else result.readout
    layer = found.same_as(result.source.get("layer")) if layer is None else layer
    if isinstance(result.model, Heads):
        whole = result.source.get("scope", "block" if layer else "model")
        return stack_of(checkpoint, layer, "model" if whole == "model" else "block")
    scope = "normed" if result.model.norm or result.source.get("scope") == "normed" else "attention"
    return target_of(checkpoint, found.choose(layer), readout, result.seed, transformer, scope)
