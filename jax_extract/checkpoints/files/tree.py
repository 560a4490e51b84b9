"""A checkpoint's arrays by path, whatever format held them."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jax_extract.common import memory

Key: TypeAlias = tuple[str, ...]

BOXES = ("value", "raw_value")
"""The names under which NNX variables and partitioned arrays keep their array."""


class CheckpointError(ValueError):
    """A checkpoint cannot be used. The message is one line, and says why."""


@dataclasses.dataclass(frozen=True)
class Leaf:
    """An array that is only read when it is needed.

    `overwrite` replaces it in its file, if the format allows. It is only for our own copies.
    """

    shape: tuple[int, ...]
    dtype: str
    load: Callable[[], np.ndarray]
    overwrite: Callable[[np.ndarray], None] | None = None

    @classmethod
    def of(cls, array: np.ndarray, overwrite: Callable[[np.ndarray], None] | None = None) -> "Leaf":
        return cls(array.shape, array.dtype.name, lambda: array, overwrite)

    def read(self) -> np.ndarray:
        """The array, unless its header claims more than can be held in float64."""
        if shortage := memory.shortage(8 * math.prod(max(size, 1) for size in self.shape)):
            raise CheckpointError(f"an array of shape {self.shape} {shortage}")
        return self.load()


Tree: TypeAlias = dict[Key, Leaf]


class Contents(NamedTuple):
    """What a file or folder holds: its arrays as they are named there, and its other entries."""

    tree: Tree
    metadata: Mapping[str, Any] = {}


def tree_of(entries: Iterable[tuple[Key, Leaf]]) -> Tree:
    """Return a tree of these arrays. Two with one key are refused, since either may be meant."""
    tree: Tree = {}
    for key, leaf in entries:
        if key in tree:
            raise CheckpointError(
                f"two arrays of the checkpoint are both named {'.'.join(key)}, once separators "
                "and wrappers are set aside; save it with only the one that the model uses"
            )
        tree[key] = leaf
    return tree


def finite(array: np.ndarray, name: str) -> np.ndarray:
    array = np.asarray(array, dtype=np.float64)
    if not np.isfinite(array).all():
        raise CheckpointError(f"the weights of {name} hold NaN or infinity; try an earlier step")
    return array


def split(*names: object) -> Key:
    """Return the parts of these names, which any of . / and ~ may separate."""
    return tuple(part for name in names for part in re.split(r"[./~]", str(name)) if part)


def key_of(*names: object) -> Key:
    """Return the key that a name stands for, with or without the box that its array was in."""
    key = split(*names)
    return key[:-1] if len(key) > 1 and key[-1] in BOXES else key


def walk(nested: Any, path: tuple[object, ...] = ()) -> Iterator[tuple[tuple[object, ...], Any]]:
    """Every leaf of nested mappings and lists, with the keys that lead to it."""
    if not isinstance(nested, Mapping | list | tuple):
        yield path, nested
        return
    for name, child in nested.items() if isinstance(nested, Mapping) else enumerate(nested):
        yield from walk(child, (*path, name))


def children(tree: Tree, prefix: Key) -> Tree:
    """The leaves under `prefix`, with it taken off their keys."""
    size = len(prefix)
    return {key[size:]: leaf for key, leaf in tree.items() if key[:size] == prefix}


def natural(name: str) -> list[tuple[int, str]]:
    """A sort key under which layer 10 follows layer 9."""
    return [
        (len(digits := part.lstrip("0")), digits) if part.isdecimal() else (-1, part)
        for part in re.split(r"(\d+)", name)
    ]
