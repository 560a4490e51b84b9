"""What a recovery method is given, and what it hands back."""

import abc
import dataclasses
from typing import ClassVar

import numpy as np
from jaxtyping import Shaped

from jax_extract.arithmetic import Real, norms
from jax_extract.canonical import Attention, replace, score_matrices, yardsticks
from jax_extract.engine.meter import Meter
from jax_extract.engine.survey import Survey
from jax_extract.status import Failure


@dataclasses.dataclass(frozen=True)
class Errors:
    """The expected norm of the error in each part of a model. `linear` is for skip + Σ v_h."""

    W: Shaped[np.ndarray, " heads"]
    w: Shaped[np.ndarray, " heads"]
    v: Shaped[np.ndarray, " heads"]
    linear: Real = 0.0
    offset: Real = 0.0

    @classmethod
    def headless(cls, linear: Real, offset: Real) -> "Errors":
        return cls(np.zeros(0), np.zeros(0), np.zeros(0), linear, offset)

    @property
    def scoring(self) -> Shaped[np.ndarray, " heads"]:
        """The error of each [W_h | w_h]."""
        return (self.W**2 + self.w**2) ** 0.5


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A method's answer, with the error that the measured noise should have left in it."""

    model: Attention
    errors: Errors
    diagnostics: dict[str, float] = dataclasses.field(default_factory=dict)

    @property
    def head_errors(self) -> Shaped[np.ndarray, " heads"]:
        """Each head's expected error, relative to its own size."""
        sizes, values, _ = yardsticks(self.model)
        values = np.where(values == 0, 1e-300, values)
        return np.maximum(self.errors.scoring / sizes, self.errors.v / values)

    @property
    def error(self) -> Real:
        """The expected error, as `compare` defines it."""
        linear = max(self.errors.linear, self.errors.offset) / yardsticks(self.model)[2]
        return max([linear, *self.head_errors])

    def with_uniform_heads(self) -> "Candidate":
        """Set to zero each [W_h | w_h] that is lost in its own error. The check tests this."""
        zero = (norms(score_matrices(self.model)) < 4 * self.errors.scoring).astype(bool)
        W, w = self.model.W.copy(), self.model.w.copy()
        W[zero], w[zero] = 0, 0
        return dataclasses.replace(self, model=replace(self.model, W=W, w=w))


@dataclasses.dataclass
class Problem:
    """One extraction, as a method sees it.

    Attributes:
        tolerance: The estimated error at which a model will be accepted.
        aim: The error to work towards, if more queries can lower it.
        check_size: How many fresh queries of each length a check makes.
        best: The method's best answer so far, which survives an early end.
    """

    meter: Meter
    survey: Survey
    rng: np.random.Generator
    tolerance: float
    aim: float
    check_size: int = 96
    best: Candidate | None = None


class Method(abc.ABC):
    """A way to recover attention heads. The driver checks its answer, whatever it claims."""

    _name: ClassVar[str]

    def _plan(self, meter: Meter) -> int | None:
        """Refuse a run that cannot fit in memory; return its number of queries, if known."""
        return None

    @abc.abstractmethod
    def _recover(self, problem: Problem) -> Candidate:
        """Query the black box and return a model, or raise `Failure`."""

    def _review(self, problem: Problem, failure: Failure | None) -> Failure | None:
        """Given the verdict on its answer, name the cause of a failure more exactly."""
        return failure
