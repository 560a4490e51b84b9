"""The `Interpolation` method: its options, and the names it gives to failures."""

import dataclasses
import math
from typing import ClassVar

import numpy as np

from jax_extract import limits
from jax_extract.arithmetic import log10
from jax_extract.engine.meter import Meter
from jax_extract.engine.queries import Pairs
from jax_extract.recovery import structure
from jax_extract.recovery.interpolation.degree import degree
from jax_extract.recovery.interpolation.schedule import Schedule
from jax_extract.recovery.interpolation.solving import answer_noise, run_schedule
from jax_extract.recovery.method import Candidate, Method, Problem
from jax_extract.status import Failure, Status

_MOST_HEADS_IN_FLOATS = 16
"""Each head costs well over one digit, and float64 has 16."""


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

    _name: ClassVar[str] = "interpolation"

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

    def _plan(self, meter: Meter) -> int | None:
        if self.scale is not None and 3 * self.scale > meter.reach:
            raise ValueError("scale must be under a third of the oracle's max_token_norm")
        bound = self.heads or self.max_heads
        if bound is None:
            return None
        schedule = Schedule(meter.width, bound, bool(self.affine), self.direct_baselines)
        _require_memory(schedule, meter.oracle.digits)
        if refusal := too_many_for(self.heads, meter.oracle.dtype):
            raise Failure(Status.INSUFFICIENT_PRECISION, refusal)
        return schedule.queries

    def _recover(self, problem: Problem) -> Candidate:
        meter, scale = problem.meter, self._scale(problem)
        with meter.stage("survey", checking=True):
            biased = self.affine or structure.has_biases(meter, problem.survey, problem.rng)
        if biased and self.affine is False:
            raise Failure(
                Status.UNEXPECTED_BIASES,
                "The black box has a query bias, an offset or a residual connection, which the "
                "paper's model lacks. Use Interpolation(affine=True).",
            )
        bound = self.heads or self.max_heads or _count_heads(problem, scale)
        schedule = Schedule(meter.width, bound, biased, self.direct_baselines)
        _require_memory(schedule, meter.oracle.digits)
        meter.ledger.require(schedule.queries)
        return run_schedule(problem, schedule, scale)

    def _review(self, problem: Problem, failure: Failure | None) -> Failure | None:
        found = problem.best.model.heads if problem.best else 0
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
        return _blame_precision(problem, failure, bound or found + 2)

    def _scale(self, problem: Problem) -> float:
        """Scores a little under ±1 decode best; floats need them wider apart beyond two heads."""
        crowded = problem.meter.oracle.digits is None and (self.heads or self.max_heads or 0) > 2
        spread = 1.25 if crowded else 0.75
        measured = spread * problem.survey.scale * problem.meter.width**0.5
        # Tokens reach three times the scale, as q_1 + q_j + u_i.
        return self.scale or min(measured, problem.meter.reach / 3)


def too_many_for(heads: int | None, dtype: str | None) -> str | None:
    """Why floats cannot hold the poles of so many heads, or None if they may."""
    if heads is None or dtype is None or heads <= _MOST_HEADS_IN_FLOATS:
        return None
    return (
        f"Interpolation cannot part {heads} heads from {dtype} answers: it loses up to ten digits "
        f"a head. Try --digits {10 * heads + 20} (an mpmath oracle), or the isolation method."
    )


def _blame_precision(problem: Problem, failure: Failure, heads: int) -> Failure:
    """A model that the method itself trusted keeps its verdict; any other lacked digits."""
    trusted = problem.best is not None and problem.best.error < problem.tolerance / 100
    exact = problem.meter.oracle.digits is not None
    if exact and trusted and failure.status is Status.UNEXPLAINED_RESIDUAL:
        return failure
    present = max(0.0, -log10(problem.survey.relative_noise or problem.meter.epsilon))
    # Measured losses are under ten digits a head, and grow slowly with the number of decodings.
    wanted = 10 * heads + 4 * math.log10(problem.meter.width) - math.log10(problem.aim) + 10
    digits = min(10 * math.ceil(max(wanted, 1.5 * present) / 10), limits.MAX_DIGITS)
    return Failure(
        Status.INSUFFICIENT_PRECISION,
        f"Answers good to about {present:.0f} digits are too rough to interpolate this layer to "
        f"{problem.tolerance:.0e}. Try --digits {digits} (an mpmath oracle)"
        + ("." if exact else ", or the isolation method."),
    )


def _count_heads(problem: Problem, scale: float) -> int:
    """Raise a bound until some samples are to spare."""
    bound = 2
    with problem.meter.stage("counting heads"):
        while (found := _sampled_degree(problem, scale, bound)) == bound:
            if bound > limits.MAX_HEADS:
                raise Failure(
                    Status.LIMIT_EXCEEDED,
                    f"The black box has over {limits.MAX_HEADS} heads, or is not attention.",
                )
            bound = min(2 * bound, limits.MAX_HEADS + 1)
    return max(found, 1)


def _sampled_degree(problem: Problem, scale: float, bound: int) -> int:
    """The number of heads, up to `bound`, that a few fresh decodings show."""
    count = int(np.clip(64 // bound, 1, 3))
    u, q = problem.rng.standard_normal((2, count, problem.meter.width))
    u, q = (scale * each / np.linalg.norm(each, axis=1, keepdims=True) for each in (u, q))
    index = np.arange(count)
    samples = problem.meter.ask(Pairs(u, q, index, index, tuple(range(1, 2 * bound + 1))))
    return degree(samples, answer_noise(problem, scale))


def _require_memory(schedule: Schedule, digits: int | None) -> None:
    number = 8 if digits is None else 250 + digits // 2
    tables = schedule.decodings * schedule.heads * 4 * number
    limits.require_memory(tables + schedule.decodings * schedule.heads**2 * 24)
