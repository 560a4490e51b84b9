"""What fresh queries say about a model.

Four things are asked of the residual r.

1. It must be *explained*, at every length: no larger than the noise and the claimed errors allow.
   A missed head, or a black box outside the model, fails here.
2. It must be *small for every head*. A relative error e in one part of the model moves a random
   query's answer by about e·s, where the sensitivity s follows from the model. Blaming the whole
   residual on each part in turn bounds that part's error by r/s, so a strong head cannot hide a
   wrong weak one.
3. It must be *small beside the answers*, at every length and on the user's own inputs.
4. It must stay so *on the whole domain*, which `wide.py` samples.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np

from jax_extract.checking import closer, frames, probes, wide
from jax_extract.checking.comparison import Comparison, Examiner
from jax_extract.checking.coverage import Coverage
from jax_extract.checking.tally import MARGIN
from jax_extract.common.status import Failure
from jax_extract.model.estimate import Estimate
from jax_extract.numerics.arithmetic import Real, joined, norm, norms, rms, to_float
from jax_extract.numerics.significance import NOISE_BOUND, NOISE_MARGIN, TINY, Z_USUAL
from jax_extract.survey.problem import Problem

RESERVE = (probes.FULL_COUNT + wide.FULL_COUNT) // 2
"""The budget that methods must leave. A tight budget halves the check, and no more."""

_GLANCE = {2: 32, 3: 32}
"""Enough to see a missed head, which is all that a method needs to know."""

_DEVIATIONS = 2
"""Of its own scatter, by which the final check raises a bound. Where all the error is in one part,
that part's bound has no slack, and would fall short half the time."""

_FIRST_LOOK = 0.5
"""Of the budget that is left. The rest is for the parts that are then still in doubt."""

_BLIND = 0.3
"""With a higher detection floor, a head as strong as the others could have gone unseen."""

