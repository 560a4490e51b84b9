"""Whole interpolation trials in floating point, as one pure function."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jax_extract.common import limits
from jax_extract.methods.interpolation import float_path
from jax_extract.methods.interpolation.matching import IMPOSSIBLE, assign
from jax_extract.methods.interpolation.schedule import Schedule
from jax_extract.numerics import devices

_ENTRIES_AT_ONCE = 2**16


class Trials(NamedTuple):
    """Each trial's outcome. Heads are in the target's order, and a breakdown has infinite error."""

    W: Float[Array, "*trials heads width width"]
    v: Float[Array, "*trials heads width"]
    error: Float[Array, "*trials"]
    ok: Bool[Array, "*trials"]
    margin: Float[Array, "*trials"]


def interpolation_trials(
    W: Float[Array, "*trials heads width width"],
    v: Float[Array, "*trials heads width"],
    seeds: Any,
    *,
    scale: Any = 0.75,
    noise: Any = 0.0,
    tolerance: Any = 1e-2,
    direct_baselines: bool = False,
) -> Trials:
    """Run the paper's method against known targets: queries, decoding, matching, assembly, error.

    The function is pure, so it can go under your own `jit` and `vmap`. Stacked trials are
    vectorised and sharded over the devices. There is no final check: `ok` says whether the true
    error is within `tolerance`.

    Args:
        W: The targets' score matrices. The black box computes in their dtype.
        v: Their value vectors. Heads must be canonical: distinct W, and no zero v.
        seeds: A whole number, or a JAX key, for each trial.
        scale: The norm of the directions. The default suits N(0, 1) weights.
        noise: The deviation of Gaussian noise, relative to each answer.
        direct_baselines: As for `Interpolation`. It must be static under `jit`.

    Raises:
        ValueError: If x64 is off, since the inputs would already have been rounded.
    """
    if not jax.enable_x64.value:
        raise ValueError(
            "interpolation_trials needs x64: call it under `with jax.enable_x64(True):`"
        )
    W, v, seeds = jnp.asarray(W), jnp.asarray(v), jnp.asarray(seeds)
    if (
        W.ndim < 3
        or W.shape != (*v.shape, v.shape[-1])
        or seeds.shape != v.shape[:-2]
        or not W.size
    ):
        raise ValueError(
            "W, v and seeds must have shapes [trials, heads, width, width], [trials, heads, width] "
            f"and [trials], not {W.shape}, {v.shape} and {seeds.shape}"
        )
    if not jnp.issubdtype(W.dtype, jnp.floating):
        raise TypeError(f"W must hold floating-point numbers, not {W.dtype}")
    heads = limits.whole_number("heads", v.shape[-2], most=limits.MAX_HEADS)
    width = limits.whole_number("width", v.shape[-1], most=limits.MAX_WIDTH)
    schedule = Schedule(width, heads, direct_baselines=direct_baselines)
    with devices.full_precision():
        return run_trials(schedule, devices.current(), W, v, seeds, scale, noise, tolerance)


@functools.partial(jax.jit, static_argnames=("schedule", "in_use"))
def run_trials(
    schedule: Schedule,
    in_use: tuple[jax.Device, ...],
    W: Array,
    v: Array,
    seeds: Array,
    *settings: Array,
) -> Trials:
    """Trials run in groups that fit each device's cache or memory, one group after another."""
    count, share = seeds.size, -(-seeds.size // len(in_use))
    entries = _ENTRIES_AT_ONCE if in_use[0].platform == "cpu" else 2**10 * _ENTRIES_AT_ONCE
    groups = -(-share // max(1, entries // (schedule.queries * schedule.heads)))
    order = np.resize(np.arange(count), (groups, -(-share // groups) * len(in_use)))
    stacked = [array.reshape(count, *array.shape[seeds.ndim :])[order] for array in (W, v, seeds)]

    def run_group(group: list[Array]) -> Trials:
        if len(in_use) > 1:
            group = jax.lax.with_sharding_constraint(group, devices.sharding(in_use, split=True))
        return jax.vmap(lambda *target: _trial(schedule, *target, *settings))(*group)

    def unstack(array: Array) -> Array:
        return array.reshape(-1, *array.shape[2:])[:count].reshape(seeds.shape + array.shape[2:])

    return jax.tree.map(unstack, jax.lax.map(run_group, stacked))


def _trial(
    schedule: Schedule,
    W: Array,
    v: Array,
    seed: Array,
    scale: Array,
    noise: Array,
    tolerance: Array,
) -> Trials:
    is_key = jnp.issubdtype(seed.dtype, jax.dtypes.prng_key)
    keys = jax.random.split(seed if is_key else jax.random.key(seed), 3)
    basis_u, basis_q = scale * jax.random.orthogonal(keys[0], schedule.width, (2,))
    u, q = (each.astype(W.dtype) for each in schedule.with_bridges(basis_u, basis_q))
    rows, columns = schedule.indices()

    # The target's answers to [q+u, q, …, q], with the equal tokens' softmax terms gathered.
    scores = jnp.einsum("id,hde,je->ijh", u, W, q)[rows, columns]
    r = jnp.exp(scores)[:, None, :]
    shares = r / (r + np.array(schedule.copies, W.dtype)[:, None])
    baselines = q @ v.sum(axis=0).astype(W.dtype)
    answers = baselines[columns, None] + jnp.sum(
        shares * (u @ v.T.astype(W.dtype))[rows, None], axis=2
    )

    def observed(exact: Array, key: Array) -> Array:
        def noisy() -> Array:
            return exact * (1 + noise * jax.random.normal(key, exact.shape))

        return jax.lax.cond(noise > 0, noisy, lambda: exact.astype(float))

    answers, baselines = (
        observed(answers, keys[1]),
        observed(baselines[: schedule.baselines], keys[2]),
    )
    bases = (each[: schedule.width].astype(float) for each in (u, q))
    found = float_path.solve(schedule, schedule.heads, *bases, answers, baselines)

    sizes = jnp.linalg.norm(W.astype(float), axis=(1, 2))
    sizes = jnp.where(sizes > 0, sizes, jnp.where(sizes.max() > 0, sizes.max(), 1))
    costs = jnp.maximum(
        jnp.linalg.norm(found.W - W[:, None], axis=(2, 3)) / sizes[:, None],
        jnp.linalg.norm(found.v - v[:, None], axis=2) / jnp.linalg.norm(v, axis=1, keepdims=True),
    )
    costs = jnp.where(jnp.isnan(costs), jnp.inf, costs)
    order = assign(jnp.minimum(costs, IMPOSSIBLE))[0]
    error = jnp.take_along_axis(costs, order[:, None], axis=1).max()
    return Trials(found.W[order], found.v[order], error, error <= tolerance, found.margin)
