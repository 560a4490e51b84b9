"""Black boxes written in JAX: jitted, batched, and sharded over the devices.

Chunks come in a few sizes a length, so the number of compilations does not grow with the number
of queries.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jax_extract.engine.queries import Backend, Batch, Pairs, wrong_shape
from jax_extract.numerics import devices

_LARGEST_CHUNK = 2**16  # Sequences. Larger launches gain nothing, even on an accelerator.
_SIZE_RATIO = 8  # Between one size of chunk and the next. Each size costs a compilation.
_LAUNCHES = 4  # Of one size for the rest of a batch, so padding at most doubles the work.
_CALL_ENTRIES = 2**26  # The tokens of one call, whose chunks are all launched before any is read.


@functools.partial(jax.jit, static_argnames=("fn", "wanted", "last"))
def answer_chunk(
    fn: Callable[[Any, Array], Any],
    wanted: tuple[int, ...],
    last: bool,
    params: Any,
    X: Float[Array, "chunk length width"],
) -> Float[Array, "chunk *outputs"]:
    """Runs the black box on one chunk. Parameters are an argument, so new ones do not recompile.

    Args:
        wanted: The shape that `fn` must return for one sequence.
        last: Whether to keep only the last position of that.
    """

    def one(sequence: Array) -> Array:
        answer = fn(params, sequence)
        if not isinstance(answer, jax.Array | np.ndarray | np.number | float | int):
            raise wrong_shape(f"a {type(answer).__name__}", wanted)
        answer = jnp.asarray(answer)
        if answer.shape != wanted or jnp.iscomplexobj(answer):
            raise wrong_shape(f"{answer.dtype} of shape {answer.shape}", wanted)
        return answer[-1] if last else answer

    return jax.vmap(one)(X)


@functools.partial(jax.jit, static_argnames=("copies", "dtype"))
def build_chunk(
    u: Float[Array, "rows width"],
    q: Float[Array, "columns width"],
    indices: Int[Array, "chunk 2"],
    copies: int,
    dtype: np.dtype,
) -> Float[Array, "chunk copies+1 width"]:
    """Writes out the sequences [q+u, q, …, q] on the device."""
    is_first = jnp.arange(copies + 1)[:, None] == 0
    last = q[indices[:, 1], None]
    return jnp.where(is_first, last + u[indices[:, 0], None], last).astype(dtype)


def chunk_sizes(count: int, length: int, token_bytes: int, budget: int) -> list[int]:
    """Returns the rows of each launch that answers `count` sequences on one device.

    The largest chunk fills `budget` bytes. The smallest holds as many tokens as take no longer
    than a launch does: 128 on a CPU, and up to 4,096 on an accelerator, whose budget is larger.
    """
    largest = min(2 ** round(np.log2(max(budget / (length * token_bytes), 1))), _LARGEST_CHUNK)
    free_tokens = np.clip(budget // 2**15, 128, 4096)
    size = min(2 ** round(np.log2(max(free_tokens / length, 2))), largest)
    whole, left = divmod(count, largest)
    while size * _LAUNCHES < left:
        size = min(size * _SIZE_RATIO, largest)
    return [largest] * whole + [size] * -(-left // size)


def jitted_backend(
    fn: Callable[[Any, Array], Any],
    params: Any,
    dtype: np.dtype,
    answer_shape: tuple[int, ...],
    settings: devices.Settings,
    gives_every_position: bool = False,
) -> Backend:
    """Answers batches with `fn(params, X)`, under `settings`, on the devices that are current now.

    If the settings hold a mesh, the function decides how that is used. Its parameters then keep
    their sharding, and every device of the mesh gets every sequence.
    """
    mesh = settings.mesh
    in_use = devices.current() if mesh is None else tuple(mesh.devices.flat)
    budget = devices.chunk_bytes(in_use) // (1 if mesh is None else len(in_use))

    def placed(leaf: Any) -> jax.Array:
        if mesh is None:
            return devices.place(leaf, in_use)
        is_on_mesh = getattr(getattr(leaf, "sharding", None), "mesh", None) == mesh
        return leaf if is_on_mesh else devices.place_on_mesh(leaf, mesh)

    with settings.applied():
        params = jax.tree.map(placed, params)

    def chunks(rows: np.ndarray, length: int, width: int) -> Iterator[jax.Array]:
        """Yields rows on the devices, a chunk at a time. The last is padded with its final row."""
        start = 0
        share = -(-len(rows) // len(in_use))
        for size in chunk_sizes(share, length, width * dtype.itemsize, budget):
            stop = start + size * len(in_use)
            padded = stop > len(rows)
            part = rows.take(np.arange(start, stop), 0, mode="clip") if padded else rows[start:stop]
            yield devices.place(part, in_use, split=True)
            start = stop

    def tokens(batch: Batch) -> Iterator[jax.Array]:
        if not isinstance(batch, Pairs):
            return chunks(batch.astype(dtype, copy=False), *batch.shape[1:])
        (copies,) = batch.copies
        if len(batch) < 2 * (len(batch.u) + len(batch.q)):  # Tables pay only if rows are reused.
            return tokens(batch.sequences(copies))
        u, q = (devices.place(_padded(table), in_use) for table in (batch.u, batch.q))
        indices = np.stack([batch.rows, batch.columns], axis=1).astype(np.int32)
        parts = chunks(indices, copies + 1, batch.q.shape[1])
        return (build_chunk(u, q, part, copies, dtype) for part in parts)

    def launch(X: jax.Array, every_position: bool) -> jax.Array:
        X = X if mesh is None else devices.place_on_mesh(X, mesh)
        wanted = (X.shape[1], *answer_shape) if gives_every_position else answer_shape
        with settings.applied():
            return answer_chunk(fn, wanted, gives_every_position and not every_position, params, X)

    def answer(batch: Batch, every_position: bool = False) -> np.ndarray:
        with devices.full_precision():
            pending = [launch(X, every_position) for X in tokens(batch)]
            answers = np.concatenate([devices.fetch(part) for part in pending])[: len(batch)]
        return answers.astype(np.float64).reshape(len(batch), -1)

    return Backend(answer, max(_CALL_ENTRIES, budget), on_device=True)


def _padded(table: np.ndarray) -> np.ndarray:
    """Rounds the number of rows up to one of a few sizes, so that few shapes are compiled."""
    rows = table.shape[1] + 1
    while rows < len(table):
        rows *= 2
    return np.pad(table, ((0, rows - len(table)), (0, 0)))
