"""Run an export as its user would, and compare its answers with the result's."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import linen

from jax_extract.checkpoints.export import balancing, export_folder
from jax_extract.disk import files
from jax_extract.model.attention import Attention
from jax_extract.model.positions import LONG
from jax_extract.numerics.arithmetic import norm
from jax_extract.numerics.devices import full_precision
from jax_extract_models import OneLayerTransformer, RecoveredAttention

_BATCH = 24  # Enough for an RMS error to within a factor of two, with one output.
_LENGTHS = (2, 9, 40)
_LONGEST = 4100  # Beyond Mistral's window. A batch of longer sequences would take gigabytes.
_SLACK = 10  # An error in the weights moves the answers by up to a few times as much.
_ROUNDING = 1e-11  # Float64's rounding, after it has passed through scores in the thousands.


def require_faithful(folder: Path, model: Any, error: float) -> None:
    """Raise `ValueError` unless the export in `folder` answers as the float64 `model` does.

    Each output is judged against its own spread, on every kind of token in turn. It may differ by
    a small multiple of the relative `error` that each head and the residual term may have.
    """
    allowed = _SLACK * (model.heads + 1) ** 0.5 * error
    variables = export_folder.restore(folder)
    arguments = files.read_json(folder / export_folder.ARGUMENTS)
    has_skip = (folder / export_folder.SKIP).exists()
    skip = np.load(folder / export_folder.SKIP) if has_skip else np.zeros((model.width, 1))
    forward = jax.jit(lambda variables, X: _last_answers(model, arguments, variables, X))

    rng = np.random.default_rng(0)
    for transform in _token_transforms(model):
        found, wanted = [], []
        for length in _lengths(model):
            X = rng.standard_normal((_BATCH, length, model.width)) @ transform
            with full_precision():
                found.append(np.asarray(forward(variables, X)) + X[:, -1] @ skip)
            wanted.append(model(X).reshape(_BATCH, -1))
        mismatch = _mismatch(np.concatenate(found), np.concatenate(wanted))
        if not mismatch <= allowed:
            raise ValueError(
                f"the export was read back, and its answers are {mismatch:.1e} from the result's, "
                f"where {allowed:.1e} is allowed; it was not kept"
            )


def _last_answers(model: Any, arguments: dict[str, Any], variables: Any, X: jax.Array) -> Any:
    """Return the Flax module's outputs [batch, outputs] at the last position."""
    if isinstance(model, Attention) and model.is_bare:
        module = linen.MultiHeadDotProductAttention(**arguments)
        answers: Any = module.apply(variables, X[:, -1:], X)
    elif isinstance(model, Attention):
        answers = RecoveredAttention(**arguments, last_only=True).apply(variables, X)
    else:
        answers = OneLayerTransformer(**arguments).apply(variables, X)
    return answers.reshape(len(X), -1)


def _lengths(model: Any) -> tuple[int, ...]:
    """Return the lengths to try. With positions, the last is beyond the table and the window."""
    if not model.positions:
        return _LENGTHS
    positions = model.filled_positions
    longest = 2 + max(LONG, positions.window or 0, positions.table.shape[1])
    return (*_LENGTHS[:-1], min(longest, _LONGEST))


def _token_transforms(model: Any) -> Iterator[np.ndarray]:
    """Yield matrices that turn standard normal tokens into each kind of token to try."""
    if model.normalisation:  # The norm sets the units itself. Its ε shows on small tokens.
        yield np.eye(model.width)
        yield np.eye(model.width) * (model.normalisation.epsilon or 1.0) ** 0.5
        return
    biases = model.attention.w
    for size in balancing.token_sizes(model.attention):
        scaled = biases * size
        largest = max(map(norm, scaled), default=0.0)
        yield np.diag(size) / max(largest, 1.0)
        # A large w hides W, except on tokens to which it gives no score.
        if largest > 1 and np.linalg.matrix_rank(scaled) < model.width:
            yield (np.eye(model.width) - np.linalg.pinv(scaled) @ scaled) * size


def _mismatch(found: np.ndarray, wanted: np.ndarray) -> float:
    """Return the worst output's RMS error beyond rounding, relative to that output's spread."""
    errors = np.sqrt(np.mean((found - wanted) ** 2, axis=0))
    errors = np.maximum(errors - _ROUNDING * abs(wanted).max(axis=0), 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(np.where(errors == 0, 0, errors / wanted.std(axis=0)).max())
