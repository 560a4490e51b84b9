"""The order of the check, and its verdict. A model is recovered only if its residual is

1. explained, at every length: no larger than the noise and the claimed errors allow. A missed
   head, or a black box outside the model, fails here;
2. small for every part, when the whole of it is blamed on that part;
3. small beside the answers, at every length and on the user's own inputs;
4. still explained on the whole domain.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from jax_extract.checking import by_perturbation, closer_look, frames, merged_heads, probes, wide
from jax_extract.checking.comparison import Examiner
from jax_extract.checking.evidence import Evidence, claim_margin, weigh
from jax_extract.common.status import Failure, Status
from jax_extract.engine.domain import Domain
from jax_extract.model.canonical import in_floats
from jax_extract.model.estimate import Estimate
from jax_extract.numerics.arithmetic import Real
from jax_extract.numerics.significance import NOISE_BOUND, NOISE_MARGIN, Z_BOUND, Z_USUAL
from jax_extract.survey.causes import hides_float32, length_effect, more_precision
from jax_extract.survey.problem import Problem

# The queries that methods must leave. A tight budget halves the check, and no more.
RESERVE = (probes.FULL_COUNT + wide.FULL_COUNT) // 2

_GLANCE_COUNT = 32  # Of lengths 2 and 3. That shows a missed head, which is all a method asks.
_FIRST_SHARE = 0.5  # Of the budget left, for a closer look. The rest goes to its undecided parts.
_FEWEST_REPEATS = 5  # About what a closer look takes even with little noise to average.
_BLIND = 0.3  # With a higher detection floor, a head as strong as the others could go unseen.


def check(
    problem: Problem, estimate: Estimate, inputs: Sequence[np.ndarray]
) -> tuple[Evidence, Failure | None]:
    """Returns the evidence of the final check, and what is wrong with the model if anything is."""
    if not estimate.model.attention.is_plain:
        return by_perturbation.check(problem, estimate, inputs)
    evidence = examine(problem, estimate, inputs)
    try:
        return evidence, verdict(problem, evidence)
    except Failure as failure:  # Naming a cause takes queries, for which there may be no budget.
        return evidence, failure


def examine(problem: Problem, estimate: Estimate, inputs: Sequence[np.ndarray] = ()) -> Evidence:
    """Runs the final check. With a tight budget it uses fewer queries, down to `RESERVE`.

    Args:
        problem: Its view must give fresh answers, and not a journal's.
        estimate: The model, with the errors that its method claims.
        inputs: Batches of the user's own sequences, in working units.
    """
    problem.view.require(RESERVE + sum(map(len, inputs)))
    problem = _with_room_for_soft_heads(problem, estimate)
    examiners = _probe(problem, estimate, inputs, kept_back=wide.FULL_COUNT)
    evidence = weigh(examiners, Z_BOUND)
    excess = max(evidence.excess.values())
    short = max(evidence.excess[length] for length in probes.SHORT_COUNTS)
    # Clipping spoils some probes of a right model too, and long ones first.
    plausible = short <= NOISE_BOUND or problem.survey.cap < math.inf
    if not (plausible and evidence.claim <= NOISE_BOUND * problem.tolerance):
        return evidence
    explained = excess <= NOISE_BOUND
    may_be_merged = merged_heads.could_matter(examiners[0], evidence)
    try:
        coverage = wide.cover(examiners, excess if explained else 1, may_be_merged)
        if not explained and coverage.is_capped_above_ordinary(problem.width):
            examiners = _probe(_capped(problem, coverage.token_cap), estimate, inputs, kept_back=0)
            evidence = weigh(examiners, Z_BOUND)
    except Failure as departure:
        return evidence.but(departure=departure)
    on_long = merged_heads.error_of_answers(examiners[0], coverage) if may_be_merged else 0.0
    holds_on_long = on_long is not None and on_long <= problem.tolerance
    if holds_on_long and _deserves_a_closer_look(problem, estimate, evidence):
        evidence = _look_closer(examiners, evidence)
    return evidence.but(coverage=coverage, long_error=on_long)


def glance(problem: Problem, estimate: Estimate) -> Evidence:
    """Measures a model's accuracy on a few short sequences, between the stages of a run."""
    counts = dict.fromkeys([2, 3], max(_GLANCE_COUNT, estimate.model.heads))
    return weigh([Examiner(problem, estimate, None, counts)], deviations=0)


