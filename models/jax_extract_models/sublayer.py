"""Attention sub-layers as they are shipped. Inputs are [..., length, width]."""

import dataclasses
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
        score_cap: A score s becomes cap·tanh(s / cap), as in Gemma 2.
        sinks: Whether each head's softmax has one more term, as in gpt-oss.
        norm_after: None, "rms" or "layer": a norm on the outputs, with an ε of `epsilon_after`.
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
    _: dataclasses.KW_ONLY
    score_cap: float | None = None
    sinks: bool = False
    norm_after: str | None = None
    epsilon_after: float = 1e-6

    def _normalised(self, name: str, vectors: Array, X: Array) -> Array:
        """Applies any norm to the queries or the keys of the tokens X."""
        raise NotImplementedError

    def _sinks(self, X: Array) -> tuple[Array, Any]:
        """The sinks' scores [..., heads, queries] for the tokens X, and any values of theirs."""
        raise NotImplementedError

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
            learned = {"use_scale": gains} | ({"use_bias": gains} if self.norm == "layer" else {})
            norm = _norm_of_kind(self.norm)
            X = norm(self.epsilon, param_dtype=self.param_dtype, name="norm", **learned)(X)
        length, shared = X.shape[-2], self.key_heads or self.heads
        everywhere = np.arange(length)
        asking = everywhere[-1:] if self.last_only else everywhere
        last = X[..., asking[0] :, :]
        query = dense("query", (self.heads, self.head_size))(last)
        key, value = (dense(name, (shared, self.head_size))(X) for name in ("key", "value"))
        query = self._turn(self._normalised("query", query, last), asking)
        key = self._turn(self._normalised("key", key, X), everywhere)
        grouped = query.reshape(*query.shape[:-2], shared, -1, self.head_size)

        distances = asking[:, None] - everywhere
        scores = jnp.einsum("...qsgk,...nsk->...sgqn", grouped, key) * self.head_size**-0.5
        by_group, scores = scores.shape, scores.reshape(*X.shape[:-2], self.heads, *distances.shape)
        if self.score_cap:
            scores = self.score_cap * jnp.tanh(scores / self.score_cap)
        scores += jnp.asarray(self._bias(np.maximum(distances, 0)), scores.dtype)
        visible = ((distances >= 0) | (not self.causal)) & (distances < (self.window or length))
        precise = jnp.promote_types(scores.dtype, jnp.float32)
        scores = jnp.where(visible, scores, -jnp.inf)
        sink_values = None
        if self.sinks:
            of_sinks, sink_values = self._sinks(last)
            of_sinks = jnp.broadcast_to(of_sinks, scores.shape[:-1]).astype(scores.dtype)
            scores = jnp.append(scores, of_sinks[..., None], axis=-1)
        weights = nn.softmax(scores.astype(precise)).astype(value.dtype)
        on_tokens = weights[..., :length].reshape(by_group)
        mixed = jnp.einsum("...sgqn,...nsk->...qsgk", on_tokens, value).reshape(query.shape)
        output = dense("out", self.out_features or X.shape[-1], (-2, -1))(mixed)
        return output if sink_values is None else output + weights[..., -1].mT @ sink_values

    def _after(self, output: Array) -> Array:
        if self.norm_after is None:
            return output
        norm = _norm_of_kind(self.norm_after)
        return norm(self.epsilon_after, param_dtype=self.param_dtype, name="norm_after")(output)


