"""The black boxes on which the benchmarks and the tests run every method."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_extract as jx
from jax_extract.model.canonical import replace
from jax_extract_models import OneLayerTransformer


def gaussian(width: int, heads: int, seed: int, biases: bool = False) -> jx.Attention:
    """Full-rank heads with N(0, 1) weights."""
    rng = np.random.default_rng([seed, width, heads])
    model = jx.Attention(rng.normal(size=(heads, width, width)), rng.normal(size=(heads, width)))
    if not biases:
        return model
    return replace(
        model, w=rng.normal(size=(heads, width)), skip=rng.normal(size=width), offset=rng.normal()
    )


def flax_weights(
    width: int, heads: int, size: int, seed: int, groups: int | None = None
) -> dict[str, Any]:
    """A Flax layer's float32 weights as at initialisation, with biases that are not zero."""
    rng = np.random.default_rng([seed, width, heads, size])

    def dense(inputs: tuple[int, ...], outputs: tuple[int, ...]) -> dict[str, np.ndarray]:
        kernel = rng.normal(size=inputs + outputs) / np.prod(inputs) ** 0.5
        return {
            "kernel": kernel.astype("float32"),
            "bias": rng.normal(0, 0.3, outputs).astype("float32"),
        }

    shared = (groups or heads, size)
    return {
        "query": dense((width,), (heads, size)),
        "key": dense((width,), shared),
        "value": dense((width,), shared),
        "out": dense((heads, size), (width,)),
    }


def flax_truth(weights: dict[str, Any], readout: np.ndarray) -> jx.Attention:
    """The canonical form of a Flax layer, straight from its definition."""
    Q, K, V, out = (jax.tree.map(np.float64, weights[n]) for n in ("query", "key", "value", "out"))
    heads, size = Q["bias"].shape
    group = np.arange(heads) // (heads // len(K["bias"]))
    keys, read = K["kernel"][:, group] / size**0.5, out["kernel"] @ readout
    return jx.Attention(
        keys.transpose(1, 0, 2) @ Q["kernel"].transpose(1, 2, 0),
        np.einsum("dhk,hk...->hd...", V["kernel"][:, group], read),
        w=np.einsum("dhk,hk->hd", keys, Q["bias"]),
        offset=np.einsum("hk,hk...->...", V["bias"][group], read) + out["bias"] @ readout,
    )


def formula(params: tuple[Any, ...], X: jax.Array) -> jax.Array:
    W, w, v, skip, offset = params
    weights = jax.nn.softmax((W @ X[-1] + w) @ X.T, axis=1)
    return offset + skip @ X[-1] + jnp.sum(weights * (v @ X.T))


def oracle_of(
    model: jx.Attention, dtype: str = "float64", fn: Callable[..., Any] = formula, **options: Any
) -> jx.Oracle:
    params = tuple(
        np.asarray(a).astype(dtype) for a in (model.W, model.w, model.v, model.skip, model.offset)
    )
    return jx.Oracle.from_jax(fn, params=params, width=model.width, dtype=dtype, **options)


def stock_nnx(
    width: int, heads: int, size: int, seed: int, groups: int | None = None
) -> tuple[jx.Oracle, jx.Attention]:
    """`nnx.MultiHeadAttention`, whose softmax is float32 whatever its dtype."""
    weights = flax_weights(width, heads, size, seed, groups)
    module = nnx.MultiHeadAttention(
        heads, width, heads * size, num_kv_heads=groups, rngs=nnx.Rngs(0)
    )
    for part, arrays in weights.items():
        for name, array in arrays.items():
            getattr(getattr(module, part), name)[...] = array
    return jx.Oracle.from_flax(module, width=width, readout=0), flax_truth(
        weights, np.eye(width)[0]
    )


