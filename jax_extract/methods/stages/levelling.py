"""Random tokens on which every head's weights are even, made from a rough model of the scores.

For one q and one distance, all heads' scores depend on only H directions of a token. Setting those
leaves the rest random. So no head is saturated, the tokens lie far from q, where their weights show
best, and the whole error of the model moves their scores.
"""

import math
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float
from scipy.special import logsumexp

from jax_extract.methods.stages.effort import NEEDED
from jax_extract.methods.stages.sphere import tilted, unit
from jax_extract.model import formula
from jax_extract.model.formula import Factored
from jax_extract.model.positions import Positions, turned
from jax_extract.numerics.significance import TINY

SPREAD = 0.6
"""Of the scores about their even level. With none they would not show the size of a head, and with
more the weights would be uneven."""

_PUSHES = 3
"""Each takes a head that can be levelled most of the remaining way."""

_MOST_PUSH = 0.8
"""The share of a token's length that may go to levelling it."""


class Levels(NamedTuple):
    """A token weighs as much as all the copies of q if its products with `vectors` are `wanted`."""

    q: Float[np.ndarray, "count width"]
    vectors: Float[np.ndarray, "count #slots heads width"]
    wanted: Float[np.ndarray, "count slots 1 heads"]

    @classmethod
    def of(
        cls,
        scoring: Factored,
        positions: Positions,
        q: np.ndarray,
        slots: np.ndarray,
        copies: np.ndarray | None = None,
    ) -> Self:
        """For tokens at the distances `slots`. The `copies` of q default to all nearer ones."""
        z = formula.score_vectors(Factored(None, scoring.right), q).swapaxes(0, 1)
        copies = np.setdiff1d(np.arange(slots.max()), slots) if copies is None else copies
        # As complex numbers, the pairs need not be turned to every distance.
        keys, pairs = (_paired(a) for a in (q @ scoring.left + positions.key_bias[:, None], z))
        rivals = (keys.conj() * pairs @ np.exp(1j * positions.angles[..., None] * copies)).real
        level = logsumexp(rivals + positions.bias(copies)[:, None], axis=2, keepdims=True)

        phases = slots[:, None] * positions.angles[:, None, None]
        z = turned(z[:, :, None], phases) if phases.any() else z[:, :, None]
        constants = np.vecdot(z, positions.key_bias[:, None, None]) + positions.bias(slots)[:, None]
        vectors = z.reshape(len(z), -1, z.shape[3]) @ scoring.left.swapaxes(1, 2)
        vectors = np.moveaxis(vectors.reshape(*z.shape[:3], -1), 0, 2)
        return cls(q, vectors, np.moveaxis(level - constants, 0, 2)[:, :, None])

    def tokens(
        self, directions: Float[np.ndarray, "#count slots packs width"], sines: np.ndarray | float
    ) -> Float[np.ndarray, "count slots packs width"]:
        """Levelled tokens, or those turned from q by the `sines` if there is no room to level."""
        near = tilted(self.q[:, None, None], directions, sines)
        far = self._levelled(np.broadcast_to(directions, near.shape))
        # A short step both hides the weights and moves the scores little.
        penalty = -2 * math.log(np.mean(sines))
        return far if self._unevenness(far) < self._unevenness(near) + penalty else near

    def _unevenness(self, x: np.ndarray) -> float:
        return np.quantile(abs(self.wanted - self._scores(x)), NEEDED, axis=(0, 1, 2)).max()

    def _scores(self, x: np.ndarray) -> np.ndarray:
        return _times(x, self.vectors.swapaxes(2, 3))

    def _levelled(self, x: np.ndarray) -> np.ndarray:
        gram, scores = self.vectors @ self.vectors.swapaxes(2, 3), self._scores(x := unit(x))
        every, sizes = np.eye(gram.shape[2]), np.sqrt(np.linalg.diagonal(gram) / x.shape[3])
        # Directions along which a head has scores under 1 are left as they are.
        inverse = np.linalg.inv(gram + every)
        shares, lacking = np.zeros(self.wanted.shape), self.wanted
        for _ in range(_PUSHES):
            # A head that needs a longer step than there is room for must not use up the others'.
            damping = every * (1 + _PUSHES * (lacking / _MOST_PUSH) ** 2)
            shares += np.linalg.solve(gram + damping, lacking.swapaxes(2, 3)).swapaxes(2, 3)
            lacking = self.wanted - shares @ gram
        push = _times(shares, self.vectors)
        push *= np.minimum(_MOST_PUSH / (np.sqrt(np.vecdot(push, push)) + TINY), 1)[..., None]
        excess = scores * np.maximum(1 - SPREAD / (sizes[:, :, None] + TINY), 0)
        free = x - _times(_times(excess, inverse), self.vectors)
        a, b, c = np.vecdot(free, free), np.vecdot(free, push), np.vecdot(push, push) - 1
        return push + free * ((np.sqrt(b * b - a * c) - b) / a)[..., None]


def _paired(coordinates: np.ndarray) -> np.ndarray:
    return coordinates[..., 0::2] + 1j * coordinates[..., 1::2]


def _times(rows: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """`rows @ matrices`, in one product for all the slots that share a matrix."""
    shared = rows.reshape(*matrices.shape[:2], -1, rows.shape[3]) @ matrices
    return shared.reshape(*rows.shape[:3], -1)
