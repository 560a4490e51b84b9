"""One head's rotary positions, as readings of its score matrix at more distances come in."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jax_extract.methods.stages.algebra import low_rank_svd, rank_of
from jax_extract.methods.stages.effort import Measured
from jax_extract.methods.stages.positions import rotation_fit as fit
from jax_extract.methods.stages.positions import rotation_start as start
from jax_extract.methods.stages.positions.rotation_fit import Matrices, Rotation
from jax_extract.numerics.arithmetic import joined
from jax_extract.numerics.significance import NOISE_BOUND, NOISE_MARGIN

_FEW_MATRICES = 4  # A fit to more than these needs no momentum.


class RotaryHead(NamedTuple):
    """A head's readings, the first of them at consecutive distances, and the fit to them all."""

    readings: tuple[Matrices, ...] = ()
    rotation: Any = None
    most_rank: int | None = None  # If it is known. Otherwise noise could pass for further pairs.

    def plus(self, distances: np.ndarray, matrices: Measured) -> "RotaryHead":
        """Returns the head with one more reading, and the best fit from several starts."""
        variances = matrices.variance.ravel()
        # Matrices are dropped from where a bias that falls with distance raises the noise tenfold.
        faded = np.append(variances > NOISE_BOUND**2 * variances[:2].max(), True).argmax()
        new = Matrices(distances[:faded], matrices.value[:faded], variances[:faded])
        every = joined([*self.readings, new])
        starts = self._starts(new) if self.readings else [start.from_near(new, self.most_rank)]
        best = min((fit.fitted(each, every) for each in starts), key=lambda r: r.misfit(every))
        if len(every.distances) <= _FEW_MATRICES:
            best = fit.settled(best, every)
        return self._replace(readings=(*self.readings, new), rotation=best)

    def _starts(self, far: Matrices) -> list[Rotation]:
        """Returns the rotations from which to fit, now that far matrices have been read."""
        near = self.readings[0]
        if far.distances[0] != near.distances[0]:
            far = joined([Matrices(*(each[:1] for each in near)), far])
        if len(far.values) == 1:
            return [self.rotation]
        if not len(far.values) == len(near.values) == 2:
            return [self.rotation, start.from_far(far, near, self.most_rank)]
        # So few matrices are easily fooled by aliasing, so more starts are tried.
        starts = [self.rotation]
        for each in (far, start.one_further(far, near, self.rotation.keys.shape[1])):
            found = start.from_far(each, near, self.most_rank)
            starts += [found, start.with_aliases_of(self.rotation, found, each)]
        return starts

    def error(self, length: int, over_matrices: Callable[..., Any] = np.max) -> float:
        """Returns the norm of the error of S at the far end of sequences of this length.

        Slow pairs err there as a straight line through the matrices does. What the fit leaves
        of them beyond their noise is added, as `over_matrices` sums it up.
        """
        found = joined(self.readings)
        size, rank = self.rotation.keys.shape
        weights = 1 / found.variances
        centre = np.average(found.distances, weights=weights)
        of_slope = (length - 1 - centre) ** 2 / (weights @ (found.distances - centre) ** 2)
        unexplained = self.rotation.squared_residuals(found) - NOISE_MARGIN * found.variances
        variance = 1 / weights.sum() + of_slope * min(rank / size, 1) ** 2
        return float(np.sqrt(variance + max(over_matrices(unexplained), 0)))

    def with_fewest_turning(self) -> "RotaryHead":
        """Returns a head with fewer turning pairs that fits as well, or else this one.

        Over short distances, one slow pair can be fitted as well by many that nearly cancel. But
        the changes S(Δ) − S(0) span only the keys and queries that truly turn. With those spans U
        and V, the turning part of S(0) is U·(V·S(0)⁺·U)⁻¹·V. That is the only choice which leaves
        the rest a lower rank (Wedderburn).
        """
        found = joined(self.readings)
        count, size, _ = found.values.shape
        changes = self.rotation.at(found.distances)
        changes -= np.average(changes, axis=0, weights=1 / found.variances)
        changes /= found.variances[:, None, None] ** 0.5
        left, strengths, _ = low_rank_svd(np.hstack(changes))
        turning = rank_of(strengths, count**0.5, (size, count * size))
        turning += turning % 2
        if not 0 < turning < 2 * np.count_nonzero(self.rotation.angles):
            return self

        keys = left[:, :turning]
        span = low_rank_svd(np.vstack(changes))[2][:turning]
        at_zero, at_one = self.rotation.at(np.arange(2))
        noise = found.variances.min() ** 0.5
        inverse = np.linalg.pinv(at_zero, rtol=noise / size**0.5 / np.linalg.norm(at_zero, ord=2))
        queries = np.linalg.pinv(span @ inverse @ keys) @ span
        step = np.eye(turning) + keys.T @ (at_one - at_zero) @ np.linalg.pinv(queries)
        moving = start.from_step(keys, step, queries.T)

        left, strengths, right = low_rank_svd(at_zero - keys @ queries)
        rank = rank_of(strengths, noise / count**0.5, at_zero.shape)
        rank = min(rank + rank % 2, self.rotation.keys.shape[1] - turning)
        still = Rotation(left[:, :rank], (right.T * strengths)[:, :rank], np.zeros(rank // 2))
        fewer = fit.settled(fit.swept(joined([moving, still], axis=-1), found), found)
        is_as_good = fit.fits_as_well(fewer, self.rotation, found)
        return self._replace(rotation=fewer) if is_as_good else self


def best_stride(heads: list[RotaryHead], longest: int) -> int:
    """Returns a stride near the longest at which aliased pairs stay clear of all the others."""

    def clearance(head: RotaryHead, stride: int) -> float:
        """Returns the least gap on the unit circle between an aliased pair and any other."""
        phases = stride * np.append(head.rotation.angles, -head.rotation.angles)
        turns = np.exp(1j * phases)
        gaps = abs(turns[:, None] - turns) + 2 * np.eye(len(turns))
        return gaps[abs(phases) > np.pi / 2].min(initial=2)

    strides = range(longest, longest * 3 // 4, -1)
    return max(strides, key=lambda stride: np.median([clearance(head, stride) for head in heads]))
