"""The units in which a model must be right.

An error that is small beside an outlier dimension can be large beside the others. So a model is
judged in every *frame* that differs: the units that recovery worked in, the black box's own,
those in which the model's weights are balanced, and those in which large natural tokens have size
1. A frame is the factor from its tokens to the
working ones, or None for those themselves.
"""

from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Float

from jax_extract.model.estimate import Estimate
from jax_extract.numerics.arithmetic import Real, norms, rms, to_float
from jax_extract.numerics.significance import NOISE_BOUND, OUTLIER
from jax_extract.survey.problem import Problem

Frame: TypeAlias = Float[np.ndarray, " width"] | None


def frames(problem: Problem, estimate: Estimate) -> list[Frame]:
    if estimate.model.norm:  # It sets the units itself.
        return [None]
    units, size = problem.view.units, bilinear_size(estimate)
    own = None if units is None else 1 / units
    # Where natural tokens are large, W q outgrows w, though W is a small part of [W | w].
    enlarged = np.full(problem.width, size) if size and size > OUTLIER else None
    return [None, *(each for each in (own, _balanced(estimate), enlarged) if each is not None)]


def bilinear_size(estimate: Estimate) -> float | None:
    """The entry size at which the strongest W gives scores of ±1, if any W stands out of
    its error."""
    sizes, errors = (
        norms(estimate.model.attention.W),
        estimate.errors.norms(estimate.model.width)[0],
    )
    known = sizes[(sizes > NOISE_BOUND * errors).astype(bool)]
    return float(known.max() ** -0.5) if len(known) else None


def worst_error(problem: Problem, estimate: Estimate) -> Real:
    """The expected error in whichever frame it is largest."""
    return max(estimate.rescaled(frame).error for frame in frames(problem, estimate))


def sent(X: np.ndarray, frame: Frame) -> np.ndarray:
    return X if frame is None else X * frame


def scale_in(problem: Problem, frame: Frame) -> float:
    return problem.survey.scale / (1 if frame is None else rms(frame))


def noise_of(problem: Problem, model: Any, X: np.ndarray) -> np.ndarray:
    """The noise to allow in the answers to sequences in working units, apart from their scores'."""
    return problem.survey.noise_at(size_of(problem, model, X))


def size_of(problem: Problem, model: Any, X: np.ndarray) -> Float[np.ndarray, " batch"]:
    """The RMS entry of each sequence's largest token, as the answers feel it."""
    weights = np.ones(model.width)
    if model.norm:  # The heads see every token at one size, and only a residual sees larger ones.
        sizes = np.sqrt(np.mean(X**2, axis=2).max(axis=1)) * model.attention.skip.any()
        return np.maximum(sizes, problem.survey.scale)
    if problem.view.units is not None:  # The units balance W, and may leave the values lopsided.
        values, skip = model.attention.value_factors, model.attention.skip_weights
        felt = np.sum(to_float(values.dense()) ** 2, axis=(0, 2)) + np.sum(
            to_float(skip) ** 2, axis=1
        )
        weights = felt if felt.any() else weights
    return np.sqrt((X**2 @ weights).max(axis=1) / weights.sum())


def shift_of(problem: Problem, model: Any, X: np.ndarray) -> Float[np.ndarray, " batch"]:
    """As `size_of`, for the mean token less the last one, as the heads see them."""
    seen = model.normalised(X)
    shifts = (seen - seen[:, -1:]).mean(axis=1, keepdims=True)
    if model.norm:
        return problem.survey.scale * np.sqrt(np.mean(shifts**2, axis=(1, 2)))
    return size_of(problem, model, shifts)


def _balanced(estimate: Estimate) -> Frame:
    """Units that bring the model's outlier coordinates to the median, if it has any."""
    width, sizes = estimate.model.width, to_float(estimate.reference_sizes[0])

    def gains(matrices: np.ndarray) -> np.ndarray:
        squares = np.tensordot(sizes**-2.0, to_float(matrices) ** 2, axes=1)
        squares = np.broadcast_to(squares, (width, width))
        return np.sqrt(squares.sum(axis=0) + squares.sum(axis=1))

    gain = gains(estimate.model.attention.W)
    # A coordinate whose weights are lost in their errors may be unused, and has no size.
    known = gain > NOISE_BOUND * np.maximum(
        gains(estimate.errors.W), np.finfo(float).eps * gain.max()
    )
    if not known.any():
        return None
    ratios = np.where(known, gain / np.quantile(gain[known], 0.5, method="lower"), 1)
    outliers = np.maximum(ratios, 1 / ratios) > OUTLIER
    return np.where(outliers, 1 / ratios, 1) if outliers.any() else None
