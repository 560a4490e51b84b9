"""A layer's Q, K, V and O in one form, between a recovered model and the arrays of a checkpoint.

A head's [W | w] is K·Qᵀ and its v is V·O. A norm's gain and shift are folded into the factors,
so that they act on the same normalised tokens as a recovered model does.
"""

from typing import NamedTuple

import numpy as np

from jax_extract.checkpoints.layouts.storage import Weights
from jax_extract.checkpoints.running.target import Target
from jax_extract.model.attention import Attention
from jax_extract.model.formula import in_pairs
from jax_extract.results.balancing import reciprocal

_INPUTS = ("query", "key", "value")  # The projections that read tokens.

# Under this, rounding the enlarged kernel to bfloat16 would cost more than the bias is worth.
_SMALLEST_CONSTANT = 1e-2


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

    def balanced(self) -> "Factors":
        """Returns the same products from factors of like size, which a narrow float can hold."""
        keys, queries = _of_like_size(self.keys, self.queries)
        return Factors(queries, keys, *_of_like_size(self.values, self.out))

    def in_flax(self, offset: np.ndarray) -> Weights:
        """Returns the weights of a Flax attention layer, which divides its scores by √size."""
        inputs = (self.queries * self.keys.shape[2] ** 0.5, self.keys, self.values)
        weights = {
            name: {"kernel": factor[:, :-1].swapaxes(0, 1), "bias": factor[:, -1]}
            for name, factor in zip(_INPUTS, inputs, strict=True)
        }
        return weights | {"out": {"kernel": self.out, "bias": offset}}


def padded(array: np.ndarray, *lengths: int) -> np.ndarray:
    """Returns the array with its leading axes extended by zeros to these lengths."""
    extra = np.subtract((*lengths, *array.shape[len(lengths) :]), array.shape)
    return np.pad(array, [(0, each) for each in extra])


def factors_of_model(model: Attention) -> Factors:
    """Returns the model's own factors, in whose basis rotary pairs are neighbours."""
    keys, queries = in_pairs(model.score_factors)
    values, out = in_pairs(model.value_factors)
    keys = np.append(keys, model.key_bias[:, None], axis=1)
    return Factors(queries.mT, keys, padded(values, model.heads, model.width + 1), out)


def factors_of_layer(target: Target) -> Factors:
    """Returns the factors that the target's checkpoint holds."""
    weights = target.layer.storage.read()
    gain, shift = _gain_and_shift(target)

    def folded(name: str) -> np.ndarray:
        kernel = weights[name]["kernel"].swapaxes(0, 1)
        bias = weights[name].get("bias", 0.0) + shift @ kernel
        return np.append(kernel * gain[:, None], bias[:, None], axis=1)

    queries, keys, values = map(folded, _INPUTS)
    return Factors(queries / keys.shape[2] ** 0.5, keys, values, weights["out"]["kernel"])


def weights_for_layer(factors: Factors, offset: np.ndarray, target: Target) -> Weights:
    """Returns weights for the target's layer that have these factors, and this constant output."""
    has_bias = target.layer.storage.has_bias
    gain, shift = _gain_and_shift(target)
    # The values' bias reaches the output through the O of every head that shares those values.
    groups, _, size = factors.values.shape
    by_group = factors.out.reshape(groups, -1, size, len(offset)).sum(axis=1)
    through = by_group.reshape(-1, len(offset))
    weights = factors.in_flax(offset - factors.values[:, -1].ravel() @ through)
    inverse_gain = reciprocal(gain)[:, None, None]
    for name in _INPUTS:
        kernel = weights[name]["kernel"] * inverse_gain
        bias = weights[name]["bias"] - np.tensordot(shift, kernel, axes=1)
        weights[name] = {"kernel": kernel, "bias": bias}

    # Either of the output's bias and the values' can hold the offset. A layout may have only one.
    value, out = weights["value"], weights["out"]
    if not has_bias("out"):
        value["bias"] += np.linalg.lstsq(through.T, out["bias"])[0].reshape(groups, size)
    elif not has_bias("value"):
        out["bias"] += value["bias"].ravel() @ through
        value["bias"] = np.zeros_like(value["bias"])

    # A LayerNorm centres tokens, so its output y always has Σ y/gain = Σ shift/gain. The direction
    # 1/gain therefore reads a constant, which can stand in for a bias that the layout lacks.
    constant = shift @ reciprocal(gain)
    for name in _INPUTS:
        if not has_bias(name) and abs(constant) >= _SMALLEST_CONSTANT:
            weights[name]["kernel"] += inverse_gain * weights[name]["bias"] / constant
    return weights


def _of_like_size(shared: np.ndarray, own: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Scales each group's shared factor and its heads' own factors to the same norm."""
    ours, theirs = (np.linalg.norm(each.reshape(len(shared), -1), axis=1) for each in (shared, own))
    ratios = np.where(ours * theirs > 0, np.sqrt(theirs * reciprocal(ours)), 1)[:, None, None]
    return shared * ratios, own / ratios.repeat(len(own) // len(shared), axis=0)


def _gain_and_shift(target: Target) -> tuple[np.ndarray, np.ndarray]:
    norm = target.norm.params if target.norm else {}
    width = target.layer.width
    return norm.get("scale", np.ones(width)), norm.get("bias", np.zeros(width))
