"""The errors that a fit's own queries cannot show: slight positions, and a norm's ε.

A fit has no positions, nor has isolation, and noise would hide slight ones. So copies of x stand
among copies of q, once at the front and once as late as they can. Without positions the two
answers are the same, whatever the errors of the model. A *drift* is the relative change in a
head's scores that would explain a difference between them.

The survey takes too few answers for ε, if those are rough. The odd part of the answer to one token
x is skip·x + norm(x)·Σ_h v_h. The fit has given the skip and the values, so tokens of about the
size √ε leave ε as the only unknown.
"""

import numpy as np
from jaxtyping import Float

from jax_extract.checking import steering
from jax_extract.checking.probes import MIDDLE
from jax_extract.methods.fit.asking import random_pairs, token_size
from jax_extract.model.estimate import Estimate
from jax_extract.model.norm import SMALLEST_SQUARE, Norm
from jax_extract.model.positions import LONG
from jax_extract.numerics.arithmetic import norms, rms
from jax_extract.numerics.significance import MISFIT_BOUND, NOISE_BOUND, TINY, Z_RARE, Z_USUAL
from jax_extract.survey.causes import Ordered
from jax_extract.survey.problem import Problem

_PROBES = 8  # Pairs for each head and layout.
_REPEATS = 4  # Of each probe. One test in twenty then raises a false alarm.
_REPEATS_AFTER_ALARM = 16  # An alarm is therefore tested again, with more.
_BUDGET_SHARE = 0.4  # Of what is left. The rest is the check's.
_GROWTH = 1.5  # Of the repeats in each round, while positions could still hide in the noise.
_DEVIATIONS = 2  # By which a measured change is raised to a bound, as in the check.

_ORDERED = (
    "The black box is position-dependent: moving a token changes its answer, as with rotary "
    "positions, a relative bias or a sliding window. Fit and Isolation read none. Unmixing does, "
    "from all of the layer's outputs, and IsolationByValue from one number in float32 or better."
)

_EPSILON_TOKENS = 512  # They give ε to about half the relative noise, even from one output.
_NEWTON_STEPS = 4  # From a start within a factor of two.
_NUDGE = 1e-3  # The relative step of the finite difference. A smaller change in ε is ignored.


def may_hide_positions(problem: Problem, estimate: Estimate) -> bool:
    """Whether positions over the tolerance could have passed the survey."""
    model = estimate.model
    is_tested = "position_floor" in estimate.diagnostics
    if is_tested or model is not model.attention or model.digits:
        return False
    # It sees a change of so many times the noise over a distance of 1.
    unseen = MISFIT_BOUND * problem.survey.relative_noise * LONG
    return bool(estimate.error <= problem.tolerance < unseen)


def with_hidden_errors(problem: Problem, estimate: Estimate, length: int) -> Estimate:
    """Adds the errors that short sequences of full-sized tokens cannot show: ε and positions."""
    if not (estimate.model.heads and estimate.error <= problem.tolerance):
        return estimate
    estimate, epsilon_error = with_better_epsilon(problem.during("epsilon"), estimate)
    # The verdict rests on these answers, so they may not come from a journal.
    afresh = problem.through(problem.view.during("order").but(fresh=True))
    drifts, bounds = _all_drifts(afresh, estimate, length)
    unseen = np.maximum(drifts, epsilon_error)
    growth = np.maximum(1, unseen / (estimate.head_errors + TINY))[:, None]
    W, w, v, *_ = estimate.errors
    errors = estimate.errors._replace(W=W * growth[..., None], w=w * growth, v=v * growth)
    return estimate.but(errors=errors, diagnostics={"position_floor": float(bounds.max())})


def length_to_test(problem: Problem) -> int:
    """Returns the length to test at. Raises `Ordered` if positions plainly matter there."""
    view = problem.view
    X = random_pairs(problem, 2 * _PROBES)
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
    """Returns what `with_hidden_errors` takes: two for each probe in three layouts, and ε's."""
    return 2 * 3 * _PROBES * _REPEATS * heads + _EPSILON_TOKENS


