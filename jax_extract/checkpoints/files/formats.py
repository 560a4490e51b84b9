"""Single files: msgpack, safetensors, npz and HDF5, told by content. Nothing is unpickled."""

import contextlib
import functools
import io
import math
import re
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np
import safetensors

from jax_extract.checkpoints.files import overwriting
from jax_extract.checkpoints.files.tree import (
    CheckpointError,
    Contents,
    Key,
    Leaf,
    Tree,
    split,
    tree_of,
    walk,
)
from jax_extract.common import memory
from jax_extract.disk.files import parse_json, read_json, require_regular

_HDF5 = b"\x89HDF"
_KERAS_WEIGHTS = "model.weights.h5"
_INDEX = re.compile(r".*\.index(\.[\w-]+)?\.json")
"""The index of a variant, such as fp16, has the variant's name before its extension."""

_SAFETENSORS_TYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


@contextlib.contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Report whatever a reader raises for a broken file as one line."""
    try:
        yield
    except (CheckpointError, PermissionError):
        raise
    except Exception as error:  # Each library has exception types of its own.
        detail = (str(error).splitlines() or [type(error).__name__])[0][:100]
        raise CheckpointError(f"{path} is truncated or damaged {kind} ({detail})") from error


def is_index(name: str) -> bool:
    """Return whether a file of this name lists shards."""
    return _INDEX.fullmatch(name) is not None


def open_file(path: Path) -> Contents:
    """Return what a file holds, or what the shards that it lists hold."""
    require_regular(path)
    with path.open("rb") as file:
        head = file.read(64)
    if not head:
        raise CheckpointError(f"{path} is empty; the save or the download did not finish")
    if head.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`")
    if is_index(path.name):
        return _open_shards(path)
    if head[8:10] == b'{"' and not any(head[5:8]):
        return _open_safetensors(path)
    if head.startswith(b"PK"):
        return _open_zip(path)
    if head.startswith(_HDF5):
        return _open_hdf5(path, lambda: path.open("rb"))
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        raise CheckpointError(
            f"{path} holds arrays without names, as Equinox's .eqx files do. Save them with names: "
            "numpy.savez(FILE, **{jax.tree_util.keystr(at, simple=True, separator='.'): array for "
            "at, array in jax.tree.leaves_with_path(eqx.filter(model, eqx.is_array))})"
        )
    if (head[0] == 0x80 and len(head) > 1 and 2 <= head[1] <= 5) or path.suffix in (
        ".pkl",
        ".pickle",
    ):
        raise _pickle(path)
    if 0x80 <= head[0] <= 0x9F or 0xDC <= head[0] <= 0xDF:
        return Contents(arrays_in_msgpack(path, read_msgpack(path)))
    raise CheckpointError(
        f"{path} is not a msgpack, safetensors, npz or Keras checkpoint, or is truncated"
    )


def read_msgpack(path: Path) -> list[tuple[tuple[object, ...], Any]]:
    from flax import serialization  # Slow to import, and only needed here.

    if shortage := memory.shortage(2 * require_regular(path)):
        raise CheckpointError(f"{path} {shortage}")
    with reading(path, "msgpack"):
        return list(walk(serialization.msgpack_restore(path.read_bytes())))


def arrays_in_msgpack(path: Path, leaves: list[tuple[tuple[object, ...], Any]]) -> Tree:
    """Return the arrays among the leaves. A lone number, such as a temperature, is one too."""
    entries = []
    for at, leaf in leaves:
        if isinstance(leaf, np.ndarray | np.generic | int | float):
            overwrite = functools.partial(overwriting.in_msgpack, path, at)
            entries.append((split(*at), Leaf.of(np.asarray(leaf), overwrite)))
    return tree_of(entries)


def shard_names(index: Path) -> list[str]:
    """The files that an index lists."""
    return sorted(set(_weight_map(index).values()))


def _weight_map(index: Path) -> dict[str, str]:
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise CheckpointError(f"{index} has no weight_map from array names to files")
    for name in shards.values():
        if Path(name).name != name or name.endswith(".json"):
            raise CheckpointError(f"{index} lists the shard {name!r}, which is not beside it")
    return shards


def _open_shards(index: Path) -> Contents:
    """Join the shards in order, as `transformers` does. That must agree with the index."""
    entries = read_json(index)
    metadata = entries.pop("metadata", None) or {}
    if not isinstance(metadata, dict):
        raise CheckpointError(f"the metadata of {index} must be a JSON object")
    metadata |= {name: each for name, each in entries.items() if name != "weight_map"}
    tree: Tree = {}
    holders: dict[Key, str] = {}
    for shard in shard_names(index):
        if not (index.parent / shard).is_file():
            raise CheckpointError(f"{index} lists the shard {shard!r}, which is not beside it")
        contents = open_file(index.parent / shard)
        tree |= contents.tree
        metadata |= contents.metadata
        holders |= dict.fromkeys(contents.tree, shard)
    # An index may list whole modules in place of their arrays.
    held = {(key[: end + 1], shard) for key, shard in holders.items() for end in range(len(key))}
    for name, shard in _weight_map(index).items():
        if (split(name), shard) not in held:
            holder = holders.get(split(name))
            found = f"it is in {holder}" if holder else "that does not hold it"
            raise CheckpointError(
                f"{index} puts {name!r} in {shard}, but {found}; they are not from one save"
            )
    return Contents(tree, metadata)


def safetensors_type(name: str) -> str:
    return _SAFETENSORS_TYPES.get(name, name.lower())


def _open_safetensors(path: Path) -> Contents:
    # The library parses the whole header whenever it opens the file. A deep model has a small
    # array to look at in every layer, so the header is kept.
    starts = functools.cache(lambda: overwriting.starts_in_safetensors(path))

    def read(name: str, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        with reading(path, "safetensors"):
            return np.fromfile(path, dtype, math.prod(shape), offset=starts()[name]).reshape(shape)

    entries = []
    with reading(path, "safetensors"), safetensors.safe_open(path, "numpy") as file:
        for name in file.keys():  # noqa: SIM118 (the file is not a mapping)
            entry = file.get_slice(name)
            shape, dtype = tuple(entry.get_shape()), safetensors_type(entry.get_dtype())
            leaf = Leaf(
                shape,
                dtype,
                functools.partial(read, name, shape, dtype),
                functools.partial(overwriting.in_safetensors, path, name),
            )
            entries.append((split(name), leaf))
        return Contents(tree_of(entries), file.metadata() or {})


def _open_zip(path: Path) -> Contents:
    def read(name: str) -> np.ndarray:
        with reading(path, "npz"), np.load(path, allow_pickle=False) as archive:
            array = archive[name]
        return array.view(_real_type(array.dtype))

    entries = []
    objects: dict[str, None] = {}
    pickled = False
    with reading(path, "npz"), zipfile.ZipFile(path) as archive:
        if _KERAS_WEIGHTS in archive.namelist():
            return _open_hdf5(path, lambda: io.BytesIO(_unzipped(path, _KERAS_WEIGHTS)))
        for name in archive.namelist():
            pickled |= name.endswith(".pkl")
            if not name.endswith(".npy"):
                continue
            with archive.open(name) as entry:
                shape, dtype = _npy_header(entry, archive.getinfo(name).file_size)
            pickled |= dtype.hasobject
            if dtype.hasobject:
                objects[name.removesuffix(".npy")] = None
                continue
            leaf = Leaf(
                shape,
                _real_type(dtype).name,
                functools.partial(read, name),
                functools.partial(overwriting.in_npz, path, name),
            )
            entries.append((split(name.removesuffix(".npy")), leaf))
    if pickled and not any(len(leaf.shape) > 1 for _, leaf in entries):
        raise _pickle(path)
    # Pickled objects are never opened, so they count as metadata of which only the name is known.
    return Contents(tree_of(entries), objects)


def keras_config(path: Path) -> Any:
    """What a .keras archive or a whole model in HDF5 says of its layers, or else None."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        if file.read(len(_HDF5)) == _HDF5:
            return _hdf5_config(path)
    if not zipfile.is_zipfile(path):
        return None
    with reading(path, "zip"), zipfile.ZipFile(path) as archive:
        whole = {_KERAS_WEIGHTS, "config.json"} <= set(archive.namelist())
        return parse_json(_unzipped(path, "config.json"), path) if whole else None


