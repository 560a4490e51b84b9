"""Attention's weights in mpmath, for a layer with no norm or positions whose W are held whole."""

import math

import mpmath
import numpy as np
from jaxtyping import Shaped

from jax_extract.numerics.arithmetic import each, matmul, to_exact


def mean_tokens(
    scoring: Shaped[np.ndarray, "heads width width+1"], X: np.ndarray
) -> Shaped[np.ndarray, "batch heads width"]:
    """Returns each head's attention-weighted mean token, for object arrays of `mpf`."""
    heads, width, _ = scoring.shape
    W = scoring[:, :, :-1].reshape(-1, width)
    vectors = matmul(X[:, -1], W.T).reshape(len(X), heads, width) + scoring[:, :, -1]
    means = np.empty(vectors.shape, dtype=object)
    for k, tokens in enumerate(X):
        scores = matmul(vectors[k], tokens.T)
        weights = each(mpmath.exp, scores - scores.max(axis=1, keepdims=True))
        means[k] = matmul(weights, tokens) / weights.sum(axis=1, keepdims=True)
    return means


def digits_held(*arrays: np.ndarray) -> int:
    """Returns the precision of the longest number given, or mpmath's own if that is more."""
    numbers = (number for array in arrays for number in to_exact(array).flat)
    bits = max((int(number.man).bit_length() for number in numbers), default=0)
    return max(mpmath.mp.dps, int(bits * math.log10(2)))
