"""Reading JSON as people save it, and writing a folder whole or not at all."""

import contextlib
import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]


def absolute(path: PathLike) -> Path:
    """Expand `~` and anchor a relative path. Links stay: a hub's cache names files through them."""
    if not os.fspath(path):
        raise ValueError("the path is empty")
    return Path(os.path.abspath(os.path.expanduser(path)))


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object, in UTF-8, UTF-16 or a Windows code page."""
    data = path.read_bytes()
    try:
        try:
            found = json.loads(data)
        except UnicodeDecodeError:
            found = json.loads(data.decode("latin-1"))
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(found, dict):
        raise ValueError(f"{path} should hold a JSON object, not a {type(found).__name__}")
    return found


def to_json(value: Any) -> str:
    """Strict JSON, in which a number that is not finite becomes null."""

    def strict(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: strict(entry) for key, entry in item.items()}
        if isinstance(item, list | tuple):
            return [strict(entry) for entry in item]
        item = item.item() if hasattr(item, "item") else item
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(strict(value), indent=2) + "\n"


def require_free(folder: Path, force: bool, marker: str) -> None:
    """Refuse a destination that holds anything, unless `force` and it has our file `marker`."""
    parent = next(each for each in folder.parents if each.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise ValueError(f"cannot write {folder}: {parent} is not a writable folder")
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    if not (folder / marker).is_file():
        raise FileExistsError(f"{folder} exists and was not written by jax-extract; choose another")
    if not force:
        raise FileExistsError(
            f"{folder} exists; choose another, or replace it with force (--force)"
        )


@contextlib.contextmanager
def staged(folder: Path, keep: bool = False) -> Iterator[Path]:
    """Yield a path at which to build a folder, which then takes the place of `folder`.

    An interruption or a full disk leaves `folder` as it was. With `keep`, entries of the old
    folder that the new one lacks are carried over.
    """
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{folder.name[:40]}.", dir=folder.parent))
    new, old = scratch / "new", scratch / "old"
    try:
        yield new
        if keep and folder.exists():
            present = {entry.name for entry in new.iterdir()}

            def replaced(at: str, _: list[str]) -> set[str]:
                return present if Path(at) == folder else set()

            shutil.copytree(folder, new, symlinks=True, ignore=replaced, dirs_exist_ok=True)
        for file in new.rglob("*"):
            if file.is_file() and not file.is_symlink():
                with file.open("rb") as handle:
                    os.fsync(handle.fileno())
        if folder.exists():
            folder.rename(old)
        new.rename(folder)
    finally:
        if old.exists() and not folder.exists():
            old.rename(folder)
        shutil.rmtree(scratch, ignore_errors=True)
