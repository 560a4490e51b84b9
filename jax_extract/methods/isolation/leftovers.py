"""Heads with no boundary of their own, found in what the isolated heads leave unexplained.

These are uniform heads, proportional heads, pairs (W, v) and (−W, v), and all heads at width 1 or
under a tight cap. On the tokens of a small subspace, the black box is still an attention layer, and
small enough to fit outright. That fit is then extended to the full width.
"""

import itertools

import numpy as np

from jax_extract import checking
from jax_extract.engine import together
from jax_extract.engine.domain import Domain
from jax_extract.engine.store import Samples, legal_copies
from jax_extract.methods.isolation import extension, small_fit
from jax_extract.methods.isolation.probes import PILOT, Residual
from jax_extract.model.estimate import Estimate
from jax_extract.model.formula import Factored, score_vectors
from jax_extract.numerics import geometry
from jax_extract.numerics.arithmetic import norm, norms, rms
from jax_extract.numerics.significance import NOISE_BOUND, Z_RARE, Z_USUAL
from jax_extract.survey.problem import Problem
from jax_extract.survey.scale import find_scale

_SUBSPACE = 3  # The least width in which random heads still have clearly different boundaries.
_SAMPLES = 512  # Four for each unknown of the most heads that a fit takes.
_LOG_SMALLEST = (-1.0, -0.7)  # The log sizes of u and of q at which attention is nearly uniform.
_LOG_LARGEST = (2.5, 1.0)  # Those at which it is saturated.
_LEAP = 20  # A head that mimics what is not attention cuts the misfit less. A real one, far more.
_SCORE_ERROR = 0.01  # A uniform head is read at tokens so large that known heads' scores err so.
_SATURATING = 1e4  # Times the natural size: tokens at which nearly every gate is 0 or 1.
_VANISHED = 0.01  # Answers that fall to this share when saturated belong to cancelling heads.


def explains(problem: Problem, estimate: Estimate) -> bool:
    """Applies the final check's own test, with room to spare, on queries that count as recovery."""
    excess = checking.glance(problem.during("residual"), estimate).excess
    return max(excess.values()) < NOISE_BOUND / 2


def complete(problem: Problem, known: Estimate) -> Estimate | None:
    """Returns these heads, perhaps with a uniform one, if they then explain the black box."""
    if explains(problem, known):
        return known
    uniform = together.run(problem.view.meter, _uniform_head(problem.during("leftovers"), known))
    whole = uniform and known.with_heads(uniform)
    return whole if whole and explains(problem, whole) else None


async def _uniform_head(problem: Problem, known: Estimate) -> Estimate | None:
    """Reads a head with W = 0 and w = 0. It leaves u·v/2 whatever q is, or this returns None."""
    survey = problem.survey
    width = problem.width
    # Tokens this large saturate the known heads, so the errors in their W do not leak in.
    growth = np.clip(_SCORE_ERROR / known.error, 1, _SATURATING)
    size = min(survey.scale * growth, problem.view.domain.room / Z_USUAL)

    async def values(u: np.ndarray) -> np.ndarray:
        """Returns u·v. Each u goes with whichever of a few q saturates the known heads most."""
        pool = min(survey.scale, size) * geometry.basis(problem.rng, width)[:PILOT]
        scores = score_vectors(known.model.score_factors, pool) @ u.T
        best = abs(scores).min(axis=1, initial=np.inf).argmax(axis=0)
        q = pool[best if known.model.heads else np.arange(len(u)) % len(pool)]
        return 2 * await Residual(problem.view, known.model).ask(size * u, q) / size

    pilot = np.resize(geometry.basis(problem.rng, width), (PILOT, width))
    first, second = await together.gather([values(pilot), values(pilot)])
    if not NOISE_BOUND * rms(first - second) < rms(first):
        return None
    corners = geometry.simplex(problem.rng, width)
    _, v, _ = geometry.fit_plane(corners, await values(corners))
    error = max(rms(first - pilot @ v), survey.relative_noise * norm(v))
    # The fit's own misfit must not excuse a residual that is not really linear.
    most = NOISE_BOUND * (norm(known.errors.norms(width)[2]) + survey.noise / survey.scale)
    zero = Factored(np.zeros((1, width, 1)), np.zeros((1, 1, width + 1)))
    head = Estimate.of_head(zero, v, (0, 0, min(error, most)))
    return head if NOISE_BOUND * error < norm(v) else None


def values_cancel(problem: Problem, known: Estimate) -> bool:
    """Whether what is left vanishes under saturation, as for close heads with opposite v."""
    residual = Residual(problem.view, known.model)
    draws = problem.survey.scale * problem.rng.standard_normal((2, PILOT, problem.width))
    u, q = problem.view.domain.shrink_pairs(*draws)
    if _SATURATING * norms(u).max() > problem.view.domain.radius / 2:
        return False
    job = together.gather(residual.ask(K * u, q) for K in (1, _SATURATING))
    # Medians, since a probe that falls between the two heads' boundaries shows a whole v.
    soft, saturated = np.median(np.abs(together.run(problem.view.meter, job)), axis=1)
    return soft > max(saturated / _SATURATING / _VANISHED, NOISE_BOUND * problem.survey.noise)


def fit_leftovers(problem: Problem, known: Estimate) -> tuple[Estimate | None, float]:
    """Returns the remaining heads, or None if no small number of them explains the residual.

    It also returns the relative gap between the closest two heads of any convincing fit.
    """
    view = problem.view
    rng = problem.rng
    residual = Residual(view, known.model)
    frame = geometry.rotation(rng, problem.width)
    basis = frame[:_SUBSPACE]
    domain = Domain(len(basis), view.domain.radius / 2)  # Half is left for the extension's moves.
    epsilon = max(problem.survey.relative_noise, known.error) / NOISE_BOUND
    scale = find_scale(lambda X: view.ask(X @ basis) - known.model(X @ basis), domain, epsilon, rng)

    sizes = scale * np.exp(rng.uniform(_LOG_SMALLEST, _LOG_LARGEST, (_SAMPLES, 2))).T[..., None]
    u, q = view.domain.shrink_pairs(*sizes * rng.standard_normal((2, _SAMPLES, len(basis))))
    copies = rng.choice(legal_copies(view), _SAMPLES)
    answers = residual.ask_mixed(u @ basis, q @ basis, copies)
    # The errors of the known heads are noise here.
    inherited = norm(known.head_errors * norms(known.model.v))
    inherited += known.errors.norms(problem.width)[3]
    size = norms(np.hstack([u, q])) / problem.width**0.5
    noise = problem.survey.noise_at(size) + inherited * size
    fits = small_fit.add_heads(Samples(u, q, copies, answers, noise), scale, rng)

    # Any misfit draws a fit into close pairs, but only real ones explain so much more.
    leaps = [b.estimate.model for a, b in itertools.pairwise(fits) if b.misfit * _LEAP < a.misfit]
    pairs = [pair for model in leaps for pair in itertools.combinations(model.scoring, 2)]
    gap = min([1.0, *(norm(a - b) / norm(b) for a, b in pairs)])
    if not fits or fits[-1].misfit >= Z_RARE:
        return None, gap
    if not fits[-1].estimate.with_uniform_heads().error < 1 / NOISE_BOUND:
        return None, gap
    return extension.extend(problem, residual, frame, fits[-1].estimate, scale), gap