_ABSORBED = 2.0
"""A refit of the other weights leaves about half of what two close heads add to their mean."""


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
    resolution: Two like heads whose W differ by less than this share may have been taken for one.
    over_noise: The residual in units of what the noise alone would give.
    position_floor: The least change of the scores with distance that would have shown, if a
        method that reads no positions has measured that.
    coverage: The domain on which the model was found to hold, if it got so far.
    departure: What stopped the check on that domain, if anything did.
    """

    residual: Real
    excess: dict[int, float]
    claim: Real
    error: Real
    least_error: Real
    function_error: Real
    floor: Real
    distinct: bool
    resolution: Real
    over_noise: float
    position_floor: float
    predicted: np.ndarray
    observed: np.ndarray
    coverage: Coverage | None = None
    departure: Failure | None = None

    @property
    def length(self) -> int:
        return self.coverage.length if self.coverage else max(self.excess)

    def shortfall(self, tolerance: float) -> str | None:
        """In a sentence, why the residual does not show the model to be within the tolerance."""
        if not self.distinct:
            return "Two heads are too close to tell apart at this precision, and may be one."
        if not self.error <= tolerance:
            return f"The bound on its error is {_over(self.error, tolerance)}."
        if not self.function_error <= tolerance:
            return f"Some of its answers are off by {_over(self.function_error, tolerance)}."
        if not self.floor <= max(_BLIND, NOISE_BOUND * tolerance):
            return (
                f"The noise would hide a head of {float(self.floor):.0e} times the answers, as it "
                "does when a large offset uses up their digits."
            )
        if not self.position_floor <= tolerance:
            hidden = _over(self.position_floor, tolerance)
            return f"The noise would hide positions that change the scores by {hidden}."
        return None

    def fits(self, tolerance: float) -> bool:
        """Whether the model may well be right, though the residual does not prove it.

        Either the method's own estimate is within the tolerance and the residual bears it out, or
        that estimate is near the tolerance and nothing is left in the residual but noise.
        """
        if not (self.coverage and self.floor < 1):
            return False
        within = self.claim <= tolerance and self.least_error <= max(
            tolerance, self.error / Z_USUAL
        )
        return bool(within or self.over_noise <= NOISE_MARGIN)


def _over(figure: Real, tolerance: float) -> str:
    """With as many digits as it takes to tell the two apart."""
    pairs = ((f"{float(figure):.{digits}e}", f"{tolerance:.{digits}e}") for digits in range(1, 17))
    found, allowed = next((pair for pair in pairs if pair[0] != pair[1]), (figure, tolerance))
    return f"{found}, over the tolerance of {allowed}"


def examine(problem: Problem, estimate: Estimate, inputs: Sequence[np.ndarray] = ()) -> Evidence:
    """The final check. With a tight budget it uses fewer queries, down to `RESERVE`."""
    problem.view.require(RESERVE + sum(map(len, inputs)))
    look = _Look(problem, estimate, inputs, after=wide.FULL_COUNT)
    evidence = look.weighed()
    excess = max(evidence.excess.values())
    short = max(evidence.excess[length] for length in probes.SHORT_COUNTS)
    # Clipping spoils some probes of a right model too, and long ones first.
    plausible = short <= NOISE_BOUND or problem.survey.cap < math.inf
    if not (plausible and evidence.claim <= NOISE_BOUND * problem.tolerance):
        return evidence
    try:
        coverage = wide.cover(
            problem, estimate, excess if excess <= NOISE_BOUND else 1, look.longest
        )
        if coverage.is_capped_above_ordinary(problem.width) and not excess <= NOISE_BOUND:
            look = _Look(_under(problem, coverage.token_cap), estimate, inputs, after=0)
            evidence = look.weighed()
    except Failure as departure:
        return dataclasses.replace(evidence, departure=departure)
    if _deserves_a_closer_look(problem, estimate, evidence):
        evidence = look.closer(evidence)
    return dataclasses.replace(evidence, coverage=coverage)


class _Look:
    """The probes that measure a model's accuracy. Up to `after` queries are left for others."""

    def __init__(
        self, problem: Problem, estimate: Estimate, inputs: Sequence[np.ndarray], after: int
    ) -> None:
        self._problem, self._estimate = problem, estimate
        every = frames.frames(problem, estimate)
        self._examiners = [Examiner(problem, estimate, frame) for frame in every]
        spare = problem.view.remaining - sum(map(len, inputs))
        more = max(1, estimate.model.heads / probes.SHORT_COUNTS[2])  # Each head needs its probes.
        spare -= after * min(1, spare / (probes.FULL_COUNT + after))
        share = min(more, spare / (len(every) * probes.FULL_COUNT))
        self._counts = {n: max(int(share * k), 1) for n, k in probes.SHORT_COUNTS.items()}
        self._short = [each.short(self._counts) for each in self._examiners]
        self._long = self._examiners[0].long(min(share, 1))
        self._given = [self._examiners[0].given(X) for X in inputs]
        self.longest = int(max(each.length.max() for each in self._short + self._long))

    def weighed(self, by_head: np.ndarray | None = None) -> Evidence:
        found = [joined([self._short[0], *self._long]), *self._short[1:]]
        return _weigh(self._problem, self._examiners, found, self._given, by_head)

    def closer(self, first: Evidence) -> Evidence:
        """With the noise averaged down, if the budget allows."""
        problem = self._problem
        counts = {length: -(-count // 2) for length, count in self._counts.items()}
        cost = len(self._examiners) * sum(counts.values())
        cost += closer.queries_a_repeat(self._estimate.model.heads)
        if 2 * cost > problem.view.remaining:
            return first
        wanted = (MARGIN * first.error / problem.tolerance) ** 2 + Z_USUAL
        affordable = _FIRST_LOOK * problem.view.remaining / cost
        repeats = int(max(min(wanted, closer.MOST_REPEATS, affordable), 2))
        self._short = [each.averaged(counts, repeats) for each in self._examiners]
        return self.weighed(closer.head_bounds(problem, self._estimate, repeats))


def _under(problem: Problem, cap: float) -> Problem:
    """With no token over this norm, in the black box's own units."""
    radius = cap / (1 if problem.view.units is None else problem.view.units.max())
    measured = dataclasses.replace(problem.survey, view=problem.survey.view.capped(radius))
    return dataclasses.replace(problem, view=problem.view.capped(radius), survey=measured)


def most_queries(heads: int, share: float) -> float:
    """About what a closer look takes, with this share of the averaging that it may do.

    Even with little noise to average, it asks each probe a few times.
    """
    repeats = max(share * closer.MOST_REPEATS, Z_USUAL + 2)
    return repeats * (probes.FULL_COUNT // 2 + closer.queries_a_repeat(heads))


def _deserves_a_closer_look(problem: Problem, estimate: Estimate, evidence: Evidence) -> bool:
    """Whether a model is refused only because its residual does not show how good it is.

    One that rests on many rough answers can be far better than any of them.
    """
    measured = dataclasses.replace(evidence, position_floor=0)  # No closer look lowers that.
    refused = evidence.claim <= problem.tolerance and measured.shortfall(problem.tolerance)
    model = estimate.model.attention
    floats = model is estimate.model and not (model.digits or problem.view.box.digits)
    # One token is averaged with no other, so noise in proportion to the answer is largest there.
    excess = max(each for length, each in evidence.excess.items() if length > 1)
    return bool(refused and floats and model.heads and excess <= Z_USUAL)


def glance(problem: Problem, estimate: Estimate) -> Evidence:
    """The same check on a few short sequences, for use between the stages of a run."""
    examiner = Examiner(problem, estimate, None)
    counts = {length: max(count, estimate.model.heads) for length, count in _GLANCE.items()}
    return _weigh(problem, [examiner], [examiner.short(counts)], [], deviations=0)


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
    unseen = (
        NOISE_BOUND
        if by_head is None
        else min(NOISE_BOUND, NOISE_MARGIN * max(1, *excess.values()))
    )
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
        function_error=max((_off(each, centre, Z_USUAL) for each in ordinary), default=0.0),
        floor=unseen / rms(main.shift / main.allowed) / spread,
        distinct=_distinct(examiners[0].estimate, error),
        resolution=_resolution(
            main, bounds[0][: model.heads], examiners[0].estimate.reference_sizes[0]
        ),
        over_noise=float(rms(main.residual / main.noise)),
        position_floor=examiners[0].estimate.diagnostics.get("position_floor", 0),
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
    most = abs(pulls.sum(axis=0)) + Z_USUAL * np.linalg.norm(pulls, axis=0)
    return most / (np.sum(felt**2, axis=0) + TINY)


def _resolution(found: Comparison, bounds: Sequence[Real], sizes: np.ndarray) -> Real:
    """The widest gap g between two halves of a head that the residual leaves room for.

    With equal values, which hide best, the halves differ from their mean by g²/8 times the second
    derivative. A common factor in the scores absorbs part of that, and is taken out. What is left
    cannot exceed the residual, which is at most a head's bound times its first derivative.

    A gap is a share of the head's own W, or of a third of the largest W if that is more. Otherwise
    one nearly uniform head, whose halves could differ by many times its W, would set the figure.
    """
    weights, gaps = to_float(found.allowed.min() / found.allowed)[:, None], [0.0]
    for head, bound in enumerate(bounds):
        stretch = found.stretch[:, [head]] * weights
        bends = found.bends[:, head] * weights
        absorbed = stretch @ (stretch.T @ bends) / (np.sum(stretch**2) + TINY)
        left = norms((bends - absorbed).T)
        room = _ABSORBED * bound * norm(found.parts[:, [head]] * weights)
        gap = (8 * room / min(left[left > 0], default=TINY)) ** 0.5
        gaps.append(gap * min(1, Z_USUAL * sizes[head] / sizes.max()))
    return max(gaps)


def _off(found: Comparison, centre: Real, deviations: float) -> Real:
    """The relative error of some answers, less so many deviations of their noise."""
    sizes = np.where(found.size > 0, found.size, np.inf)
    beyond = rms(found.residual / sizes) - deviations * NOISE_MARGIN * rms(found.noise / sizes)
    return max(beyond, 0) / (rms((found.observed - centre) / sizes) or 1.0)


def _distinct(estimate: Estimate, error: Real) -> bool:
    matrices, sizes = estimate.model.attention.scoring, estimate.reference_sizes[0]
    if estimate.model.positions:  # Heads with one W may still differ by distance.
        biases = estimate.model.filled_positions.bias(np.arange(probes.MIDDLE))
        matrices = np.hstack([biases, matrices.reshape(len(matrices), -1)])
    # One row of each matrix settles nearly every pair.
    return error * Z_USUAL > 1 or all(
        any(norm(matrices[g, rows] - matrices[h, rows]) > limit for rows in (slice(1), slice(None)))
        for g, h in itertools.combinations(range(len(matrices)), 2)
        for limit in [Z_USUAL * error * min(sizes[g], sizes[h])]
    )
