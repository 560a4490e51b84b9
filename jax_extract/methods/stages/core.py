"""The heads on a subspace just large enough to show their ranks, and their rotary positions."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from jax_extract.methods.stages import columns, rotation
from jax_extract.methods.stages.columns import Core
from jax_extract.methods.stages.effort import FOR_VECTORS, Reading, goal_for, refined
from jax_extract.methods.stages.packing import Packing
from jax_extract.methods.stages.partial import with_fewest_turning
from jax_extract.methods.stages.rank import rank_of
from jax_extract.methods.stages.rotation import Matrices, Rotation
from jax_extract.model.formula import Factored, in_pairs
from jax_extract.numerics.arithmetic import joined
from jax_extract.numerics.significance import NOISE_BOUND, NOISE_MARGIN

_LEAST_ROOM = 1.2
"""A subspace that turns out to be only this many times the rank will still do."""

_FEW = 4
"""Matrices. The fit to a pack's worth of them needs no settling."""

_MIDDLE = 60
"""The farthest distance at which near readings of a rough rotation can still level tokens."""


def read_core(packing: Packing, rotary: bool, reach: int) -> Core:
    """Start from the rank of the values, which is nearly always that of the scores too."""
    dimensions, rank = len(packing.reader.sphere.basis), packing.reader.ranks.max()
    while True:
        size = packing.reader.sphere.plan.core_size(rank)
        # What is left over must fill a pack, and be worth a stage of its own.
        size = size if size + max(packing.slots, rank // 2) <= dimensions else dimensions
        core = _read_turning(packing, size, reach) if rotary else _read_still(packing, size)
        if size == dimensions or _LEAST_ROOM * core.ranks.max() + 2 <= size:
            return core
        rank = size


def growth(core: Core, dimensions: int) -> np.ndarray:
    """The factor by which each head's relative error grows on its way to the whole matrix."""
    size, ranks = core.size, core.ranks
    return np.hypot(1, ranks / np.maximum(size - ranks, 1) * (1 - size / dimensions))


def relative_errors(core: Core, dimensions: int) -> np.ndarray:
    return core.errors / core.reference_sizes * growth(core, dimensions)


def lasting_errors(core: Core, packing: Packing) -> np.ndarray:
    """The relative errors that the polish cannot mend, since it changes no angle and no rank.

    A head whose scores have the rank of its values is taken to have no more under the noise.
    """
    if not packing.polishes:
        return relative_errors(core, len(packing.reader.sphere.basis))
    doubtful = core.angles.any() | (core.ranks < packing.reader.ranks)
    return doubtful * core.errors / core.reference_sizes


def _read_still(packing: Packing, size: int) -> Core:
    goal = goal_for(packing.reader.sphere.problem)

    def factored(reading: Reading) -> Core:
        noise = reading.variance.ravel() ** 0.5
        left, strengths, right = np.linalg.svd(reading.value[:, 0], full_matrices=False)
        seen = np.array([rank_of(*e, (size, size)) for e in zip(strengths, noise, strict=True)])
        # What such noise may hide would matter, so the polish is given room to find it.
        rough = (seen > 0) & (noise > goal * np.linalg.norm(strengths, axis=1))
        ranks = np.maximum(seen, rough * np.minimum(packing.reader.ranks, size))
        kept = np.arange(size) < ranks[:, None]
        errors = np.maximum(noise, np.linalg.norm(strengths * ~kept, axis=1))
        rank = max(*ranks, 1)
        keys, queries = left * kept[:, None], (strengths * kept)[..., None] * right
        keys, queries = in_pairs(Factored(keys[..., :rank], queries[:, :rank]))
        return Core(keys, queries, np.zeros((len(keys), keys.shape[2] // 2)), errors)

    def read(effort: float, known: Core | None) -> Reading:
        distances = packing.distances[0] + np.arange(packing.most)
        slots = columns.levelled_slots(packing, known, distances) if known else packing.slots
        packed = packing._replace(distances=distances[:slots])
        return columns.read_alike(packed, size, effort, known)

    return _refined(packing, read, factored)


def _read_turning(packing: Packing, size: int, reach: int) -> Core:
    """Near distances, and then ever wider strides, until the farthest is settled."""
    first, dimensions = packing.distances[0], len(packing.reader.sphere.basis)
    plan, heads = packing.reader.sphere.plan, list[Rotation]()
    found: list[list[Matrices]] = []
    if packing.reader.ranks.max() >= size:  # No two matrices hold so many pairs.
        plan = FOR_VECTORS

    def rung(distances: np.ndarray, known: Core | None, ahead: int | None) -> Core:
        """Read until the goal is met, or until tokens can be levelled so far `ahead`."""
        starts, before = heads[:], found[:]

        def read(effort: float, known: Core | None) -> Reading:
            slots = columns.levelled_slots(packing, known, distances) if known else packing.slots
            sets = np.array_split(distances, -(-len(distances) // slots))
            packings = (packing._replace(distances=each) for each in sets)
            return joined([columns.read_apart(p, size, effort, known) for p in packings], axis=1)

        def as_core(reading: Reading) -> Core:
            found[:] = [*before, list(map(_in_sight, _by_head(distances, reading)))]
            by_head = list(zip(*found, strict=True))
            heads[:] = itertools.starmap(_best_fit, itertools.zip_longest(by_head, starts))
            return _stacked(heads, list(map(joined, by_head)), ahead or reach)

        return _refined(packing, read, as_core, known, rough=bool(ahead))

    def strided(length: int) -> np.ndarray:
        stride = rotation.best_stride(heads, max((length - 1 - first) // (plan.strides - 1), 1))
        # A pack has room for the first again. Otherwise the near reading of it must do.
        return np.arange(first, length, stride)[packing.slots == 1 : plan.strides]

    middle = min(_MIDDLE, reach)
    rung(np.arange(first, min(first + plan.near, reach)), None, middle)
    core = _stacked(heads, found[0], reach)
    if relative_errors(core, dimensions).max() > goal_for(packing.reader.sphere.problem):
        if middle < reach and _roughness(core) > 1:
            core = rung(strided(middle), core, reach)
        rung(strided(reach), core, None)
    every = [joined(readings) for readings in zip(*found, strict=True)]
    return _stacked(list(map(with_fewest_turning, heads, every)), every, reach)


def _best_fit(readings: Sequence[Matrices], start: Rotation | None) -> Rotation:
    """To all of one head's readings, from the last fit or from the widest stride."""
    (near, *_), far, every = readings, readings[-1], joined(readings)
    if len(far.distances) and far.distances[0] != near.distances[0]:
        far = joined([Matrices(*(each[:1] for each in near)), far])
    starts = [start or rotation.realised(near)]
    starts += [rotation.realised_far(far, near)] if start and len(far.values) > 1 else []
    if start and len(far.values) == len(near.values) == 2:
        further = rotation.one_further(far, near, len(start.queries))
        starts += [rotation.realised_far(further, near)]
        starts += map(rotation.realiased, starts[1:], [starts[0]] * 2, (far, further))
    fits = (rotation.fitted(each, every) for each in starts)
    best = min(fits, key=lambda head: head.misfit(every))
    return rotation.settled(best, every) if len(every.distances) <= _FEW else best


def _in_sight(far: Matrices) -> Matrices:
    """Those before a bias that falls with distance has raised their noise tenfold."""
    faded = np.append(far.variances > NOISE_BOUND**2 * far.variances[:2].max(), True).argmax()
    return Matrices(*(each[:faded] for each in far))


def _by_head(distances: np.ndarray, reading: Reading) -> list[Matrices]:
    return [Matrices(distances, value, each.ravel()) for value, each in zip(*reading, strict=True)]


def _refined(
    packing: Packing,
    read: Callable[[float, Core | None], Reading],
    as_core: Callable[[Reading], Core],
    core: Core | None = None,
    rough: bool = False,
) -> Core:
    """Each reading starts from the core that those before it gave."""

    def error(reading: Reading) -> float:
        nonlocal core
        core = as_core(reading)
        return _roughness(core) if rough else lasting_errors(core, packing).max()

    sphere, goal = packing.reader.sphere, 1.0 if rough else None
    refined(sphere.problem, sphere.plan, lambda effort: read(effort, core), error, goal)
    assert core
    return core


def _roughness(core: Core) -> float:
    """The largest error of a score. Up to 1, levelled tokens stay level."""
    return float(core.errors.max() / core.size**0.5)


def _error(head: Rotation, found: Matrices, reach: int) -> float:
    """At the worst distance, where slow pairs err as a straight line through the matrices does."""
    weights = 1 / found.variances
    centre = np.average(found.distances, weights=weights)
    lever = (reach - 1 - centre) ** 2 / (weights @ (found.distances - centre) ** 2)
    rank, size = 2 * len(head.angles), len(head.keys)
    missed = np.sum(head.residuals(found) ** 2, axis=(1, 2)) - NOISE_MARGIN * found.variances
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
