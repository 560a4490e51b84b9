"""The one way to write an output folder. Nothing of anyone else's in it is replaced or removed.

Each output comes with a manifest: a JSON file with the SHA-256 of each of its files. A file is ours
to replace only while it still has that checksum. Each kind of output has its own name for the
manifest, so that one kind never replaces another.

    place = Destination(folder, ("table.csv",), manifest=".table-files.json", force=True)
    with place.writing() as new:
        new.mkdir()
        (new / "table.csv").write_text(...)
"""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec

from jax_extract.disk import files, staging

# With hidden files, this is what systems put in a folder that is empty to its user.
_HOUSEKEEPING = ("lost+found", "thumbs.db", "desktop.ini", "system volume information")
_PROBE_BYTES = 2**16  # Less than the smallest result, and more than a full disk finds room for.


class _Manifest(msgspec.Struct, omit_defaults=True):
    written_by: str
    sha256: dict[str, str | None]
    content: str | None = None  # See `Destination.writing`.


@dataclasses.dataclass(frozen=True)
class Destination:
    """A folder for one kind of output.

    Attributes:
        names: Files that the output always needs. The first is the one that readers look for.
        recognise: Lists the files of an earlier output that has no manifest, by their content.
        force: Whether an earlier output may be replaced.
        manifest: The manifest's file name. One file that states its own format needs none.
    """

    folder: Path
    names: tuple[str, ...]
    recognise: Callable[[Path], list[str]] = lambda folder: []
    force: bool = False
    manifest: str | None = None

    def require_unused(self, expected: Path | None = None) -> None:
        """Refuses a folder that holds no earlier output and other things, which is a likely slip.

        Args:
            expected: A path in the folder that does not count, such as the run's journal.
        """
        if not self.replaceable() and self.folder.is_dir():
            for entry in self.folder.iterdir():
                harmless = entry.name.startswith(".") or entry.name.lower() in _HOUSEKEEPING
                if not (harmless or (expected and expected.is_relative_to(entry))):
                    raise self._foreign(entry.name)

    def rehearse(self) -> None:
        """Finds out, before any long work, whether the output can be written."""
        self.replaceable()
        with self._scratch() as scratch:
            (scratch / "probe").write_bytes(bytes(_PROBE_BYTES))

    def replaceable(self) -> list[str]:
        """Returns the earlier output's files. Raises if it must stay, or others are in the way."""
        if os.path.lexists(self.folder) and not self.folder.is_dir():
            raise self._foreign("")
        staging.clear_abandoned(self.folder)
        own = self._own_files()
        self._require_room(self.names, own)
        if own and not self.force:
            raise FileExistsError(
                f"{self.folder} exists; choose another, or replace it with force (--force)"
            )
        return own

    def taken(self, names: Iterable[str]) -> list[str]:
        """Returns those of these names that someone else's files have in the folder."""
        others = set(names) - set(self._own_files())
        return sorted(name for name in others if os.path.lexists(self.folder / name))

    @contextlib.contextmanager
    def writing(
        self, confirm: Callable[[], None] = lambda: None, content: str | None = None
    ) -> Iterator[Path]:
        """Yields a path at which to build a folder, whose files then move to the destination.

        An error, an interruption or a full disk leaves everything as it was.

        Args:
            confirm: Reads the files back once they are in place, and raises if they are wrong.
            content: A checksum of the output, if other processes may be writing the same one.
                The first to finish then writes it for all.
        """
        with self._scratch() as scratch:
            new = scratch / "new"
            yield new
            digests = {name: staging.digest(new / name) for name in staging.files_in(new)}
            if self.manifest:
                manifest = _Manifest("jax-extract", digests, content)
                (new / self.manifest).write_bytes(msgspec.json.encode(manifest))
                digests[self.manifest] = staging.digest(new / self.manifest)
            with staging.turn(scratch):
                earlier = self._read_manifest()
                if not (content and earlier and earlier.content == content):
                    own = self.replaceable()
                    self._require_room(digests, own)
                    staging.swap(scratch, digests, own, last=self.names[0])
                    confirm()

    def _own_files(self) -> list[str]:
        """Returns the files of the earlier output that are still as we wrote them."""
        own = set(self.recognise(self.folder))
        if manifest := self._read_manifest():
            own.add(str(self.manifest))
            for name, digest in manifest.sha256.items():
                path = self.folder / name
                if digest and staging.digest(path) == digest and files.is_inside(path, self.folder):
                    own.add(name)
        return sorted(name for name in own if staging.is_plain(self.folder / name))

    def _read_manifest(self) -> _Manifest | None:
        if self.manifest:
            with contextlib.suppress(ValueError, OSError):
                found = msgspec.convert(files.read_json(self.folder / self.manifest), _Manifest)
                return found if found.written_by.startswith("jax-extract") else None
        return None

    def _require_room(self, names: Iterable[str], own: list[str]) -> None:
        for name in set(names) - set(own):
            if os.path.lexists(self.folder / name):
                raise self._foreign(name)
            for parent in Path(name).parents[:-1]:
                path = self.folder / parent
                if path.is_symlink() or path.is_file():
                    raise self._foreign(str(parent))

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[Path]:
        """Yields a scratch folder in the destination. Folders made for it go if they stay empty."""
        folder = Path(os.path.realpath(self.folder))
        missing = [each for each in (folder, *folder.parents) if not os.path.lexists(each)]
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with staging.scratch_in(folder) as scratch:
                yield scratch
        except OSError as error:
            if error.errno is None:
                raise
            # The system's own message would name a scratch file that the user never saw.
            reworded = type(error)(f"cannot write {self.folder}: {error.strerror}")
            reworded.errno = error.errno
            raise reworded from error
        finally:
            for made in missing:
                with contextlib.suppress(OSError):
                    made.rmdir()

    def _foreign(self, name: str) -> FileExistsError:
        return FileExistsError(
            f"{self.folder / name} was not written by jax-extract, or has changed since; "
            "choose another folder, or move it away"
        )
