"""How much to ask: a little at first, and then as much more as the error that is left calls for.

A variance falls in proportion to the number of samples. An *effort* is that number as a multiple of
a first reading's.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from jax_extract.methods.stages.sphere import Sphere
from jax_extract.numerics.significance import SAFETY, TINY

_Found = TypeVar("_Found")

NEEDED = 0.75  # A first fit has a third more samples than unknowns, so it rests on this share.
MOST_EFFORT = 32  # A stage that needs more is left at the tolerance, or given up.
NEAR_ENOUGH = 1.15  # An error of so many times a goal meets it. The aim's margin allows for that.
ROUGHEST_START = 0.2  # The relative error of the scores from which the polish still converges.
MOST_GROWTH = 8  # A request is at most so many times all before it, which only roughly size it.


class Measured(NamedTuple):
    """Values and their squared errors. A variance with an axis of length 1 is summed along it."""

    value: np.ndarray
    variance: np.ndarray

    def merged(self, other: Self) -> Self:
        """Returns the best estimate from two independent measurements of the same values."""
        share = self.variance / (self.variance + other.variance + TINY)
        return type(self)(self.value + share * (other.value - self.value), share * other.variance)

    def less(self, other: Self) -> Self:
        """Returns the difference from an independent measurement."""
        return type(self)(self.value - other.value, self.variance + other.variance)

    def at(self, index: Any) -> Self:
        """Indexes the values and the variances alike."""
        return type(self)(self.value[index], self.variance[index])


def goal_for(sphere: Sphere, best: float = 0.0, stages: int = 3) -> float:
    """Returns the relative error that a stage should work towards, or infinity if none is of use.

    Args:
        sphere: Its problem has the aim and the tolerance.
        best: The least error that the stage could reach.
        stages: How many add their errors, which together must stay under the aim by a margin.
    """
    for limit in (sphere.problem.aim, sphere.problem.tolerance):
        goal = limit / (SAFETY * stages**0.5)
        if best <= goal:
            return goal
    return best if best < sphere.problem.tolerance else math.inf


def within_allowance(sphere: Sphere, queries: float, error: float, length: int = 0) -> float:
    """Returns the `queries`, or fewer if the relative error already meets the tolerance.

    Sequences of a `length` that is not short count for as many more.
    """
    if SAFETY * error > sphere.problem.tolerance:
        return queries
    return min(queries, sphere.most_for_aim * sphere.short / max(length, sphere.short))


def refine(
    sphere: Sphere,
    read: Callable[[float, Any], Measured],
    interpret: Callable[[Measured], tuple[_Found, float]],
    goal: float | None = None,
    found: Any = None,
) -> _Found:
    """Reads once, and then again with as much effort as the goal needs and the budget allows.

    Args:
        sphere: The black box.
        read: Measures with some effort, given what has been found so far.
        interpret: Returns what all measurements together show, and its error.
        goal: The error to reach. By default it follows from the aim.
        found: What was known before the first reading.
    """
    oversampling, waste, *_ = sphere.sampling
    before = sphere.view.meter.spent
    measured = read(1, found)
    cost = max(sphere.view.meter.spent - before, 1)
    found, error = interpret(measured)
    useful = oversampling - waste  # Samples for each unknown. The variance goes as one over this.
    for _ in range(sphere.sampling.retries):
        wanted = goal or goal_for(sphere, error * (useful / (oversampling * MOST_EFFORT)) ** 0.5)
        if not error > NEAR_ENOUGH * wanted or sphere.affordable < cost:
            break
        needed = (useful * ((error / wanted) ** 2 - 1) + waste) / oversampling
        effort = min(max(needed, 1), sphere.affordable / cost, MOST_EFFORT, MOST_GROWTH * useful)
        measured = measured.merged(read(effort, found))
        useful += oversampling * effort - waste
        found, error = interpret(measured)
    return found
