"""The check on a whole domain: every length, size and shape of input that a user might send.

The other probes measure how accurate a model is, where that shows best. These ask whether it is
the right function at all. If it is not, the domain shrinks to where it is, as long as that still
holds ordinary inputs, and is then sampled again. Otherwise the result fails.
"""

import dataclasses
import math

import ml_dtypes
import numpy as np

from jax_extract.checking import departures, frames, inputs
from jax_extract.checking.coverage import Coverage
from jax_extract.checking.judge import Answered, Judge
from jax_extract.checking.probes import SHORT_COUNTS, informative_sizes
from jax_extract.common import limits
from jax_extract.engine.domain import Domain
from jax_extract.engine.magnified import Magnified
from jax_extract.model.estimate import Estimate
from jax_extract.model.norm import SMALLEST_SQUARE
from jax_extract.model.positions import LONG
from jax_extract.numerics.significance import NOISE_BOUND
from jax_extract.survey.problem import Problem

_RANGE = 1e3  # Sizes go this far either way from the usual. Outlier tokens of real models have 1e2.
_LEAST_RANGE = 4.0  # Upwards, where a narrow float type would overflow on more.
_SHORT_COUNT = 29  # For each of the lengths 1, 2 and 3: an ordinary one, and four of every shape.
_LONG_COUNT = 8  # For each other length: an ordinary one, and one of every shape.
_MOST_TOKENS = 2**13  # Of one length. A black box may hold length² scores for each head.
_EXACT_TOKENS = 2**7  # The same in mpmath, where a long sequence takes seconds.
_LEAST_SHARE = 0.4  # Of those queries, under a tight budget: a little under the half reserved.
_ROUNDS = 4  # A length, a cap, and a second try at either.

FULL_COUNT = 3 * _SHORT_COUNT + 18 * _LONG_COUNT
"""The queries of one round, up to the usual length."""


def cover(problem: Problem, estimate: Estimate, excess: float, longest: int) -> Coverage:
    """The domain on which the model holds. Raises `Failure` if that would be too narrow.

    Args:
        excess: How many times the claimed errors the residual was on ordinary sequences.
        longest: The greatest length that the black box is known to accept.
    """
    judge = Judge(problem, estimate, max(excess, 1))
    naturals = _naturals(problem, estimate, judge)
    sampler = inputs.Sampler(judge.model.attention, naturals, problem.rng)
    coverage = _whole_domain(problem, estimate, naturals)
    coverage = _accepted(judge, sampler, coverage, longest)
    for rounds_left in reversed(range(_ROUNDS)):
        found = _sample(judge, sampler, coverage, problem.rng)
        coverage = departures.without_the_unanswered(coverage, found)
        found = [each.where(~each.unanswered) for each in found]
        if not any(each.missed.any() for each in found):
            break
        narrower = departures.narrowed(judge, coverage, found) if rounds_left else None
        if narrower is None:
            raise departures.failure(problem, judge, found, float(estimate.error))
        coverage = narrower
    if coverage.token_cap == math.inf and problem.survey.cap < math.inf:
        reason = "The black box clips or overflows on larger tokens."
        return coverage.capped(problem.survey.own_cap, reason)
    return coverage


def _sample(
    judge: Judge, sampler: inputs.Sampler, coverage: Coverage, rng: np.random.Generator
) -> list[Answered]:
    view = judge.view
    exact = view.box.digits is not None
    # Each new length costs a jitted black box a compilation. So it gets fewer, the same each run.
    compiled = view.meter.on_device
    per_octave = 1 if compiled or exact else 2
    counts = {}
    for length in inputs.lengths(coverage.length, per_octave, _fixed() if compiled else rng):
        usual = _SHORT_COUNT if length in SHORT_COUNTS else _LONG_COUNT * 2 // per_octave
        affordable = (_EXACT_TOKENS if exact else _MOST_TOKENS) // length
        counts[length] = min(usual, max(affordable, 1))
    total = sum(counts.values())
    view.require(int(_LEAST_SHARE * total))
    share = min(1, view.remaining / total)
    batches = (
        sampler.draw(coverage, max(int(share * n), 1), length) for length, n in counts.items()
    )
    return list(map(judge.ask, batches))


