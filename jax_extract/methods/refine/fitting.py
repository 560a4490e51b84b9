"""Whole heads fitted to answers of one number, through JAX's derivatives of the model.

The unknowns are each head's W, w and v, the offset, and skip + Σ_h v_h. Answers give that sum far
better than the skip alone.
"""

from typing import Any, NamedTuple

import numpy as np

from jax_extract.engine.store import Samples, by_length, in_order, legal_copies  # noqa: F401
from jax_extract.model.attention import Attention
from jax_extract.model.base import Array
from jax_extract.model.estimate import Errors, Estimate
from jax_extract.numerics import gauss_newton


class Fit(NamedTuple):
    """A fitted model, and its RMS residual in units of the expected noise."""

    estimate: Estimate
    misfit: float


def fit(start: Attention, samples: Samples, **settings: Any) -> Fit:
    """Descends from a start. The settings are the fields of `gauss_newton.Options`."""
    point = start.W, start.w, start.v, start.skip + start.v.sum(axis=0), start.offset
    samples = Samples(*(column.astype(float) for column in samples))
    point, errors, misfit = gauss_newton.minimise(
        _residual, point, samples, batched=False, **settings
    )
    return Fit(Estimate(_model_at(point), Errors(*errors[:-1], float(errors[-1]))), float(misfit))


def residuals(model: Attention, samples: Samples) -> Array:
    """Returns the model's misses in units of the noise, in NumPy or JAX."""
    xp = samples.u.__array_namespace__()
    X = xp.stack([samples.q + samples.u, samples.q], axis=-2).reshape(-1, 2, model.width)
    bias = xp.log(samples.copies).reshape(-1, 1, 1) * np.array([0, 1])
    return (model.answer(X, bias=bias) - samples.answers) / samples.noise


def unknowns(heads: int, width: int) -> int:
    """Returns how many numbers a fit must find."""
    return heads * width * (width + 2) + width + 1


def _residual(point: tuple[Array, ...], sample: Samples) -> Array:
    return residuals(_model_at(point), sample)[0]


def _model_at(point: tuple[Array, ...]) -> Attention:
    W, w, v, linear, offset = point
    return Attention(W, v, w=w, skip=linear - v.sum(axis=0), offset=offset)
