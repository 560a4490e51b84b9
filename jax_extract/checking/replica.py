"""The check of a replica, which is about its function alone.

An error is a share of what the layers add to a token, so that a residual stream which merely passes
the token on cannot flatter it. A replica holds if its RMS error is within the tolerance at every
length, over the whole domain, on the user's own inputs, and where a hunt finds it worst.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jax_extract.checking.coverage import (
    LEAST_RANGE,
    RANGE,
    Coverage,
    Sampler,
    UsualSizes,
    largest_size,
)
from jax_extract.checking.evidence import Evidence
from jax_extract.checking.hunt import HUNT_QUERIES, hunt
from jax_extract.common import limits
from jax_extract.common.status import Failure, Status
from jax_extract.engine.view import View
from jax_extract.model.attention import Attention
from jax_extract.model.positions import LONG
from jax_extract.model.stack import Stack
from jax_extract.numerics.arithmetic import rms, row_rms
from jax_extract.numerics.significance import NOISE_BOUND, NOISE_MARGIN, TINY, Z_USUAL

_LENGTHS = (1, 2, 3, 16, 45, LONG)  # Odd and even, and beyond common chunks and windows.
_COUNT = 43  # Of each length: an ordinary sequence, and six of every shape.
_MOST_TOKENS = 2048  # Of one length. A replica of several layers costs its square.
_JITTER = 0.03  # A move of this share rounds an answer afresh, and hardly changes a smooth error.
_SHOWN = 4096  # Entries of the answers that a result keeps for its report.

RESERVE = HUNT_QUERIES + (len(_LENGTHS) + 3) * _COUNT


class _Misses(NamedTuple):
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


def check_replica(
    view: View,
    model: Stack,
    inputs: Sequence[np.ndarray],
    tolerance: float,
    longest: int,
    rng: np.random.Generator,
) -> tuple[Evidence, Failure | None]:
    """Returns what fresh queries say of a replica, and what is wrong with it if anything is.

    Args:
        inputs: Batches of the user's sequences, to which nothing was fitted.
        longest: The longest sequence for which the replica might hold.
    """
    view = view.checks("final check").but(reserve=0, fresh=True, may_overflow=True)
    view.require(RESERVE + sum(map(len, inputs)))
    judge = _Judge(view, model, min(usual_size(inputs), view.domain.room / 2), rng)
    coverage = _whole_domain(view, model, judge.usual, longest)
    drawn = list(judge.sampled(coverage))
    narrower = _narrowed(coverage, drawn, tolerance)
    if narrower != coverage:
        coverage = narrower
        drawn = list(judge.sampled(coverage))
    own = [judge.on_inputs(X) for X in inputs]
    hunted = judge.hunted(inputs)
    every = [judge.ordinary, *own, *drawn, hunted]
    error = max(each.error for each in every)
    evidence = Evidence.of_function(
        residual=max(rms(np.nan_to_num(each.errors)) for each in [judge.ordinary, *own]),
        error=error,
        floor=Z_USUAL * hunted.error,
        predicted=judge.predicted.ravel()[:_SHOWN],
        observed=judge.observed.ravel()[:_SHOWN],
        coverage=coverage,
    )
    if error <= tolerance:
        return evidence, None
    worst = max(every, key=lambda each: each.error)
    missed = next(each for each in [judge.ordinary, *own, worst] if not each.error <= tolerance)
    words = f"is off by {missed.error:.1e} {missed.where}, over the tolerance of {tolerance:.1e}"
    noise = judge.noise()
    if evidence.residual < NOISE_MARGIN * noise and NOISE_BOUND * noise > tolerance:
        return evidence, Failure(
            Status.UNCONFIRMED,
            "A replica fits ordinary answers as well as their noise allows, so take the model to "
            f"be exposed. It could not be confirmed: it {words}. Raise the tolerance.",
        )
    return evidence, Failure(Status.WRONG_MODEL, f"The replica {words}.")


class _Judge:
    """Asks sequences, and measures the replica's errors against the spread of ordinary answers."""

    def __init__(self, view: View, model: Stack, usual: float, rng: np.random.Generator) -> None:
        self.view = view
        self.model = model
        self.usual = usual
        self.rng = rng
        length = int(min(3, view.domain.max_length))
        self.X = view.box.as_received(view.domain.draw(rng, usual, _COUNT, length))
        self.observed = view.but(may_overflow=False).ask(self.X)
        self.predicted = model(self.X)
        added = self._added(self.X, self.observed)
        self.centre = added.mean(axis=0)
        self.spread = rms(added - self.centre) + TINY
        errors = self._errors(self.X, self.observed)
        self.ordinary = _Misses("on ordinary tokens", self.X, errors)

    def sampled(self, coverage: Coverage) -> Iterator[_Misses]:
        """Yields the errors on sequences of each length, from the whole of a domain."""
        width = self.model.width
        none = Attention(np.zeros((0, width, width)), np.zeros((0, width)))
        sizes = [UsualSizes(np.ones(width), [self.usual])]
        sampler = Sampler([*self.model.layers, none][0], sizes, self.rng)
        for length in sorted({min(each, coverage.length) for each in (*_LENGTHS, coverage.length)}):
            count = min(_COUNT, max(_MOST_TOKENS // length, Z_USUAL))
            where = f"on sequences of {length:,} token{'s' * (length > 1)}, of many sizes"
            yield self._ask(where, sampler.draw(coverage, int(count), length))

    def on_inputs(self, X: np.ndarray) -> _Misses:
        """Returns the errors on the user's sequences, against their own spread if that is less."""
        X = self.view.box.as_received(X)
        observed = self.view.but(may_overflow=False).ask(X)
        own = rms(observed - observed.mean(axis=0)) or self.spread
        errors = self._errors(X, observed) * max(self.spread / own, 1)
        return _Misses("on your inputs", X, errors)

    def hunted(self, inputs: Sequence[np.ndarray]) -> _Misses:
        """Returns the errors on the single tokens where a hunt ends."""
        where = "on tokens that random ones seldom reach, as if a unit that seldom fires is missing"
        rounds = []

        def misses(tokens: np.ndarray) -> np.ndarray:
            rounds.append(self._ask(where, self.view.domain.shrink(self.usual * tokens[:, None])))
            return rounds[-1].errors

        likely = np.concatenate([np.zeros((0, self.model.width)), *(X[:, -1] for X in inputs)])
        hunt(misses, likely[: int(min(len(likely), self.view.remaining - HUNT_QUERIES))], self.rng)
        return max(rounds, key=lambda each: each.error)

    def noise(self) -> float:
        """Returns the part of the error on ordinary tokens that does not last a small move."""
        X = self.X * (1 - _JITTER * self.rng.random(self.X.shape))
        X = self.view.box.as_received(X)
        moved = self.model(X) - self.view.ask(X)
        return rms(moved - (self.predicted - self.observed)) / math.sqrt(2) / self.spread

    def _ask(self, where: str, X: np.ndarray) -> _Misses:
        X = self.view.box.as_received(X)
        observed = self.view.ask_unless_refused(X, expected=False)
        if observed is None:
            return _Misses(where, X, np.full(len(X), np.nan))
        return _Misses(where, X, self._errors(X, observed))

    def _errors(self, X: np.ndarray, observed: np.ndarray) -> np.ndarray:
        gaps = np.nan_to_num(row_rms(self.model(X) - observed), nan=np.inf)
        # A stream that is larger than usual is rounded more coarsely.
        growth = np.maximum(row_rms(observed) - Z_USUAL * rms(self.observed), 0)
        gaps = np.maximum(gaps - NOISE_BOUND * self.view.box.epsilon * growth, 0)
        scales = np.maximum(row_rms(self._added(X, observed) - self.centre) / Z_USUAL, self.spread)
        return np.where(np.isfinite(observed).all(axis=1), gaps / scales, np.nan)

    def _added(self, X: np.ndarray, answers: np.ndarray) -> np.ndarray:
        """Returns the answers less the last token, if a residual stream passes that on as it is."""
        model = self.model
        if model.final_norm or not all(block.residual for block in model.blocks):
            return answers
        return answers - (X[:, -1] @ model.readout.kernel if model.readout else X[:, -1])


def _whole_domain(view: View, model: Stack, usual: float, longest: int) -> Coverage:
    length = min(longest, limits.length_to_check(view.box.max_length), model.longest)
    if len(model.blocks) > 1:
        length = min(length, LONG)
    smallest = min(1 / RANGE, usual / LEAST_RANGE)
    return Coverage(length, smallest, largest_size(view.box, usual), usual, view.domain.radius)


def _narrowed(coverage: Coverage, drawn: list[_Misses], tolerance: float) -> Coverage:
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
