"""From the path that a user gives to the arrays that they mean.

The path is a file, the folder of one model, the folder of a training run with numbered steps, or
a model on the Hugging Face hub. `open_checkpoint` is the way into this package.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jax_extract.checkpoints.files import addresses, formats, hub, model_folder, names
from jax_extract.checkpoints.files.assumptions import Assumptions
from jax_extract.checkpoints.files.orbax_folder import is_orbax, open_orbax, user_metadata
from jax_extract.checkpoints.files.tree import CheckpointError, Contents, Tree
from jax_extract.disk.files import PathLike, read_bytes

FINISHED = "commit_success.txt"  # On some file systems, Orbax marks a finished save with this.

# A step's name: that of its run, its number, and perhaps an extension.
_STEP = re.compile(r"(?i)(.*[_-]|[a-z]*)(\d+)(\.(msgpack|safetensors|npz|keras|(weights\.)?h5))?")
_UNFINISHED = re.compile(r"[.-]tmp([_-]\d+)?$")
_NO_STEP = re.compile(r"-of-|^\.|^events\.|^ocdbt\.")  # Shards, hidden files, logs, Orbax's data.


class Checkpoint(NamedTuple):
    """An open checkpoint.

    Attributes:
        tree: Its arrays, under their plain names.
        location: The file or folder that was read.
        step: Its number, if it was chosen from a run's folder.
        assume: What the user stated about it.
    """

    tree: Tree
    location: Path
    step: int | None
    assume: Assumptions

    @property
    def folder(self) -> Path:
        """The folder in which a config or an adapter would be."""
        return self.location if self.location.is_dir() else self.location.parent


def open_checkpoint(
    path: PathLike, step: int | None = None, assume: Mapping[str, Any] | None = None
) -> Checkpoint:
    """Opens a checkpoint. Of a run's steps, it takes the last finished one unless `step` is given.

    Raises:
        CheckpointError: If the path holds no checkpoint, several, or one that cannot be read.
    """
    stated = Assumptions.of(assume)
    location = addresses.address(path)
    steps = _steps(location) if isinstance(location, Path) else {}
    if step is not None and step not in steps:
        held = f"its steps are {', '.join(map(str, sorted(steps)))}" if steps else "it has no steps"
        raise CheckpointError(f"{location} has no step {step}; {held}")
    if steps:
        step = max(steps) if step is None else step
        location = steps[step]
    if isinstance(location, Path):
        contents = _open(location)
    else:
        contents, location = hub.open_repository(location, stated)
    return Checkpoint(names.plain_tree(contents, stated), location, step, stated)


def checkpoint_of(
    source: Mapping[str, Any], path: PathLike, step: int | None, assume: Mapping[str, Any] | None
) -> Checkpoint:
    """Opens a checkpoint at the step, and with the assumptions, that a result's `source` records.

    A `step` or an assumption that is given overrules those, and so does a path to one step.
    """
    assume = {**source.get("assume", {}), **(assume or {})}
    found = open_checkpoint(path, step, assume)
    if step is None and found.step is not None and source.get("step") not in (None, found.step):
        return open_checkpoint(path, source["step"], assume)
    return found


def _open(location: Path) -> Contents:
    """Returns the contents of a file, or of a folder that holds one model."""
    if location.name == model_folder.ADAPTER_WEIGHTS:
        raise model_folder.lone_adapter(location, location.with_name(model_folder.ADAPTER_CONFIG))
    model_folder.require_whole(location.name)
    if not location.is_dir():
        return formats.open_file(location)
    if is_orbax(location):
        return open_orbax(location)
    if file := model_folder.weights_file(location):
        return formats.open_file(file)
    # Orbax may save several trees side by side as one step, such as `params` and `opt_state`.
    if items := list(filter(is_orbax, _entries(location))):
        tree: Tree = {}
        entries = user_metadata(location)
        for item in items:
            contents = open_orbax(item)
            tree |= {(item.name, *key): leaf for key, leaf in contents.tree.items()}
            entries |= contents.metadata
        return Contents(tree, entries)
    files = [entry.name for entry in _entries(location) if entry.is_file()]
    return formats.open_file(model_folder.only_file(location, files))


def _steps(folder: Path) -> dict[int, Path]:
    """Returns the finished steps of the run in a folder. There are none if it is no run's."""
    if not folder.is_dir() or is_orbax(folder) or model_folder.weights_file(folder):
        return {}
    by_name: dict[str, dict[int, Path]] = {}
    for entry in _entries(folder):
        match = _STEP.fullmatch(entry.name)
        if match and not _NO_STEP.search(entry.name) and _may_hold_weights(entry):
            by_name.setdefault(match[1], {})[int(match[2])] = entry
    runs = [_finished(steps, folder / f"{name}LAST") for name, steps in by_name.items()]
    if len(runs) > 1:  # Logs and samples are numbered too.
        runs = [steps for steps in runs if any(map(_has_arrays, reversed(steps.values())))]
        model_folder.require_one(folder, [steps[max(steps)].name for steps in runs])
    return runs[0] if runs else {}


def _may_hold_weights(entry: Path) -> bool:
    """Whether this is a step, even a damaged one, and not an empty folder or one of logs."""
    if not entry.is_dir() or any(map(is_orbax, [entry, *_entries(entry)])):
        return True
    files = [each.name for each in entry.iterdir()]
    suffixes = model_folder.SUFFIXES + model_folder.UNREAD_SUFFIXES
    return model_folder.CONFIG in files or bool(model_folder.in_best_format(files, suffixes))


def _finished(steps: dict[int, Path], last: Path) -> dict[int, Path]:
    """Returns the steps that are marked as finished, or all of them if the run marks none.

    Args:
        last: The file in which big_vision keeps the number of its last finished step.
    """
    if last.is_file() and (number := read_bytes(last).strip()).isdigit():
        return {step: entry for step, entry in steps.items() if step <= int(number)}

    def is_marked(entry: Path) -> bool:
        return (entry / FINISHED).exists() or any(entry.glob(f"*/{FINISHED}"))

    return {step: entry for step, entry in steps.items() if is_marked(entry)} or steps


def _has_arrays(location: Path) -> bool:
    try:
        return bool(_open(location).tree)
    except CheckpointError:
        return False


def _entries(folder: Path) -> list[Path]:
    """Returns what a folder holds, without the saves that are still being written."""
    return sorted(entry for entry in folder.iterdir() if not _UNFINISHED.search(entry.name))
