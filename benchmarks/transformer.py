"""The one-layer Transformer, judged by its function on new sequences."""

from pathlib import Path
from typing import Any

import mpmath
import numpy as np

import jax_extract as jx
from benchmarks.measure import FIRST_SEED, Outcome, Tables, seeds, summarise
from benchmarks.targets import transformer
from jax_extract.numerics.arithmetic import rms


def function_error(
    model: Any, oracle: jx.Oracle, lengths: tuple[int, ...] = (1, 2, 5, 16, 32)
) -> float:
    """The RMS error over the RMS answer, on standard normal sequences."""
    if not isinstance(model, jx.Transformer):
        return np.inf
    batches = [np.random.default_rng(n).normal(size=(16, n, oracle.width)) for n in lengths]
    with mpmath.workdps(oracle.digits or 15):
        observed, predicted = (np.concatenate([f(X) for X in batches]) for f in (oracle, model))
        return float(rms(observed - predicted) / rms(observed))


def run(full: bool, out: Path) -> Tables:
    module, variables = transformer(4, 2, 6, FIRST_SEED)
    oracle = jx.Oracle.from_mpmath(module.twin(variables), width=4, digits=100)
    result = jx.extract_transformer(oracle, jx.Interpolation(heads=2), throw=False)
    exact = {
        "odd part's queries": result.queries_by_stage["odd part"],
        "function error": function_error(result.model, oracle),
    }
    rows = []
    for shape in [(16, 1, 32), (16, 4, 12), (16, 4, 32), (32, 4, 64)][: None if full else 1]:
        apply, outcomes = transformer(*shape, 0)[0].apply, []
        for seed in seeds(20 if full else 2):
            oracle = jx.Oracle.from_jax(apply, params=transformer(*shape, seed)[1], width=shape[0])
            result = jx.extract_transformer(oracle, seed=seed, throw=False)
            outcomes.append(Outcome.of(result, function_error(result.model, oracle)))
        rows.append({"(d, H, m)": str(shape)} | summarise(outcomes, 1e-8))
    return {"(4, 2, 6) at 100 digits": [exact], "float64, to 1e-8": rows}
