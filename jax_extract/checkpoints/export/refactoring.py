"""A recovered model as factors of a given layer's form: its heads, groups, angles and norm."""

from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from jax_extract.checkpoints.export.balancing import strong_scales
from jax_extract.checkpoints.export.factors import Factors
from jax_extract.checkpoints.running.folding import folded
from jax_extract.checkpoints.running.target import Target
from jax_extract.model.attention import Attention
from jax_extract.model.formula import Factored, in_pairs
from jax_extract.model.positions import LONG, Positions, turned
from jax_extract_models import SubLayer

_DISTANCES = np.unique(np.geomspace(1, LONG, 16).astype(int)) - 1
"""At which queries are fitted to their group's keys. Slow pairs differ only at far ones."""


def refactored(model: Attention, target: Target) -> Factors:
    """Return new factors for the model, with the target's shape and positions."""
    shape, (module, params) = target.layer.storage.shape, target.sublayer()
    factors, maps = _padded(model.score_factors, shape.heads), model.value_factors
    values = _with_heads(maps.dense().reshape(model.heads, model.width, -1), shape.heads)
    positions = (model.positions or Positions()).filled(model.heads, factors.right.shape[1])
    keys = np.append(factors.left, _with_heads(positions.key_bias, shape.heads)[:, None], axis=1)
    angles = _with_heads(positions.angles, shape.heads)

    # Rotary pairs are put side by side while the factors are found.
    pairs = module.rotary.pairs.T.ravel() if module.rotary else np.zeros(0, int)
    order = np.append(pairs, np.setdiff1d(range(shape.key_size), pairs))
    wanted = np.zeros(-(-shape.key_size // 2))
    wanted[: len(pairs) // 2] = target.layer.angles

    groups = _groups(values, shape.key_heads, shape.value_size)
    if module.buckets or module.alibi:  # The bias stays, so each head goes where its own bias is.
        tables = (each.bias(np.arange(LONG)) for each in (_positions(module, params), positions))
        theirs, ours = (_with_heads(each, shape.heads) for each in tables)
        groups = linear_sum_assignment(np.linalg.norm(theirs[:, None] - ours, axis=2))[1]
        groups = groups.reshape(shape.key_heads, -1)
    K, Q, V, out = (list[np.ndarray]() for _ in range(4))
    for group in groups:
        own = Factored(keys[group], factors.right[group])
        shared, queries = _scores(own, angles[group], wanted, shape.key_size)
        K, Q = [*K, shared[:, np.argsort(order)]], [*Q, *queries[:, np.argsort(order)].mT]
        shared, mixing = _with_shared_factor(values[group], shape.value_size)
        V, out = [*V, np.pad(shared, ((0, 1), (0, 0)))], [*out, *mixing]
    return Factors(np.array(Q), np.array(K), np.array(V), np.array(out))


def _positions(module: SubLayer, params: dict[str, Any]) -> Positions:
    return folded(module, params).filled_positions


def _scores(
    heads: Factored, angles: np.ndarray, wanted: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """One group's keys [width + 1, size] and queries [heads, size, width + 1]."""
    keys, queries = heads
    if not wanted.any():
        whole = np.append(keys[:, :-1], 0 * keys[:, -1:], axis=1) @ queries
        return _with_shared_factor(whole, size)

    # The head with the most pairs gives the keys. Each pair goes to the nearest angle.
    best = np.argmax(np.count_nonzero(keys.any(axis=1), axis=1))
    pairs = keys[best].reshape(len(keys[best]), -1, 2)
    strengths = np.linalg.norm(pairs, axis=(0, 2))
    pairs = pairs * np.stack([np.ones(len(strengths)), np.copysign(1, angles[best])], axis=1)
    gaps = (abs(angles[best])[:, None] - wanted) ** 2 + (strengths == 0)[:, None]
    ours, theirs = linear_sum_assignment(gaps * (strengths > 0)[:, None])
    placed = np.zeros((len(pairs), len(wanted), 2))
    placed[:, theirs] = pairs[:, ours] / np.where(strengths, strengths, 1)[ours, None]
    shared = placed.reshape(len(pairs), -1)

    rows, _ = strong_scales(np.hstack(list(keys)))

    # A key's last row is its bias, which scores only as it differs from that at distance 0.
    def at_distances(factor: np.ndarray, turns: np.ndarray) -> np.ndarray:
        moved = turned(factor, -_DISTANCES[:, None, None] * turns)
        moved[:, -1] -= factor[-1]
        return np.concatenate(moved / rows[:, None])

    inverse = np.linalg.pinv(at_distances(shared, wanted)[:, :size])
    mixing = np.stack([inverse @ at_distances(*each) for each in zip(keys, angles, strict=True)])
    return _balanced(shared[:, :size], mixing @ queries)


def _with_shared_factor(matrices: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Factor matrices [heads, rows, columns] as one [rows, size] times one [size, columns] each."""
    whole = np.hstack(list(matrices))
    rows, columns = strong_scales(whole)
    span = _span(whole / rows[:, None] / columns, size)
    return _balanced(span * rows[:, None], span.T @ (matrices / rows[:, None]))


def _balanced(keys: np.ndarray, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of one size, so that a narrow float type holds both."""
    ratio = (np.linalg.norm(queries) / np.linalg.norm(keys)) ** 0.5 or 1.0
    return keys * ratio, queries / ratio


def _span(matrix: np.ndarray, size: int) -> np.ndarray:
    """Orthonormal columns for its strongest directions, and zeros if it has too few."""
    left = np.linalg.svd(matrix, full_matrices=False)[0][:, :size]
    return np.pad(left, ((0, 0), (0, size - left.shape[1])))


def _groups(values: np.ndarray, count: int, size: int) -> np.ndarray:
    """The heads [groups, members] that read their values from the same directions."""
    left, members, groups = list(range(len(values))), len(values) // count, []
    if members == 1:
        return np.array(left)[:, None]
    rows, columns = strong_scales(np.sqrt(np.sum(values**2, axis=0)))
    values = values / rows[:, None] / columns
    while left:
        span, own = _span(values[left[0]], size), values[left]
        outside = np.linalg.norm(own - span @ (span.T @ own), axis=(1, 2))
        outside /= np.maximum(np.linalg.norm(own, axis=(1, 2)), 1e-300)
        groups.append([left[i] for i in np.argsort(outside, kind="stable")[:members]])
        left = [head for head in left if head not in groups[-1]]
    return np.array(groups)


def _padded(scoring: Factored, heads: int) -> Factored:
    """With both factors, an even rank, and so many heads."""
    return Factored(*(_with_heads(each, heads) for each in in_pairs(scoring)))


def _with_heads(array: np.ndarray, heads: int) -> np.ndarray:
    return np.pad(array, [(0, heads - len(array))] + [(0, 0)] * (array.ndim - 1))
