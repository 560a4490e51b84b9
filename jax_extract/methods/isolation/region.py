"""A head's *region*: the u and q for which it is soft while every other head stays saturated.

Around a point q₀ on the head's boundary, the score of u = K·z + x and q = q₀ + y is

    x·b(q₀) + K·(Wᵀz)·y + x·W y

The last term is the one to read. The first two would saturate the head, so x is kept small along
b(q₀), and y along Wᵀz. A region is tested before it is trusted. If another head turns soft in it,
which is a *leak*, K is raised.
"""

import dataclasses
import math

import numpy as np
from scipy.special import expit

from jax_extract.common.immutable import Immutable
from jax_extract.engine.together import gather
from jax_extract.methods.isolation import probes
from jax_extract.methods.isolation.probes import PILOT, WIDER, Residual, fit_size
from jax_extract.methods.isolation.site import Site, Values
from jax_extract.numerics.arithmetic import norm, rms
from jax_extract.numerics.geometry import fit_plane, simplex, squeezed
from jax_extract.numerics.significance import MISFIT_BOUND, NOISE_BOUND, Z_RARE, Z_USUAL
from jax_extract.survey.problem import Problem

BILINEAR_RMS = 0.65  # Of the term that is read.
_LINEAR_RMS = 0.35  # Of each other term. Scores then stay within ±3, where the logit keeps digits.
_K_FACTORS = 3 ** np.arange(5)  # A region that leaks at 81 times the predicted K is missing a head.
_CENTRED = 1.0  # From this score, one move lands on the boundary.
_RECENTRINGS = 8  # Each move before that gains a digit, and float32 has seven.
_PROFILE = np.linspace(-2.5, 2.5, PILOT)  # Test scores. At the ends, noise is four times as large.
_ROUGHEST = 0.02  # With noisier scores, a head's two signs cannot be told: they differ by 0.05.
_FIRST_JITTER = 0.01  # Of a real probe: the moves that measure noise start small, not to saturate.
_MOST_JITTER = 0.05  # Likewise. That changes the rounding, and leaves the scores linear.
_UNEVEN = 0.618  # The move back, over the move out. Equal moves would cancel in their rounding too.
_MOST_GROWTH = 1.3  # Of x, once K has been chosen for it. More would use up K's own margin.


@dataclasses.dataclass(frozen=True)
class Ellipsoid(Immutable):
    """Where u or q may lie. It is flattened along the gradient of the score."""

    centre: np.ndarray
    size: float  # The RMS entry of a move.
    gradient: np.ndarray

    @property
    def squeeze(self) -> float:
        """The factor by which moves along the gradient are shortened."""
        return _LINEAR_RMS / max(self.size * norm(self.gradient), _LINEAR_RMS)

    def points(self, moves: np.ndarray) -> np.ndarray:
        """Returns the points for moves whose entries have an RMS of 1."""
        return self.centre + self.size * squeezed(moves, self.gradient, self.squeeze)

    def at_scores(self, scores: np.ndarray) -> np.ndarray:
        """Returns the points along the gradient at which the score has risen by so much."""
        return self.centre + np.multiply.outer(scores, self.gradient / norm(self.gradient) ** 2)


