"""The regression behind `far_fit.py`: far samples as a linear function of small changes.

The changes are those of the rotation's generator and of the key bias. A key bias can be many times
a key, and it turns with the distance too. It then magnifies the error of Q along itself, so that
part of Q is fitted as well.
"""

import dataclasses
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from scipy.special import logsumexp

from jax_extract.methods.stages.algebra import centred
from jax_extract.methods.stages.factors import Scores
from jax_extract.methods.stages.positions.far_samples import FarSamples
from jax_extract.methods.stages.positions.generator import power_changes
from jax_extract.model.base import Array
from jax_extract.model.formula import softmax
from jax_extract.model.positions import turned
from jax_extract.numerics import gauss_newton
from jax_extract.numerics.significance import TINY

_PROBES = 16  # Each has `rank` rows, so they show a Gram matrix of that size to a quarter.
_OPTIONS = gauss_newton.Options(steps=1, most_dense=0, cg_tolerance=1e-4, cg_dtype="float32")


class Linearised(gauss_newton.Objective):
    """One head's log weights, as a linear function of the changes in units of their priors."""

    keys: Float[Array, "sets tokens queries rank"]  # Each is the mean over its token's copies.
    z: Float[Array, "sets queries rank"]
    turned_z: Float[Array, "sets tokens queries rank"]
    turned_bias: Float[Array, "sets tokens queries rank"]
    features: Float[Array, "sets queries features"]  # None of them, if Q is to stay.
    distances: Float[Array, "sets tokens"]
    angles: Float[Array, " pairs"]
    misses: Float[Array, "sets tokens queries"]
    weights: Float[Array, "sets tokens queries"]
    priors: Float[Array, "4 rank rank"]  # The generator's two sides, the key bias's and Q's.
    leeway: Float[Array, "2"]  # Whether pairs may mix, and whether they may do more than that.

    def changes(self, point: Any) -> tuple[Any, Any, Any]:
        """Returns those of the generator, of the key bias and of Q."""
        left, right, of_bias, of_queries = (self.priors[..., k, :, :] for k in range(4))
        rank = point.shape[-1]
        change = left @ point[..., :rank, :] @ right
        # Of a turning pair's own block, the skew part is its angle, and the trace makes it fade.
        blocks = np.kron(np.eye(rank // 2), np.ones((2, 2))).astype(bool)
        turns = (self.angles != 0).repeat(2, axis=-1)[..., None]
        of_angles = (blocks & turns) * (change - change.mT) / 2
        fading = np.eye(rank) * ((change * np.eye(rank)) @ blocks).sum(axis=-2, keepdims=True) / 2
        mixing = (turns | turns.mT) * (change - fading - of_angles)
        may_mix, is_free = (self.leeway[..., k, None, None] for k in range(2))
        change = of_angles + may_mix * mixing + is_free * (change - mixing - of_angles)
        of_bias = (point[..., rank, None, :] @ of_bias)[..., 0, :]
        return change, of_bias, point[..., rank + 1 :, :] @ of_queries

    def leverage(self, length: int) -> np.ndarray:
        """Returns the weight of each sample as a measure of the error at the far end."""
        return np.asarray(self.weights * (self.distances[..., None] / length) ** 2)

    def residuals(self, point: Array) -> Array:
        of_generator, of_bias, of_queries = self.changes(point)
        moved = self.z[:, None] @ power_changes(self.angles, of_generator, self.distances).mT
        residuals = jnp.sum(self.keys * moved, axis=3) + self.turned_z @ of_bias - self.misses
        if of_queries.size:
            residuals += jnp.vecdot(self.turned_bias, (self.features @ of_queries)[:, None])
        residuals = centred(residuals, self.weights, axis=1)  # Each query has a free constant.
        return jnp.append(self.weights**0.5 * residuals, point)

    def preconditioner(self, at: gauss_newton.Evaluation) -> gauss_newton.LinearMap | None:
        """Whitens the gradients of random residuals on each side, where a key bias skews them."""
        if not self.features.size:
            return None
        rank = at.point.shape[1]
        noises = jax.random.normal(jax.random.key(0), (_PROBES, *at.residuals.shape))
        (gradients,) = jax.lax.map(jax.vjp(self.residuals, at.point)[1], noises)
        of_generator, of_bias, of_queries = jnp.split(gradients, [rank, rank + 1], axis=1)

        def whitening(rows: Array) -> Array:
            rows = rows.reshape(-1, rank)
            return gauss_newton.inverse_root(rows.T @ rows / len(rows), null=0)

        left = whitening(of_generator.mT)
        right = whitening(left @ of_generator)
        bias_scales = jnp.sqrt(jnp.mean(of_bias**2, axis=0))
        for_queries = whitening(of_queries)
        return lambda z: jnp.vstack(
            [left @ z[:rank] @ right, z[rank] / bias_scales, z[rank + 1 :] @ for_queries]
        )


def linearised(scores: Scores, samples: FarSamples, may_mix: bool) -> tuple[Linearised, np.ndarray]:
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
        bias = (mean_turns.conj() * positions.key_bias.view(complex)[:, None, None]).view(float)
        sets.append((keys, z, turned_z, bias, np.tile(centres, (len(z), 1)), misses))
    *by_query, distances, misses = (np.stack(e, axis=1) for e in zip(*sets, strict=True))
    features = scores.features(samples.q)
    features = np.broadcast_to(features, (len(misses), *features.shape))
    weights = 1 / (samples.variances + scores.errors[:, None] ** 2).transpose(2, 0, 3, 1)
    misses = centred(misses, weights, axis=2)  # Their constants would cost digits in float32.

    # What the samples miss by, beyond their noise, shows how far off the rotation is.
    levers = distances[..., None] / scores.length
    seen = np.sum(weights * misses**2, axis=(1, 2, 3)) - np.count_nonzero(weights, axis=(1, 2, 3))
    seen = np.maximum(seen, 0) / (np.sum(weights * levers**2, axis=(1, 2, 3)) + TINY)
    seen /= 1 + scores.key_bias_shares**2
    doubt = np.sqrt(seen + scores.far_errors**2) + TINY**0.25
    # A key bias would draw the fit to changes that no rotation has, so its head is kept from them.
    leeway = may_mix * np.stack([np.ones(len(doubt)), ~scores.has_large_key_bias], axis=1)
    priors = _priors(scores, doubt)
    arrays: tuple = *by_query, features, distances, scores.angles, misses, weights, priors, leeway
    return Linearised(*arrays), doubt


def solved(
    objective: Linearised, scores: Scores, iterations: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each head's best point and its cost. A head with no iterations stays as it is."""
    heads, features, rank = scores.queries.shape
    points = np.zeros((heads, rank + 1 + features, rank))
    costs = np.sum(objective.weights * objective.misses**2, axis=(1, 2, 3))
    # Where the key bias outweighs the keys, changes of Q and of the generator are hard to part.
    iterations = iterations * np.sqrt(1 + scores.key_bias_shares)
    fits_queries = scores.has_large_key_bias
    for h in np.flatnonzero(iterations):
        options = dataclasses.replace(_OPTIONS, cg_iterations=round(iterations[h]))
        head = jax.tree.map(operator.itemgetter(h), objective)
        if not fits_queries[h]:
            head = dataclasses.replace(head, features=head.features[..., :0])
        used = np.s_[h, : rank + 1 + head.features.shape[-1]]
        found = gauss_newton.solve(head, points[used], options)
        points[used], costs[h] = found.point, found.cost
    return points, costs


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

    whitening = power(of_keys, -0.5)
    left = whitening.mT * doubt[:, None, None] / ranks / scores.length
    # The key bias may change by the size of a random key.
    of_bias = power(of_keys, 0.5) * (scores.angles != 0).repeat(2, axis=1)[:, None]
    in_a_query = scores.errors[:, None, None] / (ranks * scores.dimensions) ** 0.5
    return np.stack([left, power(of_queries, -0.5), of_bias, in_a_query * whitening], axis=1)
