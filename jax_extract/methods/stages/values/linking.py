"""The value maps along every direction, all in one unknown mixture.

A basis of the span along u₀ is u₀·M'_j, for some invertible mixture M' of the M_h. If T directions
u_t sum to √T·u₀, then

    √T·u₀·M'_j = Σ_t u_t·M'_j

with each term in the span along u_t. While those spans are independent there is only one such
split, which gives the same mixture along T − 1 new directions. It needs no attention weights.
"""

import math
from typing import Any

import numpy as np

from jax_extract.common.status import Failure, Status
from jax_extract.methods.stages.values.spans import Spans
from jax_extract.numerics.geometry import squeezed
from jax_extract.numerics.kernels import Kernel
from jax_extract.numerics.regression import least_squares
from jax_extract.numerics.significance import Z_USUAL

LARGEST_GROUP = 16  # A group spends one direction on u₀. Beyond this T, that saves next to nothing.


def group_size(trial: Spans) -> int:
    """Returns T: the most directions whose spans are well apart, judged on some random ones."""
    outputs = trial.sphere.outputs
    least = min(Z_USUAL * np.median(trial.errors), 1 / Z_USUAL)
    for size in range(len(trial.directions), 1, -1):
        strengths = np.linalg.svdvals(np.concatenate(trial.vectors[:size, : trial.heads]))
        adds_less_noise_than_there_is = np.sum(strengths**-2.0) < outputs
        if strengths[-1] > least and (adds_less_noise_than_there_is or size == 2):
            return size
    raise Failure(
        Status.UNEXPLAINED_RESIDUAL,
        "Unmixing cannot tell the heads' values apart: one has values of rank 1, or the outputs "
        "span too few dimensions for so many heads. Give the Oracle all of the layer's outputs.",
    )


def grouped(basis: np.ndarray, size: int) -> np.ndarray:
    """Returns orthonormal groups that each sum to √size times the first row, and span all rows."""
    groups = math.ceil((len(basis) - 1) / (size - 1))
    others = 1 + np.arange(groups * (size - 1)).reshape(groups, -1) % (len(basis) - 1)
    return np.vstack(_reflection(size) @ basis[np.insert(others, 0, 0, axis=1)])


def link(start: np.ndarray, spans: Spans, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the mixed maps M', and the covariance of their errors summed over all entries.

    Args:
        start: A basis of the span along the first row of the sphere's basis, [heads, outputs].
        spans: Those along the directions of `grouped`.
        size: T.
    """
    heads, outputs = start.shape
    strengths = spans.strengths[:, :heads].reshape(-1, size * heads)
    vectors = spans.vectors[:, :heads].reshape(-1, size, heads, outputs)
    kernel = Kernel(_split, (start, _reflection(size)))
    values, covariances = kernel(strengths, vectors, work=2 * (size * heads) ** 2 * outputs)
    values = np.hstack([start[:, None], *values])
    basis = spans.sphere.basis
    return basis.T @ values[:, : len(basis)], covariances.sum(axis=0)


def _split(shared: Any, strengths: Any, vectors: Any) -> tuple[Any, Any]:
    """Splits √T·start among each group's spans. Returns M' along its new rows, and a covariance."""
    start, reflection = shared
    groups, size, heads, outputs = vectors.shape
    features = vectors.reshape(groups, size * heads, outputs).mT
    shares, inverse, _ = least_squares(features, size**0.5 * start.T)
    terms = shares.reshape(groups, size, heads, heads).mT @ vectors
    # Each vector errs by 1/strength in every output, and the split passes some of that on.
    errors = shares / strengths[..., None]
    growth = outputs + inverse.trace(axis1=1, axis2=2)
    return reflection[1:] @ terms.swapaxes(1, 2), errors.mT @ errors * growth[:, None, None]


def _reflection(size: int) -> np.ndarray:
    """Returns the symmetric matrix that takes the first axis to the diagonal."""
    return squeezed(np.eye(size), np.eye(size)[0] - size**-0.5, -1)
