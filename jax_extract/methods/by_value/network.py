"""Shifts for one q, as a small gated network: Σ_h σ(score_h)·value_h, with both linear."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import expit

from jax_extract.methods.stages.sphere import unit
from jax_extract.numerics.significance import TINY

_STEPS = 40
"""Of Levenberg–Marquardt. A start from the algebra takes about ten, and the rest are a guard."""

_FIRST_DAMPING, _RATIO = 1e-3, 10.0
"""Of normal equations with a unit diagonal."""

_RIDGE = 1e-14
"""Just over the rounding of those."""

_LEAST_GAIN = 0.01
"""Of the cost. A step that gains less moves by about a tenth of the standard error."""

_PUSHES = 4
"""Newton steps towards wanted scores. Each is undone a little by the return to the sphere."""

_SPREAD = 1.5
"""Of the scores of samples. Gates then vary widely, and their slopes do too."""


class Side(NamedTuple):
    """Each head's score or value, as `known` + `features`·(its unknowns)."""

    known: Float[np.ndarray, "#sets samples heads"]
    features: Float[np.ndarray, "#sets samples unknowns"]

    def at(self, unknowns: np.ndarray) -> Float[np.ndarray, "sets samples heads"]:
        return self.known + self.features @ unknowns.mT


class Solution(NamedTuple):
    """The unknowns of the scores and then of the values, and their variances.

    `misfit` is the RMS residual, by which the variances are scaled.
    """

    unknowns: Float[np.ndarray, "sets heads unknowns"]
    variances: Float[np.ndarray, "sets heads unknowns"]
    misfit: Float[np.ndarray, " sets"]


def fit_network(scores: Side, values: Side, shifts: Float[np.ndarray, "sets samples"]) -> Solution:
    """Each set on its own, from unknowns of zero."""
    (sets, count), split, heads = shifts.shape, scores.features.shape[2], scores.known.shape[2]

    def linearised(at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        gates, value = expit(scores.at(at[..., :split])), values.at(at[..., split:])
        of_scores = (gates * (1 - gates) * value)[..., None] * scores.features[:, :, None]
        of_values = gates[..., None] * values.features[:, :, None]
        slopes = np.concatenate([of_scores, of_values], axis=3).reshape(sets, count, -1)
        return shifts - np.vecdot(gates, value), slopes

    best = np.zeros((sets, heads, split + values.features.shape[2]))
    # What the strong heads still miss is noise to a weak one, and would throw its gate wide open.
    # So moving a score by 1 is made to cost as much as all that is left of the residual.
    of_scores = np.mean(scores.features**2, axis=1)
    restraint = np.tile(np.pad(of_scores, ((0, 0), (0, values.features.shape[2]))), heads)
    (residuals, slopes), damping = linearised(best), np.full(sets, _FIRST_DAMPING)
    for _ in range(_STEPS):
        normal, scales = _normal(
            slopes, damping, np.vecdot(residuals, residuals)[:, None] * restraint
        )
        move = np.linalg.solve(normal, (residuals[:, None] @ slopes).mT * scales[..., None])
        trial = best + (move[..., 0] * scales).reshape(best.shape)
        left, steeper = linearised(trial)
        gains = 1 - np.vecdot(left, left) / (np.vecdot(residuals, residuals) + TINY)
        for old, new in ((best, trial), (residuals, left), (slopes, steeper)):
            old[gains > 0] = new[gains > 0]
        if np.all((abs(gains) < _LEAST_GAIN) & ((damping < _FIRST_DAMPING**2) | (gains <= 0))):
            break
        damping = np.where(gains > 0, damping / _RATIO**2, np.maximum(damping, _RIDGE) * _RATIO**3)
    normal, scales = _normal(slopes, 0 * damping, 0 * restraint)
    squares = np.vecdot(residuals, residuals) / (count - best[0].size)
    variances = abs(np.linalg.diagonal(np.linalg.inv(normal))) * scales**2 * squares[:, None]
    return Solution(best, variances.reshape(best.shape), squares**0.5)


def _normal(
    slopes: np.ndarray, damping: np.ndarray, prior: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """With a unit diagonal, and the factors that gave it one."""
    normal = slopes.mT @ slopes + prior[..., None] * np.eye(slopes.shape[2])
    scales = 1 / np.sqrt(np.linalg.diagonal(normal) + TINY**0.5)
    ridge = (damping + _RIDGE)[:, None, None] * np.eye(normal.shape[1])
    return normal * scales[:, None] * scales[..., None] + ridge, scales


def softened(
    x: Float[np.ndarray, "*sets samples width"],
    vectors: Float[np.ndarray, "*sets heads width"],
    constants: Float[np.ndarray, "*sets heads"],
    rng: np.random.Generator,
    spread: float = _SPREAD,
) -> Float[np.ndarray, "*sets samples width"]:
    """Unit tokens near x, whose scores `vectors`·x + `constants` are small and random."""
    wanted = spread * rng.standard_normal((*x.shape[:-1], vectors.shape[-2]))
    gram = (vectors @ vectors.mT)[..., None, :, :]
    for _ in range(_PUSHES):
        lacking = (wanted - constants[..., None, :] - x @ vectors.mT)[..., None]
        # A head that needs a step longer than a token must not use up the others'.
        damping = np.eye(lacking.shape[-2]) * _PUSHES * (1 + lacking**2)
        x = unit(x + np.linalg.solve(gram + damping, lacking)[..., 0] @ vectors)
    return x
