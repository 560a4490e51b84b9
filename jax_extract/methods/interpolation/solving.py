"""Run the schedule against a black box, and estimate the error of the model it gives."""

import numpy as np

from jax_extract.common.status import Failure, Status
from jax_extract.methods.interpolation import exact_path, float_path, stability
from jax_extract.methods.interpolation.degree import degree
from jax_extract.methods.interpolation.schedule import Schedule
from jax_extract.model.attention import Attention
from jax_extract.model.canonical import replace
from jax_extract.model.estimate import Errors, Estimate
from jax_extract.numerics import arithmetic, devices
from jax_extract.numerics.arithmetic import Real
from jax_extract.survey.problem import Problem

_DEGREE_SAMPLES = 8
"""Decodings that count the heads. One can hide a head whose value or gap is near zero there."""

_REPLICAS = 4
"""The largest of four changes is under a fifth of the true error about once in a thousand."""


def answer_noise(problem: Problem, scale: float) -> Real:
    """The noise of answers to tokens q+u, when q and u have norm `scale`."""
    return problem.survey.noise_at(2 * scale / problem.width**0.5)


def run_schedule(problem: Problem, schedule: Schedule, scale: float) -> Estimate:
    view, width = problem.view.during("decodings"), schedule.width
    u, q = schedule.directions(scale, problem.rng)
    pairs, noise = schedule.pairs(u, q), answer_noise(problem, scale)
    baselines = view.during("baselines").ask(pairs.q[: schedule.baselines, None])
    # Floats are asked at once. mpmath is asked a column at a time, to hold few of its numbers.
    asked = view.ask(pairs if view.box.digits is None else pairs[:width])
    heads = degree(asked[: min(width, _DEGREE_SAMPLES)], noise)
    shell = _headless(problem, schedule, q, baselines)
    if heads == 0:
        view.ask(pairs[len(asked) :])  # The schedule is fixed in advance, and so is its count.
        linear, offset = (error * schedule.affine for error in (noise * (width + 1) / scale, noise))
        return Estimate(shell, Errors.even(width, linear=linear, offset=offset))
    if view.box.digits is None:
        model, margin, errors = _solve_floats(
            problem, schedule, heads, (u, q), asked, baselines, noise
        )
    else:

        def ask(part: slice) -> np.ndarray:
            return asked if part.start == 0 else view.ask(pairs[part])

        *arrays, margin = exact_path.solve(schedule, heads, u, q, ask, baselines)
        model, errors = _with_heads(shell, schedule, *arrays), None

    bound = stability.analyse(model, schedule, pairs, margin)
    diagnostics = {
        "stability_constant": float(bound.constant),
        "noise_limit": float(bound.noise_limit),
        "pole_separation": bound.pole_separation,
        "matching_margin": margin,
        "digits_needed": bound.digits_for(problem.aim, problem.survey.spread),
    }
    return Estimate(model, errors or bound.errors_at(noise), diagnostics)


def _solve_floats(
    problem: Problem,
    schedule: Schedule,
    heads: int,
    bases: tuple[np.ndarray, np.ndarray],
    answers: np.ndarray,
    baselines: np.ndarray,
    noise: float,
) -> tuple[Attention, float, Errors]:
    """Solve, then solve again with the noise added once more: the change estimates the error."""
    u, q = bases

    def solve(extra: float) -> tuple[Attention, float]:
        y, f = (a + extra * problem.rng.standard_normal(a.shape) for a in (answers, baselines))
        with devices.full_precision():
            *arrays, margin = map(np.asarray, float_path.solve(schedule, heads, u, q, y, f))
        if not all(np.isfinite(array).all() for array in arrays):
            raise Failure(Status.INSUFFICIENT_PRECISION, "The decodings have no finite solution.")
        return _with_heads(_headless(problem, schedule, q, f), schedule, *arrays), float(margin)

    def change(other: Attention) -> tuple[Real, ...]:
        per_head = [arithmetic.norms(getattr(other, n) - getattr(model, n)) for n in "Wwv"]
        linear = other.skip + other.v.sum(axis=0) - model.skip - model.v.sum(axis=0)
        return *per_head, arithmetic.norm(linear), abs(other.offset - model.offset)

    model, margin = solve(0)
    changes = [change(solve(noise)[0]) for _ in range(_REPLICAS)]
    return (
        model,
        margin,
        Errors.even(schedule.width, *(np.max(part, axis=0) for part in zip(*changes, strict=True))),
    )


def _headless(
    problem: Problem, schedule: Schedule, q: np.ndarray, baselines: np.ndarray
) -> Attention:
    """The model without heads that gives the one-token answers."""
    width = schedule.width
    model = Attention(np.zeros((0, width, width)), np.zeros((0, width)))
    if problem.view.box.digits is not None:
        model = replace(model, digits=problem.view.box.digits)
    if not schedule.affine:
        return model
    linear = arithmetic.solve(schedule.lifted(q), baselines[: schedule.columns])
    return replace(model, skip=linear[:-1], offset=linear[-1])


def _with_heads(shell: Attention, schedule: Schedule, *arrays: np.ndarray) -> Attention:
    W, w, v = arrays
    skip = shell.skip - v.sum(axis=0) if schedule.affine else None
    return replace(shell, W=W, w=w, v=v, skip=skip)
