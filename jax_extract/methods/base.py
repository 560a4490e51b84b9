"""What a recovery method must do, and what it says of itself so that the driver can choose it.

A new method is a subclass of `Method` in a folder of its own. It sees the black box only through a
`View`, which counts every query.
"""

import abc
import dataclasses
import math
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from jax_extract.checking import slight_positions
from jax_extract.common.status import Failure
from jax_extract.engine.blackbox import Interface
from jax_extract.engine.view import View
from jax_extract.model.estimate import Estimate
from jax_extract.survey import causes
from jax_extract.survey.identities import Traits
from jax_extract.survey.problem import Problem
from jax_extract.survey.survey import Survey, survey

# The default aim at the relative noise of float64 and of float32, which is about what isolation
# reaches in one reading. Between them it follows a power law.
_AIMS = {2e-15: 1e-9, 5e-8: 1e-3}

ROUGH = 1e-4  # Relative noise from which answers are best averaged. float16 has several times it.
_TIGHT_CAP = 8  # In natural sizes. Under it scores stay below 100, too little to saturate heads.


def is_capped(measured: Survey) -> bool:
    """Whether the declared cap on tokens is so tight that heads cannot be saturated."""
    cap = measured.view.box.max_token_norm or math.inf
    return cap < _TIGHT_CAP * measured.view.width**0.5 * max(measured.scale, 1)


class Method(abc.ABC):
    """A way to recover a model. The driver checks its answer, whatever it claims."""

    name: ClassVar[str]
    reads_vectors: ClassVar[bool] = False  # It recovers all outputs itself, and not one readout.
    reads_norms: ClassVar[bool] = False
    reads_positions: ClassVar[bool] = False
    is_fallback: ClassVar[bool] = False  # It is tried only where `helps` says so.
    averaging: ClassVar[float] = 1.0  # By how many times the noise may exceed the tolerance.

    @staticmethod
    def obstacle(box: Interface) -> str | None:
        """Returns why the method cannot be used on a black box declared like this, or None."""
        return None

    def is_hindered(self, measured: Survey) -> bool:
        """Whether the survey shows that this method would only use up the budget."""
        return is_capped(measured)

    def helps(self, measured: Survey) -> bool:
        """Whether this fallback might find something that the other methods miss."""
        return False

    def usual_queries(self, box: Interface) -> int:
        """Returns roughly what a layer of this width costs, for the user's information.

        By default that is a little over one query for each unknown, if heads fill the width.
        """
        return round(2.5 * box.width**2)

    def plan(self, view: View) -> int:
        """Refuses a run that cannot succeed, before any query. Returns the fewest that it needs."""
        if obstacle := self.obstacle(view.box):
            raise ValueError(obstacle)
        return 0

    def survey(self, view: View, rng: np.random.Generator) -> Survey:
        """Measures what this method needs to know of the black box."""
        return survey(view, rng)

    def aim(self, relative_noise: float) -> float:
        """Returns the error to work towards, if the user names no tolerance."""
        level = np.log(max(relative_noise, min(_AIMS)))
        return float(np.exp(np.interp(level, np.log(list(_AIMS)), np.log(list(_AIMS.values())))))

    def admit(self, problem: Problem, traits: Traits) -> None:
        """Stops the run, and says why, if the black box is plainly not one that it reads."""
        causes.require_attention(problem.survey, traits, problem.rng)

    @abc.abstractmethod
    def recover(self, problem: Problem) -> Iterator[Estimate]:
        """Yields ever better estimates, so that the last survives a `Failure`."""

    def may_miss_positions(self, problem: Problem) -> bool:
        """Whether a model without positions must still be tested for slight ones."""
        return not self.reads_positions and slight_positions.could_pass_the_survey(problem)

    def review(
        self, problem: Problem, estimate: Estimate | None, failure: Failure | None
    ) -> Failure | None:
        """Returns the check's verdict on the estimate, with any cause named more exactly."""
        return failure

    def options(self) -> dict[str, Any]:
        """Returns the settings to record in a result."""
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
