"""How far a right model's answer may be from the black box's, on any input at all.

Derivatives do not tell that for large tokens. Scores are then so large that a small relative error
can hand a head's whole weight to another token. So each score is moved by all that its error
allows, and the weight that the token could then gain is counted in full.
"""

import math
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.special import chdtri

from jax_extract.model import formula
from jax_extract.model.estimate import Errors
from jax_extract.model.positions import LONG
from jax_extract.numerics.arithmetic import to_float
from jax_extract.numerics.significance import FALSE_ALARM, NOISE_MARGIN, TINY, Z_RARE, Z_USUAL

_READOUTS = 8  # Random mixtures of the outputs. More would hardly steady an RMS further.
_COARSEST = 2.0**-7  # bfloat16's rounding. More noise than that is not in the scores.
_FINEST = 2.0**-50  # Our own evaluation is in float64.
_SUMMING = 2.0**-24  # Long sums are accumulated in float32 or better.


class Leeway:
    """The room that the noise, a model's errors and the tolerance leave in each answer.

    Args:
        model: In floats, and in the units of the tokens that will be given.
        errors: The standard errors of its entries.
        error: Its relative error, which also bounds a common factor in a head's scores.
        relative_noise: That of the black box's answers.
        tolerance: A difference far under this share of the heads' output does not matter.
    """

    def __init__(
        self,
        model: Any,
        errors: Errors,
        error: float,
        relative_noise: float,
        tolerance: float,
        rng: np.random.Generator,
    ) -> None:
        self._model = model
        self._heads = model.attention
        self._variances = Errors(*(to_float(each) ** 2 for each in errors))
        self._error = error
        self._rounding = float(np.clip(relative_noise, _FINEST, _COARSEST))
        self._tolerance = tolerance
        self._score_squares = self._heads.W**2, self._heads.w**2
        values = self._heads.value_factors.dense()
        self._value_squares = np.mean(values**2, axis=2)
        outputs = values.shape[2]
        self._readouts = np.linalg.qr(rng.standard_normal((outputs, min(outputs, _READOUTS))))[0]

    def size_of(self, differences: Float[np.ndarray, "batch outputs"]) -> np.ndarray:
        """The size of each difference between answers, as `of` bounds it."""
        return np.sqrt(np.mean((differences @ self._readouts) ** 2, axis=1))

    def of(
        self, X: Float[np.ndarray, "batch length width"], noise: Float[np.ndarray, " batch"]
    ) -> Float[np.ndarray, " batch"]:
        """The largest difference to expect for each sequence, whose answer has this noise."""
        heads, variances = self._heads, self._variances
        tokens = heads.normalised(X)
        scores = formula.scores(heads.score_factors, tokens, heads.positions)
        weights = formula.softmax(scores)
        means = weights @ tokens
        rounding = self._rounding * self._cancellation(X)
        # The size of each token's value in each head, but for the luck of its direction.
        sizes = np.sqrt(self._value_squares @ (tokens**2).mT)

        of_values = np.sum((means - tokens[:, -1:]) ** 2 * variances.v, axis=(1, 2))
        # Behind a norm the linear part takes the raw token, and the heads the normalised one.
        last = np.maximum(X[:, -1] ** 2, tokens[:, -1] ** 2)
        of_linear = np.sum(last * variances.linear, axis=1) + variances.offset
        summing = rounding.max(axis=1) + min(self._rounding, _SUMMING) * X.shape[1]
        of_sums = summing * np.linalg.norm(np.vecdot(weights, sizes), axis=1)
        readouts = self._readouts.shape[1]
        deviations = NOISE_MARGIN * math.sqrt(chdtri(readouts, FALSE_ALARM) / readouts)
        linear = deviations * np.sqrt(of_values + of_linear + noise**2 + of_sums**2)

        values = tokens[:, None] @ (self._model.slopes(X) @ self._readouts)
        doubts = self._doubts(tokens, scores, rounding)
        output = np.sqrt(np.vecdot(means**2, self._value_squares).sum(axis=1))
        moved = _moved_weight(scores, doubts, values, sizes)
        return np.hypot(linear, moved) + self._tolerance / Z_USUAL * output

    def _cancellation(self, X: np.ndarray) -> Float[np.ndarray, "batch length"]:
        """LayerNorm takes a token's mean away, and leaves the rounding that the mean caused."""
        if (norm := self._heads.normalisation) is None or norm.kind != "layer":
            return np.ones(X.shape[:2])
        ratios = np.mean(X**2, axis=2) / (np.var(X, axis=2) + norm.epsilon + TINY)
        # Flax takes the variance as E[x²] − E[x]², in float32 or better. That loses the square.
        squared = ratios * min(1, _SUMMING / self._rounding)
        return np.maximum(np.maximum(ratios**0.5, squared), 1)

    def _doubts(
        self, tokens: np.ndarray, scores: np.ndarray, rounding: np.ndarray
    ) -> Float[np.ndarray, "batch heads length"]:
        """The most by which each score may be wrong."""
        last = tokens[:, -1] ** 2
        whole = tokens**2 + last[:, None]
        # Without positions, what a token has in common with the last one cancels in the softmax.
        moves = whole if self._heads.positions else (tokens - tokens[:, -1:]) ** 2
        size = np.where(np.isfinite(scores), abs(scores), 0)
        of_weights = _of_scores(moves, last, self._variances.W, self._variances.w)
        of_weights = np.hypot(of_weights, self._error * size)
        # An error in an angle or a slope grows with the distance, beyond where it was read.
        growth = max(1, tokens.shape[1] / LONG) if self._heads.positions else 1
        rounding = np.maximum(rounding, rounding[:, -1:])[:, None]
        of_rounding = rounding * np.hypot(_of_scores(whole, last, *self._score_squares), size)
        return Z_RARE * np.hypot(growth * of_weights, of_rounding)


