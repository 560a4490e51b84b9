"""The `Interpolation` method: its options, and the names it gives to failures."""

import dataclasses
import math
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from jax_extract.common import limits
from jax_extract.common.status import Failure, Status
from jax_extract.engine.queries import Pairs
from jax_extract.engine.view import View
from jax_extract.methods.base import Method
from jax_extract.methods.interpolation.degree import degree
from jax_extract.methods.interpolation.schedule import Schedule
from jax_extract.methods.interpolation.solving import answer_noise, run_schedule
from jax_extract.model.estimate import Estimate
from jax_extract.numerics.arithmetic import log10
from jax_extract.numerics.significance import NOISE_BOUND
from jax_extract.survey.identities import has_biases
from jax_extract.survey.problem import Problem

_MOST_HEADS_IN_FLOATS = 16
"""Each head costs well over one digit, and float64 has 16."""

_DIGITS_A_HEAD = 10
"""Measured losses stay under this. They also grow with the width, by under its fourth power."""

_SPREAD, _CROWDED_SPREAD = 0.75, 1.25
"""The RMS score that decoded best in trials. Floats need poles wider apart beyond two heads."""

_LONGEST_TOKEN = 3
"""Times the scale: q_1 + q_j + u_i."""

_SAMPLED_POLES = 64
"""Counting heads takes up to three decodings, and fewer when each is long, as long ones
are slow."""

_OR_OUTSIDE = " If that fails too, it is not plain attention: it may have capped scores."


