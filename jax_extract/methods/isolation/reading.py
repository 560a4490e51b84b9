"""Reads one head: its values, its region, and then [W | w] at one query for each unknown.

The scores of d tokens u_i against d+1 tokens q_j form the table S = U·[W | w]·[Q | 1]ᵀ, whose
rank is the head's. Whole columns are read until they show that rank. The other columns then need
only as many rows, each for a combination of the u_i that lies in the column space.

The head's gate shows in the answers times z·v_h, so a z with a small z·v_h gives noisy scores.
Waiting for the next z then costs less than reading the table twice.
"""

import numpy as np

from jax_extract.engine.queries import Pairs
from jax_extract.engine.together import gather
from jax_extract.methods.isolation.boundaries import USABLE_ERROR, Boundary
from jax_extract.methods.isolation.head import Centre, Head
from jax_extract.methods.isolation.probes import PILOT, READABLE, Residual, as_at_zero
from jax_extract.methods.isolation.region import BILINEAR_RMS, Region, open_region
from jax_extract.methods.isolation.site import Site, read_values
from jax_extract.methods.refine import polish
from jax_extract.model.formula import Factored, score_vectors
from jax_extract.numerics import geometry
from jax_extract.numerics.arithmetic import norm, rms
from jax_extract.numerics.significance import NOISE_BOUND, SAFETY, Z_USUAL
from jax_extract.survey.problem import Problem

_USELESS = 0.1  # A reading with a larger error could be taken for another head's.

_SPARE_COLUMNS = 6  # With p columns beyond the rank, noise in their space grows by √(rank/(p−1)).
_LEAST_RANK = 4  # Looking for a lower one first would save less than a call costs.
_TABLE_NOISE = 4  # Over a whole table, a prediction has up to this times the noise at the centre.
_HELD_OUT = 3 * PILOT  # Probes that measure a head's error.
_HELD_OUT_SIZE = 0.8  # They are a little smaller than the table's, so they stay in the region.
_SHRINKS = (4, 16, 64)  # Of a probe whose score was too large. They add less noise than the logit.
_ENTRIES_AT_ONCE = 2**18  # Of a table, which bounds the memory that their indices take.


