"""Where to read a head: on its own steps, and as far as possible from every other head's."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jax_extract.methods.isolation.maps import Map
from jax_extract.numerics.significance import NOISE_BOUND

_SIGN_PATTERNS, _RANDOM_POINTS = 48, 1024
"""Candidates of each kind. They cost no query, and the best hardly improves beyond these."""

_CROWDED = 4
"""With fewer dimensions than this for each other head, random points may beat least squares."""

_TELLING = 1.5
"""The RMS score of two tokens at the centre's size. A larger q adds rounding to every score."""

_MOST_FAVOUR = 3
"""The most extra room that one head is given, since it is taken from all the others."""

_DEPENDENT = 1e-3
"""Singular values under this share would throw a least-squares point a thousand radii out."""


class Centre(NamedTuple):
    """A point q on a head's steps.

    Attributes:
        margin: Its distance from the nearest step of another head.
        clearance: How far it can move *along its own steps* before it meets another. For a close
            head that is far more than the margin, since their steps are nearly parallel.
    """

    q: Float[np.ndarray, " width"]
    margin: float
    clearance: float


def find_centre(
    own: Map, others: list[Map], rng: np.random.Generator, blind: np.ndarray | None = None
) -> Centre:
    """The best of several points. One that is to mend a head keeps off the plane `blind` too.

    With independent maps, least squares gives points at equal distances from all of them. With
    more heads than dimensions that fails, and the best of many random points serves.
    """
    width, unit = len(own.normal), own.normal / own.gain
    foot = -own.constant / own.gain * unit
    # Entries over 1 would drown w.
    radius = max(min(1.0, _TELLING / own.gain**0.5) * width**0.5, float(np.linalg.norm(foot)))
    moves = rng.standard_normal((_RANDOM_POINTS if width < _CROWDED * len(others) else 1, width))
    normals = np.array([other.normal / other.gain for other in others]).reshape(-1, width)
    normals -= np.outer(normals @ unit, unit)
    sines = np.maximum(np.linalg.norm(normals, axis=1), np.finfo(float).eps)
    # A weaker head needs more distance for the same saturation.
    needs = np.array([max(1.0, own.gain / other.gain) ** 0.5 for other in others])
    # So does one that is nearly parallel, or whose map is rough beside an even share of the radius.
    doubts = NOISE_BOUND * np.array([other.doubt(radius / width**0.5) for other in others])
    roughness = 2 * doubts * len(others) ** 0.5 / radius
    needs *= np.minimum(np.maximum(1 / sines, roughness), _MOST_FAVOUR)
    if others:
        signs = rng.choice([-1.0, 1.0], (_SIGN_PATTERNS, len(others)))
        inverse = np.linalg.pinv(normals / sines[:, None], _DEPENDENT)
        moves = np.concatenate([moves, (signs * needs) @ inverse.T])
    moves -= np.outer(moves @ unit, unit)
    lengths = np.linalg.norm(moves, axis=1, keepdims=True)
    points = foot + (width > 1) * moves * radius / np.maximum(lengths, np.finfo(float).eps)
    distances = abs(np.array([other.distance(points) for other in others])).reshape(-1, len(points))
    merits = (distances / (sines * needs)[:, None]).min(axis=0, initial=np.inf)
    if blind is not None:
        levers = abs(points @ blind[:-1] + blind[-1])
        merits[levers < np.median(levers)] = 0
    best = np.argmax(merits)
    margin, clearance = (np.min(distances[:, best] / each, initial=radius) for each in (1, sines))
    return Centre(points[best], margin, clearance)
