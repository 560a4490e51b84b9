"""The report's pictures. They use Matplotlib's object interface, which has no global state."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from jax_extract.model.attention import Attention
from jax_extract.model.mlp import MLP
from jax_extract.results.outcome import Outcome

_HEADS_A_ROW = 6
_SMALLEST = 1e-17  # Stands for zero on a logarithmic scale, since it is under float64's rounding.


def run_charts(result: Outcome) -> Iterator[Axes]:
    """Yields charts of the queries spent, the check's answers, and each head's true error."""
    counts = result.queries_by_stage | {"checks": result.check_queries}
    axes = _chart("Queries by stage", xticks=[], xlim=(0, 1.4 * max(1, *counts.values())))
    axes.bar_label(axes.barh(list(counts), list(counts.values())), fmt=" {:,.0f}", fontsize=8)
    axes.invert_yaxis()
    yield axes

    if {"observed", "predicted"} <= result.arrays.keys():
        axes = _chart("Answers to fresh queries", xlabel="observed", ylabel="predicted")
        axes.axline((0, 0), slope=1, color="0.7", lw=1, zorder=0)
        axes.scatter(result.arrays["observed"], result.arrays["predicted"], s=6)
        yield axes

    if errors := result.source.get("errors_by_layer"):
        # A head that was not found has no error, and the grey background shows through.
        table = np.ma.masked_invalid(np.maximum(np.array(errors, dtype=float), _SMALLEST))
        decades = np.floor(np.log10(table.compressed() if table.count() else [1.0]))
        scale = LogNorm(10 ** decades.min(), 10 ** (decades.max() + 1))
        axes = _chart("Error by layer and head", xlabel="head", ylabel="layer", facecolor="0.6")
        axes.figure.colorbar(axes.imshow(table, norm=scale, aspect="auto"))
        axes.locator_params(integer=True, min_n_ticks=1)
        yield axes

    if errors := result.source.get("errors_by_block"):
        axes = _chart("Error by block", xlabel="block", yscale="log")
        table = np.maximum(np.array(errors, dtype=float), _SMALLEST)
        axes.plot(table, marker="o", lw=1, label=["attention", "MLP"])
        axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.legend()
        yield axes


def unit_chart(mlp: MLP, title: str) -> Axes:
    """Draws each unit by the length of its reader and its bias, coloured by its writer's length."""
    reader = mlp.gate or mlp.up
    writers = np.linalg.norm(mlp.down.kernel, axis=1)
    axes = _chart(title, xlabel="length of the gate" if mlp.gate else "length of the reader")
    dots = axes.scatter(np.linalg.norm(reader.kernel, axis=0), reader.bias, s=6, c=writers)
    axes.set_ylabel("bias")
    axes.figure.colorbar(dots, label="length of the writer")
    return axes


def layer_charts(layer: Attention, matrices: np.ndarray, length: int) -> Iterator[Axes]:
    """Yields charts with a line for each head: singular values, and any angles and biases.

    Args:
        layer: The attention layer.
        matrices: Those of its W whose singular values to draw.
        length: The longest sequence whose distances to draw.
    """
    axes = _chart("Singular values of each W", xlabel="index", yscale="log")
    for strengths in np.linalg.svd(matrices, compute_uv=False):
        shown = np.maximum(strengths, _SMALLEST * (strengths[0] or 1))
        axes.plot(np.arange(len(shown)) + 1, shown, marker="." if len(shown) < 33 else "", lw=1)
    axes.locator_params("x", integer=True, nbins=6)
    yield axes

    positions = layer.filled_positions
    if positions.angles.any():
        angles = abs(positions.angles)
        span = (angles[angles > 0].min() / 4, 4)
        axes = _chart("Rotary angles", xlabel="pair", ylabel="radians", yscale="log", ylim=span)
        for turns in angles:
            axes.plot(np.sort(turns[turns > 0])[::-1], marker=".", lw=1)
        axes.locator_params("x", integer=True, nbins=6, min_n_ticks=1)
        yield axes

    biases = positions.bias(np.arange(min(length, positions.window or length)))
    if biases.any():
        axes = _chart("Bias by distance", xlabel="distance", ylabel="score")
        axes.plot(biases.T, lw=1)
        yield axes


def heat_maps(found: np.ndarray, truth: np.ndarray | None) -> Figure:
    """Draws each head's W, above the true one and on the same scale."""
    kinds = {"recovered": found} | ({} if truth is None else {"true": truth})
    columns = min(len(found), _HEADS_A_ROW)
    rows = math.ceil(len(found) / columns) * len(kinds)
    figure = Figure(figsize=(1.7 * columns + 0.3, 1.85 * rows), layout="constrained")
    grid = figure.add_gridspec(rows, columns)
    for h, matrix in enumerate(found):
        limit = np.quantile(abs(matrix), 0.995) or 1.0
        for k, (kind, matrices) in enumerate(kinds.items()):
            cell = grid[h // columns * len(kinds) + k, h % columns]
            axes = figure.add_subplot(cell, xticks=[], yticks=[])
            axes.imshow(matrices[h], "RdBu_r", vmin=-limit, vmax=limit, interpolation="nearest")
            axes.set_title(f"head {h}, {kind}", fontsize=9)
    return figure


def _chart(title: str, **properties: Any) -> Axes:
    return Figure(figsize=(3.6, 3), layout="constrained").add_subplot(title=title, **properties)
