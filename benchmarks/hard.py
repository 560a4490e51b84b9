"""Isolation on degenerate layers, and on black boxes that it must refuse."""

import collections
from pathlib import Path

import jax_extract as jx
from benchmarks.measure import Tables, attempt, seeds, summarise
from benchmarks.targets import HARD, OUTSIDE, gaussian, oracle_of, stock_nnx


def run(full: bool, out: Path) -> Tables:
    runs = seeds(10 if full else 1)
    hard = []
    for name, edit in HARD.items():
        models = {seed: edit(gaussian(12, 4, seed, biases=seed % 2 == 1)) for seed in runs}
        row = {"target": name}
        for dtype in ("float64", "float32"):
            summary = summarise(
                attempt(oracle_of(m, dtype), m, seed=seed) for seed, m in models.items()
            )
            row |= {dtype: summary["recovered"], f"worst, {dtype}": summary["worst error"]}
            row |= {f"most queries, {dtype}": summary["most queries"]}
            for count in ("wrong but ok", "error over 10× estimate"):
                row[count] = row.pop(count, 0) + summary[count]
        hard.append(row)
    stock = [
        {"layer": name}
        | summarise(attempt(*stock_nnx(16, 4, 4, seed, groups), seed=seed) for seed in runs)
        for name, groups in (("nnx.MultiHeadAttention", None), ("the same, grouped-query", 2))
    ]
    outside = []
    for name, spoil in OUTSIDE.items():
        models = {seed: gaussian(12, 4, seed) for seed in runs[:5]}
        outcomes = [
            attempt(spoil(model), model, jx.Isolation(), seed=seed)
            for seed, model in models.items()
        ]
        statuses = collections.Counter(outcome.status for outcome in outcomes)
        outside.append(
            {
                "black box": name,
                "statuses": ", ".join(f"{count} {status}" for status, count in statuses.items()),
                "slowest, s": max(outcome.seconds for outcome in outcomes),
            }
        )
    return {
        "Hard targets at (12, 4)": hard,
        "Stock NNX layers at (16, 4)": stock,
        "Outside the model": outside,
    }
