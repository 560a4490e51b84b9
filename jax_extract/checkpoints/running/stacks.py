"""A whole block or model of a checkpoint as a black box, and its heads as the truth.

Both run as a Flax `Stack` of pre-norm blocks. `scope_of` opens any scope, a single layer too.
"""

import dataclasses
from typing import Any

import jax

from jax_extract.checkpoints.files.locate import Checkpoint
from jax_extract.checkpoints.files.tree import CheckpointError
from jax_extract.checkpoints.layouts.catalogue import Catalogue, catalogue
from jax_extract.checkpoints.layouts.families import MLP, Family
from jax_extract.checkpoints.layouts.layer import Layer, layer_number, usable
from jax_extract.checkpoints.layouts.norms import form_of_norm, norm_params
from jax_extract.checkpoints.running import blocks
from jax_extract.checkpoints.running.folding import heads_of, replica_of
from jax_extract.checkpoints.running.target import Target, forward_of, target_of
from jax_extract.engine.blackbox import BlackBox, float_type, from_jax
from jax_extract.model.heads import Heads
from jax_extract_models import Stack

WHOLE_SCOPES = ("block", "model")

# What comes before the embeddings or after the last hidden state, or is computed afresh.
_OUTSIDE_THE_MODEL = (
    "embed_tokens embed_in wte word_embeddings rotary_emb lm_head embed_out score classifier "
    "qa_outputs multiple_choice_head"
)


@dataclasses.dataclass(frozen=True)
class StackTarget:
    """One block, or all of a model's, as a Flax `stack` with its `params`."""

    checkpoint: Checkpoint
    layers: list[Layer]
    scope: str
    stack: Stack
    params: dict[str, Any]

    @property
    def name(self) -> str:
        """The name of the block's layer, or the number of the model's."""
        return self.layers[0].name if self.scope == "block" else f"all {len(self.layers)} layers"

    def black_box(self, dtype: Any = "float64", digits: int | None = None) -> BlackBox:
        """Returns the function from embeddings to the last position's state, in `dtype`."""
        if digits is not None:
            raise ValueError("a whole block or model runs in floating point, and takes no digits")
        state = jax.tree.map(lambda array: array.astype(float_type(dtype), copy=False), self.params)
        width = self.layers[0].width
        box = from_jax(forward_of(self.stack), (state,), width, dtype, width)
        return dataclasses.replace(box, max_length=self.stack.positions or None)

    def truth(self, digits: None = None) -> Heads:
        """Returns the heads of all the layers, in order. Recovery never sees them."""
        return heads_of(self.stack, self.params)

    def true_replica(self) -> Any:
        """Returns the whole as a replica, or None if it is not causal and so has no such form."""
        return replica_of(self.stack, self.params) if self.stack.attention.causal else None


def scope_of(
    checkpoint: Checkpoint, scope: str, layer: int | str | None, readout: Any, seed: int
) -> Target | StackTarget:
    """Returns the target that the arguments of `Oracle.from_checkpoint` describe."""
    if scope in WHOLE_SCOPES:
        return stack_of(checkpoint, layer, scope, readout)
    return target_of(checkpoint, catalogue(checkpoint).choose(layer), readout, seed, False, scope)


def stack_of(
    checkpoint: Checkpoint, layer: int | str | None, scope: str, readout: Any = None
) -> StackTarget:
    """Reads the block that holds `layer`, or with the scope "model" all the blocks."""
    if not (readout is None or (isinstance(readout, str) and readout == "all")):
        raise ValueError(f"the scope {scope} needs all the outputs, so it takes no readout")
    found = catalogue(checkpoint)
    if scope == "model" and layer is not None:
        raise ValueError("the scope model is all the layers, so none can be chosen")
    first = usable(found.choose(0 if scope == "model" else layer))
    mlp = _mlp_of(first.family, scope)
    layers = _layers_that_run(found, first) if scope == "model" else [first]
    norm = form_of_norm(first)

    params: dict[str, Any] = {}
    attentions = []
    for k, each in enumerate(layers):
        attention, own = target_of(checkpoint, each, None, 0, False, "normed").sublayer()
        attentions.append(attention)
        block = blocks.block_params(each, mlp, own, norm)
        params |= {f"{part}_{k}": arrays for part, arrays in block.items()}
    attention = next((each for each in attentions if each.rotary), attentions[0])
    units = len(params["down_0"]["kernel"])
    activation = blocks.activation_of(first)
    stack = Stack(attention, len(layers), units, activation, bool(mlp.gate), first.family.parallel)
    if scope == "model":
        params |= _outer_params(first)
        stack = _as_whole_model(stack, layers, len(params.get("positions", ())))
    X = jax.ShapeDtypeStruct((1, first.width), "float32")
    try:
        fits = jax.eval_shape(forward_of(stack), (params,), X).shape == (first.width,)
    except Exception:  # Flax has many ways to say so.
        fits = False
    if not fits:
        raise CheckpointError("the arrays of the blocks do not fit together")
    return StackTarget(checkpoint, layers, scope, stack, params)


