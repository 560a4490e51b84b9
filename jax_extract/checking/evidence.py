"""Sums up what the comparisons say of a model's accuracy, in the figures that a result reports."""

import dataclasses
import math
from itertools import combinations, zip_longest
from typing import Any

import numpy as np

from jax_extract.checking.bounds import PartResiduals
from jax_extract.checking.comparison import Comparison, Examiner
from jax_extract.checking.coverage import Coverage
from jax_extract.checking.probes import MIDDLE
from jax_extract.common.immutable import Immutable
from jax_extract.common.status import Failure
from jax_extract.model.estimate import Estimate
from jax_extract.numerics.arithmetic import Real, joined, norm, norms, rms, to_float
from jax_extract.numerics.significance import NOISE_BOUND, NOISE_MARGIN, SAFETY, TINY, Z_USUAL

_ABSORBED = 2.0  # A refit of the other weights leaves about half of what splitting a head adds.


@dataclasses.dataclass(frozen=True)
class Evidence(Immutable):
    """What fresh queries say about a model.

    Attributes:
        residual: The RMS residual, as a share of the spread of the answers.
        excess: At each length, the residual in units of what noise and claimed errors would give.
        over_noise: The residual in units of what the noise alone would give.
        claim: The error in the weights that the method expects.
        error: The claim with any margin, or the largest bound on any part if that is more.
        least_error: The smallest error in one part that would explain the residual.
        function_error: The residual beyond the noise, on the worst length or batch of inputs.
        floor: The share of the answers under which a missed head would go unseen.
        distinct: Whether all heads differ by more than their error. If not, one may be split.
        resolution: Two like heads whose W differ by less than this share may have been merged.
        position_floor: The least change of the scores with distance that would have shown, if a
            method that reads no positions has measured that.
        predicted, observed: The answers, centred and divided by the size of their tokens.
        coverage: The domain on which the model was found to hold, if the check got so far.
        departure: What stopped the check on that domain, if anything did.
        long_error: The bound on the answers to long sequences, where two merged heads could matter
            to them. It is None if the budget allowed no such test.
    """

    residual: Real
    excess: dict[int, float]
    over_noise: float
    claim: Real
    error: Real
    least_error: Real
    function_error: Real
    floor: Real
    distinct: bool
    resolution: Real
    position_floor: float
    predicted: np.ndarray
    observed: np.ndarray
    coverage: Coverage | None = None
    departure: Failure | None = None
    long_error: float | None = 0.0

    @classmethod
    def of_function(cls, residual: float, error: float, **figures: Any) -> "Evidence":
        """Returns the evidence of a check that judges answers alone, and no weights."""
        figures |= dict.fromkeys(("claim", "error", "least_error", "function_error"), error)
        figures |= dict.fromkeys(("over_noise", "resolution", "position_floor"), math.inf)
        return cls(residual, excess={}, distinct=True, **figures)

    @property
    def length(self) -> int:
        """The longest sequence that was checked."""
        return self.coverage.length if self.coverage else max(self.excess)


def weigh(
    examiners: list[Examiner], deviations: float, closer: np.ndarray | None = None
) -> Evidence:
    """Returns the evidence of all frames, the working one first.

    Args:
        deviations: By so many standard deviations each bound is raised.
        closer: The bounds that a closer look has put on the parts in the working frame.
    """
    first = examiners[0]
    estimate, survey, unit = first.estimate, first.problem.survey, first.unit
    excess = {length: _excess(examiners, length) for length in first.by_length}
    tables = [joined(list(each.by_length.values())) for each in examiners]
    main = tables[0]

    bounds = [np.array([part.bound(deviations) for part in _parts(each)]) for each in tables]
    # A head goes unseen if it adds under so many times the allowed residual.
    unseen = NOISE_BOUND
    if closer is not None:  # Averaging has shown how large the residual really is.
        unseen = min(NOISE_BOUND, NOISE_MARGIN * max(1, *excess.values()))
        bounds[0] = np.minimum(bounds[0], closer / unit)
    claim = max(each.estimate.error for each in examiners)
    bound = max(each.unit * b.max() for each, b in zip(examiners, bounds, strict=True))
    margin = claim_margin(estimate, excess) if deviations else 1
    error = max(bound, margin * claim)

    # Sequences differ hugely in size, so each counts in proportion to its own.
    sizes = np.maximum(main.size, survey.scale)
    centre = np.average(main.observed, weights=sizes**-2.0)
    observed = (main.observed - centre) / sizes
    spread = 1.0 if survey.silent else rms(observed) or 1.0
    of_given = [_relative_error(each, centre, 0) for each in first.given]
    batches = [] if survey.silent else [*first.by_length.values(), *first.given]
    return Evidence(
        residual=unit * max([rms(main.residual / sizes) / spread, *of_given]),
        excess=excess,
        over_noise=rms(main.residual / main.noise),
        claim=claim,
        error=error,
        least_error=unit * min(*bounds[0], *(part.error() for part in _parts(main))),
        function_error=unit * max([0, *(_relative_error(b, centre, Z_USUAL) for b in batches)]),
        floor=unit * unseen / (rms(main.step / main.allowed) or TINY) / spread,
        distinct=_are_distinct(estimate, error),
        resolution=unit**0.5 * _resolution(main, bounds[0], to_float(estimate.reference_sizes[0])),
        position_floor=estimate.diagnostics.get("position_floor", 0),
        predicted=observed - float(unit) * main.residual / sizes,
        observed=observed,
    )


