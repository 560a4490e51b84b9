"""The polish: least squares on fresh, ordinary queries, from a model that is near the truth.

From such a start each Gauss–Newton step doubles the digits, until the noise is reached.

`fit_heads` fits whole heads to answers of one number, through JAX's derivatives of the model.
The unknowns are each head's W, w and v, the offset, and skip + Σ_h v_h. Answers give that sum far
better than the skip alone.
"""

from typing import NamedTuple

import numpy as np

from jax_extract.checking import frames
from jax_extract.checking.probes import informative_sizes
from jax_extract.engine.store import Samples, legal_copies
from jax_extract.model.attention import Attention
from jax_extract.model.base import Array
from jax_extract.model.estimate import Errors, Estimate
from jax_extract.numerics.gauss_newton import MOST_DENSE, Options, minimise
from jax_extract.numerics.significance import SAFETY
from jax_extract.survey.problem import Problem

_ROUNDS = 3  # Each doubles the queries.
_WORTH_DOUBLING = 10  # With an error this many times the aim, all rounds would not come near it.
_SPARE_SAMPLES = 128  # On top of two for each unknown, so that tiny models are well determined.
_DESCENT = Options(steps=16)  # Of a small model.
_COSTLY_DESCENT = Options(steps=5)  # Of a large one. Each step gains two or three digits.
_REWEIGHTINGS = 2  # The second is for samples that the start missed by far, and the first has met.
_SCORE_SIZES = (1, 2, 3, 10)  # Soft attention shows W, and saturated attention shows v.
_MOST_UNKNOWNS = 8000  # The work of a step grows as the square of this.
_LOST = 0.3  # An estimate with a larger error, in the working units, is no start for a descent.


class Fitted(NamedTuple):
    """A fitted model, and its RMS residual in units of the expected noise."""

    estimate: Estimate
    misfit: float


def fit_heads(start: Attention, samples: Samples, options: Options) -> Fitted:
    """Returns the nearest minimum of the misses, with standard errors that their size implies."""
    point = start.W, start.w, start.v, start.skip + start.v.sum(axis=0), start.offset
    samples = Samples(*(column.astype(float) for column in samples))
    point, errors, misfit = minimise(_residual, point, samples, options)
    estimate = Estimate(_model_at(point), Errors(*errors)._replace(offset=float(errors[-1])))
    return Fitted(estimate, float(misfit))


def _misses(model: Attention, samples: Samples) -> Array:
    """Returns the model's misses in units of the noise, in NumPy or JAX."""
    xp = samples.u.__array_namespace__()
    X = xp.stack([samples.q + samples.u, samples.q], axis=-2).reshape(-1, 2, model.width)
    bias = xp.log(samples.copies).reshape(-1, 1, 1) * np.array([0, 1])
    return (model.answer(X, bias=bias) - samples.answers) / samples.noise


def unknowns(heads: int, width: int) -> int:
    """Returns how many numbers a fit must find."""
    return heads * width * (width + 2) + width + 1


def _residual(point: tuple[Array, ...], sample: Samples) -> Array:
    return _misses(_model_at(point), sample)[0]


def _model_at(point: tuple[Array, ...]) -> Attention:
    W, w, v, linear, offset = point
    return Attention(W, v, w=w, skip=linear - v.sum(axis=0), offset=offset)


def is_cheap(heads: int, width: int) -> bool:
    """Returns whether a polish costs less than reading the heads again."""
    return heads > 0 and unknowns(heads, width) <= MOST_DENSE


def first_cost(heads: int, width: int) -> int:
    """Returns the queries of a polish's first round."""
    return 2 * unknowns(heads, width) + _SPARE_SAMPLES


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
    for _ in range(_ROUNDS if unknowns(*shape) < _MOST_UNKNOWNS else 0):
        count = len(samples.answers) if samples else first_cost(*shape)
        if error * SAFETY < aim or count > problem.view.remaining:
            break
        fresh = _ask(problem, estimate, count)
        samples = samples.extended(fresh) if samples else fresh
        fit = fit_heads(estimate.model, samples, _DESCENT if cheap else _COSTLY_DESCENT)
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


def _robust_fit(start: Attention, samples: Samples) -> Fitted:
    """Descends while discounting the samples that are missed by far, and then on all of them.

    A strong head is saturated in the samples of a far weaker one, and a rough start has some of
    them on the wrong side of its step. They have no slope to follow, and lead to a false minimum.
    """
    for _ in range(_REWEIGHTINGS):
        misses = abs(_misses(start, samples))
        noise = samples.noise * np.hypot(max(np.median(misses), 1), misses)
        start = fit_heads(start, samples._replace(noise=noise), _DESCENT).estimate.model
    return fit_heads(start, samples, _DESCENT)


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
