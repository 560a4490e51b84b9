"""The query engine's throughput, as ratios within one run."""

import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jax_extract as jx
from benchmarks.measure import FIRST_SEED, Row, Tables, best_times, in_new_process, seeds
from benchmarks.real import MINILM
from benchmarks.targets import flax_weights, gaussian, oracle_of
from jax_extract.checkpoints.running.target import open_target
from jax_extract.engine.meter import Meter
from jax_extract.engine.queries import Pairs
from jax_extract.engine.view import View
from jax_extract.methods.interpolation.schedule import Schedule
from jax_extract.numerics.devices import full_precision
from jax_extract_models import FlaxAttention, PaperAttention

CHUNK = 512
# Times the squared width: a projection of the query, two each for keys and values, and the output.
OPERATIONS_A_QUERY = 12


def paper_setup(width: int, heads: int) -> tuple[Callable[..., Any], Any, Pairs]:
    model, schedule = gaussian(width, heads, FIRST_SEED), Schedule(width, heads)
    pairs = schedule.pairs(*schedule.directions(1.0, np.random.default_rng(0)))
    return PaperAttention(heads).apply, {"params": {"W": model.W, "v": model.v}}, pairs


def view_of(oracle: jx.Oracle) -> View:
    return View.of(Meter(oracle))


def in_chunks(fn: Callable[[np.ndarray], Any], pairs: Pairs) -> list[Any]:
    starts = range(0, len(pairs), CHUNK)
    return [fn(pairs[start : start + CHUNK].sequences(m)) for m in pairs.copies for start in starts]


def paper_schedule(width: int, heads: int) -> list[Row]:
    apply, variables, pairs = paper_setup(width, heads)
    W, v = variables["params"].values()
    view, sample = view_of(jx.Oracle.from_jax(apply, params=variables, width=width)), pairs[:100]
    single = jax.jit(apply)
    with full_precision():
        on_device = jax.device_put(variables)

    def one_at_a_time() -> list[float]:
        with full_precision():
            return [float(single(on_device, X)) for m in sample.copies for X in sample.sequences(m)]

    def numpy(X: np.ndarray) -> np.ndarray:
        scores = X @ (X[:, -1] @ W.reshape(-1, width).T).reshape(len(X), heads, width).swapaxes(
            1, 2
        )
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        values = (X.reshape(-1, width) @ v.T).reshape(weights.shape)
        return np.sum((weights * values).sum(axis=1) / weights.sum(axis=1), axis=1)

    jobs = {
        "engine": lambda: view.ask(pairs),
        "single jitted calls": one_at_a_time,
        "batched NumPy": lambda: in_chunks(numpy, pairs),
    }
    rates = {
        name: len(sample if job is one_at_a_time else pairs) * len(pairs.copies) / seconds
        for (name, seconds), job in zip(best_times(jobs).items(), jobs.values(), strict=True)
    }
    return [
        {"way": name, "queries a second": rate, "engine ÷ this": rates["engine"] / rate}
        for name, rate in rates.items()
    ]


def ask_schedule(width: int, heads: int) -> int:
    apply, variables, pairs = paper_setup(width, heads)
    view = view_of(jx.Oracle.from_jax(apply, params=variables, width=width))
    return view.ask(pairs).size + len(view.ask(pairs.q[:1, None]))


def torch_layer(
    weights: dict[str, Any], readout: np.ndarray, dtype: str
) -> Callable[[np.ndarray], Any]:
    """The same work as ours: only the last token is a query."""
    import torch

    width, heads, _ = weights["query"]["kernel"].shape
    layer = torch.nn.MultiheadAttention(
        width, heads, batch_first=True, dtype=getattr(torch, dtype)
    ).eval()
    vector = torch.from_numpy(readout)

    @torch.inference_mode()
    def forward(X: np.ndarray) -> Any:
        tokens = torch.from_numpy(X.astype(dtype, copy=False))
        return layer(tokens[:, -1:], tokens, tokens, need_weights=False)[0][:, 0] @ vector

    return forward


