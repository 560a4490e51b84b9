"""The `Fit` method: find the heads, then ask and fit again for as long as that helps."""

import dataclasses
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from jax_extract.common.status import Failure, Status
from jax_extract.engine.blackbox import Interface
from jax_extract.engine.view import View
from jax_extract.methods.base import Method
from jax_extract.methods.fit import asking, effort, epsilon, order
from jax_extract.methods.fit.assembly import estimate_of
from jax_extract.methods.fit.descent import Student
from jax_extract.methods.fit.search import HEADS
from jax_extract.methods.fit.selection import STEPS, grown
from jax_extract.model.attention import Attention
from jax_extract.model.estimate import Estimate
from jax_extract.numerics.arithmetic import joined, rms
from jax_extract.numerics.significance import MISFIT_BOUND, NOISE_MARGIN, SAFETY, TINY, Z_USUAL
from jax_extract.survey import causes
from jax_extract.survey.identities import Traits
from jax_extract.survey.natural import NARROWEST, natural_survey
from jax_extract.survey.problem import Problem
from jax_extract.survey.scale import guessed_scale
from jax_extract.survey.survey import Survey, survey

WIDEST, MOST_OUTPUTS = 64, 128
"""Heads are fitted as dense matrices, so the work grows as the fourth power of the width."""

_SEARCHES = 3
"""Rounds of random samples, each of which doubles them."""

_CLEAR, _WORTH_GROWING = 1e-3, 1.3
"""Relative noise that costs no more queries than the first; and a gain beyond its scatter.
A step of under the square of that is too small for the gain to show, and is taken."""

_FINEST_AIM = 1e-5
"""Answers that give this at once are not worth averaging."""

_FLOAT64 = float(np.finfo(float).eps)

_OVER_SCALE = 2.5
"""Tokens are natural, or at most this many times the size at which the sharpest scores are ±1."""


