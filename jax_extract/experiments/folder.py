"""The tables and plots beside a sweep's log, which never replace a file of anyone else's."""

import os
from pathlib import Path

import matplotlib

from jax_extract.disk import staging
from jax_extract.disk.destination import Destination
from jax_extract.experiments import plots, tables
from jax_extract.experiments.combinations import Combination

_MANIFEST = ".sweep-files.json"
_DOTS_AN_INCH = 200  # Sharp in print.


def destination(folder: Path) -> Destination:
    """Returns the place for the tables and plots."""
    return Destination(folder, (_MANIFEST,), _signed_plots, force=True, manifest=_MANIFEST)


def write(found: list[Combination], across: str | None, place: Destination) -> list[str]:
    """Writes the tables and plots, and returns the names that others' files already have."""
    with place.writing() as new:
        new.mkdir()
        (new / "summary.csv").write_text(tables.as_csv(found), "utf-8")
        (new / "summary.md").write_text(tables.as_markdown(found), "utf-8")
        for name, figure in plots.draw(found, across).items():
            figure.savefig(new / f"{name}.png", dpi=_DOTS_AN_INCH)
            figure.savefig(new / f"{name}.svg", metadata={"Date": None})
            with matplotlib.rc_context({"pdf.fonttype": 42}):  # Journals refuse Type 3 fonts.
                figure.savefig(new / f"{name}.pdf", metadata={"CreationDate": None})
        taken = place.taken(os.listdir(new))
        for name in taken:
            (new / name).unlink()
    return taken


def _signed_plots(folder: Path) -> list[str]:
    """Returns the two plots that release 0.2.0 signed, and left out of the manifest."""
    present = [name for name in ("success.png", "error.png") if staging.is_plain(folder / name)]
    return [name for name in present if b"\0jax-extract sweep" in (folder / name).read_bytes()]
