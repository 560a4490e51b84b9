"""From the path that a user gives to the tree that they mean."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax_extract.checkpoints.files import hub
from jax_extract.checkpoints.files.adapters import ADAPTER_WEIGHTS
from jax_extract.checkpoints.files.addresses import Repository, address
from jax_extract.checkpoints.files.assumptions import Assumptions
from jax_extract.checkpoints.files.formats import open_file
from jax_extract.checkpoints.files.orbax_folder import is_orbax, open_orbax
from jax_extract.checkpoints.files.tree import CheckpointError, Tree
from jax_extract.files import PathLike, read_bytes

_SUFFIXES = (".index.json", ".safetensors", ".msgpack", ".npz", ".h5", ".keras")
_UNREAD = (".eqx", ".bin", ".pt", ".pth", ".pkl")
"""Opened only to say why they are not read."""

_STEP = re.compile(
    r"(.*[_-]|[a-z]*)(\d+)(?:\.(?:msgpack|safetensors|npz|keras|weights\.h5|h5))?", re.IGNORECASE
)
_UNFINISHED = re.compile(r"[.-]tmp([_-]\d+)?$")
_NO_STEP = re.compile(rf"{_UNFINISHED.pattern}|-of-|^\.|^events\.|^ocdbt\.")
FINISHED = "commit_success.txt"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """`location` is the file or folder that was read, and `step` its number within a run."""

    tree: Tree
    location: Path
    step: int | None = None
    assume: Assumptions = dataclasses.field(default_factory=Assumptions)

    @property
    def folder(self) -> Path:
        """Where a config or an adapter would be."""
        return self.location if self.location.is_dir() else self.location.parent


def open_checkpoint(
    path: PathLike, step: int | None = None, assume: Mapping[str, Any] | None = None
) -> Checkpoint:
    stated = Assumptions.of(assume)
    if isinstance(location := address(path), Repository):
        if step is not None:
            raise CheckpointError(f"{location} has no step {step}; it has no steps")
        return Checkpoint(*hub.open_repository(location), assume=stated)
    whole = not location.is_dir() or is_orbax(location) or _hub_file(location)
    steps = {} if whole else _steps(location)
    if step is not None and step not in steps:
        held = f"its steps are {', '.join(map(str, sorted(steps)))}" if steps else "it has no steps"
        raise CheckpointError(f"{location} has no step {step}; {held}")
    if steps:
        step = max(steps) if step is None else step
        location = steps[step]
    return Checkpoint(_open(location), location, step, stated)


def checkpoint_of(
    source: Mapping[str, Any], path: PathLike, step: int | None, assume: Mapping[str, Any] | None
) -> Checkpoint:
    """At the step and with the assumptions of a result's `source`, unless others are given.

    A path to the step itself needs no step.
    """
    assume = {**source.get("assume", {}), **(assume or {})}
    found, saved = open_checkpoint(path, step, assume), source.get("step")
    if step is None and found.step is not None and saved not in (None, found.step):
        return open_checkpoint(path, saved, assume)
    return found


def _open(location: Path) -> Tree:
    return _open_folder(location) if location.is_dir() else open_file(location)


def _steps(folder: Path) -> dict[int, Path]:
    """A run's finished steps. Shards such as `model-00001-of-00002` are not steps."""
    runs: dict[str, dict[int, Path]] = {}
    for entry in sorted(folder.iterdir()):
        if (match := _STEP.fullmatch(entry.name)) and not _NO_STEP.search(entry.name):
            runs.setdefault(match[1], {})[int(match[2])] = entry
    found = [_finished(folder, stem, steps) for stem, steps in runs.items()]
    if len(found) > 1:  # Logs and samples are numbered too.
        found = [steps for steps in found if any(map(_opens, reversed(steps.values())))]
    if len(found) > 1:
        names = ", ".join(steps[max(steps)].name for steps in found[:5])
        raise CheckpointError(f"{folder} holds several checkpoints ({names}); name one of them")
    return found[0] if found else {}


def _finished(folder: Path, stem: str, steps: dict[int, Path]) -> dict[int, Path]:
    """Where saves are marked as finished, those that are."""
    if (last := folder / f"{stem}LAST").is_file() and (text := read_bytes(last).strip()).isdigit():
        return {step: entry for step, entry in steps.items() if step <= int(text)}
    marked = {
        step: entry
        for step, entry in steps.items()
        if entry.is_dir() and ((entry / FINISHED).exists() or any(entry.glob(f"*/{FINISHED}")))
    }
    return marked or steps


def _opens(location: Path) -> bool:
    try:
        return bool(_open(location))
    except CheckpointError:
        return False


def _hub_file(folder: Path) -> Path | None:
    return next((folder / name for name in hub.WEIGHT_FILES if (folder / name).is_file()), None)


def _open_folder(folder: Path) -> Tree:
    if is_orbax(folder):
        return open_orbax(folder)
    if hub_file := _hub_file(folder):
        return open_file(hub_file)
    entries = sorted(entry for entry in folder.iterdir() if not _UNFINISHED.search(entry.name))
    if items := [entry for entry in entries if entry.is_dir() and is_orbax(entry)]:
        return {(item.name, *key): leaf for item in items for key, leaf in open_orbax(item).items()}
    entries = [entry for entry in entries if entry.is_file() and entry.name != ADAPTER_WEIGHTS]
    for suffix in _SUFFIXES + _UNREAD:
        files = [entry for entry in entries if entry.name.lower().endswith(suffix)]
        if len(files) == 1:
            return open_file(files[0])
        if files:
            names = ", ".join(file.name for file in files[:5])
            raise CheckpointError(f"{folder} holds several checkpoints ({names}); name one of them")
    if (folder / ADAPTER_WEIGHTS).is_file():
        raise CheckpointError(f"{folder} holds only an adapter; put its base model's files there")
    raise CheckpointError(f"{folder} holds no finished checkpoint")
