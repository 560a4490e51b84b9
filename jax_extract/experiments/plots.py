"""The plots of a sweep: one setting across, and a line for each combination of the others."""

import collections
import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jax_extract.experiments.combinations import CONFIDENCE, Combination, sort_key, varied
from jax_extract.experiments.tables import heading, shown

# The figures of a `Combination` that can be plotted, each with its label and its range.
_FIGURES = {
    "share": ("share recovered", 0.0, 1.0),
    "error": ("median error, capped at 1", 1e-300, 1.0),
    "error_estimate": ("median estimated error, capped at 1", 1e-300, 1.0),
    "queries": ("median queries, with checks", 1.0, math.inf),
}
_UNCONFIRMED = "hollow: with unconfirmed trials, which may well have been recovered"
_SYMBOLS = "os^Dv<>"  # Seven, against Matplotlib's ten colors, so that seventy lines all differ.
_DASHES = ("-", "--", ":", "-.")
_LINE_SPACING = 0.08  # Lines lie this far apart, in gaps between ticks, so that none is hidden,
_LINE_SPREAD = 0.6  # unless they would then spread over more than this.
_TICK_CHARACTERS = 60  # So many fit side by side under the axis,
_LEGEND_CHARACTERS = 90  # and so many in a row of the legend.


def draw(found: list[Combination], across: str | None = None) -> dict[str, Figure]:
    """Returns the plots by their file names.

    `across` is by default the numeric setting with most values, and else the method or the target.
    """

    def values(name: str) -> list[object]:
        return sorted({each.settings[name] for each in found}, key=lambda v: sort_key(name, v))

    numeric = [name for name in reversed(varied(found)) if name not in ("method", "target")]
    across = across or max(numeric or ["method", "target"], key=lambda name: len(values(name)))
    ticks = values(across)
    others = [name for name in varied(found) if name != across]
    lines: dict[str, dict[int, Combination]] = collections.defaultdict(dict)
    for each in found:
        label = ", ".join(_in_words(name, each.settings[name]) for name in others)
        lines[label][ticks.index(each.settings[across])] = each

    measured = not all(math.isnan(each.error.value) for each in found)
    error = "error" if measured else "error_estimate"
    figures = {}
    for name, plotted in {"success": "share", "error": error, "queries": "queries"}.items():
        figures[name] = Figure(layout="constrained")
        axes = figures[name].add_subplot(xlabel=heading(across), ylabel=_FIGURES[plotted][0])
        _draw_lines(axes, lines, plotted)
        _lay_out(figures[name], axes, list(map(shown, ticks)))
    return figures


def _draw_lines(axes: Axes, lines: dict[str, dict[int, Combination]], plotted: str) -> None:
    """Draws one figure of each line's combinations, which are given by the index of their tick."""
    spacing = min(_LINE_SPACING, _LINE_SPREAD / len(lines))
    for index, (label, points) in enumerate(lines.items()):
        x = np.array(list(points)) + spacing * (index - (len(lines) - 1) / 2)
        intervals = [getattr(each, plotted) for each in points.values()]
        y, low, high = np.clip(intervals, *_FIGURES[plotted][1:]).T
        color = f"C{index % 10}"
        symbol = _SYMBOLS[index % len(_SYMBOLS)]
        axes.vlines(x, low, high, color=color, lw=1, alpha=0.6)
        axes.plot(x, y, symbol + _DASHES[index % len(_DASHES)], c=color, ms=5, lw=1.2, label=label)
        for place, each in zip(x, points.values(), strict=True):
            if plotted == "share" and each.unconfirmed:  # A band, up to the share that may be.
                top = (each.recovered + each.unconfirmed) / each.trials
                axes.vlines(place, each.share.value, top, color=color, lw=7, alpha=0.25)
                axes.plot(place, top, symbol, c=color, mfc="white", ms=7)
    if plotted == "share":
        axes.set_ylim(-0.04, 1.04)
        if any(each.unconfirmed for points in lines.values() for each in points.values()):
            axes.plot([], [], "o", c="0.3", mfc="white", label=_UNCONFIRMED)
    elif any(np.isfinite(line.get_ydata()).any() for line in axes.lines):
        axes.set_yscale("log")


def _lay_out(figure: Figure, axes: Axes, ticks: list[str]) -> None:
    """Adds the ticks and the legend, and makes room for them."""
    upright = len(ticks) * (max(map(len, ticks)) + 1) > _TICK_CHARACTERS
    axes.set_xticks(range(len(ticks)), ticks, rotation=90 if upright else 0)
    axes.set_xlim(-0.5, len(ticks) - 0.5)
    axes.grid(axis="y", color="0.9")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(f"bars: {CONFIDENCE:.0%} confidence", loc="right", fontsize=8, color="0.4")
    _, labels = axes.get_legend_handles_labels()
    columns = max(1, _LEGEND_CHARACTERS // (max(map(len, labels), default=0) + 8))
    figure.set_size_inches(6.5, 3.8 + 0.19 * math.ceil(len(labels) / columns))
    if labels:
        figure.legend(loc="outside lower center", ncols=columns, fontsize=8, frameon=False)


def _in_words(name: str, value: object) -> str:
    is_word = isinstance(value, str) and not value.isdecimal()
    return str(value) if is_word else f"{heading(name)} {shown(value)}"
