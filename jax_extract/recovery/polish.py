"""Refine a model on fresh, ordinary queries, until the aim is met or the noise is reached."""

import numpy as np

from jax_extract.recovery import fitting, solver
from jax_extract.recovery.check import frames
from jax_extract.recovery.check.probes import telling_sizes
from jax_extract.recovery.estimate import Estimate
from jax_extract.recovery.fitting import Samples
from jax_extract.recovery.method import Problem
from jax_extract.recovery.significance import SAFETY

_ROUNDS = 3
_WORTH_DOUBLING = 10
"""Each round doubles the queries. Beyond this shortfall, all of them would not come
near the aim."""

_SPARE_SAMPLES = 128
"""On top of two for each unknown, so that the tiniest models are still well determined."""

_STEPS, _COSTLY_STEPS = 16, 5
"""From a good start the digits double at each step. A matrix-free step gains two or three."""

_DEPTHS = (1, 2, 3, 10)
"""Of scores. Soft attention shows W, and saturated attention shows v."""

_MOST_UNKNOWNS = 8000
"""A step costs the square of this in work, which is then half a minute of a CPU."""

_LOST = 0.3
"""An estimate with a larger error is no start for a descent."""


def is_cheap(heads: int, width: int) -> bool:
    """Whether a polish costs less than reading heads again."""
    return heads > 0 and fitting.unknowns(heads, width) <= solver.MOST_DENSE


def first_cost(heads: int, width: int) -> int:
    """The queries of a polish's first round."""
    return 2 * fitting.unknowns(heads, width) + _SPARE_SAMPLES


def polish(problem: Problem, estimate: Estimate) -> Estimate:
    """A better estimate if one is needed and can be had, and otherwise the same one.

    A large model is polished only if it would be refused as it is.
    """
    model, error = estimate.model, frames.worst_error(problem, estimate)
    cheap, unknowns = is_cheap(model.heads, model.width), fitting.unknowns(model.heads, model.width)
    aim = problem.aim if cheap else problem.tolerance
    if error * SAFETY < aim or not (error < _LOST and model.heads and unknowns < _MOST_UNKNOWNS):
        return estimate
    problem, best = problem.during("polish"), estimate
    count, samples = first_cost(model.heads, model.width), None
    for _ in range(_ROUNDS):
        if count > problem.view.remaining:
            break
        fresh = sample(problem, best, count)
        samples = fresh if samples is None else samples.joined(fresh)
        fitted = fitting.fit(best.model, samples, steps=_STEPS if cheap else _COSTLY_STEPS).estimate
        fitted = best.but(model=fitted.model, errors=fitted.errors).with_uniform_heads()
        if (reached := frames.worst_error(problem, fitted)) < error:
            best, error = fitted, reached
        if not 1 < reached * SAFETY / aim < _WORTH_DOUBLING or error * SAFETY < aim:
            break
        count = len(samples.answers)
    return best


def sample(problem: Problem, estimate: Estimate, count: int) -> Samples:
    """Queries at each head's own size, in every frame, and some with u = 0 for the linear part."""
    view, rng, model = problem.view, problem.rng, estimate.model
    every = frames.frames(problem, estimate)
    linear = min(4 * (model.width + 2), count // 4)  # Four for each of its unknowns, or so.
    u, q = rng.standard_normal((2, count, model.width))
    noise = np.empty(count)
    for k, frame in enumerate(every):
        at = np.arange(k, count, len(every))
        sizes = telling_sizes(estimate.rescaled(frame).model, frames.scale_in(problem, frame))
        sizes = sizes[rng.integers(model.heads, size=len(at))]
        sizes[:, 0] *= rng.choice(_DEPTHS, len(at))
        plain = at < linear
        sizes[plain] = np.outer(np.arange(plain.sum()) % 2, [0, max(problem.survey.scale, 1)])
        stretched = (
            frames.sent(t[at] * size[:, None], frame)
            for t, size in zip((u, q), sizes.T, strict=True)
        )
        u[at], q[at] = view.domain.shrink_pairs(*stretched)
        noise[at] = frames.noise_of(problem, model, np.stack([q[at] + u[at], q[at]], axis=1))
    copies = rng.choice(fitting.legal_copies(view), count)
    answers = fitting.in_order(view.ask_each(*fitting.by_length(u, q, copies)), copies)
    return Samples(u, q, copies, answers, noise)
