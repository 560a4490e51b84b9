"""Where one layer's weights lie in a checkpoint's arrays: to read them, and to put others there.

Reading only reshapes, transposes and splits. The same steps on an array of indices say where each
weight came from, so writing needs no rules of its own.
"""

import functools
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jax_extract.checkpoints.files.tree import Key, Tree
from jax_extract.checkpoints.layouts.code_bases import Layout
from jax_extract.checkpoints.layouts.families import PARTS
from jax_extract.checkpoints.layouts.shapes import Shape, Stacking

Weights: TypeAlias = dict[str, dict[str, np.ndarray]]
"""query, key, value and out, each with a kernel and perhaps a bias, on the axes that Flax uses."""


class Storage(NamedTuple):
    """The arrays of one layer, and how they hold its weights.

    Attributes:
        arrays: By their keys below the layer.
        merged: Whether an adapter is part of some array.
        factor: What the stored queries are multiplied by, for scores that are divided by √k. It is
            one number, or one for each dimension of a head.
    """

    layout: Layout
    shape: Shape
    stacking: Stacking
    arrays: Tree
    merged: bool = False
    factor: float | np.ndarray = 1.0

    def is_replicated(self, axis: int) -> bool:
        """Whether a stacked axis holds only copies, as pmap leaves a tree."""
        arrays = (self.stacking.in_front(leaf.read()) for leaf in self.arrays.values())
        stacks = (np.moveaxis(array, axis, 0) for array in arrays)
        return all(each.tobytes() == stack[0].tobytes() for stack in stacks for each in stack)

    def has_bias(self, part: str) -> bool:
        """Whether the checkpoint has an array for this part's bias."""
        return self.layout.holders[part][0].bias in self.arrays

    def read(self) -> Weights:
        """Returns the weights in float64, with the sizes that they are stored in."""
        unstacked = functools.cache(lambda key: self.stacking.sliced(self.arrays[key]).read())
        weights: Weights = {part: {} for part in PARTS}
        for part, kind, key in self._places():
            array = self._picked(part, kind, unstacked(key)).astype(np.float64)
            weights[part][kind] = array * (self.factor if part == "query" else 1)
        return weights

    def replaced(self, weights: Weights) -> dict[Key, np.ndarray]:
        """Returns the arrays with these weights in them. Biases that they lack are dropped."""
        found = {key: np.array(leaf.read(), order="C") for key, leaf in self.arrays.items()}
        copies = [slice(None) if place is None else place for place in self.stacking.at]
        for part, kind, key in self._places():
            shape = self.stacking.sliced(self.arrays[key]).shape
            flat = self._picked(part, kind, np.arange(np.prod(shape)).reshape(shape))
            layer: Any = self.stacking.in_front(found[key])[*copies, ...]
            stored = weights[part][kind] / (self.factor if part == "query" else 1)
            layer[..., *np.unravel_index(flat, shape)] = stored
        return found

    def _places(self) -> list[tuple[str, str, Key]]:
        """Returns each part with "kernel", and with "bias" if it has one, and the array's key."""
        holders = self.layout.holders.items()
        kernels = [(part, "kernel", each.kernel) for part, (each, _) in holders]
        biases = [(part, "bias", each.bias) for part, (each, _) in holders if self.has_bias(part)]
        return kernels + biases

    def _picked(self, part: str, kind: str, array: np.ndarray) -> np.ndarray:
        """Returns one kernel or bias, from the unstacked array that holds it."""
        shape = self.shape
        projection, place = self.layout.holders[part]
        letters = "".join(projection.axes if kind == "kernel" else projection.bias_axes)
        heads = shape.key_heads if part in ("key", "value") else shape.heads
        size = shape.key_size if part in ("query", "key") else shape.value_size
        lengths = {"d": shape.width, "o": shape.outputs, "H": heads, "k": size, "2": 2, "3": 3}
        array = array.reshape([lengths.get(letter, -1) for letter in letters])
        order = "Hko" if part == "out" else "23dFGHk"
        array = array.transpose([letters.index(letter) for letter in order if letter in letters])
        if "F" in letters:
            return np.split(array, [shape.heads, shape.heads + shape.key_heads], axis=-2)[place]
        if "G" in letters:
            groups = array.reshape(*array.shape[:-2], shape.key_heads, -1, size)
            return np.split(groups, [-2, -1], axis=-2)[place].reshape(*array.shape[:-2], -1, size)
        return array[place] if projection.parts > 1 else array


def is_quantised(dtype: str) -> bool:
    """Whether weights of this type mean nothing without scales that lie elsewhere."""
    return "float" not in dtype or "float8" in dtype
