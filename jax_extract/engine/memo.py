"""Keeps the outcome of a long computation in the journal, under a hash of what went into it.

A rerun gets the same answers from the journal, so it comes to the same computation, and skips it.
"""

import hashlib
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
import safetensors.numpy

from jax_extract.engine.journal import Journal

Arrays = TypeVar("Arrays")  # A pytree of NumPy arrays and numbers.


def remembered(
    journal: Journal | None, name: str, inputs: Any, compute: Callable[[], Arrays], like: Arrays
) -> Arrays:
    """Returns what `compute` gives, or gave in an earlier run.

    Args:
        inputs: A pytree of all the arrays and numbers on which the outcome depends.
        like: Any pytree with the structure of the outcome.
    """
    if journal is None:
        return compute()
    digest = hashlib.sha256()
    for leaf in map(np.asarray, jax.tree.leaves(inputs)):
        digest.update(repr(leaf.shape).encode() + leaf.tobytes())
    key = f"{name}:{digest.hexdigest()[:32]}"
    if kept := journal.recall_stage(key):
        data = kept[1]
    else:
        leaves = enumerate(jax.tree.leaves(compute()))
        data = safetensors.numpy.save({str(i): np.array(leaf, order="C") for i, leaf in leaves})
        journal.keep_stage(key, {}, data)
    # A first run uses the stored copy too, since the order of an array in memory affects rounding.
    arrays = safetensors.numpy.load(data)
    stored = [arrays[str(index)][()] for index in range(len(arrays))]
    return jax.tree.unflatten(jax.tree.structure(like), stored)
