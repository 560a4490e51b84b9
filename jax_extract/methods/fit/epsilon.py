"""A second reading of a norm's ε. The survey takes too few answers for it, if those are rough.

The odd part of the answer to one token x is skip·x + norm(x)·Σ_h v_h. The fit has given the skip
and the values, so tokens of about the size √ε leave ε as the only unknown.
"""

import numpy as np

from jax_extract.model.estimate import Estimate
from jax_extract.model.norm import SMALLEST_SQUARE, Norm
from jax_extract.numerics.arithmetic import rms
from jax_extract.numerics.significance import TINY, Z_USUAL
from jax_extract.survey.problem import Problem

TOKENS = 512  # They give ε to about half the answers' relative noise, even from one output.
_STEPS = 4  # Of Newton's method, from a start within a factor of two.
_NUDGE = 1e-3  # The relative step of the finite difference. A smaller change in ε is ignored.


def with_better_epsilon(problem: Problem, estimate: Estimate) -> tuple[Estimate, float]:
    """Returns the estimate with ε read again, and the error of ε as `compare` counts it."""
    norm = problem.survey.norm
    if norm is None:
        return estimate, 0.0
    view = problem.view
    unit = norm.epsilon + SMALLEST_SQUARE
    X = view.box.as_received(view.domain.draw(problem.rng, unit**0.5, TOKENS // 2, 1))
    from_heads = view.but(odd=True).ask(X) / 2 - X[:, 0] @ estimate.model.skip_weights
    values = estimate.model.value_factors.dense().sum(axis=0)

    def misses_at(epsilon: float) -> np.ndarray:
        return from_heads - Norm(norm.kind, epsilon)(X[:, 0]) @ values

    epsilon = norm.epsilon
    for _ in range(_STEPS):
        misses = misses_at(epsilon)
        slope = (misses - misses_at(epsilon + _NUDGE * unit)) / _NUDGE
        epsilon = max(epsilon + unit * np.sum(slope * misses) / (np.sum(slope**2) + TINY), 0)
    error = rms(misses) / (np.linalg.norm(slope) + TINY)
    agrees = abs(epsilon - norm.epsilon) < _NUDGE * unit + Z_USUAL * error
    if agrees and problem.survey.relative_noise < error:
        return estimate, 0.0
    better = estimate.model.but(normalisation=Norm(norm.kind, float(epsilon)))
    return estimate.but(model=better), float(Z_USUAL * error)
