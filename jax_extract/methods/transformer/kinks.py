"""The linear pieces of a piecewise linear function on [0, 1]."""

import dataclasses
from collections.abc import Callable

import numpy as np

from jax_extract.numerics.arithmetic import Real

_FIRST_SAMPLES = 9
"""The search halves from here, so this only saves three calls."""

_MOST_SAMPLES = 50_000
"""Enough for thousands of kinks. A function that needs more is not piecewise linear."""

_PINCHED = 2.5
"""In pinches: the two points beside a kink are 2 apart, give or take their rounding."""

_FINEST = 5e-4
"""Crowded kinks are not parted beyond this. Another line will cross them further apart."""


@dataclasses.dataclass(frozen=True)
class Piece:
    """A stretch known to be linear. `joined` if exactly one kink leads to the next piece."""

    start: float
    end: float
    slope: Real
    joined: bool


def find_pieces(ask: Callable[[np.ndarray], np.ndarray], noise: Real, pinch: float) -> list[Piece]:
    """Sample until each kink is pinched between two points 2·`pinch` apart.

    Three samples in line make a piece. Where two pieces' lines meet, there may be one kink or
    several; only points just either side of the meeting, lying on those lines, prove one.
    """
    t = np.linspace(0, 1, _FIRST_SAMPLES)
    y = ask(t)
    while True:
        runs = _runs(t, y, noise)
        fresh = _next_samples(t, y, runs, pinch)
        if not len(fresh) or len(t) > _MOST_SAMPLES:
            break
        order = np.argsort(np.append(t, fresh))
        t, y = np.append(t, fresh)[order], np.append(y, ask(fresh))[order]
    following = [t[first] for first, _ in runs[1:]] + [np.inf]
    return [
        Piece(t[a], t[b], _slope(t, y, a, b), joined=after - t[b] < _PINCHED * pinch)
        for (a, b), after in zip(runs, following, strict=False)
    ]


def _runs(t: np.ndarray, y: np.ndarray, noise: Real) -> list[tuple[int, int]]:
    """The first and last index of each run of three or more samples in line."""
    before, after = np.diff(t)[:-1], np.diff(t)[1:]
    chord = (y[:-2] * after + y[2:] * before) / (t[2:] - t[:-2])
    straight = (abs(y[1:-1] - chord) <= noise).astype(bool)
    edges = np.flatnonzero(np.diff(straight, prepend=False, append=False)).reshape(-1, 2)
    return [(int(first), int(last) + 1) for first, last in edges]


def _next_samples(
    t: np.ndarray, y: np.ndarray, runs: list[tuple[int, int]], pinch: float
) -> np.ndarray:
    fresh: list[float] = []
    for left, right in zip([None, *runs], [*runs, None], strict=True):
        a, b = left[1] if left else 0, right[0] if right else len(t) - 1
        if left and right and b == a + 1 and t[b] - t[a] > _PINCHED * pinch:
            low, high = _slope(t, y, *left), _slope(t, y, *right)
            meeting = t[a] + float((y[b] - y[a] - high * (t[b] - t[a])) / (low - high or 1))
            if t[a] + 2 * pinch < meeting < t[b] - 2 * pinch:
                fresh += [_snapped(meeting - pinch), _snapped(meeting + pinch)]
                continue
        fresh += [
            _snapped((t[k] + t[k + 1]) / 2)
            for k in range(a, b)
            if t[k + 1] - t[k] > max(_FINEST, 4 * pinch)
        ]
    return np.array(fresh)


def _slope(t: np.ndarray, y: np.ndarray, first: int, last: int) -> Real:
    return (y[last] - y[first]) / (t[last] - t[first])


def _snapped(place: float) -> float:
    """A multiple of 2^−48, so that differences of places are exact."""
    return round(place * 2**48) / 2**48
