"""Vectors that a norm has divided, each by a scale of its own: v = shift + features·linear/σ.

σ·(v − shift) is linear in the features. For a known shift, that makes σ an eigenvector, up to one
common factor. Gauss–Newton steps then mend both.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg

from jax_extract.methods.stages.algebra import unit
from jax_extract.numerics.arithmetic import rms
from jax_extract.numerics.regression import regress

_STEPS = 10  # Each doubles the digits, once the shift is near.
_LEAST_GAIN = 0.9  # A step that leaves more of the misfit has met the noise.


class Projection(NamedTuple):
    """The fit, with scales that average 1, and the RMS by which it misses the vectors."""

    misfit: float
    shift: np.ndarray
    linear: np.ndarray
    scales: np.ndarray


def fit_projection(features: np.ndarray, vectors: np.ndarray, shift: np.ndarray) -> Projection:
    """Returns the best fit from a rough shift. The features' columns must be independent."""
    u = vectors - shift
    form = _unexplained(features) * (unit(u) @ unit(u).T)
    scales = scipy.linalg.eigh(form, subset_by_index=(0, 0))[1][:, 0] / np.linalg.norm(u, axis=1)
    best = Projection(np.inf, shift, np.zeros((features.shape[1], len(shift))), scales)
    for _ in range(_STEPS):
        scales = scales / scales.mean()
        # A change of the shift adds a multiple of the scales to σ·u.
        with_scales = np.column_stack([features, scales])
        found = regress(with_scales, scales[:, None] * u).solution
        shift = shift + found[-1]
        u = vectors - shift
        misses = scales[:, None] * u - features @ found[:-1]
        misfit = rms(misses / scales[:, None])
        if not misfit < _LEAST_GAIN * best.misfit:
            break
        best = Projection(misfit, shift, found[:-1], scales)
        common_factor = np.mean(u**2) * np.outer(scales, scales) / len(u)  # This term holds it.
        form = _unexplained(with_scales) * (u @ u.T) + common_factor
        scales = scales - np.linalg.solve(form, np.vecdot(misses, u))
    return best


def _unexplained(features: np.ndarray) -> np.ndarray:
    """Returns the projection onto what no regression on these features explains."""
    basis = np.linalg.qr(features)[0]
    return np.eye(len(basis)) - basis @ basis.T
