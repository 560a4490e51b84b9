"""A window on one head: probes for which it is soft while every other head stays saturated.

Around a centre (K·z, q₀) on the head's step, the score of u = K·z + x and q = q₀ + y is

    x·b(q₀) + K·(Wᵀz)·y + x·W y

The last term is the one to read. The first two would saturate the head, so x is squeezed along
b(q₀) and y along Wᵀz. The mask is tested before it is trusted, and widened when it leaks.
"""

import dataclasses
import math

import numpy as np
from jaxtyping import Float
from scipy.special import expit

from jax_extract.arithmetic import rms
from jax_extract.recovery import geometry
from jax_extract.recovery.isolation.maps import PILOT, Map, fit_size, scores_from
from jax_extract.recovery.isolation.values import Values
from jax_extract.recovery.method import Problem
from jax_extract.recovery.residual import Residual

_BILINEAR_RMS = 0.65
_LINEAR_RMS = 0.35
"""Scores stay within about ±3 in all: beyond that the logit loses digits."""

_SLACK = 12
_WIDENINGS = 5


@dataclasses.dataclass(frozen=True)
class Side:
    """How u or q moves: about `centre`, with entries of RMS `size`, squeezed along `stiff`."""

    centre: Float[np.ndarray, " width"]
    size: float
    stiff: Float[np.ndarray, " width"]

    @property
    def squeeze(self) -> float:
        return _LINEAR_RMS / max(self.size * np.linalg.norm(self.stiff), _LINEAR_RMS)

    def moves(self, unit_moves: np.ndarray) -> np.ndarray:
        return self.size * geometry.squeezed(unit_moves, self.stiff, self.squeeze)

    def points(self, unit_moves: np.ndarray) -> np.ndarray:
        return self.centre + self.moves(unit_moves)


