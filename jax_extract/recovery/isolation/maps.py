"""A head's map: the affine function q ↦ z·b_h(q), whose zeros are its steps.

Maps only need to be rough. They tell where one head is soft and all the others are saturated.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
from jaxtyping import Float
from scipy.special import logit

from jax_extract.arithmetic import rms
from jax_extract.canonical import score_matrices
from jax_extract.recovery import geometry
from jax_extract.recovery.isolation.steps import Step, hard_size
from jax_extract.recovery.method import Candidate, Problem
from jax_extract.recovery.residual import Residual

PILOT = 12
"""Probes that are spent to choose a size, or held out to measure an error."""

_SATURATED = 12.0


@dataclasses.dataclass(frozen=True, eq=False)
class Map:
    """z·b_h(q) = normal·q + constant, up to sign.

    `error` is the relative error of the normal. It tilts the map about the point where it was
    measured, whose entries have an RMS of `origin`.
    """

    normal: Float[np.ndarray, " width"]
    constant: float
    error: float
    origin: float = 0.0

    @property
    def gain(self) -> float:
        """About ‖W_h‖, as the entries of z have an RMS of 1."""
        return float(np.linalg.norm(self.normal))

    def distance(self, q: np.ndarray) -> np.ndarray:
        """The signed distance from q to the head's steps."""
        return (q @ self.normal + self.constant) / self.gain

    def doubt(self, size: float = 1.0) -> float:
        """The error of `distance` at a point with entries of this RMS."""
        return self.error * (size + self.origin)

    def miss(self, step: Step) -> float:
        """How far a step is from this head's, in units of what their errors allow."""
        reach = rms(step.q) + self.origin + abs(self.constant) / self.gain
        blur = step.blur * (rms(step.along) + reach + abs(step.along @ self.normal) / self.gain)
        return float(abs(self.distance(step.q)) / (8 * self.error * reach + 4 * blur))

    def repeats(self, other: "Map") -> bool:
        """Whether both are the same head's, up to their errors and to sign."""
        sign = np.sign(self.normal @ other.normal)
        tilt = np.linalg.norm(self.normal / self.gain - sign * other.normal / other.gain)
        places = self.constant / self.gain, sign * other.constant / other.gain
        slack = 8 * (self.error + other.error)
        reach = 1 + self.origin + other.origin + abs(places[0])
        return bool(tilt < slack and abs(places[0] - places[1]) < slack * reach)


def unexplained(steps: list[Step], maps: list[Map]) -> list[Step]:
    """The steps of one line that belong to no map. A map claims one step at most."""
    misses = np.array([[each.miss(step) for step in steps] for each in maps])
    claimed = {int(np.argmin(row)) for row in misses if len(row) and row.min() < 1}
    return [step for k, step in enumerate(steps) if k not in claimed]


def known_map(head: Candidate, z: np.ndarray) -> Map:
    """The map of a head that has been read. It costs no query."""
    row = z @ score_matrices(head.model)[0]
    return Map(row[:-1], row[-1], head.errors.scoring[0] / np.linalg.norm(row[:-1]))


def scores_from(shares: np.ndarray) -> np.ndarray:
    """Invert the logistic function. Noise can push a saturated share past 0 or 1, so clip."""
    return np.clip(logit(np.clip(np.nan_to_num(shares), 0, 1)), -_SATURATED, _SATURATED)


def fit_size(
    scores_at: Callable[[float], np.ndarray], size: float, target: float, most: float
) -> float:
    """The probe size, up to `most`, at which scores that grow with it have an RMS of `target`."""
    for _ in range(10):
        scores = scores_at(size)
        if abs(scores).max() < 5:
            return min(most, size * target / max(rms(scores), target / 30))
        size /= 8
    return size


def measure_map(problem: Problem, residual: Residual, z: np.ndarray, step: Step) -> Map | None:
    """Soften a step by shrinking u, and read the scores around it. None if they are not affine."""
    width, height = len(z), step.after - step.before
    half_width = max(30 * step.blur, 1e-4 * step.gap)
    if half_width > step.gap / 20:
        return None

    def scores(K: np.ndarray | float, q: np.ndarray) -> np.ndarray:
        levels = residual.ask(np.multiply.outer(K, z), q) / K
        return scores_from((levels - step.before) / height)

    ladder = hard_size(problem, step.q) * 0.9 / 8.0 ** np.arange(12)
    sides = (step.q + sign * half_width * step.along for sign in (1, -1))
    spans = np.subtract(*(scores(ladder, side) for side in sides))
    rung = int(np.argmax(spans < 6))
    if not 0.01 < spans[rung] < 6:
        return None
    K = ladder[rung] * min(1, 2 / spans[rung])

    # Small probes keep the map of a group of proportional heads affine too.
    noise = problem.survey.relative_noise * (
        1 / half_width + problem.survey.spread / problem.survey.scale / abs(height)
    )
    target = min(0.7, 30 * noise**0.5)
    pilot, centre = problem.rng.standard_normal((PILOT, width)), scores(K, step.q)
    size = half_width * rms(step.along)
    size = fit_size(lambda s: scores(K, step.q + s * pilot) - centre, size / 4, target, 5 * size)

    corners = geometry.simplex(problem.rng, width)
    measured, held_out = np.split(
        scores(K, step.q + size * np.concatenate([corners, pilot])), [width + 1]
    )
    slopes = corners.T @ measured / (width + 1)
    misfit = rms(held_out - measured.mean() - pilot @ slopes)
    if not misfit < 0.05 * np.linalg.norm(slopes):
        return None
    normal, error = slopes / (size * K), misfit / np.linalg.norm(slopes)
    return Map(normal, measured.mean() / K - normal @ step.q, error, rms(step.q))
