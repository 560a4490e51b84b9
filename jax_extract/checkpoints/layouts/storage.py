"""Where one layer's weights lie in a checkpoint's arrays: to read them, and to put others there."""

import dataclasses
import functools
from typing import Any, TypeAlias

import numpy as np

from jax_extract.checkpoints.files.tree import Key, Leaf, Tree
from jax_extract.checkpoints.layouts.axes import Shape, Stacking, picked, places
from jax_extract.checkpoints.layouts.families import PARTS
from jax_extract.checkpoints.layouts.known import Layout

Weights: TypeAlias = dict[str, dict[str, np.ndarray]]
"""query, key, value and out, each with a kernel and perhaps a bias."""


@dataclasses.dataclass(frozen=True)
class Storage:
    """Attributes:
    arrays: By their keys below the layer.
    index: The layer's place on each stacked axis, or None where all places hold copies.
    factor: What the stored queries are multiplied by, for scores that are divided by √k. It is
        one number, or one for each dimension of a head.
    merged: Whether an adapter is part of some array.
    """

    layout: Layout
    shape: Shape
    stacking: Stacking
    arrays: Tree
    index: tuple[int | None, ...] = ()
    factor: float | np.ndarray = 1.0
    merged: bool = False

    def is_replicated(self, axis: int) -> bool:
        """As pmap leaves a tree."""
        for leaf in self.arrays.values():
            copies = np.moveaxis(self.stacking.in_front(leaf.read()), axis, 0)
            if any(each.tobytes() != copies[0].tobytes() for each in copies):
                return False
        return True

    def has_bias(self, part: str) -> bool:
        """Whether the checkpoint has an array for this part's bias."""
        places_held = (
            (name, kind) for name, kind, key in places(self.layout) if key in self.arrays
        )
        return (part, "bias") in places_held

    def sliced(self, leaf: Leaf) -> Leaf:
        """This layer's part of any array that is stacked as its own are."""
        if (shape := self.stacking.inner(leaf.shape)) is None:
            return leaf
        return Leaf(shape, leaf.dtype, lambda: self.stacking.in_front(leaf.read())[self._at])

    def sliced_table(self, table: Leaf) -> Leaf:
        """The same, for a matrix whose stacked axes, if it has any, come last."""
        at: Any = (..., *self._at[: len(table.shape) - 2])
        return Leaf(table.shape[:2], table.dtype, lambda: table.read()[at])

    def read(self) -> Weights:
        """In float64, with the sizes that they are stored in."""
        whole = functools.cache(lambda key: self.sliced(self.arrays[key]).read())
        weights: Weights = {part: {} for part in PARTS}
        for part, kind, key in places(self.layout):
            if key in self.arrays:
                array = picked(self.layout, self.shape, part, kind, whole(key)).astype(np.float64)
                weights[part][kind] = array * (self.factor if part == "query" else 1)
        return weights

    def replaced(self, weights: Weights) -> dict[Key, np.ndarray]:
        """Its arrays with these weights in place of its own. Biases that it lacks are dropped."""
        found = {key: np.array(leaf.read(), order="C") for key, leaf in self.arrays.items()}
        everywhere: Any = (*(slice(None) if i is None else i for i in self.index), ...)
        for part, kind, key in places(self.layout):
            if key in found:
                own = self.stacking.in_front(found[key])[everywhere]
                inner = self.sliced(self.arrays[key]).shape
                entries = np.arange(np.prod(inner)).reshape(inner)
                flat = picked(self.layout, self.shape, part, kind, entries)
                at: Any = (..., *np.unravel_index(flat, inner))
                own[at] = weights[part][kind] / (self.factor if part == "query" else 1)
        return found

    @property
    def _at(self) -> tuple[int, ...]:
        return tuple(i or 0 for i in self.index)
