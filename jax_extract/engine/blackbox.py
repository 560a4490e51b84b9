"""A black box as the engine sees it: what it accepts, and how to get its answers.

One is made from a function in JAX, on NumPy batches, or on mpmath numbers.
"""

import contextlib
import dataclasses
import numbers
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import ml_dtypes
import mpmath
import numpy as np

from jax_extract.common import limits
from jax_extract.engine.jitted import jitted_backend
from jax_extract.engine.noise import Distortion
from jax_extract.engine.queries import Backend, Batch, Pairs, written_out, wrong_shape
from jax_extract.numerics.arithmetic import Real, to_exact
from jax_extract.numerics.devices import Settings

DTYPES = ("float64", "float32", "float16", "bfloat16")

_FLOAT_ENTRIES = 2**20  # A call holds 8 MB of tokens at most.
_EXACT_ENTRIES = 2**16  # A second's work in mpmath, which is the most that an interruption loses.
_Box = TypeVar("_Box", bound="BlackBox")


@dataclasses.dataclass(frozen=True, eq=False)
class Interface:
    """What anyone may know of a black box without asking it anything. `Oracle` describes each."""

    width: int
    dtype: str | None = None
    digits: int | None = None
    outputs: int | None = None
    max_token_norm: float | None = None
    max_length: int | None = None
    max_batch: int | None = None
    retries: int = 0
    every_position: bool = False

    def __post_init__(self) -> None:
        limits.whole_number("width", self.width, most=limits.MAX_WIDTH)
        if self.dtype is None:
            limits.whole_number("digits", self.digits, most=limits.MAX_DIGITS)
        for name in ("outputs", "max_length", "max_batch"):
            if getattr(self, name) is not None:
                limits.whole_number(name, getattr(self, name))
        if self.max_token_norm is not None:
            limits.positive_number("max_token_norm", self.max_token_norm)
        limits.whole_number("retries", self.retries, least=0)

    @property
    def epsilon(self) -> Real:
        """The unit roundoff of the black box's numbers. Its real noise can be far higher."""
        if self.digits is not None:
            return mpmath.mpf(10) ** -(self.digits + 1)
        return float(ml_dtypes.finfo(self.dtype).eps) / 2

    def as_received(self, X: np.ndarray) -> np.ndarray:
        """Returns tokens as the black box receives them: in its own precision, held as float64."""
        return X if self.dtype is None else X.astype(self.dtype).astype(np.float64)

    def require_legal(self, norm: float, length: int) -> None:
        """Refuses a sequence of this length, with a token of this norm, if it is over a limit."""
        if self.max_token_norm is not None and norm > self.max_token_norm:
            raise ValueError(
                f"a token of norm {norm:.4g} is over max_token_norm={self.max_token_norm:.4g}"
            )
        if self.max_length is not None and length > self.max_length:
            raise ValueError(f"a sequence of {length} tokens is over max_length={self.max_length}")

    def declared(self) -> "Interface":
        """Returns these attributes alone, with no way to reach the black box."""
        return Interface(*(getattr(self, field.name) for field in dataclasses.fields(Interface)))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class BlackBox(Interface):
    """Only a `Meter` calls `_backend`. `_distortions` are applied to what that returns."""

    _backend: Backend = dataclasses.field(repr=False)
    _distortions: tuple[Distortion, ...] = dataclasses.field(default=(), repr=False)


def from_jax(
    fn: Callable[..., Any], params: Any, width: int, dtype: Any, outputs: int | None
) -> BlackBox:
    """Wraps one of our own functions `fn(params, X)`, which need none of the user's settings."""
    kind = float_type(dtype)
    backend = jitted_backend(fn, params, kind, answer_shape(outputs), Settings())
    return BlackBox(width, kind.name, None, outputs, _backend=backend)


def from_batched(
    fn: Callable, width: int, dtype: Any, outputs: int | None, every_position: bool = False
) -> BlackBox:
    """Wraps a function of sequences of one length. It gets its own copy, and never any padding."""
    kind = float_type(dtype)
    require_function(fn)

    def answer(batch: Batch, all_wanted: bool) -> np.ndarray:
        X = written_out(batch).astype(kind, order="C")
        leading = X.shape[:2] if every_position else X.shape[:1]
        answers = _as_floats(fn(X), (*leading, *answer_shape(outputs)))
        if every_position and not all_wanted:
            answers = answers[:, -1]
        return answers.reshape(len(X), -1)

    box = BlackBox(width, kind.name, None, outputs, _backend=Backend(answer, _FLOAT_ENTRIES))
    return dataclasses.replace(box, every_position=every_position)


def from_mpmath(fn: Callable[..., Any], width: int, digits: int, outputs: int | None) -> BlackBox:
    """Wraps a function of one sequence, which is called with mpmath set to `digits`."""
    require_function(fn)
    shape = answer_shape(outputs)

    def ask(sequence: list[list[Any]]) -> np.ndarray:
        with mpmath.workdps(digits):
            returned = fn([list(token) for token in sequence])
        answer = np.array(returned, dtype=object)
        is_real = all(isinstance(each, mpmath.mpf | numbers.Real) for each in answer.flat)
        if answer.shape != shape or not is_real:
            raise wrong_shape(f"a {type(returned).__name__} of shape {answer.shape}", shape)
        return to_exact(answer).ravel()

    def answer(batch: Batch, all_wanted: bool) -> np.ndarray:
        return np.stack([ask(sequence) for sequence in _exact_sequences(batch)])

    return BlackBox(width, None, digits, outputs, _backend=Backend(answer, _EXACT_ENTRIES))


def distorted(box: _Box, distortion: Distortion) -> _Box:
    """Returns the black box with one more distortion, which acts after the others."""
    return dataclasses.replace(box, _distortions=(*box._distortions, distortion))


def float_type(dtype: Any) -> np.dtype:
    """Returns the NumPy type that `dtype` names, if a black box may compute in it."""
    with contextlib.suppress(TypeError):
        if np.dtype(dtype).name in DTYPES:
            return np.dtype(dtype)
    raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")


def answer_shape(outputs: int | None) -> tuple[int, ...]:
    return () if outputs is None else (outputs,)


def require_function(fn: Any) -> Callable[..., Any]:
    if not callable(fn):
        raise TypeError(f"the black box must be a function, not {type(fn).__name__}")
    return fn


def _as_floats(answers: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Returns what a function gave as float64, if it is real numbers of this shape."""
    try:
        array = np.asarray(answers)
        if answers is not None and array.dtype.kind not in "cSU" and array.shape == shape:
            return array.astype(np.float64)
        found = f"{array.dtype} of shape {array.shape}" if array.shape else repr(answers)
    except (TypeError, ValueError):
        found = f"a {type(answers).__name__}"
    raise wrong_shape(found, shape)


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
