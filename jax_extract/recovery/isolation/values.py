"""A head's value vector, as the difference between the two sides of its step.

While every head is saturated, the answer is linear in u, with the sum of the v_h of the heads
that attend to q+u as its gradient. Crossing one step adds exactly one v_h.
"""

import dataclasses

import numpy as np
from jaxtyping import Float

from jax_extract.arithmetic import rms
from jax_extract.recovery import geometry
from jax_extract.recovery.isolation.maps import PILOT
from jax_extract.recovery.isolation.steps import hard_size
from jax_extract.recovery.method import Problem
from jax_extract.recovery.residual import Residual


@dataclasses.dataclass(frozen=True)
class Values:
    """Near the step, the answer is u·base + (u·rise) σ(score). `error` is that of `rise`."""

    base: Float[np.ndarray, " width"]
    rise: Float[np.ndarray, " width"]
    error: float


def read_values(
    problem: Problem, residual: Residual, z: np.ndarray, sides: np.ndarray, spread: float
) -> Values | None:
    """Measure both gradients, at the two `sides`, with u = K·(z + spread·x) for unit-size x.

    A probe that flips some head breaks the linearity. The spread then shrinks, a few times.
    """
    width, rng = len(z), problem.rng
    noise = problem.survey.noise / problem.survey.scale * 2
    corners = geometry.centred_basis(rng, z)
    pilot = rng.standard_normal((PILOT, width))
    pilot *= width**0.5 / np.maximum(np.linalg.norm(pilot, axis=1, keepdims=True), width**0.5)

    def levels(moves: np.ndarray) -> np.ndarray:
        K = hard_size(problem, sides).min() / np.linalg.norm(z + moves, axis=1).max() * width**0.5
        return np.array([residual.ask(K * (z + moves), side) / K for side in sides])

    for _ in range(8):
        # The pilot is wider than the real probes, so that it meets a flip before they do.
        out, back = np.split(levels(2.5 * spread * np.concatenate([pilot, -pilot])), 2, axis=1)
        if np.ptp(out + back, axis=1).max() < 100 * noise * (1 + 2.5 * spread):
            measured, held_out = np.split(
                levels(spread * np.concatenate([corners, pilot])), [width], axis=1
            )
            means = measured.mean(axis=1, keepdims=True)
            gradients = (means * z + (measured - means) @ corners / spread) / width
            misfit = rms(held_out - (gradients @ (z + spread * pilot).T))
            if misfit < 30 * noise:
                error = 2**0.5 * max(misfit, problem.meter.epsilon * rms(measured)) / spread
                return Values(gradients[0], gradients[1] - gradients[0], error)
        spread /= 3
    return None
