"""Success and error plots of a sweep."""

import collections
import struct
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from jax_extract import staging
from jax_extract.destination import Destination
from jax_extract.experiments.log import SETTINGS
from jax_extract.status import Status

_NUMERIC = ("noise", "heads", "width")
_NAMES = ("success.png", "error.png")
_INCHES, _DOTS_AN_INCH = (7.5, 4), 130
_SIGNATURE = "jax-extract sweep"


def destination(log: Path) -> Destination:
    """Where the plots of a log go. Call this before the log is started."""
    size = struct.pack(">II", *(round(inches * _DOTS_AN_INCH) for inches in _INCHES))
    resumed = log.exists() and log.stat().st_size > 0

    def is_ours(path: Path) -> bool:
        with path.open("rb") as file:
            head = file.read(256)
        # Release 0.1.0 left its plots unsigned: they are known by their size, beside their log.
        unsigned = resumed and head[16:24] == size and b"Software\0Matplotlib" in head
        return unsigned or f"Software\0{_SIGNATURE}".encode() in head

    def recognise(folder: Path) -> list[str]:
        return [n for n in _NAMES if staging.is_plain(folder / n) and is_ours(folder / n)]

    return Destination(log.parent, _NAMES, recognise, force=True)


def draw(rows: list[dict[str, Any]], place: Destination) -> None:
    with place.writing() as new:
        new.mkdir()
        _draw(rows, new)


def _draw(rows: list[dict[str, Any]], folder: Path) -> None:
    """Plot against the numeric setting with most values; each mix of the others is one line."""
    values = {name: {row[name] for row in rows} for name in SETTINGS if name != "seed"}
    across = max(_NUMERIC, key=lambda name: len(values[name]))
    varied = [name for name in values if name != across and len(values[name]) > 1] or ["method"]
    lines: dict[str, dict[float, list[dict[str, Any]]]] = collections.defaultdict(dict)
    for row in rows:
        label = ", ".join(
            f"{name} {row[name]}" if name in _NUMERIC else row[name] for name in varied
        )
        lines[label].setdefault(float(row[across]), []).append(row)

    for name, meaning in (("success", "share recovered"), ("error", "median error, capped at 1")):
        figure = Figure(figsize=_INCHES, layout="constrained")
        axes = figure.add_subplot(xlabel=across, ylabel=meaning)
        for label, groups in lines.items():
            places = sorted(groups)
            axes.plot(places, [_figure(name, groups[place]) for place in places], "o-", label=label)
        axes.set(**{"ylim": (-0.05, 1.05)} if name == "success" else {"yscale": "log"})
        places = sorted(map(float, values[across]))
        if across == "noise" and places[-1] > 0:
            axes.set_xscale("symlog", linthresh=min(place for place in places if place > 0))
        axes.set_xticks(places, [f"{place:g}" for place in places])
        figure.legend(loc="outside right upper", fontsize=8)
        figure.savefig(folder / f"{name}.png", dpi=_DOTS_AN_INCH, metadata={"Software": _SIGNATURE})


def _figure(name: str, rows: list[dict[str, Any]]) -> float:
    if name == "success":
        return float(np.mean([row["status"] is Status.RECOVERED for row in rows]))
    return float(np.clip(np.median([row["error"] for row in rows]), 1e-300, 1))
