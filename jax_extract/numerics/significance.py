"""When a difference is more than noise. Thresholds elsewhere are multiples of these.

They follow from one false-alarm rate, and from how well the survey measures the noise.
"""

from scipy.special import chdtri, ndtri

# The chance that noise alone fails one test. A run makes up to thousands of tests.
FALSE_ALARM = 1e-6

# About 4.9: the z-score that one normal draw exceeds only at that rate.
Z_RARE = float(-ndtri(FALSE_ALARM / 2))

# The z-score that 0.3% of draws exceed, for tests whose rare misses a later stage mends.
Z_USUAL = 3.0

# A measured error is raised to a bound by so many standard deviations. Where all of the error is in
# one part, the bare measurement falls short half the time.
Z_BOUND = 2

# The degrees of freedom from which the survey measures the noise.
NOISE_FREEDOM = 32

# About 2.1: the factor by which the true noise can exceed that measurement.
NOISE_MARGIN = float(chdtri(NOISE_FREEDOM, 1 - FALSE_ALARM) / NOISE_FREEDOM) ** -0.5

# About 10: how many times the measured noise a residual can be, and still be noise.
NOISE_BOUND = Z_RARE * NOISE_MARGIN

# About 30: a misfit of so many times the noise shows that the form of the model is wrong, even if
# that noise was measured on another kind of query.
MISFIT_BOUND = Z_USUAL * NOISE_BOUND

# An aim counts as met when the expected error is this many times under it. Expected errors come
# from a dozen held-out queries, which understate them by more about once in a thousand.
SAFETY = 2.5

# A coordinate is an outlier when its weights are this many times larger or smaller than most.
# Ignoring one costs the square of that in accuracy: three digits, which float32 cannot spare.
OUTLIER = 30.0

# Stands for zero under a division, so that the quotient is huge and not undefined.
TINY = 1e-300
