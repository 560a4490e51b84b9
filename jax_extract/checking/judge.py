"""Asks sequences from anywhere in a domain, and says on which the model misses the answer.

A *miss* is a gap over the `Limit` that three things explain: the noise, the errors in the model's
weights, and the black box's rounding of its scores. Among huge scores, a small relative error can
hand a head's whole weight to another token. So each score is moved by all that its error allows,
and the weight that the token could then gain is counted in full.

A miss counts only if it repeats, so that heavy-tailed noise is not taken for one.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float
from scipy.special import chdtri

from jax_extract.checking import frames, sensitivity
from jax_extract.checking.sensitivity import padded_length, random_readouts, unmasked
from jax_extract.engine.domain import Domain
from jax_extract.model import formula
from jax_extract.model.attention import Attention
from jax_extract.model.base import Array
from jax_extract.model.canonical import in_floats
from jax_extract.model.estimate import Errors, Estimate
from jax_extract.model.positions import LONG
from jax_extract.numerics import devices
from jax_extract.numerics.arithmetic import row_rms, to_float
from jax_extract.numerics.significance import FALSE_ALARM, NOISE_MARGIN, TINY, Z_RARE, Z_USUAL
from jax_extract.survey.problem import Problem

_READOUTS = 8  # Random mixtures of the outputs. More would hardly steady an RMS further.
_ASKED_AGAIN = 2  # With the first answer, these give a median that one glitch cannot move.
_MOST_REPEATED = 4  # Misses of one length. So many that repeat are no chance.
_SHARP = 100  # With errors and noise so many times under the tolerance, any miss of that shows.
_CANCELLING = 100  # Heads that cancel leave up to so many roundings of a token, as in the survey.

_COARSEST = 2.0**-7  # bfloat16's rounding. More noise than that is not in the scores.
_FINEST = 2.0**-50  # Our own evaluation is in float64.
_SUMMING = 2.0**-24  # Long sums are accumulated in float32 or better.
_WHOLE = 100.0  # A token that gains so much in score has all the weight. More would overflow.
_ENTRIES_AT_ONCE = 2**15  # Larger sequences are taken one at a time, and then stay in the cache.
_COMPILED_WIDTH = 1024  # With narrower tokens, NumPy is done well before JAX has compiled.


class Outcome(NamedTuple):
    """One sequence with its answer, which is NaN if it overflowed or was refused."""

    X: Float[np.ndarray, "length width"]
    observed: Float[np.ndarray, " outputs"]
    missed: bool

    @property
    def answered(self) -> bool:
        return bool(np.isfinite(self.observed).all())

    @property
    def norm(self) -> float:
        """The norm of the largest token."""
        return np.sqrt(np.vecdot(self.X, self.X).max())

    @property
    def has_zero_token(self) -> bool:
        return not self.X.any(axis=1).all()


class Judge:
    """Asks sequences, and marks those whose answers the model misses.

    It works in floats and in the black box's own units, whatever recovery worked in.

    Args:
        excess: How many times the claimed errors the residual was on ordinary sequences.

    Attributes:
        is_sharp: Whether a departure shows from where it begins, and not only once it is gross.
    """

    def __init__(self, problem: Problem, estimate: Estimate, excess: float) -> None:
        self.problem = problem
        self.estimate = estimate
        self.units = np.ones(problem.width) if problem.view.units is None else problem.view.units
        own = estimate.rescaled(frames.own_frame(problem))
        self.model = in_floats(own.model)
        # A magnified view sets the size of its tokens itself, and so has no cap to respect.
        legal = dataclasses.replace(Domain.of(problem.view.box), radius=np.inf)
        self.view = problem.view.but(units=None, readout=None, may_overflow=True, domain=legal)
        error, noise = excess * float(estimate.error), float(problem.survey.relative_noise)
        self.is_sharp = _SHARP * max(error, noise) <= problem.tolerance
        self._limit = Limit(
            model=self.model,
            variances=own.errors.variances(excess),
            error=error,
            value_squares=frames.value_squares(self.model.attention),
            readouts=random_readouts(self.model.attention.outputs, _READOUTS, problem.rng),
            centre=to_float(problem.survey.answers).mean(axis=0),
            relative_noise=noise,
            tolerance=problem.tolerance,
        )

    def ask(self, X: np.ndarray) -> list[Outcome]:
        """Asks a batch of sequences, and the worst misses among them again."""
        if self.view.box.max_token_norm is None:
            X = self.view.box.as_received(X)  # Then the rounding of the tokens is no noise.
        observed = self._answers(X)
        ratios = self.ratios(X, observed)
        missed = ratios > 1
        worst = np.argsort(-ratios)[: min(missed.sum(), _MOST_REPEATED)]
        if len(worst) and self.view.remaining >= _ASKED_AGAIN * len(worst):
            answers = [observed[worst], *(self._answers(X[worst]) for _ in range(_ASKED_AGAIN))]
            # NaN sorts last, so this median is NaN only if most of the answers are.
            observed[worst] = np.sort(answers, axis=0)[len(answers) // 2]
            missed[worst] = self.ratios(X[worst], observed[worst]) > 1
            missed &= missed[worst].any()
        return list(map(Outcome, X, observed, missed))

    def ratios(
        self, X: np.ndarray, observed: np.ndarray, clip: tuple[float, float] = (-math.inf, math.inf)
    ) -> Float[np.ndarray, " batch"]:
        """Returns each gap over its limit, with the model's answers clipped to a range."""
        noise = to_float(frames.noise_of(self.problem, self.estimate.model, X / self.units))
        if self.problem.survey.silent:
            rounding = float(self.view.box.epsilon) * np.linalg.norm(X, axis=2).max(axis=1)
            noise = np.maximum(noise, _CANCELLING * rounding)
        return np.nan_to_num(self._limit.ratios(X, observed, noise, clip), nan=np.inf)

    def _answers(self, X: np.ndarray) -> Float[np.ndarray, "count outputs"]:
        """Returns the answers. A black box that raises on the batch is asked one at a time."""
        answers = self.view.ask_unless_refused(X, expected=False)
        if answers is not None:
            return np.array(to_float(answers))
        nothing = np.full((1, self.view.box.outputs or 1), np.nan)
        each = (self.view.ask_unless_refused(sequence[None], expected=True) for sequence in X)
        return np.concatenate([nothing if found is None else to_float(found) for found in each])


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
        moves = means - tokens[:, at, None]
        variance = sensitivity.linear_variance(self.variances, moves**2, last)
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
        vectors = sensitivity.vector_variances(self.variances, last) * xp.ones(heads.width)
        of_weights = vectors @ steps.mT + (self.error * unmasked(scores)) ** 2
        if heads.positions:  # An error in an angle or a slope grows beyond the distances read.
            of_weights *= xp.maximum(1, (at + 1) / LONG) ** 2
        terms = sensitivity.squared_vectors(heads, last) @ whole.mT + unmasked(scores) ** 2
        rounding = xp.maximum(rounding, rounding[:, at, None])[:, None]
        return xp.sqrt(of_weights + rounding**2 * terms)


_jitted = jax.jit(Limit._ratios_at)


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
