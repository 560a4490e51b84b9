"""The canonical form of attention, the error between two models, and copies with changes."""

import math
from typing import Any

import mpmath
import numpy as np
from scipy.optimize import linear_sum_assignment

from jax_extract.common import limits
from jax_extract.model.attention import Attention
from jax_extract.model.distances import worst_over_distances
from jax_extract.model.formula import Factored
from jax_extract.model.norm import SMALLEST_SQUARE, Norm
from jax_extract.model.positions import LONG
from jax_extract.numerics import arithmetic
from jax_extract.numerics.arithmetic import Real, matmul, norm, norms


def replace(model: Attention, **changes: Any) -> Attention:
    """A copy of a bare `model` with some arrays, or `digits`, changed."""
    fields: dict[str, Any] = model.arrays() | {"digits": model.digits} | changes
    if fields["digits"] is None:
        fields |= {name: arithmetic.to_float(fields[name]) for name in ("W", "v")}
    return Attention(**fields)


def in_floats(model: Attention) -> Attention:
    return model if model.digits is None else replace(model, digits=None)


def bare(model: Attention) -> Attention:
    """The same W, w, v, skip and offset, with no norm and no positions."""
    if model.kind == Attention.kind:
        return model
    return Attention.from_parameters(model.parameters, scalar=model.outputs is None)


def joined(base: Attention, *additions: Attention) -> Attention:
    """`base` with the heads of the additions, and with its one-token answers kept as they are."""
    every = [each.parameters for each in (base, *additions)]
    added = sum((each.values.dense().sum(axis=0) for each in every[1:]), start=0)
    scoring, values = _stacked([p.scoring for p in every]), _stacked([p.values for p in every])
    return base.with_parameters(scoring=scoring, values=values, skip=every[0].skip - added)


def _stacked(parts: list[Factored]) -> Factored:
    """The heads of all parts. Factors are padded with zeros to the highest rank."""
    parts = [part for part in parts if len(part.right)] or parts[:1]
    if any(part.left is None for part in parts):
        return Factored(None, np.concatenate([part.dense() for part in parts]))
    rank, whole = max(part.right.shape[1] for part in parts), (0, 0)
    left = [np.pad(each, (whole, whole, (0, rank - each.shape[2]))) for each, _ in parts]
    right = [np.pad(each, (whole, (0, rank - each.shape[1]), whole)) for _, each in parts]
    return Factored(np.concatenate(left), np.concatenate(right))


def read_out(model: Attention, readout: np.ndarray) -> Attention:
    """The scalar float64 model readout·f."""
    model = in_floats(model)
    _, (left, right), skip, offset = model.parameters
    values, skip, offset = (matmul(each, readout[:, None]) for each in (right, skip, offset))
    return model.with_parameters(True, values=Factored(left, values), skip=skip, offset=offset)


def canonicalise(model: Attention) -> Attention:
    """Merge heads with the same (W, w), adding their v, and drop those whose v is then zero.

    "Same" and "zero" allow for the rounding of the model's own arithmetic. Heads with positions
    may differ at other distances, so they are not merged. Otherwise the result is bare.
    """
    if model.positions:
        return model.of_heads(norms(model.v) > 0)
    model = bare(model)
    with arithmetic.precision(model.digits):
        rounding = 1e-14 if model.digits is None else mpmath.mpf(10) ** (2 - model.digits)
        matrices = model.scoring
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
        return replace(model, v=v).of_heads(kept)


def yardsticks(model: Attention) -> tuple[np.ndarray, np.ndarray, Real]:
    """What errors are relative to: for each [W_h | w_h], for each v_h, and for skip and offset."""
    sizes, values = norms(model.scoring), norms(model.v)
    largest = max(sizes, default=0) or 1.0
    return np.where(sizes == 0, largest, sizes), values, max(values, default=0) or 1.0


def match_heads(model: Attention, truth: Attention) -> tuple[np.ndarray, np.ndarray]:
    """For each true head, the index of the model's head that matches it, and its error."""
    costs = _costs(model, truth)
    rows, columns = linear_sum_assignment(np.minimum(costs, 1e6))
    return columns, costs[rows, columns]


