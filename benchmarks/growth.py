"""How isolation's queries, time and memory grow with the width and with the heads."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.isolation import flax_layer
from benchmarks.measure import Row, Tables, in_new_process
from jax_extract.methods.isolation.method import unknowns
from jax_extract.results.summary import paper_queries

HEAD_SIZE = 8


def measure(width: int, heads: int) -> Row:
    (outcome,), memory = in_new_process(flax_layer, width, heads, HEAD_SIZE, "float64", 1)
    return {
        "d": width,
        "H": heads,
        "status": outcome.status,
        "error": outcome.error,
        "queries": outcome.queries,
        "unknowns": unknowns(width, heads, HEAD_SIZE),
        "paper's count": paper_queries(width, heads),
        "cold, s": outcome.seconds,
        "peak GB": memory,
    }


def run(full: bool, out: Path) -> Tables:
    series = {
        "d": [measure(width, 8) for width in ([64, 160, 320, 640] if full else [32, 64])],
        "H": [measure(128, heads) for heads in ([4, 20, 40, 80] if full else [2, 4])],
    }
    figure = Figure(figsize=(8, 3.3), layout="constrained")
    for axes, (name, rows) in zip(figure.subplots(1, 2, sharey=True), series.items(), strict=True):
        places = np.array([row[name] for row in rows])
        for column, label, style in (
            ("paper's count", "the paper's count", "s--"),
            ("queries", "isolation, measured", "o-"),
            ("unknowns", "unknowns, a lower bound", ":"),
        ):
            axes.loglog(places, [row[column] for row in rows], style, label=label)
        axes.set_xlabel("width d, with 8 heads" if name == "d" else "heads H, at width 128")
        axes.set_xticks(places, map(str, places))
        axes.set_xticks([], minor=True)
    figure.axes[0].set_ylabel("queries")
    figure.axes[0].legend(fontsize=8)
    figure.savefig(out / "growth.png", dpi=110)
    return {f"Isolation in float64, head size {HEAD_SIZE}": series["d"] + series["H"]}
