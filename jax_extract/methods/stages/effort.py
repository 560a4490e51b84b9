"""How much to ask: a little, and then as much more as the error found calls for."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from jax_extract.numerics.significance import SAFETY, TINY
from jax_extract.survey.problem import Problem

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


class Plan(NamedTuple):
    """The size of first readings.

    Attributes:
        oversampling: Samples for each unknown.
        waste: A fit's variance goes as 1/(samples − waste·unknowns). It is 1 for random samples,
            and 0 for those that are chosen to be orthogonal.
        spare: Samples and dimensions beyond those multiples, for tiny problems.
        room: The core's size as a multiple of the rank. Its error reaches the whole matrix
            multiplied by rank/(size − rank).
        near, strides: How many consecutive distances, and evenly spaced far ones, show a rotation.
        tables: Whether every distance is asked about before any sign of a table of biases. If not,
            the few tokens that are asked are all lifted into sight.
    """

    oversampling: float
    waste: float
    spare: int
    room: float
    near: int
    strides: int
    tables: bool

    def samples(self, unknowns: int, effort: float = 1.0) -> int:
        return math.ceil(self.oversampling * effort * unknowns) + self.spare

    def core_size(self, rank: int) -> int:
        return math.ceil(self.room * rank) + self.spare


FOR_VECTORS = Plan(oversampling=1.3, waste=1, spare=4, room=1.5, near=8, strides=15, tables=True)
"""Less would save little and cost much. On SmolLM2's heads 8 strides left pairs mixed up, 12
served, and 15 still fit in one pack."""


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
    plan: Plan,
    read: Callable[[float], Reading],
    error: Callable[[Reading], float],
    fixed: float | None = None,
) -> Reading:
    """`read(effort)` as often as the goal, or a `fixed` one, needs: within half the budget left."""
    before, over, waste = problem.view.meter.spent, plan.oversampling, plan.waste
    reading, done = read(1), over - waste
    cost, found = problem.view.meter.spent - before, error(reading)
    for _ in range(_RETRIES):
        goal = fixed or goal_for(problem, found * (done / (over * MOST_EFFORT)) ** 0.5)
        affordable = problem.view.remaining / 2 / max(cost, 1)
        if not found > NEAR_ENOUGH * goal or affordable < 1:
            break
        wanted = (done * ((found / goal) ** 2 - 1) + waste) / over
        # A first reading's error is mostly that of its worst fits, which a little more mends.
        effort = min(max(wanted, 1), affordable, MOST_EFFORT, 8 * done)
        reading, done = reading.merged(read(effort)), done + over * effort - waste
        found = error(reading)
    return reading
