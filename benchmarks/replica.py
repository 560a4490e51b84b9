"""Replicas of MLPs, blocks and whole models. Each run is kept, so that a rerun goes on.

    python -m benchmarks.replica OUT TABLE...

runs some of the tables at their full size.
"""

import functools
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import jax_extract as jx
from benchmarks import replica_real, replica_student
from benchmarks.measure import Row, Tables, in_new_process, markdown, seeds
from benchmarks.replica_boxes import FORMS, KINDS, Case, function_error, random_mlp, random_model
from benchmarks.resuming import kept
from jax_extract.results.replica_errors import shape_of

Cases = Iterator[tuple[str, Callable[[], Case]]]


def mlp_case(width: int, units: int, seed: int, kind: tuple[str, bool], dtype: str) -> Case:
    """Norms and residual connections take turns with the seed."""
    form = {"norm": ("layer", "rms")[seed % 2], "residual": seed % 4 > 1, "dtype": dtype}
    goal = 1e-6 if dtype == "float64" else 1e-3
    return Case(random_mlp(width, units, seed, *kind, **form), [(0, units)], goal, seed=seed)


def stack_case(
    width: int, heads: int, layers: int, seed: int, goal: float, dtype: str = "float64", **form: Any
) -> Case:
    oracle = random_model(width, heads, layers, seed, dtype, **form)
    return Case(oracle, [(heads, 2 * width)] * layers, goal, seed=seed)


def mlps(full: bool) -> Cases:
    for kind in KINDS:
        for dtype in ("float64", "float32"):
            name = f"{'gated ' * kind[1]}{kind[0]}, {dtype}"
            for seed in seeds(10 if full else 1):
                yield name, functools.partial(mlp_case, 40, 130, seed, kind, dtype)


def blocks(full: bool) -> Cases:
    yield "one head, width 16", lambda: stack_case(16, 1, 1, seeds(1)[0], 1e-10, **FORMS["GPT-2"])
    for name, form in FORMS.items():
        for seed in seeds(10 if full else 1):
            yield f"{name}'s form", functools.partial(stack_case, 64, 4, 1, seed, 1e-5, **form)


def stacks(full: bool) -> Cases:
    for index, seed in enumerate(seeds(10 if full else 1)):
        for name, form in FORMS.items():
            form = form | {"final_norm": form["norm"], "positions": 24 * (name == "GPT-2")}
            case = functools.partial(stack_case, 64, 4, 2 + index % 3, seed, 1e-4, **form)
            yield f"{name}'s form", case


def defences(full: bool) -> Cases:
    def case(dtype: str = "float64", cap: float | None = None, digits: int | None = None) -> Case:
        shape, form = (32, 2, 2, seeds(1)[0], 1e-2), FORMS["GPT-2"] | {"final_norm": "layer"}
        found = stack_case(*shape, dtype, **form)
        oracle = jx.Oracle.of(found.oracle, max_token_norm=cap and cap * 32**0.5)
        oracle = oracle.rounded(digits=digits) if digits else oracle
        return found._replace(oracle=oracle, clean=stack_case(*shape, **form).oracle)

    yield "none", case
    for cap in (1e5, 1e4, 1e3, 10) if full else ():
        yield f"tokens ≤ {cap:,.0f} × natural", functools.partial(case, cap=cap)
    for digits in (10, 7, 6, 4) if full else ():
        yield f"{digits} digits", functools.partial(case, digits=digits)
    for dtype in ("float32", "bfloat16") if full else ():
        yield dtype, functools.partial(case, dtype)


TABLES: dict[str, Callable[[bool], Cases]] = {
    "mlps": mlps,
    "blocks": blocks,
    "stacks": stacks,
    "defences": defences,
    **replica_real.TABLES,
}


def measure(make: Callable[[], Case], folder: Path | None = None) -> Row:
    """Recovers one black box, and judges the replica on inputs that the run never saw.

    With a folder, the run keeps its journal and its result there.
    """
    case = make()
    started = time.process_time()
    options = {"seed": case.seed, "throw": False, "progress": case.inputs is not None}
    result = jx.extract_replica(
        case.oracle, case.inputs, journal=folder and folder / "journal", **options
    )
    seconds = time.process_time() - started
    if folder:
        result.save(folder / "result", force=True)
    is_whole = isinstance(result.model, jx.Stack) and result.model.outputs == case.oracle.outputs
    error = (
        function_error(result.model, case.clean or case.oracle, case.tests) if is_whole else None
    )
    right = is_whole and shape_of(result.model) == case.shape
    return {
        "status": str(result.status),
        "recovered": bool(result.ok and right and error <= case.goal),
        "wrong but ok": bool(result.ok and error > result.tolerance),
        "error": error,
        "queries": result.queries + result.check_queries,
        "CPU s": seconds,
        "resumed": "replayed_queries" in result.diagnostics,  # The time is then only a part.
        "estimate": result.error_estimate,
    } | (case.more(result.model) if is_whole else {})


def summary(name: str, rows: list[Row]) -> Row:
    if len(rows) == 1:
        return {"black box": name} | rows[0]
    return {
        "black box": name,
        "recovered": f"{sum(row['recovered'] for row in rows)}/{len(rows)}",
        "wrong but ok": sum(row["wrong but ok"] for row in rows),
        "error": max((row["error"] for row in rows if row["status"] == "recovered"), default=None),
        "queries": max(row["queries"] for row in rows),
        "CPU s": float(np.median([row["CPU s"] for row in rows])),
    }


def measure_case(name: str, index: int, full: bool, out: Path) -> Row:
    _, make = list(TABLES[name](full))[index]
    if name not in replica_real.TABLES:
        return measure(make)
    # These are large, so their memory is measured.
    row, peak = in_new_process(measure, make, out / f"{name}-{index}")
    return row | {"peak GB": peak}


def table(name: str, full: bool, out: Path) -> list[Row]:
    by_name: dict[str, list[Row]] = {}
    for index, (label, _) in enumerate(TABLES[name](full)):
        by_name.setdefault(label, []).append(kept(out, measure_case, name, index, full, out))
    return [summary(label, rows) for label, rows in by_name.items()]


def growth() -> list[Row]:
    """Ten times the weights, each from a cold start."""
    rows = []
    for width, units in [(40, 130), (128, 406)]:
        make = functools.partial(mlp_case, width, units, seeds(1)[0], ("gelu", False), "float64")
        row, peak = in_new_process(measure, make)
        figures = {name: row[name] for name in ("error", "queries", "CPU s")}
        rows.append({"width": width, "units": units, **figures, "peak GB": peak})
    return rows


def rows_of(name: str, full: bool, out: Path) -> list[Row]:
    others = {"growth": growth, "student": functools.partial(replica_student.compare, full)}
    return others[name]() if name in others else table(name, full, out)


def run(full: bool, out: Path) -> Tables:
    names = [*TABLES, "growth", "student"] if full else ["mlps", "blocks", "student"]
    return {f"Replicas: {name}": rows_of(name, full, out) for name in names}


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    for each in sys.argv[2:]:
        print(markdown(rows_of(each, True, Path(sys.argv[1]))), flush=True)
