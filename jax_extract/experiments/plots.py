"""The plots of a sweep.

One setting goes across. With three or more, one gets a panel for each value. The rest make lines.
The share that was recovered is also drawn as a heat map of two settings.
"""

import collections
import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jax_extract.experiments.axis import Axis, values_of
from jax_extract.experiments.combinations import CONFIDENCE, Combination, varied
from jax_extract.experiments.tables import heading, shown

# The figures of a `Combination` that can be plotted, each with its label and its range.
_FIGURES = {
    "share": ("share recovered", 0.0, 1.0),
    "error": ("median error, capped at 1", 1e-300, 1.0),
    "error_estimate": ("median estimated error, capped at 1", 1e-300, 1.0),
    "queries": ("median queries, with checks", 1.0, math.inf),
}
_UNCONFIRMED = "unconfirmed trials, which may well have been recovered"
_SYMBOLS = "os^Dv<>"  # Seven, against Matplotlib's ten colors, so that seventy lines all differ.
_DASHES = ("-", "--", ":", "-.")
_LINE_SPACING = 0.08  # Lines lie this far apart, in gaps between ticks, so that none is hidden,
_LINE_SPREAD = 0.6  # unless they would then spread over more than this.
_LEGEND_CHARACTERS = 90  # So many fit in a row of the legend.
_PANELS_A_ROW = 3
_MOST_MAPS = 12  # With more combinations of the other settings, no heat map is drawn.
_MOST_LABELLED = 150  # The cells of all heat maps, up to which each shows its count.
_PAGE_WIDTH = 6.5  # Inches: the text of an article in one column.


def draw(found: list[Combination], across: str | None = None) -> dict[str, Figure]:
    """Returns the plots by their file names.

    `across` is by default the numeric setting with most values, and else the method or the target.
    """

    def count(name: str) -> int:
        return len(values_of(name, found))

    numeric = [name for name in reversed(varied(found)) if name not in ("method", "target")]
    axis = Axis.of(across or max(numeric or ["method", "target"], key=count), found)
    others = sorted((name for name in varied(found) if name != axis.setting), key=count)
    in_panels = others[:1] if len(others) > 1 else []
    in_lines = [name for name in varied(found) if name in others and name not in in_panels]

    measured = not all(math.isnan(each.error.value) for each in found)
    error = "error" if measured else "error_estimate"
    figures = {
        name: _curves(found, axis, in_panels, in_lines, plotted)
        for name, plotted in {"success": "share", "error": error, "queries": "queries"}.items()
    }
    if others and len(maps := _grouped(found, others[:-1])) <= _MOST_MAPS:
        figures["map"] = _heat_maps(maps, axis, Axis.of(others[-1], found))
    return figures


def _grouped(found: list[Combination], settings: list[str]) -> dict[str, list[Combination]]:
    """Returns the combinations that share these settings, under the words for them."""
    groups = collections.defaultdict(list)
    for each in found:
        groups[", ".join(_in_words(name, each.settings[name]) for name in settings)].append(each)
    return groups


def _panels(titles: list[str]) -> tuple[Figure, list[Axes]]:
    """Returns a figure with a panel for each title, all on the same scales."""
    columns = min(len(titles), _PANELS_A_ROW)
    rows = math.ceil(len(titles) / columns)
    figure = Figure((_PAGE_WIDTH, 3.8 if len(titles) == 1 else 2.8 * rows), layout="constrained")
    panels: list[Axes] = []
    for index, title in enumerate(titles):
        axes = figure.add_subplot(rows, columns, index + 1, sharey=panels[0] if panels else None)
        axes.set_title(title, loc="left", fontsize=9)
        axes.tick_params(labelleft=index % columns == 0)
        panels.append(axes)
    return figure, panels


def _curves(
    found: list[Combination], axis: Axis, in_panels: list[str], in_lines: list[str], plotted: str
) -> Figure:
    """Draws one figure of every combination. A line has the same look in each panel."""
    groups = _grouped(found, in_panels)
    labels = list(_grouped(found, in_lines))
    figure, panels = _panels(list(groups))
    for axes, group in zip(panels, groups.values(), strict=True):
        lines = _grouped(group, in_lines)
        _draw_lines(axes, axis, {label: lines.get(label, []) for label in labels}, plotted)
        axis.lay_out(axes, min(len(panels), _PANELS_A_ROW))
        axes.grid(axis="y", color="0.9")
        axes.spines[["top", "right"]].set_visible(False)
    for axes in panels[::_PANELS_A_ROW]:
        axes.set_ylabel(_FIGURES[plotted][0])
    figure.suptitle(f"bars: {CONFIDENCE:.0%} confidence", x=0.99, ha="right", size=8, color="0.4")
    _add_legend(figure)
    return figure


