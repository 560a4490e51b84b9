"""The `Isolation` method: rounds of reading, then the leftovers, then the polish."""

import dataclasses
import functools
from collections.abc import Generator, Iterator
from typing import ClassVar

import numpy as np
import threadpoolctl

from jax_extract import checking
from jax_extract.checking import frames
from jax_extract.common.status import Failure, Status
from jax_extract.engine import together
from jax_extract.engine.view import View
from jax_extract.methods.base import Method
from jax_extract.methods.isolation.leftovers import fit_leftovers, read_uniform_head, values_cancel
from jax_extract.methods.isolation.maps import CLOSE, MASKABLE
from jax_extract.methods.isolation.residual import read_linear_part
from jax_extract.methods.isolation.rounds import Findings, require_room, run_round
from jax_extract.methods.refine.polish import is_cheap, polish
from jax_extract.methods.refine.values import read_values
from jax_extract.model.estimate import Estimate
from jax_extract.numerics.significance import NOISE_BOUND, SAFETY
from jax_extract.survey.cap import find_cap
from jax_extract.survey.problem import Problem
from jax_extract.survey.scale import find_scale
from jax_extract.survey.survey import Survey, survey
from jax_extract.survey.units import in_natural_units

_ATTEMPTS, _ROUNDS, _FITS = 2, 8, 3
"""Each is a fresh draw that seldom fails where it can succeed, so more would only delay
a failure."""

_IDLE_SEARCHES, _IDLE_READINGS = 2, 3
"""Rounds that gain nothing, after which unread steps, and then rough heads, are given up."""

_CREDIBLE = 1e-2
"""A fit with a larger error than this has found the wrong heads."""

_ROUGH = 3e-4
"""The relative noise from which isolation starts to lose heads."""

_CLOSE_FIT = 0.03
"""Unrelated heads of a fit are this close less than once in a thousand, even at width 2."""

_CEILINGS = (1e7, 1e4, 6)
"""Caps on tokens to fall back on, in units of their natural size: scores then stay exact in
float32, then finite in float16, and then small enough for a softmax that skips the maximum."""

_RETREAT, _RETREATS = 4, 2
"""Scores overflow at some 25 times the natural size, so a quarter of that still shows the size.
Two retreats end under tokens of unit entries, which the final check needs answered anyway."""


@dataclasses.dataclass(frozen=True)
class Isolation(Method):
    """Recovery from float32 or float64 answers, at little over one query for each unknown.

    It needs no hints: the number of heads, their ranks, the scale of the weights and the noise
    are all found by queries. Biases and a residual connection are recovered.
    """

    name: ClassVar[str] = "isolation"

    def plan(self, view: View) -> int:
        if view.box.digits is not None:
            raise ValueError("Isolation is for floating-point black boxes; use Interpolation")
        require_room(1, view.width)
        return 0

    def survey(self, view: View, rng: np.random.Generator) -> Survey:
        measured = in_natural_units(survey(view, rng, _finite_scale(view, rng)), rng)
        return dataclasses.replace(measured, cap=find_cap(measured, rng))

    def recover(self, problem: Problem) -> Iterator[Estimate]:
        # Huge scores overflow a softmax that skips subtracting the maximum, and also one whose
        # compiler rounds the scores and their maximum differently. Then use smaller tokens.
        for ceiling in _CEILINGS:
            try:
                return (yield from _recover(problem))
            except Failure as failure:
                if failure.status is not Status.NON_FINITE_ANSWER:
                    raise
            cap = min(problem.survey.cap, ceiling * problem.survey.scale * problem.width**0.5)
            measured = dataclasses.replace(problem.survey, cap=cap)
            problem = dataclasses.replace(problem, view=problem.view.capped(cap), survey=measured)
        yield from _recover(problem)

    def review(
        self, problem: Problem, estimate: Estimate | None, failure: Failure | None
    ) -> Failure | None:
        if not (failure and failure.status is Status.UNEXPLAINED_RESIDUAL):
            return failure
        if estimate and (gap := estimate.diagnostics.get("closest_heads")):
            return Failure(
                Status.INSUFFICIENT_PRECISION,
                f"Two heads are too close to part at this precision: their W differ by about "
                f"{gap:.0e} or less. Run the black box in higher precision; mpmath parts any two.",
            )
        if estimate and "cancelling_heads" in estimate.diagnostics:
            return Failure(
                Status.INSUFFICIENT_PRECISION,
                "Some heads are too close to part at this precision: their values cancel, and they "
                "attend to the same tokens. Run the black box in mpmath, which parts any two.",
            )
        if (noise := problem.survey.relative_noise) > _ROUGH:
            return Failure(
                Status.INSUFFICIENT_PRECISION,
                f"With relative noise of {noise:.0e} in the answers, some heads could not be "
                "isolated. Run the black box in float32 or better.",
            )
        return failure


def _finite_scale(view: View, rng: np.random.Generator) -> float:
    """The natural token size. The search looks far above it, so it backs off from an overflow."""
    domain = view.domain
    for _ in range(_RETREATS):
        try:
            return find_scale(view.ask, domain, view.box.epsilon, rng)
        except Failure as failure:
            if failure.status is not Status.NON_FINITE_ANSWER:
                raise
        domain = domain.capped(min(domain.radius, view.meter.largest_token) / _RETREAT)
    return find_scale(view.ask, domain, view.box.epsilon, rng)


