"""Reading [W | w] through a mask, at one query for each unknown.

The scores of d tokens u_i against d+1 tokens q_j form the table S = U·[W | w]·[Q | 1]ᵀ, whose
rank is the head's. Whole columns are read until they show that rank. The other columns then
need only as many rows, each a combination of the u_i that lies in the column space.
"""

import numpy as np
from jaxtyping import Float

from jax_extract.engine.queries import Pairs
from jax_extract.engine.together import gather
from jax_extract.methods.isolation.head import Head
from jax_extract.methods.isolation.logits import READABLE, as_at_zero
from jax_extract.methods.isolation.mask import Mask, Side
from jax_extract.methods.isolation.residual import PILOT
from jax_extract.model import formula
from jax_extract.model.formula import Factored
from jax_extract.numerics import geometry
from jax_extract.numerics.arithmetic import rms
from jax_extract.numerics.significance import NOISE_BOUND

_SPARE_COLUMNS = 6
"""Columns beyond the rank. With p of them, noise in the column space grows by √(rank/(p−1))."""

_SPREAD = 4
"""A held-out score has the noise of the table's too, and that is higher away from zero: together,
up to this many times the noise at the centre."""

_HELD_OUT, _HELD_OUT_SIZE = 3 * PILOT, 0.8
"""Probes that measure a head's error. They are a little inside the table's, to stay in the mask."""

_SHRINKS = (4, 16, 64)
"""Of a probe whose score was too large. Each multiplies its noise, but by less than the logit."""

_ENTRIES_AT_ONCE = 2**18
"""Of a table, which bounds the memory that their indices take."""


