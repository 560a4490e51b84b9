"""Finds each head's boundary: the hyperplane of q on which z·b_h(q) = 0.

For a huge u = K·z, the residual over K is Σ_h (z·v_h) σ(K·z·b_h(q)). Along a line in q, this
*level* is a staircase with one step for each head, where the line crosses the head's boundary.

With a smaller K, a step becomes a logistic curve in K·z·b_h(q), and moving q in every direction
gives that affine function. It only needs to be rough. It tells where one head is soft and all the
others are saturated.
"""

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np

from jax_extract.common import limits
from jax_extract.engine.together import gather
from jax_extract.methods.isolation.probes import PILOT, SHRINK, Residual, fit_size, scores_from
from jax_extract.numerics import geometry
from jax_extract.numerics.arithmetic import norm, rms
from jax_extract.numerics.significance import MISFIT_BOUND, NOISE_BOUND, SAFETY, Z_RARE, Z_USUAL
from jax_extract.survey.problem import Problem

# K over the natural size: enough to make a very weak head's step sharp, and up to a thousandth of
# 1/noise. That parts close steps as far as rounding allows.
_K_RANGE = (1e9, 1e13)

# The first places on a line, as asinh of the distance. Steps lie at ratios of normal numbers, so
# they are even in the arctangent. A large query bias puts some far out.
_GRID = np.arcsinh(np.sort([*np.tan(np.linspace(-1.5, 1.5, 40)), 50, 1e3, 1e6, -50, -1e3, -1e6]))

_INSIDE_CAP = 50  # A line starts this many times inside a cap, so that most of the grid fits.
_USUAL_RESOLUTION = 1e-6  # The steps of unrelated heads are this close once in 1e5 pairs.
_WORST_RESOLUTION = 1e-5  # Even rough answers give this, since they need only show a jump.
_SHARPNESS = 1000  # A step is placed this much closer than its neighbour, so it can be softened.
_PLACES_A_STEP = 500  # A sharp step takes some 50 places, and a soft one a few hundred.

ERROR_SLACK = Z_USUAL * SAFETY  # How far off a boundary may be, in units of its measured error.
USABLE_ERROR = 3e-3  # A rougher boundary could lie anywhere in a typical margin of 0.03 to 1.
CLOSE = 1e-4  # Unrelated heads show this gap on one line in thousands, and hardly ever on two.
NEAR = NOISE_BOUND * CLOSE  # Heads with this gap may be close, and are read with more care.

_SWEEPS = 5  # A line misses a head only if its step is very far out or on another's.
_OVER_RESOLUTION = 30  # A softened step is this many times wider than the error of its place.
_UNDER_GAP = 20  # It is this many times narrower than its gap, so that neighbours stay saturated.
_WEAKEST_NEIGHBOUR = 1e-4  # Of the gap. So narrow a step leaves even weak neighbours saturated.
_SMOOTH = 1e-5  # With this rounding in its scores, a step gains nothing from being softer.
_NEIGHBOUR_SCORE = 1e-2  # A neighbour that adds this to a score adds its cube at three times the K.
_RISE = 2  # The score should rise by this across a softened step.
_READABLE_RISES = (0.011, 6)  # Less is no step, even under a cap. More is saturated.
_SIZES_OF_K = 14  # They go from the saturating one down through twelve decades.
_ROUGHEST = 0.05  # Scores that miss a plane by more than this share are not those of one head.


class Step(NamedTuple):
    """A step on a line. Distances along the line are in units of `along`."""

    q: np.ndarray
    along: np.ndarray
    resolution: float  # How far from `q` the step may be.
    gap: float  # How far the nearest other step is, or 1 if that is less.
    before: float  # The level on the lower side.
    after: float


def saturating_size(problem: Problem, q: np.ndarray) -> np.ndarray:
    """Returns a K that saturates every head at q, or as near to that as the cap allows."""
    scale = problem.survey.scale
    size = np.linalg.norm(q, axis=-1) / problem.width**0.5
    factor = np.clip(1e-3 / problem.survey.relative_noise, *_K_RANGE)
    wanted = factor * np.maximum(size, max(scale, scale**2))
    return np.minimum(wanted, problem.view.domain.room - size)


