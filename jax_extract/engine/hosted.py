"""Black boxes that run in the calling process, on NumPy batches or on mpmath numbers."""

import numbers
from collections.abc import Callable, Iterator
from typing import Any

import mpmath
import numpy as np

from jax_extract.arithmetic import to_exact
from jax_extract.engine.queries import Backend, Batch, Pairs, Tally, checked_answers, wrong_shape

_CHUNK_ENTRIES = 2**20


def batched_backend(
    fn: Callable[[np.ndarray], Any], dtype: np.dtype, answer_shape: tuple[int, ...]
) -> Backend:
    """Call `fn` on chunks of one length. It gets its own copy of each, and never any padding."""

    def run(
        build: Callable[[slice], np.ndarray], count: int, length: int, width: int, tally: Tally
    ) -> np.ndarray:
        step = max(1, _CHUNK_ENTRIES // (length * width))
        parts = []
        for start in range(0, count, step):
            X = build(slice(start, start + step)).astype(dtype, order="C")
            tally(len(X), length)
            parts.append(checked_answers(fn(X), (len(X), *answer_shape)))
        return np.concatenate(parts)

    def answer(batch: Batch, tally: Tally) -> np.ndarray:
        if not isinstance(batch, Pairs):
            return run(batch.__getitem__, *batch.shape, tally)  # type: ignore[call-arg]

        def with_copies(m: int) -> np.ndarray:
            width = batch.q.shape[1]
            return run(lambda part: batch[part].sequences(m), len(batch), m + 1, width, tally)

        return np.stack([with_copies(m) for m in batch.copies], axis=1)

    return answer


def mpmath_backend(
    fn: Callable[[list[list[Any]]], Any], digits: int, answer_shape: tuple[int, ...]
) -> Backend:
    """Call `fn` on one sequence at a time, with mpmath set to `digits`."""

    def ask(sequence: list[list[Any]], tally: Tally) -> np.ndarray:
        tally(1, len(sequence))
        with mpmath.workdps(digits):
            returned = fn([list(token) for token in sequence])
        answer = np.array(returned, dtype=object)
        if answer.shape != answer_shape or not all(map(_is_real, answer.flat)):
            raise wrong_shape(f"a {type(returned).__name__} of shape {answer.shape}", answer_shape)
        return to_exact(answer)[()]

    def answer(batch: Batch, tally: Tally) -> np.ndarray:
        if isinstance(batch, Pairs):
            shape: tuple[int, ...] = (len(batch), len(batch.copies))
            sequences = _exact_sequences(batch)
        else:
            shape = (len(batch),)
            sequences = (to_exact(sequence).tolist() for sequence in batch)
        answers = [ask(sequence, tally) for sequence in sequences]
        return np.array(answers, dtype=object).reshape(shape + answer_shape)

    return answer


def _exact_sequences(pairs: Pairs) -> Iterator[list[list[Any]]]:
    """All lengths of one pair in a row, from the same numbers, so that a black box can cache."""
    lasts = {column: to_exact(pairs.q[column]).tolist() for column in np.unique(pairs.columns)}
    for row, column in zip(pairs.rows, pairs.columns, strict=True):
        first = to_exact(pairs.u[row] + pairs.q[column]).tolist()
        for copies in pairs.copies:
            yield [first] + [lasts[column]] * copies


def _is_real(number: Any) -> bool:
    return isinstance(number, mpmath.mpf | numbers.Real)
