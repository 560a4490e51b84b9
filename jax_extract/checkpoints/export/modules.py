"""A recovered model as the arguments and parameters of a Flax module.

Flax holds each head as factors, so a matrix that was recovered whole is factored by an SVD. It is
balanced first, so that a row or column far larger than the rest hides nothing. Whatever the
result's own error explains is dropped, and the heads come back at their true size.
"""

from typing import Any, NamedTuple

import numpy as np

from jax_extract.checkpoints.export.factors import Factors, factors_of_model, padded
from jax_extract.model.attention import Attention
from jax_extract.model.mlp import MLP
from jax_extract.model.stack import Stack
from jax_extract.model.transformer import Transformer
from jax_extract.numerics.arithmetic import rms
from jax_extract.numerics.significance import Z_USUAL
from jax_extract.results.balancing import reciprocal, scales, token_sizes

_GAP = 5.0  # Neighbouring singular values of a head's real weights are seldom this far apart.


class FlaxModel(NamedTuple):
    """A module's name, arguments and parameters, and a residual term that it has no place for."""

    module: str
    arguments: dict[str, Any]
    params: dict[str, Any]
    skip: np.ndarray | None = None


def in_flax(model: Attention | Transformer | Stack, noise: float) -> FlaxModel:
    """Returns a float64 model in Flax's terms, less what its relative error `noise` explains."""
    if isinstance(model, Stack):
        return _stack(model)
    if isinstance(model, Transformer):
        return _transformer(model, noise)
    return _bare_layer(model, noise) if model.is_bare else _layer_with_parts(model, noise)


def _bare_layer(model: Attention, noise: float) -> FlaxModel:
    factors = _low_rank_factors(model, model.value_factors.dense(), noise)
    heads, size, outputs = factors.out.shape
    arguments = {"num_heads": heads, "qkv_features": heads * size, "out_features": outputs}
    arguments["use_bias"] = True
    params = factors.in_flax(model.output_bias)
    module = "flax.linen.MultiHeadDotProductAttention"
    return FlaxModel(module, arguments, params, _residual(model, noise))


