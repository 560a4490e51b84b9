"""The one-layer Transformer as a model: attention, then a bias-free ReLU network."""

from typing import Any, Self

import numpy as np
from jaxtyping import Shaped

from jax_extract.model.attention import Attention
from jax_extract.model.base import Model, read_only
from jax_extract.model.canonical import in_floats
from jax_extract.numerics import arithmetic
from jax_extract.numerics.arithmetic import matmul, to_float


class Transformer(Model):
    """T(X) = Σ_k a_k ReLU(Σ_h b_kh·y_h(X)), where y_h is head h's attention-weighted mean token.

    `attention` is the odd part T(X) − T(−X). It holds the W_h, and v_h = Σ_k a_k b_kh.

    >>> T = Transformer(W=[[[0.0]]], a=[3.0], b=[[[1.0]]])
    >>> T([[[1.0], [3.0]], [[-1.0], [-3.0]]])
    array([6., 0.])
    """

    kind = "transformer"
    array_names = ("W", "a", "b")

    def __init__(self, W: Any, a: Any, b: Any, *, digits: int | None = None) -> None:
        shell = Attention(W, np.zeros(np.shape(W)[:2]), digits=digits)
        a, b = (np.array(arithmetic.like(each, shell.W)) for each in (a, b))
        if a.ndim != 1 or b.shape != (len(a), *shell.v.shape):
            raise ValueError(
                "a and b must have shapes [units] and [units, heads, width], "
                f"not {a.shape} and {b.shape}"
            )
        with arithmetic.precision(shell.digits):
            odd = Attention(shell.W, matmul(b.transpose(1, 2, 0), a), digits=shell.digits)
        vars(self).update(_leaves=(odd, a, b), _static=None)

    @property
    def attention(self) -> Attention:  # type: ignore[override]
        return self._leaves[0]

    @property
    def a(self) -> Shaped[np.ndarray, " units"]:
        return read_only(self._leaves[1])

    @property
    def b(self) -> Shaped[np.ndarray, "units heads width"]:
        return read_only(self._leaves[2])

    @property
    def units(self) -> int:
        return len(self._leaves[1])

    @property
    def digits(self) -> int | None:
        return self.attention.digits

    def __repr__(self) -> str:
        return f"Transformer(heads={self.heads}, width={self.width}, units={self.units})"

    def describe(self) -> str:
        return f"{self.attention.describe()}, and {self.units} ReLU units"

    def arrays(self) -> dict[str, np.ndarray]:
        return {"W": self.attention.W, "a": self.a, "b": self.b}

    def rescaled(self, units: np.ndarray) -> Self:
        return self._assemble((self.attention.rescaled(units), self.a, self.b * units), None)

    def slopes(self, X: np.ndarray) -> np.ndarray:
        means, b = in_floats(self.attention).mean_tokens(X), to_float(self.b)
        active = np.tensordot(means, b, axes=((1, 2), (1, 2))) > 0
        return np.tensordot(active * to_float(self.a), b, axes=1)[..., None]

    def _evaluate(self, X: Any) -> Any:
        attention, a, b = self._leaves
        features = self.heads * self.width
        Y = attention.mean_tokens(X).reshape(len(X), features)
        inputs = matmul(Y, b.reshape(self.units, features).T)
        return matmul(inputs * (inputs > 0), a)
