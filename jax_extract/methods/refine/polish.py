"""The polish: least squares on fresh, ordinary queries, from a model that is near the truth.

From such a start each Gauss–Newton step doubles the digits, until the noise is reached.
"""

import numpy as np

from jax_extract.checking import frames
from jax_extract.checking.probes import informative_sizes
from jax_extract.engine.store import Samples, legal_copies
from jax_extract.methods.refine import fitting
from jax_extract.model.attention import Attention
from jax_extract.model.estimate import Estimate
from jax_extract.numerics import gauss_newton
from jax_extract.numerics.significance import SAFETY
from jax_extract.survey.problem import Problem

_ROUNDS = 3  # Each doubles the queries.
_WORTH_DOUBLING = 10  # With an error this many times the aim, all rounds would not come near it.
_SPARE_SAMPLES = 128  # On top of two for each unknown, so that tiny models are well determined.
_STEPS = 16  # Of a small model.
_COSTLY_STEPS = 5  # Of a large one, by conjugate gradients. Each gains two or three digits.
_REWEIGHTINGS = 2  # The second is for samples that the start missed by far, and the first has met.
_SCORE_SIZES = (1, 2, 3, 10)  # Soft attention shows W, and saturated attention shows v.
_MOST_UNKNOWNS = 8000  # The work of a step grows as the square of this.
_LOST = 0.3  # An estimate with a larger error, in the working units, is no start for a descent.


def is_cheap(heads: int, width: int) -> bool:
    """Returns whether a polish costs less than reading the heads again."""
    return heads > 0 and fitting.unknowns(heads, width) <= gauss_newton.MOST_DENSE


def first_cost(heads: int, width: int) -> int:
    """Returns the queries of a polish's first round."""
    return 2 * fitting.unknowns(heads, width) + _SPARE_SAMPLES


def polish(problem: Problem, estimate: Estimate) -> Estimate:
    """Returns a better estimate if one is needed and can be had, and otherwise the same one.

    A large model is polished only if it would be refused as it is.
    """
    shape = estimate.model.heads, estimate.model.width
    cheap = is_cheap(*shape)
    aim = problem.aim if cheap else problem.tolerance
    if not (estimate.model.heads and estimate.error < _LOST):
        return estimate
    problem = problem.during("polish")
    error = frames.worst_error(problem, estimate)
    samples = None
    for _ in range(_ROUNDS if fitting.unknowns(*shape) < _MOST_UNKNOWNS else 0):
        count = len(samples.answers) if samples else first_cost(*shape)
        if error * SAFETY < aim or count > problem.view.remaining:
            break
        fresh = _ask(problem, estimate, count)
        samples = samples.extended(fresh) if samples else fresh
        fit = fitting.fit(estimate.model, samples, steps=_STEPS if cheap else _COSTLY_STEPS)
        if cheap and not fit.estimate.with_uniform_heads().error * SAFETY < _WORTH_DOUBLING * aim:
            fit = min(fit, _robust_fit(estimate.model, samples), key=lambda each: each.misfit)
        fitted = fit.estimate.with_uniform_heads()
        reached = frames.worst_error(problem, fitted)
        if reached < error:
            estimate = estimate.but(model=fitted.model, errors=fitted.errors)
            error = reached
        if not reached * SAFETY < _WORTH_DOUBLING * aim:
            break
    return estimate


def _robust_fit(start: Attention, samples: Samples) -> fitting.Fit:
    """Descends while discounting the samples that are missed by far, and then on all of them.

    A strong head is saturated in the samples of a far weaker one, and a rough start has some of
    them on the wrong side of its step. They have no slope to follow, and lead to a false minimum.
    """
    for _ in range(_REWEIGHTINGS):
        misses = abs(fitting.residuals(start, samples))
        noise = samples.noise * np.hypot(max(np.median(misses), 1), misses)
        start = fitting.fit(start, samples._replace(noise=noise), steps=_STEPS).estimate.model
    return fitting.fit(start, samples, steps=_STEPS)


def _ask(problem: Problem, estimate: Estimate, count: int) -> Samples:
    """Asks pairs at each head's own size, in every frame, and some with u = 0."""
    rng = problem.rng
    model = estimate.model
    every = frames.frames(problem, estimate)
    linear_count = min(4 * (model.width + 2), count // 4)  # Four for each linear unknown, or so.
    pairs = rng.standard_normal((2, count, model.width))
    for k, frame in enumerate(every):
        rows = np.arange(k, count, len(every))
        sizes = informative_sizes(estimate.rescaled(frame).model, frames.scale_in(problem, frame))
        sizes = sizes[rng.integers(model.heads, size=len(rows))]  # Of u and of q.
        sizes[:, 0] *= rng.choice(_SCORE_SIZES, len(rows))
        linear = rows < linear_count  # Every other one of these is all zeros, for the offset.
        sizes[linear] = np.outer(np.arange(linear.sum()) % 2, [0, max(problem.survey.scale, 1)])
        pairs[:, rows] = frames.sent(pairs[:, rows] * sizes.T[..., None], frame)
    u, q = problem.view.domain.shrink_pairs(*pairs)
    noise = frames.noise_of(problem, model, np.stack([q + u, q], axis=1))
    return Samples.ask(problem.view, u, q, rng.choice(legal_copies(problem.view), count), noise)
