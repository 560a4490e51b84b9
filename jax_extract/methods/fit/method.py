"""The `Fit` method: find the heads, then ask and fit again for as long as that helps.

Least squares averages noise away, so enough ordinary queries get past rounding and added noise.
"""

import dataclasses
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from jax_extract.checking import slight_positions
from jax_extract.common.status import Failure, Status
from jax_extract.engine.blackbox import Interface
from jax_extract.engine.store import Samples
from jax_extract.engine.view import View
from jax_extract.methods.base import Method, is_capped
from jax_extract.methods.fit import asking, effort, epsilon
from jax_extract.methods.fit.assembly import estimate_of
from jax_extract.methods.fit.search import HEADS, STEPS, grown
from jax_extract.methods.fit.student import Design, Student
from jax_extract.model.attention import Attention
from jax_extract.model.estimate import Estimate
from jax_extract.numerics.arithmetic import rms
from jax_extract.numerics.significance import MISFIT_BOUND, NOISE_MARGIN, SAFETY, TINY, Z_USUAL
from jax_extract.survey import causes, natural
from jax_extract.survey.identities import Traits
from jax_extract.survey.problem import Problem
from jax_extract.survey.survey import Survey

WIDEST = 64  # Heads are fitted as dense matrices, so the work grows as the width's fourth power.
MOST_OUTPUTS = 128  # The work grows in proportion to these.
_SEARCHES = 3  # The random samples double after each.
_FINEST_AIM = 1e-5  # Answers that give this at once are not worth averaging.
_CLEAN = 1e-5  # Relative noise. Answers in float32 stay under it.


@dataclasses.dataclass(frozen=True)
class Fit(Method):
    """Recovery by least squares on ordinary queries, from answers that are noisy or rounded.

    It needs no hints, reads one number or a vector, and sends only tokens of natural size. It
    finds a norm in front of the heads, but no positions. It takes layers of 2 to 64 inputs, with up
    to 128 outputs. Its error falls as the root of the queries, so give `max_queries` to go further.
    """

    name: ClassVar[str] = "fit"
    is_fallback: ClassVar[bool] = True
    reads_vectors: ClassVar[bool] = True
    reads_norms: ClassVar[bool] = True
    averaging: ClassVar[float] = 10.0

    @staticmethod
    def obstacle(box: Interface) -> str | None:
        if box.digits is not None:
            return "Fit is for floating-point black boxes; use Interpolation"
        if box.width == 1:
            return "Fit sends tokens of one size, which at width 1 have two values; use Isolation"
        if box.width > WIDEST or (box.outputs or 1) > MOST_OUTPUTS:
            return (
                f"Fit is for layers of up to {WIDEST} inputs and {MOST_OUTPUTS} outputs; use "
                "Unmixing or Isolation"
            )
        return None

    def helps(self, measured: Survey) -> bool:
        """From clean answers to any tokens, a fit finds nothing that the other methods miss."""
        return bool(measured.norm) or is_capped(measured) or measured.relative_noise > _CLEAN

    def usual_queries(self, box: Interface) -> int:
        return 20 * box.width**2  # Rough answers can take several times as many.

    def survey(self, view: View, rng: np.random.Generator) -> Survey:
        return natural.clear_of_noise(natural.natural_survey(view, rng), rng)

    def aim(self, relative_noise: float) -> float:
        return min(super().aim(relative_noise), max(relative_noise / self.averaging, _FINEST_AIM))

    def admit(self, problem: Problem, traits: Traits) -> None:
        if problem.survey.norm and problem.width < natural.NARROWEST:
            cause = f"tokens of width under {natural.NARROWEST} do not determine the heads"
            raise Failure(Status.LIMIT_EXCEEDED, f"Behind a norm, {cause}.")
        causes.require_softmax(traits, behind_norm=problem.survey.norm is not None)

    def recover(self, problem: Problem) -> Iterator[Estimate]:
        problem = problem.through(problem.view.but(readout=None))
        slight_positions.length_to_test(problem.during("order"))  # Plain ones end the run here.
        student, samples = _find_heads(problem.during("search"), self._start(problem))
        estimate = _refined(problem.during("refining"), student, samples)
        if estimate.model.heads and estimate.error <= problem.tolerance:
            estimate = epsilon.with_better_epsilon(problem.during("epsilon"), estimate)
        yield estimate

    def may_miss_positions(self, problem: Problem) -> bool:
        """Its tokens may be too small for the survey to show a window, even with clean answers."""
        return True

    def review(
        self, problem: Problem, estimate: Estimate | None, failure: Failure | None
    ) -> Failure | None:
        """Says whether it was memory or the budget that kept the error over the tolerance."""
        is_imprecise = failure and failure.status is Status.INSUFFICIENT_PRECISION
        if not (is_imprecise and estimate and estimate.error < 1):  # More queries would not help.
            return failure
        error = float(estimate.error)
        meter = problem.view.meter
        most = effort.most_samples(problem.view.box, estimate.model.heads)
        if error * min(meter.spent / most, 1) ** 0.5 > problem.tolerance:
            return Failure(
                Status.INSUFFICIENT_PRECISION,
                f"The fit's own error is about {error:.1e}. It holds up to {most:,} answers in "
                f"memory, too few to reach {problem.tolerance:.1e} through this noise. Raise the "
                "tolerance.",
            )
        # The check's own share grows too, so even a fit that is good enough needs twice as many.
        needed = meter.spent * max(2, (SAFETY * error / problem.tolerance) ** 2)
        if needed <= meter.spent + meter.remaining:
            return failure
        return Failure(
            Status.BUDGET_SPENT,
            f"The budget is too small to average away relative noise of "
            f"{float(problem.survey.relative_noise):.0e}. The fit's own error is about "
            f"{error:.1e}, and {needed:.0e} queries or so should confirm "
            f"{problem.tolerance:.1e}. Raise max_queries, or the tolerance.",
        )

    def _start(self, problem: Problem) -> np.ndarray:
        """Returns the scores of the heads that are known beforehand, in the units of a `Design`."""
        return np.zeros((0, problem.width, problem.width + 1))