async def visit(
    problem: Problem, residual: Residual, site: Site, earlier: Head | None, rounds: int
) -> tuple[Head | None, np.ndarray | None]:
    """Returns the head as it is now known, or None. If it must wait for a better z, also its v.

    Args:
        residual: The answers, less the linear part and any far weaker heads.
        earlier: What is known of this head already.
        rounds: How many rounds came before. Later ones are less choosy, and use a larger K.
    """
    if not site.is_certain() or Z_USUAL * norm(site.q) > problem.view.domain.radius:
        return None, None
    values = await read_values(problem, residual.during("values"), site)
    if values is None or not abs(site.z @ values.rise) > NOISE_BOUND * values.error:
        return None, None
    boost = 2 ** (rounds // 2)
    region = await open_region(problem, residual.during("regions"), site, values, boost)
    if region is None:
        return None, values.rise

    # Over a table, the noise is some three times that at the centre.
    noise = Z_USUAL * region.noise / site.own.gain
    normal_error, error = _errors_of(region, noise, problem.width)
    can_polish = polish.is_cheap(len(site.others) + 1, problem.width)
    corrected = earlier and earlier.corrected(centre_of(region))
    if earlier and (can_polish or not earlier.needs_table(problem.aim) or error > _USELESS):
        return corrected, None
    if not earlier:
        height = abs(site.z @ values.rise) / norm(values.rise)  # About 1 for a typical z.
        shortfall = error * SAFETY / problem.aim
        # Beyond an error of 1, the reading would be noise, and could not even judge itself.
        useless = error > (_USELESS if height < 1 else 1)
        worth_waiting = shortfall > 1
        if can_polish:
            # A head that is too rough to give its boundary must be sought again anyway. But one
            # head in four has a height under a third, so unless such pass, a polish will come.
            worth_waiting |= normal_error > USABLE_ERROR
            worth_waiting &= Z_USUAL * shortfall * height <= 1
        if useless or (worth_waiting and rounds == 0 and height <= 1):
            return None, values.rise

    region.residual = residual.during("scores")
    head = await read_head(region, problem.rng)
    if head is None or not head.table_error < _USELESS * site.own.gain:
        return corrected, None
    return earlier.merged(head) if earlier else head, None


def centre_of(region: Region) -> Centre:
    """Returns what a region has measured already. b(q₀) came from scores with twice the noise."""
    b = region.sign * region.u.gradient
    b_error = 2 * region.noise * max(1 / region.u.size, norm(b) / BILINEAR_RMS)
    v = region.sign * region.values.rise
    return Centre(region.q.centre, b, b_error, v, region.values.error)


def _errors_of(region: Region, noise: float, rank: int) -> tuple[float, float]:
    """Returns a head's `normal_error` and `table_error`, if each score has this noise.

    The short axis of each ellipsoid is read less well, and is one of `rank` directions.
    """
    error = noise * (1 + region.u.squeeze**-2 / rank) ** 0.5 / (region.u.size * region.q.size)
    return error / region.q.squeeze / rank**0.5, error


async def read_head(region: Region, rng: np.random.Generator) -> Head | None:
    """Returns the head, or None if held-out probes show that the region leaked."""
    centre, gradient = region.q.centre, region.q.gradient
    width = len(centre)
    y = geometry.simplex(rng, width)
    u = region.u.points(geometry.centred_basis(rng, region.u.centre))
    # Trying a row first pays only if it is a small part of the table.
    if width > _HELD_OUT + PILOT and not await _row_is_affine(region, u[0], y, rng):
        return None
    (space, table), rank = await _read_table(region, u, region.q.points(y), rng)

    # Both sets of points are simplices, so undoing them is well conditioned.
    slopes = geometry.squeezed(table @ y / len(y), gradient, 1 / region.q.squeeze) / region.q.size
    right = region.sign * np.column_stack([slopes, table.mean(axis=1) - slopes @ centre])
    if space is None:
        scoring = Factored(None, np.linalg.solve(u, right)[None])
    else:
        scoring = Factored(np.linalg.solve(u, space)[None], right[None])

    # Held-out probes share each q in twos, so that their differences are free of its noise.
    u = region.u.points(_held_out(rng, _HELD_OUT, width))
    q = region.q.points(_held_out(rng, _HELD_OUT // 2, width)).repeat(2, axis=0)
    predicted = region.sign * np.vecdot(score_vectors(scoring, q)[:, 0], u)
    misses = (await region.scores(u, q) - predicted) / _HELD_OUT_SIZE**2
    larger = abs(predicted).reshape(-1, 2).max(axis=1)
    misfit = rms(as_at_zero(misses[::2] - misses[1::2], larger)) / 2**0.5
    whole_misfit = rms(as_at_zero(misses[::2], larger))
    # The prediction itself rounds K·z·b(q), in float64.
    noise = max(region.noise, np.finfo(float).eps * norm(gradient) * rms(q))
    if not max(misfit / noise, whole_misfit / region.whole_noise) < _TABLE_NOISE * NOISE_BOUND:
        return None
    normal = gradient / norm(gradient)
    read_on = Boundary(normal, -normal @ centre, 0.0, rms(centre) + region.q.size)
    errors = _errors_of(region, max(misfit, region.noise), rank)
    return Head(scoring, centre_of(region), read_on, *errors)


async def _row_is_affine(
    region: Region, u: np.ndarray, y: np.ndarray, rng: np.random.Generator
) -> bool:
    """Tests one row. A head that was never found would switch at some of its columns."""
    moves = np.vstack([y, _held_out(rng, PILOT, len(u))])
    row = await region.scores(u, region.q.points(moves))
    saturated = abs(row[: len(y)]).max() > 2 * READABLE  # That proves nothing either way.
    return (
        saturated
        or geometry.fit_plane(moves, row)[2] < _TABLE_NOISE * NOISE_BOUND * region.whole_noise
    )


async def _read_table(
    region: Region, u: np.ndarray, q: np.ndarray, rng: np.random.Generator
) -> tuple[Factored, int]:
    """Returns the table, as its column space and the coefficients in that; and its rank."""
    width = len(u)
    rank = _LEAST_RANK
    columns = np.empty((width, 0))
    while (done := columns.shape[1]) < rank + _SPARE_COLUMNS:
        # Growing by a tenth keeps the calls few at high rank, and wastes no more than that.
        wanted = max(rank + _SPARE_COLUMNS, done * 11 // 10)
        columns = np.hstack([columns, await _all_scores(region, u, q[done:wanted])])
        if columns.shape[1] == len(q):
            return Factored(None, columns), width
        space, strengths, _ = np.linalg.svd(columns - columns.mean(axis=0), full_matrices=False)
        # Noise alone gives singular values up to this. Real noise can be a few times the pilot's.
        floor = region.noise * np.sqrt(columns.shape).sum()
        least = strengths[: width - 1][-1]  # Centring leaves one dimension fewer.
        rank = max(1, np.sum(strengths > _TABLE_NOISE * np.clip(least, floor, NOISE_BOUND * floor)))

    # Each row of `mix` sums to 1, so that its token keeps the centre K·z.
    mix = 1 / width + geometry.simplex(rng, rank) @ space[:, :rank].T / width**0.5
    # What all of a column's scores share, K·z·b(q), has a direction that is known exactly.
    space = np.column_stack([np.full(width, width**-0.5), space[:, :rank]])
    coefficients = np.linalg.solve(mix @ space, await _all_scores(region, mix @ u, q[done:]))
    return Factored(space, np.hstack([space.T @ columns, coefficients])), rank


async def _all_scores(region: Region, u: np.ndarray, q: np.ndarray) -> np.ndarray:
    """Returns the score of every u against every q."""
    table = np.empty((len(u), len(q)))
    for start in range(0, table.size, _ENTRIES_AT_ONCE):
        entries = np.arange(start, min(start + _ENTRIES_AT_ONCE, table.size))
        rows, columns = np.divmod(entries, len(q))
        answers = await region.residual.ask_pairs(Pairs(u, q, rows, columns))
        table[rows, columns] = region.to_scores(answers, u, rows)

    # A large score has lost digits. Ask again with a smaller probe, and extend the line.
    large = abs(table) > READABLE
    for shrink in _SHRINKS:
        if large.any():
            rows, columns = np.nonzero(large)
            moves = (u[rows] - region.u.centre) / shrink
            jobs = (region.scores(region.u.centre + sign * moves, q[columns]) for sign in (1, -1))
            out, back = await gather(jobs)
            table[large] = (out + back) / 2 + shrink * (out - back) / 2
            large[rows, columns] = np.maximum(abs(out), abs(back)) > READABLE
    return table


def _held_out(rng: np.random.Generator, count: int, width: int) -> np.ndarray:
    """Draws moves that are shorter than the corners of a simplex."""
    moves = rng.standard_normal((count, width))
    return moves * _HELD_OUT_SIZE * width**0.5 / np.linalg.norm(moves, axis=1, keepdims=True)
