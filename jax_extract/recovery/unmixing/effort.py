"""How much to ask: a little, and then as much more as the error found calls for."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from jax_extract.recovery.method import Problem
from jax_extract.recovery.significance import SAFETY, TINY

OVERSAMPLING, _SPARE = 1.3, 4
"""Samples for each unknown in a first reading, and some more for tiny problems. The variance of a
fit goes as 1/(samples − unknowns), so fewer would save little and cost much."""

NEEDED = 0.75
"""A first fit has a third more samples than unknowns, so it rests on this share of them."""

MOST_EFFORT = 32
"""Times a first reading. A stage that needs more is left at the tolerance, or given up."""

NEAR_ENOUGH = 1.15
"""The margin under the aim has room for this much, and a further reading costs a third more."""

ROUGHEST_START = 0.2
"""The relative error of the scores from which the polish still converges."""

_RETRIES = 3
"""Each is sized from those before, and may be some eight times as large as they were together."""


class Reading(NamedTuple):
    """Values, and their squared errors summed along the axes on which `variance` has length 1."""

    value: np.ndarray
    variance: np.ndarray

    def merged(self, other: Self) -> Self:
        share = self.variance / (self.variance + other.variance + TINY)
        return type(self)(self.value + share * (other.value - self.value), share * other.variance)


def samples(unknowns: int, effort: float) -> int:
    return math.ceil(OVERSAMPLING * effort * unknowns) + _SPARE


def goal_for(problem: Problem, best: float = 0.0, stages: int = 3) -> float:
    """The error to work towards in a stage that can get to `best`, or infinity if none is of use.

    So many `stages` add their errors, and together must stay under the aim by a margin.
    """
    goals = (each / (SAFETY * stages**0.5) for each in (problem.aim, problem.tolerance))
    return next(
        (goal for goal in goals if best <= goal), best if best < problem.tolerance else math.inf
    )


def refined(
    problem: Problem,
    read: Callable[[float], Reading],
    error: Callable[[Reading], float],
    fixed: float | None = None,
) -> Reading:
    """`read(effort)` as often as the goal, or a `fixed` one, needs: within half the budget left."""
    before = problem.view.meter.spent
    reading, done = read(1), OVERSAMPLING - 1
    cost, found = problem.view.meter.spent - before, error(reading)
    for _ in range(_RETRIES):
        goal = fixed or goal_for(problem, found * (done / (OVERSAMPLING * MOST_EFFORT)) ** 0.5)
        affordable = problem.view.remaining / 2 / max(cost, 1)
        if not found > NEAR_ENOUGH * goal or affordable < 1:
            break
        wanted = (done * ((found / goal) ** 2 - 1) + 1) / OVERSAMPLING
        # A first reading's error is mostly that of its worst fits, which a little more mends.
        effort = min(max(wanted, 1), affordable, MOST_EFFORT, 8 * done)
        reading, done = reading.merged(read(effort)), done + OVERSAMPLING * effort - 1
        found = error(reading)
    return reading
