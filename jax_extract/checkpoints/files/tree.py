"""A checkpoint's arrays by name, whatever format held them.

A name is held as the tuple of its parts, so `a.b`, `a/b` and `{"a": {"b": ...}}` are one key. An
array's shape and type come from its file's header, and its numbers are read only when needed.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jax_extract.common import memory

Key: TypeAlias = tuple[str, ...]
Tree: TypeAlias = dict[Key, "Leaf"]

BOXES = ("value", "raw_value")  # NNX variables and partitioned arrays keep their array under these.


class CheckpointError(ValueError):
    """A checkpoint cannot be used. The message is one line, and says why."""


class Leaf(NamedTuple):
    """An array that is only read when it is needed.

    Attributes:
        load: Reads the array from its file.
        overwrite: Replaces it there by another of its shape and type, if the format allows that.
            It is only ever called on a copy that we have made.
    """

    shape: tuple[int, ...]
    dtype: str
    load: Callable[[], np.ndarray]
    overwrite: Callable[[np.ndarray], None] | None = None

    @classmethod
    def of(cls, array: np.ndarray, overwrite: Callable[[np.ndarray], None] | None = None) -> "Leaf":
        """Returns the leaf of an array that is in memory already."""
        return cls(array.shape, array.dtype.name, lambda: array, overwrite)

    def read(self) -> np.ndarray:
        """Returns the array, unless its header claims more than can be held in float64."""
        entries = math.prod(max(size, 1) for size in self.shape)
        require_memory(f"an array of shape {self.shape}", 8 * entries)
        return self.load()

    def transposed(self) -> "Leaf":
        """Returns the leaf of this array's transpose."""
        return Leaf(self.shape[::-1], self.dtype, lambda: self.read().T)


class Contents(NamedTuple):
    """What a file or folder holds: its arrays as they are named there, and its other entries."""

    tree: Tree
    metadata: Mapping[str, Any] = {}


def require_memory(subject: object, needed: int) -> None:
    """Refuses to read something that needs more bytes than the machine has."""
    if shortage := memory.shortage(needed):
        raise CheckpointError(f"{subject} {shortage}")


def tree_of(entries: Iterable[tuple[Key, Leaf]]) -> Tree:
    """Returns a tree of these arrays. Two with one key are refused, since either may be meant."""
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
    """Returns the weights of `name` in float64, unless any is NaN or infinite."""
    array = np.asarray(array, dtype=np.float64)
    if not np.isfinite(array).all():
        raise CheckpointError(f"the weights of {name} hold NaN or infinity; try an earlier step")
    return array


def split(*names: object) -> Key:
    """Returns the parts of these names, which any of . / and ~ may separate."""
    return tuple(part for name in names for part in re.split(r"[./~]", str(name)) if part)


def key_of(*names: object) -> Key:
    """Returns the key that a name stands for, with or without the box that its array was in."""
    key = split(*names)
    return key[:-1] if len(key) > 1 and key[-1] in BOXES else key


def prefixes(key: Key) -> list[Key]:
    """Returns the modules that hold a key, from the root to the key itself."""
    return [key[:end] for end in range(len(key) + 1)]


def modules_of(tree: Tree) -> dict[Key, Tree]:
    """Returns the arrays below each prefix of a key, with that taken off. The root has them all."""
    modules: dict[Key, Tree] = {(): {}}
    for key, leaf in tree.items():
        for module in prefixes(key):
            modules.setdefault(module, {})[key[len(module) :]] = leaf
    return modules


def natural_order(name: str) -> list[tuple[int, str]]:
    """Returns a sort key under which layer 10 follows layer 9."""
    parts = (part.lstrip("0") if part.isdecimal() else part for part in re.split(r"(\d+)", name))
    # Numbers stand at the odd places. They are compared as text, since one may have any length.
    return [(len(part) if place % 2 else -1, part) for place, part in enumerate(parts)]
