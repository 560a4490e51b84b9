"""Black boxes that run in the calling process, on NumPy batches or on mpmath numbers."""

import numbers
from collections.abc import Callable, Iterator
from typing import Any

import mpmath
import numpy as np

from jax_extract.engine.queries import (
    Backend,
    Batch,
    Pairs,
    checked_answers,
    written_out,
    wrong_shape,
)
from jax_extract.numerics.arithmetic import to_exact

_FLOAT_ENTRIES = 2**20  # A call holds 8 MB of tokens at most.
_EXACT_ENTRIES = 2**16  # A second's work in mpmath, which is the most that an interruption loses.


def batched_backend(
    fn: Callable[[np.ndarray], Any],
    dtype: np.dtype,
    answer_shape: tuple[int, ...],
    gives_every_position: bool,
) -> Backend:
    """Calls `fn` on sequences of one length. It gets its own copy, and never any padding."""

    def answer(batch: Batch, every_position: bool = False) -> np.ndarray:
        X = written_out(batch).astype(dtype, order="C")
        leading = X.shape[:2] if gives_every_position else X.shape[:1]
        answers = checked_answers(fn(X), (*leading, *answer_shape))
        if gives_every_position and not every_position:
            answers = answers[:, -1]
        return answers.reshape(len(X), -1)

    return Backend(answer, _FLOAT_ENTRIES)


def mpmath_backend(
    fn: Callable[[list[list[Any]]], Any], digits: int, answer_shape: tuple[int, ...]
) -> Backend:
    """Calls `fn` on one sequence at a time, with mpmath set to `digits`."""

    def ask(sequence: list[list[Any]]) -> np.ndarray:
        with mpmath.workdps(digits):
            returned = fn([list(token) for token in sequence])
        answer = np.array(returned, dtype=object)
        if answer.shape != answer_shape or not all(map(_is_real, answer.flat)):
            raise wrong_shape(f"a {type(returned).__name__} of shape {answer.shape}", answer_shape)
        return to_exact(answer).ravel()

    def answer(batch: Batch, every_position: bool = False) -> np.ndarray:
        return np.stack([ask(sequence) for sequence in _exact_sequences(batch)])

    return Backend(answer, _EXACT_ENTRIES)


def _exact_sequences(batch: Batch) -> Iterator[list[list[Any]]]:
    """Yields a pair's lengths in a row, from the same numbers, so that a black box can cache."""
    if not isinstance(batch, Pairs):
        yield from (to_exact(sequence).tolist() for sequence in batch)
        return
    lasts = {column: to_exact(batch.q[column]).tolist() for column in np.unique(batch.columns)}
    for row, column in zip(batch.rows, batch.columns, strict=True):
        first = to_exact(batch.u[row] + batch.q[column]).tolist()
        for copies in batch.copies:
            yield [first] + [lasts[column]] * copies


def _is_real(number: Any) -> bool:
    return isinstance(number, mpmath.mpf | numbers.Real)