async def sweep(problem: Problem, residual: Residual, z: np.ndarray, fine: bool) -> list[Step]:
    """Returns the steps on a random line, those near its middle first.

    Intervals that hold a jump are cut in three until they are narrow. That takes a third fewer
    calls than halving, for a quarter more queries. A `fine` sweep goes as far as the noise allows.
    """
    survey = problem.survey
    # Without a bias any size serves. With one, the steps lie between the natural size and 1.
    size = min(survey.scale, 1) ** problem.rng.uniform()
    size = min(size, problem.view.domain.room / _INSIDE_CAP)
    start, direction = size * problem.rng.standard_normal((2, len(z)))

    def line(places: np.ndarray) -> np.ndarray:
        return start + np.sinh(places)[..., None] * direction

    async def levels_at(places: np.ndarray) -> np.ndarray:
        K = saturating_size(problem, line(places))
        return await residual.ask(K[:, None] * z, line(places)) / K

    # Most of a cap is left for u.
    places = _GRID[np.linalg.norm(line(_GRID), axis=1) < problem.view.domain.radius / NOISE_BOUND]
    if len(places) < 2:
        return []
    levels = await levels_at(places)
    step_width = survey.scale**2 / (size * saturating_size(problem, start))
    finest = min(MISFIT_BOUND * survey.relative_noise, _WORST_RESOLUTION)
    finest = max(finest, NOISE_BOUND * step_width)
    coarsest = finest if fine else max(finest, _USUAL_RESOLUTION)
    # Rounding to digits is coarsest for the highest level.
    noise = max(survey.noise / survey.scale, survey.relative_noise * abs(levels).max())
    least_jump = 2 * NOISE_BOUND * noise
    while True:
        # A step that is a little soft spans a run of several jumps.
        edges = np.diff(abs(np.diff(levels)) > least_jump, prepend=False, append=False)
        runs = [slice(first, last + 1) for first, last in np.flatnonzero(edges).reshape(-1, 2)]
        gaps = _gaps([places[run][0] for run in runs], [places[run][-1] for run in runs])
        resolutions = np.clip(gaps / _SHARPNESS, finest, coarsest)
        wide = np.zeros(len(places) - 1, dtype=bool)
        for run, resolution in zip(runs, resolutions, strict=True):
            wide[run.start : run.stop - 1] = _too_wide(places[run], levels[run], resolution)
        if not wide.any():
            break
        if wide.sum() > 2 * limits.MAX_HEADS or len(places) > _PLACES_A_STEP * (len(runs) + 2):
            return []  # It is not a staircase.
        thirds = (places[:-1][wide, None] + np.outer(np.diff(places)[wide], [1 / 3, 2 / 3])).ravel()
        levels = np.insert(levels, places.searchsorted(thirds), await levels_at(thirds))
        places = np.insert(places, places.searchsorted(thirds), thirds)

    middles = np.array([_middle(places[run], levels[run]) for run in runs])
    gaps = np.minimum(_gaps(middles, middles), 1)
    resolutions = np.maximum(resolutions, np.minimum(gaps / _SHARPNESS, _USUAL_RESOLUTION))
    steps = []
    for k in np.argsort(abs(middles)):
        before, after = levels[runs[k]][[0, -1]]
        along = np.cosh(middles[k]) * direction
        if abs(after - before) > 2 * least_jump:  # Or noise would hide it once it is softened.
            steps.append(Step(line(middles[k]), along, resolutions[k], gaps[k], before, after))
    return steps


def _gaps(starts: list | np.ndarray, ends: list | np.ndarray) -> np.ndarray:
    """Returns the distance from each of some sorted intervals to the nearest other."""
    between = np.append(starts, np.inf) - np.append(-np.inf, ends)
    return np.minimum(between[:-1], between[1:])


