"""A small space that holds every head's v.

For one q the shift of [x, q] is Σ_h σ(b_h·x + c_h)·v_h·(x − q), so its gradients in x lie in the
span of the b_h and the v_h. Each is taken at a point within the space found so far, since a point
outside it would bring its own direction in.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jax_extract.common.status import Failure, Status
from jax_extract.methods.by_value.section import Section, step_for
from jax_extract.methods.stages.sphere import tilted, unit
from jax_extract.numerics.significance import NOISE_BOUND, Z_USUAL

_PAIR = np.array([[1, 0]])
"""The places of [x, q], for tokens that are given as q and then x."""

_CANDIDATES, _GLIMPSES = 20, 3
"""Points for each gradient, which is taken where a few slopes show the most that is new."""

_MISSES = 2
"""Gradients in a row that are only noise, after which the space is taken to be whole."""

_NEAREST = 0.01
"""The least sine between x and q. In so few dimensions a sharp head's scores reach ±100."""

LEAST_LEFT = 4
"""Dimensions that must remain outside the space, for tokens there to move the heads' gates."""


class Enclosure(NamedTuple):
    """Attributes:
    outside: The sphere less the space, whose rows are its `hidden` ones.
    step: That of a central difference.
    """

    outside: Section
    step: float

    @property
    def rows(self) -> Float[np.ndarray, "size width"]:
        return self.outside.hidden


def enclose(sphere: Section) -> Enclosure:
    """Heads that one q leaves saturated still shift tokens outside the space, and get another."""
    step = step_for(sphere.typical_shift())
    while True:
        q = sphere.draw(_CANDIDATES)
        x = tilted(q, sphere.draw(_CANDIDATES), sphere.rng.uniform(0.1, 1, _CANDIDATES))
        shifts = abs(sphere.pair_shifts(x, q))
        loudest = np.argmax(shifts)
        # What the gradients' own errors let through is about as large as those errors.
        if len(sphere.hidden) and shifts[loudest] < Z_USUAL * NOISE_BOUND / step:
            return Enclosure(sphere, step)
        if (smaller := _closed(sphere, x[loudest], q[loudest], step)) is None:
            return Enclosure(sphere, step)
        sphere = smaller


def _closed(sphere: Section, x: np.ndarray, q: np.ndarray, step: float) -> Section | None:
    """Less this pair and all the gradients for its q. None if there are none."""
    rng, known, misses = sphere.rng, len(sphere.hidden), 0
    sphere = sphere.without(np.stack([q, x]))
    while misses < _MISSES:
        inside = sphere.hidden[known:]
        sines = _NEAREST ** rng.random(_CANDIDATES)
        points = tilted(q, rng.standard_normal((_CANDIDATES, len(inside))) @ inside, sines)
        pairs = np.stack(np.broadcast_arrays(q, np.append(points, [x], axis=0)), axis=1)
        glimpses = sphere.slopes(pairs, _PAIR, 1, sphere.draw(_GLIMPSES), step)
        pair = pairs[[np.argmax(np.linalg.norm(glimpses, axis=1))]]
        gradient = sphere.slopes(pair, _PAIR, 1, sphere.basis, step) @ sphere.basis
        # Along a true gradient the slope is its length. Along noise it is far less.
        again = sphere.slopes(pair, _PAIR, 1, unit(gradient), step).item()
        if not 2 * abs(again - np.linalg.norm(gradient)) < again:
            misses += 1
            continue
        _require_room(sphere)
        sphere, misses = sphere.without(gradient), 0
    return sphere if len(sphere.hidden) > known + 2 else None


def _require_room(sphere: Section) -> None:
    if len(sphere.basis) <= LEAST_LEFT:
        raise Failure(
            Status.TOO_MANY_HEADS,
            f"The answers depend on nearly all {sphere.view.width} directions of a token, and "
            "isolation by value needs two for each head and six to spare. There are too many "
            "heads for it, or something nonlinear follows the attention.",
        )
