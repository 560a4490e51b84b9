"""Where to read a head, and its value vector there.

A *site* lies on the head's own boundary, and as far as possible from every other. With
independent boundaries, least squares gives points at equal distances from all of them. With more
heads than dimensions that fails, and the best of many random points serves.

While every head is saturated, the answer is linear in u. Its gradient is the sum of the v_h of the
heads that attend to q+u, and crossing one boundary adds or removes exactly one v_h.
"""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from jax_extract.engine.together import gather
from jax_extract.methods.isolation.boundaries import Boundary, saturating_size
from jax_extract.methods.isolation.probes import PILOT, WIDER, Residual
from jax_extract.numerics.arithmetic import rms
from jax_extract.numerics.geometry import centred_basis, squeezed
from jax_extract.numerics.significance import MISFIT_BOUND, NOISE_BOUND, Z_RARE
from jax_extract.survey.problem import Problem

_SIGN_PATTERNS = 48  # Candidates by least squares. They cost no query, and more gain little.
_RANDOM_POINTS = 1024  # Random candidates, likewise.
_CROWDED = 4  # Random points can win only with fewer dimensions than this for each other head.
_SCORE_RMS = 1.5  # Of two tokens of the site's size. A larger q adds rounding to every score.
_MOST_EXTRA = 3  # The most extra room that one head gets, since it is taken from all the others.
_DEPENDENT = 1e-3  # A smaller singular value would throw a point a thousand radii out.
_EPSILON = np.finfo(float).eps

_WIDEST = 0.5  # Probes stay well within the length of z, which is what keeps the heads saturated.
_NARROWINGS = 3.0 ** np.arange(8)  # Probes narrower than the last would give mostly noise.


class Site(NamedTuple):
    """A point q on the boundary `own`, at which the heads with the `others` are saturated.

    Attributes:
        margin: Its distance from the nearest other boundary.
        clearance: How far it can move within its own boundary before it meets another. For close
            heads that is far more than the margin, since their boundaries are nearly parallel.
    """

    z: np.ndarray
    own: Boundary
    others: list[Boundary]
    q: np.ndarray
    margin: float
    clearance: float

    def is_certain(self) -> bool:
        """Whether the errors of all boundaries are small beside their distances."""
        distances = {self.own: self.margin} | {b: abs(b.distance(self.q)) for b in self.others}
        return all(NOISE_BOUND * b.distance_error(rms(self.q)) < d for b, d in distances.items())


def find_site(
    z: np.ndarray, own: Boundary, others: list[Boundary], rng: Generator, avoid: Boundary | None
) -> Site:
    """Returns the best of several points. It also keeps away from `avoid`, unless that is None."""
    width = len(z)
    nearest_to_zero = -own.constant * own.normal / own.gain**2
    size = min(1.0, _SCORE_RMS / own.gain**0.5)  # Entries over 1 would drown w.
    radius = max(size * width**0.5, abs(own.constant) / own.gain)
    normals = np.reshape([other.normal / other.gain for other in others], (-1, width))
    normals = squeezed(normals, own.normal, 0)
    sines = np.maximum(np.linalg.norm(normals, axis=1), _EPSILON)
    # A weaker head needs more distance for the same saturation. So does one that is nearly
    # parallel, or whose boundary is rough beside an even share of the radius.
    errors = np.array([other.distance_error(radius / width**0.5) for other in others])
    roughness = 2 * NOISE_BOUND * errors * len(others) ** 0.5 / radius
    needs = np.array([max(1.0, own.gain / other.gain) ** 0.5 for other in others])
    needs *= np.minimum(np.maximum(1 / sines, roughness), _MOST_EXTRA)

    moves = rng.standard_normal((_RANDOM_POINTS if width < _CROWDED * len(others) else 1, width))
    if others:
        wanted = needs * rng.choice([-1.0, 1.0], (_SIGN_PATTERNS, len(others)))
        moves = np.vstack([moves, wanted @ np.linalg.pinv(normals / sines[:, None], _DEPENDENT).T])
    moves = squeezed(moves, own.normal, 0)
    lengths = np.maximum(np.linalg.norm(moves, axis=1, keepdims=True), _EPSILON)
    points = nearest_to_zero + (width > 1) * moves * radius / lengths

    distances = abs(np.reshape([other.distance(points) for other in others], (-1, len(points)))).T
    merits = np.min(distances / (sines * needs), axis=1, initial=np.inf)
    if avoid is not None:
        merits[abs(avoid.distance(points)) < np.median(abs(avoid.distance(points)))] = 0
    best = np.argmax(merits)
    clearance = np.min(distances[best] / sines, initial=radius)
    return Site(z, own, others, points[best], distances[best].min(initial=radius), clearance)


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
    corners = centred_basis(problem.rng, z)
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
