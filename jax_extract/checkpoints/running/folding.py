"""The canonical form of a Flax `SubLayer`, which is the truth that a recovered model is held to.

A norm gives gain·n + bias, where n is the normalised token. A projection of that is a projection
of n, so the gain and the bias fold into the kernels and biases that follow them.
"""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jax_extract.model import stack as models
from jax_extract.model.attention import Attention
from jax_extract.model.formula import Factored
from jax_extract.model.heads import Heads
from jax_extract.model.mlp import MLP, Linear
from jax_extract.model.norm import Norm
from jax_extract.model.positions import Positions
from jax_extract.numerics.arithmetic import to_float
from jax_extract_models import Stack, SubLayer


def folded(layer: SubLayer, params: Mapping[str, Any]) -> Attention:
    """Returns the float64 model of the layer's answer at the last position."""
    params = jax.tree.map(to_float, params)
    Q, query_bias = _projection(layer, params, "query")
    K, key_bias = _projection(layer, params, "key")
    V, value_bias = _projection(layer, params, "value")
    out = params["out"]["kernel"]
    offset = params["out"].get("bias", 0.0) + np.tensordot(value_bias, out, axes=2)
    queries = np.append(Q, query_bias[:, None], axis=1).swapaxes(1, 2) / layer.head_size**0.5

    # Each rotary pair goes side by side, ahead of the other coordinates and one of padding.
    paired = layer.rotary.pairs.T.ravel() if layer.rotary else np.zeros(0, dtype=int)
    size = layer.head_size + layer.head_size % 2
    order = np.eye(size)[: layer.head_size, np.append(paired, np.setdiff1d(range(size), paired))]
    positions = Positions(window=layer.window).filled(layer.heads, size)
    if layer.rotary:
        positions.angles[:, : len(layer.rotary.angles)] = layer.rotary.angles
        positions = positions.but(key_bias=key_bias @ order)
    if layer.alibi:
        positions = positions.but(slope=-layer.slopes)
    if layer.buckets:
        distances = np.arange(layer.buckets.max_distance + 1)
        table = params["relative_bias"][layer.buckets.of(distances)].T
        positions = positions.but(table=table - table[:, :1] + positions.slope[:, None] * distances)

    skip = np.eye(V.shape[1], out.shape[2]) * layer.residual
    norm = Norm(layer.norm, layer.epsilon) if layer.norm else None
    scoring = Factored(K @ order, order.T @ queries)
    return Attention.of(scoring, Factored(V, out), skip, offset, norm, positions)


def heads_of(stack: Stack, params: Mapping[str, Any]) -> Heads:
    """Returns the heads of all the layers of a stack, in order."""
    layers = [folded(stack.attention_at(k), params[f"attention_{k}"]) for k in range(stack.layers)]
    per_head = [(each.score_factors, each.value_factors, each.filled_positions) for each in layers]
    scoring, values, positions = jax.tree.map(lambda *arrays: np.concatenate(arrays), *per_head)
    wide = layers[0].but(score_factors=scoring, value_factors=values, positions=positions.pruned())
    return Heads.from_layer(wide, stack.final_norm)


def replica_of(stack: Stack, params: Mapping[str, Any]) -> models.Stack:
    """Returns the float64 model of a causal stack, in the form that a replica has."""
    params = jax.tree.map(to_float, params)
    epsilon = stack.attention.epsilon
    is_quick = stack.activation == "quick_gelu"  # x·σ(1.702·x), which is SiLU at another scale.
    activation = "silu" if is_quick else stack.activation
    scale = 1.702 if is_quick else 1.0
    blocks = []
    for k in range(stack.layers):
        up = _behind_norm(params[f"norm_{k}"], params[f"up_{k}"])
        down = _behind_norm({"scale": np.full(1, 1 / scale)}, params[f"down_{k}"])
        gate = _behind_norm(params[f"norm_{k}"], params[f"gate_{k}"]) if stack.gated else None
        first = gate or up
        first = Linear(scale * first.kernel, scale * first.bias)
        up, gate = (up, first) if gate else (first, None)
        mlp = MLP(up, down, activation, gate, Norm(str(stack.attention.norm), epsilon))
        attention = folded(stack.attention_at(k), params[f"attention_{k}"])
        blocks.append(models.Block(attention, mlp, stack.parallel))
    final_norm = Norm(stack.final_norm, epsilon) if stack.final_norm else None
    last = params.get("logits", {"kernel": np.eye(blocks[0].width)})
    readout = _behind_norm(params.get("final_norm", {}), last)
    return models.Stack(tuple(blocks), params.get("positions"), final_norm, readout)


def _behind_norm(norm: Mapping[str, Any], dense: Mapping[str, Any]) -> Linear:
    """Returns a dense layer with a norm's gain and bias folded in."""
    kernel = dense["kernel"]
    bias = dense.get("bias", 0.0) + norm.get("bias", np.zeros(len(kernel))) @ kernel
    return Linear(kernel * norm.get("scale", np.ones(1))[:, None], bias)


def _projection(layer: SubLayer, params: Mapping[str, Any], name: str) -> tuple[np.ndarray, ...]:
    """Returns the kernel [heads, width, size] and the bias that act on normalised tokens."""
    kernel = params[name]["kernel"].swapaxes(0, 1)
    norm = params.get("norm", {})
    bias = params[name].get("bias", 0.0) + norm.get("bias", np.zeros(kernel.shape[1])) @ kernel
    kernel = kernel * norm.get("scale", np.ones(1))[:, None]
    if layer.norm == "layer":  # Tokens have mean 0, so no answer depends on a column's mean.
        kernel = kernel - kernel.mean(axis=1, keepdims=True)
    return tuple(each.repeat(layer.heads // len(kernel), axis=0) for each in (kernel, bias))
