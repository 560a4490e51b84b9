"""From probes of one part of a model to bounds on its error, with the noise taken out."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float
from scipy.special import ndtr, stdtrit

from jax_extract.numerics.arithmetic import norms
from jax_extract.numerics.significance import TINY, Z_USUAL

MARGIN = 1.35
"""Steered probes favour some directions. In layers of width 4 to 16, the least favoured of random
errors showed at about 0.7 of their size. It is also two deviations of the RMS of 16 probes."""

_CAP_DEVIATIONS = 1.0
"""A false alarm of a cap costs only more probes, so little evidence is asked for one."""


class Tally(NamedTuple):
    """One row a probe, which was asked several times.

    Attributes:
        whole: The square of its mean residual, for a typical output.
        noise: The part of that to expect from the scatter between its copies.
        felt: The square to expect from a relative error of 1 in a random direction.
        residual: The mean residual of the first output.
        stretch: How that moves as the part grows by one factor, if this can show less than `felt`.
        bend: How it moves with the cubes of the scores, which is how a cap on them begins.
        copies: How often it was asked.
    """

    whole: Float[np.ndarray, " probes"]
    noise: Float[np.ndarray, " probes"]
    felt: Float[np.ndarray, " probes"]
    residual: Float[np.ndarray, " probes"]
    stretch: Float[np.ndarray, " probes"]
    bend: Float[np.ndarray, " probes"]
    copies: Float[np.ndarray, " probes"]

    @classmethod
    def of(
        cls,
        residuals: Float[np.ndarray, "copies probes outputs"],
        felt: np.ndarray | float,
        stretch: np.ndarray | float = 0.0,
        bend: np.ndarray | float = 0.0,
    ) -> Self:
        mean, copies = residuals.mean(axis=0), len(residuals)
        noise = np.var(residuals, axis=0, ddof=1).mean(axis=1) / copies
        squares = np.mean(mean**2, axis=1), noise, np.square(felt)
        return cls(*np.broadcast_arrays(*squares, mean[:, 0], stretch, bend, copies))

    def most(self, first: int) -> float:
        """The largest relative error that the probes allow, if a first look has so many."""
        lasting, scatter = self._lasting()
        doubt = stdtrit(len(self.whole) - 1, ndtr(Z_USUAL)) * scatter
        # Squares that came out small by chance also scatter less, so the root is what is raised.
        doubt *= 1 + doubt / (4 * self.whole.mean() + TINY)
        square = max(lasting + doubt, MARGIN**2 * (lasting + scatter))
        return max(self._relative(square), MARGIN * self._factor(first))

    def least(self, first: int) -> float:
        """How low `most` may still come with many more probes, to two deviations."""
        lasting, scatter = self._lasting()
        low = max(lasting - 2 * scatter, 0)
        return MARGIN * max(self._relative(low), Z_USUAL * self._cancelled(low, first))

    def best_copies(self, tolerance: float) -> float:
        """For a given number of queries, a bound is tightest if each probe's noise is averaged down
        to its error. That is taken to be the largest that can pass."""
        return (MARGIN * self._relative(np.mean(self.noise * self.copies)) / tolerance) ** 2

    def _lasting(self) -> tuple[float, float]:
        """The mean square that endless averaging would leave, and its standard error."""
        each = self.whole - self.noise
        mean = max(each.mean(), 0)
        unexpected = each - mean * self.felt / (self.felt.mean() + TINY)
        return mean, np.std(unexpected, ddof=1) / len(each) ** 0.5

    def _factor(self, first: int) -> float:
        """The most by which the part may be too large or too small as a whole.

        A fit absorbs a cap on scores by shrinking them all. So where a cap shows, the factor is
        taken at small scores, which it leaves alone.
        """
        (plain,), (error,) = self._regressed(self.stretch)
        (small, bend), (of_small, of_bend) = self._regressed(self.stretch, self.bend)
        error = max(error, self._cancelled(self._lasting()[0], first))
        capped = bend < -_CAP_DEVIATIONS * of_bend
        return max(abs(plain) + Z_USUAL * error, abs(small) + Z_USUAL * of_small if capped else 0)

    def _cancelled(self, lasting: float, first: int) -> float:
        """The least doubt about the factor: what a first look would leave without noise.

        In a sharp head other errors can cancel it, however many probes there are. One of SmolLM2's
        from bfloat16 was 7% too large, and 400 probes put that at 1%, give or take 1%.
        """
        squares = first * np.mean(self.stretch**2)
        return float(lasting / squares) ** 0.5 if squares else 0.0

    def _regressed(self, *columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The residual's coefficients on these, and their standard errors."""
        weights = np.linalg.pinv(terms := np.column_stack(columns))
        found = weights @ self.residual
        return found, norms(weights * (self.residual - terms @ found))

    def _relative(self, square: float) -> float:
        return float(square**0.5 / (self.felt.mean() ** 0.5 + TINY))
