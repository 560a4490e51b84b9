"""Scores read from attention weights, and probes sized so that they can be."""

from collections.abc import Awaitable, Callable

import numpy as np
from scipy.special import logit

from jax_extract.numerics.arithmetic import rms

READABLE = 4.5
"""Beyond this score, the logit multiplies the noise by 100 or more."""

SHRINK = 8.0
"""How much smaller the next probe is when the last one saturated."""

_SATURATED = 12.0
"""What a score is taken to be when noise has pushed its weight past 0 or 1."""

_TRIES = 10
"""Of shrinking, which covers nine decades."""

_MOST_GROWTH = 30
"""A probe grows no more than this at once, in case its scores were only noise."""


def scores_from(shares: np.ndarray) -> np.ndarray:
    """Invert the logistic function."""
    return np.clip(logit(np.clip(np.nan_to_num(shares), 0, 1)), -_SATURATED, _SATURATED)


def as_at_zero(errors: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Errors of scores, less the logit's amplification of them away from zero."""
    return errors / np.cosh(np.minimum(abs(scores), 2 * READABLE) / 2) ** 2


async def fit_size(
    scores_at: Callable[[float], Awaitable[np.ndarray]], size: float, target: float, most: float
) -> float:
    """The probe size, up to `most`, at which scores that grow with it have an RMS of `target`."""
    for _ in range(_TRIES):
        scores = await scores_at(size)
        if abs(scores).max() < READABLE:
            return min(most, size * target / max(rms(scores), target / _MOST_GROWTH))
        size /= SHRINK
    return size
