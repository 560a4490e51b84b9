"""From a student to an estimate: in the black box's units, at the ranks that the noise supports.

Real heads have low rank. Cutting the singular values that noise could have made therefore removes
most of the error, and a few draws of that error say where to cut and how much of it is left.
"""

import math

import numpy as np
from jaxtyping import Float

from jax_extract.methods.fit.student import Student, Weights
from jax_extract.model.attention import Attention
from jax_extract.model.estimate import Errors, Estimate
from jax_extract.model.formula import Factored
from jax_extract.numerics.arithmetic import norm
from jax_extract.numerics.significance import TINY, Z_USUAL
from jax_extract.survey.problem import Problem
from jax_extract.survey.survey import Survey

_ENTRIES = 24  # Errors are drawn until a head's values have so many entries, which gives 15%.
_PROJECTIONS = 16  # Each closes a quarter of the gap, unless the heads share rows and columns.
_OVER_NOISE = 2 / 3**0.5  # Times the noise's top singular value: Gavish and Donoho's threshold.


def estimate_of(problem: Problem, student: Student) -> Estimate:
    """Returns the student as a model of the black box, with its standard errors."""
    survey = problem.survey
    found = _in_own_units(survey, student.weights)
    draws = [student.typical_error(problem.rng) for _ in range(math.ceil(_ENTRIES / problem.width))]
    if all(draws):
        converted = (_in_own_units(survey, draw) for draw in draws if draw)
        stacked = Weights(*map(np.array, zip(*converted, strict=True)))
        scoring, values, errors = _at_low_rank(found, stacked)
    else:
        scoring, values = (_truncated(each, 0 * each[None])[0] for each in found[:2])
        errors = Errors.even(problem.width, *np.full((3, student.heads), np.inf))
    scalar = problem.view.box.outputs is None
    model = Attention.of(scoring, values, found.skip, found.offset, survey.norm, scalar=scalar)
    return Estimate(model, errors)


def _in_own_units(survey: Survey, found: Weights) -> Weights:
    """Undoes the scaling of tokens and answers in a `Design`."""
    size = 1.0 if survey.norm else survey.scale
    scoring = found.scoring / size / np.append(np.full(survey.view.width, size), 1)
    if survey.norm and survey.norm.kind == "layer":  # Its tokens have no mean.
        scoring -= scoring.mean(axis=1, keepdims=True)
        scoring[..., :-1] -= scoring[..., :-1].mean(axis=2, keepdims=True)
    linear = found.values / size, found.skip / survey.scale, found.offset
    return Weights(scoring, *(survey.noise * each for each in linear))


def _at_low_rank(found: Weights, draws: Weights) -> tuple[Factored, Factored, Errors]:
    """Returns the scoring, the values and their errors. `draws` has a first axis of draws."""
    width, outputs = found.skip.shape
    scoring, scoring_share = _truncated(found.scoring, draws.scoring)
    values, values_share = _truncated(found.values, draws.values)
    total = found.values.sum(axis=0)
    values = _with_sum(values, total)
    moved = norm(values.dense().sum(axis=0) - total)
    linear = math.hypot(_typical_norm(draws.skip + draws.values.sum(axis=1)), moved)
    errors = Errors.even(
        width,
        W=_typical_norms(draws.scoring[..., :-1]) * scoring_share,
        w=_typical_norms(draws.scoring[..., -1]) * scoring_share,
        v=_typical_norms(draws.values) * values_share / outputs**0.5,
        linear=max(linear, _typical_norm(draws.skip)) / outputs**0.5,
        offset=_typical_norm(draws.offset) / outputs**0.5,
    )
    return scoring, values, errors


def _truncated(
    matrices: Float[np.ndarray, "heads rows columns"], draws: np.ndarray
) -> tuple[Factored, Float[np.ndarray, " heads"]]:
    """Cuts the singular values that noise could have made. Also returns the share of error left.

    The noise outside the kept rows and columns is gone. What was cut beyond that noise was real.
    """
    left, singular, right = np.linalg.svd(matrices, full_matrices=False)
    kept = singular > _OVER_NOISE * np.linalg.svd(draws, compute_uv=False)[..., :1].mean(axis=0)
    left = left * kept[:, None]
    right = right * kept[..., None]
    ranks = kept.sum(axis=1)
    outside = draws - left @ (left.mT @ draws)
    noise_cut = _typical_norms(outside - outside @ right.mT @ right) ** 2
    signal_cut = np.maximum(np.sum((singular * ~kept) ** 2, axis=1) - noise_cut, 0)
    # The difference of two sums of so many squares scatters by 2/√entries of either.
    entries = np.prod(np.subtract.outer(matrices.shape[1:], ranks), axis=0)
    signal_cut += noise_cut * np.minimum(Z_USUAL * 2 / np.maximum(entries, 1) ** 0.5, 1)
    change = (signal_cut - noise_cut) / (_typical_norms(draws) ** 2 + TINY)
    rank = ranks.max(initial=1)
    factors = Factored(left[..., :rank], (right * singular[..., None])[:, :rank])
    return factors, np.sqrt(np.maximum(1 + change, 0))


def _with_sum(values: Factored, total: Float[np.ndarray, "width outputs"]) -> Factored:
    """Returns nearby values of the same ranks whose sum is nearer `total`.

    Answers give the sum of the values far better than its parts, and cutting the ranks moves it.
    """
    heads, rank, _ = values.right.shape
    kept = values.right.any(axis=2, keepdims=True)
    for _ in range(_PROJECTIONS if heads else 0):
        dense = values.dense()
        dense += (total - dense.sum(axis=0)) / heads
        left, singular, right = np.linalg.svd(dense, full_matrices=False)
        values = Factored(left[..., :rank], (right * singular[..., None])[:, :rank] * kept)
    return values


def _typical_norm(draws: np.ndarray) -> float:
    return norm(draws) / len(draws) ** 0.5


def _typical_norms(draws: Float[np.ndarray, "draws heads ..."]) -> Float[np.ndarray, " heads"]:
    return np.array([_typical_norm(each) for each in draws.swapaxes(0, 1)])
