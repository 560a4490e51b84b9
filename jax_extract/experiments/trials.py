"""Whole interpolation trials in floating point, as one pure function.

The method asks only sequences [q + u, q, …, q] with m copies of q. The answer to one is

    q·Σ_h v_h + Σ_h (u·v_h) r_h / (r_h + m),    where r_h = exp(u·W_h q),

so a trial computes its target's answers straight from W and v, and then runs the same decoding as
`Interpolation` does.
"""

import functools
import math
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

_ENTRIES_ON_A_CPU = 2**16  # Queries times heads, in a group of trials that fits the cache.
_ENTRIES_ON_AN_ACCELERATOR = 2**26  # The same, for a group that fits its memory.


class Trials(NamedTuple):
    """The outcome of each trial.

    Attributes:
        W: The recovered score matrices, in the order of the target's heads.
        v: The recovered value vectors.
        error: The worst relative error of any head. It is infinite after a breakdown.
        ok: Whether the error is within the tolerance.
        margin: How clearly the heads of different queries were matched.
    """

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
    """Runs the paper's method against known targets: queries, decoding, matching, assembly, error.

    The function is pure, so it can go under your own `jit` and `vmap`. Stacked trials are
    vectorised and sharded over the devices. There is no final check: `ok` says whether the true
    error is within `tolerance`.

    Args:
        W: The targets' score matrices. The black box computes in their dtype.
        v: Their value vectors. Heads must be canonical: distinct W, and no zero v.
        seeds: A whole number, or a JAX key, for each trial.
        scale: The norm of the directions. The default suits N(0, 1) weights.
        noise: The deviation of Gaussian noise, relative to each answer.
        tolerance: The error up to which a trial is `ok`.
        direct_baselines: As for `Interpolation`. It must be static under `jit`.

    Returns:
        A named tuple of arrays, each with the leading axes of `seeds`.

    Raises:
        ValueError: If x64 is off, since the inputs would already have been rounded.
    """
    if not jax.enable_x64.value:
        raise ValueError("interpolation_trials needs x64: use `with jax.enable_x64(True):`")
    W, v, seeds = map(jnp.asarray, (W, v, seeds))
    square = W.ndim >= 3 and W.shape[-1] == W.shape[-2]
    if not (square and W.size and v.shape == W.shape[:-1] and seeds.shape == W.shape[:-3]):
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
        return _in_groups(schedule, devices.current(), (W, v, seeds), (scale, noise, tolerance))


@functools.partial(jax.jit, static_argnames=("schedule", "in_use"))
def _in_groups(schedule: Schedule, in_use: tuple, targets: tuple, options: tuple) -> Trials:
    """Runs trials in equal groups, one after another, each spread over the devices `in_use`."""
    *_, seeds = targets
    entries = _ENTRIES_ON_A_CPU if in_use[0].platform == "cpu" else _ENTRIES_ON_AN_ACCELERATOR
    trials_at_once = len(in_use) * max(1, entries // (schedule.queries * schedule.heads))
    groups = math.ceil(seeds.size / trials_at_once)
    group_size = len(in_use) * math.ceil(seeds.size / (groups * len(in_use)))
    order = np.resize(np.arange(seeds.size), (groups, group_size))  # Repeats fill the last group.
    grouped = [array.reshape(seeds.size, *array.shape[seeds.ndim :])[order] for array in targets]

    def run_group(group: list[Array]) -> Trials:
        if len(in_use) > 1:
            group = jax.lax.with_sharding_constraint(group, devices.sharding(in_use, split=True))
        return jax.vmap(lambda *target: _trial(schedule, target, *options))(*group)

    def ungrouped(array: Array) -> Array:
        each = array.shape[2:]
        return array.reshape(-1, *each)[: seeds.size].reshape(seeds.shape + each)

    return jax.tree.map(ungrouped, jax.lax.map(run_group, grouped))


def _trial(schedule: Schedule, target: tuple, scale: Any, noise: Any, tolerance: Any) -> Trials:
    """Runs one trial on a target (W, v, seed)."""
    W, v, seed = target
    is_key = jnp.issubdtype(seed.dtype, jax.dtypes.prng_key)
    keys = jax.random.split(seed if is_key else jax.random.key(seed), 3)
    basis_u, basis_q = scale * jax.random.orthogonal(keys[0], schedule.width, (2,))
    u, q = (each.astype(W.dtype) for each in schedule.with_bridges(basis_u, basis_q))
    rows, columns = schedule.indices()

    r = jnp.exp(jnp.einsum("id,hde,je->ijh", u, W, q)[rows, columns])[:, None, :]
    gates = r / (r + np.array(schedule.copies, W.dtype)[:, None])
    values = (u @ v.T.astype(W.dtype))[rows, None]
    baselines = q @ v.sum(axis=0).astype(W.dtype)
    answers = baselines[columns, None] + jnp.sum(gates * values, axis=2)

    def observed(exact: Array, key: Array) -> Array:
        def noisy() -> Array:
            return exact * (1 + noise * jax.random.normal(key, exact.shape))

        return jax.lax.cond(noise > 0, noisy, lambda: exact.astype(float))

    answers = observed(answers, keys[1])
    baselines = observed(baselines[: schedule.baselines], keys[2])
    bases = (each[: schedule.width].astype(float) for each in (u, q))
    found = float_path.solve(schedule, schedule.heads, *bases, answers, baselines)

    # The error of each recovered head against each true one. A zero W is held against the largest.
    sizes = jnp.linalg.norm(W.astype(float), axis=(1, 2))
    sizes = jnp.where(sizes > 0, sizes, jnp.where(sizes.max() > 0, sizes.max(), 1))
    errors = jnp.maximum(
        jnp.linalg.norm(found.W - W[:, None], axis=(2, 3)) / sizes[:, None],
        jnp.linalg.norm(found.v - v[:, None], axis=2) / jnp.linalg.norm(v, axis=1, keepdims=True),
    )
    errors = jnp.where(jnp.isnan(errors), jnp.inf, errors)
    order = assign(jnp.minimum(errors, IMPOSSIBLE))[0]
    error = jnp.take_along_axis(errors, order[:, None], axis=1).max()
    return Trials(found.W[order], found.v[order], error, error <= tolerance, found.margin)
