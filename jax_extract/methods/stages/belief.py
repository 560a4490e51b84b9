"""The factors of the scores, how well they are known, and what further answers make of them.

With tokens written as (√d·x, 1), a score is ⟨x·K, R^Δ(q·Q)⟩. Random tokens tell every row of a
factor the same amount, so one precision matrix for each factor of each head says what is known.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.optimize
from jaxtyping import Float, Int

from jax_extract.model.formula import Factored
from jax_extract.model.positions import Positions, turned
from jax_extract.numerics.kernels import summed
from jax_extract.numerics.significance import TINY, Z_USUAL

_DISTANCES_AVERAGED = 8
"""An error that near distances hide can show at others, so errors are averaged over this many."""

_MOST_PASSES = 24
"""Over the answers. With twice as many scores as unknowns, that gains three digits."""

_SETTLED = 0.01
"""A pass that lowers χ² by less than this much for each unknown is the last."""


class Scores(NamedTuple):
    """The heads' scores of unit tokens, on sequences of up to `reach` of them.

    `sizes` and `errors` are the RMS of a random token's score, and of its error.
    """

    scoring: Factored
    positions: Positions
    sizes: Float[np.ndarray, " heads"]
    errors: Float[np.ndarray, " heads"]
    reach: int


class Block(NamedTuple):
    """Queries with their tokens at the same distances, and the scores that they got.

    Scores leave out the bias by distance, and are known up to a constant for each query and head.
    `variety` is the share of a token's squared length that is its own, and not its query's.
    """

    x: Float[np.ndarray, "queries tokens width+1"]
    q: Float[np.ndarray, "queries width+1"]
    distances: Int[np.ndarray, " tokens"]
    scores: Float[np.ndarray, "queries tokens heads"]
    variances: Float[np.ndarray, "queries tokens heads"]
    variety: float

    def weights(self, errors: np.ndarray) -> np.ndarray:
        """Of the scores, for a model whose heads have these errors."""
        return (1 / (self.variances + self.variety * errors**2)).astype(self.x.dtype)


def spread_gram(factor: np.ndarray, angles: np.ndarray, reach: int) -> np.ndarray:
    """The Gram matrix of each head's factor [rows, rank], as it turns over all distances."""
    distances = np.geomspace(1, reach, _DISTANCES_AVERAGED)
    return _gram(factor, angles, distances, np.full((len(distances), 1), 1 / len(distances)))


