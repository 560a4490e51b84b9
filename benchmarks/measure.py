"""Timing, memory, and summaries of many extractions."""

import concurrent.futures
import dataclasses
import multiprocessing
import platform
import resource
import sys
import time
from collections.abc import Callable, Iterable
from importlib import metadata
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import psutil

import jax_extract as jx
from jax_extract.numerics import devices

Row: TypeAlias = dict[str, Any]
Tables: TypeAlias = dict[str, list[Row]]

FIRST_SEED = 10_000
"""Tests use seeds below this, so that the benchmarks run on other cases."""

WRONG = 1e-2


def seeds(count: int) -> range:
    return range(FIRST_SEED, FIRST_SEED + count)


@dataclasses.dataclass(frozen=True)
class Outcome:
    ok: bool
    status: str
    error: float
    estimate: float
    queries: int
    seconds: float

    @classmethod
    def of(cls, result: jx.Result, error: float) -> "Outcome":
        queries = result.queries + result.check_queries
        return cls(result.ok, result.status, error, result.error_estimate, queries, result.seconds)


def attempt(oracle: jx.Oracle, truth: Any, method: Any = None, **options: Any) -> Outcome:
    result = jx.extract(oracle, method, throw=False, **options)
    return Outcome.of(result, jx.compare(result.model, truth) if result.model else np.inf)


def summarise(outcomes: Iterable[Outcome], within: float = WRONG) -> Row:
    """A run counts as recovered if it says so and its true error is `within` the goal."""
    runs = list(outcomes)
    accepted = [run for run in runs if run.ok]
    return {
        "recovered": f"{sum(run.error <= within for run in accepted)}/{len(runs)}",
        "wrong but ok": sum(run.error > WRONG for run in accepted),
        "error over 10× estimate": sum(run.error > 10 * run.estimate for run in accepted),
        "worst error": max((run.error for run in accepted), default=None),
        "most queries": max(run.queries for run in runs),
        "median s": float(np.median([run.seconds for run in runs])),
    }


def best_times(jobs: dict[str, Callable[[], Any]], repeats: int = 3) -> dict[str, float]:
    """Each job's shortest warm time. They take turns, so that a busy moment favours none."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(repeats + 1):
        for name, job in jobs.items():
            started = time.perf_counter()
            job()
            times[name].append(time.perf_counter() - started)
    return {name: min(each[1:]) for name, each in times.items()}


def in_new_process(job: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """A job's result from a cold start, and the peak memory of its process in GB."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, _share_the_gpu) as pool:
        return pool.submit(_with_peak_memory, job, arguments).result()


def _share_the_gpu() -> None:
    import os

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def _with_peak_memory(job: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, float]:
    result = job(*arguments)
    if sys.platform != "linux":
        return result, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9
    # On Linux, ru_maxrss would include the parent's peak.
    kilobytes = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    return result, int(kilobytes) * 1024 / 1e9


def machine() -> dict[str, object]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "cpu": names[0] if names else platform.processor(),
        "cores": psutil.cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "device": devices.describe(),
        "python": platform.python_version(),
    } | {name: metadata.version(name) for name in ("jax", "flax", "numpy", "mpmath")}


def markdown(rows: list[Row]) -> str:
    def cell(value: Any) -> str:
        if isinstance(value, float):
            return (
                f"{value:,.0f}"
                if 100 <= value < 1e9
                else f"{value:.3g}"
                if 0.01 <= value < 100
                else f"{value:.1e}"
            )
        return f"{value:,}" if isinstance(value, int) else "–" if value is None else str(value)

    columns = list(dict.fromkeys(name for row in rows for name in row))
    lines = [
        columns,
        ["---"] * len(columns),
        *([cell(row.get(name)) for name in columns] for row in rows),
    ]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
