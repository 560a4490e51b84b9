"""Reads Orbax folders, old and new, and the folders of zarr arrays that T5X and big_vision write.

All keep each array in a store of its own, which is opened here with TensorStore. Unlike Orbax's
restore, that reads one layer without the rest, keeps float64, and needs none of the devices that
the tree was saved on.
"""

import math
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore

from jax_extract.checkpoints.files import formats
from jax_extract.checkpoints.files import tree as trees
from jax_extract.checkpoints.files.tree import CheckpointError, Contents, Key, Leaf, Tree, split
from jax_extract.disk.files import read_json

_ARRAY_TYPES = ("jax.Array", "np.ndarray", "scalar")
_PLACEHOLDER = "PLACEHOLDER://"  # In an old checkpoint's tree, it comes before the name of a store.
_TENSORFLOW = (b"model_checkpoint_path", b"all_model_checkpoint")
_CHUNK_OVERHEAD = 2**12  # More bytes than TensorStore keeps for each chunk that it is reading.

# Paths that the file system allows, and at which these libraries fail with a misleading message.
# Each pattern is sought in the whole path, written with / between its names and after the last.
_TENSORSTORE_LIMITS = {
    r"\\": "TensorStore takes a backslash for a folder separator",
    r"[\ud800-\udfff]": "TensorStore takes only names that are valid UTF-8",
    r"\.__lock/": "TensorStore keeps names that end in .__lock for its own locks",
}
_ORBAX_LIMITS = {
    r"\*\*": "Orbax takes ** for a pattern that matches other folders",
    r"gs:/": "Orbax takes a name that ends in gs: for the start of a cloud address",
    r"\.orbax-checkpoint-tmp[^/]*/$": "Orbax takes .orbax-checkpoint-tmp for an unfinished save",
}


def is_orbax(folder: Path) -> bool:
    """Whether a folder holds one tree of arrays in any of these forms."""
    if (folder / "_METADATA").is_file() or any(folder.glob("*/.zarray")):
        return True
    old = folder / "checkpoint"  # TensorFlow's file of this name is text that names a step.
    return old.is_file() and not formats.first_bytes(old).startswith(_TENSORFLOW)


def user_metadata(folder: Path) -> dict[str, Any]:
    """Returns the entries that the user had Orbax save with a step or a tree."""
    found: dict[str, Any] = {}
    for path in (folder / "_CHECKPOINT_METADATA", folder / "_METADATA"):
        if path.is_file() and (custom := read_json(path).get("custom_metadata")):
            found |= custom if isinstance(custom, dict) else {"custom_metadata": custom}
    return found


def open_orbax(folder: Path) -> Contents:
    """Returns the arrays of a folder for which `is_orbax` holds, and the user's metadata."""
    _require_usable(folder.resolve(), _TENSORSTORE_LIMITS)
    metadata = user_metadata(folder)
    return formats.open_with(_open_stores, folder, "Orbax")._replace(metadata=metadata)


def require_restorable(folder: Path) -> None:
    """Refuses a folder that Orbax cannot write or restore, by that name or behind its links."""
    for path in (folder, Path(os.path.realpath(folder))):
        _require_usable(path, _TENSORSTORE_LIMITS | _ORBAX_LIMITS)


def _require_usable(path: Path, limits: dict[str, str]) -> None:
    for pattern, cause in limits.items():
        if re.search(pattern, f"{path.as_posix()}/"):
            problem = f"an Orbax checkpoint cannot be used at {path}"
            raise CheckpointError(f"{problem}: {cause}; use another path")


def _open_stores(folder: Path) -> Contents:
    metadata = read_json(folder / "_METADATA") if (folder / "_METADATA").is_file() else {}
    tree, keys = _old_tree(folder / "checkpoint", has_placeholders=not metadata)
    if not metadata:
        names = sorted(found.parent.name for found in folder.glob("*/.zarray"))
        keys = {name: split(name) for name in names} | keys
    for entry in metadata.get("tree_metadata", {}).values():
        value = entry["value_metadata"]
        if value["value_type"] in _ARRAY_TYPES and not value.get("skip_deserialize"):
            name = ".".join(str(part["key"]) for part in entry["key_metadata"])
            keys[name] = split(name)
    files: dict[str, Any] = {"driver": "file", "path": f"{folder.resolve()}/"}
    is_ocdbt = (folder / "manifest.ocdbt").exists()  # Then all the stores share one database.
    common = {
        "driver": "zarr3" if metadata.get("use_zarr3") else "zarr",
        "kvstore": {"driver": "ocdbt", "base": files} if is_ocdbt else files,
        # A lost chunk must not read as zeros, unless zeros were left out on purpose.
        "fill_missing_data_reads": not metadata.get("store_array_data_equal_to_fill_value"),
    }
    context = tensorstore.Context()
    specs = {name: common | {"path": name} for name in keys}
    opening = {name: tensorstore.open(specs[name], read=True, context=context) for name in keys}
    stores = ((keys[name], _leaf(folder, specs[name], opening[name].result())) for name in keys)
    return Contents(tree | trees.tree_of(stores))


def _old_tree(path: Path, has_placeholders: bool) -> tuple[Tree, dict[str, Key]]:
    """Reads the msgpack file in which old versions keep the tree, if there is one.

    Returns:
        The small arrays that it holds itself, and the key of each store that it points to.
    """
    tree, strings = formats.read_msgpack(path) if path.is_file() else ({}, {})
    keys = {}
    for key, text in strings.items():
        if has_placeholders and text.startswith(_PLACEHOLDER):
            keys[text.removeprefix(_PLACEHOLDER)] = key
        elif key[-2:] == ("kvstore", "path"):  # T5X's pointer.
            keys[Path(text).name] = key[:-2]
    # The numbers within a pointer describe its array, and are no part of the model.
    pointers = set(keys.values())
    return {key: tree[key] for key in tree if pointers.isdisjoint(trees.prefixes(key))}, keys


def _leaf(folder: Path, spec: dict[str, Any], store: Any) -> Leaf:
    def load() -> np.ndarray:
        # TensorStore allocates whole chunks, and aborts the process if it cannot.
        chunk = store.chunk_layout.read_chunk.shape or ()
        count = math.prod(-(-size // part) for size, part in zip(store.shape, chunk, strict=True))
        needed = count * (8 * math.prod(chunk) + _CHUNK_OVERHEAD)
        trees.require_memory(f"{folder} has an array in chunks of {chunk}, which", needed)
        return np.asarray(store.read().result())

    def overwrite(array: np.ndarray) -> None:
        with_zeros = spec | {"store_data_equal_to_fill_value": True}
        tensorstore.open(with_zeros, write=True).result().write(array).result()

    return Leaf(store.shape, store.dtype.name, load, overwrite)
