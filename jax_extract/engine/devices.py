"""Where jitted work runs: the devices in use, and arrays spread over them."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_CPU_CHUNK_BYTES = 2**22
"""A CPU is fastest when a chunk's tokens and activations stay in cache."""

_ACTIVATION_ALLOWANCE = 256
"""An accelerator's chunk takes this fraction of its memory; the black box needs the rest."""


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Let float64 be float64, and keep float32 matmuls out of TF32 and bfloat16.

    JAX's settings are thread-local, so every call into JAX enters this anew.
    """
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        yield


def current() -> tuple[jax.Device, ...]:
    """All devices, on all hosts, of the kind that `jax.default_device` selects."""
    default = jax.default_device.value
    return tuple(jax.devices(getattr(default, "platform", default)))


def describe() -> str:
    devices = current()
    return f"{len(devices)} × {devices[0].device_kind}"


def chunk_bytes(devices: tuple[jax.Device, ...]) -> int:
    """How many bytes of tokens one device should be given at a time."""
    local = next(device for device in devices if device.process_index == jax.process_index())
    memory = (local.memory_stats() or {}).get("bytes_limit")
    return memory // _ACTIVATION_ALLOWANCE if memory else _CPU_CHUNK_BYTES


@functools.cache
def sharding(devices: tuple[jax.Device, ...], split: bool) -> NamedSharding:
    """Split an array's first axis over the devices, or copy the whole array to each."""
    mesh = Mesh(np.array(devices), ("batch",))
    return NamedSharding(mesh, PartitionSpec("batch") if split else PartitionSpec())


def place(array: Any, devices: tuple[jax.Device, ...], split: bool = False) -> jax.Array:
    """Put on the devices an array of which every host holds the same copy."""
    target = sharding(devices, split)
    if target.is_fully_addressable:
        return jax.device_put(array, target)
    array = np.asarray(array)
    return jax.make_array_from_callback(array.shape, target, array.__getitem__)


def fetch(array: jax.Array) -> np.ndarray:
    """The whole of an array, on this host."""
    if array.is_fully_addressable:
        return np.asarray(array)
    return multihost_utils.process_allgather(array, tiled=True)
