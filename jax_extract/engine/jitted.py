"""Black boxes written in JAX: jitted, batched, and sharded over the devices.

Chunks come in two sizes a length, so the number of compilations does not grow with the number
of queries.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jax_extract.engine import devices
from jax_extract.engine.queries import Backend, Batch, Pairs, Tally, wrong_shape

_SMALL_CHUNK = 48
_LARGEST_CHUNK = 2**16


@functools.partial(jax.jit, static_argnames=("fn", "answer_shape"))
def answer_chunk(
    fn: Callable[[Any, Array], Any],
    answer_shape: tuple[int, ...],
    params: Any,
    X: Float[Array, "chunk length width"],
) -> Float[Array, "chunk *outputs"]:
    """The black box on one chunk. Parameters are an argument, so new ones do not recompile."""

    def one(sequence: Array) -> Array:
        answer = fn(params, sequence)
        if not isinstance(answer, jax.Array | np.ndarray | np.number | float | int):
            raise wrong_shape(f"a {type(answer).__name__}", answer_shape)
        answer = jnp.asarray(answer)
        if answer.shape != answer_shape or jnp.iscomplexobj(answer):
            raise wrong_shape(f"{answer.dtype} of shape {answer.shape}", answer_shape)
        return answer

    return jax.vmap(one)(X)


@functools.partial(jax.jit, static_argnames=("copies", "dtype"))
def build_chunk(
    u: Float[Array, "rows width"],
    q: Float[Array, "columns width"],
    indices: Int[Array, "chunk 2"],
    copies: int,
    dtype: np.dtype,
) -> Float[Array, "chunk copies+1 width"]:
    """Write out the sequences [q+u, q, …, q] on the device."""
    is_first = jnp.arange(copies + 1)[:, None] == 0
    last = q[indices[:, 1], None]
    return jnp.where(is_first, last + u[indices[:, 0], None], last).astype(dtype)


def jitted_backend(
    fn: Callable[[Any, Array], Any], params: Any, dtype: np.dtype, answer_shape: tuple[int, ...]
) -> Backend:
    """Answer batches with `fn(params, X)` on the devices that are current now."""
    in_use = devices.current()
    small = _SMALL_CHUNK * len(in_use)
    budget = devices.chunk_bytes(in_use)
    with devices.full_precision():
        params = jax.tree.map(lambda leaf: devices.place(leaf, in_use), params)

    def chunks(count: int, length: int, width: int) -> Iterator[np.ndarray]:
        """The positions in each chunk. The last is padded by repeating its final query."""
        fits = max(budget // (length * width * dtype.itemsize), _SMALL_CHUNK)
        large = min(2 ** round(np.log2(fits)), _LARGEST_CHUNK) * len(in_use)
        start = 0
        while start < count:
            size = large if count - start > large // 3 else small
            yield np.minimum(np.arange(start, start + size), count - 1)
            start += size

    def run(built: Iterator[jax.Array], count: int) -> np.ndarray:
        pending = [answer_chunk(fn, answer_shape, params, X) for X in built]
        return np.concatenate([devices.fetch(part) for part in pending])[:count].astype(np.float64)

    def written_out(X: np.ndarray, tally: Tally) -> np.ndarray:
        tally(len(X), X.shape[1])
        X = X.astype(dtype)
        return run((devices.place(X[part], in_use, True) for part in chunks(*X.shape)), len(X))

    def generated(pairs: Pairs, tally: Tally) -> Iterator[np.ndarray]:
        count, width = len(pairs), pairs.q.shape[1]
        u, q = (devices.place(_padded(table), in_use) for table in (pairs.u, pairs.q))
        indices = np.stack([pairs.rows, pairs.columns], axis=1).astype(np.int32)
        for m in pairs.copies:
            tally(count, m + 1)
            parts = (devices.place(indices[at], in_use, True) for at in chunks(count, m + 1, width))
            yield run((build_chunk(u, q, part, m, dtype) for part in parts), count)

    def answer(batch: Batch, tally: Tally) -> np.ndarray:
        with devices.full_precision():
            if not isinstance(batch, Pairs):
                return written_out(batch, tally)
            # Tables only pay when their rows are used many times.
            if len(batch) < 4 * (len(batch.u) + len(batch.q)) or len(batch) < 16 * small:
                answers = [written_out(batch.sequences(m), tally) for m in batch.copies]
            else:
                answers = list(generated(batch, tally))
            return np.stack(answers, axis=1)

    return answer


def _padded(table: np.ndarray) -> np.ndarray:
    """Round the number of rows up to one of a few sizes, so that few shapes are compiled."""
    rows = table.shape[1] + 1
    while rows < len(table):
        rows *= 2
    return np.pad(table, ((0, rows - len(table)), (0, 0)))
