"""A folder for our output, in which nothing of anyone else's is ever replaced or removed."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from jax_extract.disk import staging

_HOUSEKEEPING = ("lost+found", "thumbs.db", "desktop.ini", "system volume information")
"""With hidden files, what systems put in a folder or on a volume that is empty to its user."""

_PROBE_BYTES = 2**16
"""Less than the smallest result, and more than a full disk finds room for."""


@dataclasses.dataclass(frozen=True)
class Destination:
    """Attributes:
    names: Files that the output always needs. The first is the one that readers look for.
    recognise: Lists the files of an earlier output in a folder, judged by their content.
    force: Whether an earlier output may be replaced.
    """

    folder: Path
    names: tuple[str, ...]
    recognise: Callable[[Path], list[str]]
    force: bool

    def require_unused(self, expected: Path | None = None) -> None:
        """Refuse a folder that holds anything but `expected`, and no earlier output: a
        likely slip."""
        if not self.replaceable() and self.folder.is_dir():
            for entry in self.folder.iterdir():
                harmless = entry.name.startswith(".") or entry.name.lower() in _HOUSEKEEPING
                if not (harmless or (expected and expected.is_relative_to(entry))):
                    raise self._foreign(entry.name)

    def rehearse(self) -> None:
        """Find out, before any long work, whether the output can be written."""
        self.replaceable()
        with self._scratch() as scratch:
            (scratch / "probe").write_bytes(bytes(_PROBE_BYTES))

    def replaceable(self) -> list[str]:
        """The files of the earlier output. Raises if it must stay, or others are in the way."""
        try:
            self.folder.stat()
        except FileNotFoundError:
            return []
        except OSError as error:
            raise self._unwritable(error) from error
        if not self.folder.is_dir():
            raise self._foreign("")
        staging.clear_abandoned(self.folder)
        own = self.recognise(self.folder)
        self._require_room(self.names, own)
        if own and not self.force:
            raise FileExistsError(
                f"{self.folder} exists; choose another, or replace it with force (--force)"
            )
        return own

    @contextlib.contextmanager
    def writing(
        self, done: Callable[[], bool] = lambda: False, confirm: Callable[[], None] = lambda: None
    ) -> Iterator[Path]:
        """Yield a path at which to build a folder, whose files then move to the destination.

        `confirm` is called once they are there, to read them back. An error from it, an
        interruption or a full disk leaves everything as it was. If `done()` before the move,
        another process has written the same output, and that stays.
        """
        with self._scratch() as scratch:
            yield scratch / "new"
            with staging.turn(scratch):
                if not done():
                    own = self.replaceable()
                    self._require_room(tuple(staging.files_in(scratch / "new")), own)
                    staging.swap(scratch, own, last=self.names[0])
                    confirm()

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[Path]:
        """A scratch folder inside the destination. Folders made for it go if they stay empty."""
        folder = Path(os.path.realpath(self.folder))
        missing = list(itertools.takewhile(_is_missing, (folder, *folder.parents)))
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with staging.scratch_in(folder) as scratch:
                yield scratch
        except OSError as error:
            if error.errno is None:
                raise
            raise self._unwritable(error) from error
        finally:
            for made in missing:
                with contextlib.suppress(OSError):
                    made.rmdir()

    def _require_room(self, names: tuple[str, ...], own: list[str]) -> None:
        for name in set(names) - set(own):
            if os.path.lexists(self.folder / name):
                raise self._foreign(name)
            for parent in Path(name).parents[:-1]:
                path = self.folder / parent
                if path.is_symlink() or (path.exists() and not path.is_dir()):
                    raise self._foreign(str(parent))

    def _foreign(self, name: str) -> FileExistsError:
        return FileExistsError(
            f"{self.folder / name} was not written by jax-extract, or has changed since; "
            "choose another folder, or move it away"
        )

    def _unwritable(self, error: OSError) -> OSError:
        described = type(error)(f"cannot write {self.folder}: {error.strerror}")
        described.errno = error.errno
        return described


def _is_missing(path: Path) -> bool:
    return not os.path.lexists(path)
