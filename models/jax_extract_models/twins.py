"""The targets again in mpmath, at whatever precision is current when they are called.

They share no code with jax-extract, so that each can test the other.
"""

import abc
import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import mpmath
import numpy as np
from mpmath import fdot

Vector: TypeAlias = list[Any]
Twin: TypeAlias = Callable[[list[Vector]], Any]

_EXACT_BITS = 8192
"""Enough to hold any sum of products of three float64 numbers."""


def exact(array: Any) -> Any:
    """Nested lists of `mpf`, equal to the floats given."""
    array = np.asarray(array)
    array = array if array.dtype == object else array.astype(np.float64)
    return np.frompyfunc(mpmath.mpmathify, 1, 1)(array).tolist()


class Matrix:
    """A matrix kept as whole numbers times a power of two: they multiply far faster than `mpf`."""

    def __init__(self, rows: list[Vector]) -> None:
        whole, self._exponent = _whole_numbers([entry for row in rows for entry in row])
        self._whole = whole.reshape(len(rows), -1)

    def __matmul__(self, vector: Vector) -> Vector:
        whole, exponent = _whole_numbers(vector)
        return [mpmath.mpf((total, self._exponent + exponent)) for total in self._whole @ whole]


def _whole_numbers(numbers: Vector) -> tuple[np.ndarray, int]:
    parts = [(n if hasattr(n, "_mpf_") else mpmath.mpmathify(n))._mpf_ for n in numbers]
    if any(exponent and not mantissa for _, mantissa, exponent, _ in parts):
        raise ValueError("weights and tokens must be finite")
    least = min(exponent for _, _, exponent, _ in parts)
    return np.array([(-m if sign else m) << (e - least) for sign, m, e, _ in parts], object), least


def add(left: Vector, right: Vector) -> Vector:
    return [a + b for a, b in zip(left, right, strict=True)]


class _Recent:
    """Remembers results for the last few keys. Lists of the same `mpf` objects compare quickly."""

    def __init__(self, size: int) -> None:
        self._entries: collections.deque[tuple[Any, Any]] = collections.deque(maxlen=size)

    def get(self, key: Any, compute: Callable[[], Any]) -> Any:
        for known, result in self._entries:
            if known == key:
                return result
        self._entries.appendleft((key, compute()))
        return self._entries[0][1]


class _Attention(abc.ABC):
    """Softmax averages of per-token values, with work on repeated tokens done once."""

    def __init__(self) -> None:
        self._last_tokens = _Recent(2)

    @abc.abstractmethod
    def _scoring(self, q: Vector) -> list[Vector]:
        """Each head's vector b, with which a token x scores x·b."""

    @abc.abstractmethod
    def _values(self, token: Vector) -> list[Vector]:
        """Each head's value vector for a token."""

    def _mixed(self, X: list[Vector]) -> Vector:
        """The heads' averaged values, end to end."""
        q = list(X[-1])
        scoring, seen = self._last_tokens.get(
            (q, mpmath.mp.prec), lambda: (Matrix(self._scoring(q)), _Recent(4))
        )

        def terms(token: Vector) -> tuple[Vector, list[Vector]]:
            # mpf exponents are unbounded, so exp needs no guard against overflow.
            return [mpmath.exp(score) for score in scoring @ token], self._values(token)

        runs: list[tuple[Vector, int]] = []
        for token in X:
            repeats = runs.pop()[1] if runs and runs[-1][0] == token else 0
            runs.append((token, repeats + 1))
        each = [(seen.get(list(token), functools.partial(terms, token)), n) for token, n in runs]
        weights = [[w * n for w in row] if n > 1 else row for (row, _), n in each]
        values = [row for (_, row), _ in each]
        mixed = []
        for head, vectors in zip(
            zip(*weights, strict=True), zip(*values, strict=True), strict=True
        ):
            total = sum(head[1:], head[0])
            mixed += [fdot(head, column) / total for column in zip(*vectors, strict=True)]
        return mixed


class PaperTwin(_Attention):
    """The (W, v) form."""

    def __init__(self, W: Any, v: Any) -> None:
        super().__init__()
        self._W, self._v = list(map(Matrix, exact(W))), Matrix(exact(v))

    def _scoring(self, q: Vector) -> list[Vector]:
        return [W @ q for W in self._W]

    def _values(self, token: Vector) -> list[Vector]:
        return [[value] for value in self._v @ token]

    def __call__(self, X: list[Vector]) -> Any:
        return mpmath.fsum(self._mixed(X))


class LayerTwin(_Attention):
    """Flax's attention layer, from its parameter tree. Without a readout it gives a vector.

    The key bias adds the same to every score, and is left out.
    """

    def __init__(self, layer: Mapping[str, Any], readout: Any = None) -> None:
        super().__init__()
        Q, K, V, out = (np.asarray(layer[n]["kernel"]) for n in ("query", "key", "value", "out"))
        _, heads, self._size = Q.shape
        self._Q, self._K, self._V = (
            list(map(Matrix, exact(kernel)))
            for kernel in (Q.transpose(1, 2, 0), K.transpose(1, 0, 2), V.transpose(1, 2, 0))
        )
        self._O = Matrix(exact(out.reshape(-1, out.shape[-1]).T))
        self._query_bias, self._value_bias = (
            exact(layer[n].get("bias", np.zeros((heads, self._size)))) for n in ("query", "value")
        )
        self._out_bias = exact(layer["out"].get("bias", np.zeros(out.shape[-1])))
        self._read = None if readout is None else self._fold(V, out, exact(readout))

    def _fold(self, V: np.ndarray, out: np.ndarray, readout: Vector) -> tuple[Matrix, Any]:
        """Each head's v and the offset. They are sums of products of floats, so they are exact."""
        with mpmath.workprec(_EXACT_BITS):
            read = [Matrix(kernel) @ readout for kernel in exact(out)]
            kernels = exact(V.transpose(1, 0, 2))
            v = [Matrix(kernel) @ part for kernel, part in zip(kernels, read, strict=True)]
            offset = mpmath.fsum(map(fdot, [*self._value_bias, self._out_bias], [*read, readout]))
        return Matrix(v), offset

    def _scoring(self, q: Vector) -> list[Vector]:
        root = mpmath.sqrt(self._size)
        return [
            K @ [entry / root for entry in add(Q @ q, bias)]
            for Q, K, bias in zip(self._Q, self._K, self._query_bias, strict=True)
        ]

    def _values(self, token: Vector) -> list[Vector]:
        if self._read is not None:
            return [[value] for value in self._read[0] @ token]
        return [add(V @ token, bias) for V, bias in zip(self._V, self._value_bias, strict=True)]

    def __call__(self, X: list[Vector]) -> Any:
        if self._read is not None:
            return mpmath.fsum([*self._mixed(X), self._read[1]])
        return add(self._O @ self._mixed(X), self._out_bias)


class TransformerTwin:
    """The one-layer Transformer, from its parameter tree."""

    def __init__(self, attention: Any, hidden: Any, output: Any) -> None:
        self._attention = LayerTwin(attention)
        self._hidden = Matrix(exact(np.asarray(hidden["kernel"]).T))
        self._output = exact(np.asarray(output["kernel"])[:, 0])

    def __call__(self, X: list[Vector]) -> Any:
        return fdot(self._output, [max(unit, 0) for unit in self._hidden @ self._attention(X)])
