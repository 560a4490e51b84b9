"""What a GPU gains over its host's CPU. It downloads nothing.

    python -m benchmarks.gpu [--small] [--out FOLDER]

Each job runs on the GPU, and then on the CPU. With no GPU, only the CPU's rows are measured.
Compilations are cached in the folder, so a second run shows their warm cost.
"""

import argparse
import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jax_extract as jx
from benchmarks import engine
from benchmarks.measure import FIRST_SEED, Row, machine, markdown
from benchmarks.replica_boxes import FORMS, function_error, random_model
from benchmarks.sublayers import as_target, random_layer
from jax_extract.disk import files
from jax_extract.numerics.devices import full_precision

_COMPILING = "/jax/core/compile/backend_compile_duration"  # It includes reading the disk cache.


@contextlib.contextmanager
def compile_times() -> Iterator[list[float]]:
    """Yields a list that gains the seconds of each compilation."""
    seconds: list[float] = []

    def listen(event: str, duration: float, **_: Any) -> None:
        if event == _COMPILING:
            seconds.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seconds
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def timed(job: Callable[[], Any], runs: int = 1) -> tuple[Any, Row]:
    """Returns a job's outcome, the last run's seconds less compiling, and all the compiling."""
    compiling = 0.0
    for _ in range(runs):
        with compile_times() as seconds:
            started = time.perf_counter()
            outcome = jax.block_until_ready(job())
            elapsed = time.perf_counter() - started
        compiling += sum(seconds)
    return outcome, {"s": elapsed - sum(seconds), "compiling, s": compiling}


def layer_queries(dtype: str, width: int, heads: int, count: int, side: int) -> Row:
    """Two-token queries to a Flax layer, beside a product of square matrices on the same device."""
    view, pairs, _ = engine.flax_setup(dtype, count, width, heads)
    _, times = timed(lambda: view.ask(pairs), runs=2)
    with full_precision():
        square = jax.device_put(np.random.default_rng(0).normal(size=(side, side)).astype(dtype))
        _, of_matmul = timed(lambda: square @ square, runs=3)
    achieved = count * engine.OPERATIONS_A_QUERY * width**2 / times["s"]
    share = achieved / (2 * side**3 / of_matmul["s"])
    return times | {"queries": count, "a second": count / times["s"], "share of matmul": share}


def paper_queries(width: int, heads: int) -> Row:
    apply, variables, pairs = engine.paper_setup(width, heads)
    view = engine.view_of(jx.Oracle.from_jax(apply, params=variables, width=width))
    answers, times = timed(lambda: view.ask(pairs), runs=2)
    return times | {"queries": answers.size, "a second": answers.size / times["s"]}


def trials(run: Callable[..., Any], width: int, heads: int, count: int) -> Row:
    rng = np.random.default_rng(FIRST_SEED)
    W, v = rng.normal(size=(count, heads, width, width)), rng.normal(size=(count, heads, width))
    with jax.enable_x64(True):
        found, times = timed(lambda: run(W, v, np.arange(count)), runs=2)
    return times | {"a second": count / times["s"], "recovered": f"{found.ok.sum()}/{count}"}


def _of_a_result(result: jx.Result, error: float | None) -> Row:
    queries = result.queries + result.check_queries
    return {"queries": queries, "recovered": f"{result.ok:d}/1", "error": error}


def layer(width: int, heads: int) -> Row:
    oracle, truth = as_target(*random_layer(width, heads, FIRST_SEED, "layer"), "float32")
    result, times = timed(lambda: jx.extract(oracle, seed=FIRST_SEED, throw=False))
    return times | _of_a_result(result, result.model and jx.compare(result.model, truth))


def block(width: int, heads: int) -> Row:
    oracle = random_model(width, heads, 1, FIRST_SEED, **FORMS["GPT-2"])
    result, times = timed(lambda: jx.extract_replica(oracle, seed=FIRST_SEED, throw=False))
    return times | _of_a_result(result, function_error(result.model, oracle) if result.ok else None)


def jobs(is_small: bool, is_gpu: bool) -> Iterator[tuple[str, Callable[[], Row]]]:
    """Yields each job with its name. A GPU gets larger batches, since small ones leave it idle."""
    more = 16 if is_gpu and not is_small else 1
    width, heads = (16, 2) if is_small else (768, 12)
    count, side = (256, 64) if is_small else (2**14 * more, 2048 * (1 + is_gpu))
    for dtype in ("float32", "float64"):
        job = functools.partial(layer_queries, dtype, width, heads, count, side)
        yield f"the engine at ({width}, {heads}), {dtype}", job
    shape = (4, 2) if is_small else (128, 8)
    yield f"the paper's queries at {shape}", functools.partial(paper_queries, *shape)

    shape, count = ((2, 1), 2) if is_small else ((8, 2), 4096 * more)
    job = functools.partial(trials, jx.interpolation_trials, *shape, count)
    yield f"interpolation_trials at {shape}", job
    shape, count = ((2, 1), 2) if is_small else ((8, 4), 256 * more)
    job = functools.partial(trials, functools.partial(jx.fit_trials, queries=4000), *shape, count)
    yield f"fit_trials at {shape}", job

    yield f"a layer at ({width}, {heads}), float32", functools.partial(layer, width, heads)
    shape = (16, 1) if is_small else (64, 4)
    yield f"a block replica at {shape}", functools.partial(block, *shape)


def measure(is_small: bool, out: Path) -> list[Row]:
    """Returns a row for each job on each device. The files are rewritten after every row."""
    out.mkdir(parents=True, exist_ok=True)
    about = machine()
    hardware = ", ".join(f"{key}: {value}" for key, value in about.items())
    rows: list[Row] = []
    for device in dict.fromkeys([jax.devices()[0], jax.devices("cpu")[0]]):
        for name, job in jobs(is_small, device.platform != "cpu"):
            with jax.default_device(device):
                rows.append({"job": name, "device": device.device_kind} | job())
            print(rows[-1], flush=True)
            text = f"{markdown(rows)}\n{hardware}\n"
            (out / "gpu.md").write_text(text, encoding="utf-8")
            (out / "gpu.json").write_text(files.to_json({"machine": about, "rows": rows}))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try the benchmark")
    parser.add_argument("--out", type=Path, default=Path("out/gpu"))
    arguments = parser.parse_args()
    jax.config.update("jax_compilation_cache_dir", str(arguments.out / "compilations"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
    if jax.default_backend() == "cpu":
        print('JAX finds no GPU, so only the CPU is measured. For CUDA: pip install ".[cuda]"')
    print(markdown(measure(arguments.small, arguments.out)))


if __name__ == "__main__":
    main()
