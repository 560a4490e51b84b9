"""The paper's float64 table, with both of our methods beside its reported figures."""

from pathlib import Path

import jax_extract as jx
from benchmarks.measure import WRONG, Tables, attempt, seeds, summarise
from benchmarks.targets import gaussian, oracle_of

# Successes in 100 runs as reported for arXiv 2608.03294: plain, and with direct baselines.
REPORTED = {(3, 2): (99, 100), (3, 4): (1, 31), (3, 8): (0, 0), (8, 4): (0, 0)}


def run(full: bool, out: Path) -> Tables:
    rows = []
    for (width, heads), reported in list(REPORTED.items())[: None if full else 2]:
        methods = {
            "interpolation": (jx.Interpolation(heads=heads), reported[0], WRONG),
            "with direct baselines": (
                jx.Interpolation(heads=heads, direct_baselines=True),
                reported[1],
                WRONG,
            ),
            "isolation, to 1e-9": (jx.Isolation(), None, 1e-9),
        }
        for name, (method, figure, goal) in methods.items():
            models = {seed: gaussian(width, heads, seed) for seed in seeds(100 if full else 5)}
            outcomes = (
                attempt(oracle_of(model), model, method, seed=seed)
                for seed, model in models.items()
            )
            setting = {"(d, H)": f"({width}, {heads})", "method": name, "reported, of 100": figure}
            rows.append(setting | summarise(outcomes, goal))
    return {"float64 answers, N(0, 1) weights": rows}
