"""From the core to every direction, at a little over `rank` scores for each.

With q in the core's subspace, z = Q·(q, 1) is known, and the scores of tokens along a new direction
e give e·K. With tokens in the subspace their keys are known, and their scores give z for a new q.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from jax_extract.methods.stages.belief import spread_gram
from jax_extract.methods.stages.carriers import carriers
from jax_extract.methods.stages.columns import Core, affine, spread_out, with_slots
from jax_extract.methods.stages.core import relative_errors
from jax_extract.methods.stages.effort import ROUGHEST_START, Reading, refined
from jax_extract.methods.stages.levelling import SPREAD
from jax_extract.methods.stages.packing import Packing
from jax_extract.methods.stages.reader import Logs
from jax_extract.methods.stages.sphere import blocks, tilted
from jax_extract.model.formula import Factored
from jax_extract.model.positions import turned
from jax_extract.numerics.arithmetic import joined
from jax_extract.numerics.regression import Fit, excess, regress_many
from jax_extract.numerics.significance import TINY

_MIRRORED = 3
"""Packs that are asked again with their steps reversed, for each q. The mean of a pair is the
constant of its scores, and three pairs add only a sixth to the variance of a score."""


def extend(
    packing: Packing, core: Core, reach: int
) -> tuple[Factored, Float[np.ndarray, " heads"]]:
    """The scoring of unit tokens, and each head's error relative to its yardstick."""
    sphere, size = packing.reader.sphere, core.size
    basis, dimensions = sphere.basis, len(sphere.basis)
    keys, linear, bias = core.keys, core.queries[..., :-1] * size**0.5, core.queries[..., -1:]
    errors = relative_errors(core, dimensions)
    if size < dimensions:
        # The core's factors stand in for the whole ones, and hide errors along their weak sides.
        scale = size**2 / np.maximum(size - core.ranks, 1) / dimensions / core.reference_sizes**2

        def error(reading: Reading) -> np.ndarray:
            return np.sqrt(scale * reading.variance.sum(axis=(1, 2)))

        def side(
            stage: str,
            read: Callable[[Packing, Core, int, float], Reading],
        ) -> Reading:
            def bounded(effort: float) -> Reading:
                """A direction that was lost in the noise is better taken as zero."""
                value, variance = read(packing.during(stage), core, reach, effort)
                whole = 1 / (dimensions * scale[:, None, None])
                return Reading(value * (variance < whole), np.minimum(variance, whole))

            goal = ROUGHEST_START if packing.polishes else None
            return refined(sphere.problem, sphere.plan, bounded, lambda r: np.max(error(r)), goal)

        new_keys = side("keys", _read_keys)
        new_queries = side("queries", _read_queries)
        errors = np.linalg.norm([errors, error(new_keys), error(new_queries)], axis=0)
        keys = np.append(keys, new_keys.value, axis=1)
        linear = np.append(linear, new_queries.value.swapaxes(1, 2), axis=2)
    return Factored(basis.T @ keys, np.append(linear @ basis, bias, axis=2)), errors


