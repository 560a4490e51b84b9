"""Whether a layout's axes fit a layer's arrays, and how those divide into heads.

`matches` goes by the arrays alone. Flat matrices do not show their number of heads, so `shape_of`
takes that from the config or the user, and refuses a config that disagrees with the arrays.
"""

import contextlib
import math
from typing import NamedTuple

import numpy as np

from jax_extract.checkpoints.files.tree import CheckpointError, Leaf, Tree
from jax_extract.checkpoints.layouts.code_bases import Layout
from jax_extract.checkpoints.layouts.families import Family


class Stacking(NamedTuple):
    """The axes that scan or pmap added to every array of a layer.

    Attributes:
        start: The first of them. Both put their axis first, and some scans second.
        at: One layer's place on each of them, or None where all places hold copies.
    """

    start: int = 0
    lengths: tuple[int, ...] = ()
    at: tuple[int | None, ...] = ()

    def inner(self, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        """Returns a shape without these axes, or None if it lacks them."""
        end = self.start + len(self.lengths)
        has_them = shape[self.start : end] == self.lengths
        return shape[: self.start] + shape[end:] if has_them else None

    def in_front(self, array: np.ndarray) -> np.ndarray:
        """Returns a view of an array with these axes first."""
        count = len(self.lengths)
        return np.moveaxis(array, range(self.start, self.start + count), range(count))

    def sliced(self, leaf: Leaf) -> Leaf:
        """Returns one layer's part of an array, or all of one that is not stacked."""
        shape = self.inner(leaf.shape)
        if shape is None:
            return leaf
        index = tuple(place or 0 for place in self.at)
        return Leaf(shape, leaf.dtype, lambda: self.in_front(leaf.read())[index])


class Match(NamedTuple):
    """One way in which a layout fits a layer's arrays.

    Attributes:
        inner: Heads × head size, for the query, the key, the value and the output.
        head_size: That of the queries, if the heads have an axis of their own.
    """

    layout: Layout
    stacking: Stacking
    width: int
    outputs: int
    inner: tuple[int, ...]
    head_size: int | None


class Shape(NamedTuple):
    """The sizes of a layer. Groups of its `heads` share each of the `key_heads` and its value."""

    width: int
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    outputs: int


def matches(layout: Layout, own: Tree) -> list[Match]:
    """Returns every way in which the layout fits a layer's `own` arrays."""
    if not all(each.kernel in own for each in layout.projections):
        return []
    first = layout.projections[0]
    shape = own[first.kernel].shape
    extra = len(shape) - len(first.axes)
    if extra < 0 or 0 in shape:
        return []
    stackings = [Stacking(at, shape[at : at + extra]) for at in ((0, 1) if extra else (0,))]
    return list(filter(None, (_match(layout, own, stacking) for stacking in stackings)))


def _match(layout: Layout, own: Tree, stacking: Stacking) -> Match | None:
    """Returns the sizes that the arrays have in this layout and stacking, if they all agree."""
    lengths = []  # For each part, the length of each axis of the kernel that holds it.
    inner = []
    for projection, _ in layout.holders.values():
        shape = stacking.inner(own[projection.kernel].shape)
        if shape is None or len(shape) != len(projection.axes) or 0 in shape:
            return None
        axes = dict(zip(projection.axes, shape, strict=True))
        bias = own.get(projection.bias)
        if bias and stacking.inner(bias.shape) != tuple(map(axes.get, projection.bias_axes)):
            return None
        if axes.get("2", 2) != 2 or axes.get("3", 3) != 3:
            return None
        lengths.append(axes)
        total = math.prod(length for word, length in axes.items() if word not in ("d", "o"))
        inner.append(total / projection.parts)
    query, key, value, out = inner
    if {"F", "G"} & set("".join(layout.projections[0].axes)):
        # The queries are as many as the output takes in. Keys and values share the rest.
        key = value = (math.prod(lengths[0].values()) / lengths[0]["d"] - out) / 2
        query = out
    if not all(each > 0 and each.is_integer() for each in (query, key, value, out)):
        return None
    width = lengths[0]["d"]
    outputs = lengths[3]["o"]
    if any(axes["d"] != width for axes in lengths[:3]) or query % key or query * value != key * out:
        return None
    # GPT-2's fused matrix could fit the other way round too, were it not for this.
    if layout.modules[0] == ("c_attn",) and width != outputs:
        return None
    query_size, key_size, value_size, out_size = (axes.get("k") for axes in lengths)
    if not (query_size and out_size):
        query_size = None
    elif (key_size, value_size) != (query_size, out_size) or query * out_size != out * query_size:
        return None
    whole = tuple(map(int, (query, key, value, out)))
    return Match(layout, stacking, width, outputs, whole, query_size)


def shape_of(match: Match, family: Family, assumed: int | None, table: Leaf | None) -> Shape:
    """Returns the layer's shape.

    Args:
        assumed: The number of heads, if the user states it.
        table: The layer's position biases, [buckets, heads], if it has any.
    """
    config = family.config
    if match.head_size:
        heads = match.inner[0] // match.head_size
    else:
        heads = _stated_heads(family) or (table.shape[1] if table else 0) or assumed or 0
    if not heads:
        exists = config.options or config.path.is_file()
        lack = "does not give one value for" if exists else "is missing, so nothing gives"
        wanted = f"the number of heads ({family.heads_options.split()[-1]})"
        raise CheckpointError(f"{config.path} {lack} {wanted}; give --assume heads=N")
    size = match.head_size or _head_size(match, family, heads)
    shape = _divided(match, size)
    if shape is None:
        raise CheckpointError(f"its matrices do not fit together as {heads} heads of size {size}")
    if assumed not in (None, heads, shape.heads):
        raise CheckpointError(f"it records {heads} heads, and not the {assumed} assumed")
    # The library could not load arrays of other sizes into the model that the config declares.
    sizes = {family.width_options: shape.width, family.key_heads_options: shape.key_heads}
    for names, found in sizes.items():
        name = config.given(names)
        if (stated := config.whole(name, found)) != found:
            raise CheckpointError(f"{config.path} gives {name} as {stated}, and its arrays {found}")
    key_heads = 1 if family.one_key_head else shape.heads
    if family.is_declared and not family.key_heads_options and shape.key_heads != key_heads:
        option = " (multi_query)" if "multi_query" in family.known else ""
        raise CheckpointError(
            f"its arrays have {shape.key_heads} heads of keys, and its config {key_heads}{option}"
        )
    return shape


def likeliest_shape(match: Match, family: Family) -> Shape | None:
    """Returns a shape with which to list a layer that is refused anyway."""
    heads = 1
    with contextlib.suppress(CheckpointError):
        heads = _stated_heads(Family(family.config)) or 1
    return _divided(match, match.head_size or max(match.inner[0] // heads, 1)) or _divided(match, 1)


def _divided(match: Match, key_size: int) -> Shape | None:
    """Returns the shape with heads of this size, if they fit."""
    query, key, _, out = match.inner
    heads = query // key_size
    if key % key_size or out % heads:
        return None
    return Shape(match.width, heads, key // key_size, key_size, out // heads, match.outputs)


def _stated_heads(family: Family) -> int | None:
    """Returns the config's number of heads. With none at the top, the nested ones must agree."""
    stated = family.stated(family.heads_options)
    if family.is_declared:
        return next((part.whole(name) for name, part in stated), None)
    stated = [(name, part) for name, part in stated if part.given(name)]
    at_top = [(name, part) for name, part in stated if part == family.config]
    counts = {part.whole(name) for name, part in at_top or stated}
    return counts.pop() if len(counts) == 1 else None


def _head_size(match: Match, family: Family, heads: int) -> int:
    """Returns the size of a head in flat matrices. Pruning removes heads and keeps their size."""
    config = family.config
    inner = match.inner[0]
    options = ", ".join(family.heads_options.split()[-1:] + family.head_size_options.split()[-1:])
    stated = config.whole(config.given(family.head_size_options))
    is_pruned = family.is_declared and config.options.get("pruned_heads")
    total = match.width if is_pruned or not family.head_size_options else inner
    if not stated and total % heads:
        raise CheckpointError(f"{heads} heads ({options}) do not divide its width of {total}")
    size = stated or total // heads
    if family.is_declared and not stated and size != match.width // heads:
        unusual = "which is not their width divided by their number"
        raise CheckpointError(f"{config.path} lacks the size of its heads ({options}), {unusual}")
    if inner > heads * size or (inner < heads * size and not is_pruned):
        misfit = f"its matrices do not fit together as {heads} heads of size {size}"
        raise CheckpointError(f"{misfit} ({options})")
    return size
