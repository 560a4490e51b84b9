"""A layer's Q, K, V and O with its norm's gain and shift folded in, and the way back."""

from typing import NamedTuple

import numpy as np

from jax_extract.checkpoints.export.balancing import reciprocal
from jax_extract.checkpoints.layouts.storage import Weights
from jax_extract.checkpoints.running.target import Target

_SMALLEST_CONSTANT = 1e-2
"""Under this, rounding the enlarged kernel to bfloat16 would cost more than the bias is worth."""


class Factors(NamedTuple):
    """Weights that act on (n, 1) for a normalised token n, so that each bias is a last row.

    Attributes:
        queries: [heads, width + 1, key size], with the scale of the scores in them.
        keys: [key heads, width + 1, key size].
        values: [key heads, width + 1, value size].
        out: [heads, value size, outputs].
    """

    queries: np.ndarray
    keys: np.ndarray
    values: np.ndarray
    out: np.ndarray


def factors_of(target: Target) -> Factors:
    """Return the factors that the target's checkpoint holds."""
    weights = target.layer.storage.read()
    gain, shift = _gain_and_shift(target)

    def folded(part: str) -> np.ndarray:
        kernel = weights[part]["kernel"].swapaxes(0, 1)
        bias = weights[part].get("bias", 0.0) + shift @ kernel
        return np.append(kernel * gain[:, None], bias[:, None], axis=1)

    queries = folded("query") / target.layer.storage.shape.key_size**0.5
    return Factors(queries, folded("key"), folded("value"), weights["out"]["kernel"])


def weights_of(factors: Factors, offset: np.ndarray, target: Target) -> Weights:
    """Return weights for the target's layer that have these factors, and this constant output."""
    storage = target.layer.storage
    gain, shift = _gain_and_shift(target)

    def unfolded(factor: np.ndarray) -> dict[str, np.ndarray]:
        kernel = factor[:, :-1] * reciprocal(gain)[:, None]
        return {"kernel": kernel.swapaxes(0, 1), "bias": factor[:, -1] - shift @ kernel}

    value = unfolded(factors.values)
    groups, _, size = factors.values.shape
    outputs = storage.shape.outputs
    through = factors.out.reshape(groups, -1, size, outputs).sum(axis=1).reshape(-1, outputs)
    rest = np.ravel(offset) - factors.values[:, -1].ravel() @ through
    # Either of the output's bias and the values' can hold the offset. A layout may have only one.
    if not storage.has_bias("out"):
        value["bias"] += np.linalg.lstsq(through.T, rest)[0].reshape(groups, size)
    elif not storage.has_bias("value"):
        rest += value["bias"].ravel() @ through
        value["bias"] = np.zeros_like(value["bias"])
    weights = {
        "query": unfolded(factors.queries * storage.shape.key_size**0.5),
        "key": unfolded(factors.keys),
        "value": value,
    }
    for part, arrays in weights.items():
        if not storage.has_bias(part):
            arrays["kernel"] = _with_bias_from_shift(arrays, gain, shift)
    return weights | {"out": {"kernel": factors.out, "bias": rest}}


def _with_bias_from_shift(
    projection: dict[str, np.ndarray], gain: np.ndarray, shift: np.ndarray
) -> np.ndarray:
    """Return a kernel that gives the projection's bias too, if a LayerNorm's shift allows that.

    The norm's output y has Σ y/gain = Σ shift/gain for every token, since tokens are centred. So
    the direction 1/gain reads a constant, which can stand in for a bias that the layout lacks.
    """
    direction = reciprocal(gain)
    constant = shift @ direction
    if abs(constant) < _SMALLEST_CONSTANT:
        return projection["kernel"]
    return projection["kernel"] + direction[:, None, None] * projection["bias"] / constant


def _gain_and_shift(target: Target) -> tuple[np.ndarray, np.ndarray]:
    norm = target.norm.params if target.norm else {}
    width = target.layer.width
    return norm.get("scale", np.ones(width)), norm.get("bias", np.zeros(width))
