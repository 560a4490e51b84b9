"""A head's map: the affine function q ↦ z·b_h(q), whose zeros are its steps.

Maps only need to be rough. They tell where one head is soft and all the others are saturated.
"""

import dataclasses
import itertools

import numpy as np
from jaxtyping import Float

from jax_extract.engine.together import gather
from jax_extract.methods.isolation.head import Head
from jax_extract.methods.isolation.logits import SHRINK, fit_size, scores_from
from jax_extract.methods.isolation.residual import PILOT, Residual
from jax_extract.methods.isolation.steps import Step, hard_size, sweep
from jax_extract.numerics import geometry
from jax_extract.numerics.arithmetic import rms
from jax_extract.numerics.significance import NOISE_BOUND, SAFETY, Z_RARE, Z_USUAL
from jax_extract.survey.problem import Problem

ASTRAY = Z_USUAL * SAFETY
"""How many times its measured error a map may be off: that error is a rough figure itself."""

MASKABLE = 3e-3
"""The error of a map beyond which its doubt, with slack, fills a typical margin of 0.03 to 1."""

_SWEEPS = 5
"""A line misses a head only if its step is very far out or on another's, so a few lines suffice."""

_OVER_BLUR, _UNDER_GAP = 30, 20
"""A softened step is this much wider than the doubt in its place, so that it is well centred, and
at least this much narrower than the gap to its neighbour, so that the neighbour stays saturated."""

_WEAKEST_NEIGHBOUR = 1e-4
"""Where the blur allows, it is so much narrower that even a far weaker neighbour stays
saturated."""

_SMOOTH = 1e-5
"""The rounding of a score from which a softer step gains nothing that a mask could use."""

_AWAKE = 1e-2
"""A neighbour that adds this to a score adds its cube at three times the K, far under `_SMOOTH`."""

_SPAN, _WIDEST_SPAN = 2, 6
"""The rise of the score across a softened step: as wanted, and as can still be read."""

_RUNGS = 14
"""Of K, from the hardest down through twelve decades."""

_ROUGHEST_MAP = 0.05
"""Scores that miss a plane by more than this share of their size are not those of one head."""

CLOSE = 1e-4
"""A gap that unrelated heads show on one line in thousands, and on two lines hardly ever."""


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
        return float(abs(self.distance(step.q)) / (ASTRAY * self.error * reach + Z_RARE * blur))

    def gap(self, other: "Map") -> float:
        """How far two maps' steps are apart, in angle or in place, whatever their signs."""
        sign = np.sign(self.normal @ other.normal)
        tilt = np.linalg.norm(self.normal / self.gain - sign * other.normal / other.gain)
        places = self.constant / self.gain, sign * other.constant / other.gain
        reach = 1 + self.origin + other.origin + abs(places[0])
        return float(max(tilt, abs(places[0] - places[1]) / reach))

    def repeats(self, other: "Map") -> bool:
        """Whether both are the same head's, up to their errors."""
        return self.gap(other) < ASTRAY * (self.error + other.error)


@dataclasses.dataclass(frozen=True)
class Found:
    """New maps, how many steps gave none, and the closest gap between two heads' steps."""

    maps: list[Map]
    unmapped: int = 0
    gap: float = 1.0


def known_map(head: Head, z: np.ndarray) -> Map:
    """The map of a head that has been read. It costs no query."""
    row = head.row(z)
    return Map(row[:-1], row[-1], head.W_error / np.linalg.norm(row[:-1]), head.reach)


async def find_maps(
    problem: Problem, residual: Residual, z: np.ndarray, known: list[Map], fine: bool
) -> Found:
    """Sweep lines, two at least, until one shows nothing new."""
    lines = await gather(sweep(problem, residual, z, fine) for _ in range(2))
    gap = max(min((step.gap for step in steps), default=1.0) for steps in lines)
    new: list[Map] = []
    for attempt in range(_SWEEPS):
        steps = lines.pop(0) if lines else await sweep(problem, residual, z, fine)
        # A line that runs nearly along a step maps it roughly. The second is there to be used.
        kept = [each for each in new if attempt > 1 or each.error < MASKABLE]
        surprises = unexplained(steps, known + kept)
        measured = await gather(_measure(problem, residual, z, step) for step in surprises)
        # A far weaker head that was not saturated adds its own slope, which no misfit shows. The
        # map then misses its step on the next line, and must not pass for a close second head.
        before, refuted = len(new), [m for m in new if all(m.miss(step) > 1 for step in steps)]
        for found in filter(None, measured):
            new = [m for m in new if not (m in refuted and m.gap(found) < _ROUGHEST_MAP)]
            same = [found, *filter(found.repeats, new)]
            if not any(map(found.repeats, known)):
                new = [each for each in new if each not in same] + [min(same, key=Map.doubt)]
        # Steps that no line can map are those of a group of heads, which more lines will not part.
        if attempt and len(new) == before and (all(measured) or attempt > 1):
            break
    return Found(new, measured.count(None), min(gap, closest(new)))


