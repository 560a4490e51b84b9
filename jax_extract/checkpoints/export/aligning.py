"""A recovered model as factors in the gauge of the layer that it was recovered from.

Answers determine only each head's products K·Qᵀ and V·O, and not the order of the heads. Code that
a checkpoint does not record may depend on more: rotary positions on the basis of K and Q, and ALiBi
on a head's slot. So the layer's own factors are moved as little as will give the recovered
products. Whatever the code then does with them, it gets what it got from the original.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from jax_extract.checkpoints.export import balancing
from jax_extract.checkpoints.export.factors import Factors
from jax_extract.model.attention import Attention
from jax_extract.numerics.arithmetic import norm

_NEAR = 0.3  # Unrelated heads are 1 or more apart, and a rough result within 0.1 of its own.
_SAME = 1e-12  # Slots whose scores agree to rounding answer as one head.
_DAMPINGS = (3e-2, 1e-3, 1e-5, 1e-7, 1e-9)
"""Directions of a factor that are weaker than this share of its mean are left as they are, since
noise would move the other factor far. Each later value is tried only if the fit needs it."""


class _Products(NamedTuple):
    """Each head's [W | w] and v."""

    scoring: np.ndarray
    values: np.ndarray


def aligned(model: Attention, own: Factors, error: float) -> Factors | None:
    """Return factors near `own` that have the model's heads, or None if it has other heads.

    The products are fitted to within the relative `error`, if the factors' sizes allow that.
    """
    centred = _centred(own) if model.norm == "layer" else own
    members = len(own.queries) // len(own.keys)
    keys, values = (each[:, :-1] for each in (centred.keys, centred.values))
    held = _Products(
        scoring=keys.repeat(members, axis=0) @ centred.queries.mT,
        values=values.repeat(members, axis=0) @ own.out,
    )
    if (wanted := _in_slots(model, held)) is None:
        return None
    # A slot that the model leaves empty must add nothing. Its values may serve other heads too.
    emptied = held.values.any(axis=(1, 2)) & ~wanted.values.any(axis=(1, 2))
    out = own.out.copy()
    out[emptied] = 0
    moved = Factors(own.queries.copy(), own.keys.copy(), own.values.copy(), out)
    for group in range(len(own.keys)):
        heads = slice(group * members, (group + 1) * members)
        steps = _steps(keys[group], centred.queries[heads].mT, wanted.scoring[heads], error)
        moved.keys[group, :-1] += steps[0]
        moved.queries[heads] += steps[1].mT
        steps = _steps(values[group], out[heads], wanted.values[heads], error)
        moved.values[group, :-1] += steps[0]
        moved.out[heads] += steps[1]
    return moved


def _centred(factors: Factors) -> Factors:
    """Remove each kernel's part along (1, …, 1), which LayerNorm's output never has."""

    def centred(factor: np.ndarray) -> np.ndarray:
        kernel = factor[:, :-1]
        return np.append(kernel - kernel.mean(axis=1, keepdims=True), factor[:, -1:], axis=1)

    queries, keys, values = map(centred, factors[:3])
    return Factors(queries, keys, values, factors.out)


def _in_slots(model: Attention, held: _Products) -> _Products | None:
    """Return the model's products in the layer's order of heads, or None if any is not near.

    Slots with the same scores share one recovered head. Other slots without one get no values.
    """
    found = _Products(model.scoring, model.value_factors.dense())
    scoring_gaps = _gaps(found.scoring, held.scoring)
    heads, slots = linear_sum_assignment(scoring_gaps + _gaps(found.values, held.values))
    spare = set(range(len(held.scoring))) - set(slots)
    wanted = _Products(held.scoring.copy(), np.zeros_like(held.values))
    for head, slot in zip(heads, slots, strict=True):
        rounding = _SAME * norm(held.scoring[slot])
        twins = {s for s in spare if norm(held.scoring[s] - held.scoring[slot]) <= rounding}
        spare -= twins
        sharing = [slot, *twins]
        together = held.values[sharing].sum(axis=0)
        missing = found.values[head] - together
        if scoring_gaps[head, slot] > _NEAR or norm(missing) > _NEAR * norm(together):
            return None
        wanted.scoring[sharing] = found.scoring[head]
        wanted.values[sharing] = held.values[sharing] + missing / len(sharing)
    return wanted


def _gaps(found: np.ndarray, held: np.ndarray) -> np.ndarray:
    """Return the distances [found, held] between matrices, relative to the held ones.

    A held matrix of zeros is measured against the largest. Outlying rows and columns are shrunk.
    """
    rows, columns = balancing.strong_scales(np.sqrt(np.sum(held**2, axis=0)))
    found, held = (each / rows[:, None] / columns for each in (found, held))
    sizes = np.linalg.norm(held, axis=(1, 2))
    sizes = np.where(sizes > 0, sizes, sizes.max() or 1.0)
    gaps = [[norm(ours - theirs) for theirs in held] for ours in found]
    return np.reshape(gaps, (len(found), len(held))) / sizes


def _steps(
    shared: np.ndarray, own: np.ndarray, wanted: np.ndarray, error: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return small changes to `shared` and to `own` [heads, …], so that their product is `wanted`.

    The two factors are fitted in turn by ridge regression, with outlying rows and columns shrunk.
    """
    heads = len(own)
    rows, columns = balancing.strong_scales(np.hstack(list(wanted)))
    goal = np.hstack(list(wanted)) / rows[:, None] / columns
    left = first_left = shared / rows[:, None]
    right = first_right = np.hstack(list(own)) / columns
    for damping in _DAMPINGS:
        right = right + _ridge(left, goal - left @ right, damping)
        left = left + _ridge(right.T, (goal - left @ right).T, damping).T
        misfits = np.hsplit(goal - left @ right, heads)
        goals = np.hsplit(goal, heads)
        if all(norm(m) <= error * norm(g) for m, g in zip(misfits, goals, strict=True)):
            break
    right_step = (right - first_right) * columns
    return (left - first_left) * rows[:, None], np.stack(np.hsplit(right_step, heads))


def _ridge(matrix: np.ndarray, goal: np.ndarray, damping: float) -> np.ndarray:
    """Solve matrix @ x = goal, damped at this share of the matrix's RMS singular value."""
    left, strengths, right = np.linalg.svd(matrix, full_matrices=False)
    gains = strengths * balancing.reciprocal(strengths**2 + damping**2 * np.mean(strengths**2))
    return right.T @ (gains[:, None] * (left.T @ goal))
