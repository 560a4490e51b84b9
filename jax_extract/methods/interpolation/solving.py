"""Asks interpolation's queries: counts the heads, runs the schedule, and estimates the error.

The number of heads is the lowest degree that explains a decoding's samples. For a rational R with
H poles, the Loewner matrix (R(m) − R(n)) / (m − n) has rank H. A constant cancels in it, so no
baseline is needed.
"""

from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Shaped

from jax_extract.common import limits
from jax_extract.common.status import Failure, Status
from jax_extract.engine.queries import Pairs
from jax_extract.methods.interpolation import exact_path, float_path, stability
from jax_extract.methods.interpolation.matching import Weights
from jax_extract.methods.interpolation.schedule import Schedule
from jax_extract.model.attention import Attention
from jax_extract.model.estimate import Errors, Estimate
from jax_extract.numerics import arithmetic, devices
from jax_extract.numerics.arithmetic import Real
from jax_extract.numerics.significance import NOISE_BOUND
from jax_extract.survey.problem import Problem

_COUNTING_DECODINGS = 8  # A single one can hide a head whose value or gap is near zero there.
_REPEATS = 4  # The largest of four changes is under a fifth of the true error once in a thousand.

_PIVOT = 10 * NOISE_BOUND  # In units of the noise, which elimination amplifies up to ten times.
_SAMPLED_POLES = 64  # A count takes three decodings, or fewer if they hold more poles than this.


def run_schedule(problem: Problem, schedule: Schedule, scale: float) -> Estimate:
    """Returns the model that the schedule gives, with directions of norm `scale`."""
    view = problem.view.during("decodings")
    width = schedule.width
    digits = view.box.digits
    u, q = schedule.directions(scale, problem.rng)
    pairs = schedule.pairs(u, q)
    noise = _answer_noise(problem, scale)
    baselines = view.during("baselines").ask(pairs.q[: schedule.baselines, None])
    answers = view.ask(pairs[:width] if digits else pairs)  # mpmath goes a column at a time.
    heads = degree(answers[: min(width, _COUNTING_DECODINGS)], noise)

    def as_model(weights: Weights, baselines: np.ndarray) -> Attention:
        W, w, v, _ = weights
        if not schedule.affine:
            return Attention(W, v, digits=digits)
        linear = arithmetic.solve(schedule.lifted(q), baselines[: len(q)])
        skip = linear[:-1] - v.sum(axis=0)
        return Attention(W, v, w=w, skip=skip, offset=linear[-1], digits=digits)

    def column(j: int) -> np.ndarray:
        return (view.ask(pairs[j * width : (j + 1) * width]) if j else answers)[:, : 2 * heads]

    def solve(extra_noise: float = 0.0) -> tuple[Attention, float]:
        if digits:
            weights = exact_path.solve(schedule, u, q, column, baselines)
            return as_model(weights, baselines), weights.margin
        noisy = [problem.rng.normal(exact, extra_noise) for exact in (answers, baselines)]
        with devices.full_precision():
            weights = jax.device_get(float_path.solve(schedule, heads, u, q, *noisy))
        if not (np.isfinite(weights.W).all() and np.isfinite(weights.v).all()):
            raise Failure(Status.INSUFFICIENT_PRECISION, "The decodings have no finite solution.")
        return as_model(weights, noisy[1]), weights.margin

    if heads == 0:
        view.ask(pairs[len(answers) :])  # The schedule is fixed in advance, and so is its count.
        nothing = Weights(np.zeros((0, width, width)), None, np.zeros((0, width)), np.inf)
        offset = noise * schedule.affine
        errors = Errors.even(width, linear=offset * (width + 1) / scale, offset=offset)
        return Estimate(as_model(nothing, baselines), errors)
    model, margin = solve()
    measured = None if digits else _errors_by_repeating(model, lambda: solve(noise)[0])
    bounds, diagnostics = stability.analyse(problem, model, schedule, pairs, float(margin))
    return Estimate(model, measured or Errors(*(part * noise for part in bounds)), diagnostics)


def _errors_by_repeating(model: Attention, solve_with_noise: Callable[[], Attention]) -> Errors:
    """Takes for the errors how far the model moves when the noise is added once more."""
    changes = []
    for _ in range(_REPEATS):
        change = jax.tree.map(np.subtract, solve_with_noise(), model)
        linear = arithmetic.norm(change.skip + change.v.sum(axis=0))
        of_heads = map(arithmetic.norms, (change.W, change.w, change.v))
        changes.append((*of_heads, linear, abs(change.offset)))
    return Errors.even(model.width, *(np.max(part, axis=0) for part in zip(*changes, strict=True)))


def count_heads(problem: Problem, scale: float) -> int:
    """Doubles a bound on the number of heads until fewer show, and returns that number."""
    most = int(min(limits.MAX_HEADS + 1, (problem.view.domain.max_length - 1) / 2))
    bound = min(2, most)
    # At the longest queries allowed, the bound stands. The final check will tell if it is wrong.
    while (found := sampled_degree(problem, scale, bound)) == bound and bound < most:
        bound = min(2 * bound, most)
    if found > limits.MAX_HEADS:
        message = f"The black box has over {limits.MAX_HEADS} heads, or is not attention."
        raise Failure(Status.LIMIT_EXCEEDED, message)
    return max(found, 1)


def sampled_degree(problem: Problem, scale: float, bound: int) -> int:
    """Returns the number of heads, up to `bound`, that a few fresh decodings show."""
    bound = int(min(bound, (problem.view.domain.max_length - 1) / 2))
    index = np.arange(np.clip(_SAMPLED_POLES // bound, 1, 3))
    directions = problem.rng.standard_normal((2, len(index), problem.width))
    u, q = scale * directions / np.linalg.norm(directions, axis=2, keepdims=True)
    samples = problem.view.ask(Pairs(u, q, index, index, tuple(range(1, 2 * bound + 1))))
    return degree(samples, _answer_noise(problem, scale))


def _answer_noise(problem: Problem, scale: float) -> Real:
    """Returns the noise of answers to tokens q+u, when q and u have norm `scale`."""
    return problem.survey.noise_at(2 * scale / problem.width**0.5)


def degree(samples: Shaped[np.ndarray, "decodings copies"], noise: Real) -> int:
    """Returns the highest rank, above the noise, of the decodings' Loewner matrices."""
    m = np.arange(samples.shape[1])
    gaps = (m[0::2, None] - m[None, 1::2]).astype(samples.dtype)
    return max(_rank((R[0::2, None] - R[None, 1::2]) / gaps, _PIVOT * noise) for R in samples)


def _rank(matrix: np.ndarray, threshold: Real) -> int:
    """Counts pivots. Complete pivoting serves floats and `mpf` alike, and mpmath has none."""
    for rank in range(len(matrix)):
        row, column = np.unravel_index(np.argmax(abs(matrix)), matrix.shape)
        if abs(matrix[row, column]) <= threshold:
            return rank
        matrix = matrix - np.outer(matrix[:, column], matrix[row] / matrix[row, column])
    return len(matrix)
