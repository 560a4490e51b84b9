"""What a recovery method is given, and what it must do."""

import abc
import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from jax_extract.common.status import Failure
from jax_extract.engine.blackbox import Interface
from jax_extract.engine.view import View
from jax_extract.model.estimate import Estimate
from jax_extract.survey import causes
from jax_extract.survey.identities import Traits
from jax_extract.survey.problem import Problem
from jax_extract.survey.survey import Survey, survey

_AIMS = {2e-15: 1e-9, 5e-8: 1e-3}
"""The default aim at the relative noise of float64 and of float32: about what isolation reaches
in one reading. Between them it follows a power law."""


class Method(abc.ABC):
    """A way to recover a model. The driver checks its answer, whatever it claims."""

    name: ClassVar[str]
    reads_vectors: ClassVar[bool] = False
    """Whether it recovers all outputs itself, and not one readout of them."""
    reads_norms: ClassVar[bool] = False
    reads_positions: ClassVar[bool] = False
    averaging: ClassVar[float] = 1.0
    """By how many times the relative noise may exceed the tolerance."""

    @staticmethod
    def obstacle(box: Interface) -> str | None:
        """Why the method cannot be used on a black box that is declared like this, or None."""
        return None

    def plan(self, view: View) -> int:
        """Refuse a run that cannot succeed, before any query. Return the fewest that it needs."""
        if obstacle := self.obstacle(view.box):
            raise ValueError(obstacle)
        return 0

    def survey(self, view: View, rng: np.random.Generator) -> Survey:
        """Measure what this method needs to know of the black box."""
        return survey(view, rng)

    def aim(self, relative_noise: float) -> float:
        """The error to work towards, if the user names no tolerance."""
        level = np.log(max(relative_noise, min(_AIMS)))
        return float(np.exp(np.interp(level, np.log(list(_AIMS)), np.log(list(_AIMS.values())))))

    def admit(self, problem: Problem, traits: Traits) -> None:
        """Stop, and say why, if the black box is plainly outside what this method reads."""
        causes.require_attention(problem.survey, traits, problem.rng)

    @abc.abstractmethod
    def recover(self, problem: Problem) -> Iterator[Estimate]:
        """Yield ever better estimates, so that the last survives an early end. May raise
        `Failure`."""

    def review(
        self, problem: Problem, estimate: Estimate | None, failure: Failure | None
    ) -> Failure | None:
        """Given the verdict on its answer, name the cause of a failure more exactly."""
        return failure

    def options(self) -> dict[str, Any]:
        """The settings to record in a result."""
        return dict(vars(self))


@dataclasses.dataclass(frozen=True)
class Extension(Method):
    """A method that builds on the heads which another one finds."""

    inner: Method

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.inner.name

    def plan(self, view: View) -> int:
        return self.inner.plan(view)

    def survey(self, view: View, rng: np.random.Generator) -> Survey:
        return self.inner.survey(view, rng)

    def review(
        self, problem: Problem, estimate: Estimate | None, failure: Failure | None
    ) -> Failure | None:
        return self.inner.review(problem, estimate, failure)

    def options(self) -> dict[str, Any]:
        return self.inner.options()
