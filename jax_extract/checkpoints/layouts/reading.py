"""From a site in a tree to its layers: each read exactly, or refused with the cause."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping

import numpy as np

from jax_extract.checkpoints.files.adapters import Adapted
from jax_extract.checkpoints.files.assumptions import Assumptions
from jax_extract.checkpoints.files.tree import CheckpointError, Key, Tree
from jax_extract.checkpoints.layouts import biases, strays
from jax_extract.checkpoints.layouts.axes import Outline, places
from jax_extract.checkpoints.layouts.choosing import layout_at, require_known_order
from jax_extract.checkpoints.layouts.config import STACKS, Declaration
from jax_extract.checkpoints.layouts.finding import Site
from jax_extract.checkpoints.layouts.known import Layout
from jax_extract.checkpoints.layouts.layer import Layer
from jax_extract.checkpoints.layouts.modules import Modules
from jax_extract.checkpoints.layouts.scoring import assumed_scoring, declared_scoring, number_in
from jax_extract.checkpoints.layouts.shapes import likeliest_shape, shape_from
from jax_extract.checkpoints.layouts.storage import Storage
from jax_extract.checkpoints.layouts.tables import TWO_SIDED, find_table, relative_bias
from jax_extract.common import limits

CROSS_ATTENTION = "it is cross-attention, whose keys come from another sequence"

_CROSS = re.compile(
    r"cross|enc(oder)?_?(dec(oder)?_?)?att|x_?attn|src_attn|^MAPHead", re.IGNORECASE
)
_MERGED = "Its adapters were merged into its weights."
_UNBIASED = "The file holds biases that its model does not apply. They are left out."


@dataclasses.dataclass(frozen=True)
class Context:
    """What all the layers of a checkpoint share.

    Attributes:
        declarations: What the config says of each of the `STACKS`, and under None of the rest.
        ignored_type: The unknown model type that the user has set aside, if any.
    """

    adapted: Adapted
    modules: Modules
    loose: strays.Loose
    declarations: Mapping[str | None, Declaration]
    assume: Assumptions
    ignored_type: str | None

    def declaration(self, prefix: Key) -> Declaration:
        return self.declarations[next((name for name in STACKS if name in prefix), None)]


def name_of(site: Site) -> str:
    """With the separator of the framework that saved it."""
    dotted = any(layout.name == "transformers" for layout in site.layouts) or any(
        key[-1] in ("weight", "W_Q") for key in site.own
    )
    return ("." if dotted else "/").join(site.prefix) or "attention"


def layers_at(site: Site, context: Context) -> Iterator[Layer]:
    """Yield one layer, or one for each slice if it was scanned. Raise if no shape is clear."""
    declared = context.declaration(site.prefix)
    refusal = (
        context.adapted.refusal
        or _cross_refusal(site.prefix, context)
        or strays.recoding_in(key for key in site.own if not context.assume.ignores(*key))
        or declared.refusal
    )
    try:
        layout, outline = layout_at(site, declared, context.assume)
    except CheckpointError as error:
        raise CheckpointError(refusal or str(error)) from None
    if math.prod(outline.stacking.lengths) > limits.MAX_LAYERS:
        raise CheckpointError(f"it stacks more layers than the limit of {limits.MAX_LAYERS:,}")
    layer = _outlined(site, layout, outline, context, refusal)
    if not refusal:
        try:
            layer = _completed(layer, site, context)
        except CheckpointError as error:
            layer = dataclasses.replace(layer, refusal=str(error))
    yield from _slices(layer)


def _outlined(
    site: Site, layout: Layout, outline: Outline, context: Context, refusal: str | None
) -> Layer:
    """Return the layer with its shape and its arrays, and no positions yet."""
    declared = context.declaration(site.prefix)
    family = declared.family or layout.family
    _, table = find_table(context.modules.tree, site.prefix, family, outline.stacking)
    try:
        in_table = table.shape[1] if table else None
        shape = shape_from(outline, family, declared.config, context.assume, in_table)
    except CheckpointError as error:
        if not (refusal and (likeliest := likeliest_shape(outline, declared.config))):
            raise CheckpointError(refusal or str(error)) from None
        shape = likeliest
    arrays = {key: site.own[key] for _, _, key in places(layout) if key in site.own}
    merged = any(site.prefix + key in context.adapted.merged for key in arrays)
    return Layer(
        name=name_of(site),
        prefix=site.prefix,
        storage=Storage(layout, shape, outline.stacking, arrays, merged=merged),
        modules=context.modules,
        adapted=context.adapted.merged,
        family=family,
        config=declared.config,
        assume=context.assume,
        refusal=refusal,
    )


def _completed(layer: Layer, site: Site, context: Context) -> Layer:
    """Return the layer with its scale and positions, once nothing about it is left unexplained."""
    prefix, family, config, assume = layer.prefix, layer.family, layer.config, layer.assume
    storage = layer.storage
    if context.ignored_type:
        require_known_order(storage.layout, context.ignored_type, assume)
    if family.is_declared:
        _require_run(layer)
        scoring = declared_scoring(prefix, storage.layout, family, config, assume, storage.shape)
    else:
        strays.require_plain_queries(site.own, assume)  # Before asking for what would not help.
        siblings = context.modules.names(prefix[:-1])
        scoring = assumed_scoring(prefix, storage.layout, siblings, assume, storage.shape)
    table_key, table = find_table(context.modules.tree, prefix, family, storage.stacking)
    bias = family.table and relative_bias(prefix, family, config, assume, storage.shape, table)
    _require_no_strays(layer, site, context, table_key, bool(scoring.angles))
    arrays = _applied_arrays(layer)

    notes = [*context.declaration(prefix).notes, *scoring.notes]
    notes += [TWO_SIDED] if bias and bias.two_sided else []
    notes += [_MERGED] if storage.merged else []
    notes += [_UNBIASED] if len(arrays) < len(storage.arrays) else []
    return dataclasses.replace(
        layer,
        storage=dataclasses.replace(storage, arrays=arrays, factor=scoring.factor),
        angles=scoring.angles,
        neighbours=scoring.neighbours,
        window=scoring.window,
        alibi=scoring.alibi,
        relative_bias=bias,
        assumption=" ".join(notes) or None,
    )


def _slices(layer: Layer) -> Iterator[Layer]:
    """Yield each layer of a scanned stack. Copies from pmap are one layer."""
    storage = layer.storage
    counts = [1 if storage.is_replicated(a) else n for a, n in enumerate(storage.stacking.lengths)]
    for index in np.ndindex(*counts):
        at = tuple(i if count > 1 else None for i, count in zip(index, counts, strict=True))
        own = dataclasses.replace(storage, index=at)
        bias = layer.relative_bias
        yield dataclasses.replace(
            layer,
            name=layer.name + "".join(f"[{i}]" for i in at if i is not None),
            storage=own,
            relative_bias=bias and bias._replace(table=own.sliced_table(bias.table)),
        )


def _require_run(layer: Layer) -> None:
    """Refuse a layer beyond the number that the config declares."""
    count = layer.declared_layers
    if count and (number_in(layer.prefix) or 0) >= count:
        name = layer.config.spelling(*layer.family.sizes.layers)
        raise CheckpointError(
            f"its config sets {name} to {count}, so its model never runs this layer; give "
            f"--assume ignore={name} to read it anyway"
        )


def _require_no_strays(
    layer: Layer, site: Site, context: Context, table_key: Key | None, rotary: bool
) -> None:
    prefix = layer.prefix
    layout = layer.storage.layout
    rest = {key: leaf for key, leaf in site.own.items() if key not in layer.storage.arrays}
    within = [prefix + key for key in strays.strays_within(rest, layout, layer.family)]
    # All the layers of a stack have tables of one name, and each takes the nearest.
    table_name = layer.family.table and layer.family.table.name
    near = [key for key in context.loose.bearing_on(prefix, layout) if table_name not in key]
    found = [key for key in within + near if key != table_key]
    if refusal := strays.stray_refusal(found, prefix, layout, rotary, layer.assume):
        raise CheckpointError(refusal)


def _applied_arrays(layer: Layer) -> Tree:
    """Return the layer's arrays without the biases that its model does not apply."""
    arrays = dict(layer.storage.arrays)
    for part, kind, key in places(layer.storage.layout):
        if kind != "bias" or key not in arrays:
            continue
        if not layer.family.is_declared:
            if part == "query":
                biases.require_switched_on(layer.config)
        elif not layer.applies_bias(layer.prefix + key, part, layer.family.biases):
            del arrays[key]
    return arrays


def _cross_refusal(prefix: Key, context: Context) -> str | None:
    names = [part for part in prefix[-2:] if _CROSS.search(part)]
    # PyTorch's decoder layer calls its cross-attention `multihead_attn`.
    if prefix[-1:] == ("multihead_attn",) and "self_attn" in context.modules.names(prefix[:-1]):
        names.append("multihead_attn")
    if names and not context.assume.ignores(*names):
        return CROSS_ATTENTION
    return None
