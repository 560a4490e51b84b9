"""Pre-norm Transformer blocks, from embeddings to the last hidden state or to logits."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float

from jax_extract_models.sublayer import NORMS, SubLayer

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": nn.relu,
    "silu": nn.silu,
    "gelu": functools.partial(nn.gelu, approximate=False),
    "gelu_tanh": nn.gelu,
    "quick_gelu": lambda x: x * nn.sigmoid(1.702 * x),
}


class Stack(nn.Module):
    """A target whose layers all have the form of `attention`. It answers at the last position.

    Attributes:
        attention: A `SubLayer` with a norm. The MLPs' norms are of the same kind.
        units, activation, gated: The MLP. A gated one multiplies two projections, as Llama's does.
        parallel: Whether the MLP reads the block's input, as in GPT-NeoX.
        positions: How many learned position embeddings there are.
        final_norm: None, "rms" or "layer".
        vocabulary: If set, the answer is so many logits.
        unturned: The layers that go without the rotary positions of `attention`.

    >>> import jax
    >>> stack = Stack(SubLayer(heads=2, head_size=4, norm="rms"), layers=3, units=32)
    >>> X = jnp.ones((5, 8))
    >>> stack.apply(stack.init(jax.random.key(0), X), X).shape
    (8,)
    """

    attention: SubLayer
    layers: int
    units: int
    activation: str = "gelu"
    gated: bool = False
    parallel: bool = False
    positions: int = 0
    final_norm: str | None = None
    vocabulary: int | None = None
    unturned: tuple[int, ...] = ()

    @nn.nowrap
    def attention_at(self, index: int) -> SubLayer:
        """Return the form of one layer's attention."""
        if index in self.unturned:
            return self.attention.copy(parent=None, rotary=None)
        return self.attention

    @nn.compact
    def __call__(self, X: Float[Array, "*batch length width"]) -> Array:
        if self.attention.norm is None:
            raise ValueError("the layers of a Stack need a norm")
        length, width = X.shape[-2:]
        if self.positions:
            X += self.param("positions", nn.initializers.normal(), (self.positions, width))[:length]
        for index in range(self.layers):
            last = index == self.layers - 1
            attention = self.attention_at(index)
            added = attention.copy(parent=self, name=f"attention_{index}", last_only=last)(X)
            X = X[..., -1, :] if last else X
            X += added + self._mlp(X if self.parallel else X + added, index)
        if self.final_norm:
            X = NORMS[self.final_norm](self.attention.epsilon, name="final_norm")(X)
        return nn.Dense(self.vocabulary, name="logits")(X) if self.vocabulary else X

    def _mlp(self, X: Array, index: int) -> Array:
        X = NORMS[str(self.attention.norm)](self.attention.epsilon, name=f"norm_{index}")(X)
        hidden, activation = (
            nn.Dense(self.units, name=f"up_{index}")(X),
            ACTIVATIONS[self.activation],
        )
        if self.gated:
            hidden *= activation(nn.Dense(self.units, name=f"gate_{index}")(X))
        hidden = hidden if self.gated else activation(hidden)
        return jnp.asarray(nn.Dense(X.shape[-1], name=f"down_{index}")(hidden))
