"""Runs an export in Flax, as its user would, and compares its answers with the result's."""

import functools
import pkgutil
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax import linen

from jax_extract.checkpoints.export.modules import FlaxModel
from jax_extract.model.norm import SMALLEST_SQUARE
from jax_extract.model.positions import LONG
from jax_extract.model.stack import Stack
from jax_extract.numerics.arithmetic import norm
from jax_extract.numerics.devices import full_precision
from jax_extract.results.balancing import token_sizes

_BATCH = 24  # Enough for an RMS error to within a factor of two, with one output.
_LENGTHS = (2, 9, 40)  # With positions, the last gives way to one beyond the table and the window.
_LONGEST = 4100  # Beyond Mistral's window. A batch of longer sequences would take gigabytes.
_SLACK = 10  # An error in the weights moves the answers by up to a few times as much.
_ROUNDING = 1e-11  # Float64's rounding, after it has passed through scores in the thousands.


def require_same_answers(flax: FlaxModel, model: Any, noise: float) -> None:
    """Raises `ValueError` unless the Flax model answers as the float64 `model` does.

    Each output is judged against its own spread, on every kind of token in turn. It may differ by
    a small multiple of the relative `noise` that each head and the residual term may have.
    """
    module = pkgutil.resolve_name(flax.module)(**flax.arguments)
    skip = np.zeros((model.width, 1)) if flax.skip is None else flax.skip
    lengths = list(_LENGTHS)
    if isinstance(model, Stack):  # Nothing was dropped, but rounding grows from layer to layer.
        allowed = _ROUNDING**0.5
        lengths = [min(_LENGTHS[1], model.longest)]
    else:
        allowed = _SLACK * (model.heads + 1) ** 0.5 * noise
    if getattr(model, "positions", None):
        farthest = max(LONG, model.positions.window or 0, model.filled_positions.table.shape[1])
        lengths[-1] = min(farthest + 2, _LONGEST)
    rng = np.random.default_rng(0)
    for transform in _token_transforms(model):
        batches = [rng.standard_normal((_BATCH, n, model.width)) @ transform for n in lengths]
        with full_precision():
            found = np.vstack([_last(module, flax.params, X) for X in batches])
        found += np.vstack([X[:, -1] for X in batches]) @ skip
        mismatch = _mismatch(found, np.vstack([model(X).reshape(_BATCH, -1) for X in batches]))
        if not mismatch <= allowed:
            raise ValueError(
                f"the export was read back, and its answers are {mismatch:.1e} from the result's, "
                f"where {allowed:.1e} is allowed; it was not kept"
            )


@functools.partial(jax.jit, static_argnames="module")
def _last(module: Any, params: Any, X: jax.Array) -> jax.Array:
    """Returns the module's outputs [batch, outputs] at the last position, computing no others."""
    queries = [X[:, -1:]] if isinstance(module, linen.MultiHeadDotProductAttention) else []
    module = module.clone(last_only=True) if hasattr(module, "last_only") else module
    found = module.apply({"params": params}, *queries, X)
    return (found[:, -1] if found.ndim == 3 else found).reshape(len(X), -1)


def _token_transforms(model: Any) -> Iterator[np.ndarray]:
    """Yields matrices that turn standard normal tokens into each kind of token to try."""
    if isinstance(model, Stack):
        yield from (size * np.eye(model.width) for size in (1, SMALLEST_SQUARE**0.5))
        return
    if model.normalisation:  # The norm sets the units itself. Its ε shows on small tokens.
        yield np.eye(model.width)
        yield np.eye(model.width) * (model.normalisation.epsilon or 1.0) ** 0.5
        return
    for size in token_sizes(model.attention):
        biases = model.attention.w * size
        largest = max(map(norm, biases), default=0.0)
        yield np.diag(size) / max(largest, 1.0)
        # A large w hides W, except on tokens to which it gives no score.
        if largest > 1 and np.linalg.matrix_rank(biases) < model.width:
            yield (np.eye(model.width) - np.linalg.pinv(biases) @ biases) * size


def _mismatch(found: np.ndarray, wanted: np.ndarray) -> float:
    """Returns the worst output's RMS error beyond rounding, relative to that output's spread."""
    errors = np.sqrt(np.mean((found - wanted) ** 2, axis=0))
    errors = np.maximum(errors - _ROUNDING * abs(wanted).max(axis=0), 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(np.where(errors == 0, 0, errors / wanted.std(axis=0)).max())
