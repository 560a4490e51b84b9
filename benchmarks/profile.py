"""Where unmixing's own CPU time goes, and how often it compiles.

A float32 layer is recovered twice in a fresh process with no compilation cache. The second run has
other weights and another seed.

The black box is a Flax layer, given to `Oracle.from_jax`. Its compilations are counted, but its
time is measured around each call and left out. (Hidden behind `from_batched`, it would be checked
at other lengths for each seed, and would compile about a dozen of those in every run.)

XLA runs and compiles on threads of its own, while NumPy and Python use only the main thread once
BLAS is held to one. So the main thread's CPU time is NumPy's and Python's, and the rest of the
process's is XLA's. Tracing, and any work that XLA does on the main thread, thereby count as Python.
The second run is the fair one for that share, as compiling does not swell it.
"""

import dataclasses
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy.linalg  # noqa: F401  It brings the BLAS that XLA uses, which must be held to one too.
import threadpoolctl

import jax_extract as jx
from benchmarks.measure import Row, Tables, in_new_process, seeds
from benchmarks.sublayers import as_target, random_layer


def clocks() -> np.ndarray:
    """Returns the CPU seconds of the whole process, and of this thread."""
    return np.array([time.process_time(), time.thread_time()])


def profile(width: int, heads: int) -> list[Row]:
    """Returns a row for a first run, and one for a second of the same shape."""
    jax.config.update("jax_enable_compilation_cache", False)
    threadpoolctl.threadpool_limits(1)
    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    rows = []
    for name, seed in zip(("first", "second"), seeds(2), strict=True):
        events.clear()
        row = one_run(width, heads, seed)
        compilations = sum(event.endswith("backend_compile_duration") for event in events)
        rows.append({"run": name, "compilations": compilations} | row)
    return rows


def one_run(width: int, heads: int, seed: int) -> Row:
    layer, truth = as_target(*random_layer(width, heads, seed, "layer"), "float32")
    in_black_box = np.zeros(2)

    def timed(*arguments: Any) -> np.ndarray:
        started = clocks()
        answers = layer._backend.answer(*arguments)
        in_black_box[:] += clocks() - started
        return answers

    oracle = dataclasses.replace(layer, _backend=dataclasses.replace(layer._backend, answer=timed))
    started = clocks()
    result = jx.extract(oracle, seed=seed)
    own, on_main_thread = map(float, clocks() - started - in_black_box)
    return {
        "own CPU s": own,
        "share in NumPy and Python": on_main_thread / own,
        "black box CPU s": float(in_black_box[0]),
        "queries": result.queries + result.check_queries,
        "error": jx.compare(result.model, truth),
    }


def run(full: bool, out: Path) -> Tables:
    width, heads = (384, 6) if full else (128, 4)
    rows, _ = in_new_process(profile, width, heads)
    return {f"Unmixing's own time at ({width}, {heads}), check included": rows}
