"""The one driver: survey the black box, run a method, check what it returns, and name the cause.

A method only proposes a model. Whether that is called recovered is decided here, on fresh queries.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

from jax_extract import checking
from jax_extract.checking import Evidence, slight_positions
from jax_extract.common import limits
from jax_extract.common.immutable import Immutable
from jax_extract.common.status import Failure, Status
from jax_extract.engine.meter import SURVEY, Meter
from jax_extract.engine.view import View
from jax_extract.methods.base import Method
from jax_extract.model.estimate import Estimate
from jax_extract.survey import causes
from jax_extract.survey.identities import measure_traits
from jax_extract.survey.problem import Problem
from jax_extract.survey.survey import Survey

SHORTEST = 3  # Two tokens cannot tell a head (W, v) from (−W, −v) with a residual connection.


@dataclasses.dataclass(frozen=True)
class Ending(Immutable):
    """How far one method got. It succeeded if there is no failure.

    Attributes:
        normed: Whether a norm was seen in front of the layer.
        ordered: Whether the order of the tokens was seen to matter.
        gave_way: Whether the method stopped after its survey, to let a likelier one go first.
        aim: The error that the method worked towards.
        noise: The relative noise, if a method with a survey of its own has measured it.
    """

    method: Method
    failure: Failure | None = None
    survey: Survey | None = None
    estimate: Estimate | None = None
    evidence: Evidence | None = None
    normed: bool = False
    ordered: bool = False
    gave_way: bool = False
    aim: float = 0.0
    noise: float | None = None

    @property
    def status(self) -> Status:
        return self.failure.status if self.failure else Status.RECOVERED

    @property
    def error(self) -> float:
        """The check's bound on the model's error."""
        return float(self.evidence.error) if self.evidence else math.inf

    @property
    def whole_estimate(self) -> Estimate | None:
        """The estimate, if it is of a whole model and at most a spent budget stopped the method."""
        finished = self.status in (Status.RECOVERED, Status.BUDGET_SPENT)
        return self.estimate if finished and self.estimate and not self.estimate.partial else None

    def is_within(self, method: Method) -> bool:
        """Whether a method can read the norm and the positions that this run has seen."""
        misses_norm = self.normed and not method.reads_norms
        misses_positions = self.ordered and not method.reads_positions
        return not (misses_norm or misses_positions)


@dataclasses.dataclass(frozen=True)
class Driver:
    """Runs methods on one black box, with one budget and one stream of random numbers.

    Attributes:
        tolerance: The user's, or None.
        inputs: The user's own sequences, on which a model must match too.
    """

    meter: Meter
    rng: np.random.Generator
    tolerance: float | None = None
    inputs: Sequence[np.ndarray] = ()

    def run(self, method: Method, gives_way: Callable[[Survey], object] | None = None) -> Ending:
        """Runs one method. The estimate that comes back is in the black box's own units.

        Args:
            gives_way: Says from the survey whether to stop there, unless positions were seen.
        """
        try:
            problem = self._surveyed(method)
        except Failure as failure:
            return Ending(method, failure)
        ending = _recovered(problem, method, gives_way).but(survey=problem.survey, aim=problem.aim)
        if ending.gave_way:
            return ending
        ending = _with_positions_tested(problem, ending)
        ending = _explained(problem, self._checked(problem, ending))
        if ending.estimate and problem.view.units is not None:
            ending = ending.but(estimate=ending.estimate.rescaled(1 / problem.view.units))
        return ending.but(ordered=ending.ordered or isinstance(ending.failure, causes.Ordered))

    def _surveyed(self, method: Method) -> Problem:
        view = View.of(self.meter)
        if view.domain.max_length < SHORTEST:
            raise Failure(
                Status.LIMIT_EXCEEDED,
                f"max_length is {view.box.max_length}. Sequences of {SHORTEST} tokens are needed: "
                "shorter ones do not determine the heads.",
            )
        fewest = method.plan(view)
        view.require(fewest)
        self.meter.progress.expect(method.name, fewest or method.usual_queries(view.box))

        measured = method.survey(view.checks(SURVEY), self.rng)
        readout = self.rng.standard_normal(view.box.outputs) if view.box.outputs else np.ones(1)
        view = measured.view.capped(measured.cap).during("recovery")
        view = view.but(readout=readout / np.linalg.norm(readout), reserve=checking.RESERVE)
        tolerance = self.tolerance or limits.DEFAULT_TOLERANCE
        aim = self.tolerance or min(method.aim(float(measured.relative_noise)), tolerance)
        return Problem(view, measured, self.rng, tolerance, aim)

    def _checked(self, problem: Problem, ending: Ending) -> Ending:
        """Checks the estimate. One that a spent budget cut short may be good enough already."""
        if not (estimate := ending.whole_estimate):
            return ending
        problem = _with_fresh_answers(problem, "final check")
        problem = problem.through(problem.view.but(odd=False))
        units = problem.view.units
        inputs = [X if units is None else X / units for X in self.inputs]
        evidence = None
        try:
            evidence, verdict = checking.check(problem, estimate, inputs)
        except Failure as caught:
            verdict = caught
        if verdict and verdict.status is not Status.UNCONFIRMED:
            verdict = ending.failure or verdict  # A spent budget is why the model is wrong.
        return ending.but(failure=verdict, evidence=evidence)


def _recovered(
    problem: Problem, method: Method, gives_way: Callable[[Survey], object] | None
) -> Ending:
    """Returns the method's last estimate, and what stopped it if anything did."""
    failure = estimate = traits = None
    try:
        traits = measure_traits(problem.survey, problem.rng)
        method.admit(problem, traits)
        if gives_way and not traits.ordered and gives_way(problem.survey):
            return Ending(method, gave_way=True)
        causes.require_signal(problem.survey, problem.tolerance, method.averaging)
        for latest in method.recover(problem.but(traits=traits)):
            estimate = latest
    except Failure as caught:
        failure = caught
    except (ArithmeticError, np.linalg.LinAlgError) as error:
        if error is problem.view.meter.raised:
            raise
        failure = Failure(
            Status.UNEXPLAINED_RESIDUAL,
            f"The answers led to a singular problem ({error}). Try another seed or more digits.",
        )
    # To a method that does not search for a norm, any bend in the answer to one token may be one.
    bent = traits and traits.averages and (traits.norm if method.reads_norms else not traits.linear)
    normed = bool(problem.survey.norm or bent)
    ordered = bool((traits and traits.ordered) or (estimate and estimate.model.positions))
    return Ending(method, failure, estimate=estimate, normed=normed, ordered=ordered)


