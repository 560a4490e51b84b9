"""The differences for one q as a small gated network: Σ_h σ(score_h)·value_h, with both linear.

The fit is Levenberg–Marquardt in NumPy. It has a few hundred unknowns and a new shape in each run,
so it takes far less time than compiling the shared solver for it would.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from jax_extract.methods.stages.effort import Measured
from jax_extract.methods.stages.steering import Target
from jax_extract.numerics.regression import regress
from jax_extract.numerics.significance import TINY

_STEPS = 40  # A start from the algebra takes about ten, and the rest are a guard.
_FIRST_DAMPING = 1e-3  # As a share of the diagonal of the normal equations.
_LOW_DAMPING = 1e-6  # Under this, a small gain means that the fit has ended.
_RIDGE = 1e-14  # Just over the rounding of those equations.
_RELAX = 100  # The damping falls so many times after a good step.
_TIGHTEN = 1000  # It rises so many times after a bad one.
_LEAST_GAIN = 0.01  # A step that gains less of the cost moves by a tenth of the standard error.
_SPREAD = 1.5  # The RMS of the samples' scores. Gates then vary widely, and their slopes do too.


class Linear(NamedTuple):
    """Each head's score or value at each sample, as `known` + `features`·(the head's unknowns)."""

    known: np.ndarray  # [sets, samples, heads].
    features: np.ndarray  # [sets, samples, unknowns].


def fit_network(
    scores: Linear, values: Linear, differences: np.ndarray
) -> tuple[Measured, np.ndarray]:
    """Fits each set of differences [sets, samples] on its own, from unknowns of zero.

    Returns:
        The unknowns [sets, heads, those of the scores and then of the values], and the RMS residual
        of each set, which scales their variances.
    """
    sets, count, heads = scores.known.shape
    split = scores.features.shape[2]

    def linearised(unknowns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the residuals, and the Jacobian of the network."""
        gates = expit(scores.known + scores.features @ unknowns[..., :split].mT)
        value = values.known + values.features @ unknowns[..., split:].mT
        of_scores = (gates * (1 - gates) * value)[..., None] * scores.features[:, :, None]
        of_values = gates[..., None] * values.features[:, :, None]
        slopes = np.append(of_scores, of_values, axis=3).reshape(sets, count, -1)
        return differences - np.vecdot(gates, value), slopes

    # What the strong heads still miss is noise to a weak one, and would throw its gate wide open.
    # So moving a score by 1 is made to cost as much as all that is left of the residual.
    restraint = np.mean(np.append(scores.features, 0 * values.features, axis=2) ** 2, axis=1)
    best = np.zeros((sets, heads, restraint.shape[1]))
    residuals, slopes = linearised(best)
    damping = np.full(sets, _FIRST_DAMPING)
    for _ in range(_STEPS):
        cost = np.vecdot(residuals, residuals)
        normal = slopes.mT @ slopes
        added = cost[:, None] * np.tile(restraint, heads) + TINY**0.5
        added += (damping[:, None] + _RIDGE) * (np.linalg.diagonal(normal) + added)
        normal += added[..., None] * np.eye(added.shape[1])
        trial = best + np.linalg.solve(normal, slopes.mT @ residuals[..., None]).reshape(best.shape)
        new_residuals, new_slopes = linearised(trial)
        gains = 1 - np.vecdot(new_residuals, new_residuals) / (cost + TINY)
        for old, new in ((best, trial), (residuals, new_residuals), (slopes, new_slopes)):
            old[gains > 0] = new[gains > 0]
        if np.all((abs(gains) < _LEAST_GAIN) & ((damping < _LOW_DAMPING) | (gains <= 0))):
            break
        damping = np.where(gains > 0, damping / _RELAX, np.maximum(damping, _RIDGE) * _TIGHTEN)
    noise = np.vecdot(residuals, residuals) / (count - best[0].size)
    variances = regress(slopes, residuals).variances * noise[:, None]
    return Measured(best, variances.reshape(best.shape)), noise**0.5


class Gates(NamedTuple):
    """For one q, or each of a stack, head h gives x the score `vectors`[h]·x + `constants`[h]."""

    vectors: np.ndarray
    constants: np.ndarray

    def scores(self, x: np.ndarray) -> np.ndarray:
        """Returns the scores [..., samples, heads] of tokens [..., samples, width]."""
        return x @ self.vectors.mT + self.constants[..., None, :]

    def plus(self, unknowns: np.ndarray, rows: np.ndarray, q: np.ndarray) -> "Gates":
        """Adds the fitted coefficients of the features ((x − q)·rows, 1)."""
        more = unknowns[..., :-1] @ rows
        return Gates(self.vectors + more, self.constants + unknowns[..., -1] - np.vecdot(more, q))

    def softened(self, x: np.ndarray, rng: np.random.Generator, rms: float = _SPREAD) -> np.ndarray:
        """Returns unit tokens near x, whose scores are random and of this size."""
        wanted = rms * rng.standard_normal(self.scores(x).shape) - self.constants[..., None, :]
        return Target(self.vectors[..., None, :, :], wanted).steer(x)
