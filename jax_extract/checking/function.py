"""How far any model's answers are from a black box's, with no regard to its weights.

An error is a share of what the layers add to a token, so that a residual stream which merely passes
the token on cannot flatter it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_extract.checking.coverage import LEAST_RANGE, Coverage, Sampler, UsualSizes
from jax_extract.checking.evidence import Evidence
from jax_extract.engine.view import View
from jax_extract.model.attention import Attention
from jax_extract.model.parts import attention_layers
from jax_extract.model.positions import LONG
from jax_extract.numerics.arithmetic import rms, row_rms
from jax_extract.numerics.significance import NOISE_BOUND, TINY, Z_USUAL

_LENGTHS = (1, 2, 3, 16, 45, LONG)  # Odd and even, and beyond common chunks and windows.
_COUNT = 43  # Of each length: an ordinary sequence, and six of every shape.
_MOST_TOKENS = 2048  # Of one length. A replica of several layers costs its square.
_JITTER = 0.03  # A move of this share rounds an answer afresh, and hardly changes a smooth error.
_SHOWN = 4096  # Entries of the answers that a result keeps for its report.

ROUND_QUERIES = (len(_LENGTHS) + 3) * _COUNT


class Misses(NamedTuple):
    """The relative error on each of some sequences, or NaN where the black box gave no answer."""

    where: str
    X: np.ndarray
    errors: np.ndarray

    @property
    def error(self) -> float:
        """The RMS error, or a third of the worst if that is more."""
        answered = self.errors[~np.isnan(self.errors)]
        return max(rms(answered), answered.max(initial=0) / Z_USUAL)


def usual_size(inputs: Sequence[np.ndarray]) -> float:
    """Returns the RMS of a typical token's entries: 1, unless the user's inputs say otherwise."""
    sizes = np.concatenate([row_rms(X).ravel() for X in inputs] or [np.zeros(0)])
    return float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0


class FunctionJudge:
    """Asks sequences, and measures the model's errors against the spread of ordinary answers.

    Args:
        usual: The size of an ordinary token's entries.
        passed_on: Gives what a residual stream makes of the last tokens, or 0.
    """

    def __init__(
        self,
        view: View,
        model: Any,
        usual: float,
        passed_on: Callable[[np.ndarray], Any],
        rng: np.random.Generator,
    ) -> None:
        self.passed_on = passed_on
        self.view = view
        self.model = model
        self.usual = usual
        self.rng = rng
        length = int(min(3, view.domain.max_length))
        self.X = view.box.as_received(view.domain.draw(rng, usual, _COUNT, length))
        self.observed = view.but(may_overflow=False).ask(self.X)
        self.predicted = self.answers(self.X)
        added = self._added(self.X, self.observed)
        self.centre = added.mean(axis=0)
        self.spread = rms(added - self.centre) + TINY
        errors = self._errors(self.X, self.observed)
        self.ordinary = Misses("on ordinary tokens", self.X, errors)

    def answers(self, X: np.ndarray) -> np.ndarray:
        """Returns the model's answers, [batch, outputs]."""
        return self.model(X).reshape(len(X), -1)

    def evidence(self, own: list[Misses], error: float, **figures: Any) -> Evidence:
        """Returns the evidence, given the misses on the user's `own` sequences."""
        return Evidence.of_function(
            residual=max(rms(np.nan_to_num(each.errors)) for each in [self.ordinary, *own]),
            error=error,
            predicted=self.predicted.ravel()[:_SHOWN],
            observed=self.observed.ravel()[:_SHOWN],
            **figures,
        )

    def sampled(self, coverage: Coverage) -> Iterator[Misses]:
        """Yields the errors on sequences of each length, from the whole of a domain."""
        width = self.model.width
        none = Attention(np.zeros((0, width, width)), np.zeros((0, width)))
        sizes = [UsualSizes(np.ones(width), [self.usual])]
        sampler = Sampler([*attention_layers(self.model), none][0], sizes, self.rng)
        for length in sorted({min(each, coverage.length) for each in (*_LENGTHS, coverage.length)}):
            count = min(_COUNT, max(_MOST_TOKENS // length, Z_USUAL))
            where = f"on sequences of {length:,} token{'s' * (length > 1)}, of many sizes"
            yield self.ask(where, sampler.draw(coverage, int(count), length))

    def on_inputs(self, X: np.ndarray) -> Misses:
        """Returns the errors on the user's sequences, against their own spread if that is less."""
        X = self.view.box.as_received(X)
        observed = self.view.but(may_overflow=False).ask(X)
        own = rms(observed - observed.mean(axis=0)) or self.spread
        errors = self._errors(X, observed) * max(self.spread / own, 1)
        return Misses("on your inputs", X, errors)

    def noise(self) -> float:
        """Returns the part of the error on ordinary tokens that does not last a small move."""
        X = self.X * (1 - _JITTER * self.rng.random(self.X.shape))
        X = self.view.box.as_received(X)
        moved = self.answers(X) - self.view.ask(X)
        return rms(moved - (self.predicted - self.observed)) / math.sqrt(2) / self.spread

    def ask(self, where: str, X: np.ndarray) -> Misses:
        """Returns the errors on these sequences, which `where` describes."""
        X = self.view.box.as_received(X)
        observed = self.view.ask_unless_refused(X, expected=False)
        if observed is None:
            return Misses(where, X, np.full(len(X), np.nan))
        return Misses(where, X, self._errors(X, observed))

    def _errors(self, X: np.ndarray, observed: np.ndarray) -> np.ndarray:
        gaps = np.nan_to_num(row_rms(self.answers(X) - observed), nan=np.inf)
        # A stream that is larger than usual is rounded more coarsely.
        growth = np.maximum(row_rms(observed) - Z_USUAL * rms(self.observed), 0)
        gaps = np.maximum(gaps - NOISE_BOUND * self.view.box.epsilon * growth, 0)
        scales = np.maximum(row_rms(self._added(X, observed) - self.centre) / Z_USUAL, self.spread)
        return np.where(np.isfinite(observed).all(axis=1), gaps / scales, np.nan)

    def _added(self, X: np.ndarray, answers: np.ndarray) -> np.ndarray:
        """Returns the answers less what a residual stream passes on as it is."""
        return answers - self.passed_on(X[:, -1])


def narrowed(coverage: Coverage, drawn: list[Misses], tolerance: float) -> Coverage:
    """Returns the domain without what is refused, and without misses on long or large inputs."""
    lengths = [each.X.shape[1] for each in drawn]
    for holds, each in zip(lengths, drawn[1:], strict=False):
        is_refused = np.isnan(each.errors).all()
        if is_refused or (holds >= LONG and each.error > tolerance):
            reason = "The black box does not answer" if is_refused else "The model does not hold"
            coverage = coverage.shortened(holds, f"{reason} on {each.X.shape[1]:,} tokens.")
            drawn = drawn[: lengths.index(holds) + 1]
            break
    errors = np.concatenate([each.errors for each in drawn])
    norms = np.concatenate([np.linalg.norm(each.X, axis=2).max(axis=1) for each in drawn])
    has_zeros = np.concatenate([row_rms(each.X).min(axis=1) == 0 for each in drawn])
    if np.isnan(errors[has_zeros & (norms < np.median(norms))]).any():
        coverage = coverage.but(zeros=False)  # A norm with no ε has no answer for a zero token.
    missed = ~(errors <= tolerance) & (coverage.zeros | ~has_zeros)
    smallest = norms[missed].min(initial=np.inf)
    if 2 * LEAST_RANGE * coverage.usual * drawn[0].X.shape[2] ** 0.5 < smallest < np.inf:
        reason = f"The model does not hold, or is not answered, for a token of norm {smallest:.3g}."
        coverage = coverage.capped(smallest / 2, reason)
    return coverage
