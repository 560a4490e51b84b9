"""Finds heads as the steps of a staircase.

For a huge u = K·z, the residual over K is Σ_h (z·v_h) σ(K·z·b_h(q)). Along a line in q, this
*level* is a staircase with one step for each head, where the line crosses the head's boundary.
"""

from typing import NamedTuple

import numpy as np

from jax_extract.common import limits
from jax_extract.methods.isolation.residual import Residual
from jax_extract.numerics.significance import MISFIT_BOUND, NOISE_BOUND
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
