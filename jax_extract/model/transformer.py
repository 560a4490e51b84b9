"""The paper's one-layer Transformer as a model: attention, then a bias-free ReLU network."""

from typing import Any, ClassVar, Self

import equinox as eqx
import numpy as np
from jaxtyping import Float, Shaped

from jax_extract.model.attention import Attention
from jax_extract.model.base import Array, Model, read_only, require_axes
from jax_extract.model.formula import Factored
from jax_extract.model.mlp import MLP, Linear
from jax_extract.numerics import arithmetic
from jax_extract.numerics.arithmetic import matmul, to_float


class Transformer(Model):
    """T(X) = Σ_k a_k ReLU(Σ_h b_kh·y_h(X)), where y_h is head h's attention-weighted mean token.

    Args:
        W: The score matrices, [heads, width, width].
        a: Each ReLU unit's output weight, [units].
        b: Each unit's input weights, [units, heads, width].
        digits: As for `Attention`.

    >>> T = Transformer(W=[[[0.0]]], a=[3.0], b=[[[1.0]]])
    >>> T([[[1.0], [3.0]], [[-1.0], [-3.0]]])
    array([6., 0.])
    """

    W: Shaped[Array, "heads width width"]
    a: Shaped[Array, " units"]
    b: Shaped[Array, "units heads width"]
    digits: int | None = eqx.field(static=True)

    # The paper's model has no norm and no positions.
    norm: ClassVar[None] = None
    normalisation: ClassVar[None] = None
    positions: ClassVar[None] = None

    def __init__(self, W: Any, a: Any, b: Any, *, digits: int | None = None) -> None:
        heads = Attention(W, np.zeros(np.shape(W)[:2]), digits=digits)
        self.W = heads.W
        self.a = read_only(np.array(arithmetic.like(a, self.W)))
        self.b = read_only(np.array(arithmetic.like(b, self.W)))
        self.digits = heads.digits
        if self.a.ndim != 1 or self.b.shape != (self.units, self.heads, self.width):
            raise ValueError(
                "a and b must have shapes [units] and [units, heads, width], "
                f"not {self.a.shape} and {self.b.shape}"
            )

    def answer(self, X: Array, at: Any = -1) -> Array:
        return self.mlp.answer(self._mean_tokens(X, at)[:, None])[:, 0]

    @property
    def mlp(self) -> MLP:
        """The ReLU network. It reads the heads' mean tokens, end to end."""
        up = Linear(self.b.reshape(self.units, self.heads * self.width).T, 0 * self.a)
        return MLP(up, Linear(self.a[:, None], np.zeros(1, int)), "relu")

    @property
    def attention(self) -> Attention:
        """The odd part T(X) − T(−X). It has the same W_h, and v_h = Σ_k a_k b_kh."""
        with arithmetic.precision(self.digits):
            return self._heads(matmul(self.b.transpose(1, 2, 0), self.a)[..., None])

    @property
    def heads(self) -> int:
        """The number of heads."""
        return self.W.shape[-3]

    @property
    def width(self) -> int:
        """The length of a token."""
        return self.W.shape[-1]

    @property
    def units(self) -> int:
        """The number of ReLU units."""
        return self.a.shape[-1]

    def normalised(self, X: Array) -> Array:
        """Returns tokens as the heads see them, which is as they are."""
        return X

    def describe(self) -> str:
        """Returns the heads, the width and the units, in words."""
        return f"{self.attention.describe()}, and {self.units} ReLU units"

    def rescaled(self, units: Float[np.ndarray, " width"]) -> Self:
        """Returns the model that answers X as this one answers X·units."""
        return self.but(W=self.W * np.outer(units, units), b=self.b * units)

    def slopes(self, X: np.ndarray) -> Float[np.ndarray, "batch heads width 1"]:
        """Returns the derivative of each answer in each head's mean token."""
        model = Transformer(to_float(self.W), to_float(self.a), to_float(self.b))
        active = model.mlp.up(model._mean_tokens(X, -1)) > 0
        return np.tensordot(active * model.a, model.b, axes=1)[..., None]

    def require_valid(self) -> None:
        require_axes(
            W=(self.W, "heads width width"), a=(self.a, "units"), b=(self.b, "units heads width")
        )
        self.attention.require_valid()

    def _mean_tokens(self, X: Array, at: Any) -> Shaped[Array, "batch heads*width"]:
        means = self._heads(self.W[..., :1]).mean_tokens(X, at)  # Any values will do.
        return means.reshape(len(X), self.heads * self.width)

    def _heads(self, values: Shaped[Array, "heads width outputs"]) -> Attention:
        """Returns the heads with these values, and with no biases."""
        xp = self.W.__array_namespace__()
        scoring = xp.concatenate([self.W, 0 * self.W[..., :1]], axis=2)
        skip = arithmetic.like(np.zeros(values.shape[1:]), self.W)
        layer = Attention.of(Factored(None, scoring), Factored(None, values), skip, skip[0])
        return layer.but(scalar=True, digits=self.digits)
