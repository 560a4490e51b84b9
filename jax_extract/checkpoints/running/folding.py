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
from jax_extract.model.canonical import with_unit_divisors
from jax_extract.model.formula import Factored
from jax_extract.model.heads import Heads
from jax_extract.model.mlp import MLP, Linear
from jax_extract.model.nonlinear import HeadNorm, NonlinearScores
from jax_extract.model.norm import Norm, OutputNorm
from jax_extract.model.positions import Positions
from jax_extract.model.sinks import Sinks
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
    keys, key_norm = _with_gains(layer, params, "key", K, key_bias)
    queries, query_norm = _with_gains(layer, params, "query", Q, query_bias)
    K, key_bias = keys[:, :-1], keys[:, -1]
    queries = queries.mT / layer.head_size**0.5
    is_nonlinear = bool(layer.qk_norm or layer.score_cap)

    # Each rotary pair goes side by side, ahead of the other coordinates and one of padding.
    paired = layer.rotary.pairs.T.ravel() if layer.rotary else np.zeros(0, dtype=int)
    size = layer.head_size + layer.head_size % 2
    order = np.eye(size)[: layer.head_size, np.append(paired, np.setdiff1d(range(size), paired))]
    positions = Positions(window=layer.window).filled(layer.heads, size)
    if layer.rotary:
        positions.angles[:, : len(layer.rotary.angles)] = layer.rotary.angles
        positions = positions if is_nonlinear else positions.but(key_bias=key_bias @ order)
    if layer.alibi:
        positions = positions.but(slope=-layer.slopes)
    if layer.buckets:
        distances = np.arange(layer.buckets.max_distance + 1)
        table = params["relative_bias"][layer.buckets.of(distances)].T
        positions = positions.but(table=table - table[:, :1] + positions.slope[:, None] * distances)

    is_sandwich = layer.residual and layer.norm_after and not layer.post_norm
    skip = np.eye(V.shape[1], out.shape[2]) * (layer.residual and not is_sandwich)
    norm = Norm(layer.norm, layer.epsilon) if layer.norm else None
    scoring = Factored(K @ order, order.T @ queries)
    model = Attention.of(scoring, Factored(V, out), skip, offset, norm, positions)
    if is_nonlinear:
        part = NonlinearScores(key_bias @ order, key_norm, query_norm, layer.score_cap)
        model = model.but(nonlinear=part)
    if layer.sinks:
        # What the model leaves out of every token's score is taken from the sink's.
        left_out = ((key_bias @ order - model.key_bias)[:, None] @ scoring.right)[:, 0]
        left_out[:, -1] += table[:, 0] if layer.buckets else 0
        constants = np.outer(params["sink_scores"], np.eye(left_out.shape[1])[-1])
        model = model.but(sinks=Sinks(constants - left_out, -(value_bias[:, None] @ out)[:, 0]))
    if layer.norm_after:
        gain = params["norm_after"]["scale"]
        shift = params["norm_after"].get("bias", 0 * gain)
        after = Norm(layer.norm_after, layer.epsilon_after)
        model = model.but(output_norm=OutputNorm(after, gain, shift, bool(is_sandwich)))
    return with_unit_divisors(model)


def _with_gains(
    layer: SubLayer, params: Mapping[str, Any], name: str, kernel: np.ndarray, bias: np.ndarray
) -> tuple[np.ndarray, HeadNorm | None]:
    """Returns the keys or queries [heads, width + 1, size] with any norm's gains, and that norm."""
    factors = np.append(kernel, bias[:, None], axis=1)
    if not layer.qk_norm:
        return factors, None
    gains = params[f"{name}_norm"]["scale"].reshape(-1, 1, layer.head_size)
    groups = factors if layer.qk_norm == "head" else np.hstack([*factors])[None]
    norm = HeadNorm(groups / groups.shape[2] ** 0.5, np.full(len(groups), layer.qk_epsilon))
    return factors * gains.repeat(layer.heads // len(gains), axis=0), norm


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
