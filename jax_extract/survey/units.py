"""Each coordinate's natural size. Real models have outlier dimensions, far larger than the rest.

Moving q along one coordinate changes f([q+u, q]) − f([q]) through that column of each W_h and
nothing else. So the change measures the coordinate's *gain*, free of the values.
"""

import numpy as np
from jaxtyping import ArrayLike, Float
from numpy.random import Generator

from jax_extract.numerics.arithmetic import row_rms
from jax_extract.numerics.significance import NOISE_BOUND, OUTLIER, Z_USUAL
from jax_extract.survey.survey import Survey, survey

_PASSES = 3  # One shrinks strong coordinates, one enlarges weak ones, and one mends the rest.
_ROUGH_REPEATS = 2  # A gain then errs by a factor of 10 once in a hundred.
_CLOSE_REPEATS = 8  # It then errs by a factor of 5 once in 40,000.
_SUSPECT = OUTLIER / 3  # A rough gain this far from the median is measured closely.
_ACTED_ON = OUTLIER / 2  # A close one this far gets a unit, so few are left for the check to find.
_ORDINARY = 4  # Coordinates near the median, to compare the suspects with.
_WEAKEST = 1e-9  # A coordinate whose gain is under this share of the strongest is taken as unused.


def in_natural_units(measured: Survey, rng: Generator) -> Survey:
    """Returns the survey of a view in which no coordinate is an outlier. Mostly, the given one."""
    for _ in range(0 if measured.silent or measured.view.width == 1 else _PASSES):
        units = _balancing_units(measured, rng)
        shrinking = bool((units < 1).any())
        units = np.minimum(units, 1) if shrinking else units
        if np.all(units == 1):
            break
        again = survey(measured.view.in_units(units), rng)
        # A coordinate that is weak in the query but not in the key would now saturate the rest,
        # and lower the scale by the square root of its unit.
        if not shrinking and again.scale < measured.scale / max(Z_USUAL, units.max() ** 0.25):
            break
        measured = again
    return measured


def has_outliers(measured: Survey, suspects: np.ndarray, rng: Generator) -> bool:
    """Returns whether any of the coordinates in this mask moves the scores far more than most."""
    ordinary = rng.permutation(np.flatnonzero(~suspects))[:_ORDINARY]
    both = np.append(ordinary, np.flatnonzero(suspects))
    gains = row_rms(_changes(measured, both, 1.0, _CLOSE_REPEATS, rng))
    return bool(gains.max() > _SUSPECT * np.median(gains[: len(ordinary)]))


def _balancing_units(measured: Survey, rng: Generator) -> np.ndarray:
    """Returns the units that bring outliers to the median gain."""
    units = np.ones(measured.view.width)
    gains, moves = _rough_gains(measured, rng)
    used = np.flatnonzero(gains > 0)
    if len(used) < 2:
        return units
    distances = abs(np.log(gains[used] / np.quantile(gains[used], 0.5, method="lower")))
    suspects = used[distances > np.log(_SUSPECT)]
    if len(suspects):
        both = np.append(suspects, np.setdiff1d(used[np.argsort(distances)[:_ORDINARY]], suspects))
        gains = row_rms(_changes(measured, both, moves[both], _CLOSE_REPEATS, rng)) / moves[both]
        ratios = gains[: len(suspects)] / np.median(gains[len(suspects) :])
        units[suspects] = np.where(abs(np.log(ratios)) > np.log(_ACTED_ON), 1 / ratios, 1)
    return np.clip(np.nan_to_num(units, nan=1), _WEAKEST, 1 / _WEAKEST)


def _rough_gains(measured: Survey, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    """Returns each coordinate's gain, or zero, and the move that showed it through the noise.

    Rounding grows with the move, so a large move counts only if half of it gives half the change.
    """
    floor = 2 * NOISE_BOUND * measured.noise  # A gain takes four answers.
    moves = np.ones(measured.view.width)
    gains = row_rms(_changes(measured, np.arange(len(moves)), 1.0, _ROUGH_REPEATS, rng))
    gains[gains < floor] = 0
    # From just under the noise to a tenth of the answers, where the change is still linear.
    growth = min(measured.spread / floor / NOISE_BOUND, _WEAKEST**-0.5)
    move = 1.0
    while growth > Z_USUAL and not gains.all() and move < 1 / _WEAKEST:
        move *= growth
        if move * measured.scale > measured.view.domain.room:
            break
        hidden = np.flatnonzero(gains == 0)
        steps = np.repeat([move, move / 2], len(hidden))
        both = _changes(measured, np.tile(hidden, 2), steps, 2 * _ROUGH_REPEATS, rng)
        whole, half = np.split(both, 2)
        shown = row_rms(whole) > np.maximum(floor, Z_USUAL * row_rms(whole - 2 * half))
        moves[hidden[shown]] = move
        gains[hidden[shown]] = row_rms(whole)[shown] / move
    return gains, moves


def _changes(
    measured: Survey, coordinates: np.ndarray, moves: ArrayLike, repeats: int, rng: Generator
) -> Float[np.ndarray, "coordinates repeats*outputs"]:
    """Returns how f([q+u, q]) − f([q, q]) changes as each coordinate of q makes its move."""
    view = measured.view
    size = min(measured.scale, view.domain.room / (2 * Z_USUAL))  # q + u must fit under any cap.
    u, q = size * rng.standard_normal((2, repeats, view.width))
    moved = np.tile(q, (len(coordinates) + 1, 1, 1))  # The last stays as it is.
    # Half a natural size is small enough not to saturate.
    moved[np.arange(len(coordinates)), :, coordinates] += size / 2 * np.reshape(moves, (-1, 1))
    X = np.stack([[moved + u, moved], [moved, moved]], axis=3).reshape(-1, 2, view.width)
    differences = np.subtract(*view.ask(view.domain.shrink(X)).reshape(2, len(moved), -1))
    return differences[:-1] - differences[-1]
