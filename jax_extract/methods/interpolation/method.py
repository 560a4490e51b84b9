"""The `Interpolation` method: its options, and the causes that it names for a failure."""

import dataclasses
import math
from collections.abc import Iterator
from typing import ClassVar

import mpmath

from jax_extract.common import limits
from jax_extract.common.status import Failure, Status
from jax_extract.engine.view import View
from jax_extract.methods.base import Method
from jax_extract.methods.interpolation.schedule import Schedule
from jax_extract.methods.interpolation.solving import count_heads, run_schedule, sampled_degree
from jax_extract.model.estimate import Estimate
from jax_extract.survey.identities import has_biases
from jax_extract.survey.problem import Problem

_MOST_HEADS_IN_FLOATS = 16  # Each head costs well over one digit, and float64 has 16.
_DIGITS_A_HEAD = 10  # Measured losses stay under this, times the fourth power of the width.
_SCORE_RMS = 0.75  # Scores of this size decoded best in trials.
_CROWDED_SCORE_RMS = 1.25  # Beyond two heads, floats need the poles wider apart.
_LONGEST_TOKEN = 3  # In units of `scale`: it is q_1 + q_j + u_i.
_TRUSTED = 0.01  # A model whose own error is this share of the tolerance did not lack digits.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Interpolation(Method):
    """The method of Kim, Kim and Guo (arXiv 2608.03294), in 4Hd² − 2H + 1 queries.

    It recovers a layer with no norm and no positions. It loses about ten digits a head, so beyond
    two or three heads it needs a black box that computes in mpmath.

    Attributes:
        heads: The number of canonical heads. Finding fewer is a failure.
        max_heads: An upper bound on it. With neither, a few more queries count the heads.
        affine: Whether to allow a query bias, an offset and a residual connection. None finds out.
        direct_baselines: Whether to ask for every f([q]). That is more stable, and takes 2d − 2
            more queries.
        scale: The norm of the directions u and q. By default it is measured.
    """

    heads: int | None = None
    max_heads: int | None = None
    affine: bool | None = False
    direct_baselines: bool = False
    scale: float | None = None

    name: ClassVar[str] = "interpolation"

    def __post_init__(self) -> None:
        if self.heads is not None and self.max_heads is not None:
            raise ValueError("give heads or max_heads, not both")
        for name in ("heads", "max_heads"):
            if (count := getattr(self, name)) is not None:
                vars(self)[name] = limits.whole_number(name, count, most=limits.MAX_HEADS)
        if self.scale is not None:
            vars(self)["scale"] = limits.positive_number("scale", self.scale)
        if not isinstance(self.affine, bool | None) or not isinstance(self.direct_baselines, bool):
            raise TypeError("affine and direct_baselines must be True or False")

    def plan(self, view: View) -> int:
        if self.scale is not None and _LONGEST_TOKEN * self.scale > view.domain.radius:
            raise ValueError("scale must be under a third of the oracle's max_token_norm")
        bound = self.heads or self.max_heads
        queries = self._schedule(view, bound, bool(self.affine)).queries if bound else 0
        if refusal := too_many_for(self.heads, view.box.dtype):
            raise Failure(Status.INSUFFICIENT_PRECISION, refusal)
        return queries

    def recover(self, problem: Problem) -> Iterator[Estimate]:
        scale = self._scale(problem)
        biased = self.affine or has_biases(problem.survey, problem.rng)
        if biased and self.affine is False:
            raise Failure(
                Status.UNEXPECTED_BIASES,
                "The black box has a query bias, an offset or a residual connection, which the "
                "paper's model lacks. Use Interpolation(affine=True).",
            )
        bound = self.heads or self.max_heads or count_heads(problem.during("counting heads"), scale)
        schedule = self._schedule(problem.view, bound, biased)
        problem.view.require(schedule.queries)
        yield run_schedule(problem, schedule, scale).with_uniform_heads()

    def review(
        self, problem: Problem, estimate: Estimate | None, failure: Failure | None
    ) -> Failure | None:
        found = estimate.model.heads if estimate else 0
        if failure is None and self.heads not in (None, found):
            return Failure(
                Status.TOO_FEW_HEADS,
                f"The black box has {found} canonical heads, not {self.heads}: heads with the same "
                f"W merge, and those whose v is zero vanish. Use max_heads={self.heads}.",
            )
        unexplained = failure is not None and failure.status is Status.UNEXPLAINED_RESIDUAL
        if not (unexplained or (failure and failure.status is Status.INSUFFICIENT_PRECISION)):
            return failure
        bound = self.heads or self.max_heads
        if bound and sampled_degree(problem, self._scale(problem), bound + 1) > bound:
            return Failure(
                Status.TOO_MANY_HEADS,
                f"Longer queries show more heads than the {bound} allowed. Raise heads or "
                "max_heads, or give neither to have them counted.",
            )
        trusted = estimate is not None and estimate.error < _TRUSTED * problem.tolerance
        if unexplained and trusted and problem.view.box.digits:
            return failure
        message = _ask_for_digits(problem, bound or found + 2)
        if unexplained:
            message += " If that fails too, it is not plain attention: it may have capped scores."
        return Failure(Status.INSUFFICIENT_PRECISION, message)

    def _scale(self, problem: Problem) -> float:
        """Returns the norm of the directions."""
        crowded = problem.view.box.digits is None and (self.heads or self.max_heads or 0) > 2
        scores = _CROWDED_SCORE_RMS if crowded else _SCORE_RMS
        measured = scores * problem.survey.scale * problem.width**0.5
        return self.scale or min(measured, problem.view.domain.radius / _LONGEST_TOKEN)

    def _schedule(self, view: View, heads: int, affine: bool) -> Schedule:
        """Returns the schedule, unless its queries are too long or would not fit in memory."""
        if 2 * heads + 1 > view.domain.max_length:
            raise Failure(
                Status.LIMIT_EXCEEDED,
                f"Interpolation of {heads} heads needs sequences of {2 * heads + 1} tokens, and "
                f"max_length is {view.box.max_length}. Isolation needs only 3.",
            )
        schedule = Schedule(view.width, heads, affine, self.direct_baselines)
        # An mpf takes some 250 bytes and half a byte a digit, and each answer is held twice.
        # The stability analysis holds 3H² floats for a decoding's 2H answers.
        answer_bytes = 8 if view.box.digits is None else 250 + view.box.digits // 2
        limits.require_memory(schedule.queries * (2 * answer_bytes + 12 * heads))
        return schedule