def _read_keys(packing: Packing, core: Core, reach: int, effort: float) -> Reading:
    """e·K for each direction e beyond the core. Directions take turns at the slots."""
    sphere, slots, (heads, size, rank) = packing.reader.sphere, packing.slots, core.keys.shape
    rng, inside, outside = sphere.rng, sphere.basis[:size], sphere.basis[size:]
    groups, count = -(-len(outside) // slots), sphere.plan.samples(rank, effort)
    mirrored = min(_MIRRORED, groups)
    sphere.view.require(count * (groups + mirrored))
    q = _telling(rng, core.queries[..., :-1], count)
    signs = rng.choice([-1.0, 1.0], (count, groups, slots))
    members = np.arange(groups * slots).reshape(groups, slots) % len(outside)
    occupants = (np.arange(slots) + np.arange(count)[:, None]) % slots
    centres, sine, _ = carriers(packing, core, q, rng.standard_normal((count, slots, size)))
    centres, parts = (1 - sine**2) ** 0.5 * centres, []
    for part in blocks(count, (groups + mirrored) * slots * sphere.view.width):
        steps = sine * signs[part, ..., None] * outside[members[:, occupants[part]].swapaxes(0, 1)]
        steps, last = np.append(steps, -steps[:, :mirrored], axis=1), (q[part] @ inside)[:, None]
        parts.append(packing.scores(steps + (centres[part] @ inside)[:, None], last))
    value, variance = _less_constants(joined(parts), mirrored)

    # One set of features for each head and each member of a group, whose slot varies with q.
    places = np.argsort(occupants, axis=1)
    z = (affine(q) @ core.queries.swapaxes(1, 2))[:, None]
    features = sine * turned(z, packing.distances[places.T, None] * core.angles[:, None, None])
    by_member = (
        np.take_along_axis(each, places[:, None, None], axis=3).transpose(2, 3, 1, 0)
        for each in (value * signs[:, :, None], variance)
    )
    metric = spread_gram(core.queries.swapaxes(1, 2), core.angles, reach).repeat(slots, axis=0)
    features, value, variance = (a.reshape(-1, *a.shape[2:]) for a in (features, *by_member))
    found = regress_many(features, value, variance, metric)

    def by_direction(array: np.ndarray) -> np.ndarray:
        array = array.reshape(heads, slots, groups, *array.shape[2:]).swapaxes(1, 2)
        return array.reshape(heads, groups * slots, *array.shape[3:])[:, : len(outside)]

    return _as_reading(Fit(*map(by_direction, found)))


def _less_constants(logs: Logs, mirrored: int) -> Logs:
    """From scores [q, packs, heads, slots] whose last packs mirror the first."""
    (value, variance), first, last = logs, np.s_[:, :mirrored], np.s_[:, -mirrored:]
    weights = 4 / (variance[first] + variance[last])
    total = weights.sum(axis=1, keepdims=True)
    means = (value[first] + value[last]) / 2
    constants = np.sum(weights * means, axis=1, keepdims=True) / (total + TINY)
    unknown = np.where(total > 0, 1 / (total + TINY), np.inf)
    return Logs(value[:, :-mirrored] - constants, variance[:, :-mirrored] + unknown)


def _read_queries(packing: Packing, core: Core, reach: int, effort: float) -> Reading:
    """Q·f for each direction f beyond the core, from q = cos·q₀ ± sin·f and x = a·q + step.

    Where heads are sharp, the steps are carriers for q₀ and only f's part of q moves the scores.
    """
    sphere, slots, (heads, size, rank) = packing.reader.sphere, packing.slots, core.keys.shape
    rng, inside, outside = sphere.rng, sphere.basis[:size], sphere.basis[size:]
    packs = -(-sphere.plan.samples(rank, effort) // slots) + 1
    sphere.view.require(packs * (len(outside) + 1))
    origin, steps = spread_out(rng, size, 1), _telling(rng, core.keys.mT, packs, slots)
    carried = carriers(packing, core, origin.repeat(packs, axis=0), steps, SPREAD)
    length = max(carried.sine, carried.step)
    sine = carried.step / length
    if sine < 1:
        steps = tilted(origin, carried.tokens, 1.0)
    signs = rng.choice([-1.0, 1.0], (len(outside), 1))
    cosine = (1 - sine**2) ** 0.5
    every = cosine * origin @ inside + sine * signs * outside
    every = np.append(origin @ inside, every, axis=0) if cosine else every
    sent, parts = length * steps @ inside, []
    for part in blocks(len(every), packs * slots * sphere.view.width):
        last = every[part, None]
        parts.append(packing.scores(sent + (1 - length**2) ** 0.5 * last[:, None], last))
    value, variance = (np.moveaxis(a, 2, 0).reshape(heads, len(every), -1) for a in joined(parts))
    if cosine:  # The scores of q₀ are taken from the answers, which know them better than the core.
        value = value[:, 1:] - cosine * value[:, :1]
        variance = variance[:, 1:] + cosine**2 * variance[:, :1]

    phases = -packing.distances[:, None] * core.angles[:, None, None]
    features = with_slots(carried.step * turned(steps @ core.keys[:, None], phases))
    metric = spread_gram(core.keys, -core.angles, reach) / size
    found = regress_many(features, value, variance, metric)
    of_bias = (1 - cosine) / sine * core.queries[:, None, :, -1]
    return _as_reading(found._replace(solution=signs * (found.solution - of_bias)))


def _telling(
    rng: np.random.Generator, factors: Float[np.ndarray, "heads rank size"], *shape: int
) -> Float[np.ndarray, "*shape size"]:
    """Unit vectors that are spread out. A lone head gets only directions that it sees."""
    heads, rank, size = factors.shape
    if heads > 1 or rank >= size:
        return spread_out(rng, size, *shape)
    return spread_out(rng, rank, *shape) @ np.linalg.svd(factors[0], full_matrices=False)[2]


def _as_reading(found: Fit) -> Reading:
    variance = found.variance * excess(found, axis=1)
    return Reading(found.solution, variance[..., None])
