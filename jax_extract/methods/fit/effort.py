"""How many samples a fit asks for. Its error falls as the square root of their number."""

import math

from jax_extract import checking
from jax_extract.checking import slight_positions
from jax_extract.engine.blackbox import Interface
from jax_extract.methods.fit import epsilon
from jax_extract.methods.fit.student import FEW_HEADS
from jax_extract.model.estimate import Estimate
from jax_extract.numerics.significance import SAFETY, Z_USUAL
from jax_extract.survey.problem import Problem

_EQUATIONS = 4.5  # For each unknown of a few dense heads. With fewer, the search memorises them.
_FEWEST = 1024  # Samples, for the tiniest layers.
_MOST_FEATURES = 2**27  # Of all samples together: a gigabyte. A descent's peak is several.
_MOST_FOR_AIM = 4  # Times the first samples, with no budget, once the tolerance is met.
_MOST_FOR_TOLERANCE = 32  # The same, until it is met.
_GROWTH = 3  # A round multiplies the samples by about this at most, as the round before steers it.

# The most of a budget that is left to the check, which must average noise near the tolerance. Its
# bound is the fit's error and its own noise together, and is least at about these shares.
_CHECK_SHARE_NUMBER = 0.4
_CHECK_SHARE_VECTOR = 0.25
# A fit of vectors leaves this much more once it is well within the tolerance. One number cannot
# part the heads' errors, so there a better fit lowers the bound more than a longer check does.
_CHECK_EXTRA = 0.5


def first_count(box: Interface) -> int:
    """Returns the samples of a first search. A vector gives equations for a few heads at once."""
    equations = _EQUATIONS * FEW_HEADS * (box.width + 1) ** 2
    return max(_FEWEST, round(equations / min(box.outputs or 1, FEW_HEADS)))


def most_samples(box: Interface, heads: int) -> int:
    """Returns how many samples fit in memory."""
    return _MOST_FEATURES // ((heads + 2) * box.width + 1 + (box.outputs or 1))


def next_count(problem: Problem, estimate: Estimate, size: int, first: int) -> int:
    """Returns how many samples to add: none, once the aim is met or the tolerance is hopeless.

    Args:
        problem: Its goals and its budget count.
        estimate: The fit so far.
        size: The samples so far.
        first: The samples with which the search ended.
    """
    error = float(estimate.error)
    if not (estimate.model.heads and error < 1):
        return 0
    if problem.view.remaining == math.inf:
        for_aim: float = _MOST_FOR_AIM * first - size
        possible: float = _MOST_FOR_TOLERANCE * first - size
    else:
        for_aim, possible = _within_budget(problem, estimate, size)
    possible = min(possible, most_samples(problem.view.box, estimate.model.heads) - size)
    # The first steered samples lower the error faster than by the root, so they are always tried.
    least_error = error * math.sqrt(size / (size + max(possible, 0)))
    if size > first and least_error > SAFETY * problem.tolerance:
        return 0
    needed = size * ((SAFETY * error / problem.tolerance) ** 2 - 1)
    wanted = size * ((SAFETY * error / problem.aim) ** 2 - 1)
    count = min(max(needed, min(wanted, for_aim)), possible)
    if count > (_GROWTH + 1) * size:
        return (_GROWTH - 1) * size
    return int(count) if count > size / 4 else 0


def _within_budget(problem: Problem, estimate: Estimate, size: int) -> tuple[float, float]:
    """Returns the queries that may still be spent on the aim, and on the tolerance.

    The rest are left to the check. Its `difficulty` is 1 where it must average all that it can.
    """
    view = problem.view
    heads = estimate.model.heads
    outputs = min(view.box.outputs or 1, FEW_HEADS)
    _, values, largest = estimate.reference_sizes
    noise_on_weakest = float(problem.survey.relative_noise * largest / values.min())
    difficulty = min(1, (Z_USUAL * noise_on_weakest / problem.tolerance) ** 2 / outputs)
    share = _CHECK_SHARE_VECTOR if outputs > 1 else _CHECK_SHARE_NUMBER
    for_check = min(checking.most_queries(heads, difficulty), share * (view.remaining + size))
    possible = view.remaining - epsilon.QUERIES - slight_positions.fewest_queries(heads) - for_check
    return possible - difficulty * _CHECK_EXTRA * for_check * (outputs > 1), possible
