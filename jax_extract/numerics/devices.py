"""Where jitted work runs: the devices in use, and arrays spread over them."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_CPU_CHUNK_BYTES = 2**22  # A CPU is fastest when a chunk's tokens and activations stay in cache.
_ACTIVATION_ALLOWANCE = 256  # A chunk takes this fraction of an accelerator's memory.


@dataclasses.dataclass(frozen=True)
class Settings:
    """The settings of JAX that change what a function computes. The defaults suit our own code.

    Attributes:
        x64: Whether 64-bit types exist. This also decides which numbers a key draws.
        mesh: The mesh of `jax.set_mesh`, or None.
    """

    x64: bool = True
    mesh: Mesh | None = None

    @classmethod
    def current(cls) -> "Settings":
        """Returns the settings that the caller has now."""
        has_mesh = not jax.sharding.get_abstract_mesh().empty
        return cls(jax.enable_x64.value, jax.sharding.get_mesh() if has_mesh else None)

    def allowing(self, dtype: np.dtype) -> "Settings":
        """Returns these settings, with x64 turned on only if numbers of this type need it."""
        return dataclasses.replace(self, x64=self.x64 or dtype == np.float64)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Applies the settings, and keeps float32 matmuls out of TF32 and bfloat16.

        JAX's settings are thread-local, so every call into JAX enters this anew.
        """
        with contextlib.ExitStack() as stack:
            stack.enter_context(jax.enable_x64(self.x64))
            stack.enter_context(jax.default_matmul_precision("highest"))
            has_mesh = not jax.sharding.get_abstract_mesh().empty
            if has_mesh or self.mesh is not None:
                # A caller's `jit` keeps the mesh that it has.
                with contextlib.suppress(ValueError):
                    stack.enter_context(jax.set_mesh(self.mesh))
            yield


def full_precision() -> contextlib.AbstractContextManager[None]:
    """Lets our own code run in true float64 and float32, outside any mesh that the user has set."""
    return Settings().applied()


def current() -> tuple[jax.Device, ...]:
    """Returns all devices, on all hosts, of the kind that `jax.default_device` selects."""
    default = jax.default_device.value
    return tuple(jax.devices(getattr(default, "platform", default)))


def describe() -> str:
    devices = current()
    return f"{len(devices)} × {devices[0].device_kind}"


def chunk_bytes(devices: tuple[jax.Device, ...]) -> int:
    """Returns how many bytes of tokens one device should be given at a time."""
    local = next(device for device in devices if device.process_index == jax.process_index())
    memory = (local.memory_stats() or {}).get("bytes_limit")
    return memory // _ACTIVATION_ALLOWANCE if memory else _CPU_CHUNK_BYTES


@functools.cache
def sharding(devices: tuple[jax.Device, ...], split: bool) -> NamedSharding:
    """Splits an array's first axis over the devices, or copies the whole array to each."""
    mesh = Mesh(np.array(devices), ("batch",))
    return NamedSharding(mesh, PartitionSpec("batch") if split else PartitionSpec())


def place(array: Any, devices: tuple[jax.Device, ...], split: bool = False) -> jax.Array:
    """Puts on the devices an array of which every host holds the same copy."""
    return _put(array, sharding(devices, split))


def place_on_mesh(array: Any, mesh: Mesh) -> jax.Array:
    """Copies an array to every device of a user's mesh."""
    target = NamedSharding(mesh, PartitionSpec())
    return jax.device_put(array, target) if isinstance(array, jax.Array) else _put(array, target)


def _put(array: Any, target: NamedSharding) -> jax.Array:
    if isinstance(array, np.ndarray):
        # JAX remembers the float32 form of an array that a function closed over with x64 off.
        array = array.view()
    if target.is_fully_addressable:
        return jax.device_put(array, target)
    array = np.asarray(array)
    return jax.make_array_from_callback(array.shape, target, array.__getitem__)


def fetch(array: jax.Array) -> np.ndarray:
    """Returns the whole of an array, on this host."""
    if array.is_fully_addressable:
        return np.asarray(array)
    return multihost_utils.process_allgather(array, tiled=True)