def _layer_with_parts(model: Attention, noise: float) -> FlaxModel:
    """A norm or positions need the project's own module. The factors keep their rotary basis."""
    *inputs, out = factors_of_model(model)
    heads = max(model.heads, 1)
    size = max(2, *(factor.shape[2] for factor in inputs))
    queries, keys, values = (padded(factor, heads, model.width + 1, size) for factor in inputs)
    factors = Factors(queries, keys, values, padded(out, heads, size)).balanced()
    positions = model.filled_positions
    params: dict[str, Any] = factors.in_flax(model.output_bias)
    params["angles"] = padded(positions.angles, heads, size // 2)
    params["table"] = padded(positions.table, heads)
    params["slope"] = padded(positions.slope, heads)
    if (skip := _residual(model, noise)) is not None:
        params["skip"] = skip
    arguments = {"heads": heads, "head_size": size, "out_features": out.shape[2]}
    arguments |= {"norm": model.norm, "epsilon": getattr(model.normalisation, "epsilon", 0.0)}
    arguments |= {"window": positions.window, "distances": positions.table.shape[1]}
    arguments["residual"] = skip is not None
    more_arguments, more_params = _further_parts(model)
    module = "jax_extract_models.RecoveredAttention"
    return FlaxModel(module, arguments | more_arguments, params | more_params)


def _further_parts(model: Attention) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the arguments and the parameters of what a layer has beyond plain attention."""
    arguments: dict[str, Any] = {}
    params: dict[str, Any] = {}
    part = model.nonlinear
    if part and part.cap is not None:
        arguments["score_cap"] = float(part.cap)
    if part and part.key_norm and part.query_norm:
        size = max(part.key_norm.factors.shape[2], part.query_norm.factors.shape[2])
        arguments |= {"norm_groups": len(part.key_norm.epsilon), "norm_size": size}
        for name, norm in (("key", part.key_norm), ("query", part.query_norm)):
            params[f"{name}_factors"] = padded(norm.factors, *norm.factors.shape[:2], size)
            params[f"{name}_epsilon"] = norm.epsilon
    if model.sinks:
        arguments["sinks"] = True
        params |= {"sink_scoring": model.sinks.scoring, "sink_values": model.sinks.values}
    if after := model.output_norm:
        arguments |= {"norm_after": after.norm.kind, "epsilon_after": after.norm.epsilon}
        arguments["residual_after"] = after.residual
        no_bias = {"bias": 0 * after.shift} if after.norm.kind == "layer" else {}
        params |= {"norm_after": {"scale": after.gain, **no_bias}, "shift": after.shift}
    return arguments, params


def _stack(model: Stack) -> FlaxModel:
    """A replica is held as Flax would hold it, so nothing is factored or dropped."""
    blocks = []
    params: dict[str, Any] = {}
    for index, block in enumerate(model.blocks):
        form: dict[str, Any] = {"parallel": block.parallel, "residual": block.residual}
        form |= {"attention": None, "mlp": None}
        blocks.append(form)
        if block.attention:
            layer = _layer_with_parts(block.attention, noise=0)
            form["attention"] = layer.arguments
            params[f"attention_{index}"] = layer.params
        if block.mlp:
            form["mlp"], params[f"mlp_{index}"] = _mlp(block.mlp)
    arguments: dict[str, Any] = {"blocks": blocks}
    if model.position_embeddings is not None:
        arguments["positions"] = len(model.position_embeddings)
        params["positions"] = model.position_embeddings
    if model.final_norm:
        arguments |= {"final_norm": model.final_norm.kind, "epsilon": model.final_norm.epsilon}
    if model.readout:
        arguments["out_features"] = model.outputs
        params["readout"] = dict(vars(model.readout))
    return FlaxModel("jax_extract_models.RecoveredStack", arguments, params)


def _mlp(mlp: MLP) -> tuple[Any, dict[str, Any]]:
    """Returns the arguments and the parameters of one MLP."""
    norm = mlp.normalisation
    arguments = {"units": mlp.units, "out_features": mlp.outputs, "activation": mlp.activation}
    arguments |= {"gated": mlp.gate is not None, "norm": norm and norm.kind}
    arguments["epsilon"] = norm.epsilon if norm else 0.0
    layers = {"up": mlp.up, "gate": mlp.gate, "down": mlp.down}
    return arguments, {name: dict(vars(each)) for name, each in layers.items() if each}


def _transformer(model: Transformer, noise: float) -> FlaxModel:
    """The units' weights span at most `width` dimensions, which become the attention's outputs."""
    if not model.b.any():
        raise ValueError("the Transformer has no units, so there is nothing to export")
    hidden, mixing = _low_rank(model.b.reshape(model.units, -1), noise)
    values = mixing.T.reshape(model.heads, model.width, -1)
    factors = _low_rank_factors(model.attention, values, noise)
    heads, size, outputs = factors.out.shape
    layer = factors.in_flax(np.zeros(outputs))
    params = {
        "attention": {name: {"kernel": arrays["kernel"]} for name, arrays in layer.items()},
        "hidden": {"kernel": hidden.T},
        "output": {"kernel": model.a[:, None]},
    }
    arguments = {"heads": heads, "head_size": size, "units": model.units, "out_features": outputs}
    return FlaxModel("jax_extract_models.OneLayerTransformer", arguments, params)


def _residual(model: Attention, noise: float) -> np.ndarray | None:
    """Returns the residual term, unless noise explains it in every output and for every token.

    With no norm, skip is the linear part less every v_h, so it has all of their errors.
    """
    skip = model.skip_weights
    if model.norm or not model.is_plain:
        return skip if skip.any() else None
    values = model.value_factors.dense()
    explained = Z_USUAL * noise * (model.heads + 1) ** 0.5
    for size in token_sizes(model):
        largest = np.linalg.norm(values * size[:, None], axis=1).max(axis=0, initial=0)
        if (np.linalg.norm(skip * size[:, None], axis=0) > explained * largest).any():
            return skip
    return None


def _low_rank_factors(model: Attention, values: np.ndarray, noise: float) -> Factors:
    """Factors the model's scores and these `values`, for heads of the least size that will do."""
    sizes = token_sizes(model)
    scoring = [_low_rank(matrix, noise, sizes) for matrix in model.scoring]
    mixing = [_low_rank(matrix, noise) for matrix in values]
    heads = max(model.heads, 1)
    size = max([1, *(len(right) for _, right in scoring + mixing)])
    Q, K, V = np.zeros((3, heads, model.width + 1, size))
    out = np.zeros((heads, size, values.shape[2]))
    for h, (left, right) in enumerate(scoring):
        K[h, :-1, : len(right)], Q[h, :, : len(right)] = left, right.T
    for h, (left, right) in enumerate(mixing):
        V[h, :-1, : len(right)], out[h, : len(right)] = left, right
    return Factors(Q, K, V, out)


def _low_rank(
    matrix: np.ndarray, noise: float, sizes: list[np.ndarray] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns two factors whose product is the matrix, less what its relative `noise` explains.

    The weakest singular values of the balanced matrix are dropped if together they are within the
    noise, and a gap parts them from the rest. Without a gap, they may be real weights.

    Args:
        sizes: The model's `token_sizes`, if the matrix is [W | w]. No choice of units enlarges the
            constant that w multiplies, so a w that is only noise beside W·q is not scaled up.
    """
    rows, columns = scales(matrix)
    if sizes:
        columns[-1] = max(columns[-1], min(rms(columns[:-1] * size) for size in sizes))
    balanced = matrix * reciprocal(rows)[:, None] * reciprocal(columns)
    left, strengths, right = np.linalg.svd(balanced, full_matrices=False)
    tails = np.sqrt(np.cumsum(strengths[::-1] ** 2))[::-1]
    after_a_gap = _GAP * strengths <= np.append(np.inf, strengths[:-1])
    rank = min(np.flatnonzero(after_a_gap & (tails <= noise * tails[0])), default=len(strengths))
    roots = np.sqrt(strengths[:rank])
    return rows[:, None] * left[:, :rank] * roots, roots[:, None] * right[:rank] * columns
