"""Replace one array in a file by another of its shape and type, and keep all the rest."""

import json
import shutil
import zipfile
from pathlib import Path
from typing import Any

import numpy as np


def starts_in_safetensors(path: Path) -> dict[str, int]:
    """Return the byte at which each array begins."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        return {name: file.tell() + entry["data_offsets"][0] for name, entry in header.items()}


def in_safetensors(path: Path, name: str, array: np.ndarray) -> None:
    with path.open("r+b") as file:
        file.seek(starts_in_safetensors(path)[name])
        file.write(array.tobytes())


def in_msgpack(path: Path, at: tuple[Any, ...], array: np.ndarray) -> None:
    from flax import serialization  # Slow to import, and only needed here.

    branch = whole = serialization.msgpack_restore(path.read_bytes())
    for name in at[:-1]:
        branch = branch[name]
    branch[at[-1]] = array
    path.write_bytes(serialization.msgpack_serialize(whole, in_place=True))


def in_npz(path: Path, name: str, array: np.ndarray) -> None:
    fresh = path.with_name(f"{path.name}.new")
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(fresh, "w") as new:
        for entry in old.infolist():
            with old.open(entry) as source, new.open(entry.filename, "w", force_zip64=True) as out:
                if entry.filename == name:
                    np.save(out, array)
                else:
                    shutil.copyfileobj(source, out)
    fresh.replace(path)