def _costs(model: Attention, truth: Attention) -> np.ndarray:
    sizes, values, _ = yardsticks(truth)
    found, wanted = model.scoring, truth.scoring
    costs = np.empty((truth.heads, model.heads))
    for t, m in np.ndindex(costs.shape):
        scoring = norm(found[m] - wanted[t]) / sizes[t]
        costs[t, m] = np.max([float(scoring), float(norm(model.v[m] - truth.v[t]) / values[t])])
    return np.where(np.isnan(costs), math.inf, costs)


def compare(model: Any, truth: Any, *, length: int = LONG) -> float:
    """The error of a recovered model.

    Both models are canonicalised and their heads matched by optimal assignment. The error is the
    worst relative error of any [W_h | w_h] or v_h. A zero W_h is measured against the largest
    head, and skip and offset against the largest v_h. Different head counts give infinity.
    Transformers are compared by their attention parts, and the heads of a whole model without the
    truth's ε, skip and offset.

    With positions, the error is the worst over the distances within `length` tokens. Different
    norms or windows give infinity. A `truth` that is only a holder of arrays says nothing of
    norms and positions, and is compared with the model's arrays.

    >>> compare(Attention([[[1.25]]], [[2.0]]), Attention([[[1.0]]], [[2.0]]))
    0.25
    """
    length = limits.whole_number("length", length)
    only_arrays = not hasattr(truth, "normalisation")
    model, truth = as_attention(model), as_attention(truth)
    if model.skip.shape != truth.skip.shape:
        raise ValueError(
            f"the models differ in width or outputs: {model.skip.shape} and {truth.skip.shape}"
        )
    model, truth = bare(model) if only_arrays else model, model.comparable(truth)
    errors = [_between_norms(model.normalisation, truth.normalisation)]
    positional = model.positions or truth.positions
    digits = None if positional else max(model.digits or 0, truth.digits or 0) or None
    model, truth = (
        canonicalise(each if each.digits == digits else replace(bare(each), digits=digits))
        for each in (model, truth)
    )
    if model.heads != truth.heads:
        return math.inf
    with arithmetic.precision(digits):
        sizes, _, largest_value = yardsticks(truth)
        linear = [norm(model.skip - truth.skip), norm(model.offset - truth.offset)]
        matches, at_zero = match_heads(model, truth)
        errors += [*at_zero, *(float(gap / largest_value) for gap in linear)]
    if positional and np.isfinite(errors).all():
        pairs = enumerate(matches)
        errors += [worst_over_distances(model, m, truth, t, sizes[t], length) for t, m in pairs]
    return math.inf if np.isnan(errors).any() else float(max(errors))


def errors_by_head(model: Attention, truth: Attention, length: int) -> np.ndarray:
    """For each true head, the error of the model's nearest, at the worst distance."""
    truth = model.comparable(truth)
    costs, (sizes, _, _) = _costs(model, truth), yardsticks(truth)
    errors = np.full(truth.heads, math.inf)
    for t, m in zip(*linear_sum_assignment(np.minimum(costs, 1e6)), strict=True):
        positional = (model.positions or truth.positions) and costs[t, m] < math.inf
        far = worst_over_distances(model, m, truth, t, sizes[t], length) if positional else 0
        errors[t] = max(costs[t, m], far)
    return errors


def _between_norms(found: Norm | None, wanted: Norm | None) -> float:
    if found is None or wanted is None or found.kind != wanted.kind:
        return 0.0 if found is wanted else math.inf
    return abs(found.epsilon - wanted.epsilon) / (wanted.epsilon + SMALLEST_SQUARE)


def as_attention(model: Any) -> Attention:
    model = getattr(model, "attention", model)
    if isinstance(model, Attention):
        return model
    if not (hasattr(model, "W") and hasattr(model, "v")):
        raise TypeError(f"expected a model with arrays W and v, not {type(model).__name__}")
    optional = {name: getattr(model, name, None) for name in ("w", "skip", "offset")}
    return Attention(model.W, model.v, **optional)
