"""Finding heads as the steps of a staircase.

For a huge u = K·z, the answer to [q+u, q] is f([q]) + K·Σ_h (z·v_h) σ(K·z·b_h(q)). Along a line
in q that is a staircase with one step a head, where z·b_h(q) changes sign.
"""

import dataclasses

import numpy as np
from jaxtyping import Float

from jax_extract.common import limits
from jax_extract.methods.isolation.residual import Residual
from jax_extract.numerics.significance import NOISE_BOUND
from jax_extract.survey.problem import Problem

_HARDNESS = (1e9, 1e13)
"""How far u exceeds its natural size. At least enough to make a very weak head's step sharp, and
up to a thousandth of 1/noise, to part close steps, beyond which rounding blurs them anyway."""

_GRID = np.arcsinh(
    np.sort([*np.tan(np.linspace(-1.5, 1.5, 40)), *np.outer([-1, 1], [50, 1e3, 1e6]).flat])
)
"""Places on a line, as asinh of the distance. Steps lie at ratios of normal numbers, so they are
even in the arctangent. A large query bias puts some far out."""

_REACH = 50
"""Under a cap, a line starts this far inside it, so that the grid's near part still fits."""

_ORDINARY, _ROUGHEST = 1e-6, 1e-5
"""Resolutions. Steps of unrelated heads are this close once in 1e5 pairs; and however rough the
answers, a step is placed to the second, since its height and not its slope is what is measured."""

SHARPNESS = 1000
"""A step is placed to this fraction of the gap to its neighbour, which leaves room to soften it."""


@dataclasses.dataclass(frozen=True)
class Step:
    """A step at `q`. Moving by `along` covers one unit of place on its line.

    Attributes:
        blur: How far from `q` the step may be, in those units: no less than softening it needs.
        gap: How far the nearest other step is.
        before: The level of the staircase on the lower side of the line, per unit of K.
        after: The level on the other side.
    """

    q: Float[np.ndarray, " width"]
    along: Float[np.ndarray, " width"]
    blur: float
    gap: float
    before: float
    after: float


def hard_size(problem: Problem, q: np.ndarray) -> np.ndarray:
    """A K that saturates every head at q, or as near to it as the token cap allows."""
    scale, size = problem.survey.scale, np.linalg.norm(q, axis=-1) / problem.width**0.5
    hardness = np.clip(1e-3 / problem.survey.relative_noise, *_HARDNESS)
    return np.minimum(
        hardness * np.maximum(size, max(scale, scale**2)), problem.view.domain.room - size
    )


async def sweep(problem: Problem, residual: Residual, z: np.ndarray, fine: bool) -> list[Step]:
    """Find the steps on a random line, those near its middle first.

    Intervals that hold a jump are cut in three until they are narrow: that takes a third fewer
    calls than halving, for a quarter more queries. A `fine` sweep goes on as far as noise allows.
    """
    survey, domain = problem.survey, problem.view.domain
    # Without a bias any size serves. With one, the steps lie between the natural size and 1.
    size = min(min(survey.scale, 1) ** problem.rng.uniform(), domain.room / _REACH)
    start, direction = size * problem.rng.standard_normal((2, len(z)))

    def line(places: np.ndarray) -> np.ndarray:
        return start + np.sinh(places)[..., None] * direction

    async def levels(places: np.ndarray) -> np.ndarray:
        K = hard_size(problem, line(places))
        return await residual.ask(K[:, None] * z, line(places)) / K

    places = _GRID[np.linalg.norm(line(_GRID), axis=1) < domain.radius / NOISE_BOUND]  # Room for u.
    if len(places) < 2:
        return []
    heights = await levels(places)
    softness = survey.scale**2 / (size * hard_size(problem, start))
    finest = max(min(3 * NOISE_BOUND * survey.relative_noise, _ROUGHEST), NOISE_BOUND * softness)
    coarsest = finest if fine else max(finest, _ORDINARY)
    # A jump takes two answers. Rounding to digits is coarser for the highest of them.
    threshold = (
        2
        * NOISE_BOUND
        * max(survey.noise / survey.scale, survey.relative_noise * abs(heights).max())
    )
    while True:
        lows, highs = _runs(abs(np.diff(heights)) > threshold)
        between = np.concatenate([[np.inf], places[lows[1:]] - places[highs[:-1]], [np.inf]])
        blurs = np.clip(np.minimum(between[:-1], between[1:]) / SHARPNESS, finest, coarsest)
        wide = np.array(
            [
                k
                for a, b, blur in zip(lows, highs, blurs, strict=False)
                for k in _wide(places, heights, a, b, blur)
            ],
            dtype=int,
        )
        if len(wide) == 0:
            break
        if len(wide) > 2 * limits.MAX_HEADS or len(places) > _most_places(len(lows)):
            return []  # Not a staircase.
        thirds = (places[wide, None] + np.outer(np.diff(places)[wide], [1 / 3, 2 / 3])).ravel()
        places = np.insert(places, np.repeat(wide + 1, 2), thirds)
        heights = np.insert(heights, np.repeat(wide + 1, 2), await levels(thirds))

    centres = np.array(
        [_crossing(places[a : b + 1], heights[a : b + 1]) for a, b in zip(lows, highs, strict=True)]
    )
    gaps = np.diff(centres, prepend=-np.inf, append=np.inf)
    return [
        Step(
            line(centres[k]),
            np.cosh(centres[k]) * direction,
            max(blurs[k], min(gaps[k] / SHARPNESS, gaps[k + 1] / SHARPNESS, _ORDINARY)),
            min(gaps[k], gaps[k + 1], 1.0),
            heights[lows[k]],
            heights[highs[k]],
        )
        for k in np.argsort(abs(centres))
        if abs(heights[highs[k]] - heights[lows[k]]) > 2 * threshold  # Else noise would hide it.
    ]


def _runs(jumps: np.ndarray) -> np.ndarray:
    """The first and last place of each run of jumps. A step that is a little soft spans several."""
    return np.flatnonzero(np.diff(jumps, prepend=False, append=False)).reshape(-1, 2).T


def _wide(places: np.ndarray, heights: np.ndarray, low: int, high: int, blur: float) -> np.ndarray:
    """The intervals of a run to cut. The tails of a soft step are left once they are narrow."""
    widths, jumps = np.diff(places[low : high + 1]), abs(np.diff(heights[low : high + 1]))
    tail = (widths < _ORDINARY) & (jumps < jumps.sum() / NOISE_BOUND)
    return low + np.flatnonzero((widths > blur) & ~tail)


def _most_places(steps: int) -> int:
    """A sharp step takes some 50 places, and a soft one a few hundred."""
    return 500 * (steps + 2)


def _crossing(places: np.ndarray, heights: np.ndarray) -> float:
    """The middle of the interval in which a step passes half of its height."""
    past = abs(heights - heights[0]) >= abs(heights[-1] - heights[0]) / 2
    k = max(int(np.argmax(past)), 1)
    return (places[k - 1] + places[k]) / 2
