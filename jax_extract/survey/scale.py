"""The token size that suits a black box: where attention is neither uniform nor saturated.

At both extremes f(tX) − f(0) is proportional to t, so the *defect* from proportionality peaks in
between. Sequences of equal tokens are exactly linear; their defect is the noise.
"""

import math
from collections.abc import Callable

import numpy as np

from jax_extract.engine.domain import Domain
from jax_extract.numerics.arithmetic import Real, rms
from jax_extract.numerics.significance import NOISE_BOUND

_RUNGS = 11
"""Sizes are sought up to 4^11 times either side of the first guess, or 1e13 times in W."""

_NEARBY = range(-4, 3)
"""The rungs that nearly every search visits. They are asked in one call."""

_PEAK_OVER_SCALE = 1.25
"""Where one head's defect peaks, in units of the size at which its scores have deviation 1."""

_LEAST_DEFECT = 1e-6
"""A share of the answers. Under it the climb would start so far out that it follows rounding."""

_SIZEABLE = 1 / 3
"""The share of the highest peak from which a lower rung counts as a head of its own."""

_COARSE, _FINE, _CONTROLS = 6, 16, 2
"""Sequences a size. The climb needs only orders of magnitude, and the centre a factor of 1.5."""


def guessed_scale(domain: Domain) -> float:
    """What `find_scale` gives if no bend shows through the noise."""
    return min(domain.width**-0.5, domain.radius / _longest(domain) / 2)


def _longest(domain: Domain) -> float:
    """All but a few standard normal tokens are shorter."""
    return domain.width**0.5 + 2


def find_scale(
    ask: Callable[[np.ndarray], np.ndarray], domain: Domain, epsilon: Real, rng: np.random.Generator
) -> float:
    """The RMS of a token's entries at which the strongest heads' scores are about ±1."""
    longest = _longest(domain)
    largest, guess = domain.radius / longest, domain.width**-0.5
    start = min(guess, largest / 4)
    coarse = _Ladder(ask, domain, longest, _COARSE, epsilon, rng)
    coarse.measure([size for k in _NEARBY if (size := start * 4.0**k) <= largest])
    peak = _climb(lambda size: coarse.defect(size, 4), start, largest / 4)
    if peak is None:
        return guessed_scale(domain)
    sizes = min(4 * peak, largest / 2) / 2.0 ** np.arange(5)  # Across the rungs beside the peak.
    fine = _Ladder(ask, domain, longest, _FINE, epsilon, rng)
    fine.measure([2 * sizes[0], *sizes])
    weights = np.array([fine.defect(size, 2) for size in sizes]) ** 2
    if not weights.any():
        return min(peak, largest / 2)
    centre = math.exp(np.average(np.log(sizes * 2**0.5), weights=weights))
    return min(centre / _PEAK_OVER_SCALE, largest / 2)


class _Ladder:
    """The slopes (f(tX) − f(0))/t of fixed sequences X, at whatever sizes t are wanted."""

    def __init__(
        self,
        ask: Callable[[np.ndarray], np.ndarray],
        domain: Domain,
        longest: float,
        count: int,
        epsilon: Real,
        rng: np.random.Generator,
    ) -> None:
        self._ask, self._epsilon = ask, epsilon
        self._X = Domain(domain.width, longest).draw(rng, 1, count + _CONTROLS, 3)
        self._X[count:] = self._X[count:, :1]
        self._origin: Real = None
        self._slopes: dict[float, np.ndarray] = {}

    def measure(self, sizes: list[float]) -> None:
        if sizes := [size for size in sizes if size not in self._slopes]:
            zero = [0 * self._X[:1]] * (self._origin is None)
            answers = self._ask(np.concatenate([size * self._X for size in sizes] + zero))
            self._origin = answers[-1] if zero else self._origin
            for k, size in enumerate(sizes):
                self._slopes[size] = (
                    answers[k * len(self._X) :][: len(self._X)] - self._origin
                ) / size

    def defect(self, size: float, ratio: float) -> float:
        """How far the slopes change between one size and `ratio` times it, beyond the noise."""
        self.measure([size, size * ratio])
        low, high = self._slopes[size], self._slopes[size * ratio]
        change, controls = np.split(high - low, [-_CONTROLS])
        rounding = self._epsilon * (rms(self._origin) / size + rms(low))
        excess = rms(change) - NOISE_BOUND * (rms(controls) + rounding)
        return float(excess) if excess > _LEAST_DEFECT * rms(high) else 0.0


def _climb(defect: Callable[[float], float], start: float, largest: float) -> float | None:
    """Find the smallest size, among start·4^k, at which the defect has a sizeable peak."""

    def height(rung: int) -> float:
        size = start * 4.0**rung
        return defect(size) if abs(rung) <= _RUNGS and size <= largest else 0.0

    outwards = sorted(range(-_RUNGS, _RUNGS + 1), key=abs)
    rung = next((rung for rung in outwards if height(rung) > 0), None)
    if rung is None:
        return None
    for step in (-1, 1):
        while height(rung + step) > height(rung):
            rung += step
    # A head with a far larger W peaks further down: four rungs for 1e5 times. Scores that are too
    # large cost more digits than scores that are too small, so that head sets the scale.
    lowest = next(k for k in range(rung - 4, rung + 1) if height(k) > _SIZEABLE * height(rung))
    return start * 4.0**lowest
