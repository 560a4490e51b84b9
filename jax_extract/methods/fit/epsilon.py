"""A norm's ε, for which the survey takes too few answers if those are rough.

The odd part of the answer to one token x is skip·x + norm(x)·Σ_h v_h. The fit has given the skip
and the values, so tokens of about the size √ε leave ε as the only unknown.
"""

import numpy as np

from jax_extract.model.estimate import Estimate
from jax_extract.model.norm import SMALLEST_SQUARE, Norm
from jax_extract.numerics.arithmetic import rms
from jax_extract.numerics.significance import TINY, Z_USUAL
from jax_extract.survey.problem import Problem

QUERIES = 512  # They give ε to about half the relative noise, even from one output.
_NEWTON_STEPS = 4  # From a start within a factor of two.
_NUDGE = 1e-3  # The relative step of the finite difference. A smaller change in ε is ignored.


def with_better_epsilon(problem: Problem, estimate: Estimate) -> Estimate:
    """Returns the estimate with ε read again, and with its error as `compare` counts it."""
    norm = problem.survey.norm
    if norm is None:
        return estimate
    view = problem.view
    unit = norm.epsilon + SMALLEST_SQUARE
    X = view.box.as_received(view.domain.draw(problem.rng, unit**0.5, QUERIES // 2, 1))
    from_heads = view.but(odd=True).ask(X) / 2 - X[:, 0] @ estimate.model.skip_weights
    values = estimate.model.value_factors.dense().sum(axis=0)

    def misses_at(epsilon: float) -> np.ndarray:
        return from_heads - Norm(norm.kind, epsilon)(X[:, 0]) @ values

    epsilon = norm.epsilon
    for _ in range(_NEWTON_STEPS):
        misses = misses_at(epsilon)
        slope = (misses - misses_at(epsilon + _NUDGE * unit)) / _NUDGE
        epsilon = max(epsilon + unit * np.sum(slope * misses) / (np.sum(slope**2) + TINY), 0)
    error = rms(misses) / (np.linalg.norm(slope) + TINY)
    agrees = abs(epsilon - norm.epsilon) < _NUDGE * unit + Z_USUAL * error
    if agrees and problem.survey.relative_noise < error:
        return estimate
    better = estimate.model.but(normalisation=Norm(norm.kind, float(epsilon)))
    return estimate.but(model=better).with_errors_of_at_least(Z_USUAL * error)
