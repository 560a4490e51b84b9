"""The units in which a model must be right.

An error that is small beside an outlier coordinate can be large beside the others. So a model is
judged in each of these units that differs from the first:

- those that recovery worked in;
- the black box's own;
- those in which the model's weights are balanced;
- those in which scores of ±1 need entries of 1, if they otherwise need far larger ones.

A *frame* is one such choice. It is the factor from its tokens to the working ones, or None for
those themselves.
"""

from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Float

from jax_extract.model.attention import Attention
from jax_extract.model.estimate import Estimate
from jax_extract.numerics.arithmetic import Real, norms, rms, to_float, triangle
from jax_extract.numerics.significance import NOISE_BOUND, OUTLIER
from jax_extract.survey.problem import Problem

Frame: TypeAlias = Float[np.ndarray, " width"] | None


def frames(problem: Problem, estimate: Estimate) -> list[Frame]:
    """Returns the frames in which to judge a model, the working one first."""
    if estimate.model.norm:  # It sets the units itself.
        return [None]
    size = bilinear_size(estimate)
    # Where natural tokens are large, W q outgrows w, though W is a small part of [W | w].
    enlarged = np.full(problem.width, size) if size > OUTLIER else None
    others = own_frame(problem), _balanced(estimate), enlarged
    return [None, *(each for each in others if each is not None)]


def own_frame(problem: Problem) -> Frame:
    """Returns the frame of the black box's own units."""
    return None if problem.view.units is None else 1 / problem.view.units


def bilinear_size(estimate: Estimate) -> float:
    """Returns the entry size at which the strongest W gives scores of ±1, or 0 if none is known."""
    sizes = norms(estimate.model.attention.score_factors.compact()[..., :-1])
    known = sizes[sizes > NOISE_BOUND * estimate.errors.norms(estimate.model.width)[0]]
    return float(known.max() ** -0.5) if len(known) else 0.0


def worst_error(problem: Problem, estimate: Estimate) -> Real:
    """Returns the expected error in whichever frame it is largest."""
    return max(estimate.rescaled(frame).error for frame in frames(problem, estimate))


def sent(X: np.ndarray, frame: Frame) -> np.ndarray:
    """Returns a frame's tokens in working units."""
    return X if frame is None else X * frame


def scale_in(problem: Problem, frame: Frame) -> float:
    """Returns the survey's size of token, in a frame's units."""
    return problem.survey.scale / (1 if frame is None else rms(frame))


def noise_of(problem: Problem, model: Any, X: np.ndarray) -> np.ndarray:
    """Returns the noise in the answers to sequences in working units, apart from their scores'."""
    return problem.survey.noise_at(size_of(problem, model, X))


def size_of(problem: Problem, model: Any, X: np.ndarray) -> Float[np.ndarray, " batch"]:
    """Returns the RMS entry of each sequence's largest token, as far as it reaches the answer."""
    heads, weights = model.attention, np.ones(model.width)
    if model.norm:  # The heads see every token at one size, and only a residual sees larger ones.
        sizes = np.sqrt(np.vecdot(X, X).max(axis=1) / model.width) * heads.skip.any()
        return np.maximum(sizes, problem.survey.scale)
    if problem.view.units is not None:  # The units balance W, and may leave the values lopsided.
        gains = value_squares(heads).sum(axis=0) + to_float(heads.skip_weights**2).mean(axis=1)
        weights = gains if gains.any() else weights
    return np.sqrt((X**2 @ weights).max(axis=1) / weights.sum())


def value_squares(heads: Attention) -> Float[np.ndarray, "heads width"]:
    """Returns the mean square over the outputs of each entry of each v_h."""
    left, right = heads.value_factors
    rows = to_float(right) if left is None else left @ triangle(right.mT).mT
    return np.vecdot(rows, rows) / right.shape[2]


def _balanced(estimate: Estimate) -> Frame:
    """Returns units that bring the model's outlier coordinates to the median, if it has any."""
    width, sizes = estimate.model.width, to_float(estimate.reference_sizes[0])

    def gains(matrices: np.ndarray) -> Float[np.ndarray, " width"]:
        squares = np.tensordot(sizes**-2.0, to_float(matrices) ** 2, axes=1)
        squares = np.broadcast_to(squares, (width, width))
        return np.sqrt(squares.sum(axis=0) + squares.sum(axis=1))

    gain = gains(estimate.model.attention.W)
    # A coordinate whose weights are lost in their errors may be unused, and has no size.
    errors = np.maximum(gains(estimate.errors.W), np.finfo(float).eps * gain.max())
    known = gain > NOISE_BOUND * errors
    if not known.any():
        return None
    ratios = np.where(known, gain / np.quantile(gain[known], 0.5, method="lower"), 1)
    outliers = np.maximum(ratios, 1 / ratios) > OUTLIER
    return np.where(outliers, 1 / ratios, 1) if outliers.any() else None
