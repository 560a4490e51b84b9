"""From the schedule's answers to a model, as one pure function for `jit` and `vmap`.

Beyond the paper, it uses that a head's value c_h is the same all along a row. The row's
decodings are fitted together, and each is then solved for its scores alone, which is far better
conditioned. Bridges count as measurements too.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jax_extract.methods.interpolation.float_decoding import decode, least_squares, shares
from jax_extract.methods.interpolation.matching import (
    IMPOSSIBLE,
    Decoded,
    match_columns,
    match_rows,
)
from jax_extract.methods.interpolation.schedule import Schedule
from jax_extract.numerics.significance import NOISE_BOUND, TINY

_ENTRIES_AT_ONCE = 2**20
"""Of the rows that are solved together: 8 MB an array."""

_LARGEST_MOVE = 0.3
"""Of a score in one step. Within it the logistic function is nearly linear."""

_ROW_STEPS = 2
"""The start is good to a few digits, and each step doubles them. A fixed count keeps the whole
method one pure function, which is why this fit does not use the general solver."""


class Solution(NamedTuple):
    W: Float[Array, "heads width width"]
    w: Float[Array, "heads width"]
    v: Float[Array, "heads width"]
    margin: Float[Array, ""]


@functools.partial(jax.jit, static_argnames=("schedule", "heads"))
def solve(
    schedule: Schedule,
    heads: int,
    u: Float[Array, "width width"],
    q: Float[Array, "columns width"],
    answers: Float[Array, "decodings samples"],
    baselines: Float[Array, " baselines"],
) -> Solution:
    """Decode, match and assemble. A failure shows as a wrong or NaN model, never as an error."""
    width, count = schedule.width, schedule.width * schedule.all_columns
    table = answers[:count].reshape(schedule.all_columns, width, -1).swapaxes(0, 1)
    decode_each = jax.vmap(lambda R: decode(R, heads))
    inverse = jnp.linalg.inv(u)
    if schedule.baselines == 1:
        summed = inverse @ decode_each(table[:, 0] - baselines[0]).values.sum(axis=1)
        baselines = jnp.concatenate([baselines, schedule.with_bridges(u, q)[1][1:] @ summed])

    rows_at_once = max(1, _ENTRIES_AT_ONCE // (schedule.all_columns * heads**3))
    scores, values, margins = jax.lax.map(
        lambda R: _solve_row(schedule, heads, R),
        table - baselines[:, None],
        batch_size=min(rows_at_once, width),
    )
    first = Decoded(scores[:, 0], values)
    bridges = decode_each(answers[count:] - baselines[0])
    order, row_margins = match_rows(first.at(np.s_[:1]), first.at(np.s_[1:]), bridges)
    order = jnp.concatenate([jnp.arange(heads)[None], order])
    scores = jnp.take_along_axis(scores, order[:, None], axis=2).transpose(2, 0, 1)
    values = jnp.take_along_axis(values, order, axis=1)

    matrices = inverse @ scores @ jnp.linalg.inv(schedule.lifted(q)).T
    w = matrices[:, :, width] if schedule.affine else jnp.zeros((heads, width))
    margin = jnp.min(jnp.concatenate([margins, row_margins]))
    return Solution(matrices[:, :, :width], w, (inverse @ values).T, margin)


def _solve_row(
    schedule: Schedule, heads: int, R: Float[Array, "all_columns samples"]
) -> tuple[Float[Array, "columns heads"], Float[Array, " heads"], Float[Array, ""]]:
    """One row's scores and values, with heads in the order of its first decoding."""
    n, weight = schedule.columns, schedule.bridge_weight
    decoded = jax.vmap(lambda samples: decode(samples, heads))(R)
    scores, values, margins = _label(decoded, R[1:n], weight)
    scores = jnp.concatenate([scores, weight * (scores[:1] + scores[1:])])
    # A baseline that was derived, not asked, is only as good as the first decoding: refit it.
    loose = (np.arange(len(R)) >= schedule.baselines).astype(float)
    start = values[0] if schedule.baselines == 1 else jnp.median(values, axis=0)
    scores, values, variances = _fit_row(R, loose, scores, start)

    bridged = scores[n:] / weight - scores[:1]
    bridged_variances = variances[n:] / weight**2 + variances[:1]
    trust = variances[1:n] / (variances[1:n] + bridged_variances)
    merged = scores[1:n] + jnp.nan_to_num(trust) * (bridged - scores[1:n])
    return jnp.concatenate([scores[:1], merged]), values, jnp.min(margins, initial=jnp.inf)


