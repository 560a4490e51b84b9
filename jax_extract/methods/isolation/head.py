"""A head that has been read, and how later readings improve it.

A region keeps q near the head's boundary, so W is read well in every direction but the boundary's
normal. Nearly all of the error in b(q) is therefore one unknown vector c, times the distance of q
from that boundary. Any other region measures b(q₀) at a point off it, and that gives c.
"""

import dataclasses
from typing import NamedTuple, Self

import numpy as np

from jax_extract.common.immutable import Immutable
from jax_extract.methods.isolation.boundaries import Boundary
from jax_extract.model.estimate import Estimate
from jax_extract.model.formula import Factored, score_vectors
from jax_extract.numerics.arithmetic import norm, rms
from jax_extract.numerics.significance import SAFETY


class Centre(NamedTuple):
    """What a region measures before its table is read: b(q) at its centre q, and the head's v."""

    q: np.ndarray
    b: np.ndarray
    b_error: float
    v: np.ndarray
    v_error: float


@dataclasses.dataclass(frozen=True, eq=False)
class Head(Immutable):
    """One head, with the norms of its errors."""

    scoring: Factored  # [W | w].
    centre: Centre  # Of the first reading, with the v of all readings.
    read_on: Boundary  # Its normal has norm 1. The error of w is `q_size` times that of W.
    normal_error: float  # The norm of c.
    table_error: float  # The rest of the error in W, which only another table can lower.

    @property
    def W_error(self) -> float:
        return float(np.hypot(self.table_error, self.normal_error))

    def estimate(self, corrected: bool = False) -> Estimate:
        """Returns the head as a model. If `corrected`, with the error that knowing c leaves."""
        W = min(self.W_error, 2**0.5 * self.table_error) if corrected else self.W_error
        w = W * max(self.read_on.q_size, abs(self.read_on.constant))
        return Estimate.of_head(self.scoring, self.centre.v, (W, w, self.centre.v_error))

    def needs_table(self, aim: float) -> bool:
        """Whether W would miss the aim even if corrected. Tables are dear, so less is spare."""
        best = self.estimate(corrected=True)
        return bool(best.scoring_errors[0] / best.reference_sizes[0][0] * SAFETY**0.5 > aim)

    def needs_correction(self, aim: float) -> bool:
        """Whether the head is short of the aim in a way that another region's centre would help."""
        if self.normal_error > 2 * self.table_error and self.estimate().error * SAFETY > aim:
            return True
        return self.centre.v_error * SAFETY > aim * norm(self.centre.v)

    def boundary(self, z: np.ndarray) -> Boundary:
        """Returns the head's boundary for this z. It costs no query."""
        left, right = self.scoring
        row = (z if left is None else z @ left[0]) @ right[0]
        return Boundary(row[:-1], row[-1], self.W_error / norm(row[:-1]), self.read_on.q_size)

    def miss(self, z: np.ndarray, measured: Boundary) -> float:
        """Returns how far a measured boundary is from this head's, in units of their errors."""
        own, read_on = self.boundary(z), self.read_on
        error = self.table_error + measured.error * measured.gain
        size = measured.q_size + read_on.q_size + abs(read_on.constant)
        misses = []
        for sign in (1, -1):
            tilt = own.normal - sign * measured.normal
            from_c = tilt @ read_on.normal
            constant = own.constant - sign * measured.constant - from_c * read_on.constant
            rest = np.hypot(norm(tilt - from_c * read_on.normal), constant / size)
            misses.append(max(rest / error, abs(from_c) / (error + self.normal_error)))
        return min(misses)

    def corrected(self, other: Centre) -> Self:
        """Returns the head with c and v improved by another centre, each as its precision earns."""
        distance = self.read_on.distance(other.q)
        miss = other.b - score_vectors(self.scoring, other.q[None])[0, 0]
        # The miss is c times the distance, but it also holds the table's error and the centre's.
        of_table = self.table_error * np.hypot(rms(other.q), self.read_on.q_size)
        noise = other.b_error**2 + of_table**2
        total = noise + (self.normal_error * distance) ** 2
        c = miss * self.normal_error**2 * distance / total
        row = np.append(self.read_on.normal, self.read_on.constant)
        share = self.centre.v_error**2 / (self.centre.v_error**2 + other.v_error**2)
        v = self.centre.v + share * (other.v - self.centre.v)
        return self.but(
            scoring=_sum(self.scoring, Factored(c[None, :, None], row[None, None])),
            centre=self.centre._replace(v=v, v_error=other.v_error * share**0.5),
            normal_error=self.normal_error * (noise / total) ** 0.5,
        )

    def merged(self, other: Self) -> Self:
        """Returns the weighted mean of two whole readings, once each has corrected the other."""
        first, second = self.corrected(other.centre), other.corrected(self.centre)
        share = first.W_error**2 / (first.W_error**2 + second.W_error**2)
        q_size = max(self.read_on.q_size, other.read_on.q_size)
        return first.but(
            scoring=_sum(first.scoring, second.scoring, 1 - share, share),
            read_on=dataclasses.replace(self.read_on, q_size=q_size),
            normal_error=0.0,
            table_error=second.W_error * share**0.5,
        )


def _sum(first: Factored, second: Factored, a: float = 1, b: float = 1) -> Factored:
    """Returns a·first + b·second. Factors stay apart while that takes less room than the matrix."""
    if first.left is not None and second.left is not None:
        left = np.dstack([first.left, second.left])
        if 2 * left.shape[2] < left.shape[1]:
            return Factored(left, np.hstack([a * first.right, b * second.right]))
    return Factored(None, a * first.dense() + b * second.dense())
