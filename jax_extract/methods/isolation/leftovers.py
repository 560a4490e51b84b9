"""Heads that give no step of their own, found in what the isolated heads leave unexplained.

These are uniform heads, proportional heads, pairs (W, v) and (−W, v), and all heads at width 1 or
under a tight token cap. A black box restricted to tokens in a small subspace is still an attention
layer, small enough to fit outright. That *core* is then extended to the full width.
"""

import itertools

import numpy as np

from jax_extract.engine import together
from jax_extract.engine.domain import Domain
from jax_extract.methods.isolation.extension import extend
from jax_extract.methods.isolation.residual import PILOT, Residual
from jax_extract.methods.refine import fitting
from jax_extract.methods.refine.fitting import Fit, Samples
from jax_extract.model import canonical, formula
from jax_extract.model.attention import Attention
from jax_extract.model.estimate import Estimate
from jax_extract.model.formula import Factored
from jax_extract.numerics import geometry
from jax_extract.numerics.arithmetic import norm, norms, rms
from jax_extract.numerics.significance import NOISE_BOUND, Z_RARE, Z_USUAL
from jax_extract.survey.problem import Problem
from jax_extract.survey.scale import find_scale

_CORE_WIDTH = 3
"""The least in which random heads still have clearly different steps."""

_MOST_HEADS, _CORE_SAMPLES = 8, 512
"""Beyond eight heads a random start hardly ever succeeds. They then have four samples
an unknown."""

_SPANS = ((-1.0, -0.7), (2.5, 1.0))
"""The logarithms of the smallest and the largest u and q, from nearly uniform to hard attention."""

_STARTS, _GROWN, _STEPS = 6, 4, 80
"""Starts for each number of heads; those that keep the best fit so far; and steps from each."""

_MIRRORED_STARTS, _SOFT = 4, 0.25
"""More starts for a pair (W, −W), after which one fit in forty still misses it; and the share of
the samples that lead them, which is four for each of the pair's unknowns."""

_RANDOM_START = 1e-2
"""The damping of a first step from far away."""

_PROGRESS = 0.6
"""If two more heads leave over this share of the misfit, the residual is not attention."""

_LEAP = 20
"""A head that only mimics what is outside the model gains a small factor; a real one, decades."""

_SAME = 1.02
"""Descents that end this near in misfit have found the same minimum."""

_NO_WORSE = 1.5
"""A fit without one of its heads that misses by under this factor more did not need it."""

_SCORE_ERROR, _MOST_SATURATED = 0.01, 1e4
"""A uniform head is read at tokens so large that the known heads' scores err by the first."""


async def read_uniform_head(problem: Problem, known: Estimate) -> Estimate | None:
    """A head with W = 0 and w = 0 leaves u·v/2, whatever q is. None if the residual is not that."""
    rng, width, survey = problem.rng, problem.width, problem.survey
    residual = Residual(problem.view, known.model)
    # Tokens this large saturate the known heads, so the errors in their W do not leak in.
    growth = np.clip(_SCORE_ERROR / known.error, 1, _MOST_SATURATED)
    size = min(survey.scale * growth, problem.view.domain.room / Z_USUAL)

    async def slopes(u: np.ndarray) -> np.ndarray:
        """Each u goes with whichever of a few q keeps it furthest from the known heads' steps."""
        pool = min(survey.scale, size) * geometry.basis(rng, width)[:PILOT]
        scores = formula.score_vectors(known.model.score_factors, pool) @ u.T
        nearest = abs(scores).min(axis=1, initial=np.inf)
        q = pool[nearest.argmax(axis=0) if known.model.heads else np.arange(len(u)) % len(pool)]
        return 2 * await residual.ask(size * u, q) / size

    pilot = np.resize(geometry.basis(rng, width), (PILOT, width))
    first, second = await together.gather([slopes(pilot), slopes(pilot)])
    if not NOISE_BOUND * rms(first - second) < rms(first):
        return None
    corners = geometry.simplex(rng, width)
    v = corners.T @ await slopes(corners) / (width + 1)
    error = max(rms(first - pilot @ v), survey.relative_noise * norm(v))
    if not NOISE_BOUND * error < norm(v):
        return None
    # The fit's own misfit must not excuse a residual that is not really linear.
    error = min(
        error, NOISE_BOUND * (norm(known.errors.norms(width)[2]) + survey.noise / survey.scale)
    )
    return Estimate.of_head(
        Factored(np.zeros((1, width, 1)), np.zeros((1, 1, width + 1))), v, (0, 0, error)
    )


