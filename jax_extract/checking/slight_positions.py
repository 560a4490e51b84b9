"""The test for slight positions, which noise would hide from a model that has none.

Copies of x stand among copies of q, once at the front and once as late as they can. Without
positions the two answers are the same, whatever the errors of the model. A *drift* is the relative
change in a head's scores that would explain a difference between them.
"""

import numpy as np
from jaxtyping import Float

from jax_extract.checking import steering
from jax_extract.checking.probes import MIDDLE
from jax_extract.model.estimate import Estimate
from jax_extract.model.positions import LONG
from jax_extract.numerics.arithmetic import norms, rms
from jax_extract.numerics.significance import (
    MISFIT_BOUND,
    NOISE_BOUND,
    TINY,
    Z_BOUND,
    Z_RARE,
    Z_USUAL,
)
from jax_extract.survey.causes import Ordered
from jax_extract.survey.problem import Problem

_PROBES = 8  # Pairs for each head and layout.
_REPEATS = 4  # Of each probe. One test in twenty then raises a false alarm.
_REPEATS_AFTER_ALARM = 16  # An alarm is therefore tested again, with more.
_BUDGET_SHARE = 0.4  # Of what is left. The rest is the check's.
_PATIENCE = 2**15  # Queries that it may take however few the run took, as a model's check does.
_GROWTH = 1.5  # Of the repeats in each round, while positions could still hide in the noise.

_ORDERED = (
    "The black box is position-dependent: moving a token changes its answer, as with rotary "
    "positions, a relative bias or a sliding window. This model has none. Unmixing reads them, "
    "from all of the layer's outputs, and IsolationByValue from one number in float32 or better."
)


def could_pass_the_survey(problem: Problem) -> bool:
    """Whether positions over the tolerance could have gone unseen so far."""
    # The survey sees a change of so many times the noise over a distance of 1.
    return bool(MISFIT_BOUND * problem.survey.relative_noise * LONG > problem.tolerance)


def is_testable(problem: Problem, estimate: Estimate) -> bool:
    """Whether a model is good enough to be worth the test, and says that order does not matter."""
    heads = estimate.model.attention
    ignores_order = heads.is_plain and not heads.positions
    is_float = problem.is_in_floats(heads)
    return bool(heads.heads and ignores_order and is_float and estimate.error <= problem.tolerance)


