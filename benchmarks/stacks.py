"""Random pre-norm stacks in Flax, and the same in NumPy for tests that must not compile."""

from typing import Any

import jax
import numpy as np
from scipy.special import erf

import jax_extract as jx
from benchmarks.shipped_boxes import sublayer
from benchmarks.sublayers import random_layer
from jax_extract.checkpoints.running.folding import heads_of
from jax_extract.checkpoints.running.target import forward_of
from jax_extract_models import Stack


def random_stack(
    width: int,
    heads: int,
    layers: int,
    seed: int,
    norm: str = "layer",
    rotary: bool = False,
    **options: Any,
) -> tuple[Stack, dict[str, Any]]:
    """Layers as `random_layer` makes them, with MLPs whose outputs are as large as a token."""
    rng, size = np.random.default_rng(seed), options.pop("head_size", width // heads)
    kind = "rotary" if rotary else "none"
    seeds = rng.integers(2**31, size=layers)
    made = [random_layer(width, heads, each, norm, kind, head_size=size) for each in seeds]
    stack = Stack(made[0][0], layers, 2 * width, **options)

    def drawn(path: Any, leaf: Any) -> np.ndarray:
        noise = rng.normal(size=leaf.shape)
        spread = len(noise) ** -0.5 if path[-1].key == "kernel" else 0.3
        return np.exp(spread * noise) if path[-1].key == "scale" else spread * noise

    shapes = jax.eval_shape(stack.init, jax.random.key(0), np.ones((1, width), "float32"))
    params = jax.tree_util.tree_map_with_path(drawn, shapes["params"])
    return stack, params | {f"attention_{k}": each for k, (_, each) in enumerate(made)}


def as_target(
    stack: Stack, params: dict[str, Any], dtype: str = "float64", **limits: Any
) -> tuple[jx.Oracle, jx.Attention]:
    params = jax.tree.map(lambda array: array.astype(dtype), params)
    width = len(params["up_0"]["kernel"])
    shape = {"width": width, "outputs": stack.vocabulary or width, "dtype": dtype}
    oracle = jx.Oracle.from_jax(forward_of(stack), params=(params,), **shape, **limits)
    return oracle, heads_of(stack, params)


def in_numpy(stack: Stack, params: dict[str, Any], X: np.ndarray, **hooks: Any) -> np.ndarray:
    """A causal stack with plain GELU MLPs, from its definition. `hooks` are for the last layer."""

    def normed(name: str, kind: str | None, X: np.ndarray) -> np.ndarray:
        X = X - X.mean(axis=-1, keepdims=True) * (kind == "layer")
        X = X / np.sqrt(np.mean(X**2, axis=-1, keepdims=True) + stack.attention.epsilon)
        return X * params[name]["scale"] + params[name].get("bias", 0)

    def dense(name: str, X: np.ndarray) -> np.ndarray:
        return X @ params[name]["kernel"] + params[name]["bias"]

    X = X + params["positions"][: X.shape[1]] if stack.positions else X
    for k in range(stack.layers):
        last, own = k == stack.layers - 1, (stack.attention, params[f"attention_{k}"])
        ends = range(X.shape[1] - 1 if last else 0, X.shape[1])
        added = [sublayer(*own, X[:, : n + 1], **(hooks if last else {})) for n in ends]
        after = X[:, ends] + np.stack(added, axis=1)
        read = normed(f"norm_{k}", stack.attention.norm, X[:, ends] if stack.parallel else after)
        hidden = dense(f"up_{k}", read)
        X = after + dense(f"down_{k}", hidden * (1 + erf(hidden / 2**0.5)) / 2)
    X = normed("final_norm", stack.final_norm, X[:, -1]) if stack.final_norm else X[:, -1]
    return dense("logits", X) if stack.vocabulary else X
