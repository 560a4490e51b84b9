"""`SubLayer` again in mpmath, at whatever precision is current when it is called."""

from collections.abc import Mapping
from typing import Any

import mpmath
import numpy as np
from mpmath import fdot

from jax_extract_models.twins import Matrix, Vector, add, exact


class SubLayerTwin:
    """The answer at the last position. Without a readout it is a vector."""

    def __init__(self, layer: Any, params: Mapping[str, Any], readout: Any = None) -> None:
        self._layer = layer
        self._norms = {
            name: {n: exact(np.ravel(a)) for n, a in params.get(name, {}).items()}
            for name in ("norm", "query_norm", "key_norm", "norm_after")
        }
        self._sinks = exact(params["sink_scores"]) if layer.sinks else None
        self._table = exact(params["relative_bias"]) if layer.buckets else None
        self._readout = None if readout is None else exact(readout)
        self._dense = {}
        for name in ("query", "key", "value", "out"):
            kernel = np.asarray(params[name]["kernel"])
            kernel = kernel.reshape((-1, kernel.shape[2]) if name == "out" else (len(kernel), -1))
            bias = np.ravel(params[name].get("bias", np.zeros(kernel.shape[1])))
            self._dense[name] = Matrix(exact(kernel.T)), exact(bias)

    def __call__(self, X: list[Vector]) -> Any:
        layer = self._layer
        tokens = [self._normalised("norm", layer.norm, layer.epsilon, x) for x in reversed(X)]
        tokens = tokens[: layer.window]
        queries = self._heads("query", tokens[0])
        keys, values = ([self._heads(name, token) for token in tokens] for name in ("key", "value"))
        mixed = []
        for h, query in enumerate(queries):
            shared = h * len(keys[0]) // layer.heads
            weights = [
                mpmath.exp(self._score(h, query, key[shared], distance))
                for distance, key in enumerate(keys)
            ]
            columns = zip(*(value[shared] for value in values), strict=True)
            total = mpmath.fsum(weights) + (mpmath.exp(self._sinks[h]) if self._sinks else 0)
            mixed += [fdot(weights, column) / total for column in columns]
        output = self._project("out", mixed)
        output = add(output, X[-1]) if layer.residual and layer.post_norm else output
        output = self._normalised("norm_after", layer.norm_after, layer.epsilon_after, output)
        output = add(output, X[-1]) if layer.residual and not layer.post_norm else output
        return output if self._readout is None else fdot(output, self._readout)

    def _normalised(self, name: str, kind: str | None, epsilon: float, x: Vector) -> Vector:
        if kind is None:
            return x
        norm = self._norms[name]
        mean = mpmath.fsum(x) / len(x) if kind == "layer" else 0
        x = [entry - mean for entry in x]
        size = mpmath.sqrt(fdot(x, x) / len(x) + epsilon)
        x = [entry * gain / size for entry, gain in zip(x, norm["scale"], strict=True)]
        return add(x, norm["bias"]) if "bias" in norm else x

    def _project(self, name: str, x: Vector) -> Vector:
        kernel, bias = self._dense[name]
        return add(kernel @ x, bias)

    def _heads(self, name: str, x: Vector) -> list[Vector]:
        flat, size = self._project(name, x), self._layer.head_size
        scope = self._layer.qk_norm if name != "value" else None
        form = f"{name}_norm", "rms", self._layer.qk_epsilon
        flat = self._normalised(*form, flat) if scope == "all" else flat
        heads = [flat[start : start + size] for start in range(0, len(flat), size)]
        return [self._normalised(*form, head) for head in heads] if scope == "head" else heads

    def _score(self, h: int, query: Vector, key: Vector, distance: int) -> Any:
        layer, query = self._layer, list(query)
        if layer.rotary:
            for a, b, angle in zip(*layer.rotary.pairs, layer.rotary.angles, strict=True):
                pair = mpmath.mpc(query[a], query[b]) * mpmath.expj(distance * mpmath.mpf(angle))
                query[a], query[b] = pair.real, pair.imag
        score = fdot(query, key) / mpmath.sqrt(layer.head_size)
        if layer.score_cap:
            score = layer.score_cap * mpmath.tanh(score / layer.score_cap)
        if layer.alibi:
            score -= distance * mpmath.mpf(layer.slopes[h])
        if self._table is not None:
            score += self._table[int(layer.buckets.of(np.array(distance)))][h]
        return score
