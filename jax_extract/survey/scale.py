"""The token size that suits a black box: where attention is neither uniform nor saturated.

At both extremes f(tX) − f(0) is proportional to t, so the *bend*, the change of its slope between
two sizes, peaks in between. Sequences of equal tokens are exactly linear, and show the noise.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from jax_extract.engine.domain import Domain
from jax_extract.numerics.arithmetic import Real, rms
from jax_extract.numerics.significance import NOISE_BOUND

_POWERS = 11  # Sizes are sought up to 4^11 times either side of the guess, or 1e13 times in W.
_NEARBY = range(-4, 3)  # The powers that nearly every search visits. They are asked in one call.
_PEAK_OVER_SCALE = 1.25  # Where one head's bend peaks, if its scores have deviation 1 at size 1.
_LEAST_BEND = 1e-6  # Of the slope. With less, the search would start far out and follow rounding.
_SIZEABLE = 1 / 3  # Of the highest peak. Such a bend at a smaller size is a head of its own.
_COARSE = 6  # Sequences at each size, to find the order of magnitude.
_FINE = 16  # The same, to find the peak to a factor of 1.5.
_CONTROLS = 2  # Sequences of equal tokens.


def guessed_scale(domain: Domain) -> float:
    """Returns what `find_scale` gives if no bend shows through the noise."""
    return min(domain.width**-0.5, domain.radius / _usual_norm(domain) / 2)


def find_scale(
    ask: Callable[[np.ndarray], np.ndarray], domain: Domain, epsilon: Real, rng: np.random.Generator
) -> float:
    """Returns the RMS of a token's entries at which the strongest heads' scores are about ±1.

    Args:
        ask: Answers a batch of sequences.
        domain: The sequences that may be asked.
        epsilon: The relative rounding of an answer.
        rng: It draws the sequences.
    """

    def bend_function(count: int, ratio: int, first_sizes: list[float]) -> Callable[[float], float]:
        """Returns a function that gives the bend between a size and `ratio` times it."""
        X = Domain(domain.width, _usual_norm(domain)).draw(rng, 1, count + _CONTROLS, 3)
        X[count:] = X[count:, :1]
        answers = ask(np.concatenate([*(size * X for size in first_sizes), 0 * X[:1]]))
        at_zero = answers[-1]
        known = dict(zip(first_sizes, np.split(answers[:-1], len(first_sizes)), strict=True))

        @functools.cache
        def at(size: float) -> np.ndarray:
            return known[size] if size in known else ask(size * X)

        def slopes(size: float) -> np.ndarray:
            return (at(size) - at_zero) / size

        def bend(size: float) -> float:
            change = slopes(size) - slopes(size * ratio)
            rounding = epsilon * (rms(at_zero) / size + rms(slopes(size)))
            # So few controls can all stay within one step of a coarse rounding.
            noise = max(rms(change[count:]), _grid_noise([at(size), at(size * ratio)]) / size)
            excess = rms(change[:count]) - NOISE_BOUND * (noise + rounding)
            return float(excess) if excess > _LEAST_BEND * rms(slopes(size * ratio)) else 0.0

        return bend

    largest = domain.radius / _usual_norm(domain)
    start = min(domain.width**-0.5, largest / 4)
    coarse = bend_function(_COARSE, 4, [start * 4.0**k for k in _NEARBY if start * 4**k <= largest])
    peak = _first_peak(coarse, start, largest / 4)
    if peak is None:
        return guessed_scale(domain)
    sizes = min(4 * peak, largest / 2) / 2.0 ** np.arange(5)
    fine = bend_function(_FINE, 2, [2 * sizes[0], *sizes])
    weights = np.array([fine(size) for size in sizes]) ** 2
    if not weights.any():
        return min(peak, largest / 2)
    centre = math.exp(np.average(np.log(sizes * 2**0.5), weights=weights))
    return min(centre / _PEAK_OVER_SCALE, largest / 2)


def _grid_noise(answers: list[np.ndarray]) -> float:
    """Returns the RMS error of rounding to the answers' least step, if some of them coincide."""
    gaps = np.diff(np.sort(answers, axis=None))
    steps = gaps[gaps > 0]
    return steps.min() / 12**0.5 if 0 < len(steps) < len(gaps) else 0.0


def _usual_norm(domain: Domain) -> float:
    """Returns a norm that all but a few standard normal tokens stay under."""
    return domain.width**0.5 + 2


def _first_peak(bend: Callable[[float], float], start: float, largest: float) -> float | None:
    """Returns the smallest size start·4^k at which the bend has a sizeable peak, if it has any."""

    def height(k: int) -> float:
        size = start * 4.0**k
        return bend(size) if abs(k) <= _POWERS and size <= largest else 0.0

    outwards = sorted(range(-_POWERS, _POWERS + 1), key=abs)
    top = next((k for k in outwards if height(k) > 0), None)
    if top is None:
        return None
    for step in (-1, 1):
        while height(top + step) > height(top):
            top += step
    # A head with a far larger W peaks at a smaller size: four powers down for 1e5 times. Scores
    # that are too large cost more digits than scores that are too small, so it sets the scale.
    lowest = next(k for k in range(top - 4, top + 1) if height(k) > _SIZEABLE * height(top))
    return start * 4.0**lowest
