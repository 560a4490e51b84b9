"""How far a replica is from a true model whose weights are known.

Many weights give one function, so the two are compared by what they compute: as a whole, and one
sub-layer at a time on the true model's own residual stream.
"""

import math

import numpy as np

from jax_extract.checking.replica import check_replica
from jax_extract.engine.blackbox import from_batched
from jax_extract.engine.meter import Meter
from jax_extract.engine.view import View
from jax_extract.model.base import Model
from jax_extract.model.stack import Stack
from jax_extract.numerics.arithmetic import rms
from jax_extract.numerics.significance import TINY

_SIZES = (0.03, 1.0)  # Of a token's entries: that of trained embeddings, and that of a norm's.
_LENGTH = 16
_COUNT = 32  # Sequences. With every output of each, that gives an RMS to a few percent.


def function_error(model: Stack, truth: Stack, length: int) -> float:
    """Returns the RMS error of the answers as a share of their spread, at the worse token size."""
    if (model.width, model.outputs) != (truth.width, truth.outputs):
        raise ValueError("the models differ in width or outputs")
    batches = _batches(truth.width, min(length, model.longest, truth.longest))
    return max(_share(model(X), truth(X)) for X in batches)


def passes_the_check(model: Stack, truth: Stack, length: int, tolerance: float) -> bool:
    """Whether a replica has the true parts, and holds wherever the true model itself is asked."""
    if shape_of(model) != shape_of(truth):
        return False
    box = from_batched(truth, truth.width, "float64", truth.outputs)
    rng = np.random.default_rng(0)
    _, failure = check_replica(View.of(Meter(box)), model, [], tolerance, length, rng)
    return not failure


def errors_by_block(model: Stack, truth: Stack, length: int) -> list[list[float]]:
    """Returns the error of each block's attention and MLP, or none if the blocks do not match."""
    if shape_of(model) != shape_of(truth):
        return []
    X, _ = _batches(truth.width, min(length, truth.longest))
    if truth.position_embeddings is not None:
        X = X + truth.position_embeddings[: X.shape[1]]

    def error(found: Model | None, wanted: Model | None, X: np.ndarray) -> float:
        if not (found and wanted):
            return 0.0
        # The two may share a constant differently, and under LayerNorm a token's mean is idle.
        answers = (part(X) - part(X).mean(axis=0) for part in (found, wanted))
        return _share(*(each - each.mean(axis=1, keepdims=True) for each in answers))

    errors = []
    for found, wanted in zip(model.blocks, truth.blocks, strict=True):
        of_heads = error(found.attention, wanted.attention, X)
        read = X
        if wanted.attention and not wanted.parallel:
            read = X + wanted.attention.every_position(X)
        errors.append([of_heads, error(found.mlp, wanted.mlp, read)])
        X = wanted.every_position(X)
    return errors


def shape_of(model: Stack) -> list[tuple[int, int]]:
    """Returns the number of heads and of units in each block."""
    parts = ((block.attention, block.mlp) for block in model.blocks)
    return [(heads.heads if heads else 0, mlp.units if mlp else 0) for heads, mlp in parts]


def _batches(width: int, length: int) -> list[np.ndarray]:
    X = np.random.default_rng(0).standard_normal((_COUNT, min(length, _LENGTH), width))
    return [size * X for size in _SIZES]


def _share(found: np.ndarray, wanted: np.ndarray) -> float:
    error = rms(found - wanted) / (rms(wanted - wanted.mean(axis=0)) + TINY)
    return math.inf if math.isnan(error) else error