def _recover(problem: Problem) -> Iterator[Estimate]:
    linear = read_linear_part(problem.during("one-token answers"))
    yield linear
    for _ in range(0 if problem.survey.silent else _ATTEMPTS):
        findings, whole = yield from _isolate(problem, Findings(linear))
        if whole is not None:
            yield whole
            whole = _refined(problem, whole)
        whole = whole or _fit_the_rest(problem, findings)
        yield whole
        # A small model whose heads were partly read may have had bad luck, and is cheap to redo.
        missed = (
            whole.model.heads == len(findings.heads) and findings.hiding and not whole.diagnostics
        )
        unlucky = whole.error > _CREDIBLE or (missed and not _explains(problem, whole))
        clean = problem.survey.relative_noise < _ROUGH / NOISE_BOUND
        if not (clean and is_cheap(len(findings.heads), problem.width) and unlucky):
            return


def _isolate(
    problem: Problem, findings: Findings
) -> Generator[Estimate, None, tuple[Findings, Estimate | None]]:
    """Read heads until rounds stop gaining. Also return a model that explains all, if any."""
    idle, search = 0, True
    while findings.rounds < _ROUNDS:
        before = findings.heads
        # Idle BLAS threads spin, and would take cores from a jitted black box between our solves.
        with _thread_pools().limit(
            limits=1 if problem.view.meter.on_device else None, user_api="blas"
        ):
            for findings in run_round(problem, findings, search):  # noqa: B020
                yield findings.estimate
        # An unread head gains from the mending of others only if that lets them be masked.
        hindering = MASKABLE if findings.unread and not findings.close else 0
        mended = any(
            2 * b.W_error < a.W_error and a.estimate().error > hindering
            for a, b in zip(before, findings.heads, strict=False)
        )
        grown = len(findings.heads) > len(before)
        idle, search = 0 if mended or grown else idle + 1, True
        if grown:  # That may be all that was hiding.
            findings = findings.but(hiding=False)
        if findings.unread:
            findings = findings.but(hiding=findings.hiding or idle > 0)
            # Many unread steps are not a group that a fit could take, but bad luck with z.
            patience = (
                _IDLE_SEARCHES
                + (findings.unread > 2)
                + bool(findings.favoured and findings.rounds <= 2)
            )
            if idle >= patience:
                break
        elif findings.rough(problem) and idle < _IDLE_READINGS and findings.rounds < _ROUNDS:
            search = False
        elif whole := _completed(problem, findings.estimate):
            return findings, whole
        elif findings.hiding:
            return findings, None
        elif findings.estimate.error > MASKABLE and not findings.doubted:
            # A rough head may understate its error. Mending it alone costs least, so comes first.
            findings = findings.but(doubted=True)
        else:
            findings = findings.but(hiding=True)
    return findings, _completed(problem, findings.estimate)


def _completed(problem: Problem, known: Estimate) -> Estimate | None:
    """These heads if they explain the black box, or else they and a uniform head if that does."""
    if _explains(problem, known):
        return known
    uniform = together.run(
        problem.view.meter, read_uniform_head(problem.during("leftovers"), known)
    )
    return whole if uniform and _explains(problem, whole := known.with_heads(uniform)) else None


def _fit_the_rest(problem: Problem, findings: Findings) -> Estimate:
    """Fit what is left, on a few random subspaces. If none succeeds, the known heads stand."""
    known, gaps = findings.estimate, [findings.gap] if findings.gap < CLOSE else []
    for _ in range(_FITS):
        leftovers, gap = fit_leftovers(problem.during("leftovers"), known)
        gaps += [gap] if gap < _CLOSE_FIT else []
        if leftovers is not None and leftovers.with_uniform_heads().error < 1:
            whole = _refined(problem, known.with_heads(leftovers)).with_uniform_heads()
            if whole.error < _CREDIBLE and _explains(problem, whole):
                return whole
        if leftovers is None and len(gaps) > 1:  # Two signs of close heads, which no fit parts.
            break
    if gaps:
        return known.but(diagnostics={"closest_heads": min(gaps)})
    cancel = together.run(problem.view.meter, values_cancel(problem.during("leftovers"), known))
    return known.but(diagnostics={"cancelling_heads": 1.0}) if cancel else known


def _refined(problem: Problem, estimate: Estimate) -> Estimate:
    """Polished if need be. Units that balance W can leave v rough in the black box's own."""
    estimate = polish(problem, estimate)
    error = frames.worst_error(problem, estimate)
    if len(frames.frames(problem, estimate)) > 1 and error * SAFETY > problem.aim:
        reread = read_values(problem.during("values"), estimate)
        return reread if frames.worst_error(problem, reread) < error else estimate
    return estimate


def _explains(problem: Problem, estimate: Estimate) -> bool:
    """The final check's own test, with room to spare, on queries that count as recovery."""
    return (
        max(checking.glance(problem.during("residual"), estimate).excess.values()) < NOISE_BOUND / 2
    )


@functools.cache
def _thread_pools() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController()


def unknowns(width: int, heads: int, rank: int) -> int:
    """The number of free parameters, and so a lower bound on the queries of any method."""
    rank = min(rank, width)
    return heads * (rank * (2 * width + 1 - rank) + width)


def typical_queries(width: int, heads: int, rank: int) -> int:
    """Roughly what a run costs. Spare columns, masks and checks are counted as in typical runs."""
    return int(round(unknowns(width, heads, rank + 5) + heads * (4 * width + 500) + 900, -2))
