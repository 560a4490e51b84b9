"""Better angles and slow pairs, from tokens that are spread over long sequences.

A reading at near distances leaves an error that grows with the distance. That is an error in the
rotation's generator, which has only rank² entries, and the scores are linear in a small change of
it. So with K and Q held fixed, one regression gives that change, and the key bias with it.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from scipy.special import logsumexp

from jax_extract.methods.stages.algebra import centred, shares
from jax_extract.methods.stages.factors import Scores
from jax_extract.methods.stages.positions.far_samples import FarSamples
from jax_extract.methods.stages.positions.generator import power_changes, with_change
from jax_extract.methods.stages.positions.rotation_fit import Rotation
from jax_extract.methods.stages.steering import variety
from jax_extract.model.base import Array
from jax_extract.model.formula import softmax
from jax_extract.model.positions import turned
from jax_extract.numerics import gauss_newton
from jax_extract.numerics.significance import TINY, Z_USUAL

_FEW = 30  # Iterations that fit only the angles and the key bias.
_OPTIONS = gauss_newton.Options(
    steps=1, batched=True, most_dense=0, cg_tolerance=1e-4, cg_iterations=100, cg_dtype="float32"
)


class _Linearised(gauss_newton.Objective):
    """One head's log weights, as a linear function of the changes in units of their priors."""

    keys: Float[Array, "sets tokens queries rank"]  # Each is the mean over its token's copies.
    z: Float[Array, "sets queries rank"]
    turned_z: Float[Array, "sets tokens queries rank"]
    distances: Float[Array, "sets tokens"]
    angles: Float[Array, " pairs"]
    misses: Float[Array, "sets tokens queries"]
    weights: Float[Array, "sets tokens queries"]
    priors: Float[Array, "3 rank rank"]  # The generator's two sides, and the key bias's.
    is_free: Float[Array, ""]  # 1 if all of the generator may change, and 0 if only its angles may.

    def changes(self, point: Any) -> tuple[Any, Any]:
        """Returns those of the generator and of the key bias."""
        left, right, of_bias = (self.priors[..., k, :, :] for k in range(3))
        change = left @ point[..., :-1, :] @ right
        # An angle is the skew part of a turning pair's own block.
        blocks = np.kron(np.eye(self.angles.shape[-1]), np.ones((2, 2))).astype(bool)
        turns = (self.angles != 0).repeat(2, axis=-1)[..., None]
        of_angles = (blocks & turns) * (change - change.mT) / 2
        change = of_angles + self.is_free[..., None, None] * (change - of_angles)
        return change, (point[..., -1:, :] @ of_bias)[..., 0, :]

    def residuals(self, point: Array) -> Array:
        of_generator, of_bias = self.changes(point)
        moved = self.z[:, None] @ power_changes(self.angles, of_generator, self.distances).mT
        residuals = jnp.sum(self.keys * moved, axis=3) + self.turned_z @ of_bias - self.misses
        residuals = centred(residuals, self.weights, axis=1)  # Each query has a free constant.
        return jnp.append(self.weights**0.5 * residuals, point)


class FarFit(NamedTuple):
    """Scores whose far errors are those that more samples would lessen, and what else is left."""

    scores: Scores
    unexplained: np.ndarray


def fit_far(scores: Scores, samples: FarSamples) -> FarFit:
    """Finds the rotation and the key bias that fit these samples best."""
    heads, _, rank = scores.keys.shape
    start = np.zeros((heads, rank + 1, rank))
    # Where K and Q err far more than the rotation does, a fit would only copy their errors into it.
    chosen = 2 * scores.far_errors > scores.errors
    if not chosen.any():
        return FarFit(scores, np.zeros(heads))
    objective, doubt = _linearised(scores, samples, is_free=True)
    free = gauss_newton.solve(objective, start, _OPTIONS)

    # What the samples tell of each entry, less what fitting so many entries wastes.
    weights = np.asarray(objective.weights)
    freedom = np.maximum(np.count_nonzero(weights, axis=2) - 1, 0).sum(axis=(1, 2))
    unknowns = np.maximum(scores.ranks, 1) ** 2
    spare = np.maximum(1 - unknowns / (freedom + 1), Z_USUAL**-2)
    excess = np.maximum(free.cost / (spare * freedom + 1), Z_USUAL**-2)
    varieties = np.array([variety(each) for each in samples.x])[:, None, None]
    levers = np.asarray(objective.distances)[..., None] / scores.length
    told = np.sum(weights * (1 - shares(weights, 2)) * varieties * levers**2, axis=(1, 2, 3))
    errors = (spare * told / excess / unknowns + doubt**-2.0) ** -0.5
    scores = _with_new_pairs(scores, *objective.changes(free.point), errors, chosen)
    errors = np.where(chosen, errors, scores.far_errors)

    # A true rotation cannot take up all of a free change. The angles and key bias make up for some.
    objective, _ = _linearised(scores, samples, is_free=False)
    bound = gauss_newton.solve(objective, start, dataclasses.replace(_OPTIONS, cg_iterations=_FEW))
    of_generator, of_bias = objective.changes(bound.point * chosen[:, None, None])
    angles = scores.angles + np.linalg.diagonal(of_generator[:, 1::2, 0::2])
    positions = scores.positions.but(angles=angles, key_bias=scores.positions.key_bias + of_bias)
    # Misfit beyond the known errors is error too, and shows most at the far end.
    felt = np.sum(weights * levers**2, axis=(1, 2, 3))
    unexplained = np.maximum(bound.cost - freedom, 0) / (felt + doubt**-2.0)
    return FarFit(scores.but(positions=positions, far_errors=errors), unexplained**0.5)


