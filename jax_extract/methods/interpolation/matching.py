"""Tells which head each decoded score belongs to, and solves for the weights.

Scores a and b of two decodings belong to one head exactly when a + b is among the scores of their
bridge. Values only help, since two heads may have the same v. The same lines serve JAX arrays and
NumPy arrays of `mpf`.
"""

from typing import Any, NamedTuple

from jax_extract.model.base import Array
from jax_extract.numerics.arithmetic import matmul

_VALUE_WEIGHT = 0.1  # Values break ties between scores, which are of size 1, and never outvote.
IMPOSSIBLE = 1e30  # A cost that stands for NaN. It is finite, so that `assign` can still choose.


class Decoded(NamedTuple):
    """The scores u·(W_h q + w_h) and the values u·v_h of some decodings, with heads last."""

    scores: Array
    values: Array

    def at(self, index: Any) -> "Decoded":
        return Decoded(self.scores[index], self.values[index])


class Weights(NamedTuple):
    """The recovered heads. `w` is None unless the schedule is affine."""

    W: Array
    w: Array
    v: Array
    margin: Array  # The least margin of any match.


def assemble(
    rows: Decoded, bridges: Decoded, margins: Array, u_inverse: Array, q_inverse: Array
) -> Weights:
    """Matches the rows of the table, and undoes the bases in each head's U·[W | w]·Qᵀ.

    Args:
        rows: Scores [width, columns, heads] and values [width, heads]. Each row is in one order.
        bridges: The decodings of (u_1 + u_i, q_1).
        margins: Those of the matches within the rows.
        u_inverse, q_inverse: The inverses of the two bases.
    """
    xp = u_inverse.__array_namespace__()
    width, columns, heads = rows.scores.shape
    first = Decoded(rows.scores[:, 0], rows.values)
    order, row_margins = match_rows(first.at(slice(1)), first.at(slice(1, None)), bridges)
    order = xp.concat([xp.arange(heads)[None], order])
    scores = xp.take_along_axis(rows.scores, order[:, None], axis=2)
    scoring = matmul(matmul(scores.T, u_inverse.T).swapaxes(1, 2), q_inverse.T)
    w = scoring[..., width] if columns > width else None
    v = matmul(xp.take_along_axis(rows.values, order, axis=1).T, u_inverse.T)
    margin = xp.min(xp.concat([margins, row_margins]), initial=xp.inf)
    return Weights(scoring[..., :width], w, v, margin)


def match_rows(first: Decoded, other: Decoded, bridge: Decoded) -> tuple[Array, Array]:
    """Matches (u_i, q_1) to (u_1, q_1) through (u_1 + u_i, q_1), where values add as scores do."""
    a, b, c = _crossed(first.values, other.values, bridge.values)
    return _match(first, other, bridge.scores, abs(a + b - c))


def match_columns(
    first: Decoded, other: Decoded, bridge: Decoded, weight: float
) -> tuple[Array, Array]:
    """Matches (u_i, q_j) to (u_i, q_1) through (u_i, weight·(q_1 + q_j)), where values stay."""
    a, b, _ = _crossed(first.values, other.values, bridge.values)
    return _match(first, other, bridge.scores / weight, abs(a - b))


def _match(first: Decoded, other: Decoded, sums: Array, value_gaps: Array) -> tuple[Array, Array]:
    """Returns the place in `other` of each head of `first`, and the margin of that match."""
    xp = sums.__array_namespace__()
    a, b, c = _crossed(first.scores, other.scores, sums)
    size = xp.max(abs(first.values) + abs(other.values), axis=-1).astype(float)
    costs = abs(a + b - c) + _VALUE_WEIGHT * xp.minimum(value_gaps / size[..., None, None, None], 1)
    return assign(xp.nan_to_num(xp.min(costs, axis=-1), nan=IMPOSSIBLE, posinf=IMPOSSIBLE))


def _crossed(first: Array, other: Array, bridge: Array) -> tuple[Array, ...]:
    """Gives the heads of each array an axis of their own. Float64 is enough to compare them."""
    crossed = first[..., :, None, None], other[..., None, :, None], bridge[..., None, None, :]
    return tuple(array.astype(float) for array in crossed)


def assign(costs: Array) -> tuple[Array, Array]:
    """Returns a column for each row of costs [..., n, n], and the margin of that assignment.

    The margin is the cheapest rejected pair less the dearest chosen one. Pairs are taken cheapest
    first, which is optimal whenever the margin is positive.
    """
    xp = costs.__array_namespace__()
    size = costs.shape[-1]
    chosen = xp.zeros(costs.shape, dtype=bool)
    left = costs
    for _ in range(size):
        best = xp.argmin(left.reshape(*costs.shape[:-2], size * size), axis=-1)[..., None, None]
        in_row = xp.arange(size)[:, None] == best // size
        in_column = xp.arange(size) == best % size
        chosen = chosen | (in_row & in_column)
        left = xp.where(in_row | in_column, xp.inf, left)
    rejected = xp.min(xp.where(chosen, xp.inf, costs), axis=(-2, -1))
    return xp.argmax(chosen, axis=-1), rejected - xp.max(xp.where(chosen, costs, 0), axis=(-2, -1))
