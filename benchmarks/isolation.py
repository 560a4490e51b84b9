"""Isolation on random layers, in float64 and float32."""

from pathlib import Path

import numpy as np

import jax_extract as jx
from benchmarks.measure import Outcome, Tables, attempt, seeds, summarise
from benchmarks.targets import flax_truth, flax_weights, gaussian, oracle_of
from jax_extract.methods.isolation.method import unknowns
from jax_extract_models import FlaxAttention


def full_rank(width: int, heads: int, seed: int, tolerance: float | None = None) -> Outcome:
    model = gaussian(width, heads, seed)
    return attempt(oracle_of(model), model, seed=seed, tolerance=tolerance)


def flax_layer(width: int, heads: int, size: int, dtype: str, runs: int) -> list[Outcome]:
    apply, outcomes = FlaxAttention(heads, size).apply, []
    for seed in seeds(runs):
        weights = flax_weights(width, heads, size, seed)
        readout = np.random.default_rng(seed).normal(size=width).astype("float32")
        variables = {"params": {"attention": weights, "readout": readout}}
        oracle = jx.Oracle.from_jax(apply, params=variables, width=width, dtype=dtype)
        outcomes.append(attempt(oracle, flax_truth(weights, np.float64(readout)), seed=seed))
    return outcomes


def run(full: bool, out: Path) -> Tables:
    rows = []

    def add(name: str, goal: float, needed: int, outcomes: list[Outcome]) -> None:
        row = {"black box": name, "goal": goal} | summarise(outcomes, goal)
        rows.append(row | {"÷ unknowns": row["most queries"] / needed})

    runs = [full_rank(8, 6, seed, 1e-13) for seed in seeds(100 if full else 3)]
    add("float64, (8, 6), tolerance=1e-13", 1e-13, unknowns(8, 6, 8), runs)
    width = 128 if full else 32
    add(
        f"float64, ({width}, 8)",
        1e-9,
        unknowns(width, 8, width),
        [full_rank(width, 8, seed) for seed in seeds(3)],
    )
    for width, heads in [(64, 8), (128, 16)][: None if full else 1]:
        runs = flax_layer(width, heads, 8, "float32", 20 if full else 2)
        add(f"float32 Flax, ({width}, {heads}), head size 8", 1e-3, unknowns(width, heads, 8), runs)
    return {"Isolation on random layers": rows}
