"""A declared layer's norms on queries and keys, its cap and its sinks, as `SubLayer` takes them."""

from typing import Any

import numpy as np

from jax_extract.checkpoints.files.tree import CheckpointError, finite
from jax_extract.checkpoints.layouts.layer import Layer
from jax_extract.checkpoints.layouts.norms import declared_epsilon


def require_arrays(layer: Layer) -> None:
    """Refuses a layer that lacks an array of these parts, or has one of the wrong length."""
    own = layer.modules[layer.prefix]
    for key in layer.family.further_arrays:
        length = int(np.prod(_shape(layer, key[0])))
        if key not in own or own[key].shape != (length,):
            raise CheckpointError(
                f"its model has {length} numbers at {'.'.join(key)}, and the file does not; they "
                "follow from its num_attention_heads, num_key_value_heads and head_dim"
            )


def with_further_parts(layer: Layer, params: dict[str, Any]) -> tuple[dict[str, Any], ...]:
    """Returns the options of these parts, and the layer's parameters with theirs."""
    family = layer.family
    own = layer.modules[layer.prefix]
    arrays = {
        key[0]: finite(own[key].read(), ".".join(key)).reshape(_shape(layer, key[0]))
        for key in family.further_arrays
    }
    options: dict[str, Any] = {"score_cap": family.score_cap, "sinks": family.sinks}
    params = params | ({"sink_scores": arrays["sinks"]} if family.sinks else {})
    if not family.qk_norm:
        return options, params
    norm = family.norm or family.norm_after
    assert norm
    options |= {"qk_norm": family.qk_norm, "qk_epsilon": declared_epsilon(layer, norm)}
    # The norm would undo a factor on the queries, so that moves to its gains.
    factor = layer.storage.factor
    return options, params | {
        "query": {name: array / factor for name, array in params["query"].items()},
        "query_norm": {"scale": (arrays["q_norm"] + norm.offset) * factor},
        "key_norm": {"scale": arrays["k_norm"] + norm.offset},
    }


def _shape(layer: Layer, name: str) -> tuple[int, ...]:
    shape = layer.storage.shape
    if name == "sinks":
        return (shape.heads,)
    heads = shape.heads if name == "q_norm" else shape.key_heads
    return (shape.key_size,) if layer.family.qk_norm == "head" else (heads, shape.key_size)
