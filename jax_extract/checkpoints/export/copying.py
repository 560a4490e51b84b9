"""Which files a copy of a checkpoint needs, so that the user's code opens it like the original."""

import fnmatch
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from jax_extract.checkpoints.files.formats import is_index, shard_names
from jax_extract.checkpoints.files.locate import FINISHED, Checkpoint
from jax_extract.checkpoints.files.model_folder import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    WEIGHT_FILES,
    weights_file,
)
from jax_extract.checkpoints.files.orbax_folder import is_orbax, require_restorable
from jax_extract.disk import files
from jax_extract.disk.destination import Destination

# A Hugging Face model's weights in any format. Those that were not read would keep the old layer.
_WEIGHTS = ("*.safetensors", "*.msgpack", "*.index.json", "*.bin", "*.pt", "*.pth", "*.ot", "*.h5")
_CONVERSIONS = ("*.onnx", "*.gguf", "onnx", "openvino")


class Plan(NamedTuple):
    """The files of a copy. All names are relative both to `root` and to the copy's folder.

    Attributes:
        root: The folder from which they are copied.
        names: The files to copy.
        weights: The file or folder from which the weights are read.
        opened: What the user's own code is pointed at.
    """

    root: Path
    names: list[str]
    weights: str = ""
    opened: str = ""


def plan_for(checkpoint: Checkpoint) -> Plan:
    """Lists the files to copy. Of a CheckpointManager's steps, only the one read is among them."""
    source = checkpoint.location
    if source.is_file():
        wanted = {*_with_shards(source), "config.json", ADAPTER_CONFIG, ADAPTER_WEIGHTS}
        return Plan(source.parent, list(_files(source.parent, wanted)), source.name, source.name)
    if checkpoint.step is not None and _has_orbax(source):
        names = list(_files(source.parent, [source.name, "metadata"]))
        return Plan(source.parent, names, source.name)
    entries = set(os.listdir(source)) - {".git", ".cache"}
    if read := weights_file(source):
        stale = {name for kind in _WEIGHTS + _CONVERSIONS for name in fnmatch.filter(entries, kind)}
        entries -= stale - {*_with_shards(read), ADAPTER_WEIGHTS}
    return Plan(source, list(_files(source, entries)))


def destination(plan: Plan, checkpoint: Checkpoint, folder: Path) -> Destination:
    """Returns the place for the copy, which must be new or empty, and apart from the original."""
    if files.is_inside(folder, checkpoint.location) or files.is_inside(checkpoint.location, folder):
        raise ValueError(f"{folder} overlaps the checkpoint; choose a folder apart from it")
    if checkpoint.location.is_dir() and _has_orbax(checkpoint.location):
        require_restorable(folder)
    # The file that tells a reader that the copy is whole has to arrive last.
    signs = (Path(plan.weights, n).as_posix() for n in ("", FINISHED, "_METADATA", *WEIGHT_FILES))
    last = next((name for name in signs if name in plan.names), plan.names[0])
    place = Destination(folder, (last,), manifest=".copy-files.json")
    try:
        place.require_unused()
    except FileExistsError:
        raise FileExistsError(
            f"{folder} exists, and a copy replaces nothing; choose another"
        ) from None
    return place


def _has_orbax(folder: Path) -> bool:
    return any(is_orbax(each) for each in (folder, *folder.iterdir()) if each.is_dir())


def _files(root: Path, entries: Iterable[str]) -> Iterator[str]:
    """Yields the files at or below these entries. Links are followed, and broken ones left out."""
    for name in sorted(entries):
        if (root / name).is_dir():
            yield from _files(root, (f"{name}/{each}" for each in os.listdir(root / name)))
        elif (root / name).is_file():
            yield name


def _with_shards(file: Path) -> list[str]:
    return [file.name, *(shard_names(file) if is_index(file.name) else ())]
