"""From a student to an estimate: in the black box's units, at the ranks that the noise supports."""

import math

import numpy as np
from jaxtyping import Float

from jax_extract.methods.fit.descent import Change, Student, values_in
from jax_extract.model.attention import Attention
from jax_extract.model.estimate import Errors, Estimate
from jax_extract.model.formula import Factored
from jax_extract.numerics.arithmetic import norms
from jax_extract.numerics.significance import TINY, Z_USUAL
from jax_extract.survey.problem import Problem

_ENTRIES = 24
"""Errors are drawn until a head's values have this many entries in all, and so are known to 15%."""

_PROJECTIONS = 16
"""Each closes a quarter of the gap or more, unless the heads share their rows and columns."""

_OVER_NOISE = 2 / 3**0.5
"""Times the top singular value of the noise: Gavish and Donoho's best hard threshold."""


def estimate_of(problem: Problem, student: Student) -> Estimate:
    width, outputs = problem.width, student.linear.shape[1]
    draws = [student.typical_error(problem.rng) for _ in range(math.ceil(_ENTRIES / width))]
    errors = [_in_own_units(problem, draw) for draw in draws if draw]
    scoring, values, skip, offset = _in_own_units(problem, Change(student.scoring, student.linear))
    if len(errors) < len(draws):
        claimed = Errors.even(width, *[np.full(student.heads, np.inf)] * 3)
        factored, maps = (_cut(each, 0 * each[None])[0] for each in (scoring, values))
    else:
        of_scoring, of_values, of_skip, of_offset = map(np.array, zip(*errors, strict=True))
        (factored, left), (maps, v_left) = _cut(scoring, of_scoring), _cut(values, of_values)
        W, w, v = (
            _by_head(each) for each in (of_scoring[..., :-1], of_scoring[..., -1], of_values)
        )
        maps = _with_sum(maps, total := values.sum(axis=0))
        moved = np.linalg.norm(maps.dense().sum(axis=0) - total)
        linear = max(
            math.hypot(_rms_norm(of_skip + of_values.sum(axis=1)), moved), _rms_norm(of_skip)
        )
        each_output = (each / outputs**0.5 for each in (v * v_left, linear, _rms_norm(of_offset)))
        claimed = Errors.even(width, W * left, w * left, *each_output)
    scalar = problem.view.box.outputs is None
    model = Attention.of(factored, maps, skip, offset, problem.survey.norm, None, scalar)
    return Estimate(model, claimed)


def _with_sum(maps: Factored, total: Float[np.ndarray, "width outputs"]) -> Factored:
    """Nearby maps of the same ranks whose sum is nearer `total`, by alternating projections.

    Answers give the sum of the values far better than its parts, and cutting the ranks moves it.
    """
    kept, rank = maps.right.any(axis=2, keepdims=True), maps.right.shape[1]
    for _ in range(_PROJECTIONS if len(kept) else 0):
        values = maps.dense()
        left, strengths, right = np.linalg.svd(
            values + (total - values.sum(axis=0)) / len(kept), full_matrices=False
        )
        maps = Factored(left[..., :rank], (right * strengths[..., None])[:, :rank] * kept)
    return maps


def _in_own_units(problem: Problem, found: Change) -> tuple[np.ndarray, ...]:
    """[W | w], v, skip and offset."""
    width, size = problem.width, problem.survey.scale
    seen = 1.0 if problem.survey.norm else size
    scoring = found.scoring / seen / np.append(np.full(width, seen), 1)
    if problem.survey.norm and problem.survey.norm.kind == "layer":  # Its tokens have no mean.
        scoring -= scoring.mean(axis=1, keepdims=True)
        scoring[..., :-1] -= scoring[..., :-1].mean(axis=2, keepdims=True)
    skip, offset = found.linear[-width - 1 : -1] / size, found.linear[-1]
    return scoring, values_in(found.linear, width) / seen, skip, offset


def _rms_norm(draws: np.ndarray) -> float:
    return float(np.sqrt(np.mean(norms(draws) ** 2)))


def _by_head(draws: np.ndarray) -> Float[np.ndarray, " heads"]:
    return np.array([_rms_norm(each) for each in draws.swapaxes(0, 1)])


def _cut(
    matrices: Float[np.ndarray, "heads rows columns"], draws: np.ndarray
) -> tuple[Factored, Float[np.ndarray, " heads"]]:
    """Without the singular values that noise could have made, and the share of the error left.

    The noise outside the kept rows and columns is gone. What was cut beyond that noise was real.
    """
    left, strengths, right = np.linalg.svd(matrices, full_matrices=False)
    kept = strengths > _OVER_NOISE * np.linalg.svd(draws, compute_uv=False)[..., :1].mean(axis=0)
    left, right, ranks = left * kept[:, None], right * kept[..., None], kept.sum(axis=1)
    outside = draws - left @ (left.mT @ draws)
    gone = _by_head(outside - outside @ right.mT @ right) ** 2
    entries = np.prod(np.subtract.outer(matrices.shape[1:], ranks), axis=0)
    # The difference of two sums of so many squares scatters by 2/√entries of either.
    real = np.maximum(np.sum((strengths * ~kept) ** 2, axis=1) - gone, 0)
    real += gone * np.minimum(Z_USUAL * 2 / np.maximum(entries, 1) ** 0.5, 1)
    shares = np.sqrt(np.maximum(1 + (real - gone) / (_by_head(draws) ** 2 + TINY), 0))
    rank = ranks.max(initial=1)
    return Factored(left[..., :rank], (right * strengths[..., None])[:, :rank]), shares
