"""The heads on a subspace just large enough to show their ranks, and their rotary positions."""

import functools
import math
from collections.abc import Callable

import numpy as np

from jax_extract.model.positions import turned
from jax_extract.recovery.unmixing import columns, rotation
from jax_extract.recovery.unmixing.carriers import carriers
from jax_extract.recovery.unmixing.columns import Centres, Core
from jax_extract.recovery.unmixing.effort import Reading, goal_for, refined
from jax_extract.recovery.unmixing.packing import Packing
from jax_extract.recovery.unmixing.rank import rank_of
from jax_extract.recovery.unmixing.regression import Fit, regress
from jax_extract.recovery.unmixing.rotation import Matrices, Rotation
from jax_extract.recovery.unmixing.weights import Logs

_ROOM, _LEAST_ROOM = 1.5, 1.2
"""The subspace's size as a multiple of the rank: what is sought, and what will do. The core's error
reaches the whole matrix multiplied by rank/(size − rank)."""

_NEAR_SLOTS = 8
"""With rotary positions each slot has a matrix of its own. More would cost time and save nothing."""

_STRIDE = 6
"""From one distance to the next. R's error grows by this, and must stay small beside a turn."""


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
        whole, spare = (0, 0), (0, rank % 2)
        keys, queries = (
            np.pad(keys[..., :rank], (whole, whole, spare)),
            np.pad(queries[:, :rank], (whole, spare, whole)),
        )
        return Core(keys, queries, np.zeros((len(keys), keys.shape[2] // 2)), errors)

    return factored(
        _refined(packing, functools.partial(columns.read_alike, packing, size), factored)
    )


def _read_turning(packing: Packing, size: int, reach: int) -> Core:
    """Near distances, and then ever farther ones until the rest can be inferred."""
    near = packing._replace(distances=packing.distances[:_NEAR_SLOTS])
    sphere, distances = packing.reader.sphere, near.distances

    def of_head(reading: Reading, h: int) -> Matrices:
        return Matrices(distances, reading.value[h], reading.variance[h].ravel())

    def started(reading: Reading) -> Core:
        heads = [rotation.realised(of_head(reading, h)) for h in range(len(reading.value))]
        return _stacked(heads, np.sum(1 / reading.variance, axis=(1, 2, 3)) ** -0.5)

    reading = _refined(near, functools.partial(columns.read_apart, near, size), started)
    core = started(reading)
    while True:
        found = [of_head(reading, h) for h in range(len(core.keys))]
        heads = [rotation.fitted(_head(core, h), each) for h, each in enumerate(found)]
        core = _stacked(heads, [_error(*each, reach) for each in zip(heads, found, strict=True)])
        last = min(_STRIDE * distances[-1], reach - 1)
        slots = np.arange(max(last - packing.slots, packing.distances[0] - 1), last) + 1
        enough = relative_errors(core, len(sphere.basis)).max() <= goal_for(sphere.problem)
        if enough or slots.mean() <= distances[-1] + 1:
            return core
        far = _read_far(packing._replace(distances=slots), core)
        reading = Reading(
            *(np.append(a, b[:, None], axis=1) for a, b in zip(reading, far, strict=True))
        )
        distances = np.append(distances, slots[len(slots) // 2])


def _refined(
    packing: Packing,
    read: Callable[[float, Centres], Reading],
    as_core: Callable[[Reading], Core],
    known: Core | None = None,
) -> Reading:
    """Once anything is known of the heads, tokens ride on carriers."""
    sphere = packing.reader.sphere

    def carried(effort: float, so_far: Reading | None) -> Reading:
        if (core := as_core(so_far) if so_far else known) is None:
            return read(effort, lambda q: (q[:, None], packing.sine))
        return read(effort, lambda q: carriers(packing, core, q)[:2])

    def error(reading: Reading) -> float:
        return relative_errors(as_core(reading), len(sphere.basis)).max()

    return refined(sphere.problem, carried, error)


def _read_far(packing: Packing, core: Core) -> Reading:
    """S at the middle slot's distance. R is known well enough to bridge the few steps to the rest."""
    (heads, size, rank), slots = core.keys.shape, packing.slots
    offsets = (packing.distances - packing.distances[slots // 2])[:, None]
    gram = core.keys.swapaxes(1, 2) @ core.keys

    def fit(x: np.ndarray, logs: Logs) -> Fit:
        keys = (x.reshape(len(x), 1, -1, size) @ core.keys).reshape(len(x), heads, -1, slots, rank)
        features = columns.with_slots(turned(keys, -offsets * core.angles[:, None, None]))
        by_head = (each.swapaxes(1, 2).reshape(len(x) * heads, 1, -1) for each in logs)
        found = regress(np.concatenate(features), *by_head, np.tile(gram, (len(x), 1, 1)))
        return Fit(*(each.reshape(len(x), heads, *each.shape[2:]) for each in found))

    read = functools.partial(columns.read_columns, packing, size, rank / slots + 1, fit, False)
    found = _refined(
        packing, read, lambda far: core._replace(errors=far.variance.ravel() ** 0.5), core
    )
    return found._replace(value=core.keys @ found.value)


def _error(head: Rotation, found: Matrices, reach: int) -> float:
    """At the worst distance, at which slow pairs err as a straight line through the matrices does."""
    weights = 1 / found.variances
    centre = np.average(found.distances, weights=weights)
    lever = (reach - 1 - centre) ** 2 / (weights @ (found.distances - centre) ** 2)
    rank, size = 2 * len(head.angles), len(head.keys)
    missed = np.sum(head.residuals(found) ** 2, axis=(1, 2)) - found.variances
    return float(
        np.sqrt(1 / weights.sum() + lever * min(rank / size, 1) ** 2 + max(missed.max(), 0))
    )


def _stacked(heads: list[Rotation], errors: object) -> Core:
    rank, size = 2 * max(1, *(len(head.angles) for head in heads)), len(heads[0].keys)
    shapes = (size, rank), (rank, size + 1), (rank // 2,)
    core = Core(*(np.zeros((len(heads), *shape)) for shape in shapes), errors=np.array(errors))
    for h, (keys, queries, angles) in enumerate(heads):
        core.keys[h, :, : len(queries)], core.queries[h, : len(queries)] = keys, queries
        core.angles[h, : len(angles)] = angles
    return core


def _head(core: Core, h: int) -> Rotation:
    pairs = -(-core.ranks[h] // 2)
    return Rotation(
        core.keys[h, :, : 2 * pairs], core.queries[h, : 2 * pairs], core.angles[h, :pairs]
    )
