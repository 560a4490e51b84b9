"""Refine a model on fresh, ordinary queries, until the aim is met or the noise is reached."""

import numpy as np

from jax_extract.checking import frames
from jax_extract.checking.probes import informative_sizes
from jax_extract.engine import queries
from jax_extract.methods.refine import fitting
from jax_extract.methods.refine.fitting import Fit, Samples
from jax_extract.model.attention import Attention
from jax_extract.model.estimate import Estimate
from jax_extract.numerics import gauss_newton as solver
from jax_extract.numerics.arithmetic import joined
from jax_extract.numerics.significance import SAFETY
from jax_extract.survey.problem import Problem

_ROUNDS = 3
_WORTH_DOUBLING = 10
"""Each round doubles the queries. Beyond this shortfall, all of them would not come
near the aim."""

_SPARE_SAMPLES = 128
"""On top of two for each unknown, so that the tiniest models are still well determined."""

_STEPS, _COSTLY_STEPS = 16, 5
"""From a good start the digits double at each step. A matrix-free step gains two or three."""

_REWEIGHTINGS = 2
"""The second is for the samples that the start missed by far and the first descent has met."""

_DEPTHS = (1, 2, 3, 10)
"""Of scores. Soft attention shows W, and saturated attention shows v."""

_MOST_UNKNOWNS = 8000
"""A step costs the square of this in work, which is then half a minute of a CPU."""

_LOST = 0.3
"""An estimate with a larger error is no start for a descent. This is in the working units: what
is lost only in another frame shows in that frame's samples, and they can mend it."""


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
    feasible = estimate.error < _LOST and model.heads and unknowns < _MOST_UNKNOWNS
    if error * SAFETY < aim or not feasible:
        return estimate
    problem, best = problem.during("polish"), estimate
    count, samples = first_cost(model.heads, model.width), None
    for _ in range(_ROUNDS):
        if count > problem.view.remaining:
            break
        fresh = sample(problem, best, count)
        samples = fresh if samples is None else joined([samples, fresh])
        fit = fitting.fit(best.model, samples, steps=_STEPS if cheap else _COSTLY_STEPS)
        if cheap and not fit.estimate.with_uniform_heads().error * SAFETY < _WORTH_DOUBLING * aim:
            fit = min(fit, _robust_fit(best.model, samples), key=lambda each: each.misfit)
        fitted = fit.estimate
        fitted = best.but(model=fitted.model, errors=fitted.errors).with_uniform_heads()
        if (reached := frames.worst_error(problem, fitted)) < error:
            best, error = fitted, reached
        if not 1 < reached * SAFETY / aim < _WORTH_DOUBLING or error * SAFETY < aim:
            break
        count = len(samples.answers)
    return best


def _robust_fit(start: Attention, samples: Samples) -> Fit:
    """A descent that at first discounts the samples which it misses by far.

    A strong head is saturated in the samples of a far weaker one, and a rough start has some of
    them on the wrong side of its step. They have no slope to follow, and lead to a false minimum.
    """
    batches = fitting.by_length(samples.u, samples.q, samples.copies)
    for _ in range(_REWEIGHTINGS):
        predicted = [start(queries.written_out(batch))[:, None] for batch in batches]
        misses = abs(fitting.in_order(predicted, samples.copies) - samples.answers) / samples.noise
        usual = max(np.median(misses), 1)
        doubted = samples._replace(noise=samples.noise * np.hypot(usual, misses))
        start = fitting.fit(start, doubted, steps=_STEPS).estimate.model
    return fitting.fit(start, samples, steps=_STEPS)


def sample(problem: Problem, estimate: Estimate, count: int) -> Samples:
    """Queries at each head's own size, in every frame, and some with u = 0 for the linear part."""
    view, rng, model = problem.view, problem.rng, estimate.model
    every = frames.frames(problem, estimate)
    linear = min(4 * (model.width + 2), count // 4)  # Four for each of its unknowns, or so.
    u, q = rng.standard_normal((2, count, model.width))
    noise = np.empty(count)
    for k, frame in enumerate(every):
        at = np.arange(k, count, len(every))
        sizes = informative_sizes(estimate.rescaled(frame).model, frames.scale_in(problem, frame))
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
