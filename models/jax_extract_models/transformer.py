"""The paper's one-layer Transformer."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float

from jax_extract_models import twins


class OneLayerTransformer(nn.Module):
    """Attention, then a ReLU network with one output, at the last token. Nothing has a bias."""

    heads: int
    head_size: int
    units: int
    out_features: int | None = None
    param_dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, X: Float[Array, "*batch length width"]) -> Float[Array, "*batch"]:
        shared: dict[str, Any] = {"use_bias": False, "param_dtype": self.param_dtype}
        mixed = nn.MultiHeadDotProductAttention(
            num_heads=self.heads,
            qkv_features=self.heads * self.head_size,
            out_features=self.out_features,
            name="attention",
            **shared,
        )(X[..., -1:, :], X)[..., 0, :]
        hidden = nn.relu(nn.Dense(self.units, name="hidden", **shared)(mixed))
        return nn.Dense(1, name="output", **shared)(hidden)[..., 0]

    def twin(self, variables: Mapping[str, Any]) -> twins.Twin:
        """The same function in mpmath, for `Oracle.from_mpmath`."""
        return twins.TransformerTwin(**variables["params"])
