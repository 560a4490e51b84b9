"""New heads from random starts, by Adam on what the known ones leave unexplained.

Dense heads would memorise so few samples. These are factored, start small and decay, so they
take up only as much rank as they need, and spare ones fade. They model only what is not linear.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from jax_extract.methods.fit.samples import Samples
from jax_extract.numerics import devices
from jax_extract.numerics.arithmetic import rms
from jax_extract.numerics.significance import TINY

_STARTS, HEADS = 2, 8
"""Independent starts, and heads in each. With heads to spare, a descent is seldom trapped."""

_LEAST_RANK = 8
"""Otherwise half the width: twice the rank of one of four heads, and they can join forces."""

_BATCH, _BATCHES_A_CALL, _CALLS_A_DIMENSION = 128, 250, 0.5
"""The plateau before a head emerges grows with the width: about 1,000 steps at width 32."""

_START, _RATE, _DECAY = 0.3, 0.1, 2e-4
"""The first two are over √width, the size of a fresh layer's entries. Ten times this decay
shrinks real heads, and with none the spare ones stay."""


class _Heads(NamedTuple):
    keys: Float[Array, "width heads*rank"]
    queries: Float[Array, "width+1 heads*rank"]
    values: Float[Array, "width heads*outputs"]


def search(
    samples: Samples, left: Float[np.ndarray, "count outputs"], rng: np.random.Generator
) -> Float[np.ndarray, "heads width width+1"]:
    """The scores of the heads that best explain `left`. Many of them will be spare."""
    width, rank = samples.width, max(samples.width // 2, _LEAST_RANK)
    target = samples._replace(answers=left / (rms(left) + TINY)).in_float32()
    shapes = (width, HEADS * rank), (width + 1, HEADS * rank), (width, HEADS * left.shape[1])
    starts = (_START / width**0.5 * rng.standard_normal((_STARTS, *shape)) for shape in shapes)
    heads = _Heads(*(each.astype(np.float32) for each in starts))
    calls = round(_CALLS_A_DIMENSION * max(width, 2 * _LEAST_RANK))
    rates = _RATE / width**0.5 * np.cos(np.linspace(0, np.pi / 2, calls, endpoint=False)) ** 2
    zeros = jax.tree.map(np.zeros_like, heads)
    state = optax.ScaleByAdamState(np.zeros(_STARTS, np.int32), zeros, zeros)
    with devices.full_precision():
        for rate in rates.astype(np.float32):
            batches = target.where(rng.integers(target.size, size=(_BATCHES_A_CALL, _BATCH)))
            heads, state, losses = _descend(heads, state, batches, rate)
    best = np.argmin(np.nan_to_num(np.asarray(losses), nan=np.inf))
    keys, queries = (np.asarray(each, float)[best].reshape(-1, HEADS, rank) for each in heads[:2])
    return np.nan_to_num(np.einsum("ihk,jhk->hij", keys, queries)) / rank**0.5


def _loss(heads: _Heads, batch: Samples) -> Array:
    rank, copies = heads.keys.shape[1] // HEADS, batch.copies[:, None]
    by_head = np.eye(HEADS, dtype=np.float32).repeat(rank, axis=0) / rank**0.5
    scores = ((batch.u @ heads.keys) * (batch.q @ heads.queries)) @ by_head
    # Less a uniform head's, and with a slope of 1 at a score of 0.
    gates = 4 * (jax.nn.sigmoid(scores - jnp.log(copies)) - 1 / (1 + copies))
    values = (batch.u @ heads.values).reshape(len(gates), HEADS, -1)
    return jnp.mean((jnp.sum(gates[..., None] * values, axis=1) - batch.answers) ** 2)


@jax.jit
def _descend(
    heads: _Heads, state: optax.OptState, batches: Samples, rate: Array
) -> tuple[_Heads, optax.OptState, Array]:
    decays = _Heads._make([_DECAY, _DECAY, _DECAY / batches.answers.shape[-1]])

    def step(carry: tuple[_Heads, optax.OptState], batch: Samples) -> tuple[tuple, Array]:
        heads, state = carry
        loss, gradient = jax.value_and_grad(_loss)(heads, batch)
        gradient = jax.tree.map(lambda g, decay, at: g + decay * at, gradient, decays, heads)
        moves, state = optax.scale_by_adam().update(gradient, state)
        return (jax.tree.map(lambda at, move: at - rate * move, heads, moves), state), loss

    (heads, state), losses = jax.vmap(lambda carry: jax.lax.scan(step, carry, batches))(
        (heads, state)
    )
    return heads, state, losses.mean(axis=1)
