"""The number of heads, as the lowest degree that explains a decoding's samples.

For a rational R with H poles, the Loewner matrix (R(m) − R(n)) / (m − n) has rank H. A constant
cancels in it, so no baseline is needed.
"""

import numpy as np
from jaxtyping import Shaped

from jax_extract.common import limits
from jax_extract.common.status import Failure, Status
from jax_extract.engine.queries import Pairs
from jax_extract.numerics.arithmetic import Real
from jax_extract.numerics.significance import NOISE_BOUND
from jax_extract.survey.problem import Problem

_PIVOT = 10 * NOISE_BOUND  # In units of the noise, which elimination amplifies up to ten times.
_SAMPLED_POLES = 64  # A count takes three decodings, or fewer if they hold more poles than this.


def count_heads(problem: Problem, scale: float) -> int:
    """Doubles a bound on the number of heads until fewer show, and returns that number."""
    most = int(min(limits.MAX_HEADS + 1, (problem.view.domain.max_length - 1) / 2))
    bound = min(2, most)
    # At the longest queries allowed, the bound stands. The final check will tell if it is wrong.
    while (found := sampled_degree(problem, scale, bound)) == bound and bound < most:
        bound = min(2 * bound, most)
    if found > limits.MAX_HEADS:
        message = f"The black box has over {limits.MAX_HEADS} heads, or is not attention."
        raise Failure(Status.LIMIT_EXCEEDED, message)
    return max(found, 1)


def sampled_degree(problem: Problem, scale: float, bound: int) -> int:
    """Returns the number of heads, up to `bound`, that a few fresh decodings show."""
    bound = int(min(bound, (problem.view.domain.max_length - 1) / 2))
    index = np.arange(np.clip(_SAMPLED_POLES // bound, 1, 3))
    directions = problem.rng.standard_normal((2, len(index), problem.width))
    u, q = scale * directions / np.linalg.norm(directions, axis=2, keepdims=True)
    samples = problem.view.ask(Pairs(u, q, index, index, tuple(range(1, 2 * bound + 1))))
    return degree(samples, answer_noise(problem, scale))


def answer_noise(problem: Problem, scale: float) -> Real:
    """Returns the noise of answers to tokens q+u, when q and u have norm `scale`."""
    return problem.survey.noise_at(2 * scale / problem.width**0.5)


def degree(samples: Shaped[np.ndarray, "decodings copies"], noise: Real) -> int:
    """Returns the highest rank, above the noise, of the decodings' Loewner matrices."""
    m = np.arange(samples.shape[1])
    gaps = (m[0::2, None] - m[None, 1::2]).astype(samples.dtype)
    return max(_rank((R[0::2, None] - R[None, 1::2]) / gaps, _PIVOT * noise) for R in samples)


def _rank(matrix: np.ndarray, threshold: Real) -> int:
    """Counts pivots. Complete pivoting serves floats and `mpf` alike, and mpmath has none."""
    for rank in range(len(matrix)):
        row, column = np.unravel_index(np.argmax(abs(matrix)), matrix.shape)
        if abs(matrix[row, column]) <= threshold:
            return rank
        matrix = matrix - np.outer(matrix[:, column], matrix[row] / matrix[row, column])
    return len(matrix)
