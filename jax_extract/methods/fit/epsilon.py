"""The ε of a norm, again. The survey reads it from too few answers if those are rough."""

import numpy as np

from jax_extract.model.estimate import Estimate
from jax_extract.model.norm import SMALLEST_SQUARE, Norm
from jax_extract.numerics.arithmetic import rms
from jax_extract.numerics.significance import TINY, Z_USUAL
from jax_extract.survey.problem import Problem

TOKENS = 512
"""They give ε to about half the answers' relative noise, even from one output."""

_STEPS, _NUDGE = 4, 1e-3
"""Of Newton's method, from a start within a factor of two; and the step of its difference."""


def with_better_epsilon(problem: Problem, estimate: Estimate) -> tuple[Estimate, float]:
    """From single tokens that are small enough to feel it. Also the error, as `compare` counts."""
    model, norm = estimate.model, problem.survey.norm
    if norm is None:
        return estimate, 0.0
    unit = norm.epsilon + SMALLEST_SQUARE
    X = problem.view.domain.draw(problem.rng, unit**0.5, TOKENS // 2, 1)
    X = X.astype(problem.view.box.dtype).astype(float)
    odd = np.subtract(*problem.view.ask_each(X, -X)) / 2 - X[:, 0] @ model.skip_weights
    linear = model.value_factors.dense().sum(axis=0)

    def predicted(epsilon: float) -> np.ndarray:
        return Norm(norm.kind, epsilon)(X[:, 0]) @ linear

    epsilon, error = norm.epsilon, 0.0
    for _ in range(_STEPS):
        slope = (predicted(epsilon + _NUDGE * unit) - (now := predicted(epsilon))) / _NUDGE
        epsilon = max(epsilon + unit * np.sum(slope * (odd - now)) / (np.sum(slope**2) + TINY), 0)
        error = rms(odd - now) / (np.linalg.norm(slope) + TINY)
    if (
        abs(epsilon - norm.epsilon) < _NUDGE * unit + Z_USUAL * error
        and problem.survey.relative_noise < error
    ):
        return estimate, 0.0
    better = model.but(normalisation=Norm(norm.kind, float(epsilon)))
    return estimate.but(model=better), float(Z_USUAL * error)
