"""The attention layer as a model."""

import functools
import math
from typing import Any, ClassVar, NamedTuple, Self

import mpmath
import numpy as np
from jaxtyping import Shaped

from jax_extract.model import exact, formula
from jax_extract.model.base import Model, read_only
from jax_extract.model.formula import Factored, Parameters
from jax_extract.numerics import arithmetic
from jax_extract.numerics.arithmetic import Real


class _Static(NamedTuple):
    digits: int | None
    scalar: bool


class Attention(Model):
    """Multi-head attention, read at the last token q of a sequence X:

        f(X) = offset + skip·q + Σ_h Σ_i softmax_i(x_i·(W_h q + w_h)) (x_i·v_h)

    Arrays are float64, or object arrays of `mpf` when `digits` is set. For a layer with several
    outputs, `v`, `skip` and `offset` have one more axis at the end. A model is an immutable
    pytree. One of low rank is held as factors, and its arrays are made when they are asked for.

    >>> uniform = Attention(W=[[[0.0]]], v=[[2.0]])
    >>> uniform([[[1.0], [3.0]]])
    array([4.])
    """

    kind = "attention"
    array_names: ClassVar[tuple[str, ...]] = ("W", "w", "v", "skip", "offset")

    def __init__(
        self,
        W: Any,
        v: Any,
        *,
        w: Any = None,
        skip: Any = None,
        offset: Any = None,
        digits: int | None = None,
    ) -> None:
        W, v = np.asarray(W), np.asarray(v)
        if W.ndim != 3 or W.shape[1] != W.shape[2]:
            raise ValueError(f"W must have shape [heads, width, width], not {W.shape}")
        if v.ndim > 3 or v.shape[:2] != W.shape[:2]:
            raise ValueError(f"v must have shape [heads, width] = {W.shape[:2]}, not {v.shape}")
        if digits is None and (arithmetic.is_exact(W) or arithmetic.is_exact(v)):
            digits = _digits_held(W, v)
        convert = arithmetic.to_float if digits is None else arithmetic.to_exact

        def optional(name: str, array: Any, shape: tuple[int, ...]) -> np.ndarray:
            if array is not None and np.shape(array) != shape:
                raise ValueError(f"{name} must have shape {shape}, not {np.shape(array)}")
            return convert(np.zeros(shape) if array is None else array)

        scoring = np.concatenate([convert(W), optional("w", w, W.shape[:2])[:, :, None]], axis=2)
        rest = (
            convert(v),
            optional("skip", skip, v.shape[1:]),
            optional("offset", offset, v.shape[2:]),
        )
        values, skip, offset = (np.array(each[..., None] if v.ndim == 2 else each) for each in rest)
        parameters = Parameters(Factored(None, scoring), Factored(None, values), skip, offset)
        vars(self).update(_leaves=parameters, _static=_Static(digits, scalar=v.ndim == 2))

    @classmethod
    def from_parameters(cls, parameters: Parameters, scalar: bool = True) -> Self:
        """A float64 model, straight from its factors."""
        return cls._assemble(parameters, _Static(None, scalar))

    def with_parameters(self, scalar: bool | None = None, **changes: Any) -> Self:
        static = self._static if scalar is None else self._static._replace(scalar=scalar)
        return self._assemble(self.parameters._replace(**changes), static)

    def of_heads(self, heads: Any) -> Self:
        """The model with only the heads that an index or a mask picks."""

        def picked(matrices: Factored) -> Factored:
            return Factored(*(None if factor is None else factor[heads] for factor in matrices))

        scoring, values, _, _ = self.parameters
        return self.with_parameters(scoring=picked(scoring), values=picked(values))

    @property
    def parameters(self) -> Parameters:
        return self._leaves

    @property
    def attention(self) -> Self:  # type: ignore[override]
        return self

    @property
    def digits(self) -> int | None:
        return self._static.digits

    @property
    def outputs(self) -> int | None:
        """The length of an answer, or None if that is one number."""
        return None if self._static.scalar else len(self.parameters.offset)

    @functools.cached_property
    def scoring(self) -> Shaped[np.ndarray, "heads width width+1"]:
        """[W_h | w_h], which turns (q, 1) into the vector that scores each token."""
        return read_only(self.parameters.scoring.dense())

    @property
    def W(self) -> Shaped[np.ndarray, "heads width width"]:
        return self.scoring[:, :, :-1]

    @property
    def w(self) -> Shaped[np.ndarray, "heads width"]:
        return self.scoring[:, :, -1]

    @functools.cached_property
    def v(self) -> Shaped[np.ndarray, "heads width *outputs"]:
        return self._as_declared(read_only(self.parameters.values.dense()))

    @property
    def skip(self) -> Shaped[np.ndarray, "width *outputs"]:
        return self._as_declared(read_only(self.parameters.skip))

    @property
    def offset(self) -> Real:
        return self._as_declared(read_only(self.parameters.offset))[()]

    def __repr__(self) -> str:
        return f"Attention(heads={self.heads}, width={self.width}, digits={self.digits})"

    def describe(self) -> str:
        return f"{self.heads} of width {self.width}"

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: np.asarray(getattr(self, name)) for name in self.array_names}

    def comparable(self, truth: "Attention") -> "Attention":
        """As much of the truth as a model of this kind claims to hold."""
        return truth

    def rescaled(self, units: np.ndarray) -> Self:
        def rows(matrices: Factored) -> Factored:
            side = "right" if matrices.left is None else "left"
            return matrices._replace(**{side: getattr(matrices, side) * units[:, None]})

        scoring, values, skip, _ = self.parameters
        scoring = scoring._replace(right=scoring.right * np.append(units, 1))
        return self.with_parameters(
            scoring=rows(scoring), values=rows(values), skip=skip * units[:, None]
        )

    def slopes(self, X: np.ndarray) -> np.ndarray:
        return arithmetic.to_float(self.parameters.values.dense())[None]

    def mean_tokens(self, X: Any) -> Shaped[np.ndarray, "batch heads width"]:
        """Each head's attention-weighted mean token, for X of the model's own kind of number."""
        return (formula if self.digits is None else exact).mean_tokens(self.parameters.scoring, X)

    def _evaluate(self, X: Any) -> Any:
        apply = formula.apply if self.digits is None else exact.apply
        return self._as_declared(apply(self.parameters, X))

    def _as_declared(self, array: Any) -> Any:
        return array[..., 0] if self._static.scalar else array


def _digits_held(*arrays: np.ndarray) -> int:
    """The precision of the longest number given, or mpmath's current one if that is more."""
    numbers = (number for array in arrays for number in arithmetic.to_exact(array).flat)
    bits = max((int(number.man).bit_length() for number in numbers), default=0)
    return max(mpmath.mp.dps, int(bits * math.log10(2)))