@dataclasses.dataclass
class Region:
    """The u and q at which the residual gives one head's score. `open_region` fills it in."""

    residual: Residual
    values: Values
    u: Ellipsoid
    q: Ellipsoid
    sign: float = 1.0  # It turns measured scores, and `values.rise`, into the head's own.
    noise: float = math.inf  # The error of one score, beside the others at the same q.
    # The same with what those share: the rounding of K·z·b(q), which enters W only divided by K.
    whole_noise: float = math.inf

    def to_scores(self, answers: np.ndarray, u: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
        """Returns the scores behind the answers for u[rows]."""
        base, rise, _ = self.values
        return probes.scores_from((answers - (u @ base)[rows]) / (u @ rise)[rows])

    async def scores(self, u: np.ndarray, q: np.ndarray) -> np.ndarray:
        """Asks each row of u with the same row of q, and returns the scores."""
        return self.to_scores(await self.residual.ask(u, q), np.atleast_2d(u), slice(None))

    async def fit_x_size(self, x: np.ndarray, q: np.ndarray, *sizes: float) -> float:
        """Returns `fit_size` for the moves x. `sizes` are its start, its target and its most."""
        return await fit_size(lambda size: self.scores(self.u.centre + size * x, q), *sizes)


async def open_region(
    problem: Problem, residual: Residual, site: Site, values: Values, boost: float
) -> Region | None:
    """Chooses a region and tests it. Returns None if the boundary is not that of a single head.

    `boost` multiplies the predicted K, for a head whose earlier regions have failed.
    """
    rng = problem.rng
    own = site.own
    # No y may cover half the clearance: not at a normal peak, nor at its whole length.
    room = site.clearance / min(2 * Z_RARE, WIDER * problem.width**0.5)
    y_size = min(room, max(rms(site.q), min(1, own.gain**-0.5)))
    x_size = BILINEAR_RMS / (y_size * own.gain)
    last_misfit = math.inf
    for factor in _K_FACTORS:
        K = _saturating_K(problem, site, values, x_size, y_size) * boost * factor
        if K + Z_USUAL * (x_size + rms(site.q)) > problem.view.domain.room:
            return None
        u = Ellipsoid(K * site.z, x_size, np.zeros(problem.width))
        region = Region(residual, values, u, Ellipsoid(site.q, y_size, K * own.normal))
        centred = await _recentre(region, site.margin)
        if centred and K * own.gain * own.error * y_size > _LINEAR_RMS / Z_USUAL:
            await _measure_q_gradient(region, own.error, rng)  # The normal is too rough for this K.
            centred = await _recentre(region, site.margin)
        if not centred:
            continue
        misfit, _ = await gather([_test_profile(problem, region), _measure_u_gradient(region, rng)])
        if misfit is not None:
            # A leak fades as K grows. A misfit that stays as it was is that of a group of heads.
            if abs(misfit - last_misfit) < misfit / NOISE_BOUND:
                return None
            last_misfit = misfit
            continue
        if factor == 1 and problem.width > 3:  # Narrower tokens have too few directions to measure.
            x_size = await _bilinear_size(region, rng)
            region.u = region.u.but(size=x_size)
        if not await _leaks(region, rng):
            return region
    return None


def _saturating_K(problem: Problem, site: Site, values: Values, x: float, y: float) -> float:
    """Returns the K at which no moves of sizes x and y let another head matter beside the noise."""
    saturated = Z_USUAL - math.log(problem.survey.relative_noise)  # A leak of 5% of the noise.
    needs = [
        2 * Z_RARE * x * norm(values.rise) / abs(site.z @ values.rise),  # u·v must not halve.
        2 * Z_RARE / (site.own.gain * site.margin),  # The head's own step must fit in the margin.
    ]
    for other in site.others:
        # x·b(q) is a normal draw at the leak test's size, and y takes up to half of z·b(q).
        peak = (Z_RARE + 1) * x * (other.gain * (rms(site.q) + y) + abs(other.constant))
        needs.append((saturated + peak) / (other.gain * abs(other.distance(site.q)) / 2))
    return max(*needs, rms(site.q))


async def _recentre(region: Region, margin: float) -> bool:
    """Moves q₀ onto the true boundary. Returns whether that was found."""
    # The values were read on either side of it, half the margin away.
    span = margin / 2 * norm(region.q.gradient)
    for _ in range(_RECENTRINGS):
        (score,) = await region.scores(region.u.centre, region.q.centre)
        move = -score
        if abs(score) > probes.READABLE:  # It then tells only on which side the boundary is.
            moves = np.copysign(span, move) * np.arange(1, PILOT + 1) / PILOT
            crossed = await region.scores(region.u.centre, region.q.at_scores(moves)) * score < 0
            if not crossed.any():
                break
            move = moves[np.argmax(crossed)] - moves[0] / 2
            span /= PILOT
        region.q = region.q.but(centre=region.q.at_scores(move))
        if abs(score) < _CENTRED:
            return True
    return False


async def _test_profile(problem: Problem, region: Region) -> float | None:
    """Sets the sign and the noise. Returns None if the step is one logistic curve, else its misfit.

    Two tokens cannot tell (b, v) from (−b, −v). A second copy of q takes log 2 from the true
    score, which can. A group of proportional heads fits neither sign.
    """
    u = region.u.centre
    line = region.q.at_scores(_PROFILE)
    jobs = region.scores(u, line), region.residual.ask(u, line, 2), _measure_noise(problem, region)
    scores, with_two_copies, _ = await gather(jobs)
    slope, intercept = np.polyfit(_PROFILE, scores, 1)
    fitted = slope * _PROFILE + intercept
    straight = rms(scores - fitted) < NOISE_BOUND * region.whole_noise
    # The gradient is known to far better than a factor of two.
    if not (straight and 0.5 < slope < 2 and region.noise < _ROUGHEST):
        return rms(scores - fitted)
    gates = with_two_copies / (u @ region.values.rise)
    # Saturated and uniform heads add a constant, which the deviation ignores.
    misfits = [(np.std(gates - sign * expit(sign * fitted - np.log(2))), sign) for sign in (1, -1)]
    (misfit, region.sign), (worse, _) = sorted(misfits)
    # A gate has a quarter of its score's noise.
    return None if misfit < min(NOISE_BOUND * region.whole_noise / 4, worse / Z_USUAL) else misfit


async def _measure_noise(problem: Problem, region: Region) -> None:
    """Sets the noise. Slight moves of u change the rounding, and opposite ones cancel all else."""
    survey = problem.survey
    u, q = region.u.centre, region.q.centre
    jitter = region.u.size * problem.rng.standard_normal((PILOT, len(u)))
    jitter *= await region.fit_x_size(jitter, q, _FIRST_JITTER, _LINEAR_RMS, _MOST_JITTER)
    out, back = await gather(region.scores(u + share * jitter, q) for share in (1, -_UNEVEN))
    # The logit multiplies a gate's noise by 4, of which half is a safe floor.
    floor = 2 * survey.noise / survey.scale * rms(u) / abs(u @ region.values.rise)
    region.noise = max(np.std(_UNEVEN * out + back) / np.hypot(1, _UNEVEN), floor)
    # Noise beyond float32's is added to the answers, so K does not amplify it as it does rounding.
    rounding = min(survey.relative_noise, np.finfo(np.float32).eps)
    shared = rounding * norm(region.q.gradient) * (rms(q) + region.q.size)
    region.whole_noise = math.hypot(region.noise, shared)


async def _measure_u_gradient(region: Region, rng: np.random.Generator) -> None:
    """Sets b(q₀), the gradient of the score in u."""
    u, q = region.u, region.q.centre
    pilot = rng.standard_normal((PILOT, len(q)))
    size = await region.fit_x_size(pilot, q, u.size / probes.SHRINK, BILINEAR_RMS, u.size)
    moves = simplex(rng, len(q))
    _, gradient, _ = fit_plane(moves, await region.scores(u.centre + size * moves, q))
    region.u = u.but(gradient=gradient / size)


async def _measure_q_gradient(region: Region, error: float, rng: np.random.Generator) -> None:
    """Corrects K·Wᵀz, from the scores that moves within the supposed boundary still cause."""
    q = region.q
    size = min(q.size, BILINEAR_RMS / (error * norm(q.gradient)))
    moves = squeezed(simplex(rng, len(q.centre)), q.gradient, 0)
    _, change, _ = fit_plane(moves, await region.scores(region.u.centre, q.centre + size * moves))
    region.q = q.but(gradient=q.gradient + change / size)


async def _bilinear_size(region: Region, rng: np.random.Generator) -> float:
    """Returns the size of x that suits x·W y. The gain is one sample of ‖W‖, and can be far off."""
    u, q = region.u, region.q
    x, y = rng.standard_normal((2, 2 * PILOT, len(u.centre)))
    x, y = squeezed(x, u.gradient, 0), squeezed(y, q.gradient, 0)
    return await region.fit_x_size(x, q.points(y), u.size, BILINEAR_RMS, _MOST_GROWTH * u.size)


async def _leaks(region: Region, rng: np.random.Generator) -> bool:
    """Whether probes well beyond the real ones soften another head, and so bend the scores in x."""
    u = region.u
    x, y = rng.standard_normal((2, 2 * PILOT, len(u.centre)))
    # The head's own score is kept readable, by a quarter of the usual moves that raise it.
    x = WIDER * u.size * squeezed(x, u.gradient, u.squeeze / 4)
    q = region.q.points(y / 4)
    out, middle, back = await gather(region.scores(u.centre + sign * x, q) for sign in (1, 0, -1))
    bend = probes.as_at_zero(out + back - 2 * middle, np.maximum(abs(out), abs(back)))
    return rms(bend) > MISFIT_BOUND * region.noise  # A bend has 2.4 times the noise of a score.
