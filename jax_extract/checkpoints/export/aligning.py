"""A recovered model as factors near those of the layer that it was recovered from.

Answers determine only each head's products K·Qᵀ and V·O, and not the order of the heads. Code that
a checkpoint does not record may depend on more: rotary positions on the basis of K and Q, and ALiBi
on a head's index. So the layer's own factors are moved as little as will give the recovered
products. Whatever the code then does with them, it gets what it got from the original.
"""

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from jax_extract.checkpoints.export.factors import Factors
from jax_extract.model.attention import Attention
from jax_extract.numerics.arithmetic import norm
from jax_extract.results.balancing import reciprocal, shrinking_scales

_NEAR = 0.3  # Unrelated heads are 1 or more apart, and a rough result within 0.1 of its own.
_SAME = 1e-12  # Heads whose scores agree to rounding answer as one.

# Directions of a factor that are weaker than this share of its mean are left as they are, since
# noise would move the other factor far. Each later value is tried only if the fit needs it.
_DAMPINGS = (3e-2, 1e-3, 1e-5, 1e-7, 1e-9)


def aligned(model: Attention, own: Factors, aim: float) -> Factors | None:
    """Returns factors near `own` that have the model's heads, or None if it has other heads.

    The products are fitted to within the relative error `aim`, if the factors' sizes allow that.
    """
    centring = np.eye(model.width + 1)
    if model.norm == "layer":  # Its output has no mean, so a kernel's mean does not show.
        centring[:-1, :-1] -= 1 / model.width
    queries = (centring @ own.queries).mT
    keys, values = centring[:-1] @ own.keys, centring[:-1] @ own.values
    members = len(queries) // len(keys)
    own_v = values.repeat(members, axis=0) @ own.out
    wanted = _in_layer_order(model, keys.repeat(members, axis=0) @ queries, own_v)
    if wanted is None:
        return None
    scoring, v = wanted
    moved = Factors(*map(np.copy, own))
    # A head that the model lacks must add nothing. Its values may serve other heads, so O goes.
    moved.out[own_v.any(axis=(1, 2)) & ~v.any(axis=(1, 2))] = 0
    for group, heads in enumerate(np.arange(len(queries)).reshape(-1, members)):
        key_step, query_steps = _steps(keys[group], queries[heads], scoring[heads], aim)
        moved.keys[group, :-1] += key_step
        moved.queries[heads] += query_steps.mT
        value_step, out_steps = _steps(values[group], moved.out[heads], v[heads], aim)
        moved.values[group, :-1] += value_step
        moved.out[heads] += out_steps
    return moved


def _in_layer_order(
    model: Attention, own_scoring: np.ndarray, own_v: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns the model's [W | w] and v in the layer's order of heads, or None if any is not near.

    Heads of the layer with the same scores share one recovered head. Any others get no values.
    """
    found_scoring, found_v = model.scoring, model.value_factors.dense()
    gaps = _gaps(found_scoring, own_scoring)
    heads, matches = linear_sum_assignment(gaps + _gaps(found_v, own_v))
    unmatched = set(range(len(own_scoring))) - set(matches)
    scoring, v = own_scoring.copy(), np.zeros_like(own_v)
    for head, match in zip(heads, matches, strict=True):
        rounding = _SAME * norm(own_scoring[match])
        twins = {h for h in unmatched if norm(own_scoring[h] - own_scoring[match]) <= rounding}
        unmatched -= twins
        sharing = [match, *twins]
        together = own_v[sharing].sum(axis=0)
        missing = found_v[head] - together
        if gaps[head, match] > _NEAR or norm(missing) > _NEAR * norm(together):
            return None
        scoring[sharing] = found_scoring[head]
        v[sharing] = own_v[sharing] + missing / len(sharing)
    return scoring, v


def _gaps(found: np.ndarray, own: np.ndarray) -> np.ndarray:
    """Returns the distances [found, own] between matrices, relative to the layer's own.

    A matrix of zeros is measured against the largest. Outlying rows and columns are shrunk.
    """
    scale = np.outer(*shrinking_scales(np.linalg.norm(own, axis=0)))
    found, own = ((each / scale).reshape(len(each), scale.size) for each in (found, own))
    sizes = np.linalg.norm(own, axis=1)
    return cdist(found, own) / np.where(sizes > 0, sizes, sizes.max() or 1.0)


def _steps(
    shared: np.ndarray, own: np.ndarray, wanted: np.ndarray, aim: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns small changes to `shared` and to `own` [heads, …], whose product is to be `wanted`.

    The two factors are fitted in turn by ridge regression, with outlying rows and columns shrunk.
    """
    rows, columns = shrinking_scales(np.concatenate(wanted, axis=1))
    goal = np.concatenate(wanted, axis=1) / np.outer(rows, columns)
    left = first_left = shared / rows[:, None]
    right = first_right = np.concatenate(own, axis=1) / columns
    for damping in _DAMPINGS:
        right = right + _ridge(left, goal - left @ right, damping)
        left = left + _ridge(right.T, (goal - left @ right).T, damping).T
        by_head = np.hsplit(goal, len(own)), np.hsplit(left @ right, len(own))
        if all(norm(want - got) <= aim * norm(want) for want, got in zip(*by_head, strict=True)):
            break
    right_step = (right - first_right) * columns
    return (left - first_left) * rows[:, None], np.stack(np.hsplit(right_step, len(own)))


def _ridge(matrix: np.ndarray, goal: np.ndarray, damping: float) -> np.ndarray:
    """Solves matrix @ x = goal, damped at this share of the matrix's RMS singular value."""
    left, strengths, right = np.linalg.svd(matrix, full_matrices=False)
    gains = strengths * reciprocal(strengths**2 + damping**2 * np.mean(strengths**2))
    return right.T @ (gains[:, None] * (left.T @ goal))
