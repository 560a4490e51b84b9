"""How many samples a fit asks for: at first, and in each later round."""

import math

from jax_extract import checking
from jax_extract.engine.blackbox import Interface
from jax_extract.methods.fit import epsilon, order
from jax_extract.methods.fit.descent import Student
from jax_extract.methods.fit.samples import FEW_HEADS
from jax_extract.model.estimate import Estimate
from jax_extract.numerics.significance import SAFETY, Z_USUAL
from jax_extract.survey.problem import Problem

_FIRST = 4.5
"""Equations for each unknown of a few dense heads. With fewer, the search memorises its samples."""

_FEWEST = 1024
"""Samples, for the tiniest layers."""

_MOST_FEATURES = 2**27
"""The numbers in the features of all samples: a gigabyte. A descent's peak is five times that."""

_MOST_FOR_AIM, _MOST_UNASKED = 4, 32
"""Without a budget, a fit gets up to so many times its first samples: the first once it is within
the tolerance, and otherwise the second, which takes a minute at width 16."""

_GROWTH = 3
"""A round multiplies the samples by at most this, since it is steered by the round before."""

_FOR_ONE_NUMBER, _FOR_VECTORS = 0.4, 0.25
"""The most of a budget that is left for the check, which must average noise near the tolerance.
Its bound is the fit's error and its own noise together, and was least at about these shares."""

_ONCE_WITHIN = 0.5
"""How much more a fit of vectors leaves, once it is well within the tolerance. One number cannot
part the heads' errors, so there a better fit lowers the bound more than a longer check does."""


def first_count(box: Interface) -> int:
    """Each answer gives an equation for every head that its outputs can tell apart."""
    equations = _FIRST * FEW_HEADS * (box.width + 1) ** 2
    return max(_FEWEST, round(equations / min(box.outputs or 1, FEW_HEADS)))


def most_samples(box: Interface, heads: int) -> int:
    """As many as fit in memory."""
    return _MOST_FEATURES // ((heads + 2) * box.width + 1 + (box.outputs or 1))


def next_count(problem: Problem, student: Student, estimate: Estimate, first: int) -> int:
    """How many samples to add. None are, once the aim is met or the tolerance is out of reach."""
    size, error, view = student.samples.size, float(estimate.error), problem.view
    if not (student.heads and error < 1):
        return 0
    spare = view.remaining - order.cost(student.heads) - epsilon.TOKENS
    _, values, largest = estimate.reference_sizes
    noise_on_weakest = float(problem.survey.relative_noise * largest / values.min())
    outputs = min(view.box.outputs or 1, FEW_HEADS)
    near = min(1, (Z_USUAL * noise_on_weakest / problem.tolerance) ** 2 / outputs)
    share = _FOR_VECTORS if outputs > 1 else _FOR_ONE_NUMBER
    for_check = min(checking.most_queries(student.heads, near), share * (view.remaining + size))
    possible = spare - for_check
    for_aim = possible - near * _ONCE_WITHIN * for_check * (outputs > 1)
    if view.remaining == math.inf:
        for_aim, possible = _MOST_FOR_AIM * first - size, _MOST_UNASKED * first - size
    possible = min(possible, most_samples(view.box, student.heads) - size)
    # Errors fall as the root of the samples, and faster when steered ones first join random ones.
    if (
        size > first
        and error**2 * size / (size + max(possible, 0)) > (SAFETY * problem.tolerance) ** 2
    ):
        return 0
    needed, wanted = (
        size * ((SAFETY * error / goal) ** 2 - 1) for goal in (problem.tolerance, problem.aim)
    )
    count = min(max(needed, min(wanted, for_aim)), possible)
    if count > (_GROWTH + 1) * size:
        return (_GROWTH - 1) * size
    return int(count) if count > size / 4 else 0
