"""Success and error plots of a sweep."""

import collections
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from jax_extract.experiments.sweep import SETTINGS

_NUMERIC = ("noise", "heads", "width")


def draw(rows: list[dict[str, str]], folder: Path) -> None:
    """Plot against the numeric setting with most values; each mix of the others is one line."""
    values = {name: {row[name] for row in rows} for name in SETTINGS if name != "seed"}
    across = max(_NUMERIC, key=lambda name: len(values[name]))
    varied = [name for name in values if name != across and len(values[name]) > 1] or ["method"]
    lines: dict[str, dict[float, list[dict[str, str]]]] = collections.defaultdict(dict)
    for row in rows:
        label = ", ".join(
            f"{name} {row[name]}" if name in _NUMERIC else row[name] for name in varied
        )
        lines[label].setdefault(float(row[across]), []).append(row)

    for name, meaning in (("success", "share recovered"), ("error", "median error, capped at 1")):
        figure = Figure(figsize=(7.5, 4), layout="constrained")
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
        figure.savefig(folder / f"{name}.png", dpi=130)


def _figure(name: str, rows: list[dict[str, str]]) -> float:
    if name == "success":
        return float(np.mean([row["ok"].lower() == "true" for row in rows]))
    return float(np.clip(np.median([float(row["error"]) for row in rows]), 1e-300, 1))
