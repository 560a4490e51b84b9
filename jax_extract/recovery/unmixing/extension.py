"""From the core to every direction, at a little over `rank` scores for each.

With q in the core's subspace, z = Q·(q, 1) is known, and the scores of tokens along a new direction
e give e·K. With tokens in the subspace their keys are known, and their scores give z for a new q.
"""

import functools

import numpy as np
from jaxtyping import Float

from jax_extract.model.formula import Factored
from jax_extract.model.positions import turned
from jax_extract.recovery.significance import TINY
from jax_extract.recovery.unmixing.columns import Core, affine, spread_out, with_slots
from jax_extract.recovery.unmixing.core import relative_errors
from jax_extract.recovery.unmixing.effort import Reading, refined, samples
from jax_extract.recovery.unmixing.packing import Packing
from jax_extract.recovery.unmixing.regression import Fit, excess, regress
from jax_extract.recovery.unmixing.sphere import blocks
from jax_extract.recovery.unmixing.weights import Logs

_MIRRORED = 3
"""Packs that are asked again with their steps reversed, for each q. The mean of a pair is the
constant of its scores, and three pairs add only a sixth to the variance of a score."""

_DISTANCES_AVERAGED = 8
"""An error that near distances hide can show at others, so errors are averaged over this many."""


def extend(packing: Packing, core: Core, reach: int) -> tuple[Factored, Float[np.ndarray, " heads"]]:
    """The scoring of unit tokens, and each head's error relative to its yardstick."""
    sphere, size = packing.reader.sphere, core.size
    basis, dimensions = sphere.basis, len(sphere.basis)
    keys, linear, bias = core.keys, core.queries[..., :-1] * size**0.5, core.queries[..., -1:]
    errors = relative_errors(core, dimensions)
    if size < dimensions:
        # The core's factors stand in for the whole ones, and hide errors along their weak sides.
        scale = size**2 / np.maximum(size - core.ranks, 1) / dimensions / core.yardsticks**2

        def error(reading: Reading) -> np.ndarray:
            return np.sqrt(scale * reading.variance.sum(axis=(1, 2)))

        new_keys, new_queries = (
            refined(
                sphere.problem,
                functools.partial(read, packing.during(stage), core, reach),
                lambda reading: error(reading).max(),
            )
            for stage, read in (("keys", _read_keys), ("queries", _read_queries))
        )
        keys = np.append(keys, new_keys.value, axis=1)
        linear = np.append(linear, new_queries.value.swapaxes(1, 2), axis=2)
        errors = np.linalg.norm([errors, error(new_keys), error(new_queries)], axis=0)
    return Factored(basis.T @ keys, np.append(linear @ basis, bias, axis=2)), errors


def _read_keys(packing: Packing, core: Core, reach: int, effort: float) -> Reading:
    """e·K for each direction e beyond the core. Directions take turns at the slots."""
    sphere, slots, (heads, size, rank) = packing.reader.sphere, packing.slots, core.keys.shape
    rng, inside, outside = sphere.rng, sphere.basis[:size], sphere.basis[size:]
    groups, count = -(-len(outside) // slots), samples(rank, effort)
    mirrored = min(_MIRRORED, groups)
    sphere.view.require(count * (groups + mirrored))
    q, signs = spread_out(rng, size, count), rng.choice([-1.0, 1.0], (count, groups, slots))
    members = np.arange(groups * slots).reshape(groups, slots) % len(outside)
    occupants = (np.arange(slots) + np.arange(count)[:, None]) % slots
    parts = []
    for part in blocks(count, (groups + mirrored) * slots * sphere.view.width):
        steps = packing.sine * signs[part, ..., None] * outside[members[:, occupants[part]].swapaxes(0, 1)]
        steps, last = np.append(steps, -steps[:, :mirrored], axis=1), (q[part] @ inside)[:, None]
        parts.append(packing.scores(steps + (1 - packing.sine**2) ** 0.5 * last[:, None], last))
    value, variance = _less_constants(Logs(*map(np.concatenate, zip(*parts, strict=True))), mirrored)

    # One set of features for each head and each member of a group, whose slot varies with q.
    places = np.argsort(occupants, axis=1)
    z = (affine(q) @ core.queries.swapaxes(1, 2))[:, None]
    features = packing.sine * turned(z, packing.distances[places.T, None] * core.angles[:, None, None])
    by_member = (
        np.take_along_axis(each, places[:, None, None], axis=3).transpose(2, 3, 1, 0)
        for each in (value * signs[:, :, None], variance)
    )
    metric = _averaged(core.queries.swapaxes(1, 2), core.angles, reach).repeat(slots, axis=0)
    found = regress(*(a.reshape(heads * slots, *a.shape[2:]) for a in (features, *by_member)), metric)

    def by_direction(array: np.ndarray) -> np.ndarray:
        array = array.reshape(heads, slots, groups, *array.shape[2:]).swapaxes(1, 2)
        return array.reshape(heads, groups * slots, *array.shape[3:])[:, : len(outside)]

    return _as_reading(Fit(*map(by_direction, found)))


def _less_constants(logs: Logs, mirrored: int) -> Logs:
    """From scores [q, packs, heads, slots] whose last packs mirror the first."""
    (value, variance), first, last = logs, np.s_[:, :mirrored], np.s_[:, -mirrored:]
    weights = 4 / (variance[first] + variance[last])
    total = weights.sum(axis=1, keepdims=True)
    constants = np.sum(weights * (value[first] + value[last]) / 2, 1, keepdims=True) / (total + TINY)
    unknown = np.where(total > 0, 1 / (total + TINY), np.inf)
    return Logs(value[:, :-mirrored] - constants, variance[:, :-mirrored] + unknown)


def _read_queries(packing: Packing, core: Core, reach: int, effort: float) -> Reading:
    """Q·q for each direction q beyond the core."""
    sphere, slots, (heads, size, rank) = packing.reader.sphere, packing.slots, core.keys.shape
    rng, inside, outside = sphere.rng, sphere.basis[:size], sphere.basis[size:]
    packs = -(-samples(rank, effort) // slots) + 1
    sphere.view.require(packs * len(outside))
    steps = packing.sine * spread_out(rng, size, packs, slots)
    signs, sent, parts = rng.choice([-1.0, 1.0], (len(outside), 1)), steps @ inside, []
    for part in blocks(len(outside), packs * slots * sphere.view.width):
        last = (signs[part] * outside[part])[:, None]
        parts.append(packing.scores(sent + (1 - packing.sine**2) ** 0.5 * last[:, None], last))
    logs = (np.concatenate(each).transpose(2, 0, 1, 3) for each in zip(*parts, strict=True))

    phases = -packing.distances[:, None] * core.angles[:, None, None]
    features = with_slots(turned(steps @ core.keys[:, None], phases))
    metric = _averaged(core.keys, -core.angles, reach) / size
    found = regress(features, *(each.reshape(heads, len(outside), -1) for each in logs), metric)
    return _as_reading(found._replace(solution=signs * (found.solution - core.queries[:, None, :, -1])))


def _averaged(factor: np.ndarray, angles: np.ndarray, reach: int) -> np.ndarray:
    """The Gram matrix of each head's factor [rows, rank], as it turns over the distances."""
    distances = np.geomspace(1, reach, _DISTANCES_AVERAGED)[:, None, None, None]
    every = turned(factor, distances * angles[:, None])
    return np.mean(every.swapaxes(2, 3) @ every, axis=0)


def _as_reading(found: Fit) -> Reading:
    variance = found.variance * excess(found.misfit, found.freedom, axis=1)[:, None]
    return Reading(found.solution, variance[..., None])