def _with_positions_tested(problem: Problem, ending: Ending) -> Ending:
    """Looks for positions that the method does not read, if noise could have hidden them."""
    estimate = ending.whole_estimate
    if not (estimate and ending.method.may_miss_positions(problem)):
        return ending
    if not slight_positions.is_testable(problem, estimate):
        return ending
    # The verdict rests on these answers, so they may not come from a journal.
    problem = problem.through(problem.view.during("order").but(readout=None, fresh=True))
    try:
        return ending.but(estimate=slight_positions.tested(problem, estimate))
    except Failure as failure:
        return ending.but(failure=failure, estimate=slight_positions.with_floor(estimate, math.inf))


def _explained(problem: Problem, ending: Ending) -> Ending:
    """Lets the method, and then further queries, name the cause of a failure more exactly."""
    problem = _with_fresh_answers(problem, "diagnosis")
    try:
        failure = ending.method.review(problem, ending.estimate, ending.failure)
    except Failure as caught:
        failure = ending.failure or caught
    return ending.but(failure=failure and causes.true_cause(problem.survey, failure, problem.rng))


def _with_fresh_answers(problem: Problem, stage: str) -> Problem:
    """Prepares for queries on which a verdict rests, since a journal may be of an earlier model.

    They get random numbers of their own, so that a later method's queries do not depend on them,
    and are found in the journal again.
    """
    measured = problem.survey
    measured = dataclasses.replace(measured, view=measured.view.checks(stage).but(fresh=True))
    view = problem.view.checks(stage).but(reserve=0, fresh=True)
    return dataclasses.replace(problem, view=view, survey=measured, rng=problem.rng.spawn(1)[0])
