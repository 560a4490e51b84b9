"""The modules that a replica is exported to. Inputs are [..., length, width]."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from flax.core import freeze
from jaxtyping import Array, Float

from jax_extract_models.stack import ACTIVATIONS
from jax_extract_models.sublayer import RecoveredAttention


def _normalised(X: Array, kind: str | None, epsilon: float) -> Array:
    """A norm with no gain or shift, since those are folded into the weights."""
    if kind == "layer":
        return nn.LayerNorm(epsilon, use_scale=False, use_bias=False, use_fast_variance=False)(X)
    return nn.RMSNorm(epsilon, use_scale=False)(X) if kind else X


class _MLP(nn.Module):
    units: int
    out_features: int
    activation: str
    gated: bool
    norm: str | None
    epsilon: float

    @nn.compact
    def __call__(self, X: Array) -> Array:
        X = _normalised(X, self.norm, self.epsilon)
        hidden = nn.Dense(self.units, name="up")(X)
        activation = ACTIVATIONS[self.activation]
        if self.gated:
            hidden *= activation(nn.Dense(self.units, name="gate")(X))
        else:
            hidden = activation(hidden)
        return nn.Dense(self.out_features, name="down")(hidden)


class RecoveredStack(nn.Module):
    """What `jax_extract.export` writes for a replica. It answers causally at every position.

    Attributes:
        blocks: For each block, the arguments of its "attention" and its "mlp", either of which may
            be None, and whether it is "parallel" and has a "residual" connection.
        positions: How many learned position embeddings there are.
        final_norm: None, "rms" or "layer", with its `epsilon`.
        out_features: If set, a dense layer follows: the final norm's gain, and any unembedding.
    """

    blocks: Sequence[Mapping[str, Any]]
    positions: int = 0
    final_norm: str | None = None
    epsilon: float = 0.0
    out_features: int | None = None

    def __post_init__(self) -> None:
        # JSON gives lists and dictionaries, and `jit` needs a module that can be hashed.
        object.__setattr__(self, "blocks", tuple(freeze(dict(block)) for block in self.blocks))
        super().__post_init__()

    @nn.compact
    def __call__(self, X: Float[Array, "*batch length width"]) -> Array:
        length, width = X.shape[-2:]
        if self.positions:
            if length > self.positions:
                raise ValueError(f"the model has only {self.positions} positions")
            X = X + self.param("positions", nn.initializers.zeros, (self.positions, width))[:length]
        for index, block in enumerate(self.blocks):
            stream = X if block["residual"] else jnp.zeros((), X.dtype)
            if block["attention"]:
                attention = RecoveredAttention(**block["attention"], name=f"attention_{index}")
                stream = stream + attention(X)
            if block["mlp"]:
                read = X if block["parallel"] or not block["attention"] else stream
                stream = stream + _MLP(**block["mlp"], name=f"mlp_{index}")(read)
            X = stream
        X = _normalised(X, self.final_norm, self.epsilon)
        return nn.Dense(self.out_features, name="readout")(X) if self.out_features else X