def transformer(
    width: int, heads: int, units: int, seed: int
) -> tuple[OneLayerTransformer, dict[str, Any]]:
    rng = np.random.default_rng([seed, units])
    size = max(width // heads, 1)
    layer = flax_weights(width, heads, size, seed)
    params = {
        "attention": {
            part: {"kernel": np.float64(arrays["kernel"])} for part, arrays in layer.items()
        },
        "hidden": {"kernel": rng.normal(size=(width, units)) / width**0.5},
        "output": {"kernel": rng.normal(size=(units, 1)) / units**0.5},
    }
    return OneLayerTransformer(heads, size, units), {"params": params}


def _edited(
    scoring: list[tuple[int, float]], values: list[tuple[int, float]]
) -> Callable[[jx.Attention], jx.Attention]:
    """Give head h the (W, w), and the v, of another head times a factor."""

    def edit(model: jx.Attention) -> jx.Attention:
        arrays = {name: getattr(model, name).copy() for name in "Wwv"}
        for name, rules in (("W", scoring), ("w", scoring), ("v", values)):
            for h, (source, factor) in enumerate(rules):
                arrays[name][h] = factor * getattr(model, name)[source]
        return replace(model, **arrays)

    return edit


def _scaled(factor: float) -> Callable[[jx.Attention], jx.Attention]:
    return lambda model: replace(
        model, **{n: factor * getattr(model, n) for n in ("W", "w", "v", "skip", "offset")}
    )


HARD: dict[str, Callable[[jx.Attention], jx.Attention]] = {
    "weights × 1e-3": _scaled(1e-3),
    "weights × 1e3": _scaled(1e3),
    "one W × 100": _edited([(0, 100)], []),
    "one W ÷ 100": _edited([(0, 0.01)], []),
    "one v × 100": _edited([], [(0, 100)]),
    "one v ÷ 100": _edited([], [(0, 0.01)]),
    "the same v twice": _edited([], [(1, 1)]),
    "duplicate W": _edited([(1, 1)], []),
    "cancelling heads": _edited([(1, 1)], [(1, -1)]),
    "W = 0": _edited([(0, 0)], []),
    "proportional W": _edited([(1, 2)], []),
    "(W, v) and (−W, v)": _edited([(1, -1)], [(1, 1)]),
}
"""Ways to make a model of at least two heads hard."""


def _normalised(params: tuple[Any, ...], X: jax.Array) -> jax.Array:
    return formula(params, jax.nn.standardize(X, epsilon=1e-6))


def _rotary(params: tuple[Any, ...], X: jax.Array) -> jax.Array:
    W, _, v, _, _ = params
    half = X.shape[1] // 2
    angles = np.arange(len(X))[:, None] * 1e4 ** -np.linspace(0, 1, half, endpoint=False)
    turned = (X[:, :half] + 1j * X[:, half : 2 * half]) * np.exp(1j * angles)
    keys = jnp.concatenate([turned.real, turned.imag, X[:, 2 * half :]], axis=1)
    return jnp.sum(jax.nn.softmax((W @ keys[-1]) @ keys.T, axis=1) * (v @ X.T))


def _capped_scores(params: tuple[Any, ...], X: jax.Array) -> jax.Array:
    W, _, v, _, _ = params
    return jnp.sum(jax.nn.softmax(30 * jnp.tanh((W @ X[-1]) @ X.T / 30), axis=1) * (v @ X.T))


def _windowed(params: tuple[Any, ...], X: jax.Array) -> jax.Array:
    return formula(params, X[-8:])


OUTSIDE: dict[str, Callable[[jx.Attention], jx.Oracle]] = {
    "LayerNorm in front": lambda model: oracle_of(model, fn=_normalised),
    "rotary positions": lambda model: oracle_of(model, fn=_rotary),
    "scores capped by tanh": lambda model: oracle_of(model, fn=_capped_scores),
    "a window of 8 tokens": lambda model: oracle_of(model, fn=_windowed),
    "bfloat16": lambda model: oracle_of(model, "bfloat16"),
    "relative noise of 0.1": lambda model: oracle_of(model).with_noise(0.1, relative=True),
}
"""Black boxes that are outside the model, or too rough to confirm."""


def arrays_of(model: jx.Attention) -> dict[str, Any]:
    """The arguments from which the constructor makes the same bare model."""
    return {name: np.asarray(getattr(model, name)) for name in ("W", "w", "v", "skip", "offset")}
