"""The noise of a black box, as the scatter of its answers about a smooth curve.

Noise is always measured. A dtype does not tell it: `nnx.MultiHeadAttention` returns float64 with
float32 noise. A line must be long enough to change the rounding, and short enough for a
polynomial to follow it.
"""

import math
from typing import NamedTuple

import mpmath
import numpy as np

from jax_extract.engine.view import View
from jax_extract.numerics import arithmetic
from jax_extract.numerics.arithmetic import Real, rms
from jax_extract.numerics.significance import NOISE_BOUND, NOISE_FREEDOM

_POINTS, _DEGREE = 12, 7
_LINES = NOISE_FREEDOM // (_POINTS - _DEGREE - 1)
_EXACT_LINES = 3
"""Fewer in mpmath, where they are asked several times and only the exponent matters."""

_STEPS = (1e-3, 8e-3, 6e-2)
"""Lines span ±4 steps, relative to the tokens. The curve's own error goes as the eighth power: at
the first step it is under float64's rounding, and at the last under any rounding that needs it."""

HEADROOM = 1 + 6 * _STEPS[-1]
"""How much longer a token can get along a line."""

_FLAT = 0.1
"""Answers are rounded too coarsely for a line if more of its neighbours than this are equal."""

_CURVATURE = 1e-12
"""In mpmath, a scatter under this share of the answers may be the curve's own error."""


class Noise(NamedTuple):
    """The RMS error of one answer, and whether answers come in steps that short lines can see."""

    size: Real
    rounded: bool


def measure_noise(
    view: View, X: np.ndarray, answers: np.ndarray, rng: np.random.Generator
) -> Noise:
    """Along lines through some of the sequences X, whose answers are given."""
    X = X[np.argsort(-arithmetic.to_float(arithmetic.norms(answers)))]
    if view.box.digits is not None:  # Rounding to digits is coarsest for the largest answers.
        return _exact_noise(view, X[:_EXACT_LINES], rms(answers), rng)
    # Noise may be relative, so the lines' answers must be as large as the rest.
    X = X[[part[len(part) // 3] for part in np.array_split(range(len(X)), min(_LINES, len(X)))]]
    gaps = np.diff(np.sort(answers, axis=0), axis=0)
    for step in _STEPS:
        scatter, flat = _scatter(view, X, step, rng)
        if not (flat and gaps.any()):
            return Noise(scatter, step > _STEPS[0])
    # Rounding to a grid errs uniformly within one gap.
    return Noise(max(scatter, gaps[gaps > 0].min() / 12**0.5), True)


def _exact_noise(view: View, X: np.ndarray, size: Real, rng: np.random.Generator) -> Noise:
    """Lines shrink until the scatter stops falling. Each pass quadruples the digits."""
    noise, flat = _scatter(view, X, mpmath.mpf(_STEPS[0]), rng)
    if flat and size:
        return Noise(max(noise, _scatter(view, X, mpmath.mpf(_STEPS[-1]), rng)[0]), True)
    while NOISE_BOUND**2 * view.box.epsilon * size < noise < _CURVATURE * size:
        before, noise = noise, _scatter(view, X, mpmath.sqrt(noise / size), rng)[0]
        if noise > before / NOISE_BOUND**2:
            break
    return Noise(noise, False)


def _scatter(view: View, X: np.ndarray, step: Real, rng: np.random.Generator) -> tuple[Real, bool]:
    """The RMS distance from the fitted curves, and whether the lines are flat in places."""
    # Uneven places keep the points out of step with any grid that answers are rounded to.
    places = np.linspace(-4, 4, _POINTS) + rng.uniform(-0.2, 0.2, _POINTS)
    moves = rng.uniform(-1, 1, X.shape) * np.sqrt(np.mean(X**2, axis=2, keepdims=True))
    if view.box.digits is not None:
        places = arithmetic.to_exact(places)
    lines = X + places[:, None, None, None] * moves * step
    answers = view.ask(lines.reshape(-1, *X.shape[1:])).reshape(_POINTS, -1)
    # Fitting differences keeps the fit's own rounding well under the noise.
    answers = answers - answers[_POINTS // 2]
    powers = np.stack([(places / 4) ** k for k in range(_DEGREE + 1)], axis=1)
    fitted = arithmetic.matmul(powers, arithmetic.least_squares(powers, answers))
    varying = answers[:, (answers != 0).any(axis=0)]
    equal = np.sum(varying[1:] == varying[:-1]) > _FLAT * varying[1:].size
    scatter = rms(answers - fitted) * math.sqrt(_POINTS / (_POINTS - _DEGREE - 1))
    return scatter, bool(equal or not varying.size)
