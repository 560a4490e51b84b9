"""The heads' value maps: count the heads, read their values mixed, and unmix them."""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jax_extract.common import limits
from jax_extract.methods.stages import bridge, spaces
from jax_extract.methods.stages.effort import MOST_EFFORT, NEAR_ENOUGH, goal_for
from jax_extract.methods.stages.mixture import Mixture, find_mixture
from jax_extract.methods.stages.rank import rank_of
from jax_extract.methods.stages.sphere import Sphere
from jax_extract.methods.stages.weights import WITNESSES, VectorReader
from jax_extract.model.formula import Factored
from jax_extract.numerics.kernels import mapped

_PASSES = 3
"""The first shows how the spaces' doubt turns into the heads' errors, and the next acts on it."""

_ROUGHEST = 0.2
"""A space with more doubt than this may have noise in place of its weakest head."""

_SMOOTH = 0.025
"""The doubt up to which the fewest samples find the mixture. Rougher spaces need more in
proportion: SmolLM2's two most alike heads, at a doubt of 0.13, were lost with the fewest and found
with five times as many."""

_ARRAYS = 6
"""Of the size of all value maps, at the peak: the spaces, the mixed and unmixed maps, and the
dense model of the final check with its squares."""


class Values(NamedTuple):
    """The M_h for unit tokens, in units of the noise, and the norm of each one's error.

    `leak` is the largest share of a map that is really some other head's.
    """

    maps: Factored
    errors: Float[np.ndarray, " heads"]
    leak: float

    @property
    def error(self) -> float:
        return float(np.max(self.errors / np.linalg.norm(self.maps.right, axis=(1, 2))))


def read_values(sphere: Sphere) -> Values:
    heads, contexts = spaces.count_heads(sphere := sphere.during("heads"))
    basis, count = sphere.basis, spaces.first_count(heads)
    limits.require_memory(_ARRAYS * 8 * heads * len(basis) * max(sphere.outputs, len(basis)))
    trial = basis[: min(bridge.LARGEST_GROUP, sphere.outputs // heads)]
    size = bridge.group_size(spaces.read_spaces(sphere, trial, contexts, heads, 2 * count), heads)

    sphere, directions = sphere.during("values"), bridge.grouped(basis, size)
    found = spaces.read_spaces(sphere, directions, contexts, heads, count)
    doubt, effort = _ROUGHEST, 1
    for _ in range(_PASSES):
        spaces.top_up(sphere, found, directions, contexts, heads, doubt)
        # Every group leans on the first direction, so it is asked as often as a whole group.
        first = spaces.read_spaces(
            sphere, basis[:1], contexts, heads, size * int(np.median(found.contexts))
        )
        mixed = bridge.carry(first, found, heads, size, len(basis))
        reader = VectorReader.of(sphere.during("unmixing"), Factored(None, basis.T @ mixed.values))
        typical = float(np.median(found.doubt(heads)))
        effort = max(effort, math.ceil(min(typical, _ROUGHEST) / _SMOOTH))
        shape = reader.covariances(sphere.draw(WITNESSES, 1)).mean(axis=0)
        values = _unmixed(sphere, mixed, find_mixture(reader, shape, contexts, effort))
        goal = goal_for(sphere.problem, values.error * spaces.best_doubt(found, heads) / typical, 1)
        if values.error <= NEAR_ENOUGH * goal:
            break
        doubt = min(NEAR_ENOUGH * typical * goal / values.error, _ROUGHEST)
        # The leaks shrink with the doubt too, and should end under half of the goal.
        effort = min(math.ceil(effort * (2 * values.leak / values.error) ** 2), MOST_EFFORT)
    return values


def _unmixed(sphere: Sphere, mixed: bridge.Mixed, mixture: Mixture) -> Values:
    """Each map at the rank that stands out of its noise."""
    maps = np.tensordot(mixture.matrix, mixed.values, axes=1)
    _, rows, columns = maps.shape
    left, strengths, right = mapped(
        _factored,
        (),
        [maps],
        flops=20 * rows * columns * min(rows, columns),
        entries=4 * maps[0].size,
    )
    noise = np.sqrt(np.vecdot(mixture.matrix @ mixed.covariance, mixture.matrix))
    sizes = np.linalg.norm(strengths, axis=1)
    leaks = np.sqrt(mixture.leaks @ sizes**2)
    doubts = zip(strengths, sphere.colour * np.hypot(noise, leaks), strict=True)
    ranks = np.maximum([rank_of(*each, (rows, columns)) for each in doubts], 2)
    kept, rank = np.arange(strengths.shape[1]) < ranks[:, None], ranks.max()
    share = ranks * (rows + columns - ranks) / (rows * columns)
    # What is dropped is noise, or else signal. Either way it bounds the error.
    dropped = np.linalg.norm(np.where(kept, 0, strengths), axis=1)
    errors = np.sqrt(
        share * noise**2 + np.maximum(dropped**2 - (1 - share) * noise**2, 0) + leaks**2
    )
    right = (strengths * kept)[:, :rank, None] * right[:, :rank]
    return Values(Factored(sphere.basis.T @ left[..., :rank], right), errors, max(leaks / sizes))


def _factored(_: Any, maps: Any) -> tuple[Any, ...]:
    return tuple(maps.__array_namespace__().linalg.svd(maps, full_matrices=False))