def _norm_of_kind(kind: str) -> Any:
    if kind not in NORMS:
        raise ValueError(f"a norm must be None, 'rms' or 'layer', not {kind!r}")
    return NORMS[kind]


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
        qk_norm: RMSNorm on queries and keys, with an ε of `qk_epsilon`: within each "head", as in
            Qwen3, or over "all" heads, as in OLMo 2.
        score_cap, sinks: Gemma 2's cap on scores, and gpt-oss's sinks.
        norm_after: None, "rms" or "layer". It comes before the residual connection is added, as in
            Gemma 2. With `post_norm` it comes after that, as in BERT.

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
    qk_norm: str | None = None
    qk_epsilon: float = 1e-6
    post_norm: bool = False

    @property
    def slopes(self) -> np.ndarray:
        """Each head's penalty for one step of distance, if the layer has `alibi`."""
        return self.alibi_scale * alibi_slopes(self.heads)

    @nn.compact
    def __call__(self, X: Float[Array, "*batch length width"]) -> Array:
        output = self._attend(X, gains=True)
        passed_on = X[..., -output.shape[-2] :, :] if self.residual else 0
        if self.post_norm:
            output = self._after(output + passed_on)
        else:
            output = self._after(output) + passed_on
        return output[..., 0, :] if self.last_only else output

    def twin(self, variables: Mapping[str, Any], readout: Any = None) -> SubLayerTwin:
        """The answer at the last position in mpmath, for `Oracle.from_mpmath`."""
        return SubLayerTwin(self, variables["params"], readout)

    def _normalised(self, name: str, vectors: Array, X: Array) -> Array:
        if self.qk_norm is None:
            return vectors
        if self.qk_norm not in ("head", "all"):
            raise ValueError(f"qk_norm must be None, 'head' or 'all', not {self.qk_norm!r}")
        axes = (-1,) if self.qk_norm == "head" else (-2, -1)
        options: dict[str, Any] = {"reduction_axes": axes, "feature_axes": axes}
        options |= {"param_dtype": self.param_dtype, "name": f"{name}_norm"}
        return nn.RMSNorm(self.qk_epsilon, **options)(vectors)

    def _sinks(self, X: Array) -> tuple[Array, Any]:
        initial = nn.initializers.normal(1.0)
        return self.param("sink_scores", initial, (self.heads,), self.param_dtype)[:, None], None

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
    With `residual`, X @ `skip` is added. Any `norm_after` comes next, and has a gain and a shift.
    With `residual_after`, X itself is then added.

    With `norm_groups`, queries and keys are each divided by √(‖(x, 1)·factors‖² + ε), with factors
    of `norm_size` columns for each head or for all at once. A sink's score is affine in the token.
    """

    distances: int = 1
    residual: bool = False
    residual_after: bool = False
    norm_groups: int = 0
    norm_size: int = 0

    def setup(self) -> None:
        shapes = {"angles": (self.head_size // 2,), "table": (self.distances,), "slope": ()}
        self.angles, self.table, self.slope = (
            self.param(name, nn.initializers.zeros, (self.heads, *shape), self.param_dtype)
            for name, shape in shapes.items()
        )

    @nn.compact
    def __call__(self, X: Float[Array, "*batch length width"]) -> Array:
        output = self._attend(X, gains=False)
        last = X[..., -output.shape[-2] :, :]
        if self.residual:
            output += last @ self._zeros("skip", X.shape[-1], output.shape[-1])
        if self.norm_after:
            output = self._after(output) + self._zeros("shift", output.shape[-1])
        output += last if self.residual_after else 0
        return output[..., 0, :] if self.last_only else output

    def _zeros(self, name: str, *shape: int) -> Array:
        return self.param(name, nn.initializers.zeros, shape, self.param_dtype)

    def _normalised(self, name: str, vectors: Array, X: Array) -> Array:
        if not self.norm_groups:
            return vectors
        factors = self._zeros(f"{name}_factors", self.norm_groups, X.shape[-1] + 1, self.norm_size)
        inner = jnp.einsum("...d,gdk->...gk", X, factors[:, :-1]) + factors[:, -1]
        square = jnp.sum(inner**2, axis=-1) + self._zeros(f"{name}_epsilon", self.norm_groups)
        return vectors / jnp.sqrt(square + (square == 0))[..., None]

    def _sinks(self, X: Array) -> tuple[Array, Any]:
        scoring = self._zeros("sink_scoring", self.heads, X.shape[-1] + 1)
        values = self._zeros("sink_values", self.heads, self.out_features or X.shape[-1])
        return scoring[:, :-1] @ X.mT + scoring[:, -1:], values

    def _turn(self, vectors: Array, positions: np.ndarray) -> Array:
        return rotate(vectors, positions, self.angles, interleaved=True)

    def _bias(self, distances: np.ndarray) -> Any:
        listed = np.minimum(distances, self.distances - 1)
        return self.table[:, listed] + self.slope[:, None, None] * (distances - listed)
