"""New heads from random starts, trained by Adam on what the known ones leave unexplained.

Dense heads would memorise so few samples. These are factored, start small and decay, so they take
up only as much rank as they need, and spare ones fade. They model only what is not linear.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from jax_extract.methods.fit.design import Design
from jax_extract.numerics import devices
from jax_extract.numerics.arithmetic import rms
from jax_extract.numerics.significance import TINY

HEADS = 8  # In each start. With heads to spare, training is seldom trapped.
_STARTS = 2  # They are trained side by side, and the better one is kept.
_LEAST_RANK = 8  # Otherwise half the width: twice the rank of one of four heads.
_BATCH = 128  # Samples in a step.
_STEPS = 250  # For each unit of rank. At width 32, a head emerges after about 1,000.
_START_SIZE = 0.3  # Over √width, as the entries of a fresh layer are.
_LEARNING_RATE = 0.1  # Also over √width.
_DECAY = 2e-4  # Ten times this shrinks real heads, and with none the spare ones stay.

# Keys [width, heads·rank], queries [width + 1, heads·rank] and values [width, heads·outputs].
_Heads = tuple[Array, ...]


def search(design: Design, rng: np.random.Generator) -> Float[np.ndarray, "heads width width+1"]:
    """Returns the scores of the heads that best explain the answers. Many of them will be spare."""
    width = design.width
    rank = max(width // 2, _LEAST_RANK)
    design = design._replace(answers=design.answers / (rms(design.answers) + TINY))
    design = Design(*(column.astype(np.float32) for column in design))
    shapes = (width, rank), (width + 1, rank), (width, design.answers.shape[1])
    starts = (rng.standard_normal((_STARTS, rows, HEADS * columns)) for rows, columns in shapes)
    heads = tuple(np.float32(_START_SIZE / width**0.5 * each) for each in starts)
    zeros = jax.tree.map(np.zeros_like, heads)
    state = optax.ScaleByAdamState(np.zeros(_STARTS, np.int32), zeros, zeros)
    schedule = np.cos(np.linspace(0, np.pi / 2, rank, endpoint=False)) ** 2
    with devices.full_precision():
        for rate in np.float32(_LEARNING_RATE / width**0.5 * schedule):
            batches = design.rows(rng.integers(design.size, size=(_STEPS, _BATCH)))
            (heads, state), losses = _train((heads, state), batches, rate)
    best = np.argmin(np.nan_to_num(np.asarray(losses).mean(axis=1), nan=np.inf))
    keys, queries = (np.asarray(each, float)[best].reshape(-1, HEADS, rank) for each in heads[:2])
    return np.nan_to_num(np.einsum("ihk,jhk->hij", keys, queries)) / rank**0.5


def _loss(heads: _Heads, batch: Design) -> Array:
    keys, queries, values = heads
    rank = keys.shape[1] // HEADS
    sum_by_head = np.eye(HEADS, dtype=np.float32).repeat(rank, axis=0) / rank**0.5
    scores = ((batch.u @ keys) * (batch.q @ queries)) @ sum_by_head
    # Less a uniform head's gate, and with a slope of 1 at a score of 0.
    gates = 4 * (jax.nn.sigmoid(scores - batch.log_copies) - jax.nn.sigmoid(-batch.log_copies))
    outputs = gates[..., None] * (batch.u @ values).reshape(len(gates), HEADS, -1)
    return jnp.mean((outputs.sum(axis=1) - batch.answers) ** 2)


@jax.jit
def _train(starts: tuple, batches: Design, rate: Array) -> tuple[tuple, Array]:
    """Steps each start's heads and Adam state through the batches. Also returns the losses."""
    decays = (_DECAY, _DECAY, _DECAY / batches.answers.shape[-1])

    def step(start: tuple, batch: Design) -> tuple[tuple, Array]:
        heads, state = start
        loss, gradient = jax.value_and_grad(_loss)(heads, batch)
        gradient = jax.tree.map(lambda g, decay, at: g + decay * at, gradient, decays, heads)
        moves, state = optax.scale_by_adam().update(gradient, state)
        return (jax.tree.map(lambda at, move: at - rate * move, heads, moves), state), loss

    return jax.vmap(lambda start: jax.lax.scan(step, start, batches))(starts)
