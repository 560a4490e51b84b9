"""The heads on a subspace just large enough to show their ranks, and their rotary positions."""

import math
from collections.abc import Callable

import numpy as np

from jax_extract.arithmetic import joined
from jax_extract.model.formula import Factored, in_pairs
from jax_extract.recovery.significance import NOISE_DOUBT, SLACK
from jax_extract.recovery.unmixing import columns, rotation
from jax_extract.recovery.unmixing.carriers import carriers
from jax_extract.recovery.unmixing.columns import Centres, Core
from jax_extract.recovery.unmixing.effort import Reading, goal_for, refined
from jax_extract.recovery.unmixing.packing import Packing
from jax_extract.recovery.unmixing.rank import rank_of
from jax_extract.recovery.unmixing.rotation import Matrices, Rotation

_ROOM, _LEAST_ROOM = 1.5, 1.2
"""The subspace's size as a multiple of the rank: what is sought, and what will do. The core's error
reaches the whole matrix multiplied by rank/(size − rank)."""

_NEAR_SLOTS = 8
"""With rotary positions each slot has a matrix of its own. More would only cost time."""

_STRIDES = 15
"""Far distances that are read. On SmolLM2's heads, 8 left pairs mixed up, 12 served, and 15 still
fit in one pack."""


def read_core(packing: Packing, rotary: bool, reach: int) -> Core:
    """Start from the rank of the values, which is nearly always that of the scores too."""
    dimensions, rank = len(packing.reader.sphere.basis), packing.reader.ranks.max()
    while True:
        size = core_size(rank)
        # What is left over must fill a pack, and be worth a stage of its own.
        size = size if size + max(packing.slots, rank // 2) <= dimensions else dimensions
        core = _read_turning(packing, size, reach) if rotary else _read_still(packing, size)
        if size == dimensions or _LEAST_ROOM * core.ranks.max() + 2 <= size:
            return core
        rank = size


def core_size(rank: int) -> int:
    return math.ceil(_ROOM * rank) + 4


def growth(core: Core, dimensions: int) -> np.ndarray:
    """The factor by which each head's relative error grows on its way to the whole matrix."""
    size, ranks = core.size, core.ranks
    return np.hypot(1, ranks / np.maximum(size - ranks, 1) * (1 - size / dimensions))


def relative_errors(core: Core, dimensions: int) -> np.ndarray:
    return core.errors / core.yardsticks * growth(core, dimensions)


def _read_still(packing: Packing, size: int) -> Core:
    def factored(reading: Reading) -> Core:
        noise = reading.variance.ravel() ** 0.5
        left, strengths, right = np.linalg.svd(reading.value[:, 0], full_matrices=False)
        ranks = [rank_of(*each, (size, size)) for each in zip(strengths, noise, strict=True)]
        kept = np.arange(size) < np.array(ranks)[:, None]
        errors = np.maximum(noise, np.linalg.norm(strengths * ~kept, axis=1))
        rank = max(*ranks, 1)
        keys, queries = left * kept[:, None], (strengths * kept)[..., None] * right
        keys, queries = in_pairs(Factored(keys[..., :rank], queries[:, :rank]))
        return Core(keys, queries, np.zeros((len(keys), keys.shape[2] // 2)), errors)

    def read(effort: float, centres: Callable[[Packing], Centres]) -> Reading:
        return columns.read_alike(packing, size, effort, centres(packing))

    return _refined(packing, read, factored)


def _read_turning(packing: Packing, size: int, reach: int) -> Core:
    """Near distances, and then strided ones if those do not settle the far ones."""
    sphere, first = packing.reader.sphere, packing.distances[0]
    near = packing._replace(distances=packing.distances[:_NEAR_SLOTS])
    reading = columns.read_apart(near, size, 1, lambda q: (q[:, None], packing.sine))
    close = _by_head(near.distances, reading)
    starts = [rotation.fitted(rotation.realised(each), each) for each in close]
    core = _stacked(starts, close, reach)
    if relative_errors(core, len(sphere.basis)).max() <= goal_for(sphere.problem):
        return core

    stride = rotation.best_stride(starts, max((reach - 1 - first) // (_STRIDES - 1), 1))
    distances = np.arange(first, reach, stride)[:_STRIDES]

    def read(effort: float, centres: Callable[[Packing], Centres]) -> Reading:
        sets = np.array_split(distances, -(-len(distances) // packing.slots))
        packings = [packing._replace(distances=each) for each in sets]
        parts = [columns.read_apart(each, size, effort, centres(each)) for each in packings]
        return joined(parts, axis=1)

    def as_core(reading: Reading) -> Core:
        far = list(map(_in_sight, _by_head(distances, reading)))
        heads = [_from_both(*each) for each in zip(starts, close, far, strict=True)]
        return _stacked(heads, list(map(joined, zip(close, far, strict=True))), reach)

    return _refined(packing, read, as_core, core)


def _from_both(start: Rotation, near: Matrices, far: Matrices) -> Rotation:
    both = joined([near, far])
    starts = [start, *([rotation.realised_far(far, near)] if len(far.values) > 1 else [])]
    return min((rotation.fitted(each, both) for each in starts), key=lambda head: head.misfit(both))


def _in_sight(far: Matrices) -> Matrices:
    """Those before a bias that falls with distance has raised their noise tenfold."""
    faded = np.append(far.variances > SLACK**2 * far.variances[:2].max(), True).argmax()
    return Matrices(*(each[:faded] for each in far))


def _by_head(distances: np.ndarray, reading: Reading) -> list[Matrices]:
    return [Matrices(distances, value, each.ravel()) for value, each in zip(*reading, strict=True)]


def _refined(
    packing: Packing,
    read: Callable[[float, Callable[[Packing], Centres]], Reading],
    as_core: Callable[[Reading], Core],
    core: Core | None = None,
) -> Core:
    """Once anything is known of the heads, tokens ride on carriers."""
    sphere = packing.reader.sphere

    def centres(packing: Packing) -> Centres:
        if (known := core) is None:
            return lambda q: (q[:, None], packing.sine)
        return lambda q: carriers(packing, known, q)[:2]

    def error(reading: Reading) -> float:
        nonlocal core
        core = as_core(reading)
        return relative_errors(core, len(sphere.basis)).max()

    refined(sphere.problem, lambda effort: read(effort, centres), error)
    assert core
    return core


def _error(head: Rotation, found: Matrices, reach: int) -> float:
    """At the worst distance, where slow pairs err as a straight line through the matrices does."""
    weights = 1 / found.variances
    centre = np.average(found.distances, weights=weights)
    lever = (reach - 1 - centre) ** 2 / (weights @ (found.distances - centre) ** 2)
    rank, size = 2 * len(head.angles), len(head.keys)
    missed = np.sum(head.residuals(found) ** 2, axis=(1, 2)) - NOISE_DOUBT * found.variances
    return float(
        np.sqrt(1 / weights.sum() + lever * min(rank / size, 1) ** 2 + max(missed.max(), 0))
    )


def _stacked(heads: list[Rotation], found: list[Matrices], reach: int) -> Core:
    errors = [_error(*each, reach) for each in zip(heads, found, strict=True)]
    rank, size = 2 * max(1, *(len(head.angles) for head in heads)), len(heads[0].keys)
    shapes = (size, rank), (rank, size + 1), (rank // 2,)
    core = Core._make([*(np.zeros((len(heads), *shape)) for shape in shapes), np.array(errors)])
    for h, (keys, queries, angles) in enumerate(heads):
        core.keys[h, :, : len(queries)], core.queries[h, : len(queries)] = keys, queries
        core.angles[h, : len(angles)] = angles
    return core
