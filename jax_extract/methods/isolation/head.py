"""A head that has been read, and how later readings of it are folded in.

A mask keeps q on the head's steps, so it sees W well everywhere except along their normal. Nearly
all of a reading's error is therefore one unknown vector c, times the distance ℓ(q) from those
steps: its *blind* part. Any other mask measures b(q₀) at a point off them, and that gives c.
"""

import dataclasses
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from jax_extract.model import formula
from jax_extract.model.estimate import Estimate
from jax_extract.model.formula import Factored
from jax_extract.numerics.arithmetic import norm, rms
from jax_extract.numerics.significance import SAFETY


class Anchor(NamedTuple):
    """b(q) at one point, as a mask measured it, and the norm of its error."""

    q: Float[np.ndarray, " width"]
    b: Float[np.ndarray, " width"]
    error: float


@dataclasses.dataclass(frozen=True, eq=False)
class Head:
    """Attributes:
    distance: ℓ, as a row that multiplies (q, 1). Its first part has norm 1.
    blind_error: The norm of c.
    sharp_error: The norm of the rest of the error in W.
    reach: The RMS entry of the q that were used. The error of w is this times that of W.
    """

    scoring: Factored
    v: Float[np.ndarray, " width"]
    v_error: float
    anchor: Anchor
    distance: Float[np.ndarray, " width+1"]
    blind_error: float
    sharp_error: float
    reach: float

    @property
    def W_error(self) -> float:
        return float(np.hypot(self.sharp_error, self.blind_error))

    def estimate(self, blind: bool = True) -> Estimate:
        """As a model of its own. Without `blind`, with the error that a good anchor would leave."""
        W = self.W_error if blind else min(self.W_error, 2**0.5 * self.sharp_error)
        w = W * max(self.reach, abs(self.distance[-1]))
        return Estimate.of_head(self.scoring, self.v, (W, w, self.v_error))

    def needs_a_table(self, aim: float) -> bool:
        """Whether W would miss the aim even if mended. A table is dear, so less margin is kept."""
        sharp = self.estimate(blind=False)
        return bool(sharp.scoring_errors[0] / sharp.reference_sizes[0][0] * SAFETY**0.5 > aim)

    def needs_mending(self, aim: float) -> bool:
        """Whether the head is short of the aim in a way that another mask would help."""
        blind = self.blind_error > 2 * self.sharp_error  # Mending leaves about as much as that.
        short = blind and self.estimate().error * SAFETY > aim
        return short or self.v_error * SAFETY > aim * norm(self.v)

    def row(self, z: np.ndarray) -> Float[np.ndarray, " width+1"]:
        """z·[W | w]."""
        left, right = self.scoring
        return (z if left is None else z @ left[0]) @ right[0]

    def anchored(self, anchor: Anchor) -> Self:
        """With c corrected from b at another point, as far as that is the better measurement."""
        distance = self.distance @ np.append(anchor.q, 1)
        miss = anchor.b - formula.score_vectors(self.scoring, anchor.q[None])[0, 0]
        # The miss is c·ℓ, but it holds the sharp error and the anchor's own too.
        noise = anchor.error**2 + (self.sharp_error * np.hypot(rms(anchor.q), self.reach)) ** 2
        total = noise + (self.blind_error * distance) ** 2
        c = miss * self.blind_error**2 * distance / total
        scoring = _sum(self.scoring, Factored(c[None, :, None], self.distance[None, None]))
        return dataclasses.replace(
            self, scoring=scoring, blind_error=self.blind_error * (noise / total) ** 0.5
        )

    def with_values(self, v: np.ndarray, error: float) -> Self:
        """With another measurement of v, weighted by its precision."""
        share = self.v_error**2 / (self.v_error**2 + error**2)
        return dataclasses.replace(
            self, v=self.v + share * (v - self.v), v_error=error * share**0.5
        )

    def merged(self, other: Self) -> Self:
        """The mean of two whole readings, once each has mended the other's blind part."""
        first, second = self.anchored(other.anchor), other.anchored(self.anchor)
        share = first.W_error**2 / (first.W_error**2 + second.W_error**2)
        parts = ((first.scoring, 1 - share), (second.scoring, share))
        return dataclasses.replace(
            first.with_values(other.v, other.v_error),
            scoring=_sum(*(Factored(left, weight * right) for (left, right), weight in parts)),
            sharp_error=second.W_error * share**0.5,
            blind_error=0.0,
            reach=max(first.reach, second.reach),
        )

    def strays(self, z: np.ndarray, row: np.ndarray, error: float, origin: float) -> float:
        """How far ± a measured z·[W | w] is from this head's, in units of what errors allow."""
        sharp = self.sharp_error + error * norm(row[:-1])
        misses = []
        for difference in (self.row(z) - row, self.row(z) + row):
            blind = difference[:-1] @ self.distance[:-1]
            rest = difference - blind * self.distance
            constant = abs(rest[-1]) / (origin + self.reach + abs(self.distance[-1]))
            misses.append(
                max(
                    np.hypot(norm(rest[:-1]), constant) / sharp,
                    abs(blind) / (sharp + self.blind_error),
                )
            )
        return min(misses)


def _sum(first: Factored, second: Factored) -> Factored:
    """Factors are kept side by side while that takes less room than the matrix."""
    if first.left is not None and second.left is not None:
        left = np.concatenate([first.left, second.left], axis=2)
        if 2 * left.shape[2] < left.shape[1]:
            return Factored(left, np.concatenate([first.right, second.right], axis=1))
    return Factored(None, first.dense() + second.dense())
