"""The paper's exact table: interpolation at 180 digits, against our mpmath twin."""

from pathlib import Path

import mpmath

import jax_extract as jx
from benchmarks.measure import Row, Tables, in_new_process, seeds
from benchmarks.targets import gaussian
from jax_extract.model import comparison
from jax_extract_models.twins import PaperTwin

DIGITS = 180


def recover(width: int, heads: int, runs: int) -> Row:
    errors, entries, seconds = [], [], []
    for seed in seeds(runs):
        truth = gaussian(width, heads, seed)
        oracle = jx.Oracle.from_mpmath(PaperTwin(truth.W, truth.v), width=width, digits=DIGITS)
        result = jx.extract(oracle, jx.Interpolation(heads=heads), seed=seed, throw=False)
        seconds.append(result.seconds)
        if result.ok:
            errors.append(jx.compare(result.model, truth))
            with mpmath.workdps(DIGITS):
                found = result.model.of_heads(comparison.match_heads(result.model, truth)[0])
                entries.append(
                    float(max(abs(found.W - truth.W).max(), abs(found.v - truth.v).max()))
                )
    return {
        "(d, H)": f"({width}, {heads})",
        "recovered": f"{len(errors)}/{runs}",
        "queries": result.queries,
        "worst error": max(errors, default=None),
        "largest entry error": max(entries, default=None),
        "slowest, s": max(seconds),
    }


def run(full: bool, out: Path) -> Tables:
    sizes = [(3, 8, 10), (16, 4, 5), (128, 8, 1)] if full else [(3, 8, 1)]
    measured = [in_new_process(recover, *size) for size in sizes]
    rows = [row | {"peak GB": memory} for row, memory in measured]
    reported = {
        "(d, H)": "(128, 8), as reported",
        "recovered": "100/100",
        "queries": 524_273,
        "largest entry error": 1e-109,
    }
    return {f"{DIGITS} digits, mpmath backend {mpmath.libmp.BACKEND}": [*rows, reported]}
