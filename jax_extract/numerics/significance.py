"""When a difference is more than noise. Thresholds elsewhere are multiples of these."""

from scipy.special import chdtri, ndtri

FALSE_ALARM = 1e-6
"""The chance that noise alone fails one test. A run makes up to thousands."""

PEAK = float(-ndtri(FALSE_ALARM / 2))
"""About 4.9: the deviations that one normal draw stays within."""

BULK = 3.0
"""The deviations that all but 0.3% of draws stay within, for where a rare miss is mended later."""

NOISE_FREEDOM = 32
"""The degrees of freedom from which the survey measures the noise."""

NOISE_DOUBT = float(chdtri(NOISE_FREEDOM, 1 - FALSE_ALARM) / NOISE_FREEDOM) ** -0.5
"""About 2.1: the factor by which the true noise can exceed that measurement."""

SLACK = PEAK * NOISE_DOUBT
"""About 10: how far a residual can exceed the measured noise and still be noise."""

GROSS = BULK * SLACK
"""About 30: a misfit of this many times a noise that was inferred, and not measured on the same
kind of query, shows that the form of the model is wrong."""

SAFETY = 2.5
"""An aim counts as met when the expected error is this many times under it. Expected errors come
from a dozen held-out probes, which understate them by more about once in a thousand."""

LOPSIDED = 30.0
"""A coordinate is an outlier when its weights are this many times larger or smaller than most.
Ignoring one costs the square of that in accuracy: three digits, which float32 cannot spare."""

TINY = 1e-300
"""Stands for zero under a division, so that the quotient is huge and not undefined."""
