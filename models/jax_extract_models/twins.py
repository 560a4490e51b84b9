"""The targets again in mpmath, at whatever precision is current when they are called.

They share no code with jax-extract, so that each can test the other.
"""

import abc
import collections
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import mpmath
import numpy as np
from mpmath import fdot

Vector: TypeAlias = list[Any]
Twin: TypeAlias = Callable[[list[Vector]], Any]


def _exact(array: Any) -> Any:
    """Nested lists of `mpf`, equal to the floats given."""
    array = np.asarray(array)
    array = array if array.dtype == object else array.astype(np.float64)
    return np.frompyfunc(mpmath.mpmathify, 1, 1)(array).tolist()


def _apply(matrix: list[Vector], vector: Vector) -> Vector:
    return [fdot(row, vector) for row in matrix]


def _add(left: Vector, right: Vector) -> Vector:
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
            (q, mpmath.mp.prec), lambda: (self._scoring(q), _Recent(4))
        )

        def terms(token: Vector) -> tuple[Vector, list[Vector]]:
            # mpf exponents are unbounded, so exp needs no guard against overflow.
            return [mpmath.exp(score) for score in _apply(scoring, token)], self._values(token)

        runs: list[tuple[Vector, int]] = []
        for token in X:
            repeats = runs.pop()[1] if runs and runs[-1][0] == token else 0
            runs.append((token, repeats + 1))
        each = [(seen.get(list(token), lambda t=token: terms(t)), n) for token, n in runs]
        mixed = []
        for h in range(len(scoring)):
            weights = [weights[h] * n if n > 1 else weights[h] for (weights, _), n in each]
            total = mpmath.fsum(weights)
            columns = zip(*(values[h] for (_, values), _ in each), strict=True)
            mixed += [fdot(weights, column) / total for column in columns]
        return mixed


class PaperTwin(_Attention):
    """The (W, v) form."""

    def __init__(self, W: Any, v: Any) -> None:
        super().__init__()
        self._W, self._v = _exact(W), _exact(v)

    def _scoring(self, q: Vector) -> list[Vector]:
        return [_apply(W, q) for W in self._W]

    def _values(self, token: Vector) -> list[Vector]:
        return [[value] for value in _apply(self._v, token)]

    def __call__(self, X: list[Vector]) -> Any:
        return mpmath.fsum(self._mixed(X))


class LayerTwin(_Attention):
    """Flax's attention layer, from its parameter tree. Without a readout it gives a vector.

    The key bias adds the same to every score, and is left out.
    """

    def __init__(self, layer: Mapping[str, Any], readout: Any = None) -> None:
        super().__init__()
        kernels = {name: np.asarray(layer[name]["kernel"]) for name in layer}
        _, heads, size = kernels["query"].shape
        outputs = kernels["out"].shape[-1]
        self._Q, self._V = (_exact(kernels[n].transpose(1, 2, 0)) for n in ("query", "value"))
        self._K = _exact(kernels["key"].transpose(1, 0, 2))
        self._O = _exact(kernels["out"].reshape(heads * size, outputs).T)
        self._query_bias, self._value_bias = (
            _exact(layer[name].get("bias", np.zeros((heads, size)))) for name in ("query", "value")
        )
        self._out_bias = _exact(layer["out"].get("bias", np.zeros(outputs)))
        self._readout = None if readout is None else _exact(readout)
        self._folded = _Recent(1)

    def _scoring(self, q: Vector) -> list[Vector]:
        root = mpmath.sqrt(len(self._Q[0]))
        return [
            _apply(K, [entry / root for entry in _add(_apply(Q, q), bias)])
            for Q, K, bias in zip(self._Q, self._K, self._query_bias, strict=True)
        ]

    def _values(self, token: Vector) -> list[Vector]:
        if self._readout is None:
            pairs = zip(self._V, self._value_bias, strict=True)
            return [_add(_apply(V, token), bias) for V, bias in pairs]
        return [[value] for value in _apply(self._read()[0], token)]

    def _read(self) -> tuple[list[Vector], Any]:
        """The value and output layers folded into the readout: each head's v, and the offset."""

        def fold() -> tuple[list[Vector], Any]:
            flat = _apply(list(map(list, zip(*self._O, strict=True))), self._readout)
            size = len(self._V[0])
            parts = [flat[start : start + size] for start in range(0, len(flat), size)]
            v = [
                [fdot(column, part) for column in zip(*V, strict=True)]
                for V, part in zip(self._V, parts, strict=True)
            ]
            biases = mpmath.fsum(map(fdot, self._value_bias, parts))
            return v, biases + fdot(self._out_bias, self._readout)

        return self._folded.get(mpmath.mp.prec, fold)

    def __call__(self, X: list[Vector]) -> Any:
        if self._readout is None:
            return _add(_apply(self._O, self._mixed(X)), self._out_bias)
        return mpmath.fsum([*self._mixed(X), self._read()[1]])


class TransformerTwin:
    """The one-layer Transformer, from its parameter tree."""

    def __init__(self, attention: Any, hidden: Any, output: Any) -> None:
        self._attention = LayerTwin(attention)
        self._hidden = _exact(np.asarray(hidden["kernel"]).T)
        self._output = _exact(np.asarray(output["kernel"])[:, 0])

    def __call__(self, X: list[Vector]) -> Any:
        return fdot(
            self._output, [max(unit, 0) for unit in _apply(self._hidden, self._attention(X))]
        )
