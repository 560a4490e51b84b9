"""A head's value vector, as the difference between the two sides of its step.

While every head is saturated, the answer is linear in u, with the sum of the v_h of the heads
that attend to q+u as its gradient. Crossing one step adds exactly one v_h.
"""

import dataclasses

import numpy as np
from jaxtyping import Float

from jax_extract.engine.together import gather
from jax_extract.methods.isolation.centre import Centre
from jax_extract.methods.isolation.maps import Map
from jax_extract.methods.isolation.residual import PILOT, Residual
from jax_extract.methods.isolation.steps import hard_size
from jax_extract.numerics import geometry
from jax_extract.numerics.arithmetic import rms
from jax_extract.numerics.significance import NOISE_BOUND, Z_RARE, Z_USUAL
from jax_extract.survey.problem import Problem

_WIDER = 2.5
"""The pilot's size over the real probes', so that a dozen meet a flip before thousands would."""

_WIDEST = 0.5
"""Probes stay well within the length of z, which is what holds the heads saturated."""

_TRIES, _NARROWING = 8, 3
"""Down to a two-thousandth of the first spread, by when v would be mostly noise."""


@dataclasses.dataclass(frozen=True)
class Values:
    """Near the step, the answer is u·base + (u·rise) σ(score). `error` is that of `rise`."""

    base: Float[np.ndarray, " width"]
    rise: Float[np.ndarray, " width"]
    error: float


async def read_values(
    problem: Problem, residual: Residual, z: np.ndarray, own: Map, centre: Centre
) -> Values | None:
    """Measure the gradient on each side of the step, with u = K·(z + spread·x) for unit-size x.

    A probe that flips some head breaks the linearity. The spread then shrinks, a few times.
    """
    width, rng = len(z), problem.rng
    sides = centre.q + np.outer([-0.5, 0.5], own.normal * centre.margin / own.gain)
    # x·b(q) must not undo z·b(q), which is half the margin, even at the pilot's peak.
    reach = Z_RARE * _WIDER * (2 * rms(sides) + abs(own.constant) / own.gain)
    spread = min(_WIDEST, centre.margin / reach)
    noise = 2 * problem.survey.noise / problem.survey.scale  # Of a level, with the linear part's.
    corners = geometry.centred_basis(rng, z)
    pilot = rng.standard_normal((PILOT, width))
    pilot *= width**0.5 / np.maximum(np.linalg.norm(pilot, axis=1, keepdims=True), width**0.5)

    async def levels(moves: np.ndarray) -> np.ndarray:
        K = hard_size(problem, sides).min() / np.linalg.norm(z + moves, axis=1).max() * width**0.5
        return np.array(await gather(residual.ask(K * (z + moves), side) for side in sides)) / K

    for _ in range(_TRIES):
        out, back = np.split(
            await levels(_WIDER * spread * np.concatenate([pilot, -pilot])), 2, axis=1
        )
        # The range of a sum of two levels: twice a peak, either way.
        if np.ptp(out + back, axis=1).max() < 2 * Z_RARE * NOISE_BOUND * noise * (
            1 + _WIDER * spread
        ):
            found = await levels(spread * np.concatenate([corners, pilot]))
            measured, held_out = np.split(found, [width], axis=1)
            means = measured.mean(axis=1, keepdims=True)
            gradients = (means * z + (measured - means) @ corners / spread) / width
            misfit = rms(held_out - (gradients @ (z + spread * pilot).T))
            if misfit < Z_USUAL * NOISE_BOUND * noise:
                error = 2**0.5 * max(misfit, problem.view.box.epsilon * rms(measured)) / spread
                return Values(gradients[0], gradients[1] - gradients[0], error)
        spread /= _NARROWING
    return None
