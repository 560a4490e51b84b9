"""The attention formula in mpmath, on object arrays, for matrices that are held whole."""

import mpmath
import numpy as np
from jaxtyping import Shaped

from jax_extract.model.formula import Factored, Parameters
from jax_extract.numerics.arithmetic import each, matmul


def apply(parameters: Parameters, X: np.ndarray) -> Shaped[np.ndarray, "batch outputs"]:
    heads, width, outputs = parameters.values.right.shape
    means = mean_tokens(parameters.scoring, X).reshape(len(X), heads * width)
    mixed = matmul(means, parameters.values.right.reshape(heads * width, outputs))
    return parameters.offset + matmul(X[:, -1], parameters.skip) + mixed


def mean_tokens(scoring: Factored, X: np.ndarray) -> Shaped[np.ndarray, "batch heads width"]:
    heads, width, _ = scoring.right.shape
    W, w = scoring.right[:, :, :-1].reshape(-1, width), scoring.right[:, :, -1]
    vectors = matmul(X[:, -1], W.T).reshape(len(X), heads, width) + w
    means = np.empty(vectors.shape, dtype=object)
    for k, tokens in enumerate(X):
        scores = matmul(vectors[k], tokens.T)
        weights = each(mpmath.exp, scores - scores.max(axis=1, keepdims=True))
        means[k] = matmul(weights, tokens) / weights.sum(axis=1, keepdims=True)
    return means
