"""Unmixing on random Flax sub-layers: every norm with every kind of position, and growing sizes."""

import itertools
from collections.abc import Iterable
from pathlib import Path

from benchmarks.measure import (
    FIRST_SEED,
    Outcome,
    Row,
    Tables,
    attempt,
    in_new_process,
    seeds,
    summarise,
)
from benchmarks.sublayers import NORMS, POSITIONS, as_target, random_layer

WITHIN = {"float64": 1e-9, "float32": 1e-3}


def outcomes(norm: str | None, positions: str, dtype: str, chosen: Iterable[int]) -> list[Outcome]:
    targets = ((seed, random_layer(48, 4, seed, norm, positions)) for seed in chosen)
    return [attempt(*as_target(*layer, dtype), seed=seed) for seed, layer in targets]


def at_size(width: int, heads: int) -> Row:
    oracle, truth = as_target(*random_layer(width, heads, FIRST_SEED, "layer"), "float32")
    found = attempt(oracle, truth, seed=FIRST_SEED)
    shape = {"(d, H)": str((width, heads)), "weights": 4 * width**2}
    return shape | {"error": found.error, "queries": found.queries, "s": found.seconds}


def run(full: bool, out: Path) -> Tables:
    cells = itertools.product(WITHIN, NORMS if full else NORMS[2:], POSITIONS)
    rows = [
        {"precision": dtype, "norm": norm or "none", "positions": positions}
        | summarise(outcomes(norm, positions, dtype, seeds(100 if full else 2)), WITHIN[dtype])
        for dtype, norm, positions in cells
    ]
    sizes = [(240, 4), (768, 12)] if full else [(64, 2)]
    measured = (in_new_process(at_size, *size) for size in sizes)
    return {
        "Random (48, 4), all outputs": rows,
        "Growth, behind LayerNorm in float32": [row | {"peak GB": peak} for row, peak in measured],
    }