def _hdf5_config(path: Path) -> Any:
    import h5py  # The file's arrays were opened with it already.

    with reading(path, "HDF5"), h5py.File(path, "r") as file:
        text = file.attrs.get("model_config")
        return None if text is None else _in_keras(parse_json(text, path))


def _in_keras(config: Any) -> Any:
    """Name Keras as the module of each class, which an archive records and HDF5 does not."""
    if isinstance(config, list):
        return [_in_keras(each) for each in config]
    if not isinstance(config, dict):
        return config
    module = {"module": "keras"} if "class_name" in config else {}
    return module | {name: _in_keras(each) for name, each in config.items()}


def _unzipped(path: Path, name: str) -> bytes:
    with zipfile.ZipFile(path) as archive:
        if shortage := memory.shortage(2 * archive.getinfo(name).file_size):
            raise CheckpointError(f"{path} {shortage}")
        return archive.read(name)


def _open_hdf5(path: Path, opened: Callable[[], IO[bytes]]) -> Contents:
    try:
        import h5py
    except ImportError:
        raise CheckpointError(f"{path} is HDF5, which needs h5py; install the `h5` extra") from None

    def read(name: str) -> np.ndarray:
        with reading(path, "HDF5"), opened() as source, h5py.File(source, "r") as file:
            array = file[name][()]
        return array.view(_real_type(array.dtype))

    def note(name: str, entry: Any) -> None:
        attributes.update(dict.fromkeys(entry.attrs))
        if isinstance(entry, h5py.Dataset) and entry.shape is not None:
            if entry.external or entry.is_virtual:
                raise CheckpointError(f"{path} keeps the array {name} in another file")
            leaf = Leaf(entry.shape, _real_type(entry.dtype).name, functools.partial(read, name))
            entries.append((split(name.removesuffix(":0")), leaf))

    entries: list[tuple[Key, Leaf]] = []
    with reading(path, "HDF5"), opened() as source, h5py.File(source, "r") as file:
        attributes = dict.fromkeys(file.attrs)
        file.visititems(note)
    return Contents(tree_of(entries), attributes)


