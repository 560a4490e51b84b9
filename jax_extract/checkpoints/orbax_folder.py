"""Orbax folders, old and new.

Arrays are opened with TensorStore, which Orbax stores them in. That reads one layer without the
rest, keeps float64, ignores the devices a tree was saved on, and never writes.
"""

import functools
import math
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore

from jax_extract import memory
from jax_extract.checkpoints.formats import read_msgpack, reading
from jax_extract.checkpoints.tree import CheckpointError, Leaf, Tree, key_of
from jax_extract.files import read_json

_ARRAY_TYPES = ("jax.Array", "np.ndarray")
_PLACEHOLDER = "PLACEHOLDER://"
_CHUNK_OVERHEAD = 2**12
"""Bytes that TensorStore keeps for each chunk that it is reading, generously."""


def is_orbax(folder: Path) -> bool:
    return (folder / "_METADATA").is_file() or (folder / "checkpoint").is_file()


def open_orbax(folder: Path) -> Tree:
    tree: Tree = {}
    stored: dict[str, tuple[object, ...]] = {}
    metadata = read_json(folder / "_METADATA") if (folder / "_METADATA").is_file() else {}
    # Old versions keep the tree, and small arrays themselves, in one msgpack file.
    if (folder / "checkpoint").is_file():
        for path, leaf in read_msgpack(folder / "checkpoint"):
            if isinstance(leaf, np.ndarray):
                tree[key_of(*path)] = Leaf.of(leaf)
            elif isinstance(leaf, str) and leaf.startswith(_PLACEHOLDER) and not metadata:
                stored[leaf.removeprefix(_PLACEHOLDER)] = path
    with reading(folder, "Orbax"):
        for entry in metadata.get("tree_metadata", {}).values():
            value, path = entry["value_metadata"], tuple(k["key"] for k in entry["key_metadata"])
            if value["value_type"] in _ARRAY_TYPES and not value.get("skip_deserialize"):
                stored[".".join(map(str, path))] = path
        context = tensorstore.Context()
        opening = {
            path: tensorstore.open(_spec(folder, name, metadata), read=True, context=context)
            for name, path in stored.items()
        }
        for path, future in opening.items():
            store = future.result()
            tree[key_of(*path)] = Leaf(
                store.shape, store.dtype.name, functools.partial(_read, folder, store)
            )
    return tree


def _read(folder: Path, store: Any) -> np.ndarray:
    with reading(folder, "Orbax"):
        # TensorStore allocates whole chunks, and aborts the process if it cannot.
        chunk = store.chunk_layout.read_chunk.shape or ()
        count = math.prod(-(-size // part) for size, part in zip(store.shape, chunk, strict=True))
        if shortage := memory.shortage(count * (8 * math.prod(chunk) + _CHUNK_OVERHEAD)):
            raise CheckpointError(f"{folder} has an array in chunks of {chunk}, which {shortage}")
        return np.asarray(store.read().result())


def _spec(folder: Path, name: str, metadata: dict[str, Any]) -> dict[str, Any]:
    files: dict[str, Any] = {"driver": "file", "path": f"{folder.resolve()}/"}
    if (folder / "manifest.ocdbt").exists():
        files = {"driver": "ocdbt", "base": files}
    return {
        "driver": "zarr3" if metadata.get("use_zarr3") else "zarr",
        "kvstore": files,
        "path": name,
        # A lost chunk must not read as zeros, unless zeros were left out on purpose.
        "fill_missing_data_reads": not metadata.get("store_array_data_equal_to_fill_value"),
    }
