"""The one driver: survey the black box, run a method, check what it returns, and name the cause."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from jax_extract import checking
from jax_extract.checking import Evidence
from jax_extract.common import limits
from jax_extract.common.status import Failure, Status
from jax_extract.engine.meter import SURVEY, Meter
from jax_extract.engine.view import View
from jax_extract.methods.base import Method
from jax_extract.model.estimate import Estimate
from jax_extract.survey import causes
from jax_extract.survey.identities import measure_traits
from jax_extract.survey.problem import Problem
from jax_extract.survey.survey import Survey

Deferring: TypeAlias = Callable[[Survey], bool]
"""Whether to give way to another method, on a black box that shows no positions."""

SHORTEST = 3
"""Two tokens cannot tell a head (W, v) from (−W, −v) with a residual connection."""


@dataclasses.dataclass(frozen=True)
class Ending:
    """How far a run got. It succeeded if there is no failure.

    Attributes:
        normed, ordered: Whether a norm was seen in front, and the order of the tokens to matter.
        deferred: Whether the method gave way to another, and did not run.
        aim: The error that the method worked towards.
        open_ended: Whether the user left that to the method, by naming no tolerance.
    """

    failure: Failure | None
    survey: Survey | None = None
    estimate: Estimate | None = None
    evidence: Evidence | None = None
    normed: bool = False
    ordered: bool = False
    deferred: bool = False
    aim: float = 0.0
    open_ended: bool = False


def drive(
    meter: Meter,
    method: Method,
    rng: np.random.Generator,
    tolerance: float | None,
    inputs: Sequence[np.ndarray] = (),
    defers: Deferring | None = None,
) -> Ending:
    """Run a method. The estimate that comes back is in the black box's own units."""
    try:
        problem = _pose(View.of(meter), method, rng, tolerance)
    except Failure as failure:
        return Ending(failure)
    if (ending := _recover(problem, method, defers)).deferred:
        return ending
    ending = _explain(problem, method, _judge(problem, ending, inputs))
    units, estimate = problem.view.units, ending.estimate
    estimate = estimate and estimate.rescaled(None if units is None else 1 / units)
    return dataclasses.replace(
        ending,
        survey=problem.survey,
        estimate=estimate,
        ordered=ending.ordered or isinstance(ending.failure, causes.Ordered),
        aim=problem.aim,
        open_ended=tolerance is None,
    )


def _pose(view: View, method: Method, rng: np.random.Generator, tolerance: float | None) -> Problem:
    if view.domain.max_length < SHORTEST:
        raise Failure(
            Status.LIMIT_EXCEEDED,
            f"max_length is {view.box.max_length}. Sequences of {SHORTEST} tokens are needed: "
            "shorter ones do not determine the heads.",
        )
    view.require(method.plan(view))
    measured = method.survey(view.checks(SURVEY), rng)
    readout = rng.standard_normal(view.box.outputs) if view.box.outputs else np.ones(1)
    view = measured.view.capped(measured.cap).during("recovery")
    view = view.but(readout=readout / np.linalg.norm(readout), reserve=checking.RESERVE)
    aim = tolerance or min(method.aim(float(measured.relative_noise)), limits.DEFAULT_TOLERANCE)
    return Problem(view, measured, rng, tolerance or limits.DEFAULT_TOLERANCE, aim)


def _recover(problem: Problem, method: Method, defers: Deferring | None) -> Ending:
    """The method's last estimate, and what stopped it if anything did."""
    failure, estimate, traits = None, None, None
    try:
        method.admit(problem, traits := measure_traits(problem.survey, problem.rng))
        if defers and not traits.ordered and defers(problem.survey):
            return Ending(None, problem.survey, deferred=True)
        causes.require_signal(problem.survey, problem.tolerance, method.averaging)
        for estimate in method.recover(problem):  # noqa: B007 (the last is wanted)
            pass
    except Failure as caught:
        failure = caught
    except (ArithmeticError, np.linalg.LinAlgError) as error:
        if error is problem.view.meter.raised:
            raise
        message = (
            f"The answers led to a singular problem ({error}). Try another seed or more digits."
        )
        failure = Failure(Status.UNEXPLAINED_RESIDUAL, message)
    # Without a search for a norm, any bend in the answer to one token may be one.
    bent = traits and traits.averages and (traits.norm if method.reads_norms else not traits.linear)
    normed = problem.survey.norm or bent
    ordered = (traits and traits.ordered) or (estimate and estimate.model.positions)
    return Ending(failure, estimate=estimate, normed=bool(normed), ordered=bool(ordered))


def _judge(problem: Problem, ending: Ending, inputs: Sequence[np.ndarray]) -> Ending:
    """Check the estimate. One that a spent budget cut short may be good enough already."""
    failure, estimate = ending.failure, ending.estimate
    if (
        estimate is None
        or estimate.partial
        or (failure and failure.status is not Status.BUDGET_SPENT)
    ):
        return ending
    problem, evidence = _afresh(problem, "final check"), None
    problem, units = problem.through(problem.view.but(odd=False)), problem.view.units
    try:
        inputs = [X if units is None else X / units for X in inputs]
        evidence = checking.examine(problem, estimate, inputs)
        verdict = checking.verdict(problem, evidence)
    except Failure as caught:
        verdict = caught
    unconfirmed = verdict and verdict.status is Status.UNCONFIRMED
    failure = verdict if unconfirmed else verdict and (failure or verdict)
    return dataclasses.replace(ending, failure=failure, evidence=evidence)


def _afresh(problem: Problem, stage: str) -> Problem:
    """For queries on which a verdict rests. A journal's answers may be those of an earlier model.

    They get random numbers of their own, so that a later method's queries do not depend on them,
    and are found in the journal again.
    """
    measured = problem.survey
    measured = dataclasses.replace(measured, view=measured.view.checks(stage).but(fresh=True))
    view = problem.view.checks(stage).but(reserve=0, fresh=True)
    return dataclasses.replace(problem, view=view, survey=measured, rng=problem.rng.spawn(1)[0])


def _explain(problem: Problem, method: Method, ending: Ending) -> Ending:
    problem = _afresh(problem, "diagnosis")
    try:
        failure = method.review(problem, ending.estimate, ending.failure)
    except Failure as caught:
        failure = ending.failure or caught
    failure = failure and causes.true_cause(problem.survey, failure, problem.rng)
    return dataclasses.replace(ending, failure=failure)
