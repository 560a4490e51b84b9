"""Multi-head attention with one output at the last token. Inputs are [..., length, width]."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float

from jax_extract_models import twins


class PaperAttention(nn.Module):
    """The paper's model, Σ_h Σ_i softmax_i(x_i·W_h q)(x_i·v_h), with N(0, `deviation`²) weights."""

    heads: int
    deviation: float = 1.0
    param_dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, X: Float[Array, "*batch length width"]) -> Float[Array, "*batch"]:
        width, init = X.shape[-1], nn.initializers.normal(self.deviation)
        W = self.param("W", init, (self.heads, width, width), self.param_dtype)
        v = self.param("v", init, (self.heads, width), self.param_dtype)
        scoring = jnp.einsum("...e,hde->...hd", X[..., -1, :], W)
        scores = jnp.einsum("...nd,...hd->...nh", X, scoring)
        return jnp.sum(nn.softmax(scores, axis=-2) * (X @ v.T), axis=(-2, -1))

    def twin(self, variables: Mapping[str, Any]) -> twins.Twin:
        """The same function in mpmath, for `Oracle.from_mpmath`."""
        return twins.PaperTwin(**variables["params"])


class FlaxAttention(nn.Module):
    """Flax's own attention layer at the last token, read through a vector.

    With `scalar=False` there is no readout, and the whole output vector is returned.
    """

    heads: int
    head_size: int
    out_features: int | None = None
    use_bias: bool = True
    scalar: bool = True
    param_dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, X: Float[Array, "*batch length width"]) -> Array:
        output = nn.MultiHeadDotProductAttention(
            num_heads=self.heads,
            qkv_features=self.heads * self.head_size,
            out_features=self.out_features,
            use_bias=self.use_bias,
            param_dtype=self.param_dtype,
            name="attention",
        )(X[..., -1:, :], X)[..., 0, :]
        if not self.scalar:
            return output
        init = nn.initializers.normal(output.shape[-1] ** -0.5)
        return output @ self.param("readout", init, output.shape[-1:], self.param_dtype)

    def twin(self, variables: Mapping[str, Any]) -> twins.Twin:
        """The same function in mpmath, for `Oracle.from_mpmath`."""
        params = variables["params"]
        return twins.LayerTwin(params["attention"], params["readout"] if self.scalar else None)
