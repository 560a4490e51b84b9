"""Reads single files: safetensors, msgpack, npz, HDF5, and an index of shards.

A format is told by a file's first bytes, since checkpoints often have no extension. Nothing is
unpickled. Each reader gives every array's shape and type, and functions to load and overwrite it.
"""

import contextlib
import functools
import io
import json
import math
import re
import shutil
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import jax
import numpy as np
import safetensors

from jax_extract.checkpoints.files import tree as trees
from jax_extract.checkpoints.files.tree import CheckpointError, Contents, Key, Leaf, Tree, split
from jax_extract.disk.files import parse_json, read_json, require_regular

# The first bytes of each format.
_HDF5 = b"\x89HDF"
_ZIP = b"PK"
_NPY = np.lib.format.MAGIC_PREFIX

_KERAS_WEIGHTS = "model.weights.h5"  # Within a .keras archive.
_KINDS_OF_NUMBER = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint"}  # In safetensors.

_PICKLED = (
    "is a pickle, which can run code when it is opened. If you trust it, save its weights as "
    "msgpack, Orbax or safetensors: safetensors.torch.save_file(torch.load(PATH, "
    "weights_only=True), 'model.safetensors')"
)


def open_file(path: Path) -> Contents:
    """Returns what a file holds, or what the shards that it lists hold."""
    head = first_bytes(path)
    if not head:
        raise CheckpointError(f"{path} is empty; the save or the download did not finish")
    if head.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`")
    if is_index(path.name):
        return _open_shards(path)
    if head[5:10] == b'\0\0\0{"':  # The length of a header in 8 bytes, and then its JSON.
        return open_with(_open_safetensors, path, "safetensors")
    if head.startswith(_ZIP):
        return open_with(_open_zip, path, "zip")
    if head.startswith(_HDF5):
        return open_with(_open_hdf5, path, "HDF5")
    if head.startswith(_NPY):
        raise CheckpointError(
            f"{path} holds arrays without names, as Equinox's .eqx files do. Save them with names: "
            "numpy.savez(FILE, **{jax.tree_util.keystr(at, simple=True, separator='.'): array for "
            "at, array in jax.tree.leaves_with_path(eqx.filter(model, eqx.is_array))})"
        )
    if re.match(rb"\x80[\x02-\x05]", head) or path.suffix in (".pkl", ".pickle"):
        raise CheckpointError(f"{path} {_PICKLED}")
    if re.match(rb"[\x80-\x9f\xdc-\xdf]", head):  # The start of a map or a list.
        return Contents(read_msgpack(path)[0])
    raise CheckpointError(
        f"{path} is not a msgpack, safetensors, npz or Keras checkpoint, or is truncated"
    )


@contextlib.contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Reports whatever a library raises for a broken file as one line. It also wraps functions."""
    try:
        yield
    except (CheckpointError, PermissionError):
        raise
    except Exception as error:  # Each library has exception types of its own.
        detail = (str(error).splitlines() or [type(error).__name__])[0][:100]
        raise CheckpointError(f"{path} is truncated or damaged {kind} ({detail})") from error


def open_with(reader: Callable[[Path], Contents], path: Path, kind: str) -> Contents:
    """Returns `reader(path)`, with damage reported whether it shows now or as an array loads."""
    guard = reading(path, kind)
    tree, metadata = guard(reader)(path)
    guarded = {key: leaf._replace(load=guard(leaf.load)) for key, leaf in tree.items()}
    return Contents(guarded, metadata)


def first_bytes(path: Path) -> bytes:
    """Returns as much of a regular file as tells its format."""
    require_regular(path)
    with path.open("rb") as file:
        return file.read(64)


def is_index(name: str) -> bool:
    """Whether a file of this name lists shards. A variant's is like `model.index.fp16.json`."""
    return re.fullmatch(r".*\.index(\.[\w-]+)?\.json", name) is not None


def shard_names(index: Path) -> list[str]:
    """Returns the files that an index lists."""
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise CheckpointError(f"{index} has no weight_map from array names to files")
    for name in shards.values():
        if Path(name).name != name or name.endswith(".json"):
            raise CheckpointError(f"{index} lists the shard {name!r}, which is not beside it")
    return sorted(set(shards.values()))


def _open_shards(index: Path) -> Contents:
    """Joins the shards in order, as `transformers` does. That must agree with the index."""
    entries = read_json(index)
    weight_map = entries.pop("weight_map", {})
    metadata = entries.pop("metadata", None) or {}
    if not isinstance(metadata, dict):
        raise CheckpointError(f"the metadata of {index} must be a JSON object")
    tree: Tree = {}
    holders: dict[Key, str] = {}
    for shard in shard_names(index):
        if not (index.parent / shard).is_file():
            raise CheckpointError(f"{index} lists the shard {shard!r}, which is not beside it")
        contents = open_file(index.parent / shard)
        tree |= contents.tree
        entries |= contents.metadata
        holders |= dict.fromkeys(contents.tree, shard)
    # An index may list whole modules in place of their arrays.
    held = {(module, holders[key]) for key in holders for module in trees.prefixes(key)[1:]}
    for name, shard in weight_map.items():
        if (split(name), shard) not in held:
            holder = holders.get(split(name))
            found = f"it is in {holder}" if holder else "that does not hold it"
            raise CheckpointError(
                f"{index} puts {name!r} in {shard}, but {found}; they are not from one save"
            )
    return Contents(tree, metadata | entries)


def numpy_name(name: str) -> str:
    """Returns NumPy's name for a type of safetensors. Its U8 is one byte, and NumPy's u8 eight."""
    match = re.fullmatch(r"(F|BF|I|U)(8|16|32|64)", name)
    return _KINDS_OF_NUMBER[match[1]] + match[2] if match else name.lower()


def _open_safetensors(path: Path) -> Contents:
    """Reads the header itself, since the library checks it but does not say where arrays lie."""
    with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    metadata = header.pop("__metadata__", None) or {}

    def leaf(entry: dict[str, Any]) -> Leaf:
        shape = tuple(entry["shape"])
        dtype = numpy_name(entry["dtype"])
        offset = start + entry["data_offsets"][0]

        def load() -> np.ndarray:
            return np.fromfile(path, dtype, math.prod(shape), offset=offset).reshape(shape)

        def overwrite(array: np.ndarray) -> None:
            with path.open("r+b") as file:
                file.seek(offset)
                file.write(array.tobytes())

        return Leaf(shape, dtype, load, overwrite)

    arrays = ((split(name), leaf(header[name])) for name in sorted(header))
    return Contents(trees.tree_of(arrays), metadata)


def read_msgpack(path: Path) -> tuple[Tree, dict[Key, str]]:
    """Returns a file's arrays and its strings. A lone number, like a temperature, is an array."""
    from flax import serialization  # Slow to import, and only needed here.

    def overwrite(place: Any, array: np.ndarray) -> None:
        old = serialization.msgpack_restore(path.read_bytes())
        new = jax.tree.map_with_path(lambda at, leaf: array if at == place else leaf, old)
        path.write_bytes(serialization.msgpack_serialize(new, in_place=True))

    trees.require_memory(path, 2 * require_regular(path))
    with reading(path, "msgpack"):
        leaves = jax.tree.leaves_with_path(serialization.msgpack_restore(path.read_bytes()))
    arrays = []
    strings = {}
    for place, leaf in leaves:
        key = split(jax.tree_util.keystr(place, simple=True, separator="/"))
        if isinstance(leaf, np.ndarray | np.generic | int | float):
            arrays.append((key, Leaf.of(np.asarray(leaf), functools.partial(overwrite, place))))
        elif isinstance(leaf, str):
            strings[key] = leaf
    return trees.tree_of(arrays), strings


def open_npy(path: Path) -> Leaf:
    """Returns one array, as `numpy.save` writes it."""
    if not first_bytes(path).startswith(_NPY):
        raise CheckpointError(f"{path} is not a .npy file of numbers")
    with reading(path, "npy"), path.open("rb") as file:
        shape, dtype = _npy_header(file, path.stat().st_size)
    return _numpy_leaf(shape, dtype, reading(path, "npy")(lambda: np.load(path)))


def _open_zip(path: Path) -> Contents:
    """Reads a Keras archive or an npz file. PyTorch's pickles are zip files too."""

    def load(name: str) -> np.ndarray:
        with np.load(path, allow_pickle=False) as archive:
            return archive[name]

    arrays = []
    objects: dict[str, None] = {}  # These are never unpickled, so only their names are known.
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        if _KERAS_WEIGHTS in names:
            return _open_hdf5(path)
        for name in (name for name in names if name.endswith(".npy")):
            with archive.open(name) as file:
                shape, dtype = _npy_header(file, archive.getinfo(name).file_size)
            if dtype.hasobject:
                objects[name.removesuffix(".npy")] = None
                continue
            leaf = _numpy_leaf(shape, dtype, functools.partial(load, name))
            overwrite = functools.partial(_overwrite_in_npz, path, name)
            arrays.append((split(name.removesuffix(".npy")), leaf._replace(overwrite=overwrite)))
    has_pickles = objects or any(name.endswith(".pkl") for name in names)
    if has_pickles and not any(len(leaf.shape) > 1 for _, leaf in arrays):
        raise CheckpointError(f"{path} {_PICKLED}")
    return Contents(trees.tree_of(arrays), objects)


def _overwrite_in_npz(path: Path, name: str, array: np.ndarray) -> None:
    """Writes the archive anew with one array replaced, since a zip file cannot be edited."""
    fresh = path.with_name(f"{path.name}.new")
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(fresh, "w") as new:
        for entry in old.namelist():
            with old.open(entry) as source, new.open(entry, "w", force_zip64=True) as target:
                if entry == name:
                    np.save(target, array)
                else:
                    shutil.copyfileobj(source, target)
    fresh.replace(path)


def _npy_header(file: IO[bytes], size: int) -> tuple[tuple[int, ...], np.dtype]:
    """Returns the shape and type of an array, which must fit in the `size` of its file."""
    old = np.lib.format.read_magic(file) == (1, 0)
    header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
    shape, _, dtype = header(file)
    too_large = not dtype.hasobject and math.prod(shape) * dtype.itemsize > size
    if too_large or min(shape, default=0) < 0:
        raise ValueError(f"its header claims the shape {shape}")
    return shape, dtype


def _numpy_leaf(shape: tuple[int, ...], dtype: np.dtype, load: Callable[[], Any]) -> Leaf:
    """Returns the leaf of an array from NumPy or h5py, which save bfloat16 as two raw bytes."""
    dtype = np.dtype("bfloat16") if dtype == np.dtype("V2") else dtype
    return Leaf(shape, dtype.name, lambda: load().view(dtype))


def _open_hdf5(path: Path) -> Contents:
    """Returns the datasets of an HDF5 file, and as its metadata the names of all attributes."""

    def load(name: str) -> np.ndarray:
        with _hdf5_file(path) as file:
            return file[name][()]

    def visit(name: str, entry: Any) -> None:
        attributes.update(dict.fromkeys(entry.attrs))
        if getattr(entry, "shape", None) is not None:  # A group has none.
            if entry.external or entry.is_virtual:
                raise CheckpointError(f"{path} keeps the array {name} in another file")
            leaf = _numpy_leaf(entry.shape, entry.dtype, functools.partial(load, name))
            arrays.append((split(name.removesuffix(":0")), leaf))

    arrays: list[tuple[Key, Leaf]] = []
    with _hdf5_file(path) as file:
        attributes = dict.fromkeys(file.attrs)
        file.visititems(visit)
    return Contents(trees.tree_of(arrays), attributes)


def _hdf5_file(path: Path) -> Any:
    """Opens an HDF5 file, or the one within a Keras archive."""
    try:
        import h5py
    except ImportError:
        raise CheckpointError(f"{path} is HDF5, which needs h5py; install the `h5` extra") from None
    if first_bytes(path).startswith(_ZIP):
        return h5py.File(io.BytesIO(_unzipped(path, _KERAS_WEIGHTS)), "r")
    return h5py.File(path, "r", locking=False)


def keras_config(path: Path) -> Any:
    """Returns what a Keras archive, or a whole model in HDF5, says of its layers; or else None."""
    head = first_bytes(path) if path.is_file() else b""
    with reading(path, "Keras"):
        if head.startswith(_HDF5):
            with _hdf5_file(path) as file:
                text = file.attrs.get("model_config")
            return None if text is None else _with_keras_as_module(parse_json(text, path))
        if head.startswith(_ZIP):
            with zipfile.ZipFile(path) as archive:
                if {_KERAS_WEIGHTS, "config.json"} <= set(archive.namelist()):
                    return parse_json(_unzipped(path, "config.json"), path)
    return None


def _with_keras_as_module(config: Any) -> Any:
    """Names Keras as the module of each class, which an archive records and HDF5 does not."""

    def named(entry: dict[str, Any]) -> dict[str, Any]:
        return {"module": "keras"} | entry if "class_name" in entry else entry

    return json.loads(json.dumps(config), object_hook=named)


def _unzipped(path: Path, name: str) -> bytes:
    with zipfile.ZipFile(path) as archive:
        trees.require_memory(path, 2 * archive.getinfo(name).file_size)
        return archive.read(name)
