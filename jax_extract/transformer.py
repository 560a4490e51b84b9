"""The one-layer Transformer as a function: attention, then a bias-free ReLU network."""

from typing import Any

import numpy as np
from jaxtyping import Shaped

from jax_extract import arithmetic
from jax_extract.arithmetic import matmul
from jax_extract.canonical import Attention, as_sequences, mean_tokens


class Transformer:
    """T(X) = Σ_k a_k ReLU(Σ_h b_kh·y_h(X)), where y_h is head h's attention-weighted mean token.

    `attention` is the odd part T(X) − T(−X). It holds the W_h, and v_h = Σ_k a_k b_kh.

    >>> T = Transformer(W=[[[0.0]]], a=[3.0], b=[[[1.0]]])
    >>> T([[[1.0], [3.0]], [[-1.0], [-3.0]]])
    array([6., 0.])
    """

    attention: Attention
    a: Shaped[np.ndarray, " units"]
    b: Shaped[np.ndarray, "units heads width"]

    def __init__(self, W: Any, a: Any, b: Any, *, digits: int | None = None) -> None:
        shell = Attention(W, np.zeros(np.shape(W)[:2]), digits=digits)
        self.a, self.b = arithmetic.like(a, shell.W), arithmetic.like(b, shell.W)
        if self.a.ndim != 1 or self.b.shape != (len(self.a), *shell.v.shape):
            raise ValueError(
                "a and b must have shapes [units] and [units, heads, width], "
                f"not {self.a.shape} and {self.b.shape}"
            )
        with arithmetic.precision(shell.digits):
            v = matmul(self.b.transpose(1, 2, 0), self.a)
        self.attention = Attention(shell.W, v, digits=shell.digits)

    @property
    def heads(self) -> int:
        return self.attention.heads

    @property
    def width(self) -> int:
        return self.attention.width

    @property
    def units(self) -> int:
        return len(self.a)

    @property
    def digits(self) -> int | None:
        return self.attention.digits

    def __repr__(self) -> str:
        return f"Transformer(heads={self.heads}, width={self.width}, units={self.units})"

    def __call__(self, X: Any) -> Shaped[np.ndarray, " batch"]:
        """Answer a batch of sequences [batch, length, width]."""
        X = arithmetic.like(as_sequences(X, self.width), self.a)
        features = self.heads * self.width
        with arithmetic.precision(self.digits):
            Y = mean_tokens(self.attention, X).reshape(len(X), features)
            return matmul(np.maximum(matmul(Y, self.b.reshape(self.units, features).T), 0), self.a)
