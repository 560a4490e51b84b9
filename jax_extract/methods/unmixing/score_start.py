"""Factors from which to fit each form of nonlinear scores, by algebra.

Norms leave a table of scores the rank of a head, and a cap nearly so. Its singular vectors are then
the normalised keys and queries, in some basis. Each is a projection of its token over a divisor,
and the divisors' squares are a quadratic form.
"""

from typing import Any

import numpy as np

from jax_extract.methods.stages.algebra import with_one
from jax_extract.methods.stages.weights import Reader
from jax_extract.methods.unmixing.divisors import (
    Divisors,
    are_too_few,
    ask_more,
    groups_of,
    with_divisors,
)
from jax_extract.methods.unmixing.projective import fit_projection
from jax_extract.methods.unmixing.score_fit import Factors, Form, Table
from jax_extract.numerics.arithmetic import rms
from jax_extract.numerics.regression import regress

_SWEEPS = 8  # With a few scores in a hundred lost, each gains two digits.
_EXPLAINED = 0.6  # Scales that are fitted to a wrong form leave over 0.8 of the misfit.


def singular_vectors(tall: Table, wide: Table, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns a k for each of many x and a z for each of many q, with scores k·z and a constant.

    Some scores are lost in the noise, so weighted regressions in turn mend the first SVD.
    """
    logits, variances = tall.logits[:, 0, 0], 1 / tall.precisions[:, 0, 0]
    filled = (tall.less_constants(tall.logits) * (tall.precisions > 0))[:, 0, 0]
    filled = filled - filled.mean(axis=1, keepdims=True)
    k = np.linalg.svd(filled, full_matrices=False)[0][..., :size]
    for _ in range(_SWEEPS):
        z = regress(with_one(k)[:, None], logits.mT, variances.mT).solution
        k = regress(z[:, None, :, :-1], logits - z[:, None, :, -1], variances).solution
        k = np.linalg.qr(k - k.mean(axis=1, keepdims=True))[0]
    few = with_one(k[:, None, : len(wide.x)])
    z = regress(few, wide.logits[:, 0, 0].mT, 1 / wide.precisions[:, 0, 0].mT).solution
    return k, z[..., :-1]


def start_of(
    reader: Reader, form: Form, tall: Table, wide: Table, k: np.ndarray, z: np.ndarray
) -> Factors | None:
    """Returns factors from the tables and their `singular_vectors`, or None if no norms fit."""
    size = k.shape[2]
    # Behind LayerNorm the tokens span one dimension less than they have.
    within = np.pad(reader.sphere.basis, (0, 1))
    within[-1, -1] = 1

    of_k, of_z = _projections(form, tall.x @ within.T, k), _projections(form, wide.q @ within.T, z)
    if not (of_k and of_z):
        return None
    (keys, of_x), (queries, of_q) = of_k, of_z
    keys, left = np.linalg.qr(within.T @ keys)
    queries, right = np.linalg.qr(within.T @ queries)
    heads = len(keys)
    padding = ((0, 0), (0, 0), (0, size % 2))
    left = np.pad(left @ right.mT, padding)
    right = np.pad(np.tile(np.eye(size), (heads, 1, 1)), padding)
    angles = np.zeros((heads, left.shape[2] // 2))
    factors = Factors(keys, queries, left, right, angles, np.zeros(()), np.zeros((2, heads)))
    if not form.pooling.any():
        return factors
    divisors = Divisors.even(tall.x, of_x), Divisors.even(wide.q, of_q)
    if are_too_few(form, factors, tall):
        divisors = ask_more(reader, form, factors, tall, of_x, of_q)
    return with_divisors(form, factors, *divisors)


def _projections(form: Form, features: np.ndarray, vectors: np.ndarray) -> tuple[Any, Any] | None:
    """Returns the maps from the features to the heads' vectors, and the divisors, if they fit."""
    heads, count, size = vectors.shape
    inverse = np.linalg.pinv(features)
    maps = inverse @ vectors
    scales = np.ones((heads, count))
    for group in groups_of(form):
        # Whitened, weak directions count as much as strong ones.
        white, strengths = np.linalg.qr(vectors[group])
        found = fit_projection(features, np.hstack([*white]), np.zeros(len(white) * size))
        # Divisors must explain most of what a linear map leaves.
        left = rms(white - features @ inverse @ white)
        if not (found.scales.min() > 0 and found.misfit < _EXPLAINED * left):
            return None
        maps[group] = found.linear.reshape(-1, len(white), size).swapaxes(0, 1) @ strengths
        scales[group] = found.scales
    return maps, scales
