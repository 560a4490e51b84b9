"""From the path that a user gives to the tree that they mean."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax_extract.checkpoints.files import hub
from jax_extract.checkpoints.files.adapter_config import ADAPTER_CONFIG, lone_adapter
from jax_extract.checkpoints.files.adapters import ADAPTER_WEIGHTS, PICKLED_ADAPTER
from jax_extract.checkpoints.files.addresses import Repository, address
from jax_extract.checkpoints.files.assumptions import Assumptions
from jax_extract.checkpoints.files.formats import is_index, open_file
from jax_extract.checkpoints.files.metadata import resolved
from jax_extract.checkpoints.files.model_folder import (
    CONFIG,
    PICKLED_WEIGHTS,
    require_whole,
    weights_file,
)
from jax_extract.checkpoints.files.orbax_folder import is_orbax, open_orbax, user_metadata
from jax_extract.checkpoints.files.tree import CheckpointError, Contents, Tree
from jax_extract.disk.files import PathLike, read_bytes

_SUFFIXES = (".safetensors", ".msgpack", ".npz", ".h5", ".keras")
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
        contents, downloaded = hub.open_repository(location, stated)
        return Checkpoint(resolved(contents, stated), downloaded, assume=stated)
    whole = not location.is_dir() or is_orbax(location) or weights_file(location)
    steps = {} if whole else _steps(location)
    if step is not None and step not in steps:
        held = f"its steps are {', '.join(map(str, sorted(steps)))}" if steps else "it has no steps"
        raise CheckpointError(f"{location} has no step {step}; {held}")
    if steps:
        step = max(steps) if step is None else step
        location = steps[step]
    return Checkpoint(resolved(_open(location), stated), location, step, stated)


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


def _open(location: Path) -> Contents:
    if location.name == ADAPTER_WEIGHTS:
        raise lone_adapter(location, location.with_name(ADAPTER_CONFIG))
    require_whole(location.name)
    return _open_folder(location) if location.is_dir() else open_file(location)


def _steps(folder: Path) -> dict[int, Path]:
    """A run's finished steps. Shards such as `model-00001-of-00002` are not steps."""
    runs: dict[str, dict[int, Path]] = {}
    for entry in sorted(folder.iterdir()):
        match = _STEP.fullmatch(entry.name)
        if match and not _NO_STEP.search(entry.name) and _may_hold_weights(entry):
            runs.setdefault(match[1], {})[int(match[2])] = entry
    found = [_finished(folder, stem, steps) for stem, steps in runs.items()]
    if len(found) > 1:  # Logs and samples are numbered too.
        found = [steps for steps in found if any(map(_opens, reversed(steps.values())))]
    if len(found) > 1:
        names = ", ".join(steps[max(steps)].name for steps in found[:5])
        raise CheckpointError(f"{folder} holds several checkpoints ({names}); name one of them")
    return found[0] if found else {}


def _may_hold_weights(entry: Path) -> bool:
    """Tell a step, even a damaged one, from an empty folder or one of logs such as `version_0`."""
    if not entry.is_dir():
        return True
    if is_orbax(entry) or _orbax_items(entry) or (entry / CONFIG).is_file():
        return True
    names = [each.name.lower() for each in entry.iterdir()]
    return any(is_index(name) or name.endswith(_SUFFIXES + _UNREAD) for name in names)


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
        return bool(_open(location).tree)
    except CheckpointError:
        return False


def _entries(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if not _UNFINISHED.search(entry.name))


def _orbax_items(folder: Path) -> list[Path]:
    """Return the trees that Orbax saved side by side as one step."""
    return [entry for entry in _entries(folder) if entry.is_dir() and is_orbax(entry)]


def _open_folder(folder: Path) -> Contents:
    if is_orbax(folder):
        return open_orbax(folder)
    if file := weights_file(folder):
        return open_file(file)
    if items := _orbax_items(folder):
        tree: Tree = {}
        metadata = user_metadata(folder)
        for item in items:
            contents = open_orbax(item)
            tree |= {(item.name, *key): leaf for key, leaf in contents.tree.items()}
            metadata |= contents.metadata
        return Contents(tree, metadata)
    return open_file(_only_file(folder))


def _only_file(folder: Path) -> Path:
    """Return the one file that may hold the weights, in the best format that the folder has."""
    names = [entry.name for entry in _entries(folder) if entry.is_file()]
    has_adapter = ADAPTER_WEIGHTS in names or PICKLED_ADAPTER in names
    pickled = [name for name in PICKLED_WEIGHTS if name in names]
    others = [name for name in names if name not in (ADAPTER_WEIGHTS, *PICKLED_WEIGHTS)]
    readable = _first_kind(others, _SUFFIXES)
    if readable and pickled and CONFIG in names:
        raise CheckpointError(
            f"transformers would load {folder / pickled[0]}, and pickles are not read; if "
            f"{readable[0]} holds the same model, name that file"
        )
    # A trainer leaves pickles of its own state beside an adapter, and those are no base model.
    if has_adapter and not (readable or pickled):
        raise lone_adapter(folder, folder / ADAPTER_CONFIG)
    found = readable or pickled[:1] or _first_kind(others, _UNREAD)
    if not found:
        raise CheckpointError(f"{folder} holds no finished checkpoint")
    require_whole(found[0])
    if len(found) > 1:
        listed = ", ".join(found[:5])
        raise CheckpointError(f"{folder} holds several checkpoints ({listed}); name one of them")
    return folder / found[0]


def _first_kind(names: list[str], suffixes: tuple[str, ...]) -> list[str]:
    """Return the indexes among the names, or else those with the first suffix that any has."""
    kinds = [[name for name in names if is_index(name.lower())]]
    kinds += [[name for name in names if name.lower().endswith(suffix)] for suffix in suffixes]
    return next(filter(None, kinds), [])
