"""Attention sinks: one more term in each head's softmax, which belongs to no token."""

from typing import Any, Self

from jaxtyping import Float

from jax_extract.model.base import Array, Part, require_axes


class Sinks(Part):
    """Each head's sink, as gpt-oss has them.

    A shipped sink has a constant score and no value. Here the biases of the keys and of the values
    are folded away, and reappear in the sink.

    Attributes:
        scoring: A sink's score is (q, 1)·scoring: the constant, less what a key bias adds to the
            score of every token.
        values: What a sink adds for its whole weight: minus the bias of the head's values, which
            the layer's offset holds.
    """

    scoring: Float[Array, "heads width+1"]
    values: Float[Array, "heads outputs"]

    def scores(self, q: Float[Array, "batch width"]) -> Float[Array, "batch heads"]:
        return q @ self.scoring[:, :-1].T + self.scoring[:, -1]

    def of_heads(self, heads: Any) -> Self:
        """Returns the sinks of the heads that an index or a mask picks."""
        return self.but(scoring=self.scoring[heads], values=self.values[heads])

    def require_valid(self) -> None:
        require_axes(scoring=(self.scoring, "heads rows"), values=(self.values, "heads outputs"))
