"""From the terms of the decomposition to units: the activation, and each reader's scale and bias.

A term gives the direction of a reader, and the unit's slope along it at each token, less a
constant. So each unit is a small fit of its own, in the coordinates p of a token along its one or
two directions:

    slopes = ∇_p of  σ(gate·(p, 1)) · up·(p, 1)

For a plain unit, `up` is a constant. Each activation is tried, and the one that fits best is taken.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jax_extract.methods.replica.activation import activation, index_of, slope
from jax_extract.methods.replica.pairs import read_pairs
from jax_extract.methods.stages.algebra import unit, with_one
from jax_extract.model.base import Array
from jax_extract.model.mlp import ACTIVATIONS, MLP, Linear
from jax_extract.numerics import gauss_newton
from jax_extract.numerics.arithmetic import norms
from jax_extract.numerics.decomposition import Terms
from jax_extract.numerics.significance import NOISE_BOUND, TINY

_SAME_WRITER = 0.99  # The cosine at which two terms are taken for one gated unit.
_SCALES = (0.4, 1.2, 4.0)  # Of the starts. Real units have from 0.3 to 8 at natural size.
_AT_ONCE = 128  # Fits in a batch. Every batch has this size, so that it is compiled once.
_TRIAL_UNITS = 32  # On so many, each activation is tried.
_CLOSE = 0.05  # A term whose curve misses a smaller share of its slopes is taken to be sound.
_FAINT = 0.1  # Of the median term. Unsound terms under this fit only the errors of the others.
_HOPELESS = 0.5  # A curve that misses less of its slopes is still a start for the fit.
_OPTIONS = gauss_newton.Options(steps=25, damping=1e-2, retry_damping=1e-2, batched=True)


class Readers(NamedTuple):
    """An MLP whose writers are still rough, and which of the terms its units account for."""

    mlp: MLP
    explained: np.ndarray


def read_curves(terms: Terms, tokens: Float[np.ndarray, "count width"]) -> Readers:
    """Returns the units whose slopes follow one activation. Other terms are mixtures, or noise."""
    members = _group(terms)
    writers = unit(terms.right.T)[members[:, 0]]
    along = np.einsum("oml,mo->ml", terms.right[:, members], writers)
    directions, triangle = np.linalg.qr(terms.left.T[members].mT)
    slopes = (terms.coefficients[:, members] * along).swapaxes(0, 1) @ triangle.mT
    slopes -= slopes.mean(axis=1, keepdims=True)
    points = tokens @ directions

    strongest = np.argsort(-norms(slopes))[:_TRIAL_UNITS]
    best = _best_activation(points[strongest], slopes[strongest])
    gate, up, misfit = _fit(points, slopes, best)

    def reader(weights: np.ndarray) -> Linear:
        return Linear(np.einsum("mdl,ml->dm", directions, weights[:, :-1]), weights[:, -1])

    no_bias = np.zeros(writers.shape[1])
    if members.shape[1] == 1:
        mlp = MLP(reader(gate), Linear(writers * up, no_bias), best)
    else:
        strengths = norms(up)[:, None] + TINY
        down = Linear(writers * strengths, no_bias)
        mlp = MLP(reader(up / strengths), down, best, reader(gate))
    is_sound = misfit < max(NOISE_BOUND * np.median(misfit[strongest]), _CLOSE)
    is_kept = misfit < _HOPELESS
    pairs: list[MLP] = []
    if not mlp.gate:
        tried = np.flatnonzero(~is_sound & (terms.sizes > _FAINT * np.median(terms.sizes)))
        pairs, are_paired = read_pairs(terms.only(tried), misfit[tried], tokens, best)
        is_kept[tried[are_paired]] = False
    mlp = functools.reduce(MLP.beside, pairs, mlp.of_units(is_kept))
    return Readers(mlp, members[is_sound].ravel())


def _best_activation(points: np.ndarray, slopes: np.ndarray) -> str:
    """Returns the activation whose curves fit these units best."""
    return min(ACTIVATIONS, key=lambda name: np.median(_fit(points, slopes, name)[2]))


def _group(terms: Terms) -> np.ndarray:
    """Returns the terms of each unit: two with one writer if most terms pair so, or else one."""
    writers = unit(terms.right.T)
    cosines = abs(writers @ writers.T) - np.eye(terms.rank)
    sizes = np.prod([norms(factor.T) for factor in terms], axis=0)
    # Each term picks the largest that shares its writer, so a third and lesser one is left out.
    partners = np.argmax((cosines > _SAME_WRITER) * sizes, axis=1)
    own = np.arange(terms.rank)
    leads = (cosines[own, partners] > _SAME_WRITER) & (partners[partners] == own) & (own < partners)
    if 2 * leads.sum() > terms.rank / 2:
        return np.column_stack([own, partners])[leads]
    return own[:, None]


class _Curve(gauss_newton.Separable):
    """One unit's slopes. The point is its gate, and the linear part is what multiplies that."""

    points: Float[Array, "count directions"]
    activation: Array

    def features(self, point: Array) -> Array:
        inputs = self.points @ point[:-1] + point[-1]
        slopes = slope(self.activation, inputs)[:, None, None] * point[:-1, None]
        directions = self.points.shape[1]
        if directions > 1:  # The product rule, for each coordinate that `up` may read, and for 1.
            values = activation(self.activation, inputs)[:, None, None]
            slopes *= jnp.pad(self.points, ((0, 0), (0, 1)), constant_values=1)[:, None]
            slopes += values * jnp.eye(directions, directions + 1)
        return (slopes - slopes.mean(axis=0)).reshape(self.points.size, -1)


