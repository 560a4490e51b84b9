"""Random Flax sub-layers, behind each norm and with each kind of position."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jax_extract as jx
from jax_extract.checkpoints.running.folding import folded
from jax_extract.model.canonical import read_out
from jax_extract_models import Buckets, Rotary, SubLayer

NORMS = (None, "rms", "layer")
POSITIONS: dict[str, Callable[[int], dict[str, Any]]] = {
    "none": lambda size: {},
    "rotary": lambda size: {"rotary": Rotary.geometric(size)},
    "partial rotary": lambda size: {"rotary": Rotary((0.9, 0.23), interleaved=True)},
    "ALiBi": lambda size: {"alibi": True},
    "T5's bias": lambda size: {"buckets": Buckets()},
    "window": lambda size: {"window": 37},
}
"""The options of `SubLayer`, for a head size."""

_SANDWICH = {"norm_after": "rms", "residual": True}
PARTS: dict[str, dict[str, Any]] = {
    "norms within heads": {"norm": "rms", "qk_norm": "head"},
    "norms across heads": {"norm": "rms", "qk_norm": "all"},
    "a cap of 50": {"norm": "rms", "score_cap": 50.0},
    "a cap of 5": {"norm": "rms", "score_cap": 5.0},
    "sinks": {"norm": "rms", "sinks": True},
    "post-norm": {"norm_after": "layer", "residual": True, "post_norm": True},
    "sandwich": {"norm": "rms", **_SANDWICH},
    "norms within heads, in a sandwich": {"norm": "rms", "qk_norm": "head", **_SANDWICH},
}
"""Its options for each part beyond plain attention."""


def random_layer(
    width: int,
    heads: int,
    seed: int,
    norm: str | None = None,
    positions: str = "none",
    **options: Any,
) -> tuple[SubLayer, dict[str, Any]]:
    """Heads from half to three times as sharp as a fresh layer's, with biases, gains and shifts."""
    size = options.pop("head_size", width // heads)
    options = {"norm": norm, "epsilon": 1e-5, **POSITIONS[positions](size), **options}
    layer, rng = SubLayer(heads, size, last_only=True, **options), np.random.default_rng(seed)
    shared, outputs = layer.key_heads or heads, layer.out_features or width
    params: dict[str, Any] = {
        name: {
            "kernel": rng.normal(size=(width, count, size)) / width**0.5,
            "bias": 0.3 * rng.normal(size=(count, size)),
        }
        for name, count in (("query", heads), ("key", shared), ("value", shared))
    }
    params["query"]["kernel"] *= np.exp(rng.uniform(np.log(0.5), np.log(3), (heads, 1)))
    kernel = rng.normal(size=(heads, size, outputs)) / (heads * size) ** 0.5
    params["out"] = {"kernel": kernel, "bias": 0.3 * rng.normal(size=outputs)}
    if norm:
        shift = {"bias": 0.3 * rng.normal(size=width)} if norm == "layer" else {}
        params["norm"] = {"scale": np.exp(0.3 * rng.normal(size=width)), **shift}
    if layer.buckets:
        params["relative_bias"] = 1.5 * rng.normal(size=(layer.buckets.count, heads))
    for name, count in (("query", heads), ("key", shared)) if layer.qk_norm else ():
        shape = (size,) if layer.qk_norm == "head" else (count, size)
        params[f"{name}_norm"] = {"scale": np.exp(0.3 * rng.normal(size=shape))}
    if layer.sinks:
        params["sink_scores"] = 1.5 * rng.normal(size=heads)
    if layer.norm_after:
        shift = {"bias": 0.3 * rng.normal(size=outputs)} if layer.norm_after == "layer" else {}
        params["norm_after"] = {"scale": np.exp(0.3 * rng.normal(size=outputs)), **shift}
    return layer, params


def as_target(
    layer: SubLayer,
    params: dict[str, Any],
    dtype: str = "float64",
    scalar: bool = False,
    **limits: Any,
) -> tuple[jx.Oracle, jx.Attention]:
    """The black box, and the truth of its weights as that dtype holds them.

    A `scalar` one gives only its first output.
    """
    params = jax.tree.map(lambda array: array.astype(dtype), params)
    width, outputs = len(params["query"]["kernel"]), params["out"]["kernel"].shape[2]
    shape = {"width": width, "outputs": None if scalar else outputs, "dtype": dtype}
    oracle = jx.Oracle.from_jax(_forward(layer, scalar), params=params, **shape, **limits)
    truth = folded(layer, params)
    return oracle, read_out(truth, np.eye(outputs)[0]) if scalar else truth


@functools.cache
def _forward(layer: SubLayer, scalar: bool) -> Callable[[Any, jax.Array], Any]:
    return lambda params, X: layer.apply({"params": params}, X)[0 if scalar else ...]