def _not_read(reason: str) -> CheckpointError:
    """Returns the error for a model that can still be extracted while it runs in memory."""
    return CheckpointError(f"{reason}. {blocks.LIVE_ADVICE}")


def _mlp_of(family: Family, scope: str) -> MLP:
    """Returns the MLP of the family's blocks, if the scope is read for that family."""
    if family.post_norm:
        raise CheckpointError(
            f"this is a post-norm model{family.chosen_by}, whose layers never act side by side; "
            "extract them one at a time, with no --scope or with --scope sublayer"
        )
    if family.block_refusal or family.mlp is None:
        raise _not_read(family.block_refusal or "these arrays do not say how a block is wired")
    if scope == "model" and (family.model_refusal or not family.final_norm):
        by_block = "this family is read one block at a time (--scope block)"
        raise _not_read(family.model_refusal or by_block)
    return family.mlp


def _layers_that_run(found: Catalogue, first: Layer) -> list[Layer]:
    """Returns as many layers as the config declares, which must form one stack with no gap."""
    config = first.family.config
    option = config.given(first.family.layers_options)
    count = config.whole(option, len(found.layers))
    layers = [usable(each) for each in found.layers if (layer_number(each.prefix) or 0) < count]
    if len({each.prefix[:-2] for each in layers}) != 1:
        raise CheckpointError("the layers are not one stack of blocks")
    if [layer_number(each.prefix) for each in layers] != list(range(count)):
        declared = f"the model has {count} layers ({option or 'num_hidden_layers'})"
        raise CheckpointError(f"{declared}, and the file does not hold each of them once")
    if len({each.storage.shape for each in layers}) != 1:
        raise _not_read("its layers differ in their number or size of heads")
    if len({each.window for each in layers}) != 1:
        raise CheckpointError(
            "only some of its layers have a sliding window (layer_types, max_window_layers), and "
            "a whole model's heads must share one; extract one block at a time, with --scope block"
        )
    return layers


def _outer_params(layer: Layer) -> dict[str, Any]:
    """Returns the final norm and any learned positions, which lie beside the list of blocks."""
    root = layer.prefix[:-3]  # The rest names that list, a block and its attention.
    final = form_of_norm(layer)._replace(name=layer.family.final_norm)
    positions = layer.family.position_embeddings
    known = [*layer.prefix[-3:-2], final.name, positions, *_OUTSIDE_THE_MODEL.split()]
    blocks.require_nothing_else(layer, "model", layer.modules[root], {(name,) for name in known})
    params = {"final_norm": norm_params(layer, layer.modules.get((*root, final.name), {}), final)}
    if not positions:
        return params
    embeddings = layer.modules.get((*root, positions), {})
    return params | {"positions": blocks.only_array(embeddings, positions)}


def _as_whole_model(stack: Stack, layers: list[Layer], positions: int) -> Stack:
    """Returns the stack with what a lone block does without.

    That includes the causal mask, which hides nothing from the last token of a single layer.
    """
    causal = layers[0].family.config.switch("is_causal", True)
    if layers[0].alibi and not causal:
        raise _not_read("its config turns is_causal off, and ALiBi to both sides is not read")
    attention = stack.attention.copy(causal=causal)
    unturned = tuple(k for k, each in enumerate(layers) if attention.rotary and not each.angles)
    norm = attention.norm
    return stack.copy(attention=attention, positions=positions, final_norm=norm, unturned=unturned)