def _heat_maps(groups: dict[str, list[Combination]], across: Axis, up: Axis) -> Figure:
    """Draws the share that was recovered. Unconfirmed trials follow a plus, as they may be too."""
    figure, panels = _panels(list(groups))
    is_labelled = sum(map(len, groups.values())) <= _MOST_LABELLED
    for axes, group in zip(panels, groups.values(), strict=True):
        shares = np.full((len(up.values), len(across.values)), np.nan)
        for each in group:
            x, y = (a.values.index(each.settings[a.setting]) for a in (across, up))
            shares[y, x] = each.share.value
            maybe = f"+{each.unconfirmed}" if each.unconfirmed else ""
            words = f"{each.recovered}{maybe}/{each.trials}" if is_labelled else maybe
            color = "white" if each.share.value < 0.5 else "black"
            axes.text(x, y, words, ha="center", va="center", size=7, color=color)
        image = axes.imshow(shares, vmin=0, vmax=1, origin="lower", aspect="auto")
        cells = across._replace(places=np.arange(len(across.values), dtype=float), is_log=False)
        cells.lay_out(axes, min(len(panels), _PANELS_A_ROW))
        axes.set_yticks(range(len(up.values)), list(map(shown, up.values)))
    for axes in panels[::_PANELS_A_ROW]:
        axes.set_ylabel(heading(up.setting))
    figure.colorbar(image, ax=panels, label=_FIGURES["share"][0])
    if any(each.unconfirmed for group in groups.values() for each in group):
        figure.suptitle(f"+: {_UNCONFIRMED}", size=8, color="0.4")
    return figure


def _draw_lines(axes: Axes, axis: Axis, lines: dict[str, list[Combination]], plotted: str) -> None:
    """Draws one figure of each line's combinations."""
    spacing = min(_LINE_SPACING, _LINE_SPREAD / len(lines))
    for index, (label, points) in enumerate(lines.items()):
        if not points:
            continue
        shift = spacing * (index - (len(lines) - 1) / 2)
        x = axis.at([each.settings[axis.setting] for each in points], shift)
        intervals = [getattr(each, plotted) for each in points]
        y, low, high = np.clip(intervals, *_FIGURES[plotted][1:]).T
        color = f"C{index % 10}"
        symbol = _SYMBOLS[index % len(_SYMBOLS)]
        axes.vlines(x, low, high, color=color, lw=1, alpha=0.6)
        axes.plot(x, y, symbol + _DASHES[index % len(_DASHES)], c=color, ms=5, lw=1.2, label=label)
        for place, each in zip(x, points, strict=True):
            if plotted == "share" and each.unconfirmed:  # A band, up to the share that may be.
                top = (each.recovered + each.unconfirmed) / each.trials
                axes.vlines(place, each.share.value, top, color=color, lw=7, alpha=0.25)
                axes.plot(place, top, symbol, c=color, mfc="white", ms=7)
    if plotted == "share":
        axes.set_ylim(-0.04, 1.04)
        if any(each.unconfirmed for points in lines.values() for each in points):
            axes.plot([], [], "o", c="0.3", mfc="white", label=f"hollow: with {_UNCONFIRMED}")
    elif any(np.isfinite(line.get_ydata()).any() for line in axes.lines):
        axes.set_yscale("log")


def _add_legend(figure: Figure) -> None:
    """Adds one legend for all the panels, and makes room for it."""
    handles: dict[str, Any] = {}
    for axes in figure.axes:
        handles |= {label: e for e, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    if not handles:
        return
    columns = max(1, _LEGEND_CHARACTERS // (max(map(len, handles)) + 8))
    figure.set_figheight(figure.get_figheight() + 0.19 * math.ceil(len(handles) / columns))
    options: dict[str, Any] = {"ncols": columns, "fontsize": 8, "frameon": False}
    figure.legend(list(handles.values()), list(handles), loc="outside lower center", **options)


def _in_words(name: str, value: object) -> str:
    is_word = isinstance(value, str) and not value.isdecimal()
    return str(value) if is_word else f"{heading(name)} {shown(value)}"
