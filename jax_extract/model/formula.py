"""The attention formula, as pure functions of JAX arrays.

They use only the array API, so NumPy arrays go through the same lines. That is how a handful of
sequences is answered on the host without a compilation for each new shape.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float, Int

from jax_extract.model.norm import Norm
from jax_extract.model.positions import Positions, turned
from jax_extract.numerics.arithmetic import triangle

Array: TypeAlias = Any
"""Of JAX or of NumPy."""


class Factored(NamedTuple):
    """One matrix a head, as `left @ right`. A matrix of full rank has no `left`."""

    left: Any
    """[heads, width, rank], or None for the identity."""
    right: Any
    """[heads, rank, columns]."""

    def dense(self) -> Any:
        return self.right if self.left is None else self.left @ self.right

    def compact(self) -> np.ndarray:
        """NumPy matrices with only `rank` rows, whose columns have the same products."""
        return self.right if self.left is None else triangle(self.left) @ self.right


def in_pairs(matrices: Factored) -> Factored:
    """With a left factor and an even rank, since rotary positions turn coordinates in pairs."""
    left, right = matrices
    heads, rank, _ = right.shape
    left = np.broadcast_to(np.eye(rank), (heads, rank, rank)) if left is None else left
    whole, spare = (0, 0), (0, rank % 2)
    return Factored(np.pad(left, (whole, whole, spare)), np.pad(right, (whole, spare, whole)))


class Parameters(NamedTuple):
    """`scoring` is [W_h | w_h], which turns (q, 1) into b_h(q), and `values` is v_h.

    An answer is a vector, so `values`, `skip` and `offset` end in an axis of outputs.
    """

    scoring: Factored
    values: Factored
    skip: Any
    offset: Any


def apply(
    parameters: Parameters,
    X: Float[Array, "batch length width"],
    bias: Any = 0.0,
    norm: Norm | None = None,
    positions: Positions | None = None,
) -> Float[Array, "batch outputs"]:
    """f(X) = offset + skip·x_N + Σ_h Σ_i softmax_i(score_hi + bias_i) norm(x_i)ᵀv_h."""
    left, right = parameters.values
    means = mean_tokens(parameters.scoring, norm(X) if norm else X, bias, positions)
    if left is not None:
        means = (means.swapaxes(0, 1) @ left).swapaxes(0, 1)
    size = right.shape[0] * right.shape[1]
    heads = means.reshape(len(X), size) @ right.reshape(size, right.shape[2])
    return parameters.offset + X[:, -1] @ parameters.skip + heads


def mean_tokens(
    scoring: Factored,
    X: Float[Array, "batch length width"],
    bias: Any = 0.0,
    positions: Positions | None = None,
) -> Float[Array, "batch heads width"]:
    """Each head's attention-weighted mean token. Every output is linear in these."""
    return X[:, -1:] + softmax(scores(scoring, X, positions) + bias) @ (X - X[:, -1:])


def scores(
    scoring: Factored, X: Float[Array, "batch length width"], positions: Positions | None = None
) -> Float[Array, "batch heads length"]:
    """Each token's score less the last one's, which the softmax ignores and rounding does not."""
    if positions is None:
        return score_vectors(scoring, X[:, -1]) @ (X - X[:, -1:]).swapaxes(1, 2)
    distances = np.arange(X.shape[1])[None, ::-1]
    found = scores_at(scoring, positions, X, X[:, -1], distances)
    xp = found.__array_namespace__()
    return xp.where(distances < positions.window, found - found[..., -1:], -xp.inf)


def scores_at(
    scoring: Factored,
    positions: Positions,
    x: Float[Array, "batch #tokens width"],
    q: Float[Array, "batch width"],
    distances: Int[np.ndarray, "#batch tokens"],
) -> Float[Array, "batch heads tokens"]:
    """The scores of tokens x that stand at these distances before q, whatever the window."""
    heads, width, rank = scoring.left.shape
    keys = x.reshape(-1, width) @ scoring.left.swapaxes(0, 1).reshape(width, heads * rank)
    keys = keys.reshape(*x.shape[:2], heads, rank) + positions.key_bias
    z = score_vectors(Factored(None, scoring.right), q)[:, None]
    products = keys * turned(z, distances[..., None, None] * positions.angles)
    return products.sum(axis=-1).swapaxes(1, 2) + positions.bias(distances).swapaxes(0, 1)


def score_vectors(
    scoring: Factored, q: Float[Array, "batch width"]
) -> Float[Array, "batch heads width"]:
    """b_h(q) = W_h q + w_h for each row of q."""
    left, right = scoring
    heads, rank, columns = right.shape
    flat = right.reshape(heads * rank, columns)
    inner = (q @ flat[:, :-1].T + flat[:, -1]).reshape(len(q), heads, rank)
    return inner if left is None else (inner.swapaxes(0, 1) @ left.swapaxes(1, 2)).swapaxes(0, 1)


def softmax(scores: Float[Array, "*rows length"]) -> Float[Array, "*rows length"]:
    xp = scores.__array_namespace__()
    weights = xp.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)