def flax_setup(dtype: str, count: int, width: int, heads: int) -> tuple[View, Pairs, Any]:
    """A layer with its parameters, and two-token queries, which nearly all of isolation's are."""
    rng = np.random.default_rng(0)
    weights = jax.tree.map(lambda a: a.astype(dtype), flax_weights(width, heads, width // heads, 0))
    readout = rng.normal(size=width).astype(dtype)
    variables = {"params": {"attention": weights, "readout": readout}}
    apply = FlaxAttention(heads, width // heads).apply
    view = view_of(jx.Oracle.from_jax(apply, params=variables, width=width, dtype=dtype))
    pairs = Pairs(*rng.normal(size=(2, width, width)), *np.divmod(np.arange(count), width))
    return view, pairs, (weights, readout)


def flax_layer(dtype: str, count: int, width: int = 384, heads: int = 12) -> Row:
    view, pairs, (weights, readout) = flax_setup(dtype, count, width, heads)
    side = 2048
    square = np.random.default_rng(0).normal(size=(side, side)).astype(dtype)
    with full_precision():
        on_device = jax.device_put(square)

    def jax_matmul() -> None:
        with full_precision():
            (on_device @ on_device).block_until_ready()

    jobs = {"engine": lambda: view.ask(pairs), "JAX": jax_matmul, "NumPy": lambda: square @ square}
    if importlib.util.find_spec("torch"):
        jobs["torch"] = functools.partial(in_chunks, torch_layer(weights, readout, dtype), pairs)
    times = best_times(jobs, repeats=5)
    achieved, peak = (
        count * OPERATIONS_A_QUERY * width**2 / times["engine"],
        2 * side**3 / min(times["JAX"], times["NumPy"]),
    )
    return {
        "precision": dtype,
        "queries a second": count / times["engine"],
        "engine, GFLOP/s": achieved / 1e9,
        "best matmul, GFLOP/s": peak / 1e9,
        "share": achieved / peak,
        "engine ÷ PyTorch": times["torch"] / times["engine"] if "torch" in times else None,
    }


def whole_extraction(dtype: str) -> Row:
    """An extraction, against the warm layer on as many ready-made queries."""
    target = open_target(f"hf:{MINILM}", layer=0)
    cold = jx.extract(target.black_box(dtype), seed=FIRST_SEED)
    params = {"attention": target.weights, "readout": target.readout}
    layer = jax.jit(FlaxAttention(target.layer.heads, target.layer.head_size).apply)
    X = np.random.default_rng(0).normal(size=(CHUNK, 2, target.layer.width))
    with full_precision():
        inputs = jax.device_put(jax.tree.map(lambda a: a.astype(dtype), ({"params": params}, X)))

    def bare() -> None:
        with full_precision():
            jax.block_until_ready(
                [layer(*inputs) for _ in range((cold.queries + cold.check_queries) // CHUNK)]
            )

    times = best_times(
        {"bare": bare, "warm": lambda: jx.extract(target.black_box(dtype), seed=FIRST_SEED)}, 2
    )
    return {
        "precision": dtype,
        "bare layer, s": times["bare"],
        "extraction ÷ bare": times["warm"] / times["bare"],
        "with compilation": cold.seconds / times["bare"],
    }


def sequential_calls(dtype: str, runs: int) -> Row:
    """Each call waits for the one before, which is what a remote or an accelerated layer feels."""
    calls, recovered = [], 0
    for seed in seeds(runs):
        truth, sizes = gaussian(16, 12, seed), []
        layer = oracle_of(truth, dtype)

        def counted(
            X: np.ndarray, layer: jx.Oracle = layer, sizes: list[int] = sizes
        ) -> np.ndarray:
            sizes.append(len(X))
            return layer(X)

        recovered += jx.extract(
            jx.Oracle.from_batched(counted, width=16, dtype=dtype), seed=seed, throw=False
        ).ok
        calls.append(len(sizes))
    return {
        "precision": dtype,
        "recovered": f"{recovered}/{runs}",
        "median calls": int(np.median(calls)),
        "most calls": max(calls),
    }


def run(full: bool, out: Path) -> Tables:
    width = 64 if full else 24
    queries, memory = in_new_process(ask_schedule, 2 * width, 8)
    dtypes = ("float64", "float32")
    tables = {
        f"The paper's schedule at ({width}, 8)": paper_schedule(width, 8),
        f"Memory at ({2 * width}, 8)": [{"queries": queries, "peak GB": memory}],
        "A MiniLM-sized Flax layer": [
            flax_layer(dtype, 2**15 if full else 2**12) for dtype in dtypes
        ],
        "Calls at (16, 12)": [sequential_calls(dtype, 20 if full else 1) for dtype in dtypes],
    }
    if full:
        tables["A whole MiniLM extraction"] = [
            in_new_process(whole_extraction, dtype)[0] for dtype in dtypes
        ]
    return tables
