"""Attention sub-layers as they are shipped. Inputs are [..., length, width]."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Float, Int

from jax_extract_models.positions import Buckets, Rotary, alibi_slopes, rotate
from jax_extract_models.sublayer_twin import SubLayerTwin

NORMS = {"rms": nn.RMSNorm, "layer": nn.LayerNorm}


class _Attention(nn.Module):
    """What targets and exports share.

    Attributes:
        key_heads: The number of heads of keys and values, if groups of queries share them.
        norm: None, "rms" or "layer".
        window: How many of the last tokens each token attends to.
        last_only: Whether to answer at the last position alone, as a black box does.
        causal: If False, later tokens are seen too, with the bias of distance 0.
    """

    heads: int
    head_size: int
    out_features: int | None = None
    key_heads: int | None = None
    use_bias: bool = True
    norm: str | None = None
    epsilon: float = 1e-6
    window: int | None = None
    last_only: bool = False
    causal: bool = True
    param_dtype: Any = jnp.float32

    def _turn(self, vectors: Array, positions: np.ndarray) -> Array:
        raise NotImplementedError

    def _bias(self, distances: Int[np.ndarray, "queries keys"]) -> Any:
        """What is added to the scores: a number, or [heads, queries, keys]."""
        raise NotImplementedError

    def _attend(self, X: Array, gains: bool) -> Array:
        def dense(name: str, features: Any, axis: Any = -1) -> nn.Module:
            options: dict[str, Any] = {"use_bias": self.use_bias, "param_dtype": self.param_dtype}
            return nn.DenseGeneral(features, axis, name=name, **options)

        if self.norm is not None:
            if self.norm not in NORMS:
                raise ValueError(f"norm must be None, 'rms' or 'layer', not {self.norm!r}")
            learned = {"use_scale": gains} | ({"use_bias": gains} if self.norm == "layer" else {})
            norm = NORMS[self.norm]
            X = norm(self.epsilon, param_dtype=self.param_dtype, name="norm", **learned)(X)
        length, shared = X.shape[-2], self.key_heads or self.heads
        everywhere = np.arange(length)
        asking = everywhere[-1:] if self.last_only else everywhere
        query = dense("query", (self.heads, self.head_size))(X[..., asking[0] :, :])
        key, value = (dense(name, (shared, self.head_size))(X) for name in ("key", "value"))
        query, key = self._turn(query, asking), self._turn(key, everywhere)
        grouped = query.reshape(*query.shape[:-2], shared, -1, self.head_size)

        distances = asking[:, None] - everywhere
        scores = jnp.einsum("...qsgk,...nsk->...sgqn", grouped, key) * self.head_size**-0.5
        by_group, scores = scores.shape, scores.reshape(*X.shape[:-2], self.heads, *distances.shape)
        scores += jnp.asarray(self._bias(np.maximum(distances, 0)), scores.dtype)
        visible = ((distances >= 0) | (not self.causal)) & (distances < (self.window or length))
        precise = jnp.promote_types(scores.dtype, jnp.float32)
        weights = nn.softmax(jnp.where(visible, scores, -jnp.inf).astype(precise))
        weights = weights.astype(value.dtype).reshape(by_group)
        mixed = jnp.einsum("...sgqn,...nsk->...qsgk", weights, value).reshape(query.shape)
        return dense("out", self.out_features or X.shape[-1], (-2, -1))(mixed)


class SubLayer(_Attention):
    """A target: a norm, attention with any kind of positions, and a residual connection.

    Attributes:
        key_heads: The number of heads of keys and values, if groups of queries share them.
        norm: None, "rms" or "layer". `residual` goes round both it and the attention.
        rotary: A `Rotary`, such as `Rotary.geometric(dimensions, base)`.
        alibi, buckets, window: ALiBi, T5's bias, and a sliding window of so many tokens.
        alibi_scale: Multiplies ALiBi's usual slopes. Falcon divides them by √k.
        last_only: Whether to answer at the last position alone, which is faster.
        causal: If False, later tokens are seen too.

    >>> import jax
    >>> layer = SubLayer(heads=4, head_size=2, key_heads=2, norm="rms", rotary=Rotary.geometric(2))
    >>> X = jnp.ones((5, 8))
    >>> layer.apply(layer.init(jax.random.key(0), X), X).shape
    (5, 8)
    """

    rotary: Rotary | None = None
    alibi: bool = False
    buckets: Buckets | None = None
    residual: bool = False
    alibi_scale: float = 1.0

    @property
    def slopes(self) -> np.ndarray:
        """Each head's penalty for one step of distance, if the layer has `alibi`."""
        return self.alibi_scale * alibi_slopes(self.heads)

    @nn.compact
    def __call__(self, X: Float[Array, "*batch length width"]) -> Array:
        output = self._attend(X, gains=True)
        output += X[..., -output.shape[-2] :, :] if self.residual else 0
        return output[..., 0, :] if self.last_only else output

    def twin(self, variables: Mapping[str, Any], readout: Any = None) -> SubLayerTwin:
        """The answer at the last position in mpmath, for `Oracle.from_mpmath`."""
        return SubLayerTwin(self, variables["params"], readout)

    def _turn(self, vectors: Array, positions: np.ndarray) -> Array:
        if self.rotary is None:
            return vectors
        return rotate(vectors, positions, jnp.array([self.rotary.angles]), self.rotary.interleaved)

    def _bias(self, distances: np.ndarray) -> Any:
        bias: Any = -self.slopes[:, None, None] * distances if self.alibi else 0.0
        if self.buckets is None:
            return bias
        shape = self.buckets.count, self.heads
        table = self.param("relative_bias", nn.initializers.normal(1.0), shape, self.param_dtype)
        return bias + jnp.asarray(table).T[:, self.buckets.of(distances)]


class RecoveredAttention(_Attention):
    """What `jax_extract.export` writes for a layer with a norm or positions.

    The norm has no gain or shift. Each head has its own `angles` for neighbouring coordinates,
    and its own bias: a `table` for the first `distances`, which then goes on by `slope` a token.
    With `residual`, X @ `skip` is added.
    """

    distances: int = 1
    residual: bool = False

    def setup(self) -> None:
        shapes = {"angles": (self.head_size // 2,), "table": (self.distances,), "slope": ()}
        self.angles, self.table, self.slope = (
            self.param(name, nn.initializers.zeros, (self.heads, *shape), self.param_dtype)
            for name, shape in shapes.items()
        )

    @nn.compact
    def __call__(self, X: Float[Array, "*batch length width"]) -> Array:
        output = self._attend(X, gains=False)
        if self.residual:
            shape = X.shape[-1], output.shape[-1]
            skip = self.param("skip", nn.initializers.zeros, shape, self.param_dtype)
            output += X[..., -output.shape[-2] :, :] @ skip
        return output[..., 0, :] if self.last_only else output

    def _turn(self, vectors: Array, positions: np.ndarray) -> Array:
        return rotate(vectors, positions, self.angles, interleaved=True)

    def _bias(self, distances: np.ndarray) -> Any:
        listed = np.minimum(distances, self.distances - 1)
        return self.table[:, listed] + self.slope[:, None, None] * (distances - listed)