async def values_cancel(problem: Problem, known: Estimate) -> bool:
    """Whether what is left vanishes once attention is hard, as for close heads with opposite v."""
    residual, scale = Residual(problem.view, known.model), problem.survey.scale
    u, q = problem.view.domain.shrink_pairs(
        *scale * problem.rng.standard_normal((2, PILOT, problem.width))
    )
    if _MOST_SATURATED * np.linalg.norm(u, axis=1).max() > problem.view.domain.radius / 2:
        return False
    soft, hard = await together.gather(residual.ask(K * u, q) for K in (1, _MOST_SATURATED))
    # Medians, since a probe that falls between the two heads' steps shows a whole v.
    least = NOISE_BOUND * max(
        np.median(abs(hard)) / _MOST_SATURATED * NOISE_BOUND, problem.survey.noise
    )
    return bool(np.median(abs(soft)) > least)


def fit_leftovers(problem: Problem, known: Estimate) -> tuple[Estimate | None, float]:
    """The remaining heads, or None if no small number of them explains the residual.

    Also returns the relative gap between the closest two heads of the best fit, found or not.
    """
    view, frame = problem.view, geometry.rotation(problem.rng, problem.width)
    core = frame[:_CORE_WIDTH]

    def restricted(X: np.ndarray) -> np.ndarray:
        return view.ask(X @ core) - known.model(X @ core)

    noise = max(problem.survey.relative_noise, known.error)
    domain = Domain(len(core), view.domain.radius / 2)  # Half is left for the extension's moves.
    scale = find_scale(restricted, domain, noise / NOISE_BOUND, problem.rng)
    residual = Residual(view, known.model)
    fits = _fit_core(_sample_core(problem, residual, known, core, scale), scale, problem.rng)
    # Any misfit draws a fit into close pairs, but only real ones explain so much more.
    leaps = (b for a, b in itertools.pairwise(fits) if b.misfit * _LEAP < a.misfit)
    gap = min((_closest_gap(fit.estimate.model) for fit in leaps), default=1.0)
    if not (
        fits
        and fits[-1].misfit < Z_RARE
        and fits[-1].estimate.with_uniform_heads().error < 1 / NOISE_BOUND
    ):
        return None, gap
    return extend(problem, residual, frame, fits[-1].estimate, scale), gap


def _sample_core(
    problem: Problem, residual: Residual, known: Estimate, core: np.ndarray, scale: float
) -> Samples:
    rng, view, count = problem.rng, problem.view, _CORE_SAMPLES
    spans = np.exp(rng.uniform(*_SPANS, (count, 2))).T
    u, q = view.domain.shrink_pairs(
        *(scale * spans[..., None] * rng.standard_normal((2, count, len(core))))
    )
    copies = rng.choice(fitting.legal_copies(view), count)
    job = residual.ask_pairs(*fitting.by_length(u @ core, q @ core, copies))
    answers = fitting.in_order(together.run(view.meter, job), copies)
    size = np.hypot(np.linalg.norm(u, axis=1), np.linalg.norm(q, axis=1)) / problem.width**0.5
    # The errors of the known heads are noise here.
    inherited = (
        norm(known.head_errors * norms(known.model.v)) + known.errors.norms(problem.width)[3]
    )
    return Samples(u, q, copies, answers, problem.survey.noise_at(size) + inherited * size)


