"""The canonical attention model: evaluate it, canonicalise it, compare two."""

import math
from typing import Any

import mpmath
import numpy as np
from jaxtyping import Shaped
from scipy.optimize import linear_sum_assignment

from jax_extract import arithmetic
from jax_extract.arithmetic import Real, matmul, norm, norms

_CHUNK_ENTRIES = 2**22


class Attention:
    """Multi-head attention, read at the last token q of a sequence X:

        f(X) = offset + skip·q + Σ_h Σ_i softmax_i(x_i·(W_h q + w_h)) (x_i·v_h)

    Arrays are float64, or object arrays of `mpf` when `digits` is set. For a layer with several
    outputs, `v`, `skip` and `offset` have one more axis at the end.

    >>> uniform = Attention(W=[[[0.0]]], v=[[2.0]])
    >>> uniform([[[1.0], [3.0]]])
    array([4.])
    """

    W: Shaped[np.ndarray, "heads width width"]
    w: Shaped[np.ndarray, "heads width"]
    v: Shaped[np.ndarray, "heads width *outputs"]
    skip: Shaped[np.ndarray, "width *outputs"]
    offset: Real
    digits: int | None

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

        self.W, self.v, self.digits = convert(W), convert(v), digits
        self.w = optional("w", w, W.shape[:2])
        self.skip = optional("skip", skip, v.shape[1:])
        self.offset = optional("offset", offset, v.shape[2:])[()]

    @property
    def heads(self) -> int:
        return self.W.shape[0]

    @property
    def width(self) -> int:
        return self.W.shape[1]

    def __repr__(self) -> str:
        return f"Attention(heads={self.heads}, width={self.width}, digits={self.digits})"

    def __call__(self, X: Any) -> Shaped[np.ndarray, "batch *outputs"]:
        """Answer a batch of sequences [batch, length, width]."""
        X = as_sequences(X, self.width)
        values = self.v.reshape(self.heads * self.width, *self.v.shape[2:])
        step = max(1, _CHUNK_ENTRIES // (self.width * (self.heads + X.shape[1])))
        parts = []
        with arithmetic.precision(self.digits):
            for start in range(0, max(len(X), 1), step):
                chunk = arithmetic.like(X[start : start + step], self.W)
                means = mean_tokens(self, chunk).reshape(len(chunk), len(values))
                parts.append(matmul(means, values) + matmul(chunk[:, -1], self.skip) + self.offset)
        return np.concatenate(parts)


def as_sequences(X: Any, width: int) -> np.ndarray:
    """Return X as an array [batch, length, width], or say what is wrong with its shape."""
    X = np.asarray(X)
    if X.ndim != 3 or X.shape[1] == 0 or X.shape[2] != width:
        raise ValueError(f"sequences must have shape [batch, length ≥ 1, {width}], not {X.shape}")
    return X


def replace(model: Attention, **changes: Any) -> Attention:
    """A copy of `model` with some arrays, or `digits`, changed."""
    fields = vars(model) | changes
    if fields["digits"] is None:
        fields |= {name: arithmetic.to_float(fields[name]) for name in ("W", "v")}
    return Attention(**fields)


def select(model: Attention, heads: Any) -> Attention:
    """The model with only the heads that an index or a mask picks."""
    return replace(model, W=model.W[heads], w=model.w[heads], v=model.v[heads])


def read_out(model: Attention, readout: np.ndarray) -> Attention:
    """The scalar model readout·f of a model with several outputs."""
    with arithmetic.precision(model.digits):
        arrays = {name: matmul(getattr(model, name), readout) for name in ("v", "skip", "offset")}
    return replace(model, **arrays)


def score_matrices(model: Attention) -> Shaped[np.ndarray, "heads width width+1"]:
    """[W_h | w_h], which turns (q, 1) into the vector that scores each token."""
    return np.concatenate([model.W, model.w[:, :, None]], axis=2)


def score_vectors(model: Attention, q: np.ndarray) -> Shaped[np.ndarray, "batch heads width"]:
    """b_h(q) = W_h q + w_h for each row of q."""
    flat = matmul(q, model.W.reshape(-1, model.width).T)
    return flat.reshape(len(q), model.heads, model.width) + model.w


def attention_weights(model: Attention, X: np.ndarray) -> Shaped[np.ndarray, "batch heads length"]:
    scores = _batched_matmul(score_vectors(model, X[:, -1]), X.transpose(0, 2, 1))
    weights = arithmetic.exp(scores - scores.max(axis=2, keepdims=True))
    return weights / weights.sum(axis=2, keepdims=True)


def mean_tokens(model: Attention, X: np.ndarray) -> Shaped[np.ndarray, "batch heads width"]:
    """Each head's attention-weighted mean token. Every output is linear in these."""
    return _batched_matmul(attention_weights(model, X), X)


def canonicalise(model: Attention) -> Attention:
    """Merge heads with the same (W, w), adding their v, and drop those whose v is then zero.

    "Same" and "zero" allow for the rounding of the model's own arithmetic.
    """
    with arithmetic.precision(model.digits):
        rounding = 1e-14 if model.digits is None else mpmath.mpf(10) ** (2 - model.digits)
        matrices = score_matrices(model)
        sizes = norms(matrices)
        groups: dict[int, list[int]] = {}
        for h, matrix in enumerate(matrices):
            twins = (g for g in groups if norm(matrices[g] - matrix) <= rounding * sizes[g])
            groups.setdefault(next(twins, h), []).append(h)
        v = model.v.copy()
        kept = []
        for first, members in groups.items():
            v[first] = model.v[members].sum(axis=0)
            if not norm(v[first]) <= rounding * norm(model.v[members]):
                kept.append(first)
        return select(replace(model, v=v), kept)


def yardsticks(model: Attention) -> tuple[np.ndarray, np.ndarray, Real]:
    """What errors are relative to: for each [W_h | w_h], for each v_h, and for skip and offset."""
    sizes, values = norms(score_matrices(model)), norms(model.v)
    largest = max(sizes, default=0) or 1.0
    return np.where(sizes == 0, largest, sizes), values, max(values, default=0) or 1.0


def match_heads(model: Attention, truth: Attention) -> tuple[np.ndarray, np.ndarray]:
    """For each true head, the index of the model's head that matches it, and its error."""
    sizes, values, _ = yardsticks(truth)
    found, wanted = score_matrices(model), score_matrices(truth)
    costs = np.empty((truth.heads, model.heads))
    for t, m in np.ndindex(costs.shape):
        scoring = norm(found[m] - wanted[t]) / sizes[t]
        costs[t, m] = np.max([float(scoring), float(norm(model.v[m] - truth.v[t]) / values[t])])
    costs = np.where(np.isnan(costs), math.inf, costs)
    rows, columns = linear_sum_assignment(np.minimum(costs, 1e6))
    return columns, costs[rows, columns]


def compare(model: Any, truth: Any) -> float:
    """The error of a recovered model.

    Both models are canonicalised and their heads matched by optimal assignment. The error is the
    worst relative error of any [W_h | w_h] or v_h. A zero W_h is measured against the largest
    head, and skip and offset against the largest v_h. Different head counts give infinity.
    Transformers are compared by their attention parts.

    >>> compare(Attention([[[1.25]]], [[2.0]]), Attention([[[1.0]]], [[2.0]]))
    0.25
    """
    model, truth = as_attention(model), as_attention(truth)
    if model.v.shape[1:] != truth.v.shape[1:]:
        raise ValueError(
            f"the models differ in width or outputs: {model.v.shape[1:]} and {truth.v.shape[1:]}"
        )
    digits = max(model.digits or 0, truth.digits or 0) or None
    model, truth = (canonicalise(replace(each, digits=digits)) for each in (model, truth))
    if model.heads != truth.heads:
        return math.inf
    with arithmetic.precision(digits):
        largest_value = yardsticks(truth)[2]
        linear = [norm(model.skip - truth.skip), norm(model.offset - truth.offset)]
        errors = [*match_heads(model, truth)[1], *(float(gap / largest_value) for gap in linear)]
    return math.inf if np.isnan(errors).any() else float(max(errors))


def as_attention(model: Any) -> Attention:
    model = getattr(model, "attention", model)
    if isinstance(model, Attention):
        return model
    if not (hasattr(model, "W") and hasattr(model, "v")):
        raise TypeError(f"expected a model with arrays W and v, not {type(model).__name__}")
    optional = {name: getattr(model, name, None) for name in ("w", "skip", "offset")}
    return Attention(model.W, model.v, **optional)


def _digits_held(*arrays: np.ndarray) -> int:
    """The precision of the longest number given, or mpmath's current one if that is more."""
    numbers = (number for array in arrays for number in arithmetic.to_exact(array).flat)
    bits = max((int(number.man).bit_length() for number in numbers), default=0)
    return max(mpmath.mp.dps, int(bits * math.log10(2)))


def _batched_matmul(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    if not arithmetic.is_exact(left):
        return left @ right
    products = [matmul(a, b) for a, b in zip(left, right, strict=True)]
    return np.array(products, dtype=object).reshape(*left.shape[:2], right.shape[2])
