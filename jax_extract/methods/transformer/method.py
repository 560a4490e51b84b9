"""Recovers a one-layer Transformer with the help of any method that finds heads.

ReLU(t) − ReLU(−t) = t, and the scores do not change when every token changes sign. So the odd part
T(X) − T(−X) is plain attention with the Transformer's own W_h.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np

from jax_extract import checking
from jax_extract.common.status import Failure, Status
from jax_extract.engine.view import View
from jax_extract.methods.base import Extension
from jax_extract.methods.transformer import conditions
from jax_extract.methods.transformer.units import read_units
from jax_extract.model.estimate import Estimate
from jax_extract.survey.problem import Problem
from jax_extract.survey.survey import Survey, survey_odd_part


@dataclasses.dataclass(frozen=True)
class WithUnits(Extension):
    """Has the inner method recover the odd part, and then reads the ReLU units."""

    def plan(self, view: View) -> int:
        if view.box.outputs is not None:
            raise ValueError("extract_transformer needs a black box with one output")
        return 2 * self.inner.plan(view)

    def survey(self, view: View, rng: np.random.Generator) -> Survey:
        return survey_odd_part(view, rng)

    def recover(self, problem: Problem) -> Iterator[Estimate]:
        for heads in self.inner.recover(problem):
            yield heads.but(partial=True)
        checking.confirm(problem, heads)
        if violation := conditions.violation(problem):
            raise violation
        yield read_units(problem.through(problem.view.but(odd=False)), heads)

    def review(
        self, problem: Problem, estimate: Estimate | None, failure: Failure | None
    ) -> Failure | None:
        if failure is None:
            return self.inner.review(problem, estimate, None)
        if estimate is None or estimate.partial:
            return conditions.violation(problem) or self.inner.review(problem, estimate, failure)
        if failure.status is not Status.UNEXPLAINED_RESIDUAL:
            return failure
        return Failure(
            Status.UNEXPLAINED_RESIDUAL,
            "The heads were found, but with the units the model is still wrong on fresh queries. A "
            "unit was missed, or the odd part lacks a head. Try another seed or more digits.",
        )
