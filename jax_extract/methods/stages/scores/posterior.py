"""The factors of the scores, how well they are known, and what further answers make of them.

With both tokens written as features, a score is ⟨x·K, R^Δ(q·Q)⟩. Random tokens tell every row of a
factor the same amount, so one precision matrix for each factor of each head says what is known.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import scipy.optimize

from jax_extract.methods.stages.algebra import centred, shares
from jax_extract.methods.stages.factors import Scores, turned_gram
from jax_extract.model.positions import turned
from jax_extract.numerics import devices
from jax_extract.numerics.significance import TINY, Z_USUAL

TOKENS_A_BATCH = 4096  # Enough for matrix products to run at full speed.
_SETTLED = 0.01  # A pass that lowers χ² by less than this much for each unknown is the last.
_RIDGE = 1e-13  # Just over the rounding of a Gram matrix.

# With twice as many scores as unknowns, 24 passes over them gain three digits. Gauss–Newton needs
# about as many passes, each of which costs more, and has to compile for each number of batches.
_OPTIONS = {"maxfun": 24, "maxcor": 4, "ftol": 0, "gtol": 0}
_lbfgs = functools.partial(scipy.optimize.minimize, method="L-BFGS-B", jac=True, options=_OPTIONS)


class Batch(NamedTuple):
    """Queries with their tokens at the same distances, and the scores that those got."""

    x: np.ndarray  # Features, [queries, tokens, width + 1].
    q: np.ndarray  # Features, [queries, width + 1].
    distances: np.ndarray
    scores: np.ndarray  # [queries, tokens, heads], less any bias and a constant for each query.
    variances: np.ndarray
    variety: float  # The share of a token's squared length that is its own, and not its query's.

    def weights(self, errors: np.ndarray) -> np.ndarray:
        """Returns the weight of each score, for a model whose heads have these errors."""
        return 1 / (self.variances + self.variety * errors**2)


class Posterior(NamedTuple):
    """A Gaussian over K and Q. Each array is [2, heads, ...], with K's part first."""

    start: Scores  # It gives the positions.
    factors: np.ndarray  # K ends in the key bias, and Q in the query's.
    precision: np.ndarray  # Of each of their rows, [rank, rank].
    metric: np.ndarray  # Turns the covariance of a row into the squared error of a score.

    @classmethod
    def of(cls, scores: Scores, read_at: np.ndarray) -> Self:
        """Returns the posterior of a first reading at these distances."""
        key_bias = scores.positions.key_bias[:, None]
        keys = np.append(scores.keys / scores.dimensions**0.5, key_bias, axis=1)
        factors = np.stack([keys, scores.queries])
        # A first reading has learnt nothing through the key bias, whose errors come on top.
        unbiased = factors.copy()
        unbiased[0, :, -1] = 0
        precision = _grams(unbiased, scores.angles, read_at, np.ones((len(read_at), 1)))
        found = cls(scores, unbiased, precision, _metric(unbiased, scores))
        return found.with_errors(scores.errors)._replace(
            factors=factors, metric=_metric(factors, scores)
        )

    @property
    def scores(self) -> Scores:
        """The likeliest scores, with their errors."""
        keys = self.factors[0, :, :-1] * self.start.dimensions**0.5
        positions = self.start.positions.but(
            key_bias=self.factors[0, :, -1] * self.start.angles.any()
        )
        return self.start.but(
            keys=keys, queries=self.factors[1], positions=positions, errors=self.errors
        )

    @property
    def unknowns(self) -> np.ndarray:
        """The number of unknowns in each head."""
        return 2 * self.start.ranks * self.start.dimensions

    @property
    def errors(self) -> np.ndarray:
        """The RMS error of each head's scores."""
        root = _inverse_root(self.precision)
        return np.sqrt(abs(np.sum(root.mT @ root * self.metric, axis=(0, 2, 3))))

    def with_errors(self, errors: np.ndarray) -> Self:
        """Returns the posterior with its precision scaled to give these errors."""
        change = (self.errors / (errors + TINY)) ** 2
        return self._replace(precision=self.precision * change[:, None, None])

    def plus(self, precision: np.ndarray) -> Self:
        """Returns the posterior with more precision, and the same factors."""
        return self._replace(precision=self.precision + precision)

    def information(self, batches: Sequence[Batch], errors: np.ndarray) -> np.ndarray:
        """Returns the precision that answers add. The `errors` that they leave act as noise."""
        weights = (batch.variety * batch.weights(errors) for batch in batches)
        # Each query's constant uses up one of its scores.
        totals = np.vstack([np.sum(each * (1 - shares(each, 1)), axis=0) for each in weights])
        distances = np.hstack([batch.distances for batch in batches])
        return _grams(self.factors, self.start.angles, distances, totals)

    def excess(self, batches: Sequence[Batch]) -> np.ndarray:
        """Returns by how many times their expected variance fresh scores miss, or 1 if by less."""
        misfit = sum(_misfit(self.factors, *self._arguments(b, self.errors)) for b in batches)
        seen = np.vstack([np.isfinite(batch.variances).sum(axis=1) for batch in batches])
        return np.maximum(misfit / (np.maximum(seen - 1, 0).sum(axis=0) + 1), 1)

    def fitted(self, batches: Sequence[Batch], aims: np.ndarray) -> np.ndarray:
        """Returns the likeliest factors given these answers, by L-BFGS in whitened coordinates."""
        floor = aims / Z_USUAL  # Scores far better than the aims would only slow the descent.
        root = _inverse_root(self.precision + self.information(batches, floor))
        # The first step has length 1, and this makes that about right.
        root *= np.sqrt(self.unknowns @ (self.errors / aims) ** 2)
        losses = [np.inf]

        def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
            change = flat.reshape(self.factors.shape) @ root
            factors = jax.device_put((self.factors + change).astype(batches[0].x.dtype))
            pull = change @ self.precision
            total = np.vdot(change, pull), 2 * pull  # The prior's part.
            for arguments in on_device:
                total = _add_misfit(total, factors, *arguments)
            return float(total[0]), np.ravel(np.asarray(total[1]) @ root.mT)

        def stop_if_settled(intermediate_result: Any) -> None:
            losses.append(intermediate_result.fun)
            if losses[-2] - losses[-1] < _SETTLED * self.unknowns.sum():
                raise StopIteration

        with devices.full_precision():
            on_device = [jax.device_put(self._arguments(_padded(b), floor)) for b in batches]
            best = _lbfgs(loss_and_gradient, np.zeros(self.factors.size), callback=stop_if_settled)
        return self.factors + best.x.reshape(self.factors.shape) @ root

    def _arguments(self, batch: Batch, errors: np.ndarray) -> tuple[Any, ...]:
        """Returns the arguments of `_misfit` after the factors, in the type of the tokens."""
        phases = np.multiply.outer(batch.distances, self.start.angles)
        # A rough bias leaves each distance's constant free. Otherwise those show the key bias.
        free_constants = np.array(self.start.has_biases or not phases.any())
        arrays = batch.x, batch.q, free_constants, batch.scores, batch.weights(errors), phases
        arguments = tuple(each.astype(batch.x.dtype, copy=False) for each in arrays)
        return arguments if phases.any() else arguments[:-1]


