"""The norm in front of a checkpoint's layer."""

from typing import NamedTuple

import numpy as np

from jax_extract.checkpoints.files.tree import CheckpointError, Leaf, Tree, finite, key_of
from jax_extract.checkpoints.layouts import harmless
from jax_extract.checkpoints.layouts.config_values import sections
from jax_extract.checkpoints.layouts.families import PreNorm
from jax_extract.checkpoints.layouts.layer import Layer
from jax_extract.checkpoints.layouts.options import beyond_attention, option_refusal
from jax_extract.model.norm import NORM_NAMES

_FIRST_NORMS = (
    *("LayerNorm_0", "RMSNorm_0", "ln_1", "ln1", "norm1", "norm_1", "input_layernorm"),
    *("attention_norm", "attn_norm", "pre_attention_norm", "pre_attention_layer_norm"),
    "pre_self_attention_layer_norm",
)
"""What blocks call the norm that comes first. One that is alone may have any name."""

_GAINS = (("scale",), ("weight",), ("w",), ("gamma",), ("vars", "0"))
_SHIFTS = (("bias",), ("offset",), ("b",), ("beta",), ("vars", "1"))
_EPSILONS = {"keras": 1e-3} | dict.fromkeys(("haiku", "equinox", "torch", "transformer_lens"), 1e-5)
"""The defaults of each layout's library. Flax's is 1e-6."""


class NormWeights(NamedTuple):
    """`params` are the `scale`, and LayerNorm's `bias`. `assumption` is what no file records."""

    kind: str
    epsilon: float
    params: dict[str, np.ndarray]
    assumption: str | None = None


def read_norm(layer: Layer, own: Tree, norm: PreNorm) -> NormWeights:
    """Read a norm of the layer's model from `own`, the arrays of its module."""
    width = layer.width
    if not norm.learned:
        if own and not layer.assume.ignores(norm.name):
            raise CheckpointError(
                f"it holds arrays at {norm.name}, where its model's norm has none"
                f"{layer.family.chosen_by}; give --assume ignore={norm.name} to leave them out"
            )
        own = {("scale",): Leaf.of(np.ones(width))}
    gain, shift = (next((own[k] for k in keys if k in own), None) for keys in (_GAINS, _SHIFTS))
    odd = len(own) > 1 + bool(shift) or (shift and norm.kind == "rms")
    if gain is None or odd or any(leaf and leaf.shape != (width,) for leaf in (gain, shift)):
        raise CheckpointError(f"expected a norm of width {width} at {norm.name}; leave --scope out")
    params = {"scale": finite(gain.read(), norm.name) + norm.offset}
    if norm.kind == "layer":
        params["bias"] = finite(shift.read(), norm.name) if shift else np.zeros(width)
    return NormWeights(norm.kind, norm.default, params)


def norm_in_front(layer: Layer) -> NormWeights:
    """Read the norm that the layer's input passes through, and say what is assumed of it."""
    norm = form_of_norm(layer)
    found = read_norm(layer, layer.beside(key_of(norm.name)), norm)
    if layer.family.is_declared and layer.family.norm and layer.family.norm.name == norm.name:
        return found
    shown = f"{norm.default:g}".replace("e-0", "e-")
    kind = NORM_NAMES[norm.kind]
    note = f"{norm.name} is assumed to be {kind} in front of the layer, with ε = {shown}."
    return found._replace(assumption=note)


def form_of_norm(layer: Layer) -> PreNorm:
    """Return the name and kind of the norm in front, with its ε as the `default`."""
    family = layer.family
    assume = layer.assume
    if family.post_norm and not assume.norm:
        raise CheckpointError(
            f"this model's norms come after their layers{family.chosen_by}, so there is none in "
            "front; leave --scope out"
        )
    if reason := family.refusals.get("normed"):
        raise CheckpointError(f"{reason}{family.chosen_by}; leave --scope out")
    if not family.is_declared and (
        reason := option_refusal(beyond_attention(layer.config.options))
    ):
        raise CheckpointError(reason)
    is_known = family.norm and assume.norm in (None, family.norm.name)
    norm = family.norm if family.norm and is_known else _guessed(layer)
    epsilon = _epsilon(layer, norm) if assume.epsilon is None else assume.epsilon
    return norm._replace(kind=assume.norm_kind or norm.kind, default=epsilon)


def _epsilon(layer: Layer, norm: PreNorm) -> float:
    """Return the config's ε. One with no model type may give it under any of its usual names."""
    config = layer.config
    if layer.family.is_declared:
        return config.number(norm.option, norm.default)
    stated = {
        config._replace(options=section).number(name)
        for section in sections(config.options)
        for name in harmless.EPSILONS
        if name in section
    }
    if len(stated) > 1:
        raise CheckpointError("its config gives its norms several ε; give --assume epsilon=…")
    return stated.pop() if stated else norm.default


def _guessed(layer: Layer) -> PreNorm:
    """Arrays record neither a norm's kind, nor its ε, nor its place."""
    siblings, layout = layer.beside(()), layer.layout
    names = [k[0] for k, leaf in siblings.items() if k[1:] in _GAINS and len(leaf.shape) == 1]
    first = names if len(names) == 1 else [name for name in names if name in _FIRST_NORMS]
    if layout == "torch" and not layer.assume.norm:
        raise CheckpointError(
            "PyTorch's layers put their norms after the attention, unless norm_first is set; if it "
            "is, give --assume norm=norm1"
        )
    if not layer.assume.norm and len(first) != 1:
        raise CheckpointError(
            f"cannot tell which norm stands in front of {layer.name}: beside it there "
            f"{'are ' + ', '.join(names) if names else 'is none'}. Give --assume norm=NAME, or "
            "wrap the norm and the layer in a module and use Oracle.from_flax"
        )
    name = layer.assume.norm or first[0]
    centred = any((name, *key) in siblings for key in _SHIFTS) or name.startswith("LayerNorm")
    return PreNorm(name, "layer" if centred else "rms", _EPSILONS.get(layout, 1e-6))
