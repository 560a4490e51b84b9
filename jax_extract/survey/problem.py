"""An extraction as a method and the check see it: the black box, its survey, and the goal."""

import dataclasses
from typing import Any, Self

import numpy as np

from jax_extract.common.immutable import Immutable
from jax_extract.engine.view import View
from jax_extract.survey.identities import Traits
from jax_extract.survey.survey import Survey


@dataclasses.dataclass(frozen=True)
class Problem(Immutable):
    """One extraction, as a method sees it.

    Attributes:
        view: The black box, through one readout and in the survey's units.
        survey: What the first queries measured.
        rng: The source of all of the run's random numbers.
        tolerance: The estimated error at which a model will be accepted.
        aim: The error to work towards, if more queries can lower it.
        traits: The identities that hold, once they have been tried.
    """

    view: View
    survey: Survey
    rng: np.random.Generator
    tolerance: float
    aim: float
    traits: Traits | None = None

    @property
    def width(self) -> int:
        """The length of a token."""
        return self.view.width

    def is_in_floats(self, model: Any) -> bool:
        """Whether neither the black box nor a model of it computes in mpmath."""
        return not (model.digits or self.view.box.digits)

    def during(self, stage: str) -> Self:
        """Returns the problem with its queries counted under this stage."""
        return self.through(self.view.during(stage))

    def through(self, view: View) -> Self:
        """Returns the problem with another view of the same black box."""
        return self.but(view=view)