def _of_scores(
    tokens: np.ndarray, last: np.ndarray, W: np.ndarray, w: np.ndarray
) -> Float[np.ndarray, "batch heads length"]:
    """The RMS of x·(W q + w) for entries of random sign.

    Every argument holds squares, and an axis of length 1 in W or w stands for all its entries.
    """
    last = last.sum(axis=1, keepdims=True) if W.shape[2] == 1 else last
    vectors = (W @ last.T).transpose(2, 0, 1) + w
    tokens = tokens.sum(axis=2, keepdims=True) if vectors.shape[2] == 1 else tokens
    return np.sqrt(vectors @ tokens.mT)


def _moved_weight(
    scores: Float[np.ndarray, "batch heads length"],
    doubts: Float[np.ndarray, "batch heads length"],
    values: Float[np.ndarray, "batch heads length readouts"],
    sizes: Float[np.ndarray, "batch heads length"],
) -> Float[np.ndarray, " batch"]:
    """How far the answer moves if every token gains on each head's favourite by its doubt."""
    top = scores.argmax(axis=2)[..., None]

    def of_top(array: np.ndarray) -> np.ndarray:
        return np.take_along_axis(array, top if array.ndim == 3 else top[..., None], axis=2)

    gaps = scores - of_top(scores)
    gains = np.exp(gaps + doubts + of_top(doubts)) - np.exp(gaps)
    gains = np.minimum(gains / np.exp(gaps).sum(axis=2, keepdims=True), 1)
    np.put_along_axis(gains, top, 0, axis=2)
    steps = np.sqrt(np.mean((values - of_top(values)) ** 2, axis=3))
    # After a large move the slopes of a Transformer's units no longer hold, but the sizes do.
    steps += gains * Z_USUAL * (sizes + of_top(sizes))
    return np.linalg.norm(np.minimum(np.vecdot(gains, steps), steps.max(axis=2)), axis=1)