def claim_margin(estimate: Estimate, excess: dict[int, float]) -> float:
    """Returns how many times a claim counts: more if its errors cancel, as close heads' do.

    No probe then bounds them. They lie along a few directions, and so often exceed their claim.
    """
    if estimate.model.attention.positions:  # The claim is then that of the farthest distance.
        return 1.0
    return SAFETY if NOISE_BOUND * max(excess[2], excess[3]) < 1 else 1.0


def _excess(examiners: list[Examiner], length: int) -> float:
    """Returns how many times what is allowed the residual is, in the worst frame."""
    found = (each.by_length[length] for each in examiners if length in each.by_length)
    worst = np.max([rms(each.residual / each.allowed) for each in found])
    return math.inf if math.isnan(worst) else float(worst)


def _parts(found: Comparison) -> list[PartResiduals]:
    """Returns what the probes show of each part. Each counts in units of what it is allowed."""
    ratios = (found.residual / found.allowed)[None, :, None]
    columns = found.parts.T / found.allowed, found.factor.T / found.allowed
    # Only the first parts, which are the heads' scores, have a common factor.
    return [PartResiduals.of(ratios, *each) for each in zip_longest(*columns, fillvalue=0)]


def _relative_error(found: Comparison, centre: float, deviations: float) -> float:
    """Returns the error of the answers that are not extreme, less so many deviations of noise."""
    sizes = np.where((found.size > 0) & ~found.extreme, found.size, np.inf)
    beyond = rms(found.residual / sizes) - deviations * NOISE_MARGIN * rms(found.noise / sizes)
    return max(beyond, 0) / (rms((found.observed - centre) / sizes) or 1.0)


def _resolution(found: Comparison, bounds: np.ndarray, sizes: np.ndarray) -> float:
    """Returns the widest gap g between two halves of a head that the residual leaves room for.

    With equal values, which hide best, the halves differ from their mean by g²/8 times the second
    derivative. A common factor in the scores absorbs part of that, and is taken out. What is left
    cannot exceed the residual, which is at most a head's bound times its first derivative.

    A gap is a share of the head's own W, or of a third of the largest W if that is more. Otherwise
    one nearly uniform head, whose halves could differ by many times its W, would set the figure.
    """
    weights = found.allowed.min() / found.allowed
    gaps = [0.0]
    for head, size in enumerate(sizes):
        factor = found.factor[:, head] * weights
        curvature = found.curvature[:, head].T * weights
        left = norms(curvature - np.outer(curvature @ factor, factor) / (factor @ factor + TINY))
        room = _ABSORBED * bounds[head] * norm(found.parts[:, head] * weights)
        gap = (8 * room / min(left[left > 0], default=TINY)) ** 0.5
        gaps.append(gap * min(1, 3 * size / sizes.max()))
    return max(gaps)


def _are_distinct(estimate: Estimate, error: Real) -> bool:
    """Whether every two heads differ by more than their error, in W or by distance."""
    heads, sizes = estimate.model.attention, estimate.reference_sizes[0]
    biases = heads.filled_positions.bias(np.arange(MIDDLE))
    rows = np.hstack([biases, heads.scoring.reshape(heads.heads, heads.width * (heads.width + 1))])

    def differ(g: int, h: int) -> bool:
        limit = Z_USUAL * error * min(sizes[g], sizes[h])
        # The first row of each W settles nearly every pair.
        ends = MIDDLE + heads.width, None
        return any(norm(rows[g, :end] - rows[h, :end]) > limit for end in ends)

    pairs = combinations(range(heads.heads), 2)
    return bool(Z_USUAL * error > 1) or all(differ(g, h) for g, h in pairs)