def _too_wide(places: np.ndarray, levels: np.ndarray, resolution: float) -> np.ndarray:
    """Marks the intervals of a step to cut. The tails of a soft step are left once narrow."""
    jumps = abs(np.diff(levels))
    tail = (np.diff(places) < _USUAL_RESOLUTION) & (jumps < jumps.sum() / NOISE_BOUND)
    return (np.diff(places) > resolution) & ~tail


def _middle(places: np.ndarray, levels: np.ndarray) -> float:
    """Returns the middle of the interval in which a step passes half of its height."""
    k = max(int(np.argmax(abs(levels - levels[0]) >= abs(levels[-1] - levels[0]) / 2)), 1)
    return (places[k - 1] + places[k]) / 2


@dataclasses.dataclass(frozen=True, eq=False)
class Boundary:
    """The function z·b_h(q) = normal·q + constant, up to its sign."""

    normal: np.ndarray
    constant: float
    error: float  # The normal's relative error. It tilts the plane about where it was measured.
    q_size: float = 0.0  # The RMS entry of the q at which it was measured.

    @property
    def gain(self) -> float:
        """About ‖W_h‖, as the entries of z have an RMS of 1."""
        return norm(self.normal)

    def distance(self, q: np.ndarray) -> np.ndarray:
        """Returns the signed distance of q from the boundary."""
        return (q @ self.normal + self.constant) / self.gain

    def distance_error(self, size: float = 1.0) -> float:
        """Returns the error of `distance` at a q with entries of this RMS."""
        return self.error * (size + self.q_size)

    def miss(self, step: Step) -> float:
        """Returns how far a step is from the boundary, in units of what their errors allow."""
        size = rms(step.q) + self.q_size + abs(self.constant) / self.gain
        unit = rms(step.along) + size + abs(step.along @ self.normal) / self.gain
        allowed = ERROR_SLACK * self.error * size + Z_RARE * step.resolution * unit
        return float(abs(self.distance(step.q)) / allowed)

    def gap(self, other: "Boundary") -> float:
        """Returns how far two boundaries are apart, in angle or in place."""
        factor = np.sign(self.normal @ other.normal) * self.gain / other.gain
        size = self.gain * (1 + self.q_size + other.q_size) + abs(self.constant)
        angle = norm(self.normal - factor * other.normal) / self.gain
        return max(angle, abs(self.constant - factor * other.constant) / size)

    def repeats(self, other: "Boundary") -> bool:
        """Whether both are one head's, up to their errors."""
        return self.gap(other) < ERROR_SLACK * (self.error + other.error)


async def find_boundaries(
    problem: Problem, residual: Residual, z: np.ndarray, known: list[Boundary], fine: bool
) -> tuple[list[Boundary], int, float]:
    """Sweeps lines, two at least, until one shows nothing new.

    Returns the new boundaries, how many steps of the last line gave none, and the least gap
    between two heads that was seen.
    """
    lines = await gather(sweep(problem, residual, z, fine) for _ in range(2))
    gap = max(min((step.gap for step in steps), default=1.0) for steps in lines)
    new: list[Boundary] = []
    for number in range(_SWEEPS):
        steps = lines.pop(0) if lines else await sweep(problem, residual, z, fine)
        # A line that runs nearly along a boundary measures it roughly. The second line tries again.
        kept = [each for each in new if number > 1 or each.error < USABLE_ERROR]
        surprises = unexplained(steps, known + kept)
        measured = await gather(_measure(problem, residual, z, step) for step in surprises)
        # A far weaker head that was not saturated adds its own slope, which no misfit shows. The
        # boundary then misses its step on the next line, and must not pass for a close second head.
        refuted = [each for each in new if all(each.miss(step) > 1 for step in steps)]
        before = len(new)
        for found in filter(None, measured):
            new = [each for each in new if not (each in refuted and each.gap(found) < _ROUGHEST)]
            if not any(map(found.repeats, known)):
                best = min([found, *filter(found.repeats, new)], key=Boundary.distance_error)
                new = [*itertools.filterfalse(found.repeats, new), best]
        # Steps that no line can measure belong to a group of heads, which more lines will not part.
        if number and len(new) == before and (all(measured) or number > 1):
            break
    return new, measured.count(None), min(gap, least_gap(new))


