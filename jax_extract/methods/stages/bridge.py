"""The heads' value maps along every direction, all in one unknown mixture.

A basis of S(u₀) is u₀·M'_j for some invertible mixture M' of the M_h. If the directions u_1 … u_T
sum to √T·u₀, then √T·u₀·M'_j = Σ_t u_t·M'_j with each term in S(u_t). While those spaces are
independent there is one such split, which carries the mixture to T − 1 new directions. It needs
no knowledge of the attention weights.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jax_extract.common.status import Failure, Status
from jax_extract.methods.stages.spaces import Spaces
from jax_extract.numerics.kernels import mapped
from jax_extract.numerics.significance import Z_USUAL

LARGEST_GROUP = 16
"""A group spends one direction on u₀. Beyond this size that saves next to nothing."""

_MOST_AMPLIFICATION = 1.0
"""The noise that a split may add to the spaces' own, as a multiple of it."""


class Mixed(NamedTuple):
    """Attributes:
    values: M', on the sphere's basis.
    covariance: Of the errors of the M'_j, summed over all their entries.
    """

    values: Float[np.ndarray, "heads dimensions outputs"]
    covariance: Float[np.ndarray, "heads heads"]


def group_size(trial: Spaces, heads: int) -> int:
    """The most directions whose spaces are well apart, judged on some random ones."""
    vectors, outputs = trial.vectors[:, :heads], trial.vectors.shape[2]
    doubt = np.median(trial.doubt(heads))
    for size in range(min(len(vectors), outputs // heads), 1, -1):
        strengths = np.linalg.svd(vectors[:size].reshape(-1, outputs), compute_uv=False)
        quiet = np.sum(strengths**-2.0) / outputs < _MOST_AMPLIFICATION**2 or size == 2
        if quiet and strengths[-1] > min(Z_USUAL * doubt, 1 / Z_USUAL):
            return size
    raise Failure(
        Status.UNEXPLAINED_RESIDUAL,
        "Unmixing cannot tell the heads' values apart: one has values of rank 1, or the outputs "
        "span too few dimensions for so many heads. Give the Oracle all of the layer's outputs.",
    )


def grouped(basis: np.ndarray, size: int) -> Float[np.ndarray, "groups*size width"]:
    """Orthonormal groups that each sum to √size times the first row, and together span all."""
    groups = -(-(len(basis) - 1) // (size - 1))
    others = 1 + np.arange(groups * (size - 1)).reshape(groups, -1) % (len(basis) - 1)
    return (_spread(size) @ basis[np.insert(others, 0, 0, axis=1)]).reshape(-1, basis.shape[1])


def carry(first: Spaces, spaces: Spaces, heads: int, size: int, dimensions: int) -> Mixed:
    """From the space of the basis' first row, and those of `grouped`."""
    start, outputs = first.vectors[0, :heads], first.vectors.shape[2]
    rows = [each[:, :heads].reshape(-1, size, heads, *each.shape[2:]) for each in spaces[:2]]
    values, covariances = mapped(
        _split,
        (start, _spread(size)),
        rows,
        flops=2 * (size * heads) ** 2 * outputs,
        entries=3 * size * heads * outputs,
    )
    values = values.swapaxes(0, 1).reshape(heads, -1, outputs)[:, : dimensions - 1]
    return Mixed(np.concatenate([start[:, None], values], axis=1), covariances.sum(axis=0))


def _split(shared: Any, strengths: Any, vectors: Any) -> tuple[Any, Any]:
    (start, spread), xp = shared, vectors.__array_namespace__()
    groups, size, heads, outputs = vectors.shape
    stacked = vectors.reshape(groups, size * heads, outputs)
    inverse = xp.linalg.inv(stacked @ stacked.swapaxes(1, 2))
    shares = 0 * stacked[..., :heads].swapaxes(1, 2)
    for _ in range(2):  # The second pass mends the rounding of the normal equations.
        shares += (size**0.5 * start - shares @ stacked) @ stacked.swapaxes(1, 2) @ inverse
    shares = shares.reshape(groups, heads, size, heads).swapaxes(1, 2)
    values = spread.T[1:] @ (shares @ vectors).swapaxes(1, 2)
    # Each vector errs by 1/strength in every output, and the split passes some of that on.
    errors = (shares / strengths[:, :, None]).swapaxes(1, 2).reshape(groups, heads, -1)
    growth = outputs + xp.linalg.trace(inverse)
    return values, errors @ errors.swapaxes(1, 2) * growth[:, None, None]


def _spread(size: int) -> np.ndarray:
    """The reflection that takes the first axis to the diagonal."""
    mirror = np.eye(1, size)[0] - size**-0.5
    return np.eye(size) - 2 * np.outer(mirror, mirror) / (mirror @ mirror)
