"""A recovered model as new factors of another layer's form: its head size, groups and angles.

Heads that share keys and values in the layer must get one K and one V. That is the span of the
group's matrices, or under rotary positions one head's keys, with each pair moved to the layer's
nearest angle. Each head's Q and O then follow by least squares.
"""

import numpy as np
from scipy.optimize import linear_sum_assignment

from jax_extract.checkpoints.export.factors import Factors, factors_of_model, padded
from jax_extract.checkpoints.running.target import Target
from jax_extract.model.attention import Attention
from jax_extract.model.positions import LONG, turned
from jax_extract.results.balancing import reciprocal, shrinking_scales

# The distances at which queries are fitted to their group's keys. Slow pairs need far ones.
_DISTANCES = np.unique(np.geomspace(1, LONG, 16).astype(int)) - 1


def new_factors(model: Attention, target: Target) -> Factors:
    """Returns factors for the model, with the target's shape and positions."""
    shape = target.layer.storage.shape
    module, _ = target.sublayer()
    own = Factors(*(padded(factor, shape.heads) for factor in factors_of_model(model)))
    angles = padded(model.filled_positions.angles, shape.heads)
    values = own.values @ own.out
    if module.buckets or module.alibi:  # The bias stays, so each head goes where its own bias is.
        both = (target.truth().attention.filled_positions, model.filled_positions)
        theirs, ours = (padded(each.bias(np.arange(LONG)), shape.heads) for each in both)
        _, heads = linear_sum_assignment(np.linalg.norm(theirs[:, None] - ours, axis=2))
    else:
        heads = _by_shared_values(values, shape.heads // shape.key_heads, shape.value_size)

    # The factors are found with rotary pairs side by side, and then put in the layer's order.
    pairs = module.rotary.pairs.T.ravel() if module.rotary else np.zeros(0, int)
    order = np.argsort(np.append(pairs, np.setdiff1d(range(shape.key_size), pairs)))
    groups = []
    for group in np.reshape(heads, (shape.key_heads, -1)):
        if module.rotary:
            wanted = padded(np.array(module.rotary.angles), (shape.key_size + 1) // 2)
            K, mixing = _rotary_keys(own.keys[group], angles[group], wanted, shape.key_size)
            Q = mixing @ own.queries[group].mT
        else:  # Without rotation the keys' bias, in their last row, cancels in the softmax.
            K, Q = _shared_factor(own.keys[group, :-1] @ own.queries[group].mT, shape.key_size)
        V, out = _shared_factor(values[group], shape.value_size)
        groups.append((Q[:, order].mT, padded(K[:, order], model.width + 1)[None], V[None], out))
    return Factors(*map(np.concatenate, zip(*groups, strict=True))).balanced()


def _rotary_keys(
    keys: np.ndarray, angles: np.ndarray, wanted: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns one K [width + 1, size] for a group, and each head's keys in terms of it.

    Args:
        keys: Each head's recovered keys, [heads, width + 1, rank].
        angles: The angles of their pairs, [heads, rank/2].
        wanted: The layer's angles.
        size: The layer's size of keys.
    """
    best = np.argmax(np.count_nonzero(keys.any(axis=1), axis=1))  # The head with the most pairs.
    pairs = keys[best].reshape(len(keys[best]), -1, 2).copy()
    pairs[..., 1] *= np.copysign(1, angles[best])  # The mirror image of a pair turns the other way.
    strengths = np.linalg.norm(pairs, axis=(0, 2))
    gaps = (abs(angles[best])[:, None] - wanted) ** 2 * (strengths > 0)[:, None]
    ours, theirs = linear_sum_assignment(gaps)
    placed = np.zeros((len(pairs), len(wanted), 2))
    placed[:, theirs] = pairs[:, ours] * reciprocal(strengths)[ours, None]
    shared = placed.reshape(len(pairs), -1)
    rows, _ = shrinking_scales(np.concatenate(keys, axis=1))

    def at_distances(factor: np.ndarray, turns: np.ndarray) -> np.ndarray:
        moved = turned(factor, -_DISTANCES[:, None, None] * turns)
        moved[:, -1] -= factor[-1]  # The bias scores only as it differs from that at distance 0.
        return np.concatenate(moved / rows[:, None])

    inverse = np.linalg.pinv(at_distances(shared, wanted)[:, :size])
    return shared[:, :size], inverse @ np.stack(list(map(at_distances, keys, angles)))


def _shared_factor(matrices: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Factors matrices [heads, rows, columns] as one [rows, size] times a [size, columns] each."""
    whole = np.concatenate(matrices, axis=1)
    rows, columns = shrinking_scales(whole)
    span = _span(whole / np.outer(rows, columns), size)
    return span * rows[:, None], span.T @ (matrices / rows[:, None])


def _span(matrix: np.ndarray, size: int) -> np.ndarray:
    """Returns orthonormal columns for its strongest directions, and zeros if it has too few."""
    return padded(np.linalg.svd(matrix, full_matrices=False).U[:, :size], len(matrix), size)


def _by_shared_values(values: np.ndarray, members: int, size: int) -> list[int]:
    """Orders the heads so that each run of `members` reads its values from the same directions."""
    values = values / np.outer(*shrinking_scales(np.linalg.norm(values, axis=0)))
    order = list(range(len(values)))
    for start in range(0, len(order) - members, members) if members > 1 else ():
        span = _span(values[order[start]], size)
        rest = values[order[start:]]
        outside = np.linalg.norm(rest - span @ (span.T @ rest), axis=(1, 2))
        shares = outside * reciprocal(np.linalg.norm(rest, axis=(1, 2)))
        order[start:] = [order[start + i] for i in np.argsort(shares, kind="stable")]
    return order
