"""How a layer makes scores of its queries and keys: their scale, its positions and its window."""

import functools
import re
from typing import NamedTuple

import numpy as np

from jax_extract.checkpoints.files.assumptions import Assumptions
from jax_extract.checkpoints.files.tree import CheckpointError, Key, Leaf, Tree, children
from jax_extract.checkpoints.layouts import families
from jax_extract.checkpoints.layouts.axes import Shape, Stacking
from jax_extract.checkpoints.layouts.config import Config
from jax_extract.checkpoints.layouts.families import Family
from jax_extract.checkpoints.layouts.known import Layout
from jax_extract.checkpoints.layouts.layer import RelativeBias
from jax_extract_models import Rotary

UNRECORDED = (
    "These arrays do not record rotary positions, a mask or a custom scale. What --assume does not "
    "state is taken to be absent."
)
_SCALED = "Scores are divided by the square root of the head size."
_ENCODER = (
    "An encoder layer also attends to later tokens. The last token has none, so the bias is "
    "recovered for earlier ones alone."
)
_GPT2_OPTIONS = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}
_FARTHEST = 128
"""Where T5's last bucket starts, unless its config says otherwise."""


class Scoring(NamedTuple):
    """Attributes:
    factor: What scores are multiplied by, beside 1/√k.
    understood: The topics and names of the config's options that this accounts for.
    """

    factor: float = 1.0
    angles: tuple[float, ...] = ()
    window: int | None = None
    bias: RelativeBias | None = None
    notes: tuple[str, ...] = ()
    understood: frozenset[str] = frozenset()


def scoring_of(
    tree: Tree,
    prefix: Key,
    layout: Layout,
    family: Family,
    config: Config,
    assume: Assumptions,
    shape: Shape,
    table: Leaf | None,
) -> Scoring:
    """Raises if something is neither recorded nor assumed, or is assumed against the record."""
    typed, size = layout.family is None and config.kind is not None, shape.key_size
    siblings = {key[0] for key in children(tree, prefix[:-1]) if key}
    factor, angles, window = size**0.5 if family.unscaled else 1.0, tuple[float, ...](), None
    stated = {"rotary", "window", "scale"} & assume.given.keys()
    understood = stated | {name for name, on in _GPT2_OPTIONS.items() if typed or on}
    if typed:
        # Flax's GPT-2 has these options too, and never uses them.
        if config.kind == "gpt2" and layout.arrays[0].kernel[-1] == "weight":
            factor = config.gpt2_factor(prefix, size)
        angles = config.angles(family.rotary, size) if family.rotary else ()
        window = config.window(family, prefix)
        uses = dict.fromkeys(("rotary", "angles"), bool(family.rotary))
        uses |= {"window": bool(family.window), "table": bool(family.table), "positions": True}
        understood |= {topic for topic, used in uses.items() if used}
    elif not config.switch("scale_attn_weights", True) and assume.scale is None:
        raise CheckpointError("its config turns scale_attn_weights off; give --assume scale=1")
    elif assume.rotary is None and (family.rotary or "input_layernorm" in siblings):
        raise CheckpointError(
            "such layers have rotary positions, whose base is not recorded; give --assume "
            "rotary=BASE (often 10000), or rotary=0 for none"
        )
    if family is families.GEMMA and "post_attention_norm" in siblings:
        raise CheckpointError("like Gemma 2's, its scores are capped by tanh, and so not bilinear")
    if not family.table and prefix[-1:] == ("SelfAttention",) and layout.family is None:
        raise CheckpointError("its names are T5's; its relative position bias needs T5's config")

    found = Scoring(factor, angles, window)
    wanted = _assumed(found, assume, size)
    if typed and not _agree(found, wanted):
        raise CheckpointError(
            f"the model type {config.kind!r} fixes its scale, rotary positions and window, and "
            "what is assumed differs; leave that out, or add --assume ignore=model_type"
        )
    bias = _bias(prefix, family, config, assume, shape, table) if family.table else None
    plain = not typed and not (family.unscaled or family.rotary)
    notes = {
        UNRECORDED: plain,
        _SCALED: plain and assume.scale is None,
        f"It is read as {layout.name} saves it.": not (typed or plain),
        _ENCODER: bias and bias.two_sided,
    }
    kept = tuple(note for note, applies in notes.items() if applies)
    return wanted._replace(bias=bias, notes=kept, understood=frozenset(understood))


def _assumed(found: Scoring, assume: Assumptions, size: int) -> Scoring:
    if assume.scale is not None:
        found = found._replace(factor=assume.scale * size**0.5)
    if assume.rotary and size % 2:
        raise CheckpointError(
            f"rotary positions need an even head size, and it has {size}; give --assume rotary=0"
        )
    if assume.rotary is not None:
        found = found._replace(
            angles=Rotary.geometric(size, assume.rotary).angles if assume.rotary else ()
        )
    return found if assume.window is None else found._replace(window=assume.window or None)


def _agree(recorded: Scoring, assumed: Scoring) -> bool:
    a, b = ((each.factor, each.window or 0, *each.angles) for each in (recorded, assumed))
    return len(a) == len(b) and all(abs(x - y) <= 1e-6 * x for x, y in zip(a, b, strict=True))


def find_table(
    tree: Tree, prefix: Key, family: Family, stacking: Stacking
) -> tuple[Key | None, Leaf | None]:
    """The key of the layer's bias, and that as [buckets, heads] and then any stacked axes.

    It lies in the layer or above it, or else in the first block of the same stack.
    """
    if family.table is None:
        return None, None
    at = prefix.index("block") + 1 if "block" in prefix[:-1] else None
    first = (*prefix[:at], "0", *prefix[at + 1 :]) if at else prefix
    for module in (first, *(prefix[:end] for end in reversed(range(len(prefix))))):
        for name in ("weight", "embedding", "rel_embedding"):
            if (leaf := tree.get(key := (*module, family.table.name, name))) is None:
                continue
            own = stacking if len(leaf.shape) > 2 else Stacking()
            if len(inner := own.inner(leaf.shape) or ()) != 2:
                return key, None
            inner = inner[:: -1 if family.table.heads_first else 1]
            read = functools.partial(_arranged, leaf, own, family.table.heads_first)
            return key, Leaf((*inner, *own.lengths), leaf.dtype, read)
    return None, None


def _arranged(leaf: Leaf, stacking: Stacking, heads_first: bool) -> np.ndarray:
    array = np.moveaxis(stacking.in_front(leaf.read()), (-2, -1), (0, 1))
    return array.swapaxes(0, 1) if heads_first else array


def _bias(
    prefix: Key,
    family: Family,
    config: Config,
    assume: Assumptions,
    shape: Shape,
    table: Leaf | None,
) -> RelativeBias:
    assert family.table
    stacks = [part for part in prefix if re.fullmatch("(en|de)coder", part)]
    two_sided = stacks[-1] == "encoder" if stacks else not config.switch("is_decoder", False)
    farthest = assume.max_distance or _FARTHEST
    if not family.table.buckets:
        farthest = config.whole("relative_attention_max_distance", farthest)
    # A table needs a bucket for one distance and a bucket for many, on each side that it serves.
    if (
        table is None
        or table.shape[1] != shape.heads
        or not 2 * (1 + two_sided) <= table.shape[0] < farthest * 2
        or family.table.buckets not in (None, table.shape[0])
    ):
        advice = "; if it has none, give --assume layout=flax" * (family is families.T5X)
        raise CheckpointError(
            f"no table of its relative position bias, with its heads, was found{advice}"
        )
    return RelativeBias(table, farthest, two_sided)
