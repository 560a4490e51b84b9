"""Whole interpolation trials in floating point, as one pure function.

The method asks only sequences [q + u, q, …, q] with m copies of q. The answer to one is

    q·Σ_h v_h + Σ_h (u·v_h) r_h / (r_h + m),    where r_h = exp(u·W_h q),

so a trial computes its target's answers straight from W and v, and then runs the same decoding as
`Interpolation` does.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jax_extract.experiments.batches import Targets, in_groups, with_noise
from jax_extract.methods.interpolation import float_path
from jax_extract.methods.interpolation.schedule import Schedule
from jax_extract.numerics import devices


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
    targets = Targets.checked(W, v, seeds)
    heads, width = targets.v.shape[-2:]
    schedule = Schedule(width, heads, direct_baselines=direct_baselines)
    with devices.full_precision():
        return _trials(schedule, devices.current(), targets, scale, noise, tolerance)


@functools.partial(jax.jit, static_argnames=("schedule", "in_use"))
def _trials(schedule: Schedule, in_use: tuple, targets: Targets, *options: Any) -> Trials:
    entries = schedule.queries * schedule.heads
    return in_groups(lambda each: _trial(schedule, each, *options), targets, entries, in_use)


def _trial(schedule: Schedule, target: Targets, scale: Any, noise: Any, tolerance: Any) -> Trials:
    W, v, _ = target
    keys = jax.random.split(target.key, 3)
    basis_u, basis_q = scale * jax.random.orthogonal(keys[0], schedule.width, (2,))
    u, q = (each.astype(W.dtype) for each in schedule.with_bridges(basis_u, basis_q))
    rows, columns = schedule.indices()

    r = jnp.exp(jnp.einsum("id,hde,je->ijh", u, W, q)[rows, columns])[:, None, :]
    gates = r / (r + np.array(schedule.copies, W.dtype)[:, None])
    values = (u @ v.T.astype(W.dtype))[rows, None]
    baselines = q @ v.sum(axis=0).astype(W.dtype)
    answers = baselines[columns, None] + jnp.sum(gates * values, axis=2)

    answers = with_noise(answers, noise, keys[1])
    baselines = with_noise(baselines[: schedule.baselines], noise, keys[2])
    bases = (each[: schedule.width].astype(float) for each in (u, q))
    found = float_path.solve(schedule, schedule.heads, *bases, answers, baselines)
    order, error = target.matched(found.W, found.v)
    return Trials(found.W[order], found.v[order], error, error <= tolerance, found.margin)
