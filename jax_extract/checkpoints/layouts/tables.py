"""The table of biases by distance that T5 and MPNet add to their scores."""

import functools
import re
from typing import NamedTuple

import numpy as np

from jax_extract.checkpoints.files.assumptions import Assumptions
from jax_extract.checkpoints.files.tree import CheckpointError, Key, Leaf, Tree
from jax_extract.checkpoints.layouts import families
from jax_extract.checkpoints.layouts.axes import Shape, Stacking
from jax_extract.checkpoints.layouts.config_values import Config
from jax_extract.checkpoints.layouts.families import Family

TWO_SIDED = (
    "An encoder layer also attends to later tokens. The last token has none, so the bias is "
    "recovered for earlier ones alone."
)
_FARTHEST = 128
"""Where T5's last bucket starts, unless its config says otherwise."""


class RelativeBias(NamedTuple):
    """T5's table [buckets, heads]. A `two_sided` one has buckets for later tokens too."""

    table: Leaf
    max_distance: int
    two_sided: bool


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


def relative_bias(
    prefix: Key,
    family: Family,
    config: Config,
    assume: Assumptions,
    shape: Shape,
    table: Leaf | None,
) -> RelativeBias:
    """Return the bias of a family that has a table, if the one that was found fits the layer."""
    assert family.table
    stacks = [part for part in prefix if re.fullmatch("(en|de)coder", part)]
    two_sided = stacks[-1] == "encoder" if stacks else not config.switch("is_decoder", False)
    farthest = assume.max_distance or _FARTHEST
    if not family.table.buckets:
        farthest = config.whole("relative_attention_max_distance", farthest)
    buckets = config.whole("relative_attention_num_buckets", 0) if family.is_declared else 0
    if table and buckets not in (0, table.shape[0]):
        raise CheckpointError(
            f"{config.path} gives relative_attention_num_buckets as {buckets}, and its table of "
            f"relative position biases has {table.shape[0]}"
        )
    # A table needs a bucket for one distance and a bucket for many, on each side that it serves.
    if (
        table is None
        or table.shape[1] != shape.heads
        or not 2 * (1 + two_sided) <= table.shape[0] < farthest * 2
        or family.table.buckets not in (None, table.shape[0])
    ):
        advice = "; if it has none, give --assume layout=flax" * (family is families.T5X)
        raise CheckpointError(
            "no table of its relative position bias was found that fits its heads, "
            f"relative_attention_num_buckets and relative_attention_max_distance{advice}"
        )
    return RelativeBias(table, farthest, two_sided)
