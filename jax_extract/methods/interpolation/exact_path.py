"""From the schedule's answers to a model in mpmath, a column at a time."""

from collections.abc import Callable

import numpy as np

from jax_extract.methods.interpolation.exact_decoding import decode
from jax_extract.methods.interpolation.matching import Decoded, match_columns, match_rows
from jax_extract.methods.interpolation.schedule import Schedule
from jax_extract.numerics import arithmetic
from jax_extract.numerics.arithmetic import matmul, to_exact, to_float


def solve(
    schedule: Schedule,
    heads: int,
    u: np.ndarray,
    q: np.ndarray,
    answers: Callable[[slice], np.ndarray],
    baselines: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """Return W, w, v and the matching margin. `answers` asks for a range of decodings."""
    width, n = schedule.width, schedule.columns

    def column(j: int, baseline: arithmetic.Real) -> Decoded:
        return decode(answers(np.s_[j * width : (j + 1) * width]) - baseline, heads)

    first = column(0, baselines[0])
    bridges = column(schedule.all_columns, baselines[0])
    rough = _rough(first)
    order, row_margins = match_rows(rough.at(np.s_[:1]), rough.at(np.s_[1:]), _rough(bridges))
    order = np.concatenate([np.arange(heads)[None], order])
    first = Decoded(*(np.take_along_axis(part, order, axis=1) for part in first))
    rough, inverse = _rough(first), _inverse(u)
    v = matmul(inverse, first.values).T
    if schedule.baselines == 1:
        derived = matmul(schedule.with_bridges(u, q)[1][1:], v.sum(axis=0))
        baselines = np.concatenate([baselines, derived])

    columns, margins = [first.scores], [row_margins]
    for j in range(1, n):
        other, bridge = column(j, baselines[j]), column(n + j - 1, baselines[n + j - 1])
        order, margin = match_columns(rough, _rough(other), _rough(bridge), schedule.bridge_weight)
        columns.append(np.take_along_axis(other.scores, order, axis=1))
        margins.append(margin)

    right = _inverse(schedule.lifted(q)).T
    tables = np.stack(columns).transpose(2, 1, 0)
    matrices = np.stack([matmul(matmul(inverse, table), right) for table in tables])
    w = matrices[:, :, width] if schedule.affine else np.zeros((heads, width))
    return matrices[:, :, :width], w, v, float(np.concatenate(margins).min(initial=np.inf))


def _rough(decoded: Decoded) -> Decoded:
    """Matching only compares, so float64 serves."""
    return Decoded(*map(to_float, decoded))


def _inverse(matrix: np.ndarray) -> np.ndarray:
    return arithmetic.solve(to_exact(matrix), np.eye(len(matrix)))