def open_npy(path: Path) -> Leaf:
    """One array, as `numpy.save` writes it."""

    def read() -> np.ndarray:
        with reading(path, "npy"):
            return np.load(path, allow_pickle=False).view(_real_type(dtype))

    size = require_regular(path)
    with path.open("rb") as file:
        if not file.peek().startswith(np.lib.format.MAGIC_PREFIX):
            raise CheckpointError(f"{path} is not a .npy file of numbers")
        with reading(path, "npy"):
            shape, dtype = _npy_header(file, size)
    return Leaf(shape, _real_type(dtype).name, read)


def _npy_header(file: IO[bytes], size: int) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and type of an array, which must fit in the `size` of its file."""
    old = np.lib.format.read_magic(file) == (1, 0)
    header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
    shape, _, dtype = header(file)
    too_large = not dtype.hasobject and math.prod(shape) * dtype.itemsize > size
    if too_large or min(shape, default=0) < 0:
        raise ValueError(f"its header claims the shape {shape}")
    return shape, dtype


def _real_type(dtype: np.dtype) -> np.dtype:
    """NumPy saves bfloat16 as two raw bytes."""
    return np.dtype(ml_dtypes.bfloat16) if dtype == np.dtype("V2") else dtype


def _pickle(path: Path) -> CheckpointError:
    return CheckpointError(
        f"{path} is a pickle, which can run code when it is opened. If you trust it, save its "
        "weights as msgpack, Orbax or safetensors: safetensors.torch.save_file(torch.load(PATH, "
        "weights_only=True), 'model.safetensors')"
    )