def _grams(
    factors: np.ndarray, angles: np.ndarray, distances: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Returns what scores tell of a row of K and of Q, from their weights [distances, #heads]."""
    keys, queries = factors
    # The mean of the turned key bias adds the same to all of a query's scores, and so is not seen.
    turned_bias = turned(keys[:, -1:], -distances[:, None] * angles[:, None])
    varying = weights.T[..., None] ** 0.5 * centred(turned_bias, weights.T[..., None], axis=1)
    of_queries = turned_gram(keys[:, :-1], -angles, distances, weights) + varying.mT @ varying
    return np.stack([turned_gram(queries, angles, distances, weights), of_queries])


def _metric(factors: np.ndarray, scores: Scores) -> np.ndarray:
    distances = scores.typical_distances
    # K·Qᵀ does not change with the basis between them, which takes rank² unknowns away.
    rows = scores.dimensions - scores.ranks / 2
    return _grams(
        factors, scores.angles, distances, np.tile(rows / len(distances), (len(distances), 1))
    )


def _misfit(factors: Any, x: Any, q: Any, free_constants: Any, *by_head: Any) -> Any:
    """Returns each head's χ² on one batch. `by_head` has the scores, weights and any phases."""
    scores, weights, *phases = by_head
    xp = x.__array_namespace__()
    keys, queries = factors
    z = xp.einsum("nw,hwr->nhr", q, queries, optimize=True)
    if not phases:  # All tokens of a query meet the same K·z, so none needs a key of its own.
        predicted = x @ xp.einsum("hwr,nhr->nwh", keys, z, optimize=True)
    else:
        # As products of matrices, with the queries along the last axis, this is fastest on a CPU.
        turns = turned(xp.eye(z.shape[2], dtype=z.dtype), phases[0][:, :, None])
        own_keys = xp.tensordot(keys, x.T, axes=(1, 0))
        turns = turns.transpose(1, 3, 0, 2).reshape(len(keys), -1, z.shape[2])
        own_queries = turns @ z.transpose(1, 2, 0)
        predicted = (own_keys * own_queries.reshape(own_keys.shape)).sum(axis=1).T
    residuals = centred(predicted - scores, weights, axis=1)  # Each query has a free constant.
    for _ in range(2):  # Centring along each axis in turn removes those of the distances too.
        residuals = residuals + free_constants * (centred(residuals, weights, axis=0) - residuals)
        residuals = centred(residuals, weights, axis=1)
    return (weights * residuals**2).sum(axis=(0, 1))


@jax.jit
def _add_misfit(total: Any, factors: Any, *arguments: Any) -> Any:
    """Adds one batch's χ² and its gradient to their totals."""
    found = jax.value_and_grad(lambda factors: _misfit(factors, *arguments).sum())(factors)
    return jax.tree.map(operator.add, total, found)


def _padded(batch: Batch) -> Batch:
    """Returns the batch filled up with queries of no weight, so that one shape is compiled."""
    x, q, distances, scores, variances, variety = batch
    rows = np.arange(TOKENS_A_BATCH // len(distances)).clip(max=len(q) - 1)
    variances = variances[rows]
    variances[len(q) :] = np.inf
    return Batch(x[rows], q[rows], distances, scores[rows], variances, variety)


def _inverse_root(precision: np.ndarray) -> np.ndarray:
    """Returns L with LᵀL the inverse, and zero for coordinates that a head does not use."""
    diagonal = np.linalg.diagonal(precision)[..., None]
    ridge = np.eye(precision.shape[-1]) * (_RIDGE * diagonal + (diagonal == 0))
    return np.linalg.inv(np.linalg.cholesky(precision + ridge)) * (diagonal > 0)
