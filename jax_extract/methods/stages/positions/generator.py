"""Small changes of a rotation, as changes of its generator G, with R^Δ = exp(Δ·G).

Slow pairs have nearly equal angles, so a small change of the scores can need a large change of the
pairs, which no descent finds. In G that change is small, and the scores are linear in it. So a fit
moves G freely, and the nearest true rotation is found afterwards.
"""

from typing import Any

import numpy as np
import scipy.linalg

from jax_extract.methods.stages.algebra import low_rank_svd, rank_of
from jax_extract.methods.stages.positions.rotation_fit import Rotation
from jax_extract.methods.stages.positions.rotation_start import from_step, onto_circle
from jax_extract.numerics.arithmetic import joined, norms, triangle
from jax_extract.numerics.significance import NOISE_BOUND, NOISE_MARGIN

_INEXACT = 0.2  # The share of a large change that one linearised fit may have got wrong.
_NULL = 1e-13  # Of the largest singular value. Anything under it is rounding.


def power_changes(angles: Any, change: Any, distances: Any) -> Any:
    """Returns exp(Δ·(G + change)) − exp(Δ·G) to first order, as [*distances, rank, rank].

    That is the integral of R^(Δ−t)·change·R^t over t. Between two pairs, the part of the change
    that commutes with a turn averages out as their angles differ, and the rest as they add.
    """
    xp = change.__array_namespace__()
    # Each 2 × 2 block is z ↦ a·z + b·z̄, for a pair z that is written as a complex number.
    rows = change[0::2] + 1j * change[1::2]
    commuting = (rows[:, 0::2] - 1j * rows[:, 1::2]) / 2
    rest = (rows[:, 0::2] + 1j * rows[:, 1::2]) / 2
    halves = distances[..., None, None] * angles[:, None] / 2
    turns = xp.exp(1j * halves)
    scaled = distances[..., None, None] * turns
    a = commuting * (scaled * turns.mT * xp.sinc((halves - halves.mT) / np.pi))
    b = rest * (scaled * turns.mT.conj() * xp.sinc((halves + halves.mT) / np.pi))
    rows = xp.stack([a + b, 1j * (a - b)], axis=-1)
    return xp.stack([rows.real, rows.imag], axis=-3).reshape(*distances.shape, *change.shape)


def with_change(head: Rotation, change: np.ndarray, length: int, error: float) -> Rotation:
    """Returns the rotation nearest to a changed generator, in the coordinates of the old pairs.

    No more pairs start to turn than the `error` calls for, which is that of S at the far end.
    """
    used = head.keys.any(axis=0) & head.queries.any(axis=0)
    generator = np.kron(np.diag(head.angles), [[0, -1], [1, 0]]) + change
    # In the balanced basis, keys and queries have orthogonal columns of the same lengths.
    of_keys, of_queries = triangle(head.keys * used), triangle(head.queries * used)
    left, strengths, right = low_rank_svd(of_keys @ of_queries.T)
    rank = np.count_nonzero(strengths[: used.sum()] > _NULL * strengths[0])
    roots = strengths[:rank] ** 0.5
    basis = of_queries.T @ right[:rank].T / roots
    inverse = (left[:, :rank] / roots).T @ of_keys
    scales = np.outer(roots, roots)
    distances = np.array([1, length // 2, length - 1])
    wanted = inverse @ scipy.linalg.expm(distances[:, None, None] * generator) @ basis
    generator = inverse @ generator @ basis

    def miss(rotation: Rotation) -> float:
        return np.nan_to_num(norms(scales * (rotation.at(distances) - wanted)).max(), nan=np.inf)

    unchanged = Rotation(inverse, basis.T, head.angles)
    allowed = max(NOISE_MARGIN * error, _INEXACT * miss(unchanged))
    seen = rank_of(np.linalg.svdvals(scales * generator), allowed / length, generator.shape)
    turning = 2 * np.count_nonzero(head.angles)
    counts = dict.fromkeys(int(min(each, rank)) for each in (turning, seen + seen % 2, rank))
    choices = [*(_nearest(generator, roots, each) for each in counts), unchanged]
    misses = np.array([miss(each) for each in choices])
    chosen = np.argmax(misses <= max(allowed, NOISE_MARGIN * misses.min()))
    keys, queries, angles = choices[chosen]
    return Rotation(basis @ keys, inverse.T @ queries, angles)


def with_slowest_still(head: Rotation, length: int, error: float) -> np.ndarray:
    """Returns the angles, with zero for as many of the slowest as this far error could explain."""
    far = np.array([length - 1])
    for bound in np.sort(abs(head.angles))[::-1]:
        angles = head.angles * (abs(head.angles) > bound)
        change = head._replace(angles=angles).at(far) - head.at(far)
        if np.linalg.norm(change) <= NOISE_BOUND * error:
            return angles
    return head.angles


def _nearest(generator: np.ndarray, roots: np.ndarray, turning: int) -> Rotation:
    """Returns a rotation of so many dimensions near exp(Δ·generator), in the balanced basis."""
    left, strengths, right = low_rank_svd(np.outer(roots, roots) * generator)
    # With G = U·C·Vᵀ at that rank, the span of U turns, and whatever Vᵀ maps to zero stands still.
    keys = np.append(left[:, :turning], right[turning:].T, axis=1)
    keys[:, :turning] /= roots[:, None]
    keys[:, turning:] *= roots[:, None]
    queries = np.linalg.inv(keys).T
    padding = (0, 0), (0, (len(keys) - turning) % 2)
    still_keys, still_queries = (np.pad(each[:, turning:], padding) for each in (keys, queries))
    still = Rotation(still_keys, still_queries, np.zeros(still_keys.shape[1] // 2))
    if not turning:
        return still
    keys, queries = keys[:, :turning], queries[:, :turning]
    # The turning part is balanced in its turn, since `onto_circle` weighs each coordinate alone.
    left, strengths, right = low_rank_svd(np.outer(roots, roots) * (keys @ queries.T))
    own = strengths[:turning] ** 0.5
    keys = left[:, :turning] * own / roots[:, None]
    queries = right[:turning].T * own / roots[:, None]
    step = onto_circle(scipy.linalg.expm(queries.T @ generator @ keys), own)
    return joined([from_step(keys, step, queries), still], axis=-1)
