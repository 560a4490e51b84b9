"""How far answers move when a model's parts are a little wrong, from JAX's derivatives."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from jax_extract.model import formula
from jax_extract.model.attention import Attention
from jax_extract.model.estimate import Errors
from jax_extract.numerics import devices
from jax_extract.numerics.arithmetic import norms
from jax_extract.numerics.significance import TINY

_ENTRIES = 2**13
_LENGTH_RATIO = 16
"""The derivative is compiled for one block of entries at lengths of 16, 256 and so on, so that no
size of model or of batch compiles anything."""


class Sensitivity(NamedTuple):
    """Attributes:
    scoring, values: The squared derivative of each answer in each head's b_h(q), and in its v_h.
    q: The squares of the last token.
    rounding: The noise from the black box's rounding of its scores, for a relative noise of 1.
    stretch: The derivative of each answer as all of a head's scores grow by one factor.
    bends: The second derivative in that factor, and along a random change of norm 1 in b_h(q).
    """

    scoring: Float[np.ndarray, "batch heads width"]
    values: Float[np.ndarray, "batch heads width"]
    q: Float[np.ndarray, "batch width"]
    rounding: Float[np.ndarray, " batch"]
    stretch: Float[np.ndarray, "batch heads"]
    bends: Float[np.ndarray, "batch heads 2"]

    def of_errors(self, errors: Errors, model: Attention) -> np.ndarray:
        """The variance of each answer. A head that is called uniform is allowed no error in W."""
        uncertain = (norms(model.scoring) > 0).astype(bool) | bool(model.positions)
        scoring = self.scoring * uncertain[:, None]
        W = (_summed_to(self.q, errors.W.shape[2]) @ errors.W.swapaxes(1, 2) ** 2).swapaxes(0, 1)
        parts = ((scoring, W), (scoring, errors.w**2), (self.values, errors.v**2))
        heads = sum((_summed_to(s, e.shape[-1]) * e).sum(axis=(1, 2)) for s, e in parts)
        linear = _summed_to(self.q, len(errors.linear)) @ errors.linear**2
        return heads + linear + errors.offset**2

    def of_parts(self, yardsticks: tuple[np.ndarray, ...]) -> Float[np.ndarray, "batch parts"]:
        """How far each answer moves, at least, for a relative error of 1 in each part."""
        sizes, values, largest = (np.asarray(each, dtype=float) for each in yardsticks)
        last = self._last
        scoring, value = (np.sqrt(each.mean(axis=2)) for each in (self.scoring, self.values))
        return np.concatenate([scoring * last * sizes, value * values, last * largest], axis=1)

    def of_splits(self, yardsticks: tuple[np.ndarray, ...]) -> Float[np.ndarray, "batch heads 2"]:
        """The second derivatives as each head's W moves by its own size: along W, or at random."""
        along, random = np.moveaxis(self.bends, 2, 0)
        moves = self._last * np.asarray(yardsticks[0], dtype=float)
        return np.stack([along, random * moves**2], axis=2)

    @property
    def _last(self) -> Float[np.ndarray, "batch 1"]:
        """An error may lie in W or in w, and in skip or in offset: whichever shows less."""
        return np.minimum(np.sqrt(self.q.mean(axis=1, keepdims=True)), 1)


def sensitivity(model: Attention, slopes: np.ndarray, X: np.ndarray) -> Sensitivity:
    """For a float64 model whose answers have these `slopes` in the heads' mean tokens.

    X is as the heads see it, after any norm.
    """
    moves, positions = X - X[:, -1:], model.positions
    scores = formula.scores(model.score_factors, X, positions)
    values = slopes @ moves.swapaxes(1, 2)
    # Measured from the top token's value, a nearly saturated head's tiny pull does not cancel.
    values = values - np.take_along_axis(values, scores.argmax(axis=2)[..., None], axis=2)
    pulls, weights = _derivatives(scores, values)
    # The black box rounds each whole score x·b(q), though only their differences matter.
    squared = formula.Factored(None, model.scoring**2)
    terms = formula.score_vectors(squared, X[:, -1] ** 2) @ X.swapaxes(1, 2) ** 2
    scoring, biases = (pulls @ moves) ** 2, np.zeros(())
    if model.norm or positions:  # Their probes have large scores whose terms all add up.
        terms = terms + np.where(np.isfinite(scores), scores, 0) ** 2
    if positions:
        # Each distance has its own error, which is relative to its bias where that is larger.
        biases = positions.bias(np.arange(X.shape[1])[::-1])
        shares = biases / (norms(model.scoring)[:, None] + TINY)
        scoring = (pulls**2 * np.clip(shares**2, 1, 1 / np.finfo(float).eps)) @ X**2
    rounding = np.sqrt(np.sum(pulls**2 * terms, axis=(1, 2)))
    own = np.subtract(scores, biases, out=0 * pulls, where=weights != 0)
    direction = np.random.default_rng(0).standard_normal((len(X), model.heads, model.width))
    random = direction @ moves.swapaxes(1, 2) / model.width**0.5
    # As the scores move by t·δ, a softmax mean has the second derivative Σ pull·(δ − mean δ)².
    changes = (each - np.vecdot(weights, each)[..., None] for each in (own, random))
    bends = np.stack([np.vecdot(pulls, each**2) for each in changes], axis=2)
    values, stretch = (weights @ moves) ** 2, np.vecdot(pulls, own)
    return Sensitivity(scoring, values, X[:, -1] ** 2, rounding, stretch, bends)


@jax.jit
def mixture_derivatives(
    scores: Float[Array, "rows length"], values: Float[Array, "rows length"]
) -> tuple[Array, Array]:
    """The derivatives of each row's attention-weighted mean value, in its scores and its values."""
    return jax.grad(lambda s, v: (formula.softmax(s) * v).sum(), (0, 1))(scores, values)


def _derivatives(scores: np.ndarray, values: np.ndarray) -> np.ndarray:
    length, rows = scores.shape[2], scores.shape[0] * scores.shape[1]
    padded = _LENGTH_RATIO
    while padded < length:
        padded *= _LENGTH_RATIO
    block = max(_ENTRIES // padded, 1)
    table = np.zeros((2, max(-(-rows // block), 1) * block, padded))
    table[0, :rows, length:] = -np.inf
    table[:, :rows, :length] = scores.reshape(rows, length), values.reshape(rows, length)
    with devices.full_precision():
        blocks = np.split(table, table.shape[1] // block, axis=1)
        found = jax.device_get([mixture_derivatives(*each) for each in blocks])
    return np.concatenate(found, axis=1)[:, :rows, :length].reshape(2, *scores.shape)


def _summed_to(squares: np.ndarray, size: int) -> np.ndarray:
    """Errors that are the same along an axis need only the sum of the squares along it."""
    return squares.sum(axis=-1, keepdims=True) if size == 1 else squares