def least_gap(boundaries: list[Boundary]) -> float:
    """Returns the least gap between two boundaries. At width 1, only the sweeps measure that."""
    pairs = itertools.combinations(boundaries, 2)
    return min((a.gap(b) for a, b in pairs if len(a.normal) > 1), default=1.0)


def unexplained(steps: list[Step], boundaries: list[Boundary]) -> list[Step]:
    """Returns the steps of one line that lie on no boundary. A boundary claims one step at most."""
    misses = [[each.miss(step) for step in steps] for each in boundaries]
    claimed = {np.argmin(row) for row in misses if min(row, default=1) < 1}
    return [step for k, step in enumerate(steps) if k not in claimed]


async def _measure(
    problem: Problem, residual: Residual, z: np.ndarray, step: Step
) -> Boundary | None:
    """Softens a step and reads the scores around it. Returns None if they are not affine."""
    survey = problem.survey
    height = step.after - step.before
    half_width = max(_OVER_RESOLUTION * step.resolution, _WEAKEST_NEIGHBOUR * step.gap)
    if half_width > step.gap / _UNDER_GAP:
        return None

    async def scores(K: np.ndarray | float, q: np.ndarray) -> np.ndarray:
        levels = await residual.ask(np.multiply.outer(K, z), q) / K
        return scores_from((levels - step.before) / height)

    # Find the largest K at which the step is soft between two points on either side of it.
    sides = step.q + np.outer([1, -1], half_width * step.along)
    sizes = saturating_size(problem, sides).min() / SHRINK ** np.arange(_SIZES_OF_K)
    upper, lower = await gather(scores(sizes, side) for side in sides)
    soft = np.argmax(upper - lower < _READABLE_RISES[1])
    rise = upper[soft] - lower[soft]
    if not _READABLE_RISES[0] < rise < _READABLE_RISES[1]:
        return None
    K = sizes[soft] * min(1, _RISE / rise)

    # A score carries the rounding of q times K, so K is lowered as far as the neighbours allow.
    # The score at the step falls in proportion to K until one of them turns soft.
    middles = (upper + lower)[soft:] / 2
    disturbed = abs(middles[1:] - middles[:-1] / SHRINK) > _NEIGHBOUR_SCORE
    least_K = Z_USUAL * sizes[soft + np.argmax(np.append(disturbed, True))]
    wanted = min(survey.relative_noise / _SMOOTH, step.gap / _UNDER_GAP) / half_width
    widening = max(1, min(K / least_K, wanted))
    K /= widening
    step_width = half_width * widening * rms(step.along)

    pilot = problem.rng.standard_normal((PILOT, len(z)))

    async def changes(size: float) -> np.ndarray:
        moved = await scores(K, np.vstack([step.q + size * pilot, step.q]))
        return moved[:-1] - moved[-1]

    unit = await fit_size(changes, step_width / Z_RARE, 1, np.inf)
    # Proportional heads bend their scores by their square, so probes are as small as the noise
    # allows: their common boundary then comes out flat too. Close steps need every digit.
    noise = survey.relative_noise * rms(step.q) / unit + survey.noise / survey.scale / abs(height)
    target = min(_RISE / Z_USUAL, MISFIT_BOUND * noise**0.5 if step.gap > NEAR else np.inf)
    size = min(target * unit, Z_RARE * step_width)

    moves = np.concatenate([geometry.simplex(problem.rng, len(z)), pilot])
    mean, gradient, misfit = geometry.fit_plane(moves, await scores(K, step.q + size * moves))
    if not misfit < _ROUGHEST * norm(gradient):
        return None
    normal = gradient / (size * K)
    return Boundary(normal, mean / K - normal @ step.q, misfit / norm(gradient), rms(step.q))
