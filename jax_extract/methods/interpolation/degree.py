"""The number of heads, as the lowest degree that explains a decoding's samples."""

import numpy as np
from jaxtyping import Shaped

from jax_extract.numerics.arithmetic import Real
from jax_extract.numerics.significance import NOISE_BOUND

_PIVOT = NOISE_BOUND**2
"""A pivot must stand this far over the noise, which elimination amplifies up to ten times."""


def degree(samples: Shaped[np.ndarray, "decodings copies"], noise: Real) -> int:
    """The highest rank, above the noise, of the decodings' Loewner matrices.

    For a rational R with H poles, (R(m) − R(n)) / (m − n) has rank H. The baseline cancels.
    """
    m = np.arange(samples.shape[1])
    gaps = (m[0::2, None] - m[None, 1::2]).astype(samples.dtype)
    return max(_rank((R[0::2, None] - R[None, 1::2]) / gaps, _PIVOT * noise) for R in samples)


def _rank(matrix: np.ndarray, threshold: Real) -> int:
    """By elimination with complete pivoting, which serves floats and `mpf` alike."""
    for rank in range(len(matrix)):
        row, column = np.unravel_index(np.argmax(abs(matrix)), matrix.shape)
        if abs(matrix[row, column]) <= threshold:
            return rank
        matrix = matrix - np.outer(matrix[:, column], matrix[row] / matrix[row, column])
    return len(matrix)