def _fit_core(samples: Samples, scale: float, rng: np.random.Generator) -> list[Fit]:
    """Add a head at a time, from several starts, until only noise is left; then drop spare ones.

    Returns the best fit for each number of heads, even if the last leaves more than noise.
    """
    width = samples.u.shape[1]
    value = rms(samples.answers) / rms(samples.u) / width**0.5

    def random_heads(count: int) -> Attention:
        """Scores of about ±1 at the scale, a third of them from the bias."""
        W, v = (
            rng.normal(0, scale**-2 / width, (count, width, width)),
            rng.normal(0, value, (count, width)),
        )
        return Attention(
            W, v, w=rng.normal(0, 1 / (3 * scale * width**0.5), (count, width)), skip=-v.sum(axis=0)
        )

    best, misfits = random_heads(0), [rms(samples.answers / samples.noise)]
    series: list[Fit] = []
    idle = 0
    while misfits[-1] >= Z_RARE and best.heads < _MOST_HEADS:
        fits: list[Fit] = []
        while len(fits) < _STARTS and not (fits and fits[-1].misfit < Z_RARE):
            grown = _grown(best, random_heads(1), len(fits) % 2 == 1, rng)
            start = grown if len(fits) < _GROWN else random_heads(best.heads + 1)
            fits.append(fitting.fit(start, samples, steps=_STEPS, damping=_RANDOM_START))
            # A misfit that three starts agree on is the least that these many heads can leave.
            if sum(each.misfit < _SAME * min(f.misfit for f in fits) for each in fits) > 2:
                break
        fit = min(fits, key=lambda each: each.misfit)
        for _ in range(_MIRRORED_STARTS):
            redrawn = _with_mirror_redrawn(fit.estimate.model, random_heads(1))
            if fit.misfit < Z_RARE or redrawn is None:
                break
            again = _soft_first(redrawn, samples)
            fit = min(fit, again, key=lambda each: each.misfit)
        series.append(_pruned(fit, samples) if fit.misfit < Z_RARE else fit)
        best, misfits = fit.estimate.model, [*misfits, fit.misfit]
        idle = idle + 1 if fit.estimate.error > 1 else 0  # Heads that mean nothing only fit more.
        if idle > 1 or (len(misfits) > 3 and not fit.misfit < _PROGRESS * misfits[-3]):
            break
    return series


def _grown(heads: Attention, fresh: Attention, copied: bool, rng: np.random.Generator) -> Attention:
    """One more head, faint at first: a random one, or a changed copy of one that may be a group."""
    scoring = fresh.scoring
    if heads.heads and copied:
        factor = rng.choice([-1.0, 0.4, 2.5])  # Mirrored, weaker or stronger.
        scoring = factor * heads.scoring[rng.integers(heads.heads)] + scoring / (2 * NOISE_BOUND)
    return canonical.joined(
        heads, Attention(scoring[:, :, :-1], fresh.v / NOISE_BOUND, w=scoring[:, :, -1])
    )


def _with_mirror_redrawn(heads: Attention, fresh: Attention) -> Attention | None:
    """With ± a faint `fresh` scoring in place of that of a pair (W, −W). None if there is none."""
    sizes, scoring = norms(heads.scoring), heads.scoring.copy()
    for g, h in itertools.combinations(range(heads.heads), 2):
        if Z_USUAL * norm(scoring[g] + scoring[h]) < sizes[g]:
            scoring[[g, h]] = np.multiply.outer([1, -1], fresh.scoring[0] / NOISE_BOUND)
            return canonical.replace(heads, W=scoring[:, :, :-1], w=scoring[:, :, -1])
    return None


def _soft_first(start: Attention, samples: Samples) -> Fit:
    """Descend on the samples with small scores, and then on all.

    A pair (W, v) and (−W, v) shows only the size of each score. A large score is then a wall that
    no descent crosses to change its sign, while a small one enters smoothly, by its square.
    """
    squares = (norms(samples.u) * norms(samples.q)) ** 2
    soft = samples._replace(noise=samples.noise * (1 + squares / np.quantile(squares, _SOFT)))
    start = fitting.fit(start, soft, steps=_STEPS, damping=_RANDOM_START).estimate.model
    return fitting.fit(start, samples, steps=_STEPS, damping=_RANDOM_START)


def _pruned(fit: Fit, samples: Samples) -> Fit:
    """Drop any head that the fit can do without: it was a copy, or had no value."""
    model = fit.estimate.model
    # Only a head whose own error is large can be spare.
    for h in (
        np.flatnonzero(~(fit.estimate.head_errors < 1 / NOISE_BOUND**2)) if model.heads > 1 else ()
    ):
        rest = model.of_heads(np.arange(model.heads) != h)
        start = canonical.replace(rest, skip=model.skip + model.v[h])
        smaller = fitting.fit(start, samples, steps=_STEPS // 2, damping=_RANDOM_START)
        if smaller.misfit < _NO_WORSE * fit.misfit:
            return _pruned(smaller, samples)
    return fit


def _closest_gap(model: Attention) -> float:
    flat = model.scoring.reshape(model.heads, -1)
    gaps = np.linalg.norm(flat - flat[:, None], axis=2) / norms(flat)
    return float(np.min(gaps[np.triu_indices(model.heads, 1)], initial=1))
