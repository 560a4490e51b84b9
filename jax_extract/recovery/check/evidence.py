"""What fresh queries say about a model, and the verdict on it.

Three things are asked of the residual r.

1. It must be *explained*, at every length: no larger than the noise and the claimed errors allow.
   A missed head, or a black box outside the model, fails here.
2. It must be *small for every head*. A relative error e in one part of the model moves a random
   query's answer by about e·s, where the sensitivity s follows from the model. Blaming the whole
   residual on each part in turn bounds that part's error by r/s, so a strong head cannot hide a
   wrong weak one.
3. It must be *small beside the answers*, at every length and on the user's own inputs.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np

from jax_extract.arithmetic import Real, joined, norm, rms, to_float
from jax_extract.recovery.check import closer, frames, probes
from jax_extract.recovery.check.comparison import Comparison, Examiner
from jax_extract.recovery.check.tally import MARGIN
from jax_extract.recovery.diagnosis.causes import length_effect
from jax_extract.recovery.estimate import Estimate
from jax_extract.recovery.method import Problem
from jax_extract.recovery.significance import BULK, NOISE_DOUBT, SLACK, TINY
from jax_extract.status import Failure, Status

_GLANCE = {2: 32, 3: 32}
"""Enough to see a missed head, which is all that a method needs to know."""

_DEVIATIONS = 2
"""Of its own scatter, by which the final check raises a bound. Where all the error is in one part,
that part's bound has no slack, and would fall short half the time."""

_FIRST_LOOK = 0.5
"""Of the budget that is left. The rest is for the parts that are then still in doubt."""

_BLIND = 0.3
"""With a higher detection floor, a head as strong as the others could have gone unseen."""


@dataclasses.dataclass(frozen=True)
class Evidence:
    """Attributes:
    residual: RMS error ÷ RMS of the answers about their mean.
    excess: At each length, the residual in units of what noise and claimed errors would give.
    claim: The parameter error that the method expects.
    error: The estimated parameter error: the claim, or the bound from the residual.
    least_error: The smallest error, shared by all parts, that would explain the residual.
    function_error: The residual beyond the noise, on the worst length or batch of inputs.
    floor: The share of the answers under which a missed head would go unseen.
    distinct: Whether all heads differ by more than their error. If not, one may have been split.
    """

    residual: Real
    excess: dict[int, float]
    claim: Real
    error: Real
    least_error: Real
    function_error: Real
    floor: Real
    distinct: bool
    predicted: np.ndarray
    observed: np.ndarray

    @property
    def length(self) -> int:
        return max(self.excess)

    @property
    def resolution(self) -> Real:
        """Heads whose W differ by less than this share may have been taken for one.

        If their values are parallel, their mean explains them up to the square of that gap over
        some tens, and so small a residual passes as an error of the size that is allowed.
        """
        return min(1.0, SLACK * self.error**0.5)


