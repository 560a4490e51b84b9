"""A whole block or model of a checkpoint as a black box, and its heads as the truth."""

import dataclasses
from typing import Any

import jax

from jax_extract.checkpoints.files.locate import Checkpoint
from jax_extract.checkpoints.files.tree import CheckpointError
from jax_extract.checkpoints.layouts.catalogue import Catalogue, catalogue, usable
from jax_extract.checkpoints.layouts.families import Block
from jax_extract.checkpoints.layouts.layer import Layer
from jax_extract.checkpoints.layouts.norms import form_of_norm, read_norm
from jax_extract.checkpoints.layouts.scoring import number_in
from jax_extract.checkpoints.running import blocks
from jax_extract.checkpoints.running.blocks import LIVE_ADVICE
from jax_extract.checkpoints.running.folding import heads_of
from jax_extract.checkpoints.running.target import forward_of, target_of
from jax_extract.engine.blackbox import BlackBox, float_type, from_jax
from jax_extract.model.heads import Heads
from jax_extract_models import Stack

WHOLE_SCOPES = ("block", "model")

_OUTSIDE_THE_BLOCKS = (
    *("embed_tokens", "embed_in", "wte", "word_embeddings", "rotary_emb"),
    *("lm_head", "embed_out", "score", "classifier", "qa_outputs", "multiple_choice_head"),
)
"""What comes before the embeddings or after the last hidden state, or is computed afresh."""


@dataclasses.dataclass(frozen=True)
class StackTarget:
    checkpoint: Checkpoint
    layers: list[Layer]
    scope: str
    stack: Stack
    params: dict[str, Any]

    @property
    def name(self) -> str:
        return self.layers[0].name if self.scope == "block" else f"all {len(self.layers)} layers"

    def black_box(self, dtype: Any = "float64", digits: int | None = None) -> BlackBox:
        if digits is not None:
            raise ValueError("a whole block or model runs in floating point, and takes no digits")
        state = jax.tree.map(lambda array: array.astype(float_type(dtype), copy=False), self.params)
        width = self.layers[0].width
        box = from_jax(forward_of(self.stack), (state,), width, dtype, width)
        return dataclasses.replace(box, max_length=self.stack.positions or None)

    def truth(self, digits: None = None) -> Heads:
        """The heads of all the layers, in order. Recovery never sees them."""
        return heads_of(self.stack, self.params)


def stack_of(
    checkpoint: Checkpoint, layer: int | str | None, scope: str, readout: Any = None
) -> StackTarget:
    if not (readout is None or (isinstance(readout, str) and readout == "all")):
        raise ValueError(f"the scope {scope} needs all the outputs, so it takes no readout")
    found = catalogue(checkpoint)
    if scope == "model" and layer is not None:
        raise ValueError("the scope model is all the layers, so none can be chosen")
    chosen = usable(found.choose(0 if scope == "model" else layer))
    block = _block(chosen, scope)
    layers = _layers_that_run(found, chosen) if scope == "model" else [chosen]
    norm = form_of_norm(chosen)

    params: dict[str, Any] = {}
    modules = []
    for k, each in enumerate(layers):
        module, own = target_of(checkpoint, each, None, 0, False, "normed").sublayer()
        modules.append(module)
        named = blocks.block_params(each, block, own, norm)
        params |= {f"{part}_{k}": arrays for part, arrays in named.items()}
    stack = Stack(
        attention=next((each for each in modules if each.rotary), modules[0]),
        layers=len(layers),
        units=len(params["down_0"]["kernel"]),
        activation=blocks.activation_of(chosen, block),
        gated=bool(block.gate),
        parallel=block.parallel,
    )
    if scope == "model":
        params |= _outer_params(chosen, block)
        stack = _as_whole_model(stack, layers, len(params.get("positions", ())))
    _require_shapes(stack, params, chosen.width)
    return StackTarget(checkpoint, layers, scope, stack, params)


def _block(layer: Layer, scope: str) -> Block:
    """Return how the layer's block is wired, if the scope is read for its family."""
    family = layer.family
    if family.post_norm:
        raise CheckpointError(
            f"this is a post-norm model{family.chosen_by}, whose layers never act side by side; "
            "extract them one at a time, with no --scope"
        )
    if reason := family.refusals.get("block") or family.refusals.get(scope):
        raise CheckpointError(f"{reason}{family.chosen_by}. {LIVE_ADVICE}")
    if family.block is None:
        raise CheckpointError(f"these arrays do not say how their blocks are wired. {LIVE_ADVICE}")
    if scope == "model" and not family.block.final_norm:
        raise CheckpointError(
            f"this family is read one block at a time (--scope block). {LIVE_ADVICE}"
        )
    return family.block


def _layers_that_run(found: Catalogue, first: Layer) -> list[Layer]:
    """Return as many layers as the config declares, which must form one stack with no gap."""
    count = first.declared_layers or len(found.layers)
    listed = [each for each in found.layers if (number_in(each.prefix) or 0) < count]
    layers = [usable(each) for each in listed]
    if len({each.prefix[:-2] for each in layers}) != 1:
        raise CheckpointError("the layers are not one stack of blocks")
    if [number_in(each.prefix) for each in layers] != list(range(count)):
        name = first.config.spelling(*first.family.sizes.layers) or first.family.sizes.layers[0]
        raise CheckpointError(
            f"the model has {count} layers ({name}), and the file does not hold each of them once"
        )
    if len({each.storage.shape for each in layers}) != 1:
        raise CheckpointError(f"its layers differ in their number or size of heads. {LIVE_ADVICE}")
    if len({each.window for each in layers}) != 1:
        raise CheckpointError(
            "only some of its layers have a sliding window (layer_types, max_window_layers), and "
            "the heads of a whole model must share one; extract one block at a time, with --scope "
            "block"
        )
    return layers


def _outer_params(layer: Layer, block: Block) -> dict[str, Any]:
    """Return the final norm and any learned positions, which lie beside the stack of blocks."""
    root = layer.prefix[:-3]
    names = (*layer.prefix[-3:-2], block.final_norm, block.positions, *_OUTSIDE_THE_BLOCKS)
    known = [(name,) for name in names if name]
    blocks.require_nothing_else(layer, "model", layer.modules.arrays(root), known)
    norm = form_of_norm(layer)._replace(name=str(block.final_norm))
    arrays = layer.modules.arrays((*root, norm.name))
    params: dict[str, Any] = {"final_norm": read_norm(layer, arrays, norm).params}
    if name := block.positions:
        params["positions"] = blocks.only_array(layer.modules.arrays((*root, name)), name)
    return params


def _as_whole_model(stack: Stack, layers: list[Layer], positions: int) -> Stack:
    """Add what shows only over several layers. To the last token of one, a mask is no matter."""
    causal = layers[0].config.switch("is_causal", True)
    if layers[0].alibi and not causal:
        raise CheckpointError(
            f"its config turns is_causal off, and ALiBi to both sides is not read. {LIVE_ADVICE}"
        )
    unturned = (k for k, each in enumerate(layers) if stack.attention.rotary and not each.angles)
    return stack.copy(
        attention=stack.attention.copy(causal=causal),
        positions=positions,
        final_norm=stack.attention.norm,
        unturned=tuple(unturned),
    )


def _require_shapes(stack: Stack, params: dict[str, Any], width: int) -> None:
    X = jax.ShapeDtypeStruct((1, width), "float32")
    try:
        fits = jax.eval_shape(forward_of(stack), (params,), X).shape == (width,)
    except Exception:  # Flax has many ways to say so.
        fits = False
    if not fits:
        raise CheckpointError("the arrays of the blocks do not fit together")
