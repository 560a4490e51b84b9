"""The steps by which each layer of a checkpoint is read exactly, or refused with the cause.

1. The config names a family, or none, and every option in it must be understood.
2. Adapters are merged, and modules with the names of attention are found.
3. One layout must fit a module's arrays. With the config, it gives the layer's shape.
4. The scale, the positions and the window follow from the family and the user's assumptions.
5. No array may be left over.

A layer that fails after the third step is still listed with its shape.
"""

import itertools
import math
import re

from jax_extract.checkpoints.files.adapters import merge_adapters
from jax_extract.checkpoints.files.locate import Checkpoint
from jax_extract.checkpoints.files.tree import CheckpointError, Key, modules_of
from jax_extract.checkpoints.layouts import choosing, further_parts, leftovers, options, shapes
from jax_extract.checkpoints.layouts.code_bases import layouts_to_try
from jax_extract.checkpoints.layouts.config import declaration, family_of, without_ignored
from jax_extract.checkpoints.layouts.config_file import read_config
from jax_extract.checkpoints.layouts.families import Family
from jax_extract.checkpoints.layouts.finding import Candidate, candidates, table_of
from jax_extract.checkpoints.layouts.layer import Layer, Unread, layer_number
from jax_extract.checkpoints.layouts.scoring import with_scoring
from jax_extract.checkpoints.layouts.storage import Storage
from jax_extract.common import limits

CROSS_ATTENTION = "it is cross-attention, whose keys come from another sequence"

# The modules that may have options of their own. The first that a layer lies in counts.
_STACKS = ("text_model", "vision_model", "decoder", "encoder")
# The trees of an optimiser's state and of caches, which repeat the names of the model's arrays.
_OPTIMISER = r"opt(imi[sz]er)?_?states?|(param|inner)_states?|mu|nu|trace|(acc_)?grads|cache"
# What cross-attention is called.
_CROSS = r"(?i)cross|enc(oder)?_?(dec(oder)?_?)?att|x_?attn|src_attn|^MAPHead"
_MERGED = "Its adapters were merged into its weights."
_UNBIASED = "The file holds biases that its model does not apply. They are left out."