async def read_head(mask: Mask, rng: np.random.Generator) -> Head | None:
    """The head, or None if held-out probes show that the mask leaked."""
    width = len(mask.u.centre)
    y = geometry.simplex(rng, width)
    u, q = mask.u.points(geometry.centred_basis(rng, mask.u.centre)), mask.q.points(y)
    # Trying a row first pays only if it is a small part of the table.
    if width > _HELD_OUT + PILOT and not await _row_is_affine(mask, u[0], y, rng):
        return None
    (space, table), rank = await _read_table(mask, u, q, rng)

    # Both sets of points are simplices, so undoing them is well conditioned.
    slopes = _unsqueezed(table @ y / (width + 1), mask.q)
    right = mask.sign * np.column_stack([slopes, table.mean(axis=1) - slopes @ mask.q.centre])
    if space is None:
        scoring = Factored(None, np.linalg.solve(u, right)[None])
    else:
        scoring = Factored(np.linalg.solve(u, space)[None], right[None])

    # Held-out probes share each q in twos, so that their differences are free of its noise.
    fresh_u = mask.u.points(_held_out(rng, _HELD_OUT, width))
    fresh_q = mask.q.points(_held_out(rng, _HELD_OUT // 2, width)).repeat(2, axis=0)
    predicted = mask.sign * np.vecdot(formula.score_vectors(scoring, fresh_q)[:, 0], fresh_u)
    misses = (await mask.scores(fresh_u, fresh_q) - predicted).reshape(-1, 2) / _HELD_OUT_SIZE**2
    larger = abs(predicted).reshape(-1, 2).max(axis=1)
    misfit = rms(as_at_zero(misses[:, 0] - misses[:, 1], larger)) / 2**0.5
    shared = rms(as_at_zero(misses[:, 0], larger))
    # The prediction itself rounds K·z·b(q), in float64.
    noise = max(mask.noise, np.finfo(float).eps * np.linalg.norm(mask.q.steep) * rms(fresh_q))
    if not max(misfit / noise, shared / mask.whole_noise) < _SPREAD * NOISE_BOUND:
        return None
    sharp = max(misfit, mask.noise) * amplification(mask, rank)
    normal = mask.q.steep / np.linalg.norm(mask.q.steep)
    return Head(
        scoring,
        mask.sign * mask.values.rise,
        mask.values.error,
        mask.anchor(),
        distance=np.append(normal, -normal @ mask.q.centre),
        blind_error=blind_error(mask, sharp, rank),
        sharp_error=sharp,
        reach=rms(mask.q.centre) + mask.q.size,
    )


def amplification(mask: Mask, rank: int) -> float:
    """The sharp error of W, for an error of 1 in each score.

    The squeezed direction of u is read less well, and is one of `rank`.
    """
    return (1 + mask.u.squeeze**-2 / max(rank, 1)) ** 0.5 / (mask.u.size * mask.q.size)


def blind_error(mask: Mask, sharp: float, rank: int) -> float:
    """The error lies in the row space, and q's squeezed direction is one of its `rank`."""
    return sharp / mask.q.squeeze / max(rank, 1) ** 0.5


async def _row_is_affine(
    mask: Mask, u: np.ndarray, y: np.ndarray, rng: np.random.Generator
) -> bool:
    """A head that was never found would switch at some of the columns."""
    fresh = _held_out(rng, PILOT, len(u))
    row, held_out = np.split(
        await mask.scores(u, mask.q.points(np.concatenate([y, fresh]))), [len(y)]
    )
    misfit = rms(held_out - row.mean() - fresh @ (y.T @ row) / len(y))
    # A row with a saturated score proves nothing either way.
    return bool(misfit < _SPREAD * NOISE_BOUND * mask.whole_noise or abs(row).max() > 2 * READABLE)


async def _read_table(
    mask: Mask, u: np.ndarray, q: np.ndarray, rng: np.random.Generator
) -> tuple[Factored, int]:
    """The table, as its column space and the coefficients in that; and its rank."""
    width, rank = len(u), _SPARE_COLUMNS - 2  # Lower ranks would save less than a call costs.
    columns = np.empty((width, 0))
    while (done := columns.shape[1]) < rank + _SPARE_COLUMNS:
        # Growing by a tenth keeps the calls few at high rank, and wastes no more than that.
        wanted = max(rank + _SPARE_COLUMNS, done * 11 // 10)
        columns = np.column_stack([columns, await _scores(mask, u, q[done:wanted])])
        if columns.shape[1] == width + 1:
            return Factored(None, columns), width
        space, strengths, _ = np.linalg.svd(columns - columns.mean(axis=0), full_matrices=False)
        # Noise alone gives singular values up to this. Real noise can be a few times the pilot's.
        floor = mask.noise * sum(side**0.5 for side in columns.shape)
        least = strengths[: width - 1][-1]  # Centring leaves one dimension fewer.
        rank = int(np.sum(strengths > _SPREAD * np.clip(least, floor, NOISE_BOUND * floor)))

    # Each row of `mix` sums to 1, so that its token keeps the centre and with it the mask.
    space = space[:, : max(rank, 1)]
    mix = 1 / width + geometry.simplex(rng, space.shape[1]) @ space.T / width**0.5
    # What all of a column's scores share, K·z·b(q), has a direction that is known exactly.
    space = np.column_stack([np.full(width, width**-0.5), space])
    coefficients = np.linalg.lstsq(mix @ space, await _scores(mask, mix @ u, q[done:]))[0]
    return Factored(space, np.column_stack([space.T @ columns, coefficients])), rank


async def _scores(mask: Mask, u: np.ndarray, q: np.ndarray) -> Float[np.ndarray, "rows columns"]:
    """The scores of every u against every q."""
    table = np.empty((len(u), len(q)))
    for start in range(0, table.size, _ENTRIES_AT_ONCE):
        rows, columns = np.divmod(
            np.arange(start, min(start + _ENTRIES_AT_ONCE, table.size)), len(q)
        )
        (answers,) = await mask.residual.ask_pairs(Pairs(u, q, rows, columns))
        table[rows, columns] = mask.to_scores(answers[:, 0], u, rows)

    # A large score has lost digits. Ask again with a smaller probe, and extend the line.
    rows, columns = np.nonzero(abs(table) > READABLE)
    centre = mask.u.centre
    for shrink in _SHRINKS:
        if len(rows) == 0:
            break
        moves = (u[rows] - centre) / shrink
        out, back = await gather(mask.scores(centre + sign * moves, q[columns]) for sign in (1, -1))
        table[rows, columns] = (out + back) / 2 + shrink * (out - back) / 2
        again = np.maximum(abs(out), abs(back)) > READABLE
        rows, columns = rows[again], columns[again]
    return table


def _unsqueezed(slopes: np.ndarray, side: Side) -> np.ndarray:
    """Turn slopes against a side's unit moves into slopes against its real ones."""
    return geometry.squeezed(slopes, side.steep, 1 / side.squeeze) / side.size


def _held_out(rng: np.random.Generator, count: int, width: int) -> np.ndarray:
    """Random moves that are shorter than the corners of a simplex."""
    moves = rng.standard_normal((count, width))
    return moves * _HELD_OUT_SIZE * width**0.5 / np.linalg.norm(moves, axis=1, keepdims=True)
