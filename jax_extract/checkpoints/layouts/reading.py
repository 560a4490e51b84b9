"""From a site in a tree to its layers: each read exactly, or refused with the cause."""

import dataclasses
import math
import re
from collections.abc import Iterator

import numpy as np

from jax_extract import limits
from jax_extract.checkpoints.files.adapters import Adapted
from jax_extract.checkpoints.files.assumptions import Assumptions
from jax_extract.checkpoints.files.tree import CheckpointError, Key
from jax_extract.checkpoints.layouts import families
from jax_extract.checkpoints.layouts.axes import Outline, Shape, Stacking, places, shape_of
from jax_extract.checkpoints.layouts.config import Config, option_refusal, type_refusal
from jax_extract.checkpoints.layouts.families import Family
from jax_extract.checkpoints.layouts.finding import Site
from jax_extract.checkpoints.layouts.known import NAMING, Layout
from jax_extract.checkpoints.layouts.layer import Layer
from jax_extract.checkpoints.layouts.scoring import Scoring, find_table, scoring_of
from jax_extract.checkpoints.layouts.storage import Storage
from jax_extract.checkpoints.layouts.strays import stray_refusal

CROSS_ATTENTION = "it is cross-attention, whose keys come from another sequence"

_CROSS = re.compile(r"cross|enc(oder)?_?(dec(oder)?_?)?att|x_?attn|src_attn", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Context:
    """What all the layers of a checkpoint share. `loose` arrays lie within no layer."""

    adapted: Adapted
    config: Config
    assume: Assumptions
    loose: list[Key]


def name_of(site: Site) -> str:
    """With the separator of the framework that saved it."""
    dotted = any(layout.family is None for layout in site.layouts) or any(
        key[-1] in ("weight", "W_Q") for key in site.own
    )
    return ("." if dotted else "/").join(site.prefix) or "attention"


def layers_at(site: Site, context: Context) -> Iterator[Layer]:
    """One layer, or one for each slice if it was scanned. Raises if not even a shape is clear."""
    tree, prefix, assume = context.adapted.tree, site.prefix, context.assume
    layout, outline = _reading(site, context)
    config, stacking = context.config.of_layer(prefix), outline.stacking
    family = layout.family or families.MODEL_TYPES.get(config.kind or "", families.PLAIN)
    if family is families.NANOGPT and config.kind == "gpt2":
        family = families.MODEL_TYPES["gpt2"]
    table_key, table = find_table(tree, prefix, family, stacking)
    refusal = context.adapted.refusal or _cross_refusal(prefix, context)
    refusal = refusal or (type_refusal(config.options) if layout.family is None else None)
    in_table = table.shape[1] if table else None
    shape = _shape(outline, family, config, assume, in_table, lenient=bool(refusal))

    keys = {key for _, _, key in places(layout) if key in site.own}
    storage = Storage(layout, shape, stacking, {key: site.own[key] for key in keys})
    scoring = Scoring()
    try:
        if not refusal:
            scoring = scoring_of(tree, prefix, layout, family, config, assume, shape, table)
    except CheckpointError as error:
        refusal = str(error)
    rest = {k: leaf for k, leaf in site.own.items() if k not in keys and prefix + k != table_key}
    # All the layers of a stack have tables of one name, and each takes the nearest.
    named = family.table and family.table.name
    loose = [key for key in context.loose if named not in key]
    refusal = refusal or option_refusal(config.options, scoring.understood)
    refusal = refusal or stray_refusal(rest, loose, prefix, layout, bool(scoring.angles), assume)
    if math.prod(stacking.lengths) > limits.MAX_LAYERS:
        raise CheckpointError(f"it stacks more layers than the limit of {limits.MAX_LAYERS:,}")

    merged = any(prefix + key in context.adapted.merged for key in keys)
    notes = [*scoring.notes, *["Its adapters were merged into its weights."] * merged]
    counts = [1 if storage.is_replicated(a) else n for a, n in enumerate(stacking.lengths)]
    for index in np.ndindex(*counts):
        slices = "".join(f"[{i}]" for i, count in zip(index, counts, strict=True) if count > 1)
        at = tuple(i if count > 1 else None for i, count in zip(index, counts, strict=True))
        own = dataclasses.replace(storage, index=at, factor=scoring.factor, merged=merged)
        yield Layer(
            name=name_of(site) + slices,
            prefix=prefix,
            storage=own,
            tree=tree,
            family=family,
            config=config,
            assume=assume,
            angles=scoring.angles,
            window=scoring.window,
            relative_bias=scoring.bias
            and scoring.bias._replace(table=own.sliced_table(scoring.bias.table)),
            refusal=refusal,
            assumption=" ".join(notes) or None,
        )


def _reading(site: Site, context: Context) -> tuple[Layout, Outline]:
    """The only one that fits."""
    if not site.layouts:
        raise CheckpointError(f"its layout is not known; {NAMING}")
    readings, axis = site.readings, context.assume.scan_axis
    if not readings:
        raise CheckpointError(_misfit(site))
    if axis is None and readings[0][0].name in ("t5x", "maxtext"):
        axis = 1 if len(readings) > 1 else None  # MaxText and T5X scan on their second axis.
    readings = [
        (layout, outline)
        for layout, outline in readings
        if axis in (None, outline.stacking.start) or not outline.stacking.lengths
    ]
    if context.assume.scan_axis is not None:
        readings = [each for each in readings if each[1].stacking.lengths] or readings
    # Where head axes fit, a stack of flat matrices does only by a coincidence of sizes.
    readings = [each for each in readings if each[1].sizes] or readings
    # Two readings are one if the axes between which they differ have length 1.
    distinct = {
        (layout.arrays, o.width, o.inner, o.sizes, _moves(o.stacking)) for layout, o in readings
    }
    if not readings:
        raise CheckpointError(f"its arrays are not stacked on axis {axis}")
    if len(distinct) > 1 and len({layout for layout, _ in readings}) == 1:
        raise CheckpointError(
            "its layers may be stacked on the first axis or on the second; give --assume "
            "scan_axis=0 (Flax's default) or scan_axis=1"
        )
    if len(distinct) > 1:
        names = " or ".join(f"layout={layout.name}" for layout, _ in readings)
        raise CheckpointError(f"its arrays fit more than one layout; give --assume {names}")
    layout, outline = readings[0]
    # MaxText and T5X have no biases as a rule, and their names are natural ones.
    biased = any(array.bias in site.own for array in layout.arrays)
    like_maxtext = "decoder" in site.prefix and site.prefix[-1] == "self_attention" and not biased
    doubtful = (
        like_maxtext if layout.name == "flax" else biased and layout.name in ("t5x", "maxtext")
    )
    if doubtful and layout.arrays[0].parts == 1 and not context.assume.layout:
        other = "maxtext" if layout.name == "flax" else layout.name
        raise CheckpointError(
            f"its arrays fit both stock Flax and {other}, which scale scores differently; give "
            f"--assume layout=flax or layout={other}"
        )
    return layout, outline


def _moves(stacking: Stacking) -> int:
    return stacking.start * (math.prod(stacking.lengths) > 1)


def _misfit(site: Site) -> str:
    whole = [each for each in site.layouts if all(a.kernel in site.own for a in each.arrays)]
    if not whole:
        found = ", ".join("/".join(key) for key in sorted(site.own)[:3])
        return f"its projections hold other arrays ({found}, …); dequantise them, or {NAMING}"
    shapes = [site.own[array.kernel].shape for array in whole[0].arrays]
    if any(0 in shape for shape in shapes):
        return "its weights are empty"
    return f"its kernels {shapes} and their biases do not fit together, or are not stacked alike"


def _cross_refusal(prefix: Key, context: Context) -> str | None:
    # PyTorch's decoder layer calls its cross-attention `multihead_attn`.
    paired = any(key[: len(prefix)] == (*prefix[:-1], "self_attn") for key in context.adapted.tree)
    names = [part for part in prefix[-2:] if _CROSS.search(part)]
    names += ["multihead_attn"] * (prefix[-1:] == ("multihead_attn",) and paired)
    if names and not context.assume.ignores(*names):
        return CROSS_ATTENTION
    return None


def _shape(
    outline: Outline,
    family: Family,
    config: Config,
    assume: Assumptions,
    in_table: int | None,
    lenient: bool,
) -> Shape:
    """A layer that is refused anyway is `lenient`ly given whatever shape is likeliest."""
    inner = outline.inner[0]
    if outline.sizes:
        size, heads = outline.sizes[0], inner // outline.sizes[0]
    else:
        heads = config.heads or in_table or assume.heads or int(lenient)
        if not heads:
            lack = (
                "does not give"
                if config.options or config.path.is_file()
                else "is missing, so nothing gives"
            )
            raise CheckpointError(
                f"{config.path} {lack} the number of heads (num_attention_heads); give --assume "
                "heads=N"
            )
        size = max(inner // heads, 1) if lenient else _size(outline, family, config, heads)
    shape = shape_of(outline, size) or (shape_of(outline, 1) if lenient else None)
    if shape is None:
        raise CheckpointError(f"its matrices do not fit together as {heads} heads of size {size}")
    if assume.heads not in (None, heads, shape.heads):
        raise CheckpointError(f"it records {heads} heads, and not the {assume.heads} assumed")
    return shape


def _size(outline: Outline, family: Family, config: Config, heads: int) -> int:
    """Pruning removes heads and keeps their size, but only the known model types prune."""
    inner, typed = outline.inner[0], config.kind in families.MODEL_TYPES
    stated = config.whole(family.size_option or "head_dim", 0)
    if typed and not family.size_option and stated not in (0, outline.width // heads):
        raise CheckpointError(
            "its config gives a head_dim that its own library ignores; give --assume "
            "ignore=head_dim if that is so"
        )
    divided = outline.width if typed else inner
    if not stated and divided % heads:
        raise CheckpointError(f"{heads} heads do not divide its width of {divided}")
    size = stated or divided // heads
    if inner > heads * size or (inner < heads * size and not typed):
        raise CheckpointError(f"its matrices do not fit together as {heads} heads of size {size}")
    if not typed and config.options.get("pruned_heads"):
        raise CheckpointError(
            "its config lists pruned_heads, which are read only with a model_type"
        )
    return size
