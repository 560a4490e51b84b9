import json
import re
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

from benchmarks.targets import flax_weights, formula, gaussian, oracle_of
from jax_extract.checking.sensitivity import mixture_derivatives
from jax_extract.checkpoints.running.target import forward_of
from jax_extract.engine import jitted
from jax_extract.experiments.trials import run_trials
from jax_extract.methods.fit import search
from jax_extract.methods.fit.samples import Samples as FitSamples
from jax_extract.methods.interpolation import float_path
from jax_extract.methods.interpolation.schedule import Schedule
from jax_extract.methods.refine import fitting
from jax_extract.methods.stages import belief, bridge, spaces, values, weights
from jax_extract.numerics import devices, regression
from jax_extract.numerics import gauss_newton as solver
from jax_extract.numerics.kernels import _compiled
from jax_extract_models import FlaxAttention
from support import finish, start_python, view_of

WORKER = """
import json, sys, jax, numpy as np
if len(sys.argv) > 1:
    address, rank = sys.argv[1:]
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
import jax_extract as jx
from benchmarks.targets import gaussian, oracle_of
from jax_extract.engine import devices, jitted

spread, answer = set(), jitted.answer_chunk
def watched(*arguments):
    spread.add(len(arguments[-1]) // len(arguments[-1].addressable_shards[0].data))
    return answer(*arguments)
jitted.answer_chunk = watched

model = gaussian(56, 2, 0, biases=True)
result = jx.extract(oracle_of(model))
small = [gaussian(2, 1, seed) for seed in range(7)]
with jax.enable_x64(True):
    W, v = np.stack([m.W for m in small]), np.stack([m.v for m in small])
    trials = jx.interpolation_trials(W, v, np.arange(7))
    found = devices.fetch(trials.W)
print(json.dumps({"spread": list(spread), "queries": [result.queries, result.check_queries],
                  "error": jx.compare(result.model, model), "v": result.model.v.tolist(),
                  "trials": found.tolist()}))
"""


def start(device_count, *arguments):
    return start_python(
        WORKER, *arguments, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=str(device_count)
    )


def report(process):
    return json.loads(finish(process).splitlines()[-1])


@pytest.fixture(scope="module")
def alone():
    return report(start(1))


def assert_same(found, alone, device_count):
    assert found["spread"] == [device_count]
    assert found["queries"] == alone["queries"]
    assert found["error"] < 1e-9
    for name in ("v", "trials"):
        np.testing.assert_allclose(found[name], alone[name], atol=1e-9)


def test_four_devices_give_what_one_gives(alone):
    assert_same(report(start(4)), alone, 4)


def test_two_processes_give_what_one_gives(alone, free_address):
    processes = [start(1, free_address, rank) for rank in range(2)]
    try:
        for process in processes:
            assert_same(report(process), alone, 2)
    finally:
        for process in processes:
            process.kill()


def test_chunks_follow_an_accelerators_memory():
    class Card:
        process_index = 0

        def __init__(self, gibibytes):
            self.memory_stats = lambda: {"bytes_limit": gibibytes * 2**30}

    assert devices.chunk_bytes((Card(80),)) == 10 * devices.chunk_bytes((Card(8),))


@pytest.mark.parametrize("width", [16, 384])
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


def samples(width):
    return fitting.Samples(*np.ones((2, 1, 8, width)), *np.ones((3, 1, 8)))


def unmixing_kernels():
    """These share one call of `jax.jit`."""
    ones, maps = np.ones, weights._Maps(np.ones((6, 4)), np.ones((2, 2, 8)), np.ones((2, 2, 4)))
    fitted = ones((2, 7, 4)), ones((5, 3, 7)), ones((5, 7)), *ones((2, 5, 3, 2)), ones((3, 2, 1))
    every = [
        (spaces._singular, (), ones((3, 4, 8))),
        (values._factored, (), ones((2, 6, 8))),
        (bridge._split, (ones((2, 8)), ones((3, 3))), ones((5, 3, 2)), ones((5, 3, 2, 8))),
        (belief._turning_misfit, *fitted),
        (belief._still_misfit, *fitted),
        (weights._solve, maps, ones((5, 2, 6)), ones((5, 8))),
        (regression._given, (), ones((3, 2, 9)), ones((3, 2, 9)), ones((3, 9, 4)), ones((3, 4, 4))),
    ]
    return {kernel.__name__: (_compiled(kernel), *rest) for kernel, *rest in every}


def kernels():
    ones, schedule = np.ones, Schedule(3, 3, affine=True)
    params = ones((2, 3, 3)), ones((2, 3)), ones((2, 3)), ones(3), ones(())
    layer = {"attention": flax_weights(4, 2, 2, 0), "readout": ones(4, "float32")}
    return {
        "formula": (jitted.answer_chunk, formula, (), params, ones((8, 2, 3))),
        "flax": (
            jitted.answer_chunk,
            forward_of(FlaxAttention(2, 2)),
            (),
            (layer,),
            ones((8, 2, 4), "float32"),
        ),
        "build": (
            jitted.build_chunk,
            ones((4, 3)),
            ones((4, 3)),
            ones((8, 2), int),
            2,
            np.dtype("float32"),
        ),
        "solve": (
            float_path.solve,
            schedule,
            3,
            ones((3, 3)),
            ones((4, 3)),
            ones((schedule.decodings, 6)),
            ones(7),
        ),
        "sensitivity": (mixture_derivatives, ones((4, 16)), ones((4, 16))),
        **unmixing_kernels(),
        **{
            name: (
                solver.step,
                fitting.misfit,
                ones((1, fitting.unknowns(2, d))),
                ones(1),
                samples(d),
                False,
            )
            for name, d in (("dense fit", 3), ("matrix-free fit", 40))
        },
        "search": (
            search._descend,
            heads := search._Heads(ones((2, 3, 16)), ones((2, 4, 16)), ones((2, 3, 8))),
            optax.ScaleByAdamState(np.zeros(2, np.int32), heads, heads),
            FitSamples(*(ones((5, 7, *more)) for more in ((3,), (4,), (), (3,), (1,), ()))),
            0.1,
        ),
        "trials": (
            run_trials,
            Schedule(3, 2),
            devices.current()[:1],
            ones((5, 2, 3, 3)),
            ones((5, 2, 3)),
            np.arange(5),
            1.0,
            0.0,
            1e-2,
        ),
    }


@pytest.mark.parametrize("name", kernels())
def test_every_kernel_lowers_for_cuda_at_full_precision_with_no_host_callback(name):
    kernel, *arguments = kernels()[name]
    with devices.full_precision():
        module = jax.export.export(kernel, platforms=["cuda"])(*arguments).mlir_module()
    calls = re.findall(r"custom_call @(\w+)", module)
    assert [call for call in calls if "callback" in call or "lapack" in call] == []
    assert all("HIGHEST" in line for line in module.splitlines() if "stablehlo.dot_general" in line)


def test_the_list_of_kernels_is_complete():
    sources = Path(jitted.__file__).parents[1].rglob("*.py")
    # The checkpoint code jits only a user's function or an export, to compare its answers.
    text = "".join(path.read_text("utf-8") for path in sources if "checkpoints" not in path.parts)
    count = text.count("jax.jit") - 1 + text.count("= mapped(") + text.count("= summed(")
    count += 1  # The polish chooses between two kernels in one call.
    assert count == len({entry[0] for entry in kernels().values()})
