"""Where and why a black box departs from a model that fits its ordinary inputs.

What the missed sequences have in common gives the cause: their length, their size, a zero token
or a repeated one. Clipping is named only if the model explains the answers once it clips too.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.optimize

from jax_extract.checking.coverage import Coverage
from jax_extract.checking.judge import Judge, Outcome
from jax_extract.checking.probes import SHORT
from jax_extract.checking.sensitivity import unmasked
from jax_extract.common.status import Failure, Status
from jax_extract.model import formula
from jax_extract.model.positions import LONG
from jax_extract.numerics.arithmetic import norms
from jax_extract.survey.causes import BeyondTheNoise, length_effect

_BELOW = 2.0  # A limit is put this many times under the smallest token that showed it.
# The factors by which a miss is shrunk. The sampled sizes leave no gap as wide as the last, a 16th.
_SHRINKING = 2.0 ** (-np.arange(1, 9) / 2)
# Of the last length that held. A window may have cut off a few of its tokens unseen, but not more.
_SAFE_SHARE = 0.9
_LEVELS = 48  # Of clipping, to try before the best is refined: four to an octave.


_CLIPPINGS: dict[str, Callable[[np.ndarray, float], np.ndarray]] = {
    "clips the entries of tokens at ±{:.3g}": lambda X, level: np.clip(X, -level, level),
    "shrinks tokens to a norm of {:.3g}": lambda X, level: (
        X / np.maximum(1, np.linalg.norm(X, axis=2, keepdims=True) / level)
    ),
}


class Clipping(NamedTuple):
    """Clipping that explains every miss, and the norm of the tokens that it spares."""

    words: str
    radius: float


def without_the_unanswered(coverage: Coverage, outcomes: list[Outcome]) -> Coverage:
    """Returns the domain without what got no answer. No model is wrong there."""
    lost = [each for each in outcomes if each.missed and not each.answered]
    answered = [each.norm for each in outcomes if each.answered and not each.has_zero_token]
    if any(each.has_zero_token and each.norm <= max(answered, default=0) for each in lost):
        coverage = coverage.but(zeros=False)
    sizes = np.array([each.norm for each in lost if not each.has_zero_token])
    root = outcomes[0].X.shape[1] ** 0.5
    is_small = sizes < coverage.usual * root / _BELOW
    smallest = _BELOW * sizes[is_small].max(initial=0) / root
    coverage = coverage.but(smallest=max(coverage.smallest, smallest))
    if is_small.all():
        return coverage
    size = sizes[~is_small].min()
    reason = f"The black box overflows on, or refuses, a token of norm {size:.3g}."
    return coverage.capped(size / _BELOW, reason)


class Departure:
    """The misses among some answered sequences, which come shortest first."""

    def __init__(self, judge: Judge, coverage: Coverage, outcomes: list[Outcome]) -> None:
        self._judge = judge
        self._coverage = coverage
        self._outcomes = outcomes
        self._misses = [each for each in outcomes if each.missed]
        self._smallest = min(self._misses, key=lambda each: each.norm)
        self._shortest = len(self._misses[0].X)
        # The longest length before that, at which nothing was missed.
        self._holds = max((len(e.X) for e in outcomes if len(e.X) < self._shortest), default=0)
        self._clipping = self._find_clipping() if self._shortest <= SHORT else None

    def narrowed(self) -> Coverage | None:
        """Returns a smaller domain without the misses, or None if it would lack ordinary inputs."""
        model, coverage = self._judge.model, self._coverage
        if self._judge.problem.survey.silent:  # Any black box is constant on a small enough domain.
            return None
        if self._shortest > LONG:
            # An error in positions grows by degrees, and is there well before it shows.
            length = LONG if model.positions else max(LONG, int(_SAFE_SHARE * self._holds))
            reason = f"The model does not hold on {self._shortest:,} tokens."
            return coverage.shortened(length, reason)
        if self._clipping:
            words, radius = self._clipping
            capped = coverage.capped(radius, f"The black box {words}.")
            return capped if capped.is_capped_above_ordinary(model.width) else None
        if self._judge.is_sharp and self._safe_norm >= coverage.usual * model.width**0.5:
            reason = f"The model does not hold for some tokens of norm {self._smallest.norm:.3g}."
            return coverage.capped(self._safe_norm, reason)
        return None

    def failure(self, may_be_merged: bool) -> Failure:
        """Returns the true cause of misses that no narrower domain avoids.

        Args:
            may_be_merged: Whether the noise leaves room for two heads behind one of the model's.
        """
        problem, error = self._judge.problem, float(self._judge.estimate.error)
        if problem.survey.silent:
            return Failure(
                Status.INSUFFICIENT_PRECISION,
                "The answers were constant on the tokens that were surveyed, but change on some "
                f"of norm {self._smallest.norm:.3g}. Rounding or a threshold hides the layer on "
                "smaller ones. Try another seed or more digits.",
            )
        exposed = f"A model fits ordinary inputs to about {error:.0e}, so the weights are exposed."
        only_large = self._smallest.norm >= np.median([each.norm for each in self._outcomes])
        if all(each.has_zero_token for each in self._misses):
            cause = (
                "treats zero tokens apart, as a padding mask does. Query it without the mask to "
                "recover it."
            )
        elif all(len(np.unique(each.X, axis=0)) < len(each.X) for each in self._misses):
            cause = "treats repeated tokens apart, as merging or a penalty does."
        elif self._shortest > SHORT and not only_large:
            effect = length_effect(problem.survey, self._holds, self._shortest, problem.rng)
            effect.message = f"{exposed} {effect.message}"
            return effect
        elif may_be_merged and self._shortest > 1 and not self._clipping:
            return BeyondTheNoise(
                f"{exposed} But it misses where scores are large. Either the noise has let two "
                "like heads pass for one, or the black box has clipped or capped scores."
            )
        else:
            cause = self._cause_by_size()
        return Failure(Status.NOT_ATTENTION, f"{exposed} But the black box {cause}")

    @functools.cached_property
    def _safe_norm(self) -> float:
        """A norm of token that is safe from a departure of unknown form, in any direction.

        The smallest miss is shrunk to find where the departure begins. Random tokens with entries
        of size s go as far along any one direction as a token of norm s can, so s is what is safe.
        """
        judge, found = self._judge, [self._smallest]
        if judge.view.remaining >= len(_SHRINKING):
            found += judge.ask(np.multiply.outer(_SHRINKING, self._smallest.X))
        return min(each.norm for each in found if each.missed) / judge.model.width**0.5 / _BELOW

    def _cause_by_size(self) -> str:
        heads, size = self._judge.model.attention, self._smallest.norm
        if self._clipping:
            cause = self._clipping.words
        elif self._shortest > 1 and heads.heads:
            seen = (heads.normalised(each.X[None]) for each in self._misses)
            scores = (formula.scores(heads.score_factors, X, heads.positions) for X in seen)
            gap = min(np.ptp(unmasked(each), axis=2).max() for each in scores)
            cause = (
                f"departs from it where scores differ by {gap:.2g} or more, and never for a single "
                "token, as with clipped or capped scores"
            )
        elif size >= self._coverage.usual * heads.width**0.5 / _BELOW:
            cause = "has a nonlinearity that shows on some single tokens, "
            cause += f"from a norm of {size:.3g}"
        else:
            tokens = f"some small tokens, of norm {size:.2g}"
            return f"departs from it on {tokens}, as when it flushes or masks those."
        radius = self._clipping.radius if self._clipping else self._safe_norm
        advice = f" Give the Oracle max_token_norm={radius:.2g} to recover it for smaller tokens."
        return f"{cause}.{advice if radius > 0 and not heads.norm else ''}"  # A norm undoes a cap.

    def _find_clipping(self) -> Clipping | None:
        """Returns the clipping of tokens or of answers that explains all short sequences."""
        judge = self._judge
        short = [(e.X[None], e.observed[None]) for e in self._outcomes if len(e.X) <= SHORT]
        for words, clipped in _CLIPPINGS.items():
            level = self._best_level(clipped)
            if all(judge.ratios(clipped(X, level), y) <= 1 for X, y in short):
                return Clipping(words.format(level), level)
        answers = np.array([each.observed for each in self._outcomes])
        low, high = answers.min(), answers.max()
        if not all(judge.ratios(X, y, clip=(low, high)) <= 1 for X, y in short):
            return None
        # An answer is within gains·(a token's norm) of the offset.
        layer = judge.model.attention
        room = np.minimum(high - layer.output_bias, layer.output_bias - low)
        gains = np.linalg.norm(layer.value_factors.dense(), axis=1).sum(axis=0)
        if layer.norm:  # The heads see tokens of norm √width, whatever is sent.
            room, gains = room - gains * layer.width**0.5, 0
        radius = np.min(room / (gains + norms(layer.skip_weights.T)))
        return Clipping(f"clips its answers to between {low:.3g} and {high:.3g}", float(radius))

    def _best_level(self, clipped: Callable[[np.ndarray, float], np.ndarray]) -> float:
        """Returns the level at which this clipping of tokens best explains the shortest misses."""
        misses = [each for each in self._misses if len(each.X) == self._shortest]
        X, observed, _ = map(np.array, zip(*misses, strict=True))

        def misfit(level: float) -> float:
            predicted = self._judge.model(clipped(X, level)).reshape(observed.shape)
            return float(np.mean(norms(predicted - observed)))

        levels = min(each.norm for each in misses) * 2.0 ** (-np.arange(-1, _LEVELS + 1) / 4)
        best = 1 + int(np.argmin([misfit(level) for level in levels[1:-1]]))
        bounds = levels[best + 1], levels[best - 1]
        precision = {"xatol": np.finfo(float).eps * levels[best]}
        return float(scipy.optimize.minimize_scalar(misfit, bounds=bounds, options=precision).x)
