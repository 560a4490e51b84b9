"""The norms round a checkpoint's layer.

Arrays record neither a norm's kind, nor its ε, nor its place. Those come from the family, the
config or the user, or else from the usual names, with a note that says so.
"""

from typing import NamedTuple

import numpy as np

from jax_extract.checkpoints.files.tree import CheckpointError, Leaf, Tree, finite, key_of
from jax_extract.checkpoints.layouts.families import PreNorm
from jax_extract.checkpoints.layouts.layer import Layer
from jax_extract.checkpoints.layouts.options import EPSILONS, beyond_attention, option_refusal
from jax_extract.model.norm import NORM_NAMES

# What blocks call the norm that comes first. One that is alone may have any name.
_FIRST_NORMS = (
    "LayerNorm_0 RMSNorm_0 ln_1 ln1 norm1 norm_1 input_layernorm attention_norm attn_norm "
    "pre_attention_norm pre_attention_layer_norm pre_self_attention_layer_norm"
)
# What each library calls a norm's gain, and its bias.
_GAINS = (("scale",), ("weight",), ("w",), ("gamma",), ("vars", "0"))
_BIASES = (("bias",), ("offset",), ("b",), ("beta",), ("vars", "1"))
_OR_SUBLAYER = "leave --scope out, or give --scope sublayer"
_FLAX_EPSILON = 1e-6  # Flax's default.
# The default ε of each layout whose library has another.
_DEFAULTS = {"keras": 1e-3} | dict.fromkeys(("haiku", "equinox", "torch", "transformer_lens"), 1e-5)


class NormWeights(NamedTuple):
    """A norm as it was read.

    Attributes:
        params: Its `scale`, and a LayerNorm's `bias`.
        assumption: What no file records of it.
    """

    kind: str
    epsilon: float
    params: dict[str, np.ndarray]
    assumption: str | None = None


def norm_in_front(layer: Layer) -> NormWeights:
    """Reads the norm that the layer's input passes through."""
    norm = form_of_norm(layer)
    params = norm_params(layer, layer.beside(norm.name), norm)
    family = layer.family
    is_recorded = family.is_declared and family.norm and family.norm.name == norm.name
    epsilon = f"{norm.epsilon:g}".replace("e-0", "e-")
    form = f"{NORM_NAMES[norm.kind]} in front of the layer, with ε = {epsilon}"
    note = None if is_recorded else f"{norm.name} is assumed to be {form}."
    return NormWeights(norm.kind, norm.epsilon, params, note)


def norm_after(layer: Layer) -> NormWeights | None:
    """Reads the norm on the layer's outputs, if its family is known to have one."""
    family = layer.family
    norm = family.norm_after
    if norm is None:
        return None
    # BERT keeps it within the attention's own module.
    within = layer.modules.get(layer.prefix + key_of(norm.name))
    params = norm_params(layer, within or layer.beside(norm.name), norm)
    return NormWeights(norm.kind, declared_epsilon(layer, norm), params)


def declared_epsilon(layer: Layer, norm: PreNorm) -> float:
    """Returns the ε of one of a declared model's norms."""
    config = layer.family.config
    if layer.assume.epsilon is not None:
        return layer.assume.epsilon
    return config.number(norm.option) if norm.option in config.options else norm.epsilon


def norm_params(layer: Layer, own: Tree, norm: PreNorm) -> dict[str, np.ndarray]:
    """Reads the gain and bias of any norm in the layer's model, from its module's `own` arrays."""
    width = layer.width
    if own and not norm.learned and not layer.assume.ignores(norm.name):
        raise CheckpointError(
            f"it holds arrays at {norm.name}, where its model's norm has none"
            f"{layer.family.chosen_by}; give --assume ignore={norm.name} to leave them out"
        )
    own = own if norm.learned else {("scale",): Leaf.of(np.ones(width))}
    gain = next((own[key] for key in _GAINS if key in own), None)
    bias = next((own[key] for key in _BIASES if key in own and norm.kind == "layer"), None)
    if not gain or [leaf.shape for leaf in own.values()] != [(width,)] * (2 if bias else 1):
        raise CheckpointError(f"expected a norm of width {width} at {norm.name}; leave --scope out")
    params = {"scale": finite(gain.read(), norm.name) + norm.offset}
    if norm.kind == "layer":
        params["bias"] = finite(bias.read(), norm.name) if bias else np.zeros(width)
    return params


def form_of_norm(layer: Layer) -> PreNorm:
    """Returns the name, kind and ε of the norm in front, without reading its arrays."""
    family = layer.family
    assume = layer.assume
    if family.post_norm and not assume.norm:
        after = f"this model's norms come after their layers{family.chosen_by}"
        raise CheckpointError(f"{after}, so there is none in front; {_OR_SUBLAYER}")
    if family.norm_refusal:
        raise CheckpointError(f"{family.norm_refusal}; leave --scope out")
    unread = [] if family.is_declared else beyond_attention(family.config.options)
    if unread:
        raise CheckpointError(option_refusal(unread))
    is_usual = family.norm and assume.norm in (None, family.norm.name)
    norm = family.norm if family.norm and is_usual else _guessed(layer)
    norm = norm._replace(kind=assume.norm_kind or norm.kind)
    if assume.epsilon is not None:
        return norm._replace(epsilon=assume.epsilon)
    stated = family.stated(norm.option if family.is_declared else EPSILONS)
    epsilons = {part.number(name) for name, part in stated} or {norm.epsilon}
    if len(epsilons) > 1:
        raise CheckpointError("its config gives its norms several ε; give --assume epsilon=…")
    return norm._replace(epsilon=epsilons.pop())


def _guessed(layer: Layer) -> PreNorm:
    """Returns the norm that the user names, or the block's only one, or one of `_FIRST_NORMS`."""
    block = layer.beside()
    names = [key[0] for key, leaf in block.items() if key[1:] in _GAINS and len(leaf.shape) == 1]
    first = names if len(names) == 1 else [name for name in names if name in _FIRST_NORMS.split()]
    if layer.layout == "torch" and not layer.assume.norm:
        after = "PyTorch's layers put their norms after the attention, unless norm_first is set"
        raise CheckpointError(f"{after}; if it is, give --assume norm=norm1")
    if len(first) != 1 and not layer.assume.norm:
        raise CheckpointError(
            f"cannot tell which norm stands in front of {layer.name}: beside it there "
            f"{'are ' + ', '.join(names) if names else 'is none'}. Give --assume norm=NAME, or "
            "wrap the norm and the layer in a module and use Oracle.from_flax"
        )
    name = layer.assume.norm or first[0]
    centres = any((name, *key) in block for key in _BIASES) or name.startswith("LayerNorm")
    return PreNorm(name, "layer" if centres else "rms", _DEFAULTS.get(layer.layout, _FLAX_EPSILON))