def _with_new_pairs(
    scores: Scores,
    of_generator: np.ndarray,
    of_bias: np.ndarray,
    errors: np.ndarray,
    chosen: np.ndarray,
) -> Scores:
    """Returns the scores after these changes, whose errors at the far end are given."""
    arrays = scores.keys, scores.queries, scores.angles, scores.positions.key_bias
    keys, queries, angles, key_bias = map(np.copy, arrays)
    for h in np.flatnonzero(chosen & (scores.ranks > 0)):
        head = Rotation(keys[h] / scores.dimensions**0.5, queries[h], angles[h])
        left, right, own = with_change(head, of_generator[h], scores.length, errors[h])
        keys[h] = queries[h] = angles[h] = key_bias[h] = 0
        angles[h, : len(own)] = own
        used = np.s_[: 2 * len(own)]
        keys[h, :, used] = scores.keys[h] @ left
        queries[h, :, used] = scores.queries[h] @ right
        key_bias[h, used] = (scores.positions.key_bias[h] + of_bias[h]) @ left
    key_bias *= (angles != 0).repeat(2, axis=1)  # It cancels in still pairs.
    positions = scores.positions.but(angles=angles, key_bias=key_bias)
    return scores.but(keys=keys, queries=queries, positions=positions)


def _linearised(
    scores: Scores, samples: FarSamples, is_free: bool
) -> tuple[_Linearised, np.ndarray]:
    """Returns the problems of all heads, and by how much each may err at the far end."""
    positions = scores.positions
    sets = []
    for x, q, nearest, copies, logs, _ in zip(*samples, strict=True):
        every = nearest[:, None] + np.arange(copies)
        centres = every.mean(axis=1)
        keys = x.swapaxes(0, 1) @ scores.keys[:, None] + positions.key_bias[:, None, None]
        z = scores.project(q)
        # As complex numbers, the pairs need not be turned to every copy's distance.
        turns = np.exp(1j * every[..., None] * scores.angles[:, None, None])
        products = keys.view(complex).conj() * z.view(complex)[:, None]
        by_copy = (products @ turns.mT).real
        mean_turns = softmax(by_copy) @ turns
        turned_z = (mean_turns * z.view(complex)[:, None]).view(float)
        to_centres = centres[:, None, None] * scores.angles[:, None, None]
        keys = turned((mean_turns.conj() * keys.view(complex)).view(float), to_centres)
        misses = logs.transpose(1, 2, 0) - logsumexp(by_copy, axis=3)
        sets.append((keys, z, turned_z, np.tile(centres, (len(z), 1)), misses))
    keys, z, turned_z, distances, misses = (np.stack(e, axis=1) for e in zip(*sets, strict=True))
    weights = 1 / (samples.variances + scores.errors[:, None] ** 2).transpose(2, 0, 3, 1)
    misses = centred(misses, weights, axis=2)  # Their constants would cost digits in float32.

    # What the samples miss by, beyond their noise, shows how far off the rotation is.
    levers = distances[..., None] / scores.length
    seen = np.sum(weights * misses**2, axis=(1, 2, 3)) - np.count_nonzero(weights, axis=(1, 2, 3))
    seen = np.maximum(seen, 0) / (np.sum(weights * levers**2, axis=(1, 2, 3)) + TINY)
    doubt = np.sqrt(seen + scores.far_errors**2) + TINY**0.25
    arrays = keys, z, turned_z, distances, scores.angles, misses, weights
    return _Linearised(*arrays, _priors(scores, doubt), np.full(len(z), float(is_free))), doubt


def _priors(scores: Scores, doubt: np.ndarray) -> np.ndarray:
    """Returns the maps from numbers of size 1 to changes of the size to expect."""
    ranks = np.maximum(scores.ranks, 1)[:, None, None]
    of_keys = scores.metric(scores.keys, -scores.angles) / scores.dimensions
    of_queries = scores.metric(scores.queries, scores.angles)

    def power(gram: np.ndarray, exponent: float) -> np.ndarray:
        """Directions that are weaker than the error would move by more than is linear."""
        values, vectors = np.linalg.eigh(gram)
        ridge = (doubt / scores.sizes)[:, None] * values.mean(axis=1, keepdims=True)
        scales = (abs(values) + ridge + TINY**0.25) ** exponent
        return (vectors * scales[:, None]) @ vectors.mT * gram.any(axis=1, keepdims=True)

    left = power(of_keys, -0.5).mT * doubt[:, None, None] / ranks / scores.length
    # The key bias may change by the size of a random key.
    of_bias = power(of_keys, 0.5) * (scores.angles != 0).repeat(2, axis=1)[:, None]
    return np.stack([left, power(of_queries, -0.5), of_bias], axis=1)