def tested(problem: Problem, estimate: Estimate) -> Estimate:
    """Returns the estimate with the drifts among its errors, and with its `position_floor`.

    Raises:
        Ordered: If a drift that is seen is over the tolerance.
    """
    length = length_to_test(problem)
    middle = min(MIDDLE, length)
    near, _ = _drifts(problem, estimate, middle, middle // 2)
    # A steady change shows most between the halves of the longest sequence, so look harder there.
    far, bounds = _drifts(problem, estimate, length, length // 2, thorough=True)
    # A window that drops few tokens shows only on one that outweighs all the rest, if any can.
    first, _ = _drifts(problem, estimate, length, 1)
    seen = np.max([near, far, first], axis=0)
    if seen.max() > problem.tolerance:
        raise Ordered(_ORDERED)
    return with_floor(estimate.with_errors_of_at_least(seen), float(bounds.max()))


def with_floor(estimate: Estimate, floor: float) -> Estimate:
    """Returns the estimate with the least drift that would have been seen."""
    return estimate.but(diagnostics={**estimate.diagnostics, "position_floor": floor})


def length_to_test(problem: Problem) -> int:
    """Returns the length to test at. Raises `Ordered` if positions plainly matter there."""
    view = problem.view
    X = steering.random_pairs(problem, 2 * _PROBES)
    length = int(min(LONG, view.domain.max_length))
    trial = X[:1, [0] * length]
    if view.ask_unless_refused(trial, expected=False) is None:
        length = view.longest_accepted(trial, 3)
    # Long sums round worse than the survey's, so the change must also be one that matters.
    allowed = NOISE_BOUND * problem.survey.noise + problem.tolerance * problem.survey.spread
    if rms(_effect_of_moving(problem, X, length, length // 2)) > allowed:
        raise Ordered(_ORDERED)
    return length


def fewest_queries(heads: int) -> int:
    """Returns what the test takes: two for each pair of a first look, and of three layouts."""
    return 2 * _PROBES * (2 + 3 * _REPEATS * heads)


def _drifts(
    problem: Problem, estimate: Estimate, length: int, copies: int, thorough: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each head's drift as seen, and the largest steady one that the answers allow.

    The layout is so many copies of x in a sequence of this length.
    """
    model = estimate.model.attention
    owners = np.arange(model.heads).repeat(_PROBES)
    X = steering.steered_pairs(model, steering.token_size(problem), owners, problem.rng).X
    even_score = np.log(length / copies - 1)  # At this score, x gets half of the attention.
    if even_score > 1:
        is_owner = owners[:, None] == np.arange(model.heads)
        X = steering.with_scores(model, X, np.array(even_score), is_owner)
    slopes = steering.derivatives(model, X, owners, even_score)[1].reshape(model.heads, _PROBES, -1)
    directions = slopes / (np.linalg.norm(slopes, axis=2, keepdims=True) + TINY)
    # An error in a bias moves a score by itself, and one in W by the square of a token's size.
    score_sizes = estimate.reference_sizes[0] * min(rms(model.normalised(X)) ** 2, 1)
    sensitivity = norms(slopes) * score_sizes / 2 + TINY  # Tokens move by only half the length.

    def ask(repeats: int) -> Float[np.ndarray, "repeats heads probes"]:
        nearby = steering.nudged(np.tile(X, (repeats, 1, 1)), problem.rng)
        changes = _effect_of_moving(problem, nearby, length, copies)
        return np.vecdot(changes.reshape(-1, *slopes.shape), directions)

    changes = ask(_REPEATS)
    if _seen_and_bound(changes, problem.survey.noise, Z_USUAL)[0].any():
        changes = ask(_REPEATS_AFTER_ALARM)
    queries = min(_BUDGET_SHARE * problem.view.remaining, max(problem.view.meter.spent, _PATIENCE))
    most_repeats = int(queries / (2 * len(X))) if thorough else 0
    while True:
        seen, bound = _seen_and_bound(changes, problem.survey.noise, Z_RARE) / sensitivity
        if len(changes) >= most_repeats or not seen.max() <= problem.tolerance < bound.max():
            return seen, bound
        repeats = min(int(_GROWTH * len(changes)), most_repeats)
        changes = np.concatenate([changes, ask(repeats - len(changes))])


def _seen_and_bound(
    changes: Float[np.ndarray, "repeats heads probes"], noise: float, z: float
) -> Float[np.ndarray, "2 heads"]:
    """Returns the norm of each head's mean change if it is z times its noise, and a bound on it.

    In units of the noise's square, a true square t is measured as t + 1, with a variance of
    (2 + 4t)/freedom. The bound is the t that lies `Z_BOUND` over the measurement.
    """
    # Rounded answers may happen not to scatter at all.
    variances = np.maximum(changes.var(axis=0, ddof=1), (2 * noise) ** 2 / _PROBES) / len(changes)
    scatter = np.sqrt(variances.sum(axis=1))
    freedom = 1 / np.sum((variances / scatter[:, None] ** 2) ** 2, axis=1)
    size = norms(changes.mean(axis=0))
    measured = np.maximum((size / scatter) ** 2 - 1, 0)
    spread = 2 * Z_BOUND**2 / freedom
    square = measured + spread + np.sqrt(spread * (1 + 2 * measured + spread))
    return np.stack([size * (size > z * scatter), scatter * np.sqrt(square)])


def _effect_of_moving(problem: Problem, X: np.ndarray, length: int, copies: int) -> np.ndarray:
    """Returns how the answer to each pair changes as the copies of x move from front to back."""
    early = (np.arange(length) >= copies).astype(int)
    late = np.append(early[-2::-1], 1)
    parts = np.array_split(X, -(-len(X) // LONG))  # Long sequences are written out few at a time.
    asked = (problem.view.ask_each(part[:, early], part[:, late]) for part in parts)
    return np.concatenate([first - second for first, second in asked])
