"""The error between two models: the worst relative error of any head, once heads are matched."""

import math
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from jax_extract.common import limits
from jax_extract.model import effects
from jax_extract.model.attention import Attention
from jax_extract.model.canonical import as_attention, bare, canonicalise, reference_sizes, replace
from jax_extract.model.distances import worst_over_distances
from jax_extract.model.norm import SMALLEST_SQUARE, Norm
from jax_extract.model.positions import LONG
from jax_extract.numerics import arithmetic
from jax_extract.numerics.arithmetic import norm

_LARGEST_COST = 1e6  # The assignment needs finite costs, and any over this are equally wrong.


def compare(model: Any, truth: Any, *, length: int = LONG) -> float:
    """Returns the error of a recovered model.

    Both models are put in canonical form, and their heads are matched by optimal assignment. The
    error is the worst relative error of any [W_h | w_h] (Frobenius) or v_h. A zero W_h is measured
    against the largest head, and skip and offset against the largest v_h. Different numbers of
    heads, norms or windows give infinity.

    Parts beyond plain attention are compared by what they do on fixed random tokens, so a cap that
    is never reached counts for nothing.

    Transformers are compared by their attention parts. The heads of a whole model are compared
    without the truth's ε, skip and offset.

    Args:
        model: The model to judge.
        truth: The true model. A mere holder of arrays `W` and `v` says nothing of norms and
            positions, and is compared with the model's arrays.
        length: With positions, the error is the worst over the distances within so many tokens.

    >>> compare(Attention([[[1.25]]], [[2.0]]), Attention([[[1.0]]], [[2.0]]))
    0.25
    """
    length = limits.whole_number("length", length)
    if any(hasattr(each, "blocks") for each in (model, truth)):
        raise TypeError("a replica is judged by its answers; use check, or compare its attention")
    only_arrays = not hasattr(truth, "normalisation")
    model, truth = as_attention(model), as_attention(truth)
    if model.skip.shape != truth.skip.shape:
        raise ValueError(
            f"the models differ in width or outputs: {model.skip.shape} and {truth.skip.shape}"
        )
    truth = model.comparable(truth)
    model = bare(model) if only_arrays else model
    errors = [_between_norms(model.normalisation, truth.normalisation)]

    in_floats_only = model.positions or truth.positions or not (model.is_plain and truth.is_plain)
    digits = None if in_floats_only else max(model.digits or 0, truth.digits or 0) or None
    model, truth = _canonical(model, digits), _canonical(truth, digits)
    if model.heads != truth.heads:
        return math.inf
    with arithmetic.precision(digits):
        largest_value = reference_sizes(truth)[2]
        errors.append(float(norm(model.skip - truth.skip) / largest_value))
        errors.append(float(norm(model.offset - truth.offset) / largest_value))
        errors.extend(_errors_by_head(model, truth, length))
    errors.append(effects.of_output_norms(model, truth))
    return math.inf if np.isnan(errors).any() else float(max(errors))


def errors_by_head(model: Attention, truth: Attention, length: int) -> np.ndarray:
    """Returns the error of each true head's match, or infinity for a head that has none."""
    return _errors_by_head(model, model.comparable(truth), length)


def match_heads(model: Attention, truth: Attention) -> tuple[np.ndarray, np.ndarray]:
    """Returns the index of the model's head that matches each true head, and its error."""
    costs = _costs(model, truth)
    rows, columns = linear_sum_assignment(np.minimum(costs, _LARGEST_COST))
    return columns, costs[rows, columns]


def _canonical(model: Attention, digits: int | None) -> Attention:
    return canonicalise(model if model.digits == digits else replace(model, digits=digits))


def _errors_by_head(model: Attention, truth: Attention, length: int) -> np.ndarray:
    costs = _costs(model, truth)
    sizes = reference_sizes(truth)[0]
    errors = np.full(truth.heads, math.inf)
    for t, m in zip(*linear_sum_assignment(np.minimum(costs, _LARGEST_COST)), strict=True):
        errors[t] = costs[t, m]
        if (model.positions or truth.positions) and errors[t] < math.inf:
            far = worst_over_distances(model.of_heads([m]), truth.of_heads([t]), sizes[t], length)
            errors[t] = np.maximum(errors[t], far)
        if model.nonlinear or truth.nonlinear or model.sinks or truth.sinks:
            of_parts = effects.of_head(model.of_heads([m]), truth.of_heads([t]), length)
            errors[t] = np.maximum(errors[t], of_parts)
    return errors


def _costs(model: Attention, truth: Attention) -> np.ndarray:
    """Returns the error at distance 0 of each of the model's heads against each true one."""
    score_sizes, value_sizes, _ = reference_sizes(truth)
    scoring, true_scoring = model.scoring, truth.scoring
    values, true_values = model.v, truth.v
    costs = np.empty((truth.heads, model.heads))
    for t, m in np.ndindex(costs.shape):
        score_error = norm(scoring[m] - true_scoring[t]) / score_sizes[t]
        value_error = norm(values[m] - true_values[t]) / value_sizes[t]
        costs[t, m] = np.maximum(float(score_error), float(value_error))
    return np.where(np.isnan(costs), math.inf, costs)


def _between_norms(found: Norm | None, wanted: Norm | None) -> float:
    if found is None or wanted is None or found.kind != wanted.kind:
        return 0.0 if found is wanted else math.inf
    return abs(found.epsilon - wanted.epsilon) / (wanted.epsilon + SMALLEST_SQUARE)