@dataclasses.dataclass(frozen=True, kw_only=True)
class Interpolation(Method):
    """The method of Kim, Kim and Guo (arXiv 2608.03294): 4Hd² − 2H + 1 queries.

    It loses about ten digits a head, so beyond two or three heads it needs an mpmath black box.

    Attributes:
        heads: The number of canonical heads. Finding fewer is a failure.
        max_heads: An upper bound on it. With neither, a few more queries find the number.
        affine: Whether to allow a query bias, an offset and a skip. None finds out.
        direct_baselines: Ask for every f([q]), which is more stable, for 2d − 2 more queries.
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
                count = limits.whole_number(name, count, most=limits.MAX_HEADS)
                object.__setattr__(self, name, count)
        if self.scale is not None:
            object.__setattr__(self, "scale", limits.positive_number("scale", self.scale))
        if not isinstance(self.affine, bool | None) or not isinstance(self.direct_baselines, bool):
            raise TypeError("affine and direct_baselines must be True or False")

    def plan(self, view: View) -> int:
        if self.scale is not None and _LONGEST_TOKEN * self.scale > view.domain.radius:
            raise ValueError("scale must be under a third of the oracle's max_token_norm")
        bound = self.heads or self.max_heads
        if bound is None:
            return 0
        schedule = Schedule(view.width, bound, bool(self.affine), self.direct_baselines)
        _require_feasible(schedule, view)
        if refusal := too_many_for(self.heads, view.box.dtype):
            raise Failure(Status.INSUFFICIENT_PRECISION, refusal)
        return schedule.queries

    def recover(self, problem: Problem) -> Iterator[Estimate]:
        scale = self._scale(problem)
        biased = self.affine or has_biases(problem.survey, problem.rng)
        if biased and self.affine is False:
            raise Failure(
                Status.UNEXPECTED_BIASES,
                "The black box has a query bias, an offset or a residual connection, which the "
                "paper's model lacks. Use Interpolation(affine=True).",
            )
        bound = self.heads or self.max_heads or _count_heads(problem, scale)
        schedule = Schedule(problem.width, bound, biased, self.direct_baselines)
        _require_feasible(schedule, problem.view)
        problem.view.require(schedule.queries)
        yield run_schedule(problem, schedule, scale).with_uniform_heads()

    def review(
        self, problem: Problem, estimate: Estimate | None, failure: Failure | None
    ) -> Failure | None:
        found = estimate.model.heads if estimate else 0
        if failure is None:
            if self.heads is None or found == self.heads:
                return None
            return Failure(
                Status.TOO_FEW_HEADS,
                f"The black box has {found} canonical heads, not {self.heads}: heads with the same "
                f"W merge, and those whose v is zero vanish. Use max_heads={self.heads}.",
            )
        if failure.status not in (Status.INSUFFICIENT_PRECISION, Status.UNEXPLAINED_RESIDUAL):
            return failure
        bound = self.heads or self.max_heads
        if bound and _sampled_degree(problem, self._scale(problem), bound + 1) > bound:
            return Failure(
                Status.TOO_MANY_HEADS,
                f"Longer queries show more heads than the {bound} allowed. Raise heads or "
                "max_heads, or give neither to have them counted.",
            )
        return _blame_precision(problem, estimate, failure, bound or found + 2)

    def _scale(self, problem: Problem) -> float:
        crowded = problem.view.box.digits is None and (self.heads or self.max_heads or 0) > 2
        spread = _CROWDED_SPREAD if crowded else _SPREAD
        measured = spread * problem.survey.scale * problem.width**0.5
        return self.scale or min(measured, problem.view.domain.radius / _LONGEST_TOKEN)


def too_many_for(heads: int | None, dtype: str | None) -> str | None:
    """Why floats cannot hold the poles of so many heads, or None if they may."""
    if heads is None or dtype is None or heads <= _MOST_HEADS_IN_FLOATS:
        return None
    return (
        f"Interpolation cannot part {heads} heads from {dtype} answers: it loses up to ten digits "
        f"a head. Try --digits {_DIGITS_A_HEAD * (heads + 2)} (an mpmath oracle), or the "
        "isolation method."
    )


def _blame_precision(
    problem: Problem, estimate: Estimate | None, failure: Failure, heads: int
) -> Failure:
    """A model that the method itself trusted keeps its verdict; any other lacked digits."""
    trusted = estimate is not None and estimate.error < problem.tolerance / NOISE_BOUND**2
    exact = problem.view.box.digits is not None
    if exact and trusted and failure.status is Status.UNEXPLAINED_RESIDUAL:
        return failure
    present = max(0.0, -log10(problem.survey.relative_noise or problem.view.box.epsilon))
    wanted = _DIGITS_A_HEAD * (heads + 1) + 4 * math.log10(problem.width) - math.log10(problem.aim)
    # A round figure, and at least half as many again as have just failed.
    digits = min(10 * math.ceil(max(wanted, 1.5 * present) / 10), limits.MAX_DIGITS)
    return Failure(
        Status.INSUFFICIENT_PRECISION,
        f"Answers good to about {present:.0f} digits are too rough to interpolate this layer to "
        f"{problem.tolerance:.0e}. Try --digits {digits} (an mpmath oracle)"
        + ("." if exact else ", or the isolation method.")
        + (_OR_OUTSIDE if failure.status is Status.UNEXPLAINED_RESIDUAL else ""),
    )


def _count_heads(problem: Problem, scale: float) -> int:
    """Raise a bound until some samples are to spare."""
    problem = problem.during("counting heads")
    most = int(min(limits.MAX_HEADS + 1, (problem.view.domain.max_length - 1) / 2))
    bound = min(2, most)
    while (found := _sampled_degree(problem, scale, bound)) == bound:
        if bound > limits.MAX_HEADS:
            message = f"The black box has over {limits.MAX_HEADS} heads, or is not attention."
            raise Failure(Status.LIMIT_EXCEEDED, message)
        if bound == most:  # No longer query can tell; the final check will.
            break
        bound = min(2 * bound, most)
    return max(found, 1)


def _sampled_degree(problem: Problem, scale: float, bound: int) -> int:
    """The number of heads, up to `bound`, that a few fresh decodings show."""
    bound = int(min(bound, (problem.view.domain.max_length - 1) / 2))
    count = int(np.clip(_SAMPLED_POLES // bound, 1, 3))
    u, q = problem.rng.standard_normal((2, count, problem.width))
    u, q = (scale * each / np.linalg.norm(each, axis=1, keepdims=True) for each in (u, q))
    index = np.arange(count)
    samples = problem.view.ask(Pairs(u, q, index, index, tuple(range(1, 2 * bound + 1))))
    return degree(samples, answer_noise(problem, scale))


def _require_feasible(schedule: Schedule, view: View) -> None:
    if (longest := max(schedule.copies) + 1) > view.domain.max_length:
        raise Failure(
            Status.LIMIT_EXCEEDED,
            f"Interpolation of {schedule.heads} heads needs sequences of {longest} tokens, and "
            f"max_length is {view.box.max_length}. Isolation needs only 3.",
        )
    # An mpf takes some 250 bytes and half a byte a digit. Each sample is held twice.
    number = 8 if view.box.digits is None else 250 + view.box.digits // 2
    tables = schedule.decodings * len(schedule.copies) * 2 * number
    gaps = 3 * 8 * schedule.decodings * schedule.heads**2  # Of the stability analysis.
    limits.require_memory(tables + gaps)
