"""A mask for one head: probes for which it is soft while every other head stays saturated.

Around a centre (K·z, q₀) on the head's step, the score of u = K·z + x and q = q₀ + y is

    x·b(q₀) + K·(Wᵀz)·y + x·W y

The last term is the one to read. The first two would saturate the head, so x is squeezed along
its *steep* direction b(q₀), and y along Wᵀz. The mask is tested before it is trusted, and K, its
*depth*, is raised when it leaks.
"""

import dataclasses
import math

import numpy as np
from jaxtyping import Float
from scipy.special import expit

from jax_extract.common.immutable import Immutable
from jax_extract.engine.together import gather
from jax_extract.methods.isolation.centre import Centre
from jax_extract.methods.isolation.head import Anchor
from jax_extract.methods.isolation.logits import READABLE, SHRINK, as_at_zero, fit_size, scores_from
from jax_extract.methods.isolation.maps import Map
from jax_extract.methods.isolation.residual import PILOT, Residual
from jax_extract.methods.isolation.values import Values
from jax_extract.numerics import geometry
from jax_extract.numerics.arithmetic import norm, rms
from jax_extract.numerics.significance import NOISE_BOUND, Z_RARE, Z_USUAL
from jax_extract.survey.problem import Problem

_BILINEAR_RMS, _LINEAR_RMS = 0.65, 0.35
"""Scores then stay within about ±3 in all: beyond that the logit loses digits."""

_DEEPENINGS, _DEEPER = 5, 3
"""A mask that still leaks at 81 times the predicted depth is missing a head."""

_CENTRED, _RECENTRINGS = 1.0, 8
"""From this score one move is exact. Each move before that gains a digit, and float32 has seven."""

_PROFILE = 2.5
"""A step is tested between these scores either side, where the logit multiplies noise by 4."""

_WIDER = 2.5
"""The size of the leak test's probes over the real ones', so that two dozen meet a leak first."""

_ROUGHEST = 0.02
"""With noisier scores the two signs of a head, some 0.05 apart at best, cannot be told."""

_JITTER = (0.01, 0.05)
"""The first and the largest size of the moves that measure noise, as shares of a real probe."""

_UNEVEN = 0.618
"""Of the move back, over the move out. Equal moves would cancel in their rounding too."""

_MOST_GROWTH = 1.3
"""Of x, once the depth has been chosen for it. More would use up the depth's own margin."""


@dataclasses.dataclass(frozen=True)
class Side(Immutable):
    """How u or q moves: about `centre`, with entries of RMS `size`, squeezed along `steep`."""

    centre: Float[np.ndarray, " width"]
    size: float
    steep: Float[np.ndarray, " width"]

    @property
    def squeeze(self) -> float:
        return _LINEAR_RMS / max(self.size * np.linalg.norm(self.steep), _LINEAR_RMS)

    def points(self, unit_moves: np.ndarray) -> np.ndarray:
        return self.centre + self.size * geometry.squeezed(unit_moves, self.steep, self.squeeze)

    def at_scores(self, scores: np.ndarray) -> np.ndarray:
        """The points along the steep direction at which the score has risen by so much."""
        return self.centre + np.multiply.outer(scores, self.steep / (self.steep @ self.steep))


