"""The check on a whole domain: every length, size and shape of input that a user might send.

Probes measure how accurate a model is, where that shows best. These sequences ask whether it is
the right function at all. If it is not, the domain shrinks to where it is, as long as that still
holds ordinary inputs, and is then sampled again. Otherwise the result fails.
"""

import math

import numpy as np

from jax_extract.checking import frames
from jax_extract.checking.comparison import Examiner
from jax_extract.checking.coverage import (
    RANGE,
    Coverage,
    Sampler,
    UsualSizes,
    largest_size,
    sampled_lengths,
)
from jax_extract.checking.departures import Departure, without_the_unanswered
from jax_extract.checking.judge import Judge, Outcome
from jax_extract.checking.probes import SHORT
from jax_extract.common import limits
from jax_extract.engine.domain import Domain
from jax_extract.engine.magnified import Magnified
from jax_extract.model.estimate import Estimate
from jax_extract.model.norm import SMALLEST_SQUARE
from jax_extract.model.positions import LONG
from jax_extract.numerics.significance import NOISE_BOUND
from jax_extract.survey.problem import Problem

_SHORT_COUNT = 29  # For each of the lengths 1, 2 and 3: an ordinary one, and four of every shape.
_OCTAVE_COUNT = 16  # For each octave of other lengths: two ordinary ones, and two of every shape.
_MOST_TOKENS = 2**13  # Of one length. A black box may hold length² scores for each head.
_EXACT_TOKENS = 2**7  # The same in mpmath, where a long sequence takes seconds.
_LEAST_SHARE = 0.4  # Of a round, under a tight budget. Methods must leave half of one.
_ROUNDS = 4  # Enough to shorten the domain, cap it, narrow either once more, and confirm it.

FULL_COUNT = 3 * _SHORT_COUNT + 9 * _OCTAVE_COUNT  # One round's queries, up to 1,024 tokens.


def cover(examiners: list[Examiner], excess: float, may_be_merged: bool) -> Coverage:
    """Returns the domain on which the model holds. Raises `Failure` if that would be too narrow.

    Args:
        examiners: Those that have measured its accuracy, the one in working units first.
        excess: How many times the claimed errors the residual was on their probes.
        may_be_merged: Whether the noise leaves room for two heads behind one of the model's.
    """
    problem, estimate = examiners[0].problem, examiners[0].estimate
    judge = Judge(problem, estimate, max(excess, 1))
    usual = [UsualSizes(frames.sent(judge.units, e.frame), e.prober.usual_sizes) for e in examiners]
    as_users_send = UsualSizes(np.ones(problem.width), [1.0])
    sampler = Sampler(judge.model.attention, [*usual, as_users_send], problem.rng)
    coverage = _as_far_as_positions_are_known(judge, _whole_domain(problem, estimate, usual[0]))
    longest = max(examiners[0].by_length)
    if LONG <= longest < coverage.length:  # Under that, the probes have met a limit already.
        X = sampler.draw(coverage, 1, coverage.length)
        refused = judge.view.ask_unless_refused(X, expected=False) is None
        longest = judge.view.longest_accepted(X, longest) if refused else coverage.length
    coverage = coverage.but(length=min(longest, coverage.length))

    for rounds_left in reversed(range(_ROUNDS)):
        outcomes = _sample(judge, sampler, coverage)
        coverage = without_the_unanswered(coverage, outcomes)
        answered = [each for each in outcomes if each.answered]
        if not any(each.missed for each in answered):
            break
        departure = Departure(judge, coverage, answered)
        narrower = departure.narrowed()
        if not (narrower and rounds_left):
            raise departure.failure(may_be_merged)
        coverage = narrower
    if coverage.token_cap == math.inf and problem.survey.cap < math.inf:
        reason = "The black box clips or overflows on larger tokens."
        return coverage.capped(problem.survey.own_cap, reason)
    return coverage


def _sample(judge: Judge, sampler: Sampler, coverage: Coverage) -> list[Outcome]:
    """Asks one round of sequences, shortest first."""
    view = judge.view
    exact = view.box.digits is not None
    # Each new length costs a jitted black box a compilation. So it gets fewer, the same each run.
    per_octave = 1 if view.meter.on_device or exact else 2
    rng = np.random.default_rng(0) if view.meter.on_device else sampler.rng
    counts = {}
    for length in sampled_lengths(coverage.length, per_octave, rng):
        wanted = _SHORT_COUNT if length <= SHORT else _OCTAVE_COUNT // per_octave
        counts[length] = min(wanted, max((_EXACT_TOKENS if exact else _MOST_TOKENS) // length, 1))
    view.require(int(_LEAST_SHARE * sum(counts.values())))
    share = min(1, view.remaining / sum(counts.values()))
    outcomes = []
    for length, count in counts.items():
        outcomes += judge.ask(sampler.draw(coverage, max(int(share * count), 1), length))
    return outcomes


def _whole_domain(problem: Problem, estimate: Estimate, working: UsualSizes) -> Coverage:
    """Returns all that the black box is declared to take, and its numbers can hold."""
    box = problem.view.box
    length = limits.length_to_check(box.max_length)
    if isinstance(problem.view, Magnified):
        return Coverage(length, 1.0, RANGE, 1.0, zeros=False, magnified=True)
    usual = float(np.median(working.units)) * working.sizes[0]
    # Under this size a norm's ε decides the answer, and an ε so small is not measured.
    smallest = SMALLEST_SQUARE**0.5 if estimate.model.norm else min(usual, 1) / RANGE
    largest = largest_size(box, usual)
    return Coverage(length, min(smallest, usual), largest, usual, Domain.of(box).radius)


def _as_far_as_positions_are_known(judge: Judge, coverage: Coverage) -> Coverage:
    """Shortens the domain to where an error that grows with distance is within the tolerance."""
    estimate, tolerance = judge.estimate, judge.problem.tolerance
    positions = estimate.model.positions
    if coverage.length > LONG and positions and positions.table is not None:
        # Beyond its end a table is taken to be flat, which is a guess if it still changes there.
        last_quarter = positions.table[:, -max(positions.table.shape[1] // 4, 1) :]
        if np.any(np.ptp(last_quarter, axis=1) > tolerance * estimate.reference_sizes[0]):
            return coverage.shortened(LONG, "The bias by distance is not known for more tokens.")
    # Rough answers can hide positions that the model lacks.
    rough = NOISE_BOUND * judge.problem.survey.relative_noise > tolerance
    # No probe bounds the error this far off, and a claim passes if it is so many times too small.
    margin = NOISE_BOUND if positions else 1
    floor = estimate.diagnostics.get("position_floor", 0)
    error = max(margin * float(estimate.error), floor) if positions or rough else floor
    if LONG * max(error, tolerance) < error * coverage.length:
        # Whole multiples keep the lengths few, and so the compilations.
        length = LONG * max(1, int(tolerance / error))
        return coverage.shortened(length, "Positions are not known well enough for more tokens.")
    return coverage
