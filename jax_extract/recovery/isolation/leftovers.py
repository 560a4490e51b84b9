"""Heads that give no step of their own, found in what the isolated heads leave unexplained.

These are uniform heads, proportional heads, pairs (W, v) and (−W, v), and all heads at width 1 or
under a tight token cap. A black box restricted to tokens in a small subspace is still an attention
layer, small enough to fit outright. That core is then extended to the full width.
"""

import numpy as np

from jax_extract.arithmetic import norm, rms
from jax_extract.engine.queries import Pairs
from jax_extract.engine.survey import find_scale
from jax_extract.recovery import geometry
from jax_extract.recovery.descent import Fit, Samples, descend
from jax_extract.recovery.isolation.extension import extend
from jax_extract.recovery.method import Candidate, Problem
from jax_extract.recovery.polish import COPIES, within_reach
from jax_extract.recovery.residual import Residual, one_head

_CORE_WIDTH = 3
_CORE_SAMPLES = 768
_MOST_HEADS = 8
_STARTS = 6


def read_uniform_head(problem: Problem, known: Candidate) -> Candidate | None:
    """A head with W = 0 and w = 0 leaves u·v/2, whatever q is. None if the residual is not that."""
    meter, rng, width = problem.meter, problem.rng, problem.meter.width
    residual = Residual(meter, known.model)
    # Tokens this large saturate the known heads, so the errors in their W do not leak in.
    size = min(
        problem.survey.scale * np.clip(0.01 / known.error, 1, 1e4), meter.reach / width**0.5 / 3
    )

    def slopes(u: np.ndarray) -> np.ndarray:
        q = min(problem.survey.scale, size) * geometry.basis(rng, width)[np.arange(len(u)) % width]
        return 2 * residual.ask(size * u, q) / size

    pilot = np.resize(geometry.basis(rng, width), (16, width))
    first, second = slopes(pilot), slopes(pilot)
    if not rms(first - second) < 0.1 * rms(first):
        return None
    corners = geometry.simplex(rng, width)
    v = corners.T @ slopes(corners) / (width + 1)
    error = max(rms(first - pilot @ v), problem.survey.relative_noise * norm(v))
    if not error < 0.1 * norm(v):
        return None
    # The fit's own misfit must not excuse a residual that is not really linear.
    error = min(error, 10 * (norm(known.errors.v) + problem.survey.noise / problem.survey.scale))
    return one_head(np.zeros((width, width + 1)), v, (0, 0, error))


def fit_leftovers(problem: Problem, known: Candidate) -> Candidate | None:
    """The remaining heads, or None if no small number of them explains the residual."""
    meter, width = problem.meter, problem.meter.width
    frame = geometry.rotation(problem.rng, width)
    core = frame[:_CORE_WIDTH]

    def restricted(X: np.ndarray) -> np.ndarray:
        return meter.ask(X @ core) - known.model(X @ core)

    noise = max(problem.survey.relative_noise, known.error)
    scale = find_scale(restricted, len(core), meter.reach / 2, noise / 10, problem.rng)
    residual = Residual(meter, known.model)
    fit = _fit_core(_sample_core(problem, residual, known, core, scale), scale, problem.rng)
    return None if fit is None else extend(problem, residual, frame, fit, scale)


def _sample_core(
    problem: Problem, residual: Residual, known: Candidate, core: np.ndarray, scale: float
) -> Samples:
    rng, count = problem.rng, _CORE_SAMPLES
    spans = np.exp(rng.uniform([[-1.0], [-0.7]], [[2.5], [1.0]], (2, count)))
    u, q = within_reach(
        problem.meter, *(scale * spans[..., None] * rng.standard_normal((2, count, len(core))))
    )
    copies, answers = rng.choice(COPIES, count), np.empty(count)
    for m in COPIES:
        at = np.flatnonzero(copies == m)
        answers[at] = residual.ask_pairs(Pairs(u @ core, q @ core, at, at, (m,)))[:, 0]
    size = np.hypot(np.linalg.norm(u, axis=1), np.linalg.norm(q, axis=1)) / core.shape[1] ** 0.5
    # The errors of the known heads are noise here.
    inherited = norm(known.head_errors * [norm(v) for v in known.model.v]) + known.errors.linear
    return Samples(u, q, copies, answers, problem.survey.noise_at(size) + inherited * size)


def _fit_core(samples: Samples, scale: float, rng: np.random.Generator) -> Fit | None:
    """Add a head at a time, from several starts, until only noise is left; then drop spare ones."""
    width = samples.u.shape[1]
    sizes = np.append(np.full(width, scale**-2 / width), 0.3 / scale / width**0.5)
    sizes = np.append(sizes, rms(samples.answers) / rms(samples.u) / width**0.5)
    linear = np.zeros(width + 1)
    best = np.zeros((0, width, width + 2))
    misfits = [rms(samples.answers / samples.noise)]
    if misfits[0] < 5:
        return None
    for count in range(1, _MOST_HEADS + 1):
        fits = []
        for attempt in range(_STARTS):
            start = rng.standard_normal((count, width, width + 2)) * sizes
            if attempt < _STARTS - 2:
                start = _grown(best, start[-1], attempt, rng)
            fits.append(descend(start, linear, samples, steps=80))
            if fits[-1].misfit < 5:
                return _pruned(fits[-1], samples)
        fit = min(fits, key=lambda each: np.nan_to_num(each.misfit, nan=np.inf))
        best = fit.heads
        misfits.append(fit.misfit)
        if count >= 3 and not fit.misfit < 0.6 * misfits[-3]:
            break
    return None


def _grown(
    heads: np.ndarray, fresh: np.ndarray, attempt: int, rng: np.random.Generator
) -> np.ndarray:
    """One more head: a random one, or a rescaled or mirrored copy of one that may be a group."""
    fresh = fresh * np.append(np.ones(fresh.shape[1] - 1), 0.1)
    if len(heads) and attempt % 2:
        factor = rng.choice([-1.0, 0.4, 2.5])
        fresh[:, :-1] = factor * heads[rng.integers(len(heads)), :, :-1] + 0.05 * fresh[:, :-1]
    return np.concatenate([heads, fresh[None]])


def _pruned(fit: Fit, samples: Samples) -> Fit:
    """Drop any head that the fit can do without: it was a copy, or had no value."""
    for h in range(len(fit.heads) if len(fit.heads) > 1 else 0):
        smaller = descend(np.delete(fit.heads, h, axis=0), fit.linear, samples, steps=30)
        if smaller.misfit < 1.5 * fit.misfit:
            return _pruned(smaller, samples)
    return fit
