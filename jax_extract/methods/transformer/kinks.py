"""The linear pieces of a piecewise linear function on [0, 1].

Three samples in line make a piece. Where the lines of two pieces meet, there may be one kink or
several. Only samples just either side of that point, lying on those lines, prove that there is one.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jax_extract.numerics.arithmetic import Real

_FIRST_SAMPLES = 9  # The search halves from here, so this only saves three calls.
_MOST_SAMPLES = 50_000  # Enough for thousands of kinks. Any more, and it is not piecewise linear.
_BRACKET = 2.5  # The samples beside a kink are two resolutions apart, give or take their rounding.
_FINEST = 5e-4  # Crowded kinks are not parted beyond this. Another path crosses them further apart.
_GRID = 2**48  # Places are multiples of its inverse, so that their differences are exact.


class Piece(NamedTuple):
    """A stretch that is known to be linear."""

    start: float
    end: float
    slope: Real

    def joins(self, following: "Piece", resolution: float) -> bool:
        """Whether exactly one kink lies between this piece and the following one."""
        return following.start - self.end < _BRACKET * resolution


def find_pieces(ask: Callable, noise: Real, resolution: float) -> list[Piece]:
    """Samples `ask` until each kink lies between two samples that are 2·`resolution` apart."""
    t = np.linspace(0, 1, _FIRST_SAMPLES)
    y = ask(t)
    while True:
        runs = _runs(t, y, noise)
        slopes = [(y[last] - y[first]) / (t[last] - t[first]) for first, last in runs]
        fresh = []
        # The k-th gap runs from the end of piece k − 1 to the start of piece k.
        for k, (a, b) in enumerate(np.reshape([0, *runs.flat, len(t) - 1], (-1, 2))):
            if 0 < k < len(runs) and b == a + 1:
                rise = y[b] - y[a] - slopes[k] * (t[b] - t[a])
                meeting = t[a] + float(rise / (slopes[k - 1] - slopes[k] or 1))
                if t[a] + 2 * resolution < meeting < t[b] - 2 * resolution:
                    fresh += [meeting - resolution, meeting + resolution]
                    continue
            wide = [j for j in range(a, b) if t[j + 1] - t[j] > max(_FINEST, 4 * resolution)]
            fresh += [(t[j] + t[j + 1]) / 2 for j in wide]
        if not fresh or len(t) > _MOST_SAMPLES:
            return [Piece(t[a], t[b], slope) for (a, b), slope in zip(runs, slopes, strict=True)]
        places = np.round(np.array(fresh) * _GRID) / _GRID
        y = np.append(y, ask(places))[np.argsort(np.append(t, places))]
        t = np.sort(np.append(t, places))


def _runs(t: np.ndarray, y: np.ndarray, noise: Real) -> np.ndarray:
    """Returns the first and the last index of each run of three or more samples in line."""
    chord = (y[:-2] * np.diff(t)[1:] + y[2:] * np.diff(t)[:-1]) / (t[2:] - t[:-2])
    straight = (abs(y[1:-1] - chord) <= noise).astype(bool)
    edges = np.flatnonzero(np.diff(straight, prepend=False, append=False))
    return edges.reshape(-1, 2) + np.arange(2)
