"""Reading [W | w] through a window, at one query for each unknown.

The scores of d tokens u_i against d+1 tokens q_j form the table S = U·[W | w]·[Q | 1]ᵀ, whose
rank is the head's. Whole columns are read until they show that rank. The other columns then
need only as many rows, each a combination of the u_i that lies in the column space.
"""

import dataclasses

import numpy as np
from jaxtyping import Float

from jax_extract.arithmetic import rms
from jax_extract.engine.queries import Pairs
from jax_extract.recovery import geometry
from jax_extract.recovery.isolation.maps import PILOT
from jax_extract.recovery.isolation.window import Side, Window
from jax_extract.recovery.method import Candidate
from jax_extract.recovery.residual import one_head

_SPARE_COLUMNS = 6
"""Columns beyond the rank. With p of them, noise in the column space grows by √(rank/(p−1))."""

_LARGEST_SCORE = 4.5
_LARGEST_MISFIT = 40
_ENTRIES_AT_ONCE = 2**18


def read_head(window: Window, likely_rank: int, rng: np.random.Generator) -> Candidate | None:
    """The head, or None if held-out probes show that the mask leaked."""
    width = len(window.u.centre)
    x, y = geometry.centred_basis(rng, window.u.centre), geometry.simplex(rng, width)
    u, q = window.u.points(x), window.q.points(y)
    if width > 4 * PILOT and not _row_is_affine(window, u[0], y, rng):
        return None
    table, rank = _read_table(window, u, q, likely_rank, rng)

    # Both sets of points are simplices, so undoing them is well conditioned.
    slopes = _unsqueezed(table @ y / (width + 1), window.q)
    matrix = np.linalg.solve(
        u, np.column_stack([slopes, table.mean(axis=1) - slopes @ window.q.centre])
    )

    sides = (window.u, window.q)
    fresh_u, fresh_q = (side.points(0.8 * _bounded_normal(rng, 3 * PILOT, width)) for side in sides)
    predicted = np.vecdot(fresh_u @ matrix[:, :-1], fresh_q) + fresh_u @ matrix[:, -1]
    misfit = rms((window.scores(fresh_u, fresh_q) - predicted) / np.cosh(predicted / 2) ** 2) / 0.64

    if not misfit < _LARGEST_MISFIT * window.noise:
        return None

    W_error = max(misfit, window.noise) * amplification(window, rank)
    errors = W_error, W_error * (rms(window.q.centre) + window.q.size), window.values.error
    head = one_head(window.sign * matrix, window.sign * window.values.rise, errors)
    return dataclasses.replace(head, diagnostics={"rank": rank})


def _row_is_affine(window: Window, u: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> bool:
    """Try one row first. A head that was never found would switch at some of the columns."""
    fresh = 0.8 * _bounded_normal(rng, PILOT, len(u))
    row, held_out = np.split(
        window.scores(u, window.q.points(np.concatenate([y, fresh]))), [len(y)]
    )
    misfit = rms(held_out - row.mean() - fresh @ (y.T @ row) / len(y))
    return bool(misfit < _LARGEST_MISFIT * window.noise or abs(row).max() > 2 * _LARGEST_SCORE)


def amplification(window: Window, rank: int) -> float:
    """The error of W for an error of 1 in each score. Squeezed directions are read less well."""
    along_u = 1 + window.u.squeeze**-2 / max(rank, 1)
    along_q = 1 + window.q.squeeze**-2 / len(window.q.centre)
    return (along_u * along_q) ** 0.5 / (window.u.size * window.q.size)


def _read_table(
    window: Window, u: np.ndarray, q: np.ndarray, likely_rank: int, rng: np.random.Generator
) -> tuple[Float[np.ndarray, "width width+1"], int]:
    width = len(u)
    columns = np.empty((width, 0))
    while True:
        done = columns.shape[1]
        block = q[done : max(done + 4, done * 11 // 10, likely_rank + _SPARE_COLUMNS)]
        columns = np.column_stack([columns, _scores(window, u, block)])
        done = columns.shape[1]
        if done == width + 1:
            return columns, width
        space, strengths, _ = np.linalg.svd(columns, full_matrices=False)
        # Noise alone gives singular values up to this. Real noise can be a few times the pilot's.
        floor = window.noise * (width**0.5 + done**0.5)
        rank = int(np.sum(strengths > 4 * np.clip(strengths[-1], floor, 10 * floor)))
        if rank + _SPARE_COLUMNS <= done:
            break

    # One direction to spare takes up the error that all of a row's scores share.
    space = space[:, : rank + 1]
    # Each row of `mix` sums to 1, so that its token keeps the centre and with it the mask.
    centred = space - space.mean(axis=0)
    mix = 1 / width + geometry.simplex(rng, rank + 1) @ centred.T / width**0.5
    rows = _scores(window, mix @ u, q[done:])
    coefficients = np.linalg.lstsq(mix @ space, rows)[0]
    return space @ np.column_stack([space.T @ columns, coefficients]), rank


def _scores(window: Window, u: np.ndarray, q: np.ndarray) -> Float[np.ndarray, "rows columns"]:
    """The scores of every u against every q."""
    table = np.empty((len(u), len(q)))
    for start in range(0, table.size, _ENTRIES_AT_ONCE):
        at = np.arange(start, min(start + _ENTRIES_AT_ONCE, table.size))
        rows, columns = np.divmod(at, len(q))
        answers = window.residual.ask_pairs(Pairs(u, q, rows, columns))[:, 0]
        table[rows, columns] = window.to_scores(answers, u, rows)

    # A large score has lost digits. Ask again with a smaller probe, and extend the line.
    rows, columns = np.nonzero(abs(table) > _LARGEST_SCORE)
    centre = window.u.centre
    for shrink in (4, 16, 64):
        if len(rows) == 0:
            break
        moves = (u[rows] - centre) / shrink
        out, back = (window.scores(centre + sign * moves, q[columns]) for sign in (1, -1))
        table[rows, columns] = (out + back) / 2 + shrink * (out - back) / 2
        again = np.maximum(abs(out), abs(back)) > _LARGEST_SCORE
        rows, columns = rows[again], columns[again]
    return table


def _unsqueezed(slopes: np.ndarray, side: Side) -> np.ndarray:
    """Turn slopes against a side's unit moves into slopes against its real ones."""
    return geometry.squeezed(slopes, side.stiff, 1 / side.squeeze) / side.size


def _bounded_normal(rng: np.random.Generator, count: int, width: int) -> np.ndarray:
    """Random moves that are no longer than the corners of a simplex."""
    moves = rng.standard_normal((count, width))
    return moves * width**0.5 / np.linalg.norm(moves, axis=1, keepdims=True)