@dataclasses.dataclass(frozen=True)
class Mask(Immutable):
    """Attributes:
    sign: Turns measured scores into the head's own.
    noise: The error of one score, beside the others at the same q.
    q_noise: The error that all scores at one q share, from the rounding of K·z·b(q). It can be far
        larger, but reaches W only divided by K.
    """

    residual: Residual
    values: Values
    u: Side
    q: Side
    sign: float = 1.0
    noise: float = math.inf
    q_noise: float = 0.0

    @property
    def whole_noise(self) -> float:
        return math.hypot(self.noise, self.q_noise)

    def to_scores(self, answers: np.ndarray, u: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
        return scores_from((answers - (u @ self.values.base)[rows]) / (u @ self.values.rise)[rows])

    async def scores(self, u: np.ndarray, q: np.ndarray) -> np.ndarray:
        return self.to_scores(await self.residual.ask(u, q), np.atleast_2d(u), slice(None))

    def anchor(self) -> Anchor:
        """The steep direction of u is b(q₀). It was measured at scores with twice the noise."""
        size = min(self.u.size, _BILINEAR_RMS / np.linalg.norm(self.u.steep))
        return Anchor(self.q.centre, self.sign * self.u.steep, 2 * self.noise / float(size))


@dataclasses.dataclass(frozen=True)
class Site:
    """What is known of a head before it is masked. `others` are the maps to keep saturated."""

    z: Float[np.ndarray, " width"]
    own: Map
    others: list[Map]
    centre: Centre
    values: Values


async def open_mask(problem: Problem, residual: Residual, site: Site, deeper: float) -> Mask | None:
    """Choose the probes and test them. None if the step is not that of one isolated head.

    `deeper` multiplies the predicted depth, for a head whose earlier masks have failed.
    """
    rng, width, own, centre = problem.rng, problem.width, site.own, site.centre
    # No y may cover half the clearance: not at a normal peak, nor at its whole length.
    room = centre.clearance / min(2 * Z_RARE, _WIDER * width**0.5)
    y_size = min(room, max(rms(centre.q), min(1, own.gain**-0.5)))
    x_size = _BILINEAR_RMS / (y_size * own.gain)
    misfit = math.inf
    for attempt in range(_DEEPENINGS):
        K = _depth(problem, site, x_size, y_size) * deeper * _DEEPER**attempt
        if K + Z_USUAL * (x_size + rms(centre.q)) > problem.view.domain.room:
            return None
        u, q = Side(K * site.z, x_size, np.zeros(width)), Side(centre.q, y_size, K * own.normal)
        mask = await _recentred(Mask(residual, site.values, u, q), centre.margin)
        if mask and K * own.gain * own.error * y_size > _LINEAR_RMS / Z_USUAL:  # Too rough for K.
            q = await _with_steep_y(mask, own.error, rng)
            mask = await _recentred(mask.but(q=q), centre.margin)
        if mask is None:
            continue
        tested, u = await gather([_test_profile(problem, mask), _with_steep_x(mask, rng)])
        if isinstance(tested, float):
            # A leak fades with depth. A misfit that stays as it was is that of a group of heads.
            if abs(tested - misfit) < tested / NOISE_BOUND:
                return None
            misfit = tested
            continue
        mask = tested.but(u=u)
        if attempt == 0 and width > 3:  # Narrower tokens have too few other directions to measure.
            x_size = await _bilinear_size(mask, rng)
            mask = mask.but(u=u.but(size=x_size))
        if not await _leaks(mask, rng):
            return mask
    return None


def _depth(problem: Problem, site: Site, x_size: float, y_size: float) -> float:
    """The K at which no probe brings another head's score within noise of mattering."""
    own, centre, rise = site.own, site.centre, site.values.rise
    saturation = Z_USUAL - math.log(problem.survey.relative_noise)  # A leak of 5% of the noise.
    # x·b(q) is a normal draw at the leak test's size, and y takes up to half of z·b(q).
    needs = [
        (
            saturation
            + (Z_RARE + 1) * x_size * (other.gain * (rms(centre.q) + y_size) + abs(other.constant))
        )
        / (other.gain * abs(other.distance(centre.q)) / 2)
        for other in site.others
    ]
    steady = 2 * Z_RARE * x_size * np.linalg.norm(rise) / abs(site.z @ rise)  # u·v must not halve.
    crossing = (
        2 * Z_RARE / (own.gain * centre.margin)
    )  # The head's own step must fit in the margin.
    return max([*needs, steady, crossing, rms(centre.q)])


async def _recentred(mask: Mask, margin: float) -> Mask | None:
    """Move q onto the step, which a rough map only places roughly. None if no step is there."""
    # The values were read on either side of the step, half the margin away.
    reach = margin / 2 * norm(mask.q.steep)
    for _ in range(_RECENTRINGS):
        (score,) = await mask.scores(mask.u.centre, mask.q.centre)
        move = -score
        if abs(score) > READABLE:  # It then tells only on which side the step is.
            moves = np.copysign(reach, move) * np.arange(1, PILOT + 1) / PILOT
            past = await mask.scores(mask.u.centre, mask.q.at_scores(moves)) * score < 0
            if not past.any():
                return None
            move, reach = moves[np.argmax(past)] - moves[0] / 2, abs(moves[0])
        mask = mask.but(q=mask.q.but(centre=mask.q.at_scores(move)))
        if abs(score) < _CENTRED:
            return mask
    return None


async def _test_profile(problem: Problem, mask: Mask) -> Mask | float:
    """The mask with its sign and noise, if the step is one logistic curve; or else the misfit.

    Two tokens cannot tell (b, v) from (−b, −v). A second copy of q takes log 2 from the true
    score, which does. A group of proportional heads fits neither sign.
    """
    u, places = mask.u.centre, np.linspace(-_PROFILE, _PROFILE, PILOT)
    line = mask.q.at_scores(places)
    scores, doubled, noise = await gather(
        [mask.scores(u, line), mask.residual.ask(u, line, copies=2), _score_noise(problem, mask)]
    )
    # Noise beyond float32's is added to the answers, and is not amplified as rounding is.
    rounding = min(problem.survey.relative_noise, np.finfo(np.float32).eps)
    mask = mask.but(
        noise=noise, q_noise=rounding * norm(mask.q.steep) * (rms(mask.q.centre) + mask.q.size)
    )
    noise = mask.whole_noise
    slope, intercept = np.polyfit(places, scores, 1)
    fitted = slope * places + intercept
    # The steep direction is known to far better than a factor of two.
    if not (
        0.5 < slope < 2 and rms(scores - fitted) < NOISE_BOUND * noise and mask.noise < _ROUGHEST
    ):
        return float(rms(scores - fitted))
    shares = doubled / (u @ mask.values.rise)
    # Saturated and uniform heads add a constant, which the deviation ignores.
    misfits = {sign: np.std(shares - sign * expit(sign * fitted - math.log(2))) for sign in (1, -1)}
    sign = min(misfits, key=misfits.__getitem__)
    # A share has a quarter of its score's noise.
    if not misfits[sign] < min(NOISE_BOUND * noise / 4, misfits[-sign] / Z_USUAL):
        return float(misfits[sign])
    return mask.but(sign=sign)


async def _score_noise(problem: Problem, mask: Mask) -> float:
    """Slight moves of u change the rounding, and opposite ones cancel in all else."""
    u, q, survey = mask.u.centre, mask.q.centre, problem.survey
    jitter = mask.u.size * problem.rng.standard_normal((PILOT, len(u)))
    jitter *= await fit_size(
        lambda size: mask.scores(u + size * jitter, q), _JITTER[0], _LINEAR_RMS, _JITTER[1]
    )
    out, back = await gather(mask.scores(u + share * jitter, q) for share in (1, -_UNEVEN))
    rounding = survey.noise / survey.scale * rms(u) / abs(u @ mask.values.rise)
    # The logit multiplies an answer's noise by 4, of which half is a safe floor.
    return max(float(np.std(_UNEVEN * out + back) / np.hypot(1, _UNEVEN)), 2 * rounding)


async def _with_steep_x(mask: Mask, rng: np.random.Generator) -> Side:
    """Measure b(q₀), along which u must move little."""
    u, q = mask.u, mask.q.centre
    pilot = rng.standard_normal((PILOT, len(q)))
    size = await fit_size(
        lambda s: mask.scores(u.centre + s * pilot, q), u.size / SHRINK, _BILINEAR_RMS, u.size
    )
    corners = geometry.simplex(rng, len(q))
    scores = await mask.scores(u.centre + size * corners, q)
    return u.but(steep=corners.T @ scores / (len(corners) * size))


async def _with_steep_y(mask: Mask, error: float, rng: np.random.Generator) -> Side:
    """Measure K·Wᵀz again, from the scores that moves along the supposed step still cause."""
    q, corners = mask.q, geometry.simplex(rng, len(mask.q.centre))
    size = min(q.size, _BILINEAR_RMS / (error * np.linalg.norm(q.steep)))
    scores = await mask.scores(
        mask.u.centre, q.centre + size * geometry.squeezed(corners, q.steep, 0)
    )
    return q.but(
        steep=q.steep + geometry.squeezed(corners, q.steep, 0).T @ scores / (len(corners) * size)
    )


async def _bilinear_size(mask: Mask, rng: np.random.Generator) -> float:
    """The size of x that suits x·W y. The map's gain is one sample of ‖W‖, and can be far off."""
    x, y = (
        geometry.squeezed(rng.standard_normal((2 * PILOT, len(side.centre))), side.steep, 0)
        for side in (mask.u, mask.q)
    )
    u, q = mask.u, mask.q.points(y)
    return await fit_size(
        lambda size: mask.scores(u.centre + size * x, q),
        u.size,
        _BILINEAR_RMS,
        _MOST_GROWTH * u.size,
    )


async def _leaks(mask: Mask, rng: np.random.Generator) -> bool:
    """Whether probes well beyond the real ones wake another head. Scores must be linear in x."""
    u, q = mask.u, mask.q
    x, y = rng.standard_normal((2, 2 * PILOT, len(u.centre)))
    # The head's own score is kept readable, by a quarter of the usual moves that raise it.
    x, points = _WIDER * u.size * geometry.squeezed(x, u.steep, u.squeeze / 4), q.points(y / 4)
    out, middle, back = await gather(
        mask.scores(u.centre + sign * x, points) for sign in (1, 0, -1)
    )
    bend = as_at_zero(out + back - 2 * middle, np.maximum(abs(out), abs(back)))
    return bool(
        rms(bend) > Z_USUAL * NOISE_BOUND * mask.noise
    )  # A bend has 2.4 times a score's noise.
