"""Batched linear algebra of our own, on an accelerator when there is enough of it."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import scipy.linalg

from jax_extract.numerics import devices

_WORTH_COMPILING = 2**33
"""Floating-point operations. NumPy does fewer than this in the time of one compilation."""

_WORTH_FACTORING = 32
"""Rows. For smaller matrices, a loop in Python costs more than NumPy's solving afresh each time."""

_BLOCKS_IN_FLIGHT = 4
"""Enough to keep a device busy while the host cuts the next block."""


def mapped(
    kernel: Callable[..., tuple[Any, ...]],
    shared: Any,
    rows: Sequence[np.ndarray],
    *,
    flops: float,
    entries: float,
) -> tuple[np.ndarray, ...]:
    """`kernel(shared, *rows)`, a block of rows at a time.

    The kernel must use only the array API. `flops` and `entries` are the work and the working
    memory that it needs for one row.
    """
    count, in_use = len(rows[0]), devices.current()
    fitting = 2 * devices.chunk_bytes(in_use) / entries  # Four times a chunk, at 8 bytes each.
    blocks = math.ceil(count / 2 ** int(math.log2(max(fitting, 1))))
    size = math.ceil(count / blocks)
    starts = range(0, count, size)
    if not _repays_compiling(count * flops):
        parts = [kernel(shared, *(each[at : at + size] for each in rows)) for at in starts]
        return tuple(map(np.concatenate, zip(*parts, strict=True)))
    parts = []
    with devices.full_precision():
        shared = jax.device_put(shared)
        for at in starts:
            block = (each.take(np.arange(at, at + size), 0, mode="clip") for each in rows)
            parts.append(_compiled(kernel)(shared, *block))
            if len(parts) >= _BLOCKS_IN_FLIGHT:
                parts[-_BLOCKS_IN_FLIGHT] = jax.device_get(parts[-_BLOCKS_IN_FLIGHT])
        return tuple(np.concatenate(each)[:count] for each in zip(*parts, strict=True))


def summed(
    kernel: Callable[..., tuple[Any, ...]], shared: Any, blocks: Sequence[Any], *, flops: float
) -> tuple[np.ndarray, ...]:
    """The sum of `kernel(shared, *block)` over blocks of one shape, for so much work in all."""
    with devices.full_precision():
        if _repays_compiling(flops):
            kernel, shared = _compiled(kernel), jax.device_put(shared)
        total = kernel(shared, *blocks[0])
        for block in blocks[1:]:
            total = tuple(map(operator.add, total, kernel(shared, *block)))
        return tuple(np.asarray(each, np.float64) for each in total)


def solver(matrices: Any) -> Callable[[Any], Any]:
    """A function that divides stacks of columns by these positive definite matrices."""
    if not isinstance(matrices, np.ndarray):
        factor = jax.lax.linalg.cholesky(matrices, symmetrize_input=False)
        return functools.partial(jax.scipy.linalg.cho_solve, (factor, True))
    if matrices.shape[-1] >= _WORTH_FACTORING:
        factorise, solve = scipy.linalg.get_lapack_funcs(("potrf", "potrs"), (matrices,))
        factors, failed = zip(
            *(factorise(m.T, lower=True, clean=False) for m in matrices), strict=True
        )
        if not any(failed):  # Rounding can leave a nearly singular matrix indefinite.
            return lambda columns: np.array(
                [solve(*pair, lower=True)[0] for pair in zip(factors, columns, strict=True)]
            )
    return functools.partial(np.linalg.solve, matrices)


def _repays_compiling(flops: float) -> bool:
    """On a CPU core, XLA took from 0.8 to 2 times as long as NumPy over these kernels."""
    return flops >= _WORTH_COMPILING and devices.current()[0].platform != "cpu"


@functools.cache
def _compiled(kernel: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(kernel)