@dataclasses.dataclass(frozen=True)
class Window:
    """`sign` turns measured scores into the head's own; `noise` is the error of one of them."""

    residual: Residual
    values: Values
    u: Side
    q: Side
    sign: float = 1.0
    noise: float = math.inf

    def to_scores(self, answers: np.ndarray, u: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
        return scores_from((answers - (u @ self.values.base)[rows]) / (u @ self.values.rise)[rows])

    def scores(self, u: np.ndarray, q: np.ndarray) -> np.ndarray:
        return self.to_scores(self.residual.ask(u, q), np.atleast_2d(u), slice(None))


def open_window(
    problem: Problem,
    residual: Residual,
    z: np.ndarray,
    own: Map,
    others: list[Map],
    values: Values,
    centre: np.ndarray,
    clearance: float,
    caution: float,
) -> Window | None:
    """Choose the probes and test them. None if the step is not that of one isolated head."""
    rng, width = problem.rng, len(z)
    y_size = min(clearance / min(9, 2.5 * width**0.5), max(rms(centre), min(1, own.gain**-0.5)))
    x_size = _BILINEAR_RMS / (y_size * own.gain)
    saturation = 3 - math.log(problem.survey.relative_noise)

    def sink_size(x_size: float) -> float:
        """The K at which no probe brings another head's score within `saturation` of zero."""
        needs = [
            (saturation + 6 * x_size * (other.gain * (rms(centre) + y_size) + abs(other.constant)))
            / (other.gain * (abs(other.distance(centre)) - clearance / 2))
            for other in others
        ]
        # u·v must stay well away from zero as x varies.
        steady = 8 * x_size * np.linalg.norm(values.rise) / abs(z @ values.rise)
        return caution * max([*needs, steady, rms(centre), 10 / (own.gain * clearance)])

    for widening in range(_WIDENINGS):
        K = sink_size(x_size) * 3**widening
        if (K + 3 * x_size + 3 * rms(centre)) * width**0.5 > problem.meter.reach:
            return None
        u, q = Side(K * z, x_size, np.zeros(width)), Side(centre, y_size, K * own.normal)
        window = _test_profile(problem, _recentred(Window(residual, values, u, q)))
        if window is None:
            continue
        window = _with_stiff_direction(window, rng)
        if widening == 0 and width > 3:
            x_size = _bilinear_size(window, rng)
            window = dataclasses.replace(window, u=dataclasses.replace(window.u, size=x_size))
        if not _leaks(window, rng):
            return window
    return None


def _recentred(window: Window) -> Window:
    """Move q onto the step, which a rough map only places roughly."""
    q = window.q
    for _ in range(12):
        score = window.scores(window.u.centre, q.centre)[0]
        q = dataclasses.replace(q, centre=q.centre - score * q.stiff / (q.stiff @ q.stiff))
        if abs(score) < 0.2:
            break
    return dataclasses.replace(window, q=q)


def _test_profile(problem: Problem, window: Window) -> Window | None:
    """Check that the step is one logistic curve, and find its sign and the noise.

    Two tokens cannot tell (b, v) from (−b, −v). A second copy of q takes log 2 from the true
    score, which does. A group of proportional heads fits neither sign.
    """
    rng, u, q = problem.rng, window.u.centre, window.q
    places = np.linspace(-2.5, 2.5, PILOT)
    line = q.centre + np.outer(places, q.stiff / (q.stiff @ q.stiff))
    scores = window.scores(u, line)
    # Slight moves change the rounding and little else.
    jitter = window.u.size * rng.standard_normal((PILOT, len(u)))
    jitter *= fit_size(lambda size: window.scores(u + size * jitter, q.centre), 0.01, 0.3, 0.05)
    out, back = (window.scores(u + sign * jitter, q.centre) for sign in (1, -1))
    rounding = problem.survey.noise / problem.survey.scale * rms(u) / abs(u @ window.values.rise)
    noise = max(float(np.std(out + back)) / 2**0.5, 2 * rounding)

    slope, intercept = np.polyfit(places, scores, 1)
    fitted = slope * places + intercept
    if not (0.5 < slope < 2 and rms(scores - fitted) < _SLACK * noise and noise < 0.02):
        return None
    shares = window.residual.ask(u, line, copies=2) / (u @ window.values.rise)
    # Saturated and uniform heads add a constant, which the deviation ignores.
    misfits = {sign: np.std(shares - sign * expit(sign * fitted - math.log(2))) for sign in (1, -1)}
    sign = min(misfits, key=misfits.__getitem__)
    if not misfits[sign] < min(_SLACK * noise / 4, misfits[-sign] / 3):
        return None
    return dataclasses.replace(window, sign=sign, noise=noise)


def _with_stiff_direction(window: Window, rng: np.random.Generator) -> Window:
    """Measure b(q₀), along which u must move little."""
    u, q = window.u, window.q.centre
    pilot, origin = rng.standard_normal((PILOT, len(q))), window.scores(u.centre, q)
    size = fit_size(
        lambda s: window.scores(u.centre + s * pilot, q) - origin, u.size / 8, 0.6, u.size
    )
    corners = geometry.simplex(rng, len(q))
    stiff = corners.T @ window.scores(u.centre + size * corners, q) / (len(corners) * size)
    return dataclasses.replace(window, u=dataclasses.replace(u, stiff=stiff))


def _bilinear_size(window: Window, rng: np.random.Generator) -> float:
    """The size of x that suits x·W y. The map's gain is one sample of ‖W‖, and can be far off."""
    x, y = (
        geometry.squeezed(rng.standard_normal((2 * PILOT, len(side.centre))), side.stiff, 0)
        for side in (window.u, window.q)
    )
    q = window.q.points(y)
    return fit_size(
        lambda size: window.scores(window.u.centre + size * x, q),
        window.u.size,
        _BILINEAR_RMS,
        1.3 * window.u.size,
    )


def _leaks(window: Window, rng: np.random.Generator) -> bool:
    """Whether probes well beyond the real ones wake another head. Scores must be linear in x."""
    u, q = window.u, window.q
    x = (
        2.5
        * u.size
        * geometry.squeezed(rng.standard_normal((2 * PILOT, len(u.centre))), u.stiff, u.squeeze / 4)
    )
    points = q.points(rng.standard_normal(x.shape) / 4)
    out, middle, back = (window.scores(u.centre + sign * x, points) for sign in (1, 0, -1))
    bend = (out + back - 2 * middle) / np.cosh(
        np.minimum(np.maximum(abs(out), abs(back)), 8) / 2
    ) ** 2
    return bool(rms(bend) > 3 * _SLACK * window.noise)
