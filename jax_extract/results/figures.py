"""The report's pictures. They use Matplotlib's object interface, which has no global state."""

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jax_extract.model.positions import Positions
from jax_extract.results.outcome import Outcome

_HEADS_A_ROW = 6
_BLUE = "#2a6fb0"


def heat_maps(found: np.ndarray, truth: np.ndarray | None) -> Figure:
    """Each head's W, above the true one on the same colour scale."""
    kinds = {"recovered": found} | ({} if truth is None else {"true": truth})
    columns, bands = min(len(found), _HEADS_A_ROW), -(-len(found) // _HEADS_A_ROW)
    figure = Figure(figsize=(1.7 * columns + 0.3, 1.85 * bands * len(kinds)), layout="constrained")
    grid = figure.add_gridspec(bands * len(kinds), columns)
    for h, matrix in enumerate(found):
        limit = np.quantile(abs(matrix), 0.995) or 1.0
        for k, (kind, matrices) in enumerate(kinds.items()):
            axes = figure.add_subplot(grid[h // columns * len(kinds) + k, h % columns])
            axes.imshow(
                matrices[h], cmap="RdBu_r", vmin=-limit, vmax=limit, interpolation="nearest"
            )
            axes.set(xticks=[], yticks=[])
            axes.set_title(f"head {h}, {kind}", fontsize=9)
    return figure


def singular_values(found: np.ndarray) -> Figure:
    figure = Figure(figsize=(3.6, 3), layout="constrained")
    axes = figure.add_subplot(title="Singular values of each W", xlabel="index", yscale="log")
    for strengths in np.linalg.svd(found, compute_uv=False):
        shown = np.maximum(strengths, 1e-17 * strengths[0] or 1e-17)
        axes.plot(np.arange(1, len(shown) + 1), shown, marker="." if len(shown) < 33 else "", lw=1)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=6))
    return figure


def position_charts(positions: Positions, length: int) -> dict[str, Figure]:
    """A line for each head: of its rotary angles, and of its bias by distance, if it has them."""
    charts, distances = {}, np.arange(min(length, positions.window or length))
    if positions.angles.any():
        figure = charts["Rotary angles"] = Figure(figsize=(3.6, 3), layout="constrained")
        axes = figure.add_subplot(
            title="Rotary angles", xlabel="pair", ylabel="radians a token", yscale="log"
        )
        for angles in abs(positions.angles):
            axes.plot(np.sort(angles[angles > 0])[::-1], marker=".", lw=1)
        axes.set_ylim(abs(positions.angles[positions.angles != 0]).min() / 4, 4)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=6, min_n_ticks=1))
    if (biases := positions.bias(distances)).any():
        figure = charts["Bias by distance"] = Figure(figsize=(3.6, 3), layout="constrained")
        axes = figure.add_subplot(title="Bias by distance", xlabel="distance", ylabel="score")
        axes.plot(distances, biases.T, lw=1)
    return charts


def errors_by_layer(errors: list[list[float | None]]) -> Figure:
    """A cell for each true head. One that was not found is grey."""
    table = np.ma.masked_invalid(np.maximum(np.array(errors, dtype=float), 1e-17))
    figure = Figure(figsize=(4.6, 3), layout="constrained")
    axes = figure.add_subplot(title="Error of each head", xlabel="head", ylabel="layer")
    axes.set_facecolor("0.6")
    decades = np.log10(table.compressed() if table.count() else [1.0])
    scale = LogNorm(10 ** np.floor(decades.min()), 10 ** (np.floor(decades.max()) + 1))
    figure.colorbar(axes.imshow(table, cmap="viridis", norm=scale, aspect="auto"))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def fresh_answers(predicted: np.ndarray, observed: np.ndarray) -> Figure:
    figure = Figure(figsize=(3.6, 3), layout="constrained")
    axes = figure.add_subplot(
        title="Answers to fresh queries", xlabel="observed", ylabel="predicted"
    )
    axes.axline((0, 0), slope=1, color="0.7", lw=1, zorder=0)
    axes.scatter(observed, predicted, s=6, color=_BLUE)
    return figure


def queries_by_stage(result: Outcome) -> Figure:
    counts = result.queries_by_stage | {"checks": result.check_queries}
    figure = Figure(figsize=(3.6, 3), layout="constrained")
    axes = figure.add_subplot(title="Queries by stage", xticks=[])
    bars = axes.barh(list(counts), list(counts.values()), color=_BLUE)
    axes.bar_label(bars, [f"{count:,}" for count in counts.values()], padding=3, fontsize=8)
    axes.set_xlim(0, 1.4 * max(1, *counts.values()))
    axes.invert_yaxis()
    return figure
