"""Batched linear algebra, compiled by XLA in a few shapes, on a CPU or an accelerator alike.

A kernel is a function of some shared arrays and of a batch of rows. It uses only the operations
that NumPy and JAX both have, so a batch too small to repay a compilation runs as it stands.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jax_extract.numerics import devices

WORTH_COMPILING = 2**27  # Floating-point operations. NumPy does fewer in a hundredth of a second.
_WORK_A_BYTE = 256  # Operations a launch, for each byte of a chunk. That makes 2^30 on a CPU.
_LAUNCHES_IN_FLIGHT = 4  # Enough to keep a device busy while the host cuts the next chunk.
_SIZES_AN_OCTAVE = 8  # Padding to the next of them adds at most an eighth to the work.


def round_count(count: int) -> int:
    """Rounds a count up to one of a few in its octave, so that few shapes are compiled."""
    octave = 2 ** count.bit_length() // 2  # The power of 2 at or under the count.
    return count + -count % max(octave // _SIZES_AN_OCTAVE, 1)


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """`function(shared, *rows)`, with the shared arrays uploaded once and kept on the device.

    Attributes:
        function: It returns a tuple of arrays, each with one entry for each row.
        shared: A pytree of the arrays that all rows use.
    """

    function: Callable[..., tuple[Any, ...]]
    shared: Any = ()

    def __call__(self, *rows: np.ndarray, work: float) -> tuple[np.ndarray, ...]:
        """Returns the function's arrays for all rows, of which each takes `work` operations.

        Rows go in chunks of one size, a power of 2, and the last chunk repeats its final row.
        """
        count = len(rows[0])
        if count * work < WORTH_COMPILING:
            return self.function(self.shared, *rows)
        fitting = max(_WORK_A_BYTE * devices.chunk_bytes(devices.current()) / work, 1)
        size = 2 ** min(math.floor(math.log2(fitting)), math.ceil(math.log2(count)))
        compiled = jax.jit(self.function)
        parts = []
        with devices.full_precision():
            for start in range(0, count, size):
                chosen = np.arange(start, start + size).clip(max=count - 1)
                parts.append(compiled(self._on_device, *(each[chosen] for each in rows)))
                if len(parts) >= _LAUNCHES_IN_FLIGHT:  # Older results leave the device.
                    parts[-_LAUNCHES_IN_FLIGHT] = jax.device_get(parts[-_LAUNCHES_IN_FLIGHT])
            return tuple(np.concatenate(each)[:count] for each in zip(*parts, strict=True))

    @functools.cached_property
    def _on_device(self) -> Any:
        return jax.device_put(self.shared)


def svd(matrices: np.ndarray) -> tuple[np.ndarray, ...]:
    """Returns the thin singular value decomposition of each matrix of a stack."""
    return Kernel(_svd)(matrices, work=20 * matrices[0].size * min(matrices.shape[1:]))


def triangle(matrices: np.ndarray) -> np.ndarray:
    """Returns the R of the QR decomposition of each matrix of a stack."""
    return Kernel(_triangle)(matrices, work=2 * matrices[0].size * matrices.shape[2])[0]


def _triangle(_: Any, matrices: Any) -> tuple[Any, ...]:
    return (matrices.__array_namespace__().linalg.qr(matrices, mode="r"),)


def _svd(_: Any, matrices: Any) -> tuple[Any, ...]:
    xp = matrices.__array_namespace__()
    # Our matrices are wide, and LAPACK is faster on tall ones.
    right, strengths, left = xp.linalg.svd(matrices.mT, full_matrices=False)
    return left.mT, strengths, right.mT
