"""Random tokens that are steered, with a rough model, until every head gives them even weights.

For one q and one distance, the scores of H heads depend on only H directions of a token. Setting
those leaves the rest random. So no head is saturated, the token lies far from q, where its weight
shows best, and the whole error of the model moves its scores.
"""

import math
from typing import NamedTuple, Self

import numpy as np
from scipy.special import logsumexp

from jax_extract.methods.stages.algebra import tilted, unit
from jax_extract.methods.stages.effort import NEEDED
from jax_extract.methods.stages.factors import Scores
from jax_extract.numerics.significance import TINY

# How far steered scores still vary about their even level. With no spread they would not show the
# size of a head, and with more the weights would be uneven.
SPREAD = 0.6

_NEWTON_STEPS = 4  # The last mends what the sphere's curve left of those before.
_GENTLE = 0.2  # With steps this long, one head's score can use 70% of a token. The rest is random.
BOLD = 0.5  # With steps this long it can use the whole token.


class Target(NamedTuple):
    """What steering aims at: a token x with `vectors`·x = `wanted` in every head.

    Attributes:
        vectors: The part of each head's score that is linear in x, [..., heads, width].
        wanted: The value that this part should have, [..., heads].
    """

    vectors: np.ndarray
    wanted: np.ndarray

    @classmethod
    def even(
        cls, scores: Scores, q: np.ndarray, distances: np.ndarray, of_q: np.ndarray | None = None
    ) -> Self:
        """Returns the target at which each token weighs as much as all the copies of q.

        It is for tokens [batch, repeats, tokens, width] at the distances [#batch, tokens]. Copies
        of q fill all other distances `of_q`, by default those up to the farthest token.
        """
        every = np.arange(distances.max()) if of_q is None else of_q
        # As complex numbers, the pairs need not be turned to every distance.
        keys = (q @ scores.keys + scores.positions.key_bias[:, None]).view(complex)
        phases = np.exp(1j * scores.angles[..., None] * every)
        own = (keys.conj() * scores.project(q).view(complex) @ phases).real
        own += scores.positions.bias(every[None])
        is_copy = (every != distances[..., None]).all(axis=1)
        level = logsumexp(np.where(is_copy, own, -np.inf), axis=2)
        vectors, constants = scores.affine(q, distances)
        return cls(vectors[:, None], (level.T[:, None] - constants)[:, None])

    def in_sight(self, places: int) -> Self:
        """Lifts tokens that fill so many places only if the copies of q would far outweigh them.

        That is enough where the weight on q is of no use, and it leaves more of each token random.
        """
        slack = np.minimum(self.wanted.mean(axis=2, keepdims=True), math.log(2 * places))
        return self._replace(wanted=self.wanted - slack)

    def products(self, x: np.ndarray) -> np.ndarray:
        """Returns `vectors`·x."""
        return (self.vectors @ x[..., None].astype(self.vectors.dtype, copy=False))[..., 0]

    def unevenness(self, x: np.ndarray) -> float:
        """Returns by how much the worst head misses, on the share of tokens that a fit needs."""
        misses = abs(self.wanted - self.products(x))
        return np.quantile(misses.reshape(-1, misses.shape[-1]), NEEDED, axis=0).max()

    def steer(self, x: np.ndarray, spread: float = 0.0, step: float = 0.3) -> np.ndarray:
        """Returns unit tokens near x that meet the target, by damped Newton steps on the sphere.

        Args:
            x: Unit tokens.
            spread: How much of their own random products they may keep.
            step: The most that one head may move a token each time. A head that cannot be
                satisfied must not use up the room of the others.
        """
        gram = self.vectors @ self.vectors.mT
        products = self.products(x)
        sizes = np.sqrt(np.linalg.diagonal(gram) / x.shape[-1])
        wanted = self.wanted + products * np.minimum(spread / (sizes + TINY), 1)
        # A token stays kept·x + added·vectors, so the steps need only H numbers each.
        kept = np.ones((*wanted.shape[:-1], 1))
        added = np.zeros(wanted.shape)
        for _ in range(_NEWTON_STEPS):
            lacking = wanted - products
            tangent = gram - products[..., None] * products[..., None, :]
            # The 1 leaves alone a head whose scores hardly depend on the token.
            damping = np.eye(gram.shape[-1]) * (1 + (lacking[..., None] / (2 * step)) ** 2)
            move = np.linalg.solve(tangent + damping, lacking[..., None])[..., 0]
            moved = (gram @ move[..., None])[..., 0]
            along = np.vecdot(move, products)[..., None]
            norm = np.sqrt(1 + abs(np.vecdot(move, moved)[..., None] - along**2))
            kept = (1 - along) * kept / norm
            added = ((1 - along) * added + move) / norm
            products = ((1 - along) * products + moved) / norm
        added = added[..., None, :].astype(self.vectors.dtype, copy=False)
        return unit(kept * x + (added @ self.vectors)[..., 0, :])

    def tokens(
        self, q: np.ndarray, directions: np.ndarray, sines: np.ndarray | float
    ) -> np.ndarray:
        """Returns steered tokens, or tokens turned from q by the `sines` if those serve better."""
        near = tilted(q[:, None, None], directions, sines)
        far = self.steer(directions, SPREAD, _GENTLE)
        # A short step both hides the weights and moves the scores little.
        penalty = -2 * math.log(np.mean(sines))
        return far if self.unevenness(far) < self.unevenness(near) + penalty else near


def variety(x: np.ndarray) -> float:
    """Returns the share of a token's squared length that others of its query do not have too."""
    return 1 - np.mean(np.vecdot(x[:, 0], x[:, 1]))
