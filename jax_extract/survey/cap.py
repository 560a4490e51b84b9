"""The token size at which a black box starts to clip or to overflow.

The answer to one token is affine in it at any size, so the first size at which it bends is a cap.
"""

import math

import numpy as np
from jaxtyping import Bool, Float

from jax_extract.numerics.arithmetic import norms, to_float
from jax_extract.numerics.significance import NOISE_BOUND, Z_RARE
from jax_extract.survey.noise import WIDE_MARGIN
from jax_extract.survey.survey import Survey

_DIRECTIONS = 4  # Enough that one of them gets an answer of typical size.
_RATIO_TO_DETECT = 1e4  # Between sizes. Four such steps show whether there is any cap.
_RATIO_TO_LOCATE = 2  # Recovery keeps well under a cap, so it needs no finer steps.
_RATIO_TO_REPORT = 2**0.25  # The user is told where the cap is to within 10%.
_FURTHEST = 1e16  # Times the scale: beyond all of isolation's tokens but the most extreme.


def find_cap(measured: Survey, rng: np.random.Generator) -> float:
    """Returns a norm within which tokens are safe from clipping, or infinity."""
    view = measured.view
    directions = rng.standard_normal((_DIRECTIONS, view.width))
    top = min(_FURTHEST * measured.scale, view.domain.room)
    if top <= measured.scale:
        return math.inf
    for ratio in (_RATIO_TO_DETECT, _RATIO_TO_LOCATE):
        steps = math.ceil(math.log(top / measured.scale, ratio))
        sizes = np.geomspace(measured.scale, top, steps + 1)
        bent = _bends(measured, directions, sizes)
        if bent.any():  # A glitch, such as rare dropout, does not come again.
            bent &= _bends(measured, directions, sizes)
        if not bent.any() and ratio == _RATIO_TO_DETECT:
            return math.inf
        straight, top = sizes[np.argmax(bent) :][:2] if bent.any() else (top, top)
    # A few directions understate the answer that an unlucky one gets.
    return straight * view.width**0.5 / Z_RARE


def find_bend(measured: Survey, rng: np.random.Generator) -> float:
    """Returns the norm, in the black box's own units, of the smallest token that shows the cap.

    `find_cap` stays well under that. An entry that is clipped shows first along its own axis.
    """
    view = measured.view
    root = view.width**0.5
    axes = np.eye(view.width)[rng.permutation(view.width)[:_DIRECTIONS]]
    directions = np.concatenate([axes, -axes, rng.standard_normal((2 * _DIRECTIONS, view.width))])
    steps = math.ceil(math.log(WIDE_MARGIN * root, _RATIO_TO_REPORT))
    sizes = min(measured.cap / root, measured.scale) * _RATIO_TO_REPORT ** np.arange(steps)
    sizes = sizes[sizes <= view.domain.room]
    bent = _bends(measured, directions, sizes)
    if not bent.any():
        return math.inf
    return sizes[np.argmax(bent)] * _RATIO_TO_REPORT**0.5 * root * measured.own_cap / measured.cap


def _bends(
    measured: Survey, directions: Float[np.ndarray, "count width"], sizes: np.ndarray
) -> Bool[np.ndarray, " sizes-1"]:
    """Returns whether the slope of one-token answers changes from each size to the next."""
    view = measured.view.but(may_overflow=True)
    tokens = directions * (view.width**0.5 / np.linalg.norm(directions, axis=1, keepdims=True))
    X = np.multiply.outer(np.append(0, sizes), tokens)
    answers = view.ask(X.reshape(-1, 1, view.width)).reshape(len(X), -1)
    slopes = to_float((answers[1:] - answers[0]) / sizes[:, None])
    changes = norms(np.diff(slopes, axis=0)) / slopes.shape[1] ** 0.5
    # Slopes are compared in float64. Each takes two answers, and its noise does not grow.
    noise = max(float(measured.noise), np.finfo(float).eps * measured.spread)
    return ~(changes < 2 * NOISE_BOUND * noise / min(measured.scale, sizes[0]))
