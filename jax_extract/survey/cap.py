"""The token size at which a black box starts to clip or to overflow.

The answer to one token is affine in it at any size, so the first size at which it bends is a cap.
"""

import math

import numpy as np

from jax_extract.numerics.arithmetic import norms, to_float
from jax_extract.numerics.significance import NOISE_BOUND, Z_RARE
from jax_extract.survey.survey import Survey

_DIRECTIONS = 4
"""Enough that one of them gets an answer of typical size."""

_GLANCE, _LOOK = 1e4, 2
"""The ratio between sizes, in seeing whether there is a cap and in finding where."""

_FINE = 2**0.25
"""The same, in telling the user where."""

_FURTHEST = 1e16
"""Times the natural size: beyond all of isolation's tokens but those at the ends of its lines."""


def find_cap(measured: Survey, rng: np.random.Generator) -> float:
    """A norm within which tokens are safe from clipping, or infinity."""
    view = measured.view
    directions = rng.standard_normal((_DIRECTIONS, 1, view.width))
    directions *= view.width**0.5 / np.linalg.norm(directions, axis=2, keepdims=True)

    def last_straight(ratio: float, top: float) -> tuple[float, float]:
        """The last size before the first bend, and the size of that bend or infinity."""
        sizes = np.geomspace(
            measured.scale, top, 1 + math.ceil(math.log(top / measured.scale, ratio))
        )
        X = np.multiply.outer(np.append(0, sizes), directions)
        bent = _is_bent(measured, X, sizes)
        if bent.any():  # A glitch, such as rare dropout, does not come again.
            bent &= _is_bent(measured, X, sizes)
        k = int(np.argmax(bent))
        return (sizes[k], sizes[k + 1]) if bent.any() else (top, math.inf)

    top = min(_FURTHEST * measured.scale, view.domain.room)
    if top <= measured.scale or (bend := last_straight(_GLANCE, top)[1]) == math.inf:
        return math.inf
    # A few directions understate the answer that an unlucky one gets.
    return last_straight(_LOOK, bend)[0] * view.width**0.5 / Z_RARE


def find_bend(measured: Survey, rng: np.random.Generator) -> float:
    """The norm, in the black box's own units, of the smallest token that shows the cap.

    `find_cap` stays well under that. An entry that is clipped shows first along its own axis.
    """
    view, root = measured.view, measured.view.width**0.5
    axes = np.eye(view.width)[rng.permutation(view.width)[:_DIRECTIONS]]
    rays = np.concatenate([axes, -axes, rng.standard_normal((2 * _DIRECTIONS, view.width))])
    rays *= root / np.linalg.norm(rays, axis=1, keepdims=True)
    start = min(measured.cap / root, measured.scale)
    sizes = start * _FINE ** np.arange(math.ceil(math.log(NOISE_BOUND**2 * root, _FINE)))
    sizes = sizes[sizes <= view.domain.room]
    bent = _is_bent(measured, np.multiply.outer(np.append(0, sizes), rays[:, None]), sizes)
    if not bent.any():
        return math.inf
    return sizes[np.argmax(bent)] * _FINE**0.5 * root * measured.own_cap / measured.cap


def _is_bent(measured: Survey, X: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Whether the slope changes from each size to the next. X holds zero, and then each size."""
    view = measured.view.but(may_overflow=True)
    answers = view.ask(X.reshape(-1, 1, view.width)).reshape(len(X), -1)
    slopes = to_float((answers[1:] - answers[0]) / sizes[:, None])
    bends = norms(np.diff(slopes, axis=0)) / slopes.shape[1] ** 0.5
    # A slope takes two answers, and its noise does not grow with its size.
    noise = max(float(measured.noise), _rounding(measured)) / min(measured.scale, sizes[0])
    return ~(bends < 2 * NOISE_BOUND * noise)


def _rounding(measured: Survey) -> float:
    """Of the slopes themselves, which are compared in float64."""
    return float(np.finfo(np.float64).eps) * measured.spread
