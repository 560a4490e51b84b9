"""Between a layout's arrays and Flax's kernels [d, H, k] and [H, k, o]."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jax_extract.checkpoints.files.tree import Key, Tree
from jax_extract.checkpoints.layouts.families import PARTS
from jax_extract.checkpoints.layouts.known import Array, Layout


class Stacking(NamedTuple):
    """The axes that scan or pmap added to every array: where they start, and their lengths."""

    start: int = 0
    lengths: tuple[int, ...] = ()

    def inner(self, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        """A shape without them, or None if it lacks them."""
        end = self.start + len(self.lengths)
        if shape[self.start : end] != self.lengths:
            return None
        return shape[: self.start] + shape[end:]

    def in_front(self, array: np.ndarray) -> np.ndarray:
        count = len(self.lengths)
        return np.moveaxis(array, range(self.start, self.start + count), range(count))


class Outline(NamedTuple):
    """What shapes alone say. `inner` is heads × size for each part.

    `sizes` are those of the keys and of the values, if they have axes of their own.
    """

    stacking: Stacking
    width: int
    outputs: int
    inner: tuple[int, ...]
    sizes: tuple[int, int] | None


class Shape(NamedTuple):
    width: int
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    outputs: int

    def of(self, part: str) -> tuple[int, int]:
        """Its heads and their size."""
        heads = self.key_heads if part in ("key", "value") else self.heads
        return heads, self.key_size if part in ("query", "key") else self.value_size


def holders(layout: Layout) -> Iterator[tuple[str, Array, int]]:
    """Each part, the array that holds it, and its place among the parts there."""
    places = ((array, place) for array in layout.arrays for place in range(array.parts))
    return ((part, *each) for part, each in zip(PARTS, places, strict=True))


def outlines(layout: Layout, own: Tree) -> list[Outline]:
    """Every way in which the arrays fit. pmap and scan put their axis first; some scans second."""
    if not all(array.kernel in own for array in layout.arrays):
        return []
    first = layout.arrays[0]
    shape = own[first.kernel].shape
    if (extra := len(shape) - len(first.axes)) < 0 or 0 in shape:
        return []
    stackings = (Stacking(start, shape[start : start + extra]) for start in range(1 + bool(extra)))
    return [found for stacking in stackings if (found := _outline(layout, own, stacking))]


def _outline(layout: Layout, own: Tree, stacking: Stacking) -> Outline | None:
    lengths: dict[Array, dict[str, int]] = {}
    for array in layout.arrays:
        shape = stacking.inner(own[array.kernel].shape)
        if shape is None or len(shape) != len(array.axes) or 0 in shape:
            return None
        lengths[array] = named = dict(zip(array.axes, shape, strict=True))
        wanted = tuple(named[word] for word in array.bias_axes)
        if array.bias in own and stacking.inner(own[array.bias].shape) != wanted:
            return None
        if any(named.get(digit, int(digit)) != int(digit) for digit in "23"):
            return None
    parts = [(array, lengths[array]) for _, array, _ in holders(layout)]
    totals = [math.prod(n for w, n in named.items() if w not in "do") for _, named in parts]
    inner = [total / array.parts for total, (array, _) in zip(totals, parts, strict=True)]
    if {"F", "G"} & set("".join(layout.arrays[0].axes)):
        inner[:3] = inner[3], *[(totals[0] - inner[3]) / 2] * 2
    query, key, value, out = inner
    widths, sizes = {named["d"] for _, named in parts[:3]}, [named.get("k") for _, named in parts]
    whole = all(each > 0 and each.is_integer() for each in inner)
    if not whole or len(widths) > 1 or query % key or query * value != key * out:
        return None
    # A fused flat matrix would also fit the other way round, were it not for this.
    (width,), outputs = widths, parts[3][1]["o"]
    if layout.arrays[0].module == ("c_attn",) and width != outputs:
        return None
    known = (sizes[0], sizes[3]) if sizes[0] and sizes[3] else None
    if known and (sizes[1:3] != list(known) or query * known[1] != out * known[0]):
        return None
    return Outline(stacking, width, outputs, tuple(map(int, inner)), known)


def shape_of(outline: Outline, key_size: int) -> Shape | None:
    """None if heads of this size do not fit."""
    query, key, _, out = outline.inner
    if key % key_size or out % (heads := query // key_size):
        return None
    return Shape(outline.width, heads, key // key_size, key_size, out // heads, outline.outputs)


def places(layout: Layout) -> Iterator[tuple[str, str, Key]]:
    """Each part with "kernel" and with "bias", and the array that would hold that."""
    for part, array, _ in holders(layout):
        yield from ((part, "kernel", array.kernel), (part, "bias", array.bias))


def picked(layout: Layout, shape: Shape, part: str, kind: str, array: np.ndarray) -> np.ndarray:
    """One kernel or bias, from the unstacked array that holds it."""
    _, holder, place = next(each for each in holders(layout) if each[0] == part)
    letters = "".join(holder.axes if kind == "kernel" else holder.bias_axes)
    (heads, size), fused = shape.of(part), shape.heads + 2 * shape.key_heads
    lengths = {"d": shape.width, "o": shape.outputs, "H": heads, "k": size}
    lengths |= dict.fromkeys("FG", fused)
    split = array.reshape([lengths.get(letter) or int(letter) for letter in letters])
    order = "23FHko" if part == "out" else "23dFGHk"
    split = split.transpose([letters.index(letter) for letter in order if letter in letters])
    if "F" in letters:
        return np.split(split, [shape.heads, shape.heads + shape.key_heads], axis=-2)[place]
    if "G" in letters:
        groups = split.reshape(*split.shape[:-2], shape.key_heads, -1, size)
        return np.split(groups, [-2, -1], axis=-2)[place].reshape(*split.shape[:-2], heads, size)
    return split[place] if holder.parts > 1 else split
