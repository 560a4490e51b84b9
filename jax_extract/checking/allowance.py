"""How far a right model's answer may be from the black box's.

The gap has three sources: the noise, the errors in the model's weights, and the black box's
rounding of its scores. Errors in the values enter an answer linearly. Errors in the scores pass
through the softmax, and are followed in one of two ways.

- `expected` goes by derivatives. It gives standard deviations, for probes whose scores are moved
  only a little.
- `Limit` holds on any input. Among huge scores, a small relative error can hand a head's whole
  weight to another token. So each score is moved by all that its error allows, and the weight that
  the token could then gain is counted in full.
"""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float
from scipy.special import chdtri

from jax_extract.checking import sensitivity
from jax_extract.checking.sensitivity import Sensitivity, padded_length, unmasked
from jax_extract.model import formula
from jax_extract.model.attention import Attention
from jax_extract.model.base import Array
from jax_extract.model.estimate import Errors
from jax_extract.model.positions import LONG
from jax_extract.numerics import devices
from jax_extract.numerics.arithmetic import norms, row_rms
from jax_extract.numerics.significance import FALSE_ALARM, NOISE_MARGIN, TINY, Z_RARE, Z_USUAL

_COARSEST = 2.0**-7  # bfloat16's rounding. More noise than that is not in the scores.
_FINEST = 2.0**-50  # Our own evaluation is in float64.
_SUMMING = 2.0**-24  # Long sums are accumulated in float32 or better.
_WHOLE = 100.0  # A token that gains so much in score has all the weight. More would overflow.
_ENTRIES_AT_ONCE = 2**15  # Larger sequences are taken one at a time, and then stay in the cache.
_COMPILED_WIDTH = 1024  # With narrower tokens, NumPy is done well before JAX has compiled.


def expected(heads: Attention, variances: Errors, found: Sensitivity, tokens: Array) -> tuple:
    """Returns two standard deviations for each answer.

    The first is from the errors in the weights. The second is from the black box's rounding of its
    scores, for a relative noise of 1.
    """
    last = tokens[:, -1] ** 2
    # A head that is called uniform is allowed no error in W, so that this is put to the test.
    uncertain = (norms(heads.score_factors.compact()) > 0) | bool(heads.positions)
    of_scores = found.vectors * _vector_variances(variances, last) * uncertain[:, None]
    variance = of_scores.sum(axis=(1, 2)) + _linear_variance(variances, found.values, last)
    # The black box rounds each whole score x·b(q), though only their differences matter.
    terms = _squared_vectors(heads, last) @ tokens.mT**2
    if not heads.is_bare:  # These probes have large scores, whose terms all add up.
        terms += unmasked(formula.scores(heads.score_factors, tokens, heads.positions)) ** 2
    return np.sqrt(variance), np.sqrt(np.sum(found.scores**2 * terms, axis=(1, 2)))