def too_many_for(heads: int | None, dtype: str | None) -> str | None:
    """Returns why floats cannot hold the poles of so many heads, or None if they may."""
    if heads is None or dtype is None or heads <= _MOST_HEADS_IN_FLOATS:
        return None
    return (
        f"Interpolation cannot part {heads} heads from {dtype} answers: it loses up to ten digits "
        f"a head. Try --digits {_DIGITS_A_HEAD * (heads + 2)} (an mpmath oracle), or the "
        "isolation method."
    )


def _ask_for_digits(problem: Problem, heads: int) -> str:
    """Returns a message that says how many digits the answers have, and how many would serve."""
    box = problem.view.box
    present = max(0.0, -float(mpmath.log10(problem.survey.relative_noise or box.epsilon)))
    wanted = _DIGITS_A_HEAD * (heads + 1) + 4 * math.log10(problem.width) - math.log10(problem.aim)
    # A round figure, and at least half as many again as have just failed.
    digits = min(10 * math.ceil(max(wanted, 1.5 * present) / 10), limits.MAX_DIGITS)
    otherwise = "" if box.digits else ", or the isolation method"
    return (
        f"Answers good to about {present:.0f} digits are too rough to interpolate this layer to "
        f"{problem.tolerance:.0e}. Try --digits {digits} (an mpmath oracle){otherwise}."
    )