def _fit(points: np.ndarray, slopes: np.ndarray, name: str) -> tuple[np.ndarray, ...]:
    """Returns each unit's gate, its `up`, and the share of its slopes that they miss."""
    starts = _gated_starts(points, slopes) if points.shape[2] > 1 else _plain_starts(points, slopes)
    count, tries, _ = starts.shape
    choices = np.full(_AT_ONCE, index_of(name))
    found = []
    for first in range(0, count * tries, _AT_ONCE):
        units, which = np.divmod(np.arange(first, first + _AT_ONCE) % (count * tries), tries)
        curves = _Curve(slopes[units].reshape(_AT_ONCE, -1, 1), points[units], choices)
        best = gauss_newton.solve(curves, starts[units, which], _OPTIONS)
        found.append((best.point, best.linear[..., 0], np.nan_to_num(best.cost, nan=np.inf)))
    gates, ups, costs = (np.concatenate(each)[: count * tries] for each in zip(*found, strict=True))
    best = tries * np.arange(count) + costs.reshape(count, tries).argmin(axis=1)
    return gates[best], ups[best], np.sqrt(costs[best]) / norms(slopes)


def _plain_starts(points: np.ndarray, slopes: np.ndarray) -> Float[np.ndarray, "units tries 2"]:
    """Puts the middle of the curve where a step fits the slopes best, which is right for ReLU."""
    order = np.argsort(points[..., 0], axis=1)
    places, values = (np.take_along_axis(each[..., 0], order, axis=1) for each in (points, slopes))
    below = np.arange(1, places.shape[1])
    gains = np.cumsum(values, axis=1)[:, :-1] ** 2 / (below * below[::-1])
    between = (places[:, 1:] + places[:, :-1]) / 2
    middle = between[np.arange(len(points)), gains.argmax(axis=1)]
    starts = [np.column_stack([np.ones_like(middle), -middle]) * scale for scale in _SCALES]
    return np.stack([*starts, starts[1] * [1, 0]], axis=1)


def _gated_starts(points: np.ndarray, slopes: np.ndarray) -> Float[np.ndarray, "units tries 3"]:
    """The mean curvature of σ(g·p)·(u·p) is the product of g·p and u·p. Either may be the gate."""
    curvature = np.linalg.pinv(with_one(points)) @ slopes
    strengths, axes = np.linalg.eigh(curvature[:, :2] + curvature[:, :2].mT)
    signs = np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]])
    gates = unit((signs * np.sqrt(abs(strengths))[:, None]) @ axes.mT)
    return np.pad(_SCALES[1] * gates, ((0, 0), (0, 0), (0, 1)))