class Reader:
    """Works out once what all the layers of a checkpoint share, and then reads each.

    Attributes:
        families: What the config says of each stack, and under None of the other layers.
        unknown_type: The model type that the config declares, if that is not known.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.assume = assume = checkpoint.assume
        whole = read_config(checkpoint.location, checkpoint.folder, assume)
        config = whole._replace(options=without_ignored(whole.options, assume))
        self.families = {stack: family_of(config, stack, assume) for stack in (None, *_STACKS)}
        declared = declaration(whole.options)
        self.unknown_type = "" if declared.family else declared.name
        tree = {key: leaf for key, leaf in checkpoint.tree.items() if not lies_in(key, _OPTIMISER)}
        model_type = declaration(config.options).name or None
        self.adapted = merge_adapters(tree, checkpoint.folder, assume, model_type)
        self.modules = modules_of(self.adapted.tree)
        layouts = layouts_to_try(assume, self.families[None].layouts)
        self.candidates = candidates(self.modules, layouts)
        self.outside = leftovers.Outside(self.modules[()], {x.prefix for x in self.candidates})

    def layers_at(self, candidate: Candidate) -> list[Layer] | list[Unread]:
        """Returns one layer, or one for each slice if the module was scanned."""
        prefix = candidate.prefix
        family = self.families[next((stack for stack in _STACKS if stack in prefix), None)]
        keys = [key for key in candidate.own if not self.assume.ignores(*key)]
        keys = [key for key in keys if key not in family.further_arrays]
        refusal = (
            self.adapted.refusal
            or self._cross_refusal(prefix)
            or leftovers.known_cause(keys, leftovers.RECODINGS)
            or family.refusal
            or leftovers.known_cause(keys, leftovers.QK_NORMS)
        )
        try:
            layer = self._with_shape(candidate, family, refusal)
            try:
                layer = layer if refusal else self._completed(layer)
            except CheckpointError as error:
                layer = layer._replace(refusal=str(error))
            return _slices(layer)
        except CheckpointError as error:
            return [Unread(candidate.name, prefix, refusal or str(error))]

    def _cross_refusal(self, prefix: Key) -> str | None:
        """Returns a refusal if the layer, or the module that holds it, is named cross-attention."""
        names = [part for part in prefix[-2:] if re.search(_CROSS, part)]
        # PyTorch's decoder layer calls its cross-attention `multihead_attn`.
        if prefix[-1:] == ("multihead_attn",) and (*prefix[:-1], "self_attn") in self.modules:
            names.append("multihead_attn")
        return CROSS_ATTENTION if names and not self.assume.ignores(*names) else None

    def _with_shape(self, candidate: Candidate, family: Family, refusal: str | None) -> Layer:
        """Returns the layer with its shape and its arrays, and no positions yet."""
        prefix = candidate.prefix
        match = choosing.only_match(candidate, family, self.assume)
        if math.prod(match.stacking.lengths) > limits.MAX_LAYERS:
            raise CheckpointError(f"it stacks more layers than the limit of {limits.MAX_LAYERS:,}")
        family = family if family.is_declared else match.layout.family(family.config)
        table = table_of(self.modules[()], prefix, family.table, match.stacking)
        try:
            shape = shapes.shape_of(match, family, self.assume.heads, table)
        except CheckpointError:
            if not (refusal and (likeliest := shapes.likeliest_shape(match, family))):
                raise
            shape = likeliest
        keys = (key for each in match.layout.projections for key in (each.kernel, each.bias))
        arrays = {key: candidate.own[key] for key in keys if key in candidate.own}
        is_merged = any(prefix + key in self.adapted.merged for key in arrays)
        storage = Storage(match.layout, shape, match.stacking, arrays, is_merged)
        shared = (self.assume, self.modules, self.adapted.merged)
        return Layer(candidate.name, prefix, storage, family, *shared, refusal)

    def _completed(self, layer: Layer) -> Layer:
        """Returns the layer with its scale and positions, once nothing in it is unexplained."""
        if self.unknown_type:
            choosing.require_known_order(layer.storage.layout, self.unknown_type, self.assume)
        option = layer.family.config.given(layer.family.layers_options)
        count = layer.family.config.whole(option)
        if count and (layer_number(layer.prefix) or 0) >= count:
            raise CheckpointError(
                f"its config sets {option} to {count}, so its model never runs this layer; give "
                f"--assume ignore={option} to read it anyway"
            )
        layer = with_scoring(layer)
        leftovers.require_no_leftovers(layer, self.outside)
        further_parts.require_arrays(layer)
        layer = layer._replace(notes=(*layer.notes, _MERGED)) if layer.storage.merged else layer
        return _without_unapplied_biases(layer)


def lies_in(key: Key, pattern: str) -> bool:
    """Whether some part of a key matches the pattern."""
    return any(re.fullmatch(pattern, part) for part in key)


def _without_unapplied_biases(layer: Layer) -> Layer:
    """Leaves out the biases that a declared model does not apply. Any other config must agree."""
    family = layer.family
    if not family.is_declared and layer.storage.has_bias("query"):
        for name in options.BIAS_SWITCHES.split():
            values = [part.options[name] for _, part in family.stated(name)]
            if values and not any(values):
                advice = f"give --assume ignore={name} if they are applied"
                raise CheckpointError(f"it holds biases, and its config turns {name} off; {advice}")
    arrays = dict(layer.storage.arrays)
    for part, (projection, _) in layer.storage.layout.holders.items():
        key = projection.bias
        if key in arrays and not layer.applies_bias(layer.prefix + key, part, family.biases):
            del arrays[key]
    notes = (*layer.notes, _UNBIASED) if len(arrays) < len(layer.storage.arrays) else layer.notes
    return layer._replace(storage=layer.storage._replace(arrays=arrays), notes=notes)


def _slices(layer: Layer) -> list[Layer]:
    """Returns each layer of a scanned stack. Copies from pmap are one layer."""
    storage = layer.storage
    lengths = enumerate(storage.stacking.lengths)
    places = [[None] if storage.is_replicated(axis) else range(n) for axis, n in lengths]
    layers = []
    for at in itertools.product(*places):
        name = layer.name + "".join(f"[{place}]" for place in at if place is not None)
        sliced = storage._replace(stacking=storage.stacking._replace(at=at))
        layers.append(layer._replace(name=name, storage=sliced))
    return layers
