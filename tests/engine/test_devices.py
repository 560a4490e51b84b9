"""Work on several devices and hosts, and on an accelerator as far as a CPU can show it."""

import functools
import importlib
import json
import re
import sys

import jax
import numpy as np
import pytest

import jax_extract as jx
from benchmarks.targets import gaussian, oracle_of
from jax_extract.engine import jitted
from jax_extract.numerics import devices, gauss_newton, kernels
from support import finish, start_python, view_of

WORKER = """
import json, sys, jax, numpy as np
if len(sys.argv) > 1:
    address, rank = sys.argv[1:]
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
import jax_extract as jx
from benchmarks.targets import gaussian, oracle_of
from jax_extract.engine import jitted
from jax_extract.engine.meter import Meter
from jax_extract.engine.queries import Pairs
from jax_extract.engine.view import View
from jax_extract.numerics import devices

spread, answer = set(), jitted.answer_chunk
def watched(*arguments):
    spread.add(len(arguments[-1]) // len(arguments[-1].addressable_shards[0].data))
    return answer(*arguments)
jitted.answer_chunk = watched

model, rng = gaussian(3, 1, 0), np.random.default_rng(0)
oracle = oracle_of(model, max_length=3)
result = jx.extract(oracle, jx.Interpolation(heads=1))
pairs = Pairs(*rng.normal(size=(2, 4, 3)), *rng.integers(4, size=(2, 100_000)))
answers = View.of(Meter(oracle)).ask(pairs)[:, 0, 0]
W = rng.normal(size=(7, 1, 2, 2))
with jax.enable_x64(True):
    trials = jx.interpolation_trials(W, np.ones((7, 1, 2)), np.arange(7))
    found = devices.fetch(trials.W)
    fitted = devices.fetch(jx.fit_trials(W, np.ones((7, 1, 2)), np.arange(7), queries=400).W)
errors = [jx.compare(result.model, model), abs(answers - model(pairs.sequences(1))).max(),
          abs(found - W).max(), abs(fitted - W).max()]
print(json.dumps({"spread": list(spread), "queries": result.queries, "errors": errors,
                  "v": result.model.v.tolist()}))
"""


def start(device_count, *arguments):
    return start_python(
        WORKER, *arguments, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=str(device_count)
    )


def right_report(process, device_count):
    """Every chunk was spread over all devices, and the answers, model and trials are right."""
    found = json.loads(finish(process).splitlines()[-1])
    assert found["spread"] == [device_count]
    assert found["queries"] == 35
    assert max(found["errors"]) < 1e-9
    return found


def test_work_is_spread_over_four_devices():
    right_report(start(4), 4)


@pytest.mark.slow
def test_two_processes_stay_in_step(free_address):
    processes = [start(1, free_address, rank) for rank in range(2)]
    try:
        first, second = (right_report(process, 2) for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert first == second


@pytest.fixture
def cuda_programs(monkeypatch):
    """A dict that gains the CUDA form of each jitted function, at the first call of its name."""
    programs = {}

    def watched(compiled):
        def call(*arguments, **options):
            nested = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arguments))
            name = getattr(compiled.__wrapped__, "func", compiled).__name__
            if not nested and name not in programs:
                traced = compiled.trace(*arguments, **options)
                programs[name] = traced.lower(lowering_platforms=("cuda",)).as_text()
            return compiled(*arguments, **options)

        return call

    # Some functions were jitted when their modules were imported, and others will be on demand.
    importlib.import_module("jax_extract.extraction")
    for module in [each for name, each in sys.modules.items() if name.startswith("jax_extract.")]:
        for name, value in vars(module).items():
            if isinstance(value, jax.stages.Wrapped):
                monkeypatch.setattr(module, name, watched(value))
    monkeypatch.setattr(jax, "jit", lambda *a, jit=jax.jit, **k: watched(jit(*a, **k)))
    monkeypatch.setattr(
        gauss_newton, "_compiled", functools.cache(gauss_newton._compiled.__wrapped__)
    )
    monkeypatch.setattr(kernels, "WORTH_COMPILING", 0)
    return programs


def test_a_runs_programs_lower_for_cuda_at_full_precision_with_no_host_callback(cuda_programs):
    oracle = oracle_of(gaussian(2, 1, 0), "float32", max_length=3)
    assert jx.extract(oracle, jx.Isolation(), tolerance=1e-4).ok
    kernels.svd(np.ones((2, 3, 4)))
    assert cuda_programs.keys() >= {"answer_chunk", "_dense_step", "_svd"}
    for name, program in cuda_programs.items():
        assert not re.search(r"custom_call @\w*(callback|lapack)", program), name
        products = re.findall(r"stablehlo\.dot_general.*", program)
        assert all("HIGHEST" in product for product in products), name


def test_chunks_follow_an_accelerators_memory():
    class Card:
        process_index = 0

        def __init__(self, gibibytes):
            self.memory_stats = lambda: {"bytes_limit": gibibytes * 2**30}

    assert devices.chunk_bytes((Card(80),)) == 10 * devices.chunk_bytes((Card(8),))


@pytest.mark.parametrize("width", [16, 128])
def test_a_large_batch_takes_few_launches_on_a_large_device(width, monkeypatch):
    launches, answer = [], jitted.answer_chunk
    monkeypatch.setattr(devices, "chunk_bytes", lambda in_use: 60 * 2**30 // 256)
    monkeypatch.setattr(
        jitted, "answer_chunk", lambda *a: launches.append(len(a[-1])) or answer(*a)
    )
    view_of(oracle_of(gaussian(width, 1, 0), "float32")).ask(np.ones((14_592, 2, width)))
    assert len(launches) <= 4


@pytest.mark.parametrize("budget", [2**22, 2**28])
@pytest.mark.parametrize("length", [1, 2, 16, 256])
def test_no_batch_size_falls_off_a_cliff(budget, length):
    largest = jitted.chunk_sizes(10**7, length, 384 * 4, budget)[0]
    smallest = jitted.chunk_sizes(1, length, 384 * 4, budget)[0]
    for count in np.unique(np.geomspace(1, 10**5, 200).astype(int)).tolist():
        sizes = jitted.chunk_sizes(count, length, 384 * 4, budget)
        assert len(sizes) <= count // largest + 4
        assert count <= sum(sizes) <= max(2 * count, smallest)
