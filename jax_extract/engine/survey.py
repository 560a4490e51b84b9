"""First measurements of a black box: the token size that suits it, and its noise.

Noise is always measured. A dtype does not tell it: `nnx.MultiHeadAttention` returns float64 with
float32 noise.
"""

import dataclasses
import math
from collections.abc import Callable

import mpmath
import numpy as np

from jax_extract import arithmetic
from jax_extract.arithmetic import Real, rms
from jax_extract.engine.meter import Meter

_RUNGS = 11
"""Token sizes are sought up to 4^11 times either side of the first guess."""

_PEAK_OVER_SCALE = 1.25
"""Where one head's defect peaks, in units of the size at which its scores have deviation 1."""

_POINTS, _DEGREE = 12, 7


@dataclasses.dataclass(frozen=True)
class Survey:
    """Attributes:
    scale: The RMS of a token's entries at which the strongest heads' scores are about ±1.
    spread: The RMS of the answers about their mean, for tokens of that size.
    noise: The RMS error of one such answer.
    silent: Whether the answers are constant up to rounding.
    """

    scale: float
    spread: float
    noise: Real
    silent: bool

    @property
    def relative_noise(self) -> Real:
        return 0.0 if self.silent else self.noise / self.spread

    def noise_at(self, size: np.ndarray | float) -> Real:
        """The noise to allow for tokens with entries of this RMS. Rounding grows with them."""
        return np.maximum(1.0, size / self.scale) * self.noise


def survey(meter: Meter, rng: np.random.Generator, scale: float | None = None) -> Survey:
    """Measure a black box, in at most about 500 queries."""
    width = meter.width
    scale = scale or find_scale(meter.ask, width, meter.reach, meter.epsilon, rng)
    X = meter.within_reach(scale * rng.standard_normal((24, 3, width)), headroom=1.05)
    answers = meter.ask(X)
    spread = float(rms(answers - answers.mean()))
    noise = max(measure_noise(meter, X, rms(answers), rng), meter.epsilon * rms(answers))
    rounding = 100 * meter.epsilon * (rms(answers) + scale * width**0.5)
    silent = bool(spread <= min(10 * noise, rounding))
    return Survey(scale, spread, noise or meter.epsilon * scale, silent)


def find_scale(
    ask: Callable[[np.ndarray], np.ndarray],
    width: int,
    reach: float,
    epsilon: Real,
    rng: np.random.Generator,
) -> float:
    """The size of token entries at which attention is neither uniform nor saturated.

    At both extremes f(tX) − f(0) is proportional to t, so the defect from proportionality
    peaks in between. One-token answers are exactly linear; their defect is the noise.
    """
    origin = ask(np.zeros((1, 1, width)))[0]
    guess = width**-0.5

    def defects(X: np.ndarray, controls: np.ndarray, ratio: float) -> Callable[[float], float]:
        known: dict[float, tuple[np.ndarray, np.ndarray]] = {}

        def slopes(size: float) -> tuple[np.ndarray, np.ndarray]:
            if size not in known:
                known[size] = (
                    (ask(size * X) - origin) / size,
                    (ask(size * controls) - origin) / size,
                )
            return known[size]

        def defect(size: float) -> float:
            (low, low_controls), (high, high_controls) = slopes(size), slopes(size * ratio)
            noise = rms(high_controls - low_controls) + epsilon * (abs(origin) / size + rms(low))
            excess = rms(high - low) - 10 * noise
            return float(excess) if excess > 1e-6 * rms(high) else 0.0

        return defect

    def directions(count: int, length: int) -> np.ndarray:
        X = rng.standard_normal((count, length, width))
        return X / np.maximum(1, np.linalg.norm(X, axis=2, keepdims=True) / longest)

    longest = width**0.5 + 2
    largest = reach / longest
    coarse = defects(directions(6, 3), directions(2, 1), 4)
    start = min(guess, largest / 4)
    peak = _climb(coarse, start, largest / 4)
    if peak is None:
        return min(guess, largest / 2)
    sizes = min(4 * peak, largest / 2) / 2.0 ** np.arange(5)
    fine = defects(directions(16, 3), directions(2, 1), 2)
    weights = np.array([fine(size) for size in sizes]) ** 2
    if not weights.any():
        return min(peak, largest / 2)
    centre = math.exp(np.average(np.log(sizes * 2**0.5), weights=weights))
    return min(centre / _PEAK_OVER_SCALE, largest / 2)


def _climb(defect: Callable[[float], float], start: float, largest: float) -> float | None:
    """Find the smallest size, among start·4^k, at which the defect has a sizeable peak."""
    heights: dict[int, float] = {}

    def height(rung: int) -> float:
        size = start * 4.0**rung
        if rung not in heights:
            heights[rung] = defect(size) if abs(rung) <= _RUNGS and size <= largest else 0.0
        return heights[rung]

    outwards = sorted(range(-_RUNGS, _RUNGS + 1), key=abs)
    rung = next((rung for rung in outwards if height(rung) > 0), None)
    if rung is None:
        return None
    for step in (-1, 1):
        while height(rung + step) > height(rung):
            rung += step
    # A head with a far larger W peaks further down. Scores that are too large cost more
    # digits than scores that are too small, so that head sets the scale.
    return start * 4.0 ** next(k for k in range(rung - 4, rung + 1) if height(k) > height(rung) / 3)


def measure_noise(meter: Meter, X: np.ndarray, size: Real, rng: np.random.Generator) -> Real:
    """The RMS scatter of answers about a smooth curve, along short lines through sequences X.

    A line must be long enough to change the rounding and short enough for a polynomial to
    follow it. In mpmath the lines therefore shrink until the scatter stops falling.
    """
    if meter.oracle.digits is None:
        return _scatter(meter, X[:8], 1e-3, rng)
    noise = _scatter(meter, X[:3], mpmath.mpf(1e-3), rng)
    for _ in range(4):
        if not 100 * meter.epsilon * size < noise < 1e-12 * size:
            break
        before, noise = noise, _scatter(meter, X[:3], mpmath.sqrt(noise / size), rng)
        if noise > before / 100:
            break
    return noise


def _scatter(meter: Meter, X: np.ndarray, step: Real, rng: np.random.Generator) -> Real:
    places = np.linspace(-4, 4, _POINTS) + rng.uniform(-0.2, 0.2, _POINTS)
    moves = rng.uniform(-1, 1, X.shape) * np.sqrt(np.mean(X**2, axis=2, keepdims=True))
    if meter.oracle.digits is not None:
        places = arithmetic.to_exact(places)
    lines = X + places[:, None, None, None] * moves * step
    answers = meter.ask(lines.reshape(-1, *X.shape[1:])).reshape(_POINTS, len(X))
    # Fitting differences keeps the fit's own rounding well under the noise.
    answers = answers - answers[_POINTS // 2]
    powers = np.stack([(places / 4) ** k for k in range(_DEGREE + 1)], axis=1)
    fitted = arithmetic.matmul(powers, arithmetic.least_squares(powers, answers))
    return rms(answers - fitted) * math.sqrt(_POINTS / (_POINTS - _DEGREE - 1))
