"""The noise of a black box, as the scatter of its answers about a smooth curve.

Noise is always measured. A dtype does not tell it: `nnx.MultiHeadAttention` returns float64 with
float32 noise. Queries are placed along a line, which must be long enough to change the rounding
and short enough for a polynomial to follow the answers.
"""

import math

import mpmath
import numpy as np

from jax_extract.engine.view import View
from jax_extract.numerics import arithmetic
from jax_extract.numerics.arithmetic import Real, rms
from jax_extract.numerics.significance import NOISE_BOUND, NOISE_FREEDOM

_POINTS = 12  # On each line.
_DEGREE = 7  # Of the polynomial, whose own error then goes as the eighth power of the step.
_FREEDOM = _POINTS - _DEGREE - 1  # What each line leaves for the noise.
_EXACT_LINES = 3  # Fewer in mpmath, where they are asked several times and only exponents matter.
_FLAT = 0.1  # Answers are rounded too coarsely for a line if this share of neighbours are equal.
_CURVATURE = 1e-12  # In mpmath, a scatter under this share may be the polynomial's own error.

# Lines span ±4 steps, relative to the tokens. At the first step the polynomial's own error is under
# float64's rounding, and at the last it is under any rounding that needs so long a line.
_STEPS = (1e-3, 8e-3, 6e-2)

HEADROOM = 1 + 6 * _STEPS[-1]  # How much longer a token can get along a line.
WIDE_MARGIN = NOISE_BOUND**2  # About 100: how far a computation's rounding can exceed its dtype's.


def measure_noise(
    view: View, X: np.ndarray, answers: np.ndarray, rng: np.random.Generator
) -> tuple[Real, bool]:
    """Returns the RMS error of one answer, and whether answers come in coarse steps.

    Args:
        view: The black box.
        X: Sequences, through some of which the lines will pass.
        answers: Their answers.
        rng: It draws the lines.
    """
    largest_first = X[np.argsort(-arithmetic.to_float(arithmetic.norms(answers)))]
    measure = _float_noise if view.box.digits is None else _exact_noise
    noise, rounded = measure(view, largest_first, answers, rng)
    return max(noise, view.box.epsilon * rms(answers)), rounded


def _float_noise(
    view: View, X: np.ndarray, answers: np.ndarray, rng: np.random.Generator
) -> tuple[Real, bool]:
    """Lengthens the lines until they cross the steps of any rounding."""
    # Noise may be relative, so the lines' answers must be as large as the rest.
    groups = np.array_split(X, min(NOISE_FREEDOM // _FREEDOM, len(X)))
    X = np.array([group[len(group) // 3] for group in groups])
    gaps = np.diff(np.sort(answers, axis=0), axis=0)
    for step in _STEPS:
        scatter, flat = _scatter(view, X, step, rng)
        if not (flat and gaps.any()):
            return scatter, step > _STEPS[0]
    # Rounding to a grid errs uniformly within one gap.
    return max(scatter, gaps[gaps > 0].min() / 12**0.5), True


def _exact_noise(
    view: View, X: np.ndarray, answers: np.ndarray, rng: np.random.Generator
) -> tuple[Real, bool]:
    """Shortens the lines until the scatter stops falling. Each pass quadruples the digits."""
    X = X[:_EXACT_LINES]  # Rounding to digits is coarsest for the largest answers.
    size = rms(answers)
    noise, flat = _scatter(view, X, mpmath.mpf(_STEPS[0]), rng)
    if flat and size:
        return max(noise, _scatter(view, X, mpmath.mpf(_STEPS[-1]), rng)[0]), True
    before = math.inf
    while view.box.epsilon * size * WIDE_MARGIN < noise < min(_CURVATURE * size, before):
        before = noise / WIDE_MARGIN
        noise, _ = _scatter(view, X, mpmath.sqrt(noise / size), rng)
    return noise, False


def _scatter(view: View, X: np.ndarray, step: Real, rng: np.random.Generator) -> tuple[Real, bool]:
    """Returns the RMS distance from the polynomials, and whether the lines are flat in places."""
    # Uneven places keep the points out of step with any grid that answers are rounded to.
    places = np.linspace(-4, 4, _POINTS) + rng.uniform(-0.2, 0.2, _POINTS)
    moves = rng.uniform(-1, 1, X.shape) * np.sqrt(np.mean(X**2, axis=2, keepdims=True))
    if view.box.digits is not None:
        places = arithmetic.to_exact(places)
    lines = X + places[:, None, None, None] * moves * step
    answers = view.ask(np.concatenate(lines)).reshape(_POINTS, -1)
    # Fitting differences keeps the fit's own rounding well under the noise.
    answers = answers - answers[_POINTS // 2]
    powers = np.stack([(places / 4) ** k for k in range(_DEGREE + 1)], axis=1)
    fitted = arithmetic.matmul(powers, arithmetic.least_squares(powers, answers))
    varying = answers[:, (answers != 0).any(axis=0)]
    flat = not varying.size or np.mean(varying[1:] == varying[:-1]) > _FLAT
    return rms(answers - fitted) * math.sqrt(_POINTS / _FREEDOM), bool(flat)
