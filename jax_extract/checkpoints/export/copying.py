"""The files of a copy of a checkpoint, which the user's code opens as it does the original."""

import fnmatch
import os
from pathlib import Path
from typing import NamedTuple

from jax_extract.checkpoints.files.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from jax_extract.checkpoints.files.formats import is_index, shard_names
from jax_extract.checkpoints.files.locate import FINISHED, Checkpoint
from jax_extract.checkpoints.files.model_folder import WEIGHT_FILES, weights_file
from jax_extract.checkpoints.files.orbax_folder import is_orbax

_OTHER_WEIGHTS = ("*.bin", "*.pt", "*.pth", "*.ot", "*.h5", "*.onnx", "*.gguf", "onnx", "openvino")
"""Copies of a Hugging Face model in other formats, which would keep the old weights."""

_WEIGHTS = (".safetensors", ".msgpack", ".index.json")
_MANAGER_METADATA = "metadata"


class Plan(NamedTuple):
    """The files of a copy. All names are relative both to `root` and to the copy's folder.

    Attributes:
        names: The files to copy.
        weights: The file or folder from which the weights are read.
        opened: What the user's own code is pointed at.
        is_orbax: Whether Orbax reads the weights.
    """

    root: Path
    names: list[str]
    weights: str
    opened: str
    is_orbax: bool = False

    @property
    def marker(self) -> str:
        """The file whose presence tells a reader that the copy is whole."""
        markers = (Path(self.weights, name) for name in ("", FINISHED, "_METADATA", *WEIGHT_FILES))
        return next((m.as_posix() for m in markers if m.as_posix() in self.names), self.names[0])


def plan_for(checkpoint: Checkpoint) -> Plan:
    """List the files to copy. Of a CheckpointManager's steps, only the one read is among them."""
    source = checkpoint.location
    if source.is_file():
        wanted = {*_with_shards(source), "config.json", ADAPTER_CONFIG, ADAPTER_WEIGHTS}
        names = sorted(name for name in wanted if (source.parent / name).is_file())
        return Plan(source.parent, names, source.name, source.name)
    orbax = any(is_orbax(each) for each in (source, *source.iterdir()) if each.is_dir())
    if orbax and checkpoint.step is not None:
        names = _files_below(source.parent, [source.name, _MANAGER_METADATA])
        return Plan(source.parent, names, source.name, "", orbax)
    entries = set(os.listdir(source))
    skipped = {".git", ".cache"}
    if read := weights_file(source):
        weights = {name for name in entries if name.endswith(_WEIGHTS)}
        skipped |= weights - {*_with_shards(read), ADAPTER_WEIGHTS}
        skipped |= {name for other in _OTHER_WEIGHTS for name in fnmatch.filter(entries, other)}
    return Plan(source, _files_below(source, sorted(entries - skipped)), "", "", orbax)


def _files_below(root: Path, entries: list[str]) -> list[str]:
    """List the files at or below these entries. Links are followed, and broken ones left out."""
    found = []
    for name in entries:
        if (root / name).is_dir():
            found += _files_below(root, [f"{name}/{each}" for each in os.listdir(root / name)])
        elif (root / name).is_file():
            found.append(name)
    return found


def _with_shards(file: Path) -> list[str]:
    return [file.name, *(shard_names(file) if is_index(file.name) else ())]
