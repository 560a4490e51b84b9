"""Batches of queries, and what a black box must do to answer one."""

import dataclasses
import hashlib
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from jaxtyping import Float, Int

from jax_extract.common.status import Failure, Status
from jax_extract.numerics.arithmetic import encode_exact, is_exact, to_exact, to_float


@dataclasses.dataclass(frozen=True)
class Pairs:
    """The sequences [q+u, q, …, q] for u = u[rows[k]], q = q[columns[k]], and each number of q.

    Nearly all recovery queries have this form. Two small tables describe millions of them, so
    the tokens are only ever built a chunk at a time. Answers come pair by pair.
    """

    u: Float[np.ndarray, "rows width"]
    q: Float[np.ndarray, "columns width"]
    rows: Int[np.ndarray, " pairs"]
    columns: Int[np.ndarray, " pairs"]
    copies: tuple[int, ...] = (1,)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, part: slice) -> "Pairs":
        return dataclasses.replace(self, rows=self.rows[part], columns=self.columns[part])

    def __neg__(self) -> "Pairs":
        return dataclasses.replace(self, u=-self.u, q=-self.q)

    def __mul__(self, units: np.ndarray) -> "Pairs":
        return dataclasses.replace(self, u=self.u * units, q=self.q * units)

    def sequences(self, copies: int) -> Float[np.ndarray, "pairs copies+1 width"]:
        """Writes out the tokens, with so many copies of q."""
        X = self.q[np.repeat(self.columns[:, None], copies + 1, axis=1)]
        X[:, 0] += self.u[self.rows]
        return X


Batch: TypeAlias = Pairs | np.ndarray  # An array holds sequences [batch, length, width].

_SMALL_ENTRIES = 2**19  # Smaller batches are merged; the calls saved outweigh the copying.
_DENSE_TABLE = 32  # A matrix product does this many dot products in the time of one gathered one.
_PAIRS_AT_ONCE = 4096  # Their gathered rows then fit in a CPU's cache.


@dataclasses.dataclass(frozen=True)
class Backend:
    """How a black box is called.

    Attributes:
        answer: Makes one call with a batch, and returns [queries, outputs]. If its second
            argument asks for every position, it returns [queries, length·outputs].
        entries: The most numbers that the tokens of one call should hold.
        on_device: Whether the black box runs in JAX.
    """

    answer: Callable[[Batch, bool], np.ndarray]
    entries: int
    on_device: bool = False


def lengths_each(batch: Batch) -> int:
    """Returns how many queries each item of a batch stands for."""
    return len(batch.copies) if isinstance(batch, Pairs) else 1


def count(batch: Batch) -> int:
    """Returns the number of queries."""
    return len(batch) * lengths_each(batch)


def length(batch: Batch) -> int:
    """Returns the length of the longest sequence."""
    return max(batch.copies) + 1 if isinstance(batch, Pairs) else batch.shape[1]


def tokens_each(batch: Batch) -> int:
    """Returns how many tokens the queries of one item hold together."""
    return sum(batch.copies) + len(batch.copies) if isinstance(batch, Pairs) else batch.shape[1]


def is_small(batch: Batch) -> bool:
    """Whether the batch is worth merging with others of its length."""
    width = batch.q.shape[1] if isinstance(batch, Pairs) else batch.shape[2]
    return count(batch) * length(batch) * width < _SMALL_ENTRIES


def written_out(batch: Batch) -> np.ndarray:
    """Returns the sequences of a batch that has one length."""
    return batch.sequences(*batch.copies) if isinstance(batch, Pairs) else batch


def digest(batch: Batch) -> str:
    """Returns a name that two batches share only if they hold the same queries."""
    found = hashlib.sha256()
    for part in vars(batch).values() if isinstance(batch, Pairs) else [batch]:
        array = np.ascontiguousarray(part)
        found.update(f"{array.dtype}{array.shape}".encode())
        found.update(encode_exact(to_exact(array)) if is_exact(array) else array.tobytes())
    return found.hexdigest()[:32]


def paired_dot(
    left: np.ndarray, right: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Returns left[rows[k]]·right[columns[k]], by one matrix product if pairs fill a table."""
    if len(left) * len(right) <= _DENSE_TABLE * len(rows):
        return (left @ right.T)[rows, columns]
    starts = range(0, max(len(rows), 1), _PAIRS_AT_ONCE)
    steps = [slice(start, start + _PAIRS_AT_ONCE) for start in starts]
    return np.concatenate([np.vecdot(left[rows[part]], right[columns[part]]) for part in steps])


def largest_token(batch: Batch) -> float:
    """Returns the greatest Euclidean norm of any token in the batch."""
    if not isinstance(batch, Pairs):
        tokens = batch if batch.dtype == np.float32 else to_float(batch)
        return float(np.vecdot(tokens, tokens).max(initial=0)) ** 0.5
    u, q = to_float(batch.u), to_float(batch.q)
    last = np.vecdot(q, q)[batch.columns]
    first = last + np.vecdot(u, u)[batch.rows] + 2 * paired_dot(u, q, batch.rows, batch.columns)
    return float(np.maximum(first, last).max(initial=0)) ** 0.5


def wrong_shape(found: str, shape: tuple[int, ...]) -> Failure:
    """Returns the failure for an answer that is described as `found`, and should have `shape`."""
    return Failure(
        Status.WRONG_SHAPE,
        f"The black box returned {found} where real numbers of shape {shape} were expected. "
        "Return one number a sequence, or declare a vector with outputs=.",
    )
