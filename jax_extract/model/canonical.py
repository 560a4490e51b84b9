"""The canonical form of attention, and copies of a model with changes.

Answers determine only the canonical form: heads with the same (W, w) are merged, adding their v,
and a head whose v is zero is dropped. Behind a LayerNorm, tokens have no mean, so the weights that
read them are centred. A norm on queries, keys or outputs hides their scale, which is set to 1.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import mpmath
import numpy as np

from jax_extract.model.attention import Attention
from jax_extract.model.base import Model
from jax_extract.model.formula import Factored
from jax_extract.model.norm import Norm
from jax_extract.numerics import arithmetic
from jax_extract.numerics.arithmetic import Real, matmul, norm, norms

_Model = TypeVar("_Model", bound=Model)

_FLOAT_ROUNDING = 1e-14  # About 50 roundings of float64, as the product of two factors has.


def as_attention(model: Any) -> Attention:
    """Returns the heads of any model on the host, or a model made from a holder of `W` and `v`."""
    model = getattr(model.on_host() if isinstance(model, Model) else model, "attention", model)
    if isinstance(model, Attention):
        return model
    if not (hasattr(model, "W") and hasattr(model, "v")):
        raise TypeError(f"expected a model with arrays W and v, not {type(model).__name__}")
    optional = {name: getattr(model, name, None) for name in ("w", "skip", "offset")}
    return Attention(model.W, model.v, **optional)


def replace(model: Attention, **changes: Any) -> Attention:
    """Returns a model with no norm or positions, and other `W`, `w`, `v`, `skip`, `offset` or
    `digits`."""
    fields = {name: getattr(model, name) for name in ("W", "w", "v", "skip", "offset", "digits")}
    fields |= changes
    if fields["digits"] is None:
        fields |= {name: arithmetic.to_float(fields[name]) for name in ("W", "v")}
    return Attention(**fields)


def in_floats(model: _Model) -> _Model:
    """Returns any model in NumPy float64."""
    if getattr(model, "digits", None) is None:
        return model.on_host()
    return jax.tree.map(arithmetic.to_float, model).but(digits=None)


def bare(model: Attention) -> Attention:
    """Returns the same W, w, v, skip and offset, with no other part."""
    if model.is_bare:
        return model
    parts = model.score_factors, model.value_factors, model.skip_weights, model.output_bias
    return Attention.of(*parts, scalar=model.scalar)


def joined(base: Attention, *additions: Attention) -> Attention:
    """Returns `base` with the heads of the additions, and the same answers to one token."""
    added = sum((each.value_factors.dense().sum(axis=0) for each in additions), start=0)
    return base.but(
        score_factors=_stacked([each.score_factors for each in (base, *additions)]),
        value_factors=_stacked([each.value_factors for each in (base, *additions)]),
        skip_weights=base.skip_weights - added,
    )


def _stacked(parts: list[Factored]) -> Factored:
    """Returns the heads of all parts. Factors are padded with zeros to the highest rank."""
    parts = [part for part in parts if len(part.right)] or parts[:1]
    if any(part.left is None for part in parts):
        return Factored(None, np.concatenate([part.dense() for part in parts]))
    rank = max(part.right.shape[1] for part in parts)
    left = [np.pad(each, ((0, 0), (0, 0), (0, rank - each.shape[2]))) for each, _ in parts]
    right = [np.pad(each, ((0, 0), (0, rank - each.shape[1]), (0, 0))) for _, each in parts]
    return Factored(np.concatenate(left), np.concatenate(right))


def read_out(model: Attention, readout: np.ndarray) -> Attention:
    """Returns the float64 model whose answer is the one number readout·f."""
    if model.output_norm:
        raise ValueError("a norm after a layer needs all its outputs; use readout='all'")
    model = in_floats(model)
    left, right = model.value_factors
    return model.but(
        sinks=model.sinks and model.sinks.but(values=model.sinks.values @ readout[:, None]),
        value_factors=Factored(left, matmul(right, readout[:, None])),
        skip_weights=matmul(model.skip_weights, readout[:, None]),
        output_bias=matmul(model.output_bias, readout[:, None]),
        scalar=True,
    )


def canonicalise(model: Attention) -> Attention:
    """Returns the canonical form. "Same" and "zero" allow for the model's own rounding.

    Heads with positions or other parts may differ in those, so they are not merged. Any other
    result has no norm.
    """
    model = centred(model) if model.norm == "layer" else model
    model = with_unit_outputs(with_unit_divisors(model))
    if model.positions or not model.is_plain:
        return model.of_heads(norms(model.v) > 0)
    with arithmetic.precision(model.digits):
        rounding = mpmath.mpf(10) ** (2 - model.digits) if model.digits else _FLOAT_ROUNDING
        matrices, values = model.scoring, model.v
        sizes = norms(matrices)
        groups: dict[int, list[int]] = {}
        for h, matrix in enumerate(matrices):
            twins = (g for g in groups if norm(matrices[g] - matrix) <= rounding * sizes[g])
            groups.setdefault(next(twins, h), []).append(h)
        merged = values.copy()
        kept = []
        for first, members in groups.items():
            merged[first] = values[members].sum(axis=0)
            if not norm(merged[first]) <= rounding * norm(values[members]):
                kept.append(first)
        return replace(model, v=merged).of_heads(kept)


def with_unit_divisors(model: Attention) -> Attention:
    """Returns the same function, with norms of queries and keys that usually divide by 1."""
    part = model.nonlinear
    if not (part and part.key_norm and part.query_norm):
        return model
    keys, queries = model.score_factors
    queries = queries / (part.key_norm.usual * part.query_norm.usual)[:, None, None]
    key_norm, query_norm = (each.of_usual_size_one() for each in (part.key_norm, part.query_norm))
    part = part.but(key_norm=key_norm, query_norm=query_norm)
    return model.but(score_factors=Factored(keys, queries), nonlinear=part)


def with_unit_outputs(model: Attention) -> Attention:
    """Returns the same function, with a norm after it that has positive gains and centres nothing.

    The values and the skip together get the size of an identity matrix.
    """
    after = model.output_norm
    if not after:
        return model
    if after.norm.kind == "layer":
        model = with_outputs(model, lambda rows: rows - rows.mean(axis=-1, keepdims=True))
    size = np.hypot(norm(model.value_factors.compact()), norm(model.skip)) / len(after.gain) ** 0.5
    scales = np.copysign(1 / size, after.gain)
    after = after.but(norm=Norm("rms", after.norm.epsilon / size**2), gain=abs(after.gain))
    return with_outputs(model, lambda rows: rows * scales).but(output_norm=after)


def with_outputs(model: Attention, change: Callable[[np.ndarray], np.ndarray]) -> Attention:
    """Returns the model with a linear change of its outputs, ahead of any norm after them."""
    left, right = model.value_factors
    return model.but(
        value_factors=Factored(left, change(right)),
        skip_weights=change(model.skip_weights),
        output_bias=change(model.output_bias),
        sinks=model.sinks and model.sinks.but(values=change(model.sinks.values)),
    )


def centred(model: Attention) -> Attention:
    """Removes from the weights the part that only a token's mean would reach."""

    def with_centred_rows(left: np.ndarray | None, right: np.ndarray) -> Factored:
        if left is None:
            return Factored(None, right - right.mean(axis=1, keepdims=True))
        return Factored(left - left.mean(axis=1, keepdims=True), right)

    keys, queries = model.score_factors
    queries = queries.copy()
    queries[..., :-1] -= queries[..., :-1].mean(axis=2, keepdims=True)
    return model.but(
        score_factors=with_centred_rows(keys, queries),
        value_factors=with_centred_rows(*model.value_factors),
    )


def reference_sizes(model: Attention) -> tuple[np.ndarray, np.ndarray, Real]:
    """Returns what errors are relative to: for each [W_h | w_h], each v_h, and skip and offset.

    A zero W_h is measured against the largest head, and skip and offset against the largest v_h.
    """
    sizes = norms(model.score_factors.compact())
    values = norms(model.value_factors.compact())
    largest = max(sizes, default=0) or 1.0
    return np.where(sizes == 0, largest, sizes), values, max(values, default=0) or 1.0
