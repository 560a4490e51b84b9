"""Runs the schedule against a black box, and estimates the error of the model that it gives."""

from collections.abc import Callable

import jax
import numpy as np

from jax_extract.common.status import Failure, Status
from jax_extract.methods.interpolation import counting, exact_path, float_path, stability
from jax_extract.methods.interpolation.matching import Weights
from jax_extract.methods.interpolation.schedule import Schedule
from jax_extract.model.attention import Attention
from jax_extract.model.estimate import Errors, Estimate
from jax_extract.numerics import arithmetic, devices
from jax_extract.survey.problem import Problem

_COUNTING_DECODINGS = 8  # A single one can hide a head whose value or gap is near zero there.
_REPEATS = 4  # The largest of four changes is under a fifth of the true error once in a thousand.


def run_schedule(problem: Problem, schedule: Schedule, scale: float) -> Estimate:
    """Returns the model that the schedule gives, with directions of norm `scale`."""
    view = problem.view.during("decodings")
    width = schedule.width
    digits = view.box.digits
    u, q = schedule.directions(scale, problem.rng)
    pairs = schedule.pairs(u, q)
    noise = counting.answer_noise(problem, scale)
    baselines = view.during("baselines").ask(pairs.q[: schedule.baselines, None])
    answers = view.ask(pairs[:width] if digits else pairs)  # mpmath goes a column at a time.
    heads = counting.degree(answers[: min(width, _COUNTING_DECODINGS)], noise)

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
