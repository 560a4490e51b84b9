"""From the path that a user gives to the tree that they mean."""

import dataclasses
import os
import re
from pathlib import Path

from jax_extract.checkpoints.formats import open_file
from jax_extract.checkpoints.orbax_folder import is_orbax, open_orbax
from jax_extract.checkpoints.tree import CheckpointError, Tree
from jax_extract.files import PathLike, absolute

_HUB_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "flax_model.msgpack",
    "flax_model.msgpack.index.json",
)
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
    location = _download(name[3:]) if name.startswith("hf:") else absolute(path)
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
    return next((folder / name for name in _HUB_FILES if (folder / name).is_file()), None)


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


def _download(repository: str) -> Path:
    try:
        import huggingface_hub
    except ImportError:
        raise CheckpointError("hf: paths need huggingface_hub; install the `hf` extra") from None
    try:
        for weights in ("model*.safetensors*", "flax_model*.msgpack*"):
            patterns = ["config.json", weights]
            folder = Path(huggingface_hub.snapshot_download(repository, allow_patterns=patterns))
            if _hub_file(folder):
                return folder
    except Exception as error:  # The hub's client raises its HTTP library's errors too.
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise CheckpointError(f"could not download hf:{repository} ({reason})") from error
    raise CheckpointError(
        f"hf:{repository} has no safetensors or Flax weights; pickles are not read"
    )
