"""Paths as people type them, and text and JSON as people save them."""

import json
import os
import stat
from pathlib import Path
from typing import Any, TypeAlias

import filelock

PathLike: TypeAlias = str | os.PathLike[str]

_LARGEST_TEXT = 2**28  # Above the largest honest file, the log of a sweep of a million trials.
_DEEPEST_JSON = 100  # Keras models nest under 50 levels. Far more exhausts Python's stack.


def absolute(path: PathLike) -> Path:
    """Expands `~` and anchors a relative path. Links stay: a hub's cache names files by them."""
    if not os.fspath(path):
        raise ValueError("the path is empty")
    return Path(os.path.abspath(os.path.expanduser(path)))


def is_inside(path: Path, folder: Path) -> bool:
    """Whether `path` is `folder` or lies below it, once links are followed."""
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def require_regular(path: Path) -> int:
    """Returns the size of a file, and refuses a pipe or a device, whose reading may never end."""
    found = path.stat()
    if not stat.S_ISREG(found.st_mode):
        raise ValueError(f"{path} is not a regular file")
    return found.st_size


def lock_beside(path: Path) -> filelock.AcquireReturnProxy:
    """Takes the lock of the one writer of `path`, and returns a context that releases it."""
    lock = path.with_name(f".{path.name}.lock")
    # Taking a lock empties its file, so one with any content is not ours to take.
    if lock.is_symlink() or (lock.exists() and require_regular(lock)):
        raise FileExistsError(f"{lock} was not written by jax-extract; move it away")
    try:
        return filelock.FileLock(lock).acquire(timeout=0)
    except filelock.Timeout:
        raise ValueError(f"another run is writing {path}") from None


def read_bytes(path: Path) -> bytes:
    """Reads a file that should hold text, unless it is absurdly large."""
    if require_regular(path) > _LARGEST_TEXT:
        raise ValueError(f"{path} is over {_LARGEST_TEXT // 2**20} MiB, too large for its kind")
    return path.read_bytes()


def read_json(path: Path) -> dict[str, Any]:
    """Reads a JSON object, in UTF-8 or UTF-16."""
    return parse_json(read_bytes(path), path)


def parse_json(data: bytes | str, path: Path) -> dict[str, Any]:
    """Returns the JSON object in `data`. Messages name the file that it came from."""
    try:
        found = json.loads(data)
        _require_shallow(found, _DEEPEST_JSON)
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply: over {_DEEPEST_JSON} levels") from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(found, dict):
        raise ValueError(f"{path} should hold a JSON object, not a {type(found).__name__}")
    return found


def _require_shallow(value: Any, levels: int) -> None:
    """Raises `RecursionError` if a JSON value has more levels of objects and lists than this."""
    if isinstance(value, dict | list):
        if not levels:
            raise RecursionError
        for child in value.values() if isinstance(value, dict) else value:
            _require_shallow(child, levels - 1)


def to_json(value: Any) -> str:
    """Returns strict JSON, in which an array is a list and a number that is not finite is null."""
    lenient = json.dumps(value, default=lambda array: array.tolist())
    return json.dumps(json.loads(lenient, parse_constant=lambda _: None), indent=2) + "\n"
