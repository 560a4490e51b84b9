"""The heads' scores as the stages hand them on: keys, queries and positions, with their errors.

On a sphere of d dimensions, the features (√d·q, 1) of a random q have entries of about 1. With
z = (√d·q, 1)·Q, a unit token x at the distance Δ scores (x·K + key_bias)·R^Δ z + bias(Δ).
"""

import dataclasses
import functools
import itertools
from typing import Self

import numpy as np

from jax_extract.common.immutable import Immutable
from jax_extract.methods.stages.algebra import with_one
from jax_extract.model import formula
from jax_extract.model.positions import Positions, turned
from jax_extract.numerics.arithmetic import norms, triangle
from jax_extract.numerics.significance import Z_USUAL

_DISTANCES_AVERAGED = 8  # An error that near distances hide can show at others.


@dataclasses.dataclass(frozen=True, eq=False)
class Scores(Immutable):
    """The factors of every head's scores. The rank is even, and spare columns are zero."""

    keys: np.ndarray  # K, [heads, width, rank].
    queries: np.ndarray  # Q, [heads, width + 1, rank].
    positions: Positions  # With zeros for each kind that is absent.
    errors: np.ndarray  # The RMS error of a random token's score, for each head.
    dimensions: int  # d.
    length: int  # Of the longest sequence on which all this holds.
    awaits_far_fit: bool = False  # Whether the rotation has been read only at near distances.
    far_errors: np.ndarray | float = 0.0  # The further error that this leaves at the far end.

    @classmethod
    def unbiased(
        cls, keys: np.ndarray, queries: np.ndarray, errors: np.ndarray, length: int
    ) -> Self:
        """Makes scores with no positions, on a sphere of as many dimensions as the keys have."""
        heads, dimensions, rank = keys.shape
        padding = ((0, 0), (0, 0), (0, rank % 2 if rank else 2))
        keys = np.pad(keys, padding)
        positions = Positions().filled(heads, keys.shape[2])
        return cls(keys, np.pad(queries, padding), positions, errors, dimensions, length)

    @property
    def angles(self) -> np.ndarray:
        """The turn of each pair for each token of distance, [heads, rank/2]."""
        return self.positions.angles

    @property
    def has_biases(self) -> bool:
        """Whether any head has a bias by distance."""
        return bool(self.positions.table.any() or self.positions.slope.any())

    @property
    def is_read_far(self) -> bool:
        """Whether there is a rotation that far matrices gave, and that no later stage changes."""
        return bool(self.angles.any()) and not self.awaits_far_fit

    @property
    def ranks(self) -> np.ndarray:
        """The number of columns that each head uses."""
        return np.count_nonzero(self.keys.any(axis=1), axis=1)

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        """The RMS of a random token's score, which each head's errors are relative to."""
        return or_largest(norms(triangle(self.keys) @ self.queries.mT) / self.dimensions**0.5)

    @property
    def key_bias_shares(self) -> np.ndarray:
        """How much each key bias makes a score vary with q and the distance, beside `sizes`."""
        turns = np.minimum(abs(self.angles) * self.length, 1).repeat(2, axis=1)
        return norms(self.queries[:, :-1] * (turns * self.positions.key_bias)[:, None]) / self.sizes

    @property
    def has_large_key_bias(self) -> np.ndarray:
        """Whether each head's key bias moves its scores more than its keys do."""
        return self.key_bias_shares > 1

    @property
    def worst_far_errors(self) -> np.ndarray:
        """Each head's error at its worst distance, where the rotation's error turns the key bias.

        Far samples feel that too, so it can only be a few times what they show on average.
        """
        magnified = np.minimum(np.hypot(1, self.key_bias_shares), Z_USUAL)
        return np.hypot(self.errors, magnified * self.far_errors)

    @property
    def worst_error(self) -> float:
        """The largest error of any head, relative to its size."""
        return np.max(self.errors / self.sizes)

    def with_one_error(self) -> Self:
        """Returns the scores with their far errors counted among the others."""
        return self.but(errors=np.hypot(self.errors, self.far_errors), far_errors=0.0)

    @property
    def scoring(self) -> formula.Factored:
        """The factors in the model's own form, which takes q in place of its features."""
        return formula.Factored(self.keys, self.queries.mT * self.features(np.ones(self.width)))

    @property
    def width(self) -> int:
        return self.keys.shape[1]

    @property
    def typical_distances(self) -> np.ndarray:
        """Those over which errors are averaged. They are whole, as those of real tokens are."""
        return np.geomspace(1, self.length, _DISTANCES_AVERAGED).round()

    def features(self, tokens: np.ndarray) -> np.ndarray:
        """Returns (√d·x, 1) for each token x."""
        return with_one(self.dimensions**0.5 * tokens)

    def project(self, q: np.ndarray) -> np.ndarray:
        """Returns z for each head and each q, as [heads, batch, rank]."""
        return self.features(q) @ self.queries

    def at(self, x: np.ndarray, q: np.ndarray, distances: np.ndarray) -> np.ndarray:
        """Returns the scores [batch, heads, tokens] of x at the distances [#batch, tokens]."""
        return formula.scores_at(self.scoring, self.positions, x, q, distances)

    def affine(self, q: np.ndarray, distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the scores at distances [#batch, tokens] as vectors·x + constants.

        The vectors are [batch, #tokens, heads, width], and the constants [batch, tokens, heads].
        """
        z = self.project(q)[:, :, None]
        if self.angles.any():
            z = turned(z, distances[..., None] * self.angles[:, None, None])
        constants = np.vecdot(z, self.positions.key_bias[:, None, None])
        constants = constants + self.positions.bias(distances)
        vectors = (z.reshape(len(z), -1, z.shape[3]) @ self.keys.mT).reshape(*z.shape[:3], -1)
        return np.moveaxis(vectors, 0, 2), np.moveaxis(constants, 0, 2)

    def metric(self, factor: np.ndarray, angles: np.ndarray) -> np.ndarray:
        """Returns a factor's Gram matrix, averaged as it turns over the distances.

        It turns an error in a row of the other factor into the squared error of a score. Q turns
        by the heads' angles, and K by their negatives.
        """
        distances = self.typical_distances
        return turned_gram(factor, angles, distances, np.ones((len(distances), 1))) / len(distances)


def turned_gram(
    factor: np.ndarray, angles: np.ndarray, distances: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Returns a turned factor's Gram matrices, summed with weights [distances, #heads]."""
    if not angles.any():
        return weights.sum(axis=0)[:, None, None] * (factor.mT @ factor)
    # A turned factor is cos times itself, plus sin times itself turned by a quarter.
    quarter = np.stack([-factor[..., 1::2], factor[..., 0::2]], axis=-1).reshape(factor.shape)
    phases = distances[:, None] * angles.repeat(2, axis=1)[:, None]
    parts = (factor, np.cos(phases)), (quarter, np.sin(phases))
    terms = itertools.product(parts, repeat=2)
    grams = [(a.mT @ b) * ((weights.T[..., None] * c).mT @ d) for (a, c), (b, d) in terms]
    return np.sum(grams, axis=0)


def or_largest(sizes: np.ndarray) -> np.ndarray:
    """Returns the heads' sizes, with the largest in place of a uniform head's zero."""
    return np.where(sizes > 0, sizes, sizes.max() or 1.0)