@dataclasses.dataclass(frozen=True, eq=False)
class Finishing(Fit):
    """A fit that starts from another method's model, and averages even clean answers."""

    start: Attention

    def aim(self, relative_noise: float) -> float:
        return max(relative_noise, float(np.finfo(float).eps)) / self.averaging**2

    def _start(self, problem: Problem) -> np.ndarray:
        size = 1.0 if problem.survey.norm else problem.survey.scale
        return self.start.scoring * size * np.append(np.full(problem.width, size), 1)


def _find_heads(problem: Problem, start: np.ndarray) -> tuple[Student, Samples]:
    """Returns heads that explain random samples down to the noise, and those samples."""
    view = problem.view
    count = effort.first_count(view.box)
    view.require(int(count / Z_USUAL))
    samples = asking.ask_at_random(problem, int(min(count, view.remaining / 2)))
    student = Student(start, Design.of(samples, problem.survey, searching=True), STEPS)
    for _ in range(_SEARCHES):
        before = student
        student = grown(student, problem.rng).descended(2 * STEPS)
        size = student.design.size
        room = effort.most_samples(view.box, student.heads) - size
        count = int(min(size, view.remaining / 2, room))
        # A search that leaves most of the cost, or uses all of its heads, is only mimicking.
        stalled = student.cost > before.cost / 2 or student.heads >= before.heads + HEADS
        if _misfit(problem.survey, student) < NOISE_MARGIN or stalled or count < 1:
            break
        samples = samples.extended(asking.ask_at_random(problem, count))
        student = Student(student.scoring, Design.of(samples, problem.survey, searching=True))
    student = Student(student.scoring, Design.of(samples, problem.survey), STEPS)
    misfit = _misfit(problem.survey, student)
    if not misfit < MISFIT_BOUND:
        raise Failure(
            Status.UNEXPLAINED_RESIDUAL,
            f"The best fit, with {student.heads} heads, misses the answers by {misfit:.2g} times "
            "their noise. A head was missed, or the black box is not plain attention (as with "
            "top-k or capped scores). Try another seed.",
        )
    return student, samples


def _misfit(survey: Survey, student: Student) -> float:
    """Returns the misfit to expect on fresh samples."""
    # Noise may be relative, and pairs give larger answers than the survey's sequences.
    growth = max(1, survey.noise * rms(student.design.answers) / (rms(survey.answers) + TINY))
    return float(rms(student.misses) / growth / max(1 - student.share_fitted, TINY))


def _refined(problem: Problem, student: Student, samples: Samples) -> Estimate:
    """Adds rounds of steered samples, and at the end searches them all for a weak head."""
    first = student.design.size
    estimate = estimate_of(problem, student)
    while count := effort.next_count(problem, estimate, student.design.size, first):
        samples = samples.extended(asking.ask_steered(problem, estimate, count))
        samples = asking.with_measured_noise(samples, student.misses * problem.survey.noise)
        student = Student(student.scoring, Design.of(samples, problem.survey), STEPS)
        estimate = estimate_of(problem, student)
    larger = grown(student, problem.rng) if student.design.size > first else student
    return estimate if larger is student else estimate_of(problem, larger)