def _label(decoded: Decoded, R: Array, weight: float) -> tuple[Array, Array, Array]:
    """Put a row's basis decodings in the order of the first. R holds the samples of the rest.

    Where two poles nearly coincide, a decoding finds one of them and a stray. Its bridge, less
    the first decoding, then gives the scores; whichever fits the samples better is kept.
    """
    n = len(R) + 1
    first, others, bridges = (decoded.at(part) for part in (np.s_[:1], np.s_[1:n], np.s_[n:]))
    order, margins = match_columns(first, others, bridges, weight)
    scores, values = (jnp.take_along_axis(part, order, axis=1) for part in others)

    sums = Decoded(bridges.scores / weight, bridges.values)
    order, spare_margins = match_columns(Decoded(-first.scores, first.values), sums, others, 1.0)
    spare = jnp.take_along_axis(sums.scores, order, axis=1) - first.scores

    def misfit(scores: Array, R: Array) -> Array:
        return jnp.sum((R - jnp.sum(shares(scores, len(R)) * first.values, axis=1)) ** 2)

    direct = jax.vmap(misfit)(scores, R) <= jax.vmap(misfit)(spare, R)
    return (
        jnp.concatenate([first.scores, jnp.where(direct[:, None], scores, spare)]),
        jnp.concatenate([first.values, values]),
        jnp.maximum(margins, spare_margins),
    )


def _fit_row(
    R: Array, loose: np.ndarray, scores: Array, values: Array
) -> tuple[Array, Array, Array]:
    """Gauss–Newton on all of a row's samples, with each decoding's own unknowns projected out.

    Inside, decodings lie along the last axis, where the arithmetic vectorises.
    """
    heads, samples = len(values), R.shape[1]
    constant = np.broadcast_to(loose, (samples, 1, len(R)))

    def linearise(scores: Array, values: Array) -> tuple[Array, Array, Array]:
        """Derivatives in a decoding's own unknowns and in the values, and the misfit."""
        p = jax.vmap(shares, (1, None), 2)(scores, samples)
        parts = values[:, None] * p
        own = jnp.concatenate([parts * (1 - p), constant], axis=1)
        return own, p, (R.T - jnp.sum(parts, axis=1))[:, None]

    def moved(scores: Array, moves: Array) -> Array:
        return scores + jnp.clip(jnp.nan_to_num(moves[:heads]), -_LARGEST_MOVE, _LARGEST_MOVE)

    def step(_: int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        scores, values, _distrust = state
        own, p, misfit = linearise(scores, values)
        solved, left = least_squares(own, jnp.concatenate([misfit, p], axis=1))
        # Decodings that fit far worse than the row's average are stuck; they get little say.
        misfits = jnp.nan_to_num(jnp.sum(left[:, 0] ** 2, axis=0), nan=IMPOSSIBLE) + TINY
        typical = jnp.exp(jnp.mean(jnp.log(misfits), where=loose * (heads == 1) == 0))
        distrust = 1 + misfits / (NOISE_BOUND**2 * typical)
        left = jnp.nan_to_num(left)
        normal = jnp.sum(jnp.sum(left[:, 1:, None] * left[:, None], axis=0) / distrust, axis=-1)
        change = least_squares(normal[:, 1:], normal[:, :1])[0][:, 0]
        moves = solved[:, 0] - jnp.sum(solved[:, 1:] * change[:, None], axis=1)
        return moved(scores, moves), values + change, distrust

    own, _, misfit = linearise(scores.T, values)
    scores = moved(scores.T, least_squares(own, misfit)[0][:, 0])
    scores, values, distrust = jax.lax.fori_loop(
        0, _ROW_STEPS, step, (scores, values, jnp.ones(len(R)))
    )
    inverse = least_squares(
        linearise(scores, values)[0],
        jnp.broadcast_to(jnp.eye(samples)[..., None], (samples, *R.T.shape)),
    )[0]
    return scores.T, values, (jnp.sum(inverse[:heads] ** 2, axis=1) * distrust).T
