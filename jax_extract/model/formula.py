"""The attention formula, as pure functions of JAX arrays.

They use only the array API, so NumPy arrays go through the same lines. That is how a handful of
sequences is answered on the host without a compilation for each new shape.
"""

from typing import Any, NamedTuple, TypeAlias

from jaxtyping import Float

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


class Parameters(NamedTuple):
    """`scoring` is [W_h | w_h], which turns (q, 1) into b_h(q), and `values` is v_h.

    An answer is a vector, so `values`, `skip` and `offset` end in an axis of outputs.
    """

    scoring: Factored
    values: Factored
    skip: Any
    offset: Any


def apply(
    parameters: Parameters, X: Float[Array, "batch length width"], bias: Any = 0.0
) -> Float[Array, "batch outputs"]:
    """f(X) = offset + skip·q + Σ_h Σ_i softmax_i(x_i·b_h(q) + bias_i) x_iᵀv_h."""
    left, right = parameters.values
    means = mean_tokens(parameters.scoring, X, bias)
    if left is not None:
        means = (means.swapaxes(0, 1) @ left).swapaxes(0, 1)
    size = right.shape[0] * right.shape[1]
    heads = means.reshape(len(X), size) @ right.reshape(size, right.shape[2])
    return parameters.offset + X[:, -1] @ parameters.skip + heads


def mean_tokens(
    scoring: Factored, X: Float[Array, "batch length width"], bias: Any = 0.0
) -> Float[Array, "batch heads width"]:
    """Each head's attention-weighted mean token. Every output is linear in these."""
    return X[:, -1:] + softmax(scores(scoring, X) + bias) @ (X - X[:, -1:])


def scores(
    scoring: Factored, X: Float[Array, "batch length width"]
) -> Float[Array, "batch heads length"]:
    """Each token's score less the last one's, which the softmax ignores and rounding does not."""
    return score_vectors(scoring, X[:, -1]) @ (X - X[:, -1:]).swapaxes(1, 2)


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
