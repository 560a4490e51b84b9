"""The answers that a fit rests on, in units that give tokens entries of about 1.

With u = x − q, head h gives x the weight g_h = σ(u·b_h(q) − log m) against m copies of q. Given
those *gates*, an answer is linear in its *features*: each head's mean token q + g_h·u, the token
that a residual connection carries, and 1.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float
from scipy.special import expit

FEW_HEADS = 4
"""What a small layer is taken to have, before its heads are known."""

_BLOCK = 512
"""Samples whose products with a few heads' scores stay in a core's cache."""


class Samples(NamedTuple):
    """Answers to [q+u, q, …, q], with tokens as the heads see them.

    Attributes:
        q: The last token, followed by a 1 for the bias to act on.
        bypass: The last token before any norm, or zeros where there is no residual connection.
        weights: One over the noise of each answer.
    """

    u: Float[np.ndarray, "count width"]
    q: Float[np.ndarray, "count width+1"]
    copies: Float[np.ndarray, " count"]
    bypass: Float[np.ndarray, "count width"]
    answers: Float[np.ndarray, "count outputs"]
    weights: Float[np.ndarray, " count"]

    @property
    def size(self) -> int:
        return len(self.copies)

    @property
    def width(self) -> int:
        return self.u.shape[1]

    def share_fitted(self, heads: int) -> float:
        """The share of pure noise that a fit of so many heads may absorb.

        Outputs that share a gate share its rounding too, so only a few count as independent.
        """
        width, outputs = self.width, min(self.answers.shape[1], FEW_HEADS)
        return heads * width * ((width + 1) / outputs + 1) / self.size

    def where(self, chosen: Any) -> Self:
        return type(self)(*(column[chosen] for column in self))

    def in_float32(self) -> Self:
        return type(self)(*(column.astype(np.float32) for column in self))

    def blocks(self) -> Iterator[slice]:
        return (slice(start, start + _BLOCK) for start in range(0, self.size, _BLOCK))

    def scores(self, scoring: np.ndarray) -> Float[np.ndarray, "count heads"]:
        """u·b_h(q), which is linear in the scoring matrices."""
        flat = np.ascontiguousarray(scoring.reshape(-1, self.width + 1).T, self.u.dtype)
        found = np.empty((self.size, len(scoring)), self.u.dtype)
        for at in self.blocks():
            b = (self.q[at] @ flat).reshape(*found[at].shape, self.width)
            found[at] = np.einsum("nhd,nd->nh", b, self.u[at])
        return found

    def pulled(self, pulls: np.ndarray) -> Float[np.ndarray, "heads width width+1"]:
        """The transpose of `scores`."""
        total = np.zeros((pulls.shape[1], self.width, self.width + 1))
        for at in self.blocks():
            total += (self.u[at].T * np.ascontiguousarray(pulls[at].T)[:, None]) @ self.q[at]
        return total

    def gates(self, scoring: np.ndarray) -> Float[np.ndarray, "count heads"]:
        return expit(self.scores(scoring) - np.log(self.copies)[:, None])

    def features(self, gates: np.ndarray) -> Float[np.ndarray, "count features"]:
        """Each row is weighted."""
        found = np.empty((self.size, (gates.shape[1] + 1) * self.width + 1))
        for at in self.blocks():
            means = self.q[at, None, :-1] + gates[at, :, None] * self.u[at, None]
            parts = means.reshape(len(means), -1), self.bypass[at], self.q[at, -1:]
            found[at] = np.hstack(parts) * self.weights[at, None]
        return found
