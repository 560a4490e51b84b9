"""Where to read a head: on its own steps, and as far as possible from every other head's."""

import numpy as np

from jax_extract.recovery.isolation.maps import Map

_SIGN_PATTERNS = 48
_RANDOM_POINTS = 1024


def find_centre(own: Map, others: list[Map], rng: np.random.Generator) -> tuple[np.ndarray, float]:
    """A point q, and its distance from the nearest other step.

    With independent maps, least squares gives points at equal distances from all of them. With
    more heads than dimensions that fails, and the best of many random points serves.
    """
    width, unit = len(own.normal), own.normal / own.gain
    foot = -own.constant / own.gain * unit
    # Entries over 1 would drown w, and a larger q adds rounding to every score.
    radius = max(min(1.0, 1.5 / own.gain**0.5) * width**0.5, float(np.linalg.norm(foot)))
    if width == 1:
        return foot, min([radius, *(abs(float(other.distance(foot))) for other in others)])
    moves = rng.standard_normal((_RANDOM_POINTS if width < 4 * len(others) else 1, width))
    if others:
        # A weaker head needs more distance for the same saturation.
        needs = np.array([max(1.0, own.gain / other.gain) ** 0.5 for other in others])
        normals = np.array([other.normal / other.gain for other in others])
        normals -= np.outer(normals @ unit, unit)
        signs = rng.choice([-1.0, 1.0], (_SIGN_PATTERNS, len(others)))
        moves = np.concatenate([moves, (signs * needs) @ np.linalg.pinv(normals, 1e-3).T])
    moves -= np.outer(moves @ unit, unit)
    lengths = np.linalg.norm(moves, axis=1, keepdims=True)
    points = foot + moves * radius / np.maximum(lengths, 1e-9)
    if not others:
        return points[0], radius
    distances = abs(np.array([other.distance(points) for other in others]))
    best = np.argmax((distances / needs[:, None]).min(axis=0))
    return points[best], min(distances[:, best].min(), radius)
