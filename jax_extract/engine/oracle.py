"""The Oracle: the only view of a model that recovery ever has."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import mpmath
import numpy as np

from jax_extract import arithmetic, limits
from jax_extract.arithmetic import Real
from jax_extract.canonical import as_sequences
from jax_extract.engine import noise
from jax_extract.engine.hosted import batched_backend, mpmath_backend
from jax_extract.engine.jitted import jitted_backend
from jax_extract.engine.queries import Backend, Batch, Tally, largest_token

_DTYPES = ("float64", "float32", "float16", "bfloat16")


@dataclasses.dataclass(frozen=True, eq=False)
class Oracle:
    """A black box that answers sequences of real tokens. Make one with a `from_` method.

    Attributes:
        width: The length of a token.
        dtype: The floating-point type of the tokens it is given, or None for mpmath.
        digits: mpmath's precision while it runs, or None for floating point.
        outputs: The length of its answer, or None if that is one number.
        max_token_norm: The largest token it accepts, or None.
    """

    _backend: Backend = dataclasses.field(repr=False)
    width: int
    dtype: str | None = None
    digits: int | None = None
    outputs: int | None = None
    max_token_norm: float | None = None
    _jitted: bool = dataclasses.field(default=False, repr=False)

    def __post_init__(self) -> None:
        limits.whole_number("width", self.width, most=limits.MAX_WIDTH)
        if self.dtype is None:
            limits.whole_number("digits", self.digits, most=limits.MAX_DIGITS)
        if self.outputs is not None:
            limits.whole_number("outputs", self.outputs)
        if self.max_token_norm is not None:
            limits.positive_number("max_token_norm", self.max_token_norm)

    @classmethod
    def from_jax(
        cls,
        fn: Callable[..., Any],
        *,
        width: int,
        params: Any = None,
        dtype: Any = "float64",
        outputs: int | None = None,
        max_token_norm: float | None = None,
    ) -> "Oracle":
        """Wrap `fn(X)`, or `fn(params, X)`, where X is one sequence [length, width].

        The function is jitted, batched and sharded over all devices. Another oracle with the
        same function, and parameters of the same shapes, compiles nothing.
        """
        fn, kind = _callable(fn), float_type(dtype)
        with_params = (lambda _, X: fn(X)) if params is None else _hashable(fn)
        backend = jitted_backend(with_params, params, kind, _answer_shape(outputs))
        return cls(backend, width, kind.name, None, outputs, max_token_norm, _jitted=True)

    @classmethod
    def from_batched(
        cls,
        fn: Callable[[np.ndarray], Any],
        *,
        width: int,
        dtype: Any = "float64",
        outputs: int | None = None,
        max_token_norm: float | None = None,
    ) -> "Oracle":
        """Wrap a function, in any framework, from NumPy [batch, length, width] to [batch]."""
        fn, kind = _callable(fn), float_type(dtype)
        backend = batched_backend(fn, kind, _answer_shape(outputs))
        return cls(backend, width, kind.name, None, outputs, max_token_norm)

    @classmethod
    def from_mpmath(
        cls,
        fn: Callable[[list[list[Any]]], Any],
        *,
        width: int,
        digits: int,
        outputs: int | None = None,
        max_token_norm: float | None = None,
    ) -> "Oracle":
        """Wrap a function from a list of tokens, each a list of `mpf`, to an `mpf`."""
        backend = mpmath_backend(_callable(fn), digits, _answer_shape(outputs))
        return cls(backend, width, None, digits, outputs, max_token_norm)

    @classmethod
    def from_checkpoint(
        cls,
        path: str | os.PathLike[str],
        *,
        layer: int | str | None = None,
        step: int | None = None,
        readout: Any = None,
        dtype: Any = "float64",
        digits: int | None = None,
        seed: int = 0,
        max_token_norm: float | None = None,
    ) -> "Oracle":
        """Run one attention layer of a checkpoint, in `dtype` or else in mpmath at `digits`.

        `readout` is a vector, the index of one output, or "all". Without it, a layer with
        several outputs is read through a random unit vector drawn from `seed`.
        """
        # Imported late: recovery imports this module, and must not bring Flax with it.
        from jax_extract.checkpoints.target import open_target

        target = open_target(path, layer=layer, step=step, readout=readout, seed=seed)
        return dataclasses.replace(target.oracle(dtype, digits), max_token_norm=max_token_norm)

    @classmethod
    def from_flax(
        cls,
        module: Any,
        variables: Any = None,
        *,
        width: int,
        readout: Any = None,
        dtype: Any = "float64",
        seed: int = 0,
        max_token_norm: float | None = None,
    ) -> "Oracle":
        """Run a live linen module with its variables, or a live NNX module.

        The module gets one sequence [length, width]. If it answers at every position, the last
        is read. `readout` is as for `from_checkpoint`.
        """
        from jax_extract.checkpoints.live import live_oracle

        limits.whole_number("width", width, most=limits.MAX_WIDTH)
        oracle = live_oracle(module, variables, width, readout, float_type(dtype), seed)
        return dataclasses.replace(oracle, max_token_norm=max_token_norm)

    def with_noise(
        self,
        size: Real,
        *,
        kind: noise.NoiseKind = "gaussian",
        relative: bool = False,
        seed: int = 0,
    ) -> "Oracle":
        """The same black box with fresh noise on every answer.

        "gaussian" noise has deviation `size`; "bounded" noise is uniform within ±`size`. With
        `relative`, it is multiplied by the size of each answer.
        """
        if not (isinstance(size, mpmath.mpf) and 0 < size < mpmath.inf):
            limits.positive_number("size", size)
        limits.whole_number("seed", seed, least=0)
        return self._distorted(noise.added_noise(size, kind, relative, seed))

    def rounded(self, *, digits: int | None = None, bits: int | None = None) -> "Oracle":
        """The same black box with answers rounded to so many significant digits, or bits."""
        if (digits is None) == (bits is None):
            raise ValueError("give either digits or bits")
        if bits is not None:
            return self._distorted(noise.rounding_to_bits(limits.whole_number("bits", bits)))
        digits = limits.whole_number("digits", digits, most=limits.MAX_DIGITS)
        return self._distorted(noise.rounding_to_digits(digits))

    def __call__(self, X: Any) -> np.ndarray:
        """Ask for the answers to sequences [batch, length, width], outside any extraction."""
        X = as_sequences(X, self.width)
        if len(X) == 0:
            return np.zeros((0, *_answer_shape(self.outputs)))
        admit(self, X)
        with arithmetic.precision(self.digits):
            return self._backend(X, lambda count, length: None)

    def _distorted(self, distort: noise.Distortion) -> "Oracle":
        return derive(self, lambda ask, batch: distort(ask(batch)))


def derive(
    oracle: Oracle,
    answer: Callable[[Callable[[Batch], np.ndarray], Batch], np.ndarray],
    **changes: Any,
) -> Oracle:
    """An oracle whose `answer(ask, batch)` may `ask` the given one. All that it asks is counted."""

    def backend(batch: Batch, tally: Tally) -> np.ndarray:
        return answer(lambda inner: oracle._backend(inner, tally), batch)

    return dataclasses.replace(oracle, _backend=backend, **changes)


def admit(oracle: Oracle, batch: Batch) -> float:
    """Enforce `max_token_norm`, and return the norm of the batch's largest token."""
    largest = largest_token(batch)
    if oracle.max_token_norm is not None and largest > oracle.max_token_norm:
        raise ValueError(
            f"a token of norm {largest:.4g} is over max_token_norm={oracle.max_token_norm:.4g}"
        )
    return largest


def _answer_shape(outputs: int | None) -> tuple[int, ...]:
    return () if outputs is None else (outputs,)


def _callable(fn: Any) -> Callable[..., Any]:
    if not callable(fn):
        raise TypeError(f"the black box must be a function, not {type(fn).__name__}")
    return fn


def _hashable(fn: Callable[..., Any]) -> Callable[..., Any]:
    try:
        hash(fn)
    except TypeError:
        return lambda params, X: fn(params, X)
    return fn


def float_type(dtype: Any) -> np.dtype:
    try:
        if np.dtype(dtype).name in _DTYPES:
            return np.dtype(dtype)
    except TypeError:
        pass
    raise ValueError(f"dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}")
