"""What the stages share: scores from gates, the size of probes, and planes through their answers.

A gate is the logistic function of a score. Inverting it multiplies noise by 4·cosh²(score/2), so
probes are sized to keep scores small.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import logit

from jax_extract.numerics.arithmetic import rms

PILOT = 12  # Probes that choose a size, or are held out to measure an error: enough for 20%.
WIDER = 2.5  # Test probes are this much larger than real ones, so a few meet any trouble first.
READABLE = 4.5  # Beyond this score, the logit multiplies the noise by 100 or more.
SHRINK = 8.0  # How much smaller the next probe is when the last one saturated.

_SATURATED = 12.0  # What a score is taken to be when noise has pushed its gate past 0 or 1.
_TRIES = 10  # Of shrinking, which covers nine decades.
_MOST_GROWTH = 30  # A probe grows no more than this at once, in case its scores were only noise.


def scores_from(gates: np.ndarray) -> np.ndarray:
    """Inverts the logistic function."""
    return np.clip(logit(np.clip(np.nan_to_num(gates), 0, 1)), -_SATURATED, _SATURATED)


def as_at_zero(errors: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Returns the errors of these scores as they would be at a score of zero."""
    return errors / np.cosh(np.minimum(abs(scores), 2 * READABLE) / 2) ** 2


async def fit_size(scores_at: Callable, size: float, target: float, most: float) -> float:
    """Returns the probe size, up to `most`, at which `await scores_at(size)` has this RMS."""
    for _ in range(_TRIES):
        scores = await scores_at(size)
        if abs(scores).max() < READABLE:
            return min(most, size * target / max(rms(scores), target / _MOST_GROWTH))
        size /= SHRINK
    return size


def fit_plane(moves: np.ndarray, answers: np.ndarray) -> tuple[float, np.ndarray, float]:
    """Returns the mean and the gradient of an affine function, and its RMS misfit.

    The first moves are the corners of a `geometry.simplex`, which fix the function. Any others are
    held out to measure the misfit.
    """
    corners = moves.shape[1] + 1
    mean = answers[:corners].mean()
    gradient = answers[:corners] @ moves[:corners] / corners
    return mean, gradient, rms(answers[corners:] - mean - moves[corners:] @ gradient)
