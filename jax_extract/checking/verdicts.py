"""From the evidence on a model to a status: recovered, unconfirmed, or what is wrong with it."""

from jax_extract.checking import probes
from jax_extract.checking.evidence import Evidence, glance
from jax_extract.common.status import Failure, Status
from jax_extract.model.estimate import Estimate
from jax_extract.numerics.significance import NOISE_BOUND
from jax_extract.survey.causes import hides_float32, length_effect, more_precision
from jax_extract.survey.problem import Problem


def confirm(problem: Problem, estimate: Estimate) -> None:
    """Stop unless the heads are good enough for a later stage to build on."""
    problem = problem.through(problem.view.checks("confirming heads"))
    if failure := verdict(problem, glance(problem, estimate)):
        raise failure


def verdict(problem: Problem, evidence: Evidence) -> Failure | None:
    """None if the evidence confirms the model, or else what is wrong with it."""
    failing = [length for length, excess in evidence.excess.items() if not excess <= NOISE_BOUND]
    # Passing on short sequences means something only if little error was allowed there.
    if failing and min(failing) > max(probes.SHORT_COUNTS) and evidence.claim <= problem.tolerance:
        holds = max(length for length in evidence.excess if length < min(failing))
        return evidence.departure or length_effect(problem.survey, holds, min(failing), problem.rng)
    if failing:
        return Failure(
            Status.UNEXPLAINED_RESIDUAL,
            f"On fresh queries the best model is off by {float(evidence.residual):.1e}, which is "
            f"{max(evidence.excess.values()):.2g} times what the noise explains. A head was "
            "missed, or two are too close to part, or the black box is not plain attention "
            "(as with top-k or capped scores). Try another seed or more digits.",
        )
    if evidence.departure:
        return evidence.departure
    if not (shortfall := evidence.shortfall(problem.tolerance)):
        return None
    if not evidence.fits(problem.tolerance):
        return Failure(
            Status.INSUFFICIENT_PRECISION, f"{shortfall} {more_precision(problem.survey)}"
        )
    return Failure(
        Status.UNCONFIRMED,
        "A model fits the answers as well as their noise allows, so take the weights to be "
        f"exposed. It could not be confirmed: {shortfall[0].lower()}{shortfall[1:]} "
        f"{_way_to_confirm(problem)}",
    )


def _way_to_confirm(problem: Problem) -> str:
    """More queries help only where the budget is what held the check back."""
    meter = problem.view.meter
    if meter.budget and meter.remaining < meter.spent:
        return "Raise max_queries, or the tolerance."
    if hides_float32(problem.survey):
        return more_precision(problem.survey)
    return "Raise the tolerance, or compare the model with the true weights."