def examine(problem: Problem, estimate: Estimate, inputs: Sequence[np.ndarray] = ()) -> Evidence:
    """The final check. With a tight budget it uses fewer queries, down to `RESERVE`."""
    examiners = [Examiner(problem, estimate, frame) for frame in frames.frames(problem, estimate)]
    spare = problem.view.remaining - sum(map(len, inputs))
    problem.view.require(probes.RESERVE + sum(map(len, inputs)))
    more = max(1, estimate.model.heads / probes.SHORT_COUNTS[2])  # Each head needs its own probes.
    share = min(more, spare / len(examiners) / probes.FULL_COUNT)
    counts = {length: max(int(share * count), 1) for length, count in probes.SHORT_COUNTS.items()}
    found = [each.short(counts) for each in examiners]
    long = examiners[0].long(min(share, 1))
    given = [examiners[0].given(X) for X in inputs]
    evidence = _weigh(problem, examiners, [joined([found[0], *long]), *found[1:]], given)
    counts = {length: -(-count // 2) for length, count in counts.items()}
    cost = len(examiners) * sum(counts.values()) + closer.queries_a_repeat(estimate.model.heads)
    if not (
        _deserves_a_closer_look(problem, estimate, evidence) and 2 * cost <= problem.view.remaining
    ):
        return evidence
    wanted = (MARGIN * evidence.error / problem.tolerance) ** 2 + BULK
    affordable = _FIRST_LOOK * problem.view.remaining / cost
    repeats = int(max(min(wanted, closer.MOST_REPEATS, affordable), 2))
    found = [each.averaged(counts, repeats) for each in examiners]
    by_head = closer.head_bounds(problem, estimate, repeats)
    return _weigh(problem, examiners, [joined([found[0], *long]), *found[1:]], given, by_head)


def most_queries(heads: int, share: float) -> float:
    """About what a closer look takes, with this share of the averaging that it may do.

    Even with little noise to average, it asks each probe a few times.
    """
    repeats = max(share * closer.MOST_REPEATS, BULK + 2)
    return repeats * (probes.FULL_COUNT // 2 + closer.queries_a_repeat(heads))


def _deserves_a_closer_look(problem: Problem, estimate: Estimate, evidence: Evidence) -> bool:
    """Whether a model is refused only because its residual does not show how good it is.

    One that rests on many rough answers can be far better than any of them.
    """
    refused = evidence.claim <= problem.tolerance and _shortfall(evidence, problem.tolerance)
    model = estimate.model.attention
    floats = model is estimate.model and not (model.digits or problem.view.box.digits)
    # One token is averaged with no other, so noise in proportion to the answer is largest there.
    excess = max(each for length, each in evidence.excess.items() if length > 1)
    return bool(refused and floats and model.heads and excess <= BULK)


def glance(problem: Problem, estimate: Estimate) -> Evidence:
    """The same check on a few short sequences, for use between the stages of a run."""
    examiner = Examiner(problem, estimate, None)
    counts = {length: max(count, estimate.model.heads) for length, count in _GLANCE.items()}
    return _weigh(problem, [examiner], [examiner.short(counts)], [], deviations=0)


def confirm(problem: Problem, estimate: Estimate) -> None:
    """Stop unless the heads are good enough for a later stage to build on."""
    problem = problem.through(problem.view.checks("confirming heads"))
    if failure := verdict(problem, glance(problem, estimate)):
        raise failure


def verdict(problem: Problem, evidence: Evidence) -> Failure | None:
    """None if the evidence confirms the model, or else what is wrong with it."""
    failing = [length for length, excess in evidence.excess.items() if not excess <= SLACK]
    # Passing on short sequences means something only if little error was allowed there.
    if failing and min(failing) > max(probes.SHORT_COUNTS) and evidence.claim <= problem.tolerance:
        holds = max(length for length in evidence.excess if length < min(failing))
        return length_effect(problem.survey, holds, min(failing), problem.rng)
    if failing:
        return Failure(
            Status.UNEXPLAINED_RESIDUAL,
            f"On fresh queries the best model is off by {float(evidence.residual):.1e}, which is "
            f"{max(evidence.excess.values()):.2g} times what the noise explains. A head was "
            "missed, or two are too close to part, or the black box is not plain attention "
            "(as with top-k or capped scores). Try another seed or more digits.",
        )
    if shortfall := _shortfall(evidence, problem.tolerance):
        return Failure(
            Status.INSUFFICIENT_PRECISION,
            f"{shortfall} Run the black box in higher precision, or raise the tolerance.",
        )
    return None


def _shortfall(evidence: Evidence, tolerance: float) -> str | None:
    over = f"over the tolerance of {tolerance:.1e}."
    if not evidence.distinct:
        return "Two heads are too close to tell apart at this precision, and may be one."
    if not evidence.error <= tolerance:
        return f"The estimated error is {float(evidence.error):.1e}, {over}"
    if not evidence.function_error <= tolerance:
        return (
            f"Some of the model's answers are off by {float(evidence.function_error):.1e}, {over}"
        )
    if not evidence.floor <= max(_BLIND, SLACK * tolerance):
        return (
            f"The noise would hide a head of {float(evidence.floor):.0e} times the answers, as it "
            "does when a large offset uses up their digits."
        )
    return None


def _weigh(
    problem: Problem,
    examiners: list[Examiner],
    found: list[Comparison],
    given: list[Comparison],
    by_head: np.ndarray | None = None,
    deviations: float = _DEVIATIONS,
) -> Evidence:
    excess: dict[int, float] = {}
    for each in found:
        for length in np.unique(each.length).tolist():
            ratio = float(rms((each.residual / each.allowed)[each.length == length]))
            excess[length] = max(excess.get(length, 0), math.inf if math.isnan(ratio) else ratio)
    for each in given:
        excess.setdefault(int(each.length[0]), 0)
    bounds = [_bounds(each, deviations) for each in found]
    if (model := examiners[0].estimate.model).norm or model.positions:
        bounds[0][: model.heads] = np.maximum(bounds[0][: model.heads], _stretches(found[0]))
    if by_head is not None:
        bounds[0] = list(np.minimum(bounds[0], by_head))
    claim = max(each.estimate.error for each in examiners)
    error = max([claim, *itertools.chain(*bounds)])

    # A missed head is within what is allowed; after a closer look, within what was found.
    unseen = SLACK if by_head is None else min(SLACK, NOISE_DOUBT * max(1, *excess.values()))
    main, survey = found[0], problem.survey
    # Sequences differ hugely in size, so each counts in proportion to its own.
    sizes = np.maximum(main.size, survey.scale)
    centre = (main.observed / sizes**2).sum() / (1 / sizes**2).sum()
    spread = 1.0 if survey.silent else rms((main.observed - centre) / sizes) or 1.0
    lengths = [main.where((main.length == n) & ~main.extreme) for n in np.unique(main.length)]
    ordinary = [each for each in lengths + given if len(each.size) and not survey.silent]
    return Evidence(
        residual=max([rms(main.residual / sizes) / spread, *(_off(c, centre, 0) for c in given)]),
        excess=excess,
        claim=claim,
        error=error,
        least_error=min(*bounds[0], *_bounds(main, 0)),
        function_error=max((_off(each, centre, BULK) for each in ordinary), default=0.0),
        floor=unseen / rms(main.shift / main.allowed) / spread,
        distinct=_distinct(examiners[0].estimate, error),
        predicted=to_float((main.predicted - centre) / sizes),
        observed=to_float((main.observed - centre) / sizes),
    )


def _bounds(found: Comparison, deviations: float) -> list[Real]:
    """The error of each part, if that part alone were to blame for the whole residual."""
    excess = rms(ratios := found.residual / found.allowed)
    scatter = np.std(to_float(ratios / (excess or TINY)) ** 2) / (2 * len(ratios) ** 0.5)
    excess *= 1 + deviations * float(np.nan_to_num(scatter))
    return [excess / (rms(part / found.allowed) or TINY) for part in found.parts.T]


def _stretches(found: Comparison) -> np.ndarray:
    """The most by which each head's scores may be too large or small by one factor.

    Full-sized tokens at which a sharp head happens to be soft show a random error in its W very
    well, and this one not at all. So it is regressed on its own.
    """
    felt = found.stretch / to_float(found.allowed)[:, None]
    pulls = felt * to_float(found.residual / found.allowed)[:, None]
    most = abs(pulls.sum(axis=0)) + BULK * np.linalg.norm(pulls, axis=0)
    return most / (np.sum(felt**2, axis=0) + TINY)


def _off(found: Comparison, centre: Real, deviations: float) -> Real:
    """The relative error of some answers, less so many deviations of their noise."""
    sizes = np.where(found.size > 0, found.size, np.inf)
    beyond = rms(found.residual / sizes) - deviations * NOISE_DOUBT * rms(found.noise / sizes)
    return max(beyond, 0) / (rms((found.observed - centre) / sizes) or 1.0)


def _distinct(estimate: Estimate, error: Real) -> bool:
    matrices, sizes = estimate.model.attention.scoring, estimate.yardsticks[0]
    if positions := estimate.model.positions:  # Heads with one W may still differ by distance.
        biases = positions.bias(np.arange(probes.MIDDLE))
        matrices = np.hstack([biases, matrices.reshape(len(matrices), -1)])
    # One row of each matrix settles nearly every pair.
    return error * BULK > 1 or all(
        any(norm(matrices[g, rows] - matrices[h, rows]) > limit for rows in (slice(1), slice(None)))
        for g, h in itertools.combinations(range(len(matrices)), 2)
        for limit in [BULK * error * min(sizes[g], sizes[h])]
    )
