"""Whether a layout's axes fit a layer's arrays, and what sizes follow from that alone."""

import math
from typing import NamedTuple

import numpy as np

from jax_extract.checkpoints.files.tree import Leaf, Tree
from jax_extract.checkpoints.layouts.code_bases import Layout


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


def matches(layout: Layout, own: Tree) -> list[Match]:
    """Returns every way in which the layout fits a layer's `own` arrays."""
    if not all(each.kernel in own for each in layout.projections):
        return []
    first = layout.projections[0]
    shape = own[first.kernel].shape
    extra = len(shape) - len(first.axes)
    if extra < 0 or 0 in shape:
        return []
    stackings = [Stacking(start, shape[start : start + extra]) for start in range(1 + bool(extra))]
    return list(filter(None, (_match(layout, own, stacking) for stacking in stackings)))


def _match(layout: Layout, own: Tree, stacking: Stacking) -> Match | None:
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
