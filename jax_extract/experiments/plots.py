"""The plots of a sweep: one setting across, and a line for each mix of the others."""

import collections
import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jax_extract.experiments.cells import AXES, CONFIDENCE, Cell, Interval, rank, shown, varied

_MEANINGS = {"noise": "relative noise", "max_token_norm": "token cap", "max_queries": "budget"}
_MEANINGS |= {"round_digits": "significant digits", "round_decimals": "decimals"}
_UNCONFIRMED = "hollow: with unconfirmed trials, which may well have been recovered"
_MARKERS = "os^Dv<>"
"""Seven, against ten colours, so that seventy lines all differ."""

_DASHES = ("-", "--", ":", "-.")

_LARGEST_SHIFT, _MOST_SPREAD = 0.08, 0.6
"""Lines are drawn a little to either side, so that none hides another. In gaps between ticks."""

_INCHES, _INCHES_A_LEGEND_ROW = (6.5, 3.8), 0.19
_LEVEL_LABELS = 60
"""Characters that fit side by side under the axis."""


def draw(cells: list[Cell], across: str | None = None) -> dict[str, Figure]:
    """`across` is by default the setting with most values, and a method or target only at need."""
    values = {n: sorted({c.settings[n] for c in cells}, key=lambda v: rank(n, v)) for n in AXES}
    numeric = [name for name in reversed(varied(cells)) if name not in ("method", "target")]
    across = across or max(numeric or ["method", "target"], key=lambda name: len(values[name]))
    others = [name for name in varied(cells) if name != across]
    lines = collections.defaultdict(list)
    for cell in cells:
        label = ", ".join(_named(name, cell.settings[name]) for name in others)
        lines[label].append((values[across].index(cell.settings[across]), cell))

    measured = not all(math.isnan(cell.error.value) for cell in cells)
    plotted = {
        "success": ("share", "share recovered"),
        "error": ("error", "median error, capped at 1")
        if measured
        else ("error_estimate", "median estimated error, capped at 1"),
        "queries": ("queries", "median queries, with checks"),
    }
    figures = {}
    for name, (field, meaning) in plotted.items():
        figure = figures[name] = Figure(layout="constrained")
        axes = figure.add_subplot(xlabel=_meaning(across), ylabel=meaning)
        for index, (label, points) in enumerate(lines.items()):
            places = np.array([place for place, _ in points]) + _shift(index, len(lines))
            _line(axes, places, [getattr(cell, field) for _, cell in points], name, index, label)
            if name == "success":
                _unconfirmed(axes, places, [cell for _, cell in points], index)
        labels = list(lines)
        if name == "success" and any(cell.unconfirmed for cell in cells):
            axes.plot([], [], "o", color="0.3", markerfacecolor="white", label=_UNCONFIRMED)
            labels.append(_UNCONFIRMED)
        _finish(figure, axes, name, list(map(shown, values[across])), labels)
    return figures


def _meaning(name: str) -> str:
    return _MEANINGS.get(name, name.replace("_", " "))


def _named(name: str, value: object) -> str:
    bare = isinstance(value, str) and not value.isdecimal()
    return str(value) if bare else f"{_meaning(name)} {shown(value)}"


def _shift(index: int, count: int) -> float:
    return (index - (count - 1) / 2) * min(_LARGEST_SHIFT, _MOST_SPREAD / count)


def _line(
    axes: Axes, places: np.ndarray, points: list[Interval], name: str, index: int, label: str
) -> None:
    bounds = {"error": (1e-300, 1.0), "queries": (1.0, math.inf)}.get(name, (0.0, 1.0))
    value, low, high = np.clip(points, *bounds).T
    colour, marker = f"C{index % 10}", _MARKERS[index % len(_MARKERS)]
    axes.vlines(places, low, high, color=colour, lw=1, alpha=0.6)
    dashes = _DASHES[index % len(_DASHES)]
    axes.plot(places, value, dashes, marker=marker, color=colour, ms=5, lw=1.2, label=label)


def _unconfirmed(axes: Axes, places: np.ndarray, cells: list[Cell], index: int) -> None:
    """Draws a band from the share recovered up to a hollow marker, at the share that may be."""
    colour = f"C{index % 10}"
    marker = _MARKERS[index % len(_MARKERS)]
    for place, cell in zip(places, cells, strict=True):
        if cell.unconfirmed:
            top = cell.possible_share.value
            axes.vlines(place, cell.share.value, top, color=colour, lw=7, alpha=0.25)
            axes.plot(place, top, marker, color=colour, markerfacecolor="white", ms=7)


def _finish(figure: Figure, axes: Axes, name: str, ticks: list[str], labels: list[str]) -> None:
    if name == "success":
        axes.set_ylim(-0.04, 1.04)
    elif any(np.isfinite(line.get_ydata()).any() for line in axes.lines):
        axes.set_yscale("log")
    upright = len(ticks) * (max(map(len, ticks)) + 1) > _LEVEL_LABELS
    axes.set_xticks(range(len(ticks)), ticks, rotation=90 * upright)
    axes.set_xlim(-0.5, len(ticks) - 0.5)
    axes.grid(axis="y", color="0.9")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(f"bars: {CONFIDENCE:.0%} confidence", loc="right", fontsize=8, color="0.4")
    columns = max(1, min(len(labels), 90 // (max(map(len, labels)) + 8)))
    rows = math.ceil(len(labels) / columns) if labels != [""] else 0
    figure.set_size_inches(_INCHES[0], _INCHES[1] + _INCHES_A_LEGEND_ROW * rows)
    if rows:
        figure.legend(loc="outside lower center", ncols=columns, fontsize=8, frameon=False)
