"""The `Isolation` method: rounds of reading, then the leftovers, then the polish."""

import dataclasses
import functools
from typing import ClassVar

import threadpoolctl

from jax_extract.engine.meter import Meter
from jax_extract.recovery import check
from jax_extract.recovery.isolation.leftovers import fit_leftovers, read_uniform_head
from jax_extract.recovery.isolation.rounds import Findings, require_room, run_round
from jax_extract.recovery.method import Candidate, Method, Problem
from jax_extract.recovery.polish import SAFETY, can_polish, polish
from jax_extract.recovery.residual import read_linear_part, with_heads
from jax_extract.status import Failure, Status

_ROUNDS = 5
_FITS = 4
_CREDIBLE = 1e-2
"""A fit with a larger error than this has found the wrong heads."""
_ROUGH = 3e-4
"""The relative noise from which isolation starts to lose heads."""
_CEILINGS = (1e7, 1e4, 6)
"""Caps on tokens to fall back on, in units of their natural size."""


@dataclasses.dataclass(frozen=True)
class Isolation(Method):
    """Recovery from float32 or float64 answers, at little over one query for each unknown.

    It needs no hints: the number of heads, their ranks, the scale of the weights and the noise
    are all found by queries. Biases and a residual connection are recovered.
    """

    _name: ClassVar[str] = "isolation"

    def _plan(self, meter: Meter) -> int | None:
        if meter.oracle.digits is not None:
            raise ValueError("Isolation is for floating-point black boxes; use Interpolation")
        require_room(1, meter.width)
        return None

    def _recover(self, problem: Problem) -> Candidate:
        # Huge scores overflow a softmax that skips subtracting the maximum, and also one whose
        # compiler rounds the scores and their maximum differently. Then use smaller tokens.
        for ceiling in _CEILINGS:
            try:
                return _recover(problem)
            except Failure as failure:
                if failure.status is not Status.NON_FINITE_ANSWER:
                    raise
            problem.meter.ledger.ceiling = ceiling * problem.survey.scale * problem.meter.width**0.5
        return _recover(problem)

    def _review(self, problem: Problem, failure: Failure | None) -> Failure | None:
        noise = problem.survey.relative_noise
        if failure and failure.status is Status.UNEXPLAINED_RESIDUAL and noise > _ROUGH:
            return Failure(
                Status.INSUFFICIENT_PRECISION,
                f"With relative noise of {noise:.0e} in the answers, some heads could not be "
                "isolated. Run the black box in float32 or better.",
            )
        return failure


def _recover(problem: Problem) -> Candidate:
    with problem.meter.stage("one-token answers"):
        findings = Findings(read_linear_part(problem))
    problem.best = findings.candidate
    if problem.survey.silent:
        return findings.candidate
    candidate, complete = _isolate(problem, findings)
    return candidate if complete else _fit_the_rest(problem, candidate)


def _isolate(problem: Problem, findings: Findings) -> tuple[Candidate, bool]:
    """Read heads until they explain the black box, or rounds stop finding any."""
    # Idle BLAS threads spin, and would take cores from a jitted black box between our solves.
    threads = 1 if problem.meter.oracle._jitted else None
    idle = 0
    for number in range(_ROUNDS):
        before = len(findings.heads)
        with _thread_pools().limit(limits=threads, user_api="blas"):
            run_round(problem, findings, number)
        idle = idle + 1 if len(findings.heads) == before else 0
        if findings.unread:
            if idle >= 2:
                break
            continue
        if findings.rough(problem) and idle < 3 and number < _ROUNDS - 1:
            continue
        if _explains(problem, findings.candidate):
            return _polished(problem, findings.candidate), True
        with problem.meter.stage("leftovers"):
            uniform = read_uniform_head(problem, findings.candidate)
        if uniform and _explains(problem, whole := with_heads(findings.candidate, uniform)):
            return _polished(problem, whole), True
        if idle:
            return findings.candidate, False
    if _explains(problem, findings.candidate):
        return _polished(problem, findings.candidate), True
    return findings.candidate, False


def _fit_the_rest(problem: Problem, known: Candidate) -> Candidate:
    """Fit what is left, on a few random subspaces. If none succeeds, the known heads stand."""
    for _ in range(_FITS):
        with problem.meter.stage("leftovers"):
            leftovers = fit_leftovers(problem, known)
        if leftovers is None:
            continue
        whole = _polished(problem, with_heads(known, leftovers)).with_uniform_heads()
        if whole.error < _CREDIBLE and _explains(problem, whole):
            return whole
    return known


def _polished(problem: Problem, candidate: Candidate) -> Candidate:
    problem.best = candidate
    model = candidate.model
    if candidate.error * SAFETY < problem.aim or not can_polish(model.heads, model.width):
        return candidate
    with problem.meter.stage("polish"):
        polished = polish(problem, candidate).with_uniform_heads()
    return polished if polished.error < candidate.error else candidate


def _explains(problem: Problem, candidate: Candidate) -> bool:
    """The final check's own test, on queries that count as recovery."""
    with problem.meter.stage("residual"):
        return check.examine(problem, candidate, (2, 3)).excess < check.SLACK / 2


@functools.cache
def _thread_pools() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController()


def unknowns(width: int, heads: int, rank: int) -> int:
    """The number of free parameters, and so a lower bound on the queries of any method."""
    rank = min(rank, width)
    return heads * (rank * (2 * width + 1 - rank) + width)


def typical_queries(width: int, heads: int, rank: int) -> int:
    """Roughly what a run costs: spare columns, masks and checks come on top of the unknowns."""
    return int(round(unknowns(width, heads, rank + 5) + heads * (4 * width + 500) + 900, -2))