class Limit(NamedTuple):
    """The largest gap that the noise, a model's errors and the tolerance explain, on any input.

    Attributes:
        model: In floats, and in the units of the tokens that will be given.
        variances: The squared standard errors of its entries.
        error: Its relative error, which also bounds a common factor in a head's scores.
        value_squares: The mean square over the outputs of each entry of each v_h.
        readouts: The size of a gap is its RMS in these.
        centre: The usual answer. Relative noise is in proportion to the distance from it.
        relative_noise: That of the black box's answers.
        tolerance: A gap far under this share of the heads' output does not matter.
    """

    model: Any
    variances: Errors
    error: float
    value_squares: Float[Array, "heads width"]
    readouts: Float[Array, "outputs readouts"]
    centre: Float[Array, " outputs"]
    relative_noise: float
    tolerance: float

    def ratios(self, X: Array, observed: Array, noise: Array, clip: tuple[float, float]) -> Array:
        """Returns each gap divided by its limit.

        Args:
            X: Sequences, [batch, length, width].
            observed: The black box's answers, [batch, outputs].
            noise: The absolute noise of each.
            clip: The model's answers are first clipped to this range.
        """
        count, length, width = X.shape
        slopes = sensitivity.readout_slopes(self.model, X, self.readouts)
        if length * width <= _ENTRIES_AT_ONCE:
            return self._ratios_at(length - 1, clip, X, slopes, observed, noise)
        slopes = np.broadcast_to(slopes, (count, *slopes.shape[1:]))
        with devices.full_precision():
            ratios_at = self._ratios_at
            if width >= _COMPILED_WIDTH:
                # Padding changes nothing, since it follows the position that is read.
                X = np.pad(X, ((0, 0), (0, padded_length(length) - length), (0, 0)), "edge")
                ratios_at = functools.partial(_jitted, jax.device_put(self))
            rows = ([each[k, None] for each in (X, slopes, observed, noise)] for k in range(count))
            return np.concatenate([ratios_at(length - 1, clip, *row) for row in rows])

    def _ratios_at(
        self, at: Any, clip: Any, X: Array, slopes: Array, observed: Array, noise: Array
    ) -> Array:
        """Does the work of `ratios` for the position `at`, in NumPy or in JAX."""
        xp, heads = X.__array_namespace__(), self.model.attention
        predicted = self.model.answer(X, at).reshape(len(X), -1).clip(*clip)
        relative = self.relative_noise * row_rms((predicted - self.centre) @ self.readouts)
        tokens = heads.normalised(X)
        scores = formula.scores(heads.score_factors, tokens, heads.positions, at)
        weights = formula.softmax(scores)
        means = weights @ tokens
        # The size of each token's value in each head, but for the luck of its direction.
        sizes = xp.sqrt(self.value_squares @ tokens.mT**2)
        precision = xp.clip(self.relative_noise, _FINEST, _COARSEST)
        rounding = precision * _cancellation(heads, X, precision)

        # Behind a norm a residual connection takes the raw token, and the heads the normalised one.
        last = xp.maximum(X[:, at] ** 2, tokens[:, at] ** 2)
        variance = _linear_variance(self.variances, (means - tokens[:, at, None]) ** 2, last)
        summing = rounding.max(axis=1) + xp.minimum(precision, _SUMMING) * (at + 1)
        variance += summing**2 * xp.sum(xp.vecdot(weights, sizes) ** 2, axis=1)
        variance += xp.maximum(noise, relative) ** 2
        freedom = self.readouts.shape[1]
        linear = NOISE_MARGIN * xp.sqrt(variance * chdtri(freedom, FALSE_ALARM) / freedom)

        errors = Z_RARE * self._score_errors(at, tokens, scores, rounding)
        moved = _moved_weight(scores, errors, tokens[:, None] @ slopes, sizes)
        output = xp.sqrt(xp.vecdot(means**2, self.value_squares).sum(axis=1))
        limit = xp.hypot(linear, moved) + self.tolerance / Z_USUAL * output
        return row_rms((observed - predicted) @ self.readouts) / (limit + TINY)

    def _score_errors(self, at: Any, tokens: Array, scores: Array, rounding: Array) -> Array:
        """Returns the standard error of each score, given the relative rounding of each token."""
        xp, heads = tokens.__array_namespace__(), self.model.attention
        last = tokens[:, at] ** 2
        whole = tokens**2 + last[:, None]
        # Without positions, what a token has in common with the last one cancels in the softmax.
        steps = whole if heads.positions else (tokens - tokens[:, at, None]) ** 2
        vectors = _vector_variances(self.variances, last) * xp.ones(heads.width)
        of_weights = vectors @ steps.mT + (self.error * unmasked(scores)) ** 2
        if heads.positions:  # An error in an angle or a slope grows beyond the distances read.
            of_weights *= xp.maximum(1, (at + 1) / LONG) ** 2
        terms = _squared_vectors(heads, last) @ whole.mT + unmasked(scores) ** 2
        rounding = xp.maximum(rounding, rounding[:, at, None])[:, None]
        return xp.sqrt(of_weights + rounding**2 * terms)


_jitted = jax.jit(Limit._ratios_at)


def _linear_variance(variances: Errors, values: Array, last: Array) -> Float[Array, " batch"]:
    """Returns what errors in v, skip and offset give, from the squares that multiply them."""
    of_values = (values * variances.v).sum(axis=(1, 2))
    return of_values + (last * variances.linear).sum(axis=1) + variances.offset


def _vector_variances(variances: Errors, last: Array) -> Float[Array, "batch heads #width"]:
    """Returns the variance of each entry of b_h(q), from the squares of q."""
    last = last.sum(axis=1, keepdims=True) if variances.W.shape[2] == 1 else last
    return (variances.W @ last.T).transpose(2, 0, 1) + variances.w


def _squared_vectors(heads: Attention, last: Array) -> Float[Array, "batch heads width"]:
    """Returns the square to expect of each entry of b_h(q), were its terms of random sign."""
    return formula.score_vectors(jax.tree.map(lambda each: each**2, heads.score_factors), last)


def _cancellation(heads: Attention, X: Array, precision: Any) -> Float[Array, "batch length"]:
    """Returns how many times rounding is magnified when LayerNorm takes a token's mean away."""
    xp = X.__array_namespace__()
    if not heads.normalisation or heads.norm != "layer":
        return xp.ones(X.shape[:2])
    ratios = xp.vecdot(X, X) / heads.width / (X.var(axis=2) + heads.normalisation.epsilon + TINY)
    # Flax takes the variance as E[x²] − E[x]², in float32 or better. That loses the square.
    return xp.maximum(ratios**0.5, ratios * xp.minimum(1, _SUMMING / precision)).clip(1)


def _moved_weight(scores: Array, errors: Array, values: Array, sizes: Array) -> Array:
    """Returns how far each answer moves if every token gains on its head's top one by the errors.

    All arguments are [batch, heads, length], and `values` has a further axis of readouts.
    """
    xp = scores.__array_namespace__()
    top = scores.argmax(axis=2)[..., None]

    def of_top(array: Array) -> Array:
        return xp.take_along_axis(array, top if array.ndim == 3 else top[..., None], axis=2)

    gaps = scores - of_top(scores)
    gains = xp.exp(xp.minimum(gaps + errors + of_top(errors), _WHOLE)) - xp.exp(gaps)
    gains = xp.minimum(gains / xp.exp(gaps).sum(axis=2, keepdims=True), 1)
    gains = xp.where(xp.arange(scores.shape[2]) == top, 0, gains)
    steps = row_rms(values - of_top(values))
    # After a large move the slopes of a Transformer's units no longer hold, but the sizes do.
    steps += gains * Z_USUAL * (sizes + of_top(sizes))
    return xp.linalg.norm(xp.minimum(xp.vecdot(gains, steps), steps.max(axis=2)), axis=1)
