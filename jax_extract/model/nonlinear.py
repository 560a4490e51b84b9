"""Scores that are not bilinear: normalised queries and keys, and a cap.

With the key k = x·K_h + key_bias_h and the query z = Q_h·(q, 1), a token x scores

    cap·tanh(k·R^Δ z / (a_h(x)·b_h(q)·cap))

where a_h and b_h are the RMS that a norm divides the key and the query by. The norms' gains fold
into K and Q, so a_h and b_h need factors of their own.
"""

import math
from typing import Any, Self

import numpy as np
from jaxtyping import Float

from jax_extract.model.base import Array, Part, require_axes


class HeadNorm(Part):
    """The RMSNorm of the keys or of the queries, as the divisor √(‖(x, 1)·factors‖² + ε).

    There is one group for each head, or a single one if the norm spans all heads, as in OLMo 2.
    """

    factors: Float[Array, "groups width+1 size"]
    epsilon: Float[Array, " groups"]

    def divisors(self, X: Float[Array, "batch length width"]) -> Array:
        """Returns [batch, groups, length]."""
        groups, rows, size = self.factors.shape
        flat = self.factors.swapaxes(0, 1).reshape(rows, groups * size)
        inner = (X @ flat[:-1] + flat[-1]).reshape(*X.shape[:2], groups, size)
        square = ((inner * inner).sum(axis=3) + self.epsilon).clip(0)
        return (square + (square == 0)).swapaxes(1, 2) ** 0.5

    @property
    def usual(self) -> Float[np.ndarray, " groups"]:
        """The RMS of the divisors, over tokens with standard normal entries."""
        return np.sqrt(np.sum(self.factors**2, axis=(1, 2)) + self.epsilon)

    def of_usual_size_one(self) -> Self:
        """Returns the norm with its divisors divided by `usual`."""
        usual = self.usual
        factors = self.factors / usual[:, None, None]
        return self.but(factors=factors, epsilon=self.epsilon / usual**2)

    def of_heads(self, heads: Any) -> Self:
        if len(self.epsilon) == 1:
            return self
        return self.but(factors=self.factors[heads], epsilon=self.epsilon[heads])

    def require_valid(self) -> None:
        require_axes(factors=(self.factors, "groups rows size"), epsilon=(self.epsilon, "groups"))


class NonlinearScores(Part):
    """What a layer does to its scores beyond the product. A step that it lacks is None.

    Attributes:
        key_bias: It no longer cancels in the softmax, so it is held here and not with the angles.
        cap: The scores stay between ± this.
    """

    key_bias: Float[Array, "heads rank"]
    key_norm: HeadNorm | None = None
    query_norm: HeadNorm | None = None
    cap: float | None = None

    def __call__(self, products: Array, x: Array, q: Array) -> Float[Array, "batch heads tokens"]:
        """Returns the scores, from the products of the keys of x with the query of q."""
        if self.key_norm and self.query_norm:
            products = products / (self.key_norm.divisors(x) * self.query_norm.divisors(q[:, None]))
        if self.cap is None:
            return products
        return self.cap * products.__array_namespace__().tanh(products / self.cap)

    def of_heads(self, heads: Any) -> Self:
        """Returns the part for the heads that an index or a mask picks."""
        return self.but(
            key_bias=self.key_bias[heads],
            key_norm=self.key_norm and self.key_norm.of_heads(heads),
            query_norm=self.query_norm and self.query_norm.of_heads(heads),
        )

    def describe(self) -> list[str]:
        found = []
        if self.key_norm:
            is_shared = len(self.key_norm.epsilon) < len(self.key_bias)
            found.append(f"queries and keys normalised {'across' if is_shared else 'within'} heads")
        if self.cap is not None:
            found.append(f"scores capped at {float(self.cap):.3g}")
        return found

    def require_valid(self) -> None:
        norms = [each for each in (self.key_norm, self.query_norm) if each]
        groups = (1, len(self.key_bias))
        if len(norms) == 1 or any(len(each.epsilon) not in groups for each in norms):
            raise ValueError("queries and keys need a norm each, for every head or for all at once")
        if self.cap is not None and not 0 < self.cap < math.inf:
            raise ValueError(f"there is no cap of {self.cap} on scores")
