"""Putting several files into a folder, all or none.

The folder itself is never replaced: it may be a mount point, or someone's working directory.
Files are built in a scratch folder inside it, and then renamed into place. A scratch folder holds

    note    says that it is ours, and what is being moved
    lock    held while its writer lives
    new/    the files to put in place
    old/    the files that they replace; it exists only while files are being moved
"""

import contextlib
import hashlib
import json
import os
import random
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from jax_extract.disk import files

_PREFIX = ".jax-extract-"
_NOTE = "jax-extract was writing here, and removes this folder when it next does.\n"
_WAIT_SECONDS = 300.0  # For another writer's renames and read-back, which take seconds.


def files_in(folder: Path) -> list[str]:
    """Lists the files at any depth in a folder, by their relative names."""
    found = (path for path in folder.rglob("*") if path.is_file())
    return sorted(path.relative_to(folder).as_posix() for path in found)


def is_plain(path: Path) -> bool:
    """Whether this is a file such as we write: no link, pipe or folder."""
    return path.is_file() and not path.is_symlink()


def digest(path: Path) -> str | None:
    """Returns the SHA-256 of a plain file, and None for anything else."""
    if not is_plain(path):
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """Yields a scratch folder that is removed afterwards, or by the next `clear_abandoned`."""
    scratch = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=folder))
    try:
        with filelock.FileLock(scratch / "lock"):
            (scratch / "note").write_bytes(_NOTE.encode())
            yield scratch
    finally:
        _discard(scratch)


def clear_abandoned(folder: Path) -> None:
    """Undoes and removes what killed writers left in a folder."""
    for scratch in _scratches(folder):
        if not _is_live(scratch):
            _discard(scratch)


@contextlib.contextmanager
def turn(scratch: Path) -> Iterator[None]:
    """Waits until no other writer is moving files in the folder. An error inside undoes `swap`.

    A writer claims its turn by making its `old` folder. If it then sees another claim, it steps
    back for a random time. No lock file is therefore left in the user's folder.
    """
    deadline = time.monotonic() + _WAIT_SECONDS
    while True:
        (scratch / "old").mkdir()
        others = (each for each in _scratches(scratch.parent) if each != scratch)
        if not any((each / "old").exists() and _is_live(each) for each in others):
            break
        (scratch / "old").rmdir()
        if time.monotonic() > deadline:
            raise TimeoutError(f"another program is writing {scratch.parent}")
        time.sleep(random.SystemRandom().uniform(0.01, 0.1))
    yield
    (scratch / "old").rename(scratch / "replaced")


def swap(scratch: Path, incoming: dict[str, str | None], outgoing: list[str], last: str) -> None:
    """Moves the old files out of the folder, and the new ones in.

    Args:
        scratch: The scratch folder, whose turn it is.
        incoming: The `digest` of each file in its `new` folder.
        outgoing: The files to replace.
        last: The file that readers look for. It leaves first and arrives last, so that no reader
            sees a mixture.
    """
    new = scratch / "new"
    with (scratch / "note").open("a", encoding="utf-8") as note:
        json.dump(incoming, note)
    for path in (scratch / "note", *(new / name for name in incoming)):
        with path.open("r+b") as file:  # Windows syncs only a handle that can write.
            os.fsync(file.fileno())
    for name in sorted(outgoing, key=lambda name: name != last):
        _move(scratch.parent, scratch / "old", name)
    for name in sorted(incoming, key=lambda name: name == last):
        _move(new, scratch.parent, name)


def _move(source: Path, target: Path, name: str) -> None:
    """Renames a file without replacing any, and removes the subfolders that this empties."""
    if os.path.lexists(target / name):
        raise FileExistsError(f"{target / name} is in the way")
    (target / name).parent.mkdir(parents=True, exist_ok=True)
    (source / name).rename(target / name)
    _prune(source, name)


def _prune(folder: Path, name: str) -> None:
    """Removes the subfolders on the way to `name` that are empty."""
    for parent in Path(name).parents[:-1]:
        with contextlib.suppress(OSError):
            (folder / parent).rmdir()


def _discard(scratch: Path) -> None:
    """Removes a scratch folder, after undoing a swap that did not finish."""
    folder = scratch.parent
    new, old = scratch / "new", scratch / "old"
    if old.is_dir():
        try:
            incoming = json.loads((scratch / "note").read_text("utf-8").removeprefix(_NOTE))
        except ValueError:  # The plan was not whole yet, so nothing had moved.
            incoming = {}
        for name, expected in incoming.items():
            if not (new / name).exists() and digest(folder / name) == expected:
                _move(folder, new, name)
            _prune(folder, name)  # Its subfolders are made before it moves.
        for name in files_in(old):
            if not os.path.lexists(folder / name):
                _move(old, folder, name)
    # The note goes last, so that a removal which is cut short is taken up again.
    for part in (old, new, scratch / "replaced", scratch):
        shutil.rmtree(part, ignore_errors=True)


def _scratches(folder: Path) -> Iterator[Path]:
    """Yields the scratch folders in a folder that bear our note."""
    for scratch in folder.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError, ValueError):
            note = files.read_bytes(scratch / "note")
            if note.startswith(_NOTE.encode()) and not scratch.is_symlink():
                yield scratch


def _is_live(scratch: Path) -> bool:
    """Whether the writer of a scratch folder is still running."""
    try:
        with filelock.FileLock(scratch / "lock", timeout=0):
            return False
    except OSError:  # Held, or another user's.
        return True
