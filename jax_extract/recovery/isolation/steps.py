"""Finding heads as the steps of a staircase.

For a huge u = K·z, the answer to [q+u, q] is f([q]) + K·Σ_h (z·v_h) σ(K·z·b_h(q)). Along a line
in q that is a staircase with one step a head, where z·b_h(q) changes sign.
"""

import dataclasses

import numpy as np
from jaxtyping import Float

from jax_extract import limits
from jax_extract.recovery.method import Problem
from jax_extract.recovery.residual import Residual

_HARDNESS = 1e9
"""How far u exceeds its natural size, so that even a very weak head's step is sharp."""

_GRID = np.arcsinh(
    np.sort([*np.tan(np.linspace(-1.5, 1.5, 40)), *np.outer([-1, 1], [50, 1e3, 1e6]).flat])
)
"""Places on a line, as asinh of the distance. A large query bias puts steps far out."""


@dataclasses.dataclass(frozen=True)
class Step:
    """A step at `q`. Moving by `along` covers one unit of place on its line.

    Attributes:
        blur: How far from `q` the step may be, in those units.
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
    root, scale = problem.meter.width**0.5, problem.survey.scale
    size = np.linalg.norm(q, axis=-1) / root
    return np.minimum(
        _HARDNESS * np.maximum(size, max(scale, scale**2)), problem.meter.reach / root - size
    )


def sweep(problem: Problem, residual: Residual, z: np.ndarray) -> list[Step]:
    """Find the steps on a random line by batched bisection, those near its middle first."""
    survey, width = problem.survey, len(z)
    # Without a bias any size serves. With one, the steps lie between the natural size and 1.
    size = min(min(survey.scale, 1) ** problem.rng.uniform(), problem.meter.reach / width**0.5 / 50)
    start, direction = size * problem.rng.standard_normal((2, width))

    def line(places: np.ndarray) -> np.ndarray:
        return start + np.sinh(places)[..., None] * direction

    def levels(places: np.ndarray) -> np.ndarray:
        K = hard_size(problem, line(places))
        return residual.ask(K[:, None] * z, line(places)) / K

    places = _GRID[np.linalg.norm(line(_GRID), axis=1) < problem.meter.reach / 10]
    if len(places) < 2:
        return []
    heights = levels(places)
    softness = survey.scale**2 / (size * hard_size(problem, start))
    resolution = max(np.clip(30 * survey.relative_noise, 1e-7, 1e-5), 10 * softness)
    # Rounding to digits is ten times coarser for some answers than for others.
    threshold = 20 * max(survey.noise / survey.scale, survey.relative_noise * abs(heights).max())
    while True:
        jumps = abs(np.diff(heights)) > threshold
        wide = np.flatnonzero(jumps & (np.diff(places) > resolution))
        if len(wide) > 2 * limits.MAX_HEADS:
            return []  # Not a staircase.
        if len(wide) == 0:
            break
        middles = (places[wide] + places[wide + 1]) / 2
        places = np.insert(places, wide + 1, middles)
        heights = np.insert(heights, wide + 1, levels(middles))

    # A step that is a little soft spans several neighbouring intervals.
    lows, highs = np.flatnonzero(np.diff(jumps, prepend=False, append=False)).reshape(-1, 2).T
    centres = np.array(
        [_crossing(places[a : b + 1], heights[a : b + 1]) for a, b in zip(lows, highs, strict=True)]
    )
    gaps = np.diff(centres, prepend=-np.inf, append=np.inf)
    return [
        Step(
            line(centres[k]),
            np.cosh(centres[k]) * direction,
            resolution,
            min(gaps[k], gaps[k + 1], 1.0),
            heights[lows[k]],
            heights[highs[k]],
        )
        for k in np.argsort(abs(centres))
        if abs(heights[highs[k]] - heights[lows[k]]) > 2 * threshold
    ]


def _crossing(places: np.ndarray, heights: np.ndarray) -> float:
    """The middle of the interval in which a step passes half of its height."""
    past = abs(heights - heights[0]) >= abs(heights[-1] - heights[0]) / 2
    k = max(int(np.argmax(past)), 1)
    return (places[k - 1] + places[k]) / 2
