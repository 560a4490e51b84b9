"""A black box as the engine sees it: how to get its answers, and what it accepts."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import ml_dtypes
import mpmath
import numpy as np

from jax_extract.common import limits
from jax_extract.engine.hosted import batched_backend, mpmath_backend
from jax_extract.engine.jitted import jitted_backend
from jax_extract.engine.noise import Distortion
from jax_extract.engine.queries import Backend
from jax_extract.numerics.arithmetic import Real
from jax_extract.numerics.devices import Settings

_DTYPES = ("float64", "float32", "float16", "bfloat16")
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
    fn: Callable[..., Any],
    width: int,
    dtype: Any,
    outputs: int | None,
    every_position: bool = False,
) -> BlackBox:
    kind = float_type(dtype)
    backend = batched_backend(require_function(fn), kind, answer_shape(outputs), every_position)
    return BlackBox(
        width, kind.name, None, outputs, every_position=every_position, _backend=backend
    )


def from_mpmath(fn: Callable[..., Any], width: int, digits: int, outputs: int | None) -> BlackBox:
    backend = mpmath_backend(require_function(fn), digits, answer_shape(outputs))
    return BlackBox(width, None, digits, outputs, _backend=backend)


def distorted(box: _Box, distortion: Distortion) -> _Box:
    return dataclasses.replace(box, _distortions=(*box._distortions, distortion))


def float_type(dtype: Any) -> np.dtype:
    try:
        if np.dtype(dtype).name in _DTYPES:
            return np.dtype(dtype)
    except TypeError:
        pass
    raise ValueError(f"dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}")


def answer_shape(outputs: int | None) -> tuple[int, ...]:
    return () if outputs is None else (outputs,)


def require_function(fn: Any) -> Callable[..., Any]:
    if not callable(fn):
        raise TypeError(f"the black box must be a function, not {type(fn).__name__}")
    return fn
