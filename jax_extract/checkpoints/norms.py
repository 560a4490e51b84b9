"""The norm in front of a checkpoint's layer."""

from typing import NamedTuple

import numpy as np

from jax_extract.checkpoints.tree import CheckpointError, Key, Tree, children, finite
from jax_extract.model.norm import NORM_NAMES

_FLAX_EPSILON = 1e-6
_FIRST_NORMS = (
    *("LayerNorm_0", "RMSNorm_0", "ln_1", "ln1", "norm1", "norm_1", "input_layernorm"),
    *("attention_norm", "attn_norm", "pre_attention_norm", "pre_attention_layer_norm"),
)
"""What Flax blocks call the norm that comes first. One that is alone may have any name."""


class NormWeights(NamedTuple):
    """`params` are the `scale`, and LayerNorm's `bias`. `assumption` is what no file records."""

    kind: str
    epsilon: float
    params: dict[str, np.ndarray]
    assumption: str | None = None


def read_norm(tree: Tree, prefix: Key, kind: str, epsilon: float, width: int) -> NormWeights:
    own, name = children(tree, prefix), "/".join(prefix)
    gain, shift = own.get(("weight",)) or own.get(("scale",)), own.get(("bias",))
    if gain is None or any(leaf and leaf.shape != (width,) for leaf in (gain, shift)):
        raise CheckpointError(f"expected a norm of width {width} at {name}; leave --scope out")
    params = {"scale": finite(gain.read(), name)}
    if kind == "layer":
        params["bias"] = finite(shift.read(), name) if shift else np.zeros(width)
    return NormWeights(kind, epsilon, params)


def flax_norm(tree: Tree, prefix: Key, width: int) -> NormWeights:
    """The norm beside a Flax layer. A tree records neither its kind, nor its ε, nor its place."""
    siblings = children(tree, prefix[:-1])
    names = [key[0] for key in siblings if key[1:] == ("scale",)]
    first = names if len(names) == 1 else [name for name in names if name in _FIRST_NORMS]
    if len(first) != 1:
        raise CheckpointError(
            f"cannot tell which norm stands in front of {'/'.join(prefix) or 'the layer'}: beside "
            f"it there {'are ' + ', '.join(names) if names else 'is none'}. Wrap the norm and the "
            "layer in a module, and use Oracle.from_flax"
        )
    (name,) = first
    kind = "layer" if (name, "bias") in siblings or name.startswith("LayerNorm") else "rms"
    note = f"{name} is assumed to be {NORM_NAMES[kind]} in front of the layer, with ε = 1e-6."
    return read_norm(tree, (*prefix[:-1], name), kind, _FLAX_EPSILON, width)._replace(
        assumption=note
    )
