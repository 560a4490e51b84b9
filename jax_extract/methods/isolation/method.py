"""The `Isolation` method: the search, then the leftovers, then the polish."""

import dataclasses
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from jax_extract.checking import frames
from jax_extract.common.status import Failure, Status
from jax_extract.engine.view import View
from jax_extract.methods.base import Method
from jax_extract.methods.isolation import boundaries, leftovers
from jax_extract.methods.isolation.probes import read_linear_part
from jax_extract.methods.isolation.search import Search, require_room
from jax_extract.methods.refine.polish import is_cheap, polish
from jax_extract.methods.refine.values import read_values
from jax_extract.model.estimate import Estimate
from jax_extract.numerics.significance import NOISE_BOUND, SAFETY
from jax_extract.survey.cap import find_cap
from jax_extract.survey.problem import Problem
from jax_extract.survey.scale import find_scale
from jax_extract.survey.survey import Survey, survey
from jax_extract.survey.units import in_natural_units

_ATTEMPTS = 2  # Of the whole search. It seldom fails where it can succeed, so more only delay.
_FITS = 3  # Of the leftovers, each on a fresh subspace. Likewise.
_CREDIBLE = 1e-2  # A fit with a larger error has found the wrong heads.
_ROUGH = 3e-4  # From this relative noise, isolation starts to lose heads.
_CLOSE_FIT = 0.03  # Unrelated heads of a fit are this close under once in a thousand.
_TOO_CLOSE = "are too close to part at this precision"

# Caps to fall back on after an overflow, in units of the natural size. Scores then stay exact in
# float32, then finite in float16, and then small enough for a softmax that skips the maximum.
_FALLBACK_CAPS = (1e7, 1e4, 6)

# The survey's own. Scores overflow at some 25 times the natural size, so a quarter of the largest
# token still shows that size. Twice ends under entries of 1, which the final check needs anyway.
_SURVEY_FALLBACKS = (1 / 4, 1 / 4)


@dataclasses.dataclass(frozen=True)
class Isolation(Method):
    """Recovers a layer with no norm and no positions, by reading one head at a time.

    It takes float32 or float64 answers, and needs no hints: queries find the number of heads,
    their ranks, the scale of the weights and the noise. Biases and a residual connection are
    recovered too. A wide layer costs one to two queries for each unknown.
    """

    name: ClassVar[str] = "isolation"

    def plan(self, view: View) -> int:
        if view.box.digits is not None:
            raise ValueError("Isolation is for floating-point black boxes; use Interpolation")
        require_room(1, view.width)
        return 0

    def survey(self, view: View, rng: np.random.Generator) -> Survey:
        # The search for the natural size looks far above it, so it backs off from an overflow.
        domain = view.domain
        for share in (*_SURVEY_FALLBACKS, None):
            try:
                scale = find_scale(view.ask, domain, view.box.epsilon, rng)
                break
            except Failure as failure:
                if share is None or failure.status is not Status.NON_FINITE_ANSWER:
                    raise
            domain = domain.capped(share * min(domain.radius, view.meter.largest_token))
        measured = in_natural_units(survey(view, rng, scale), rng)
        return measured.but(cap=find_cap(measured, rng))

    def recover(self, problem: Problem) -> Iterator[Estimate]:
        # Huge scores overflow a softmax that skips subtracting the maximum, and also one whose
        # compiler rounds the scores and their maximum differently. Then use smaller tokens.
        for fallback in (*_FALLBACK_CAPS, None):
            try:
                return (yield from _recover(problem))
            except Failure as failure:
                if fallback is None or failure.status is not Status.NON_FINITE_ANSWER:
                    raise
            cap = min(problem.survey.cap, fallback * problem.survey.scale * problem.width**0.5)
            problem = problem.but(view=problem.view.capped(cap), survey=problem.survey.but(cap=cap))

    def review(
        self, problem: Problem, estimate: Estimate | None, failure: Failure | None
    ) -> Failure | None:
        if not (failure and failure.status is Status.UNEXPLAINED_RESIDUAL):
            return failure
        found = estimate.diagnostics if estimate else {}
        noise = problem.survey.relative_noise
        if gap := found.get("closest_heads"):
            cause = f"Two heads {_TOO_CLOSE}: their W differ by about {gap:.0e} or less."
            advice = "Run the black box in higher precision; mpmath parts any two."
        elif "cancelling_heads" in found:
            cause = f"Some heads {_TOO_CLOSE}: their values cancel, and they attend alike."
            advice = "Run the black box in mpmath, which parts any two."
        elif noise > _ROUGH:
            cause = f"With relative noise of {noise:.0e}, some heads could not be isolated."
            advice = "Run the black box in float32 or better."
        else:
            return failure
        return Failure(Status.INSUFFICIENT_PRECISION, f"{cause} {advice}")


def _recover(problem: Problem) -> Iterator[Estimate]:
    linear = read_linear_part(problem.during("one-token answers"))
    yield linear
    for _ in range(0 if problem.survey.silent else _ATTEMPTS):
        search = Search(problem, linear)
        whole = yield from search.run()
        if whole:
            yield whole
        whole = _refined(problem, whole) if whole else _with_leftovers(problem, search)
        yield whole
        # A small model with clean answers may have had bad luck, and is cheap to do again.
        missed = search.incomplete and whole.model.heads == len(search.heads)
        missed = missed and not whole.diagnostics
        failed = whole.error > _CREDIBLE or (missed and not leftovers.explains(problem, whole))
        clean = problem.survey.relative_noise < _ROUGH / NOISE_BOUND
        if not (failed and clean and is_cheap(len(search.heads), problem.width)):
            return


def _with_leftovers(problem: Problem, search: Search) -> Estimate:
    """Fits what the search left. If that fails, its heads stand, with any sign of the cause."""
    known = search.estimate
    gaps = [search.gap] if search.gap < boundaries.CLOSE else []
    for _ in range(_FITS):
        rest, gap = leftovers.fit_leftovers(problem.during("leftovers"), known)
        gaps += [gap] if gap < _CLOSE_FIT else []
        if rest and rest.with_uniform_heads().error < 1:
            whole = _refined(problem, known.with_heads(rest)).with_uniform_heads()
            if whole.error < _CREDIBLE and leftovers.explains(problem, whole):
                return whole
        if not rest and len(gaps) > 1:  # Two signs of close heads, which no fit parts.
            break
    if gaps:
        return known.but(diagnostics={"closest_heads": min(gaps)})
    cancel = leftovers.values_cancel(problem.during("leftovers"), known)
    return known.but(diagnostics={"cancelling_heads": 1.0}) if cancel else known


def _refined(problem: Problem, estimate: Estimate) -> Estimate:
    """Polishes if need be. Units that balance W can leave v rough in the black box's own units."""
    estimate = polish(problem, estimate)
    error = frames.worst_error(problem, estimate)
    if len(frames.frames(problem, estimate)) > 1 and error * SAFETY > problem.aim:
        reread = read_values(problem.during("values"), estimate)
        return reread if frames.worst_error(problem, reread) < error else estimate
    return estimate


def unknowns(width: int, heads: int, rank: int) -> int:
    """Returns the number of free parameters, which is a lower bound on any method's queries."""
    rank = min(rank, width)
    return heads * (rank * (2 * width + 1 - rank) + width)


def typical_queries(width: int, heads: int, rank: int) -> int:
    """Returns roughly what a run costs, with its spare columns, its regions and its checks."""
    return int(round(unknowns(width, heads, rank + 5) + heads * (4 * width + 500) + 900, -2))
