"""Orbax folders, old and new, and the folders of zarr arrays that T5X and big_vision write.

Arrays are opened with TensorStore, which Orbax stores them in. That reads one layer without the
rest, keeps float64, ignores the devices a tree was saved on.
"""

import functools
import math
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore

from jax_extract.checkpoints.files.formats import arrays_in_msgpack, read_msgpack, reading
from jax_extract.checkpoints.files.orbax_paths import require_readable
from jax_extract.checkpoints.files.tree import CheckpointError, Contents, Leaf, Tree, split
from jax_extract.common import memory
from jax_extract.disk.files import read_json

_ARRAY_TYPES = ("jax.Array", "np.ndarray", "scalar")
_PLACEHOLDER = "PLACEHOLDER://"
_CHUNK_OVERHEAD = 2**12
"""Bytes that TensorStore keeps for each chunk that it is reading, generously."""


def is_orbax(folder: Path) -> bool:
    """TensorFlow's `checkpoint` is text that names a step, and holds no tree."""
    if (folder / "_METADATA").is_file() or _zarr_arrays(folder):
        return True
    if not (folder / "checkpoint").is_file():
        return False
    with (folder / "checkpoint").open("rb") as file:
        return not file.read(32).startswith((b"model_checkpoint_path", b"all_model_checkpoint"))


def _zarr_arrays(folder: Path) -> list[str]:
    return sorted(found.parent.name for found in folder.glob("*/.zarray"))


def user_metadata(folder: Path) -> dict[str, Any]:
    """Return the entries that the user had Orbax save with a step or a tree."""
    found: dict[str, Any] = {}
    for path in (folder / "_CHECKPOINT_METADATA", folder / "_METADATA"):
        custom = read_json(path).get("custom_metadata") if path.is_file() else None
        if custom:
            found |= custom if isinstance(custom, dict) else {"custom_metadata": custom}
    return found


def open_orbax(folder: Path) -> Contents:
    require_readable(folder)
    tree: Tree = {}
    stored: dict[str, tuple[object, ...]] = {}
    metadata = read_json(folder / "_METADATA") if (folder / "_METADATA").is_file() else {}
    # Old versions keep the tree, and small arrays themselves, in one msgpack file.
    if (folder / "checkpoint").is_file():
        leaves = read_msgpack(folder / "checkpoint")
        for path, leaf in leaves:
            if isinstance(leaf, str) and leaf.startswith(_PLACEHOLDER) and not metadata:
                stored[leaf.removeprefix(_PLACEHOLDER)] = path
            elif isinstance(leaf, str) and path[-2:] == ("kvstore", "path"):  # T5X points to them.
                stored[Path(leaf).name] = path[:-2]
        # The numbers within a pointer describe its array, and are no part of the model.
        pointers = set(stored.values())
        own = [
            (path, leaf)
            for path, leaf in leaves
            if pointers.isdisjoint(path[:end] for end in range(len(path)))
        ]
        tree = arrays_in_msgpack(folder / "checkpoint", own)
    if not metadata:
        stored = {name: (name,) for name in _zarr_arrays(folder)} | stored
    with reading(folder, "Orbax"):
        for entry in metadata.get("tree_metadata", {}).values():
            value, path = entry["value_metadata"], tuple(k["key"] for k in entry["key_metadata"])
            if value["value_type"] in _ARRAY_TYPES and not value.get("skip_deserialize"):
                stored[".".join(map(str, path))] = path
        context = tensorstore.Context()
        specs = {path: _spec(folder, name, metadata) for name, path in stored.items()}
        opening = [tensorstore.open(spec, read=True, context=context) for spec in specs.values()]
        for (path, spec), future in zip(specs.items(), opening, strict=True):
            store = future.result()
            read, write = functools.partial(_read, folder, store), functools.partial(_write, spec)
            tree[split(*path)] = Leaf(store.shape, store.dtype.name, read, write)
    return Contents(tree, user_metadata(folder))


def _write(spec: dict[str, Any], array: np.ndarray) -> None:
    whole = spec | {"store_data_equal_to_fill_value": True}
    tensorstore.open(whole, write=True).result().write(array).result()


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