@dataclasses.dataclass(frozen=True)
class Fit(Method):
    """Recovery by least squares on ordinary queries, from answers that are noisy or rounded.

    It needs no hints, reads one number or a vector, and sends only tokens of natural size. A norm
    in front is found, but no positions. It is for layers up to a width of 64.
    """

    name: ClassVar[str] = "fit"
    reads_vectors: ClassVar[bool] = True
    reads_norms: ClassVar[bool] = True
    averaging: ClassVar[float] = 10.0

    @staticmethod
    def obstacle(box: Interface) -> str | None:
        if box.digits is not None:
            return "Fit is for floating-point black boxes; use Interpolation"
        if box.width > WIDEST or (box.outputs or 1) > MOST_OUTPUTS:
            return (
                f"Fit is for layers of up to {WIDEST} inputs and {MOST_OUTPUTS} outputs; use "
                "Unmixing or Isolation"
            )
        return None

    def survey(self, view: View, rng: np.random.Generator) -> Survey:
        """Noise that does not grow with the tokens calls for larger ones than usual."""
        if (found := natural_survey(view, rng)).norm:
            return found
        view, natural = found.view, min(1.0, found.view.domain.room)
        size = natural if found.scale == guessed_scale(view.domain) else _OVER_SCALE * found.scale
        if (size := min(size, natural)) > found.scale:
            found = survey(view, rng, size)
        if size == natural or not (found.silent or found.relative_noise > _CLEAR):
            return found
        # Rounding steps can pass for the bend of attention, at sizes where nothing else shows.
        larger, near = survey(view, rng, natural), size * _WORTH_GROWING**2 > natural
        gains = (
            found.silent or near or larger.relative_noise * _WORTH_GROWING < found.relative_noise
        )
        return larger if gains else found

    def aim(self, relative_noise: float) -> float:
        return min(super().aim(relative_noise), max(relative_noise / self.averaging, _FINEST_AIM))

    def admit(self, problem: Problem, traits: Traits) -> None:
        if problem.survey.norm and problem.width < NARROWEST:
            raise Failure(
                Status.LIMIT_EXCEEDED,
                f"Behind a norm, tokens of width under {NARROWEST} do not determine the heads.",
            )
        causes.require_softmax(traits, behind_norm=problem.survey.norm is not None)

    def recover(self, problem: Problem) -> Iterator[Estimate]:
        problem = problem.through(problem.view.but(readout=None))
        length = order.longest(problem.during("order"))
        student = _found(problem.during("search"), self._start(problem))
        first, estimate = student.samples.size, estimate_of(problem, student)
        problem = problem.during("refining")
        while count := effort.next_count(problem, student, estimate, first):
            fresh = asking.ask_steered(problem, estimate.model, estimate.head_errors, count)
            samples = asking.reweighted(
                student, joined([student.samples, asking.tied(problem, fresh)])
            )
            student = Student(student.scoring, samples).descended(STEPS)
            estimate = estimate_of(problem, student)
        if student.samples.size > first and (more := grown(student, problem.rng)) is not student:
            estimate = estimate_of(problem, more)
        yield _vouched_for(problem, estimate, length)

    def _start(self, problem: Problem) -> np.ndarray:
        return np.zeros((0, problem.width, problem.width + 1))

    def review(
        self, problem: Problem, estimate: Estimate | None, failure: Failure | None
    ) -> Failure | None:
        if not (failure and estimate and failure.status is Status.INSUFFICIENT_PRECISION):
            return failure
        if not estimate.error < 1:  # More of the same queries would not mend that.
            return failure
        spent, remaining = problem.view.meter.spent, problem.view.meter.remaining
        # The check's own share grows too, so even a fit that is good enough needs twice as many.
        needed = spent * max(2, (SAFETY * float(estimate.error) / problem.tolerance) ** 2)
        most = effort.most_samples(problem.view.box, estimate.model.heads)
        if float(estimate.error) * min(spent / most, 1) ** 0.5 > problem.tolerance:
            return Failure(
                failure.status,
                f"The fit's own error is about {float(estimate.error):.1e}. It holds up to "
                f"{most:,} answers in memory, too few to reach {problem.tolerance:.1e} through "
                "this noise. Raise the tolerance.",
            )
        if needed <= spent + remaining:
            return failure
        return Failure(
            Status.BUDGET_SPENT,
            f"The budget is too small to average away relative noise of "
            f"{float(problem.survey.relative_noise):.0e}. The fit's own error is about "
            f"{float(estimate.error):.1e}, and {needed:.0e} queries or so should confirm "
            f"{problem.tolerance:.1e}. Raise max_queries, or the tolerance.",
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Finishing(Fit):
    """A fit that starts from another method's model, and averages even clean answers."""

    start: Attention

    def aim(self, relative_noise: float) -> float:
        return max(relative_noise, _FLOAT64) / self.averaging**2

    def _start(self, problem: Problem) -> np.ndarray:
        size = 1.0 if problem.survey.norm else problem.survey.scale
        return self.start.scoring * size * np.append(np.full(problem.width, size), 1)


def _found(problem: Problem, start: np.ndarray) -> Student:
    """Heads that explain random samples down to the noise."""
    count = effort.first_count(problem.view.box)
    problem.view.require(int(count / Z_USUAL))
    samples = asking.ask_at_random(problem, int(min(count, problem.view.remaining / 2)))
    student = Student(start, samples).descended(STEPS)
    for _ in range(_SEARCHES):
        before, student = student, grown(student, problem.rng).descended(2 * STEPS)
        size, most = student.samples.size, effort.most_samples(problem.view.box, student.heads)
        count = int(min(size, problem.view.remaining / 2, most - size))
        # A search that leaves most of the misfit, or uses all of its heads, is only mimicking.
        stalled = student.cost > before.cost / 2 or student.heads >= before.heads + HEADS
        if _excess(problem, student) < NOISE_MARGIN or stalled or count < 1:
            break
        samples = joined([student.samples, asking.ask_at_random(problem, count)])
        student = Student(student.scoring, samples)
    student = Student(student.scoring, asking.tied(problem, student.samples)).descended(STEPS)
    if not (excess := _excess(problem, student)) < MISFIT_BOUND:
        raise Failure(
            Status.UNEXPLAINED_RESIDUAL,
            f"The best fit, with {student.heads} heads, misses the answers by {excess:.2g} times "
            "their noise. A head was missed, or the black box is not plain attention (as with "
            "top-k or capped scores). Try another seed.",
        )
    return student


def _excess(problem: Problem, student: Student) -> float:
    """The misfit to expect on fresh samples, in units of the survey's noise."""
    samples, found = student.samples, problem.survey
    # Noise may be relative, and pairs give larger answers than the survey's triples.
    noise = found.noise * max(1, rms(samples.answers) / (rms(found.answers) + TINY))
    left = student.misfits / samples.weights[:, None]
    return float(rms(left) / noise / max(1 - student.share_fitted, TINY))


def _vouched_for(problem: Problem, estimate: Estimate, length: int) -> Estimate:
    """With the errors that short sequences of full-sized tokens cannot show."""
    if not (estimate.model.heads and estimate.error <= problem.tolerance):
        return estimate
    estimate, of_epsilon = epsilon.with_better_epsilon(problem.during("epsilon"), estimate)
    # The verdict rests on these answers, so they may not come from a journal.
    afresh = problem.through(problem.view.during("order").but(fresh=True))
    seen, floors = order.drifts(afresh, estimate, length)
    growth = np.maximum(1, np.maximum(seen, of_epsilon) / (estimate.head_errors + TINY))
    W, w, v, *_ = errors = estimate.errors
    errors = errors._replace(
        W=W * growth[:, None, None], w=w * growth[:, None], v=v * growth[:, None]
    )
    return estimate.but(errors=errors, diagnostics={"position_floor": float(floors.max())})
