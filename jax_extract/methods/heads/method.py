"""Unmixing with tokens so large that the heads of all layers act as those of one.

`engine/magnified.py` gives the identity, and `token_size.py` finds the size at which it holds.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar, cast

import numpy as np

from jax_extract.common import limits
from jax_extract.common.status import Failure, Status
from jax_extract.engine.blackbox import Interface
from jax_extract.engine.magnified import Magnified
from jax_extract.engine.view import View
from jax_extract.methods.base import Method
from jax_extract.methods.heads.counting import why_too_many
from jax_extract.methods.heads.token_size import ERROR_FOR_NOISE, magnify
from jax_extract.methods.stages.algebra import unit
from jax_extract.methods.stages.gains import read_in_balance
from jax_extract.methods.stages.sphere import Sphere
from jax_extract.methods.unmixing.method import unmixed
from jax_extract.model.estimate import Estimate
from jax_extract.model.heads import HeadDifferences, hidden_direction
from jax_extract.model.norm import Norm
from jax_extract.numerics.arithmetic import rms
from jax_extract.numerics.significance import NOISE_BOUND
from jax_extract.survey.identities import Traits
from jax_extract.survey.problem import Problem
from jax_extract.survey.survey import Survey

_SAMPLES = 24  # Enough to give the spread of the differences to 15%.
_LEAST_AIM = 2e-4  # Each query runs the whole model, so a first reading this good is left alone.

# The check blames the errors of all heads on each in turn. Among eight, that triples its bound.
_MOST_AIM = limits.DEFAULT_TOLERANCE / 3

# The noise is measured against tokens of this share of the size. Those are rounded afresh, and let
# in half as much again of the rest of the model, so two answers differ by about what each errs.
_OTHER_SIZE = 0.7

_LOOK_ALIKE = "Attention sinks, or a norm after the attention, would look the same."


@dataclasses.dataclass(frozen=True)
class SideBySide(Method):
    """The method of `extract_heads`: every head of a pre-norm block or model, in no order."""

    name: ClassVar[str] = "unmixing"
    reads_vectors: ClassVar[bool] = True
    reads_positions: ClassVar[bool] = True

    tolerance: float | None  # The user's, if any. It decides whether O(1/t) must be cancelled.

    def plan(self, view: View) -> int:
        if view.box.digits is not None:
            raise ValueError("extract_heads is for floating-point black boxes")
        if (view.box.outputs or 1) < view.width:
            raise ValueError(
                "extract_heads needs the whole hidden state, or at least as many logits as the "
                f"width, which is {view.width}; give the Oracle all outputs (readout='all')"
            )
        return 0

    def usual_queries(self, box: Interface) -> int:
        return 200_000  # Models of six layers take about this many, at widths from 128 to 768.

    def survey(self, view: View, rng: np.random.Generator) -> Survey:
        view = magnify(view, rng, self.tolerance)
        X = rng.standard_normal((_SAMPLES, 3, view.width))
        # LayerNorm ignores a constant that is added to the earlier tokens, and RMSNorm does not.
        answers, moved = view.ask_each(X, X + np.array([[1], [1], [0]]))
        noise = rms(answers - view.but(token_size=_OTHER_SIZE * view.token_size).ask(X))
        ignores_means = rms(moved - answers) < min(NOISE_BOUND * noise, rms(answers) / 2)
        norm = Norm("layer" if ignores_means else "rms", 0)
        return Survey(view, 1.0, X, answers, rms(answers), noise, False, False, norm=norm)

    def aim(self, relative_noise: float) -> float:
        return min(max(ERROR_FOR_NOISE * relative_noise, _LEAST_AIM), _MOST_AIM)

    def admit(self, problem: Problem, traits: Traits) -> None:
        """Admits all, since the survey has already seen that the differences settle."""

    def recover(self, problem: Problem) -> Iterator[Estimate]:
        found = read_in_balance(problem, _MagnifiedSphere, unmixed)
        view = cast(Magnified, problem.view)
        model = HeadDifferences.from_layer(found.model, view.final_norm)
        yield found.but(model=model, diagnostics={"token_size": float(view.token_size)})

    def review(
        self, problem: Problem, estimate: Estimate | None, failure: Failure | None
    ) -> Failure | None:
        if failure and failure.status is Status.TOO_MANY_HEADS:
            return why_too_many(problem, cast(Magnified, problem.view).but(readout=None))
        if failure and failure.status is Status.UNEXPLAINED_RESIDUAL:
            return Failure(failure.status, f"{failure.message} {_LOOK_ALIKE}")
        return failure

    def options(self) -> dict[str, Any]:
        return {}


class _MagnifiedSphere(Sphere):
    """The sphere of a whole model.

    Every token passes through every layer, and every new last token costs a query of its own. So
    sequences are short, and several share their last token.
    """

    short_length = 3
    queries_a_q = 3

    # At GPT-2's size that gives each head as many scores as it has unknowns. Until then its error
    # falls fast, and afterwards only with the square root.
    most_for_aim = 25_000

    @property
    def view(self) -> Magnified:
        return cast(Magnified, self.problem.view)

    def blind(self, q: np.ndarray) -> np.ndarray | None:
        final = self.view.final_norm
        return None if final is None else unit(hidden_direction(q, final) / self.noise)

    def pure_noise(self, count: int) -> np.ndarray:
        """A repeated token has no difference at all here, so two sizes of token are compared."""
        X = self.draw(count, self.short)
        smaller = self.view.but(token_size=_OTHER_SIZE * self.view.token_size)
        return self.view.ask(X) - smaller.ask(X)
