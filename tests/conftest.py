import os
import socket

import jax
import pytest
import threadpoolctl
from flax import serialization

from benchmarks.targets import flax_weights
from jax_extract import checking


def pytest_configure(config):
    """Most of the tests' time is compilation, which workers and child processes can share."""
    settings = {
        "jax_compilation_cache_dir": str(config.cache.mkdir("compilations")),
        "jax_persistent_cache_min_compile_time_secs": 0.1,
    }
    for name, value in settings.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)
    threadpoolctl.threadpool_limits(1)  # Each worker has a core, and idle BLAS threads spin.
    if "not slow" in config.option.markexpr:  # The slow tests keep the compiler that users have.
        os.environ["XLA_FLAGS"] = " ".join([*quick_compilation(), os.environ.get("XLA_FLAGS", "")])


def quick_compilation():
    """Flags that halve the time to compile. The arrays here are too small to run slower for it."""
    yield "--xla_backend_optimization_level=1"
    if jax.__version_info__ < (0, 11):  # XLA aborts on a flag that it has dropped.
        yield "--xla_cpu_use_fusion_emitters=false"
        yield "--xla_cpu_parallel_codegen_split_count=1"


@pytest.fixture
def weights():
    return flax_weights(6, 2, 3, seed=0)


@pytest.fixture
def checkpoint(tmp_path, weights):
    path = tmp_path / "model.msgpack"
    path.write_bytes(serialization.msgpack_serialize({"params": {"attn": weights}}))
    return path


@pytest.fixture
def before_the_check(monkeypatch):
    """A list that gains, as each final check starts, the largest norm of any token so far."""
    largest, check = [], checking.check

    def noting(problem, *arguments):
        largest.append(problem.view.meter.largest_token)
        return check(problem, *arguments)

    monkeypatch.setattr(checking, "check", noting)
    return largest


@pytest.fixture
def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.fixture
def compilations():
    """A list that gains an entry whenever JAX compiles."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
