"""From the path that a user gives to the tree that they mean."""

import dataclasses
import os
import re
from pathlib import Path

from jax_extract.checkpoints import hub
from jax_extract.checkpoints.formats import open_file
from jax_extract.checkpoints.orbax_folder import is_orbax, open_orbax
from jax_extract.checkpoints.tree import CheckpointError, Tree
from jax_extract.files import PathLike, absolute

_SUFFIXES = (".index.json", ".safetensors", ".msgpack", ".npz", ".bin", ".pt", ".pkl")
_STEP = re.compile(r"(?:.*[_-]|[A-Za-z]*)(\d+)(?:\.(?:msgpack|safetensors|npz))?")
_UNFINISHED = ".orbax-checkpoint-tmp"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """`location` is the file or folder that was read, and `step` its number within a run."""

    tree: Tree
    location: Path
    step: int | None = None

    @property
    def config(self) -> Path:
        """Where a Hugging Face config would be."""
        return (self.location if self.location.is_dir() else self.location.parent) / "config.json"


def open_checkpoint(path: PathLike, step: int | None = None) -> Checkpoint:
    name = os.fspath(path)
    if name.startswith("hf:"):
        if step is not None:
            raise CheckpointError(f"{name} has no step {step}; it has no steps")
        return Checkpoint(*hub.open_repository(name[3:]))
    location = absolute(path)
    if not location.exists():
        raise CheckpointError(f"{location} does not exist")
    whole = not location.is_dir() or is_orbax(location) or _hub_file(location)
    steps = {} if whole else _steps(location)
    if step is not None and step not in steps:
        held = f"its steps are {', '.join(map(str, sorted(steps)))}" if steps else "it has no steps"
        raise CheckpointError(f"{location} has no step {step}; {held}")
    if steps:
        step = max(steps) if step is None else step
        location = steps[step]
    return Checkpoint(
        _open_folder(location) if location.is_dir() else open_file(location), location, step
    )


def _steps(folder: Path) -> dict[int, Path]:
    """A run's finished steps. Shards such as `model-00001-of-00002` are not steps."""
    matches = ((_STEP.fullmatch(entry.name), entry) for entry in sorted(folder.iterdir()))
    return {
        int(match[1]): entry
        for match, entry in matches
        if match and not re.search(rf"{_UNFINISHED}|-of-|^\.|^events\.|^ocdbt\.", entry.name)
    }


def _hub_file(folder: Path) -> Path | None:
    return next((folder / name for name in hub.WEIGHT_FILES if (folder / name).is_file()), None)


def _open_folder(folder: Path) -> Tree:
    if is_orbax(folder):
        return open_orbax(folder)
    if hub_file := _hub_file(folder):
        return open_file(hub_file)
    entries = sorted(entry for entry in folder.iterdir() if _UNFINISHED not in entry.name)
    if items := [entry for entry in entries if entry.is_dir() and is_orbax(entry)]:
        return {(item.name, *key): leaf for item in items for key, leaf in open_orbax(item).items()}
    for suffix in _SUFFIXES:
        files = [entry for entry in entries if entry.name.endswith(suffix) and entry.is_file()]
        if len(files) == 1:
            return open_file(files[0])
        if files:
            names = ", ".join(file.name for file in files[:5])
            raise CheckpointError(f"{folder} holds several checkpoints ({names}); name one of them")
    raise CheckpointError(f"{folder} holds no finished checkpoint")
