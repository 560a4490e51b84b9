"""Whole recoveries by a fit, as one pure function. `methods/fit/pure.py` has the method."""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jax_extract.common import limits
from jax_extract.experiments.batches import Targets, in_groups, with_noise
from jax_extract.methods.fit import pure
from jax_extract.numerics import devices

_ARRAYS = 3  # Of the size of one trial's slopes, at the peak.


class FitTrials(NamedTuple):
    """The outcome of each trial.

    Attributes:
        W: The recovered score matrices, in the order of the target's heads.
        v: The recovered value vectors.
        error: The worst relative error of any head. It is infinite after a breakdown.
        ok: Whether the error is within the tolerance.
    """

    W: Float[Array, "*trials heads width width"]
    v: Float[Array, "*trials heads width"]
    error: Float[Array, "*trials"]
    ok: Bool[Array, "*trials"]


def fit_trials(
    W: Float[Array, "*trials heads width width"],
    v: Float[Array, "*trials heads width"],
    seeds: Any,
    *,
    queries: int = 2000,
    noise: Any = 0.0,
    tolerance: Any = 1e-2,
) -> FitTrials:
    """Recovers known targets by least squares, each from a fixed number of one-number answers.

    The function is pure, so it can go under your own `jit` and `vmap`. Stacked trials are
    vectorised and sharded over the devices. A recovery is told the number of heads, and otherwise
    sees only answers. It computes in float64 if x64 is on, and else in float32. There is no final
    check: `ok` says whether the true error is within `tolerance`.

    Args:
        W: The targets' score matrices. The black box computes in their dtype.
        v: Their value vectors. Heads must be canonical: distinct W, and no zero v.
        seeds: A whole number, or a JAX key, for each trial.
        queries: How many each trial asks. It must be static under `jit`.
        noise: The deviation of Gaussian noise, relative to each answer.
        tolerance: The error up to which a trial is `ok`.

    Returns:
        A named tuple of arrays, each with the leading axes of `seeds`.
    """
    targets = Targets.checked(W, v, seeds)
    heads, width = targets.v.shape[-2:]
    if isinstance(queries, jax.core.Tracer):
        raise TypeError("queries sets the shapes of arrays, so it must be static under jit")
    plan = pure.Plan(width, heads, limits.whole_number("queries", queries))
    if plan.queries < plan.fewest:
        raise ValueError(f"queries must be {plan.fewest} or more at this size, not {queries}")
    if not isinstance(noise, jax.core.Tracer) and not (np.ndim(noise) == 0 and 0 <= noise < np.inf):
        raise ValueError(f"noise must be one number, zero or more, not {noise!r}")
    limits.require_memory(_ARRAYS * 8 * _entries(plan))
    with jax.default_matmul_precision("highest"):
        return _trials(plan, devices.current(), targets, noise, tolerance)


def _entries(plan: pure.Plan) -> int:
    return plan.queries * plan.heads * plan.width


@functools.partial(jax.jit, static_argnames=("plan", "in_use"))
def _trials(plan: pure.Plan, in_use: tuple, targets: Targets, *options: Any) -> FitTrials:
    return in_groups(lambda each: _trial(plan, each, *options), targets, _entries(plan), in_use)


def _trial(plan: pure.Plan, target: Targets, noise: Any, tolerance: Any) -> FitTrials:
    W = target.W
    for_queries, for_noise = jax.random.split(target.key)
    calls = itertools.count()

    def ask(u: Array, q: Array, copies: int) -> Array:
        u, q, v = (each.astype(W.dtype) for each in (u, q, target.v))
        scores = jnp.sum(u[..., None, :] * jnp.einsum("hde,...e->...hd", W, q), axis=-1)
        gates = jax.nn.sigmoid(scores - float(np.log(copies)))
        exact = q @ v.sum(axis=0) + jnp.sum(gates * (u @ v.T), axis=-1)
        return with_noise(exact, noise, jax.random.fold_in(for_noise, next(calls)))

    found_W, found_v = pure.recover(plan, ask, for_queries)
    order, error = target.matched(found_W, found_v)
    return FitTrials(found_W[order], found_v[order], error, error <= tolerance)
