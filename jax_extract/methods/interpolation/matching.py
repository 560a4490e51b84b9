"""Telling which head each decoded pole belongs to. Works on NumPy and on JAX arrays.

A labelled score a and a loose score b belong to one head exactly when a + b is among the
bridge's scores. Values only help: two heads may have the same v.
"""

from typing import Any, NamedTuple

_VALUE_WEIGHT = 0.1
"""Values break ties between scores, which are of size 1, and can never outvote them."""

IMPOSSIBLE = 1e30
"""A cost that stands for NaN or infinity. It is finite, so that assignment can still choose."""


class Decoded(NamedTuple):
    """The scores u·b_h(q) and values u·v_h of some decodings, with heads on the last axis."""

    scores: Any
    values: Any

    def at(self, index: Any) -> "Decoded":
        return Decoded(self.scores[index], self.values[index])


def match_rows(first: Decoded, other: Decoded, bridge: Decoded) -> tuple[Any, Any]:
    """Match (u_i, q_1) to (u_1, q_1) through (u_1 + u_i, q_1), where values add as scores do."""
    a, b, c = _axes(first.values, other.values, bridge.values)
    return _match(first, other, bridge.scores, abs(a + b - c))


def match_columns(
    first: Decoded, other: Decoded, bridge: Decoded, weight: float
) -> tuple[Any, Any]:
    """Match (u_i, q_j) to (u_i, q_1) through (u_i, weight·(q_1 + q_j)), where values stay."""
    a, b, _ = _axes(first.values, other.values, bridge.values)
    return _match(first, other, bridge.scores / weight, abs(a - b))


def _match(first: Decoded, other: Decoded, sums: Any, value_gaps: Any) -> tuple[Any, Any]:
    xp = sums.__array_namespace__()
    a, b, c = _axes(first.scores, other.scores, sums)
    size = xp.max(abs(first.values) + abs(other.values), axis=-1)[..., None, None, None]
    costs = abs(a + b - c) + _VALUE_WEIGHT * xp.minimum(value_gaps / size, 1)
    return assign(xp.nan_to_num(xp.min(costs, axis=-1), nan=IMPOSSIBLE, posinf=IMPOSSIBLE))


def assign(costs: Any) -> tuple[Any, Any]:
    """For each row of costs [..., n, n] its column, and the margin of the assignment.

    The margin is the cheapest rejected pair less the dearest chosen one. Pairs are taken
    cheapest first, which is the optimal assignment whenever the margin is positive.
    """
    xp = costs.__array_namespace__()
    size = costs.shape[-1]
    index = xp.arange(size)
    chosen = xp.zeros(costs.shape, dtype=bool)
    left = costs
    for _ in range(size):
        best = xp.argmin(left.reshape(*costs.shape[:-2], size * size), axis=-1)[..., None, None]
        in_row, in_column = index[:, None] == best // size, index == best % size
        chosen = chosen | (in_row & in_column)
        left = xp.where(in_row | in_column, xp.inf, left)
    rejected = xp.min(xp.where(chosen, xp.inf, costs), axis=(-2, -1))
    return xp.argmax(chosen, axis=-1), rejected - xp.max(xp.where(chosen, costs, 0), axis=(-2, -1))


def _axes(first: Any, other: Any, bridge: Any) -> tuple[Any, Any, Any]:
    return first[..., :, None, None], other[..., None, :, None], bridge[..., None, None, :]
