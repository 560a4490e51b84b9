"""From residuals to a bound on the error of one part of a model.

A relative error e in a part moves a probe's answer by about e·s, where the sensitivity s follows
from the model. Blaming the whole residual r on that part gives e ≤ RMS(r) / RMS(s). Each part is
judged by its own s, so a strong head cannot hide a wrong weak one.

That holds for an error in a random direction. A common factor in a head's scores can show far
less, if the head is sharp, and so it is also found by regression.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import ndtr, stdtrit

from jax_extract.numerics.arithmetic import norm, norms, rms
from jax_extract.numerics.significance import TINY, Z_USUAL

_CAP_DEVIATIONS = 1.0  # A false alarm of a cap costs only more probes, so little evidence will do.


class PartResiduals(NamedTuple):
    """What some probes show of one part, with one row to a probe.

    Attributes:
        squares: The square of its residual, as a mean over the outputs.
        noise: The part of that which the scatter between its copies puts down to noise.
        first_output: Its residual in the first output.
        sensitivity: How far a relative error of 1 in a random direction moves its answer.
        factor: The derivative of its answer in a common factor of the head's scores.
        cubes: The same for a term in the cubes of the scores, which is how a cap on them begins.
        copies: How often it was asked.
    """

    squares: np.ndarray
    noise: np.ndarray
    first_output: np.ndarray
    sensitivity: np.ndarray
    factor: np.ndarray
    cubes: np.ndarray
    copies: np.ndarray

    @classmethod
    def of(cls, residuals: np.ndarray, sensitivity: Any, factor: Any = 0, cubes: Any = 0) -> Self:
        """Averages residuals [copies, probes, outputs]. With one copy, no noise is taken out."""
        copies, mean = len(residuals), residuals.mean(axis=0)
        noise = np.var(residuals, axis=0).mean(axis=1) / max(copies - 1, 1)
        squares = np.mean(mean**2, axis=1)
        columns = squares, noise, mean[:, 0], sensitivity, factor, cubes, copies
        return cls(*np.broadcast_arrays(*columns))

    def error(self, deviations: float = 0.0) -> float:
        """Returns the error that would explain the residuals, moved by so many deviations."""
        mean, deviation = self._mean_square()
        return self._relative(max(mean + deviations * deviation, 0))

    def bound(self, deviations: float, margin: float = 1.0, counted: float = math.inf) -> float:
        """Returns the largest relative error that the residuals allow.

        Args:
            deviations: The confidence, as a number of standard deviations.
            margin: How many times larger an error may be than these probes can show.
            counted: The most probes that count towards the common factor. See `least_factor`.
        """
        mean, deviation = self._mean_square()
        room = stdtrit(len(self.squares) - 1, ndtr(deviations)) * deviation
        # Squares that came out small by chance also scatter less, so it is the root that is raised.
        room *= 1 + room / (4 * self.squares.mean() + TINY)
        with_margin = margin * max(self.error(deviations / Z_USUAL), self._factor_bound(counted))
        return max(self._relative(mean + room), with_margin)

    def least_factor(self, error: float, probes: float) -> float:
        """Returns the standard error that so many probes leave in the common factor.

        Further probes do not count, since in a sharp head other errors can cancel the factor
        however many there are. For one real head that was 7% too large, 400 probes gave 1 ± 1%.
        """
        shown = rms(self.factor)
        return error * rms(self.sensitivity) / (shown * probes**0.5) if shown else 0.0

    def noise_as_error(self) -> float:
        """Returns the error that shows as much as the noise of a single answer."""
        return self._relative(np.mean(self.noise * self.copies))

    def _mean_square(self) -> tuple[float, float]:
        """Returns the mean square that endless averaging would leave, and its standard error."""
        lasting = self.squares - self.noise
        return max(lasting.mean(), 0), np.std(lasting, ddof=1) / len(lasting) ** 0.5

    def _relative(self, square: float) -> float:
        return float(square**0.5 / (rms(self.sensitivity) + TINY))

    def _factor_bound(self, probes: float) -> float:
        """Returns the most by which a head's scores may be too large or too small as a whole."""
        terms = self.factor * self.first_output / (np.sum(self.factor**2) + TINY)
        deviation = max(norm(terms), self.least_factor(self.error(), probes))
        bound = abs(terms.sum()) + Z_USUAL * deviation
        if not self.cubes.any():
            return bound
        # A fit absorbs a cap on scores by shrinking them all. So where a cap shows, the factor is
        # also taken at small scores, which the cap leaves alone.
        columns = np.column_stack([self.factor, self.cubes])
        weights = np.linalg.pinv(columns)
        factor, cubic = fitted = weights @ self.first_output
        of_factor, of_cubic = norms(weights * (self.first_output - columns @ fitted))
        is_capped = cubic < -_CAP_DEVIATIONS * of_cubic
        return max(bound, abs(factor) + Z_USUAL * of_factor) if is_capped else bound