def confirm(problem: Problem, estimate: Estimate) -> None:
    """Raises `Failure` unless the heads are good enough for a later stage to build on."""
    problem = problem.through(problem.view.checks("confirming heads"))
    if failure := verdict(problem, glance(problem, estimate)):
        raise failure


def most_queries(heads: int, share: float) -> float:
    """Returns about what a closer look takes, with this share of the averaging that it may do."""
    repeats = max(share * closer_look.MOST_REPEATS, _FEWEST_REPEATS)
    return repeats * (probes.FULL_COUNT // 2 + closer_look.queries_a_repeat(heads))


def verdict(problem: Problem, evidence: Evidence) -> Failure | None:
    """Returns None if the evidence confirms the model, or else what is wrong with it."""
    failing = [length for length, excess in evidence.excess.items() if excess > NOISE_BOUND]
    # Passing on short sequences means something only if little error was allowed there.
    if failing and min(failing) > probes.SHORT and evidence.claim <= problem.tolerance:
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
    shortfall = _shortfall(evidence, problem.tolerance)
    if evidence.departure or not shortfall:
        return evidence.departure
    advice = more_precision(problem.survey)
    if not _may_be_right(evidence, problem.tolerance):
        return Failure(Status.INSUFFICIENT_PRECISION, f"{shortfall} {advice}")
    meter = problem.view.meter
    if meter.remaining < meter.spent:  # More queries help only if the budget held the check back.
        advice = "Raise max_queries, or the tolerance."
    elif not hides_float32(problem.survey):
        advice = "Raise the tolerance, or compare the model with the true weights."
    return Failure(
        Status.UNCONFIRMED,
        "A model fits the answers as well as their noise allows, so take the weights to be "
        f"exposed. It could not be confirmed: {shortfall[0].lower()}{shortfall[1:]} {advice}",
    )


def _probe(
    problem: Problem, estimate: Estimate, inputs: Sequence[np.ndarray], kept_back: int
) -> list[Examiner]:
    """Asks the probes of every frame, and leaves up to `kept_back` queries for the domain."""
    every = frames.frames(problem, estimate)
    left = problem.view.remaining - sum(map(len, inputs))
    left -= kept_back * min(1, left / (probes.FULL_COUNT + kept_back))
    wanted = max(1, estimate.model.heads / probes.SHORT_COUNTS[2])  # Each head needs its probes.
    share = min(wanted, left / (len(every) * probes.FULL_COUNT))
    counts = {length: max(int(share * count), 1) for length, count in probes.SHORT_COUNTS.items()}
    examiners = [Examiner(problem, estimate, frame, counts) for frame in every]
    examiners[0].ask_long(min(share, 1))
    for X in inputs:
        examiners[0].ask_given(X)
    return examiners


def _with_room_for_soft_heads(problem: Problem, estimate: Estimate) -> Problem:
    """Lifts a cap on tokens that the method chose, until every head's scores can reach about ±1.

    Under such a cap heads can be nearly linear, and then one stands in for several.
    """
    survey = problem.survey
    heads = in_floats(estimate.model.attention)
    if heads.norm:
        return problem
    soft = probes.SOFT * probes.informative_sizes(heads, survey.scale).max(initial=0)
    legal = survey.view.in_working_units(Domain.of(survey.view.box).radius)
    radius = min(max(survey.view.domain.radius, soft * problem.width**0.5), legal)
    domain = dataclasses.replace(survey.view.domain, radius=radius)
    view = problem.view.but(domain=domain.capped(survey.cap))
    return problem.but(view=view, survey=survey.but(view=survey.view.but(domain=domain)))


def _capped(problem: Problem, cap: float) -> Problem:
    """Returns the problem with no token over this norm, in the black box's own units."""
    radius = problem.view.in_working_units(cap)
    survey = problem.survey.but(view=problem.survey.view.capped(radius))
    return problem.but(view=problem.view.capped(radius), survey=survey)


def _deserves_a_closer_look(problem: Problem, estimate: Estimate, evidence: Evidence) -> bool:
    """Whether a model is refused only because its residual does not show how good it is."""
    # No closer look lowers the floor for positions.
    refused = _shortfall(evidence.but(position_floor=0), problem.tolerance)
    model = estimate.model
    can_steer = model is model.attention and model.heads and problem.is_in_floats(model)
    is_claimed = claim_margin(estimate, evidence.excess) * evidence.claim <= problem.tolerance
    return bool(refused and can_steer and is_claimed and _is_only_noise(evidence))


def _is_only_noise(evidence: Evidence) -> bool:
    """Whether the noise and the claimed errors explain the residual closely."""
    # One token is averaged with no other, so noise in proportion to the answer is largest there.
    return max(each for length, each in evidence.excess.items() if length > 1) <= Z_USUAL


def _look_closer(examiners: list[Examiner], first: Evidence) -> Evidence:
    """Returns the evidence with the noise averaged down, if the budget allows."""
    problem, estimate = examiners[0].problem, examiners[0].estimate
    cost = len(examiners) * math.ceil(sum(examiners[0].counts.values()) / 2)
    cost += closer_look.queries_a_repeat(estimate.model.heads)
    if 2 * cost > problem.view.remaining:
        return first
    wanted = (closer_look.MARGIN * first.error / problem.tolerance) ** 2 + Z_USUAL
    affordable = _FIRST_SHARE * problem.view.remaining / cost
    repeats = int(max(min(wanted, closer_look.MOST_REPEATS, affordable), 2))
    for each in examiners:
        each.average(repeats)
    averaged = weigh(examiners, Z_BOUND)
    # Probes of one part at a time assume the right heads, and would miss what is then left.
    if not _is_only_noise(averaged):
        return averaged
    return weigh(examiners, Z_BOUND, closer_look.part_bounds(problem, estimate, repeats))


def _shortfall(evidence: Evidence, tolerance: float) -> str | None:
    """Says in a sentence why the residual does not show the model to be within the tolerance."""
    if not evidence.distinct:
        return "Two heads are too close to tell apart at this precision, and may be one."
    # This comes before the bound on the weights, which no closer look has then narrowed.
    if evidence.long_error is not None and not evidence.long_error <= tolerance:
        bound = _over(evidence.long_error, tolerance)
        return f"On long sequences, the bound on the error of its answers is {bound}."
    if not evidence.error <= tolerance:
        return f"The bound on its error is {_over(evidence.error, tolerance)}."
    if not evidence.function_error <= tolerance:
        return f"Some of its answers are off by {_over(evidence.function_error, tolerance)}."
    if not evidence.floor <= max(_BLIND, NOISE_BOUND * tolerance):
        return (
            f"The noise would hide a head of {float(evidence.floor):.0e} times the answers, as it "
            "does when a large offset uses up their digits."
        )
    if not evidence.position_floor <= tolerance:
        hidden = _over(evidence.position_floor, tolerance)
        return f"The noise would hide positions that change the scores by {hidden}."
    if evidence.long_error is None:
        return "Too few queries were left to tell whether one of its heads stands in for two."
    return None


def _may_be_right(evidence: Evidence, tolerance: float) -> bool:
    """Whether the model may well be right, though the residual does not prove it.

    Either the method's own estimate is within the tolerance and the residual bears it out, or
    that estimate is near the tolerance and nothing is left in the residual but noise.
    """
    borne_out = evidence.least_error <= max(tolerance, evidence.error / Z_USUAL)
    fits = (evidence.claim <= tolerance and borne_out) or evidence.over_noise <= NOISE_MARGIN
    return bool(fits and evidence.coverage and evidence.floor < 1)


def _over(figure: Real, tolerance: float) -> str:
    """Writes a figure beside the tolerance, with as many digits as it takes to tell them apart."""
    pairs = ((f"{float(figure):.{digits}e}", f"{tolerance:.{digits}e}") for digits in range(1, 17))
    found, allowed = next((pair for pair in pairs if pair[0] != pair[1]), (figure, tolerance))
    return f"{found}, over the tolerance of {allowed}"
