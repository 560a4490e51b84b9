"""Attention's scores and weights, as pure functions of JAX or NumPy arrays.

Head h scores a token x for the query token q by x·b_h(q), where b_h(q) = W_h q + w_h. `scoring`
holds the matrices [W_h | w_h]. Positions change the score as `positions.py` says.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jax_extract.model.base import Array
from jax_extract.model.positions import Positions, turned
from jax_extract.numerics.arithmetic import triangle


class Factored(NamedTuple):
    """One matrix for each head, as `left @ right`. A matrix that is held whole has no `left`."""

    left: Any  # [heads, width, rank], or None for the identity.
    right: Any  # [heads, rank, columns].

    def dense(self) -> Array:
        return self.right if self.left is None else self.left @ self.right

    def compact(self) -> np.ndarray:
        """Returns NumPy matrices of only `rank` rows, whose columns have the same products."""
        return self.right if self.left is None else triangle(self.left) @ self.right

    def of_heads(self, heads: Any) -> "Factored":
        """Returns the matrices of the heads that an index or a mask picks."""
        return Factored(None if self.left is None else self.left[heads], self.right[heads])


def in_pairs(matrices: Factored) -> Factored:
    """Returns the same matrices with a left factor and an even rank, as rotary positions need."""
    left, right = matrices
    heads, rank, _ = right.shape
    if left is not None and rank % 2 == 0:
        return matrices
    if left is None:
        left = np.broadcast_to(np.eye(rank), (heads, rank, rank))
    left = np.pad(left, ((0, 0), (0, 0), (0, rank % 2)))
    right = np.pad(right, ((0, 0), (0, rank % 2), (0, 0)))
    return Factored(left, right)


def score_vectors(
    scoring: Factored, q: Float[Array, "batch width"]
) -> Float[Array, "batch heads width"]:
    """Returns b_h(q) = W_h q + w_h for each row of q."""
    left, right = scoring
    heads, rank, columns = right.shape
    flat = right.reshape(heads * rank, columns)
    inner = (q @ flat[:, :-1].T + flat[:, -1]).reshape(len(q), heads, rank)
    return inner if left is None else (inner.swapaxes(0, 1) @ left.swapaxes(1, 2)).swapaxes(0, 1)


def products_at(
    scoring: Factored,
    positions: Positions,
    x: Float[Array, "batch #tokens width"],
    q: Float[Array, "batch width"],
    distances: Int[Array, "#batch tokens"],
) -> Float[Array, "batch heads tokens"]:
    """Returns the turned products of the keys of x, at these distances, with the query of q."""
    heads, width, rank = scoring.left.shape
    keys = x.reshape(-1, width) @ scoring.left.swapaxes(0, 1).reshape(width, heads * rank)
    keys = keys.reshape(*x.shape[:2], heads, rank)
    z = score_vectors(Factored(None, scoring.right), q)[:, None]
    if positions.angles is not None:
        angles = positions.angles * (positions.angles != 0)  # No gradient starts a pair turning.
        keys = keys + positions.key_bias
        z = turned(z, distances[..., None, None] * angles)
    return (keys * z).sum(axis=-1).swapaxes(1, 2)


def scores_at(
    scoring: Factored, positions: Positions, x: Array, q: Array, distances: Array
) -> Float[Array, "batch heads tokens"]:
    """Returns `products_at` plus any bias by distance, whatever the window."""
    biases = positions.bias(distances).swapaxes(0, 1)
    return products_at(scoring, positions, x, q, distances) + biases


def scores(
    scoring: Factored,
    X: Float[Array, "batch length width"],
    positions: Positions | None = None,
    at: Any = -1,
) -> Float[Array, "batch heads length"]:
    """Returns each token's score for the query at position `at`, or −∞ if it is masked.

    The query's own score is subtracted. The softmax ignores that, and it keeps rounding small.
    """
    q = X[:, at]
    distances = distances_to(at, X.shape[1])
    if positions is None:
        found = score_vectors(scoring, q) @ (X - q[:, None]).swapaxes(1, 2)
    else:
        found = scores_at(scoring, positions, X, q, distances)
        found = found - found[..., at, None]
    return masked(found, distances, positions.window if positions else None)


def distances_to(at: Any, length: int) -> Int[Array, "1 length"]:
    """Returns how far each position lies before the position `at`."""
    return at % length - np.arange(length)[None]


def masked(scores: Array, distances: Array, window: int | None) -> Array:
    """Returns the scores with −∞ for later tokens, and for those beyond the window."""
    xp = scores.__array_namespace__()
    is_seen = (distances >= 0) & (distances < (window or distances.shape[-1]))
    return xp.where(is_seen, scores, -xp.inf)


def softmax(scores: Float[Array, "*rows length"]) -> Float[Array, "*rows length"]:
    xp = scores.__array_namespace__()
    weights = xp.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)