class Belief(NamedTuple):
    """Attributes:
    factors: K and Q.
    precision: Of each of their rows.
    metric: What turns the errors of all those rows into the squared error of a score.
    """

    factors: Float[np.ndarray, "2 heads width+1 rank"]
    angles: Float[np.ndarray, "heads rank/2"]
    precision: Float[np.ndarray, "2 heads rank rank"]
    metric: Float[np.ndarray, "2 heads rank rank"]
    dimensions: int

    @classmethod
    def of(cls, scores: Scores, read_at: np.ndarray, dimensions: int) -> Self:
        """For scores that were read at these distances."""
        scoring, positions, _, errors, reach = scores
        keys, queries, angles = scoring.left, scoring.right.swapaxes(1, 2), positions.angles
        factors = np.stack([np.append(keys, positions.key_bias[:, None], axis=1), queries])
        factors[:, :, :-1] /= dimensions**0.5
        # K·Q does not change with the basis between them, which takes rank² of the unknowns away.
        rows = dimensions - np.count_nonzero(keys.any(axis=1), axis=1)[:, None, None] / 2
        metric = rows * np.stack([spread_gram(*each, reach) for each in _partners(factors, angles)])
        found = cls(factors, angles, 0 * metric, metric, dimensions)
        found = found._replace(precision=found.learned(read_at, np.ones((len(read_at), 1))))
        return found.with_errors(errors)

    @property
    def scoring(self) -> Factored:
        keys, queries = self.factors[0, :, :-1], self.factors[1].swapaxes(1, 2)
        root = self.dimensions**0.5
        return Factored(root * keys, queries * np.append(np.full(keys.shape[1], root), 1))

    @property
    def unknowns(self) -> Float[np.ndarray, " heads"]:
        return np.count_nonzero(self.factors.any(axis=2), axis=(0, 2)) * self.dimensions

    @property
    def errors(self) -> Float[np.ndarray, " heads"]:
        return np.sqrt(abs(np.sum(_inverse(self.precision) * self.metric, axis=(0, 2, 3))))

    def with_errors(self, errors: np.ndarray) -> Self:
        change = (self.errors / (errors + TINY)) ** 2
        return self._replace(precision=self.precision * change[:, None, None])

    def learned(self, distances: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The precision that scores give, from their total weight [distances, heads]."""
        partners = _partners(self.factors, self.angles)
        return np.stack([_gram(*each, distances, weights) for each in partners])

    def told(self, blocks: Sequence[Block], doubts: np.ndarray) -> np.ndarray:
        """The precision that these answers give, where the heads are left with these errors."""
        weights = (block.variety * block.weights(doubts) for block in blocks)
        # Each query's constant uses up one of its scores.
        totals = [np.sum(w * (1 - _shares(w, 1)), axis=0) for w in weights]
        return self.learned(np.concatenate([b.distances for b in blocks]), np.concatenate(totals))

    def after(self, gain: np.ndarray) -> Self:
        return self._replace(precision=self.precision + gain)

    def excess(self, blocks: Sequence[Block]) -> Float[np.ndarray, " heads"]:
        """How many times their expected variance the scores of fresh answers miss by, if over 1."""
        misfit, _ = self._misfit(self.factors, blocks, self.errors)
        seen = (np.isfinite(block.variances).sum(axis=1) for block in blocks)
        freedom = sum(np.maximum(count - 1, 0).sum(axis=0) for count in seen) + 1
        return np.maximum(misfit / freedom, 1)

    def fitted(self, blocks: Sequence[Block], aims: np.ndarray) -> np.ndarray:
        """The likeliest factors. Scores far better than the `aims` would only slow the descent."""
        root = _root(self.precision + self.told(blocks, aims / Z_USUAL))
        # The first step has length 1, and this makes that about right.
        root *= np.sqrt(self.unknowns @ (Z_USUAL * self.errors / aims) ** 2) / Z_USUAL
        values = [np.inf]

        def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
            change = flat.reshape(self.factors.shape) @ root
            misfit, slopes = self._misfit(self.factors + change, blocks, aims / Z_USUAL)
            pull = change @ self.precision
            value = misfit.sum() + np.vdot(change, pull)
            return value, np.ravel(2 * (slopes + pull) @ root.swapaxes(2, 3))

        def watch(intermediate_result: Any) -> None:
            values.append(intermediate_result.fun)
            if values[-2] - values[-1] < _SETTLED * self.unknowns.sum():
                raise StopIteration

        options = {"maxfun": _MOST_PASSES, "maxcor": 4, "ftol": 0, "gtol": 0}
        start = np.zeros(self.factors.size)
        best = scipy.optimize.minimize(
            loss, start, method="L-BFGS-B", jac=True, callback=watch, options=options
        )
        return self.factors + best.x.reshape(self.factors.shape) @ root

    def _misfit(
        self, factors: np.ndarray, blocks: Sequence[Block], errors: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """Each head's χ², and half its gradient."""
        (_, heads, rows, rank), dtype = factors.shape, blocks[0].x.dtype
        flat = factors.swapaxes(1, 2).reshape(2, rows, -1).astype(dtype)
        phases = (np.multiply.outer(b.distances, self.angles).astype(dtype) for b in blocks)
        parts = [(b.x, b.q, b.scores, b.weights(errors), next(phases)) for b in blocks]
        flops = 4 * _MOST_PASSES * sum(block.x.size for block in blocks) * heads * rank
        kernel = _turning_misfit if self.angles.any() else _still_misfit
        misfit, slopes = summed(kernel, flat, parts, flops=flops)
        return misfit, slopes.reshape(2, rows, heads, rank).swapaxes(1, 2)


def _shares(weights: Any, axis: int) -> Any:
    total = weights.sum(axis=axis, keepdims=True)
    return weights / (total + (total == 0))


def _centred(values: Any, weights: Any, axis: int) -> Any:
    return values - (_shares(weights, axis) * values).sum(axis=axis, keepdims=True)


def _pulls(residuals: Any, weights: Any) -> tuple[Any, Any]:
    """Each head's χ², and half its slope in each score."""
    residuals = centred = _centred(residuals, weights, 1)
    # Each query has a free constant, and so has each distance, whose bias is known only roughly.
    for axis in (0, 1, 0, 1):
        centred = _centred(centred, weights, axis)
    return (weights * centred * residuals).sum(axis=(0, 1)), weights * centred


def _turning_misfit(factors: Any, x: Any, q: Any, scores: Any, weights: Any, phases: Any) -> Any:
    xp, x = x.__array_namespace__(), x.reshape(-1, x.shape[2])
    keys = (x @ factors[0]).reshape(*scores.shape, -1)
    z = turned((q @ factors[1]).reshape(len(q), 1, *keys.shape[2:]), phases)
    misfit, pulls = _pulls((keys * z).sum(axis=3) - scores, weights)
    of_keys = x.T @ (pulls[..., None] * z).reshape(len(x), -1)
    of_queries = q.T @ turned(pulls[..., None] * keys, -phases).sum(axis=1).reshape(len(q), -1)
    return misfit, xp.stack([of_keys, of_queries])


def _still_misfit(factors: Any, x: Any, q: Any, scores: Any, weights: Any, _: Any) -> Any:
    """All tokens of a query meet the same K·z, so none needs a key of its own."""
    xp, (count, _, heads), rows = x.__array_namespace__(), scores.shape, x.shape[2]
    keys = factors[0].reshape(rows, heads, -1).swapaxes(0, 1)
    z = (q @ factors[1]).reshape(count, heads, -1).swapaxes(0, 1)
    vectors = (z @ keys.swapaxes(1, 2)).transpose(1, 2, 0)
    misfit, pulls = _pulls(x @ vectors - scores, weights)
    pulled = (pulls.swapaxes(1, 2) @ x).swapaxes(0, 1)
    of_keys = (pulled.swapaxes(1, 2) @ z).swapaxes(0, 1).reshape(rows, -1)
    return misfit, xp.stack([of_keys, q.T @ (pulled @ keys).swapaxes(0, 1).reshape(count, -1)])


def _partners(factors: np.ndarray, angles: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """What the rows of K, and then those of Q, are multiplied by, and how that turns."""
    return [(factors[1], angles), (factors[0], -angles)]


def _gram(
    factor: np.ndarray, angles: np.ndarray, distances: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """The turned factor's Gram matrix, summed with weights [distances, #heads]."""
    gram = factor.swapaxes(1, 2) @ factor
    if not angles.any():
        return weights.sum(axis=0)[:, None, None] * gram
    total = np.zeros_like(gram)
    for distance, weight in zip(distances, weights, strict=True):
        phases = distance * angles[:, None]
        total += weight[:, None, None] * turned(turned(gram, phases).swapaxes(1, 2), phases)
    return total


def _root(precision: np.ndarray) -> np.ndarray:
    """L with LᵀL the inverse, and zero for coordinates that a head does not use."""
    diagonal = np.linalg.diagonal(precision)[..., None]
    # The ridge is just over the rounding of a Gram matrix.
    ridge = np.eye(precision.shape[-1]) * (1e-13 * diagonal + (diagonal == 0))
    return np.linalg.inv(np.linalg.cholesky(precision + ridge)) * (diagonal > 0)


def _inverse(precision: np.ndarray) -> np.ndarray:
    root = _root(precision)
    return root.swapaxes(-1, -2) @ root