def closest(maps: list[Map]) -> float:
    """The least gap between two maps. At width 1 the sweeps have measured it already."""
    pairs = itertools.combinations(maps, 2)
    return min((a.gap(b) for a, b in pairs if len(a.normal) > 1), default=1.0)


def unexplained(steps: list[Step], maps: list[Map]) -> list[Step]:
    """The steps of one line that belong to no map. A map claims one step at most."""
    misses = np.array([[each.miss(step) for step in steps] for each in maps])
    claimed = {int(np.argmin(row)) for row in misses if len(row) and row.min() < 1}
    return [step for k, step in enumerate(steps) if k not in claimed]


async def _measure(problem: Problem, residual: Residual, z: np.ndarray, step: Step) -> Map | None:
    """Soften a step by shrinking u, and read the scores around it. None if they are not affine."""
    width, height, survey = len(z), step.after - step.before, problem.survey
    half_width = max(_OVER_BLUR * step.blur, _WEAKEST_NEIGHBOUR * step.gap)
    if half_width > step.gap / _UNDER_GAP:
        return None

    async def scores(K: np.ndarray | float, q: np.ndarray) -> np.ndarray:
        levels = await residual.ask(np.multiply.outer(K, z), q) / K
        return scores_from((levels - step.before) / height)

    sides = step.q + np.outer([1, -1], half_width * step.along)
    ladder = hard_size(problem, sides).min() / SHRINK ** np.arange(_RUNGS)
    upper, lower = await gather(scores(ladder, side) for side in sides)
    spans = upper - lower
    rung = int(np.argmax(spans < _WIDEST_SPAN))
    if not _SPAN / SHRINK**2.5 < spans[rung] < _WIDEST_SPAN:  # Less is no step, even under a cap.
        return None
    K = ladder[rung] * min(1, _SPAN / spans[rung])

    # A score carries the rounding of q times K, so K is lowered as far as the neighbours allow.
    quiet = _quiet_rungs((upper + lower)[rung:] / 2)
    wanted = min(survey.relative_noise / _SMOOTH, step.gap / _UNDER_GAP) / half_width
    widening = max(1, min(K / (Z_USUAL * ladder[rung + quiet]), wanted))
    K, usual = K / widening, half_width * widening * rms(step.along)

    pilot = problem.rng.standard_normal((PILOT, width))

    async def changes(size: float) -> np.ndarray:
        moved = await scores(K, step.q + size * np.concatenate([pilot, 0 * pilot[:1]]))
        return moved[:-1] - moved[-1]

    unit = await fit_size(changes, usual / Z_RARE, 1, np.inf)
    # A group of proportional heads bends its scores by their square, so probes are kept as small
    # as the noise allows: then its map comes out affine too. Close steps need every digit.
    noise = survey.relative_noise * (
        rms(step.q) / unit + survey.spread / survey.scale / abs(height)
    )
    target = min(
        _SPAN / Z_USUAL,
        Z_USUAL * NOISE_BOUND * noise**0.5 if step.gap > NOISE_BOUND * CLOSE else np.inf,
    )
    size = min(target * unit, Z_RARE * usual)

    corners = geometry.simplex(problem.rng, width)
    around = await scores(K, step.q + size * np.concatenate([corners, pilot]))
    measured, held_out = np.split(around, [width + 1])
    slopes = corners.T @ measured / (width + 1)
    misfit = rms(held_out - measured.mean() - pilot @ slopes)
    if not misfit < _ROUGHEST_MAP * np.linalg.norm(slopes):
        return None
    normal, error = slopes / (size * K), misfit / np.linalg.norm(slopes)
    return Map(normal, measured.mean() / K - normal @ step.q, error, rms(step.q))


def _quiet_rungs(middles: np.ndarray) -> int:
    """For how many rungs the score at a step falls with K, as it does until a neighbour wakes."""
    awake = abs(middles[1:] - middles[:-1] / SHRINK) > _AWAKE
    return int(np.argmax(np.append(awake, True)))