def _fixed() -> np.random.Generator:
    return np.random.default_rng(0)


def _naturals(problem: Problem, estimate: Estimate, judge: Judge) -> list[inputs.Natural]:
    """The usual sizes in each frame, the working one first; and entries of 1, as users send."""
    found = []
    for frame in frames.frames(problem, estimate):
        framed = estimate.rescaled(frame)
        scale = frames.scale_in(problem, frame)
        heads = judge.model.attention
        if not heads.norm:
            heads = heads.rescaled(frames.sent(judge.units, frame))
            scale = max(scale, frames.bilinear_size(framed) or 0)
        of_heads = [] if heads.norm else np.sqrt(informative_sizes(heads, scale).prod(axis=1))
        found.append(inputs.Natural(frames.sent(judge.units, frame), [scale, *of_heads]))
    return [*found, inputs.Natural(np.ones(problem.width), [1.0])]


def _whole_domain(problem: Problem, estimate: Estimate, naturals: list[inputs.Natural]) -> Coverage:
    box = problem.view.box
    length = limits.length_to_check(box.max_length)
    usual = float(np.median(naturals[0].units)) * naturals[0].sizes[0]
    if isinstance(problem.view, Magnified):
        coverage = Coverage(length, 1.0, _RANGE, 1.0, zeros=False, magnified=True)
    else:
        # Under this size a norm's ε decides the answer, and an ε so small is not measured.
        smallest = SMALLEST_SQUARE**0.5 if estimate.model.norm else min(usual, 1) / _RANGE
        largest = _RANGE * max(usual, 1)
        finite = (float(ml_dtypes.finfo(box.dtype or "float64").max) / box.width) ** 0.5
        largest = min(largest, max(finite, _LEAST_RANGE * usual))
        radius = Domain.of(box).radius
        coverage = Coverage(length, min(smallest, usual), largest, usual, radius)

    if length > LONG and _table_is_unfinished(estimate, problem.tolerance):
        return coverage.shortened(LONG, "The bias by distance is not known for more tokens.")
    # An error in how scores change with distance grows with it. Rough answers would not show that.
    rough = NOISE_BOUND * problem.survey.relative_noise > problem.tolerance
    error = max(float(estimate.error), estimate.diagnostics.get("position_floor", 0))
    if (estimate.model.positions or rough) and error * length > problem.tolerance * LONG:
        # Whole multiples keep the lengths few, and so the compilations.
        reach = LONG * max(1, int(problem.tolerance / error))
        if reach < length:
            return coverage.shortened(reach, "Positions are not known well enough for more tokens.")
    return coverage


def _table_is_unfinished(estimate: Estimate, tolerance: float) -> bool:
    """Whether a table of biases still changes near its end. Beyond that, it is taken to be flat."""
    positions = estimate.model.positions
    if not positions or positions.table is None:
        return False
    last_quarter = positions.table[:, -max(positions.table.shape[1] // 4, 1) :]
    return bool(np.any(np.ptp(last_quarter, axis=1) > tolerance * estimate.reference_sizes[0]))


def _accepted(judge: Judge, sampler: inputs.Sampler, coverage: Coverage, longest: int) -> Coverage:
    """Only the lengths that the black box takes."""
    if coverage.length <= longest:
        return coverage
    if longest >= min(LONG, coverage.length):  # Otherwise its limit has been met already.
        X = sampler.draw(coverage, 1, coverage.length)
        if judge.view.ask_unless_refused(X, expected=False) is not None:
            return coverage
        longest = judge.view.longest_accepted(X, longest)
    return dataclasses.replace(coverage, length=longest)
