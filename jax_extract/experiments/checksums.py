"""Checksums that know a checkpoint's layer by what it computes, wherever its files lie."""

import dataclasses
import hashlib
from typing import Any

import jax
import numpy as np

from jax_extract.checkpoints.running.stacks import StackTarget
from jax_extract.checkpoints.running.target import Target

_FLAX_BOOKKEEPING = ("parent", "name")


def of_content(target: Target | StackTarget) -> str:
    """Returns a checksum of the module that runs, with its options, arrays and readout.

    Shards, configs, adapters and assumptions all act through those. Paths and dates play no part.
    """
    module: Any
    if isinstance(target, StackTarget):
        module = target.stack
        arrays = [target.params]
    else:
        module, params = target.sublayer()
        arrays = [params, target.readout, target.network]  # type: ignore[list-item]
    checksum = hashlib.sha256(repr(_options(module)).encode())
    for path, array in jax.tree.leaves_with_path(arrays):
        checksum.update(f"{jax.tree_util.keystr(path)}{np.shape(array)}".encode())
        checksum.update(np.asarray(array, "<f8").tobytes())
    return checksum.hexdigest()


def of_weights(target: Target | StackTarget) -> str:
    """Returns the checksum that sweeps of release 0.2.0 logged. It misses options such as ε."""
    arrays: tuple[Any, ...]
    if isinstance(target, StackTarget):
        first = target.layers[0]
        arrays = target.params, [layer.angles for layer in target.layers]
    else:
        first = target.layer
        arrays = target.sublayer()[1], [first.angles, target.readout]
    checksum = hashlib.sha256()
    for array in jax.tree.leaves([arrays, first.window, first.assume.pairs]):
        checksum.update(np.asarray(array).tobytes())
    return checksum.hexdigest()


def _options(module: Any) -> Any:
    """Returns the fields that differ from their defaults, so that a new one changes no checksum."""
    if not dataclasses.is_dataclass(module):
        return module
    return sorted(
        (field.name, _options(getattr(module, field.name)))
        for field in dataclasses.fields(module)
        if field.name not in _FLAX_BOOKKEEPING and getattr(module, field.name) != field.default
    )
