"""The tables and plots beside a sweep's log, which never replace a file of anyone else's."""

import contextlib
import os
from pathlib import Path

from jax_extract.disk import files, staging
from jax_extract.disk.destination import Destination
from jax_extract.experiments import cells, plots

_MANIFEST = ".sweep-files.json"
_SIGNED = ("success.png", "error.png")
"""These are known by a signature inside them, and all others by their checksums."""

_SIGNATURE = "jax-extract sweep"
_DOTS_AN_INCH = 200


def destination(log: Path) -> Destination:
    """Gives the place for the tables and plots of this log."""
    return Destination(log.parent, (_MANIFEST,), _recognise, force=True)


def write(found: list[cells.Cell], across: str | None, place: Destination) -> list[str]:
    """Returns the names that were not written, since a file that is not ours has them."""
    with place.writing() as new:
        new.mkdir()
        (new / "summary.csv").write_text(cells.as_csv(found), "utf-8")
        (new / "summary.md").write_text(cells.as_markdown(found), "utf-8")
        for name, figure in plots.draw(found, across).items():
            figure.savefig(
                new / f"{name}.png", dpi=_DOTS_AN_INCH, metadata={"Software": _SIGNATURE}
            )
            figure.savefig(new / f"{name}.svg", metadata={"Date": None})
        others = set(staging.files_in(new)) - set(_recognise(place.folder))
        taken = sorted(name for name in others if os.path.lexists(place.folder / name))
        for name in taken:
            (new / name).unlink()
        digests = {n: staging.digest(new / n) for n in staging.files_in(new) if n not in _SIGNED}
        (new / _MANIFEST).write_text(files.to_json({"written_by": _SIGNATURE, "sha256": digests}))
    return taken


def _recognise(folder: Path) -> list[str]:
    return [name for name in _SIGNED if _is_signed(folder / name)] + _unchanged(folder)


def _is_signed(path: Path) -> bool:
    if not staging.is_plain(path):
        return False
    with path.open("rb") as file:
        return f"Software\0{_SIGNATURE}".encode() in file.read(256)


def _unchanged(folder: Path) -> list[str]:
    """The manifest, and the files in it that are still as we wrote them."""
    with contextlib.suppress(ValueError, OSError):
        manifest = files.read_json(folder / _MANIFEST)
        listed = manifest.get("sha256")
        if manifest.get("written_by") == _SIGNATURE and isinstance(listed, dict):
            present = [name for name in os.listdir(folder) if listed.get(name)]
            own = [name for name in present if staging.digest(folder / name) == listed[name]]
            return own + [_MANIFEST] * staging.is_plain(folder / _MANIFEST)
    return []