def _all_drifts(problem: Problem, estimate: Estimate, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns each head's drift as seen, and the largest steady one that the answers allow.

    Raises:
        Ordered: If a drift that is seen is over the tolerance.
    """
    middle = min(MIDDLE, length)
    near, _ = _drifts(problem, estimate, middle, middle // 2)
    # A steady change shows most between the halves of the longest sequence, so look harder there.
    far, bound = _drifts(problem, estimate, length, length // 2, thorough=True)
    # A window that drops few tokens shows only on one that outweighs all the rest, if any can.
    first, _ = _drifts(problem, estimate, length, 1)
    seen = np.max([near, far, first], axis=0)
    if seen.max() > problem.tolerance:
        raise Ordered(_ORDERED)
    return seen, bound


def _drifts(
    problem: Problem, estimate: Estimate, length: int, copies: int, thorough: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """As `_all_drifts`, for one layout: so many copies of x in a sequence of this length."""
    model = estimate.model
    owners = np.arange(model.heads).repeat(_PROBES)
    X = steering.steered_pairs(model, token_size(problem), owners, problem.rng).X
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
    queries = min(_BUDGET_SHARE * problem.view.remaining, problem.view.meter.spent)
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
    (2 + 4t)/freedom. The bound is the t that lies `_DEVIATIONS` over the measurement.
    """
    # Rounded answers may happen not to scatter at all.
    variances = np.maximum(changes.var(axis=0, ddof=1), (2 * noise) ** 2 / _PROBES) / len(changes)
    scatter = np.sqrt(variances.sum(axis=1))
    freedom = 1 / np.sum((variances / scatter[:, None] ** 2) ** 2, axis=1)
    size = norms(changes.mean(axis=0))
    measured = np.maximum((size / scatter) ** 2 - 1, 0)
    spread = 2 * _DEVIATIONS**2 / freedom
    square = measured + spread + np.sqrt(spread * (1 + 2 * measured + spread))
    return np.stack([size * (size > z * scatter), scatter * np.sqrt(square)])


def _effect_of_moving(problem: Problem, X: np.ndarray, length: int, copies: int) -> np.ndarray:
    """Returns how the answer to each pair changes as the copies of x move from front to back."""
    early = (np.arange(length) >= copies).astype(int)
    late = np.append(early[-2::-1], 1)
    parts = np.array_split(X, -(-len(X) // LONG))  # Long sequences are written out few at a time.
    asked = (problem.view.ask_each(part[:, early], part[:, late]) for part in parts)
    return np.concatenate([first - second for first, second in asked])


def with_better_epsilon(problem: Problem, estimate: Estimate) -> tuple[Estimate, float]:
    """Returns the estimate with ε read again, and the error of ε as `compare` counts it."""
    norm = problem.survey.norm
    if norm is None:
        return estimate, 0.0
    view = problem.view
    unit = norm.epsilon + SMALLEST_SQUARE
    X = view.box.as_received(view.domain.draw(problem.rng, unit**0.5, _EPSILON_TOKENS // 2, 1))
    from_heads = view.but(odd=True).ask(X) / 2 - X[:, 0] @ estimate.model.skip_weights
    values = estimate.model.value_factors.dense().sum(axis=0)

    def misses_at(epsilon: float) -> np.ndarray:
        return from_heads - Norm(norm.kind, epsilon)(X[:, 0]) @ values

    epsilon = norm.epsilon
    for _ in range(_NEWTON_STEPS):
        misses = misses_at(epsilon)
        slope = (misses - misses_at(epsilon + _NUDGE * unit)) / _NUDGE
        epsilon = max(epsilon + unit * np.sum(slope * misses) / (np.sum(slope**2) + TINY), 0)
    error = rms(misses) / (np.linalg.norm(slope) + TINY)
    agrees = abs(epsilon - norm.epsilon) < _NUDGE * unit + Z_USUAL * error
    if agrees and problem.survey.relative_noise < error:
        return estimate, 0.0
    better = estimate.model.but(normalisation=Norm(norm.kind, float(epsilon)))
    return estimate.but(model=better), float(Z_USUAL * error)
