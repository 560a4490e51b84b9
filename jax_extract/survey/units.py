"""Each coordinate's natural size. Real models have outlier dimensions, far larger than the rest.

Moving q along one coordinate changes f([q+u, q]) − f([q]) through that column of each W_h and
nothing else. So the change measures the coordinate's *gain*, free of the values.
"""

import numpy as np

from jax_extract.numerics.significance import NOISE_BOUND, OUTLIER, Z_USUAL
from jax_extract.survey.survey import Survey, survey

_PASSES = 3
"""One shrinks strong coordinates, one enlarges weak ones, and one mends what noise left."""

_GLANCE, _LOOK = 2, 8
"""Repeats. A glance errs by a factor of 10 once in a hundred; a look, by 5 once in 40,000."""

_SUSPECT = OUTLIER / 3
"""A glance that shows this much earns a look."""

_OUTLIER = OUTLIER / 2
"""A look that shows this much is acted on, so that few outliers are left for the check to find."""

_ORDINARY = 4
"""Coordinates near the median that a look includes, to compare the suspects with."""

_WEAKEST = 1e-9
"""A coordinate whose gain is under this share of the strongest is taken to be unused."""


def in_natural_units(measured: Survey, rng: np.random.Generator) -> Survey:
    """The survey of a view in which no coordinate is an outlier. Mostly, that is the given one."""
    for _ in range(0 if measured.silent or measured.view.width == 1 else _PASSES):
        units = _balance(measured, rng)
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


def has_outliers(measured: Survey, suspects: np.ndarray, rng: np.random.Generator) -> bool:
    """Whether any of the coordinates in this mask moves the scores far more than most do."""
    ordinary = rng.permutation(np.flatnonzero(~suspects))[:_ORDINARY]
    both = np.append(ordinary, np.flatnonzero(suspects))
    gains = _size(_changes(measured, both, np.ones((1, len(both))), _LOOK, rng)[0])
    return bool(gains.max() > _SUSPECT * np.median(gains[: len(ordinary)]))


def _balance(measured: Survey, rng: np.random.Generator) -> np.ndarray:
    """Units that bring outliers to the median gain."""
    width, floor = (
        measured.view.width,
        2 * NOISE_BOUND * measured.noise,
    )  # A gain takes four answers.
    every, units = np.arange(width), np.ones(width)
    gains = _size(_changes(measured, every, np.ones((1, width)), _GLANCE, rng)[0])
    hidden = gains < floor
    moves = np.ones(width)
    moves[hidden], gains[hidden] = _reveal(measured, every[hidden], floor, rng)
    used = every[gains > 0]
    if len(used) < 2:
        return units
    distances = abs(np.log(gains[used] / np.quantile(gains[used], 0.5, method="lower")))
    suspects = used[distances > np.log(_SUSPECT)]
    if len(suspects):
        ordinary = np.setdiff1d(used[np.argsort(distances)[:_ORDINARY]], suspects)
        both = np.append(suspects, ordinary)
        looked = _size(_changes(measured, both, moves[None, both], _LOOK, rng)[0]) / moves[both]
        ratios = looked[: len(suspects)] / np.median(looked[len(suspects) :])
        units[suspects] = np.where(abs(np.log(ratios)) > np.log(_OUTLIER), 1 / ratios, 1)
    return np.clip(np.nan_to_num(units, nan=1), _WEAKEST, 1 / _WEAKEST)


def _reveal(
    measured: Survey, coordinates: np.ndarray, floor: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """For gains that are under the noise: a move that shows each, and the gain, or zero.

    Rounding grows with the move too, so a change counts only if half the move gives half of it.
    """
    moves, gains = np.ones(len(coordinates)), np.zeros(len(coordinates))
    # From just under the noise to a tenth of the answers, where the change is still linear.
    growth, move = max(measured.spread / floor / NOISE_BOUND, 1), 1.0
    while growth > Z_USUAL and not gains.all() and move < 1 / _WEAKEST:
        move = move * min(growth, _WEAKEST**-0.5)
        if move * measured.scale > measured.view.domain.room:
            break
        left = np.flatnonzero(gains == 0)
        sizes = np.outer([move, move / 2], np.ones(len(left)))
        whole, half = _changes(measured, coordinates[left], sizes, 2 * _GLANCE, rng)
        shown = (_size(whole) > floor) & (Z_USUAL * _size(whole - 2 * half) < _size(whole))
        moves[left[shown]], gains[left[shown]] = move, _size(whole)[shown] / move
    return moves, gains


def _changes(
    measured: Survey,
    coordinates: np.ndarray,
    moves: np.ndarray,
    repeats: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """What each row of `moves` [sizes, coordinates] does: [sizes, coordinates, repeats,
    outputs]."""
    view = measured.view
    size = min(measured.scale, view.domain.room / (2 * Z_USUAL))  # q + u must fit under any cap.
    u, q = size * rng.standard_normal((2, repeats, view.width))
    shifts = np.zeros((moves.size + 1, 1, view.width))
    # Half a natural size is small enough not to saturate.
    shifts[np.arange(moves.size), 0, np.tile(coordinates, len(moves))] = size / 2 * moves.ravel()
    last = np.broadcast_to(q + shifts, (2, len(shifts), *q.shape))
    X = np.stack([last + np.stack([u, 0 * u])[:, None], last], axis=3).reshape(-1, 2, view.width)
    moved, plain = view.ask(view.domain.shrink(X)).reshape(2, len(shifts), repeats, -1)
    heads = moved - plain
    return (heads[:-1] - heads[-1]).reshape(*moves.shape, repeats, -1)


def _size(changes: np.ndarray) -> np.ndarray:
    return np.sqrt(np.mean(changes**2, axis=(1, 2)))
