"""A head's value vector, as the difference between the two sides of its boundary.

While every head is saturated, the answer is linear in u. Its gradient is the sum of the v_h of the
heads that attend to q+u, and crossing one boundary adds or removes exactly one v_h.
"""

from typing import NamedTuple

import numpy as np

from jax_extract.engine.together import gather
from jax_extract.methods.isolation.probes import PILOT, WIDER
from jax_extract.methods.isolation.residual import Residual
from jax_extract.methods.isolation.site import Site
from jax_extract.methods.isolation.steps import saturating_size
from jax_extract.numerics import geometry
from jax_extract.numerics.arithmetic import rms
from jax_extract.numerics.significance import MISFIT_BOUND, NOISE_BOUND, Z_RARE
from jax_extract.survey.problem import Problem

_WIDEST = 0.5  # Probes stay well within the length of z, which is what keeps the heads saturated.
_NARROWINGS = 3.0 ** np.arange(8)  # Probes narrower than the last would give mostly noise.


class Values(NamedTuple):
    """Near the boundary, the residual is u·base + (u·rise) σ(score), where rise = ±v_h."""

    base: np.ndarray
    rise: np.ndarray
    error: float  # The norm of the error of `rise`.


async def read_values(problem: Problem, residual: Residual, site: Site) -> Values | None:
    """Measures the gradient on each side of the boundary, with u = K·(z + spread·x).

    A probe that flips some head breaks the linearity, and the spread then shrinks. Returns None if
    that never helps.
    """
    z, own, *_ = site
    width = len(z)
    sides = site.q + np.outer([-0.5, 0.5], own.normal * site.margin / own.gain)
    # spread·x·b(q) must not undo z·b(q), which is half the margin, even at the pilot's peak.
    peak = Z_RARE * WIDER * (2 * rms(sides) + abs(own.constant) / own.gain)
    noise = 2 * problem.survey.noise / problem.survey.scale  # Of a level, with the linear part's.
    corners = geometry.centred_basis(problem.rng, z)
    pilot = problem.rng.standard_normal((PILOT, width))
    pilot /= np.maximum(np.linalg.norm(pilot, axis=1, keepdims=True) / width**0.5, 1)

    async def levels(moves: np.ndarray) -> np.ndarray:
        K = saturating_size(problem, sides).min() / max(map(rms, z + moves))
        return np.array(await gather(residual.ask(K * (z + moves), side) for side in sides)) / K

    for spread in min(_WIDEST, site.margin / peak) / _NARROWINGS:
        # While the levels are linear, those of opposite probes have a constant sum.
        out, back = np.hsplit(await levels(WIDER * spread * np.vstack([pilot, -pilot])), 2)
        allowed = 2 * Z_RARE * NOISE_BOUND * noise * (1 + WIDER * spread)
        if not np.ptp(out + back, axis=1).max() < allowed:
            continue
        measured, held_out = np.hsplit(await levels(spread * np.vstack([corners, pilot])), [width])
        means = measured.mean(axis=1, keepdims=True)
        gradients = (means * z + (measured - means) @ corners / spread) / width
        misfit = rms(held_out - gradients @ (z + spread * pilot).T)
        if misfit < MISFIT_BOUND * noise:
            error = 2**0.5 * max(misfit, problem.view.box.epsilon * rms(measured)) / spread
            return Values(gradients[0], gradients[1] - gradients[0], error)
    return None
