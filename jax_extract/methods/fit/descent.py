"""Gauss–Newton steps on the heads' scores, with the linear part solved for exactly at each.

That is variable projection, in Kaufman's form. The Jacobian is used only through products, and
moves are whitened on both axes of each head, so conjugate gradients need few iterations.
"""

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.sparse.linalg import LinearOperator, cg

from jax_extract.methods.fit.samples import Samples
from jax_extract.numerics.significance import TINY

_FIRST_DAMPING, _DAMPING_RATIO = 1e-2, 6.0
"""Whitened curvatures are about 1, and down to a hundredth for soft heads."""

_STEP_RESIDUAL, _STEP_ITERATIONS = 0.1, 30
"""Of conjugate gradients. A step need not be exact, since the next one goes on from it."""

_ERROR_RESIDUAL, _ERROR_ITERATIONS = 1e-4, 400
"""The same, for errors. Those lie in the loosest directions, which are the last to be found."""

_LEAST_GAIN = 0.02
"""Of the cost that fitting noise saves. A step that gains less moves by a seventh of the error."""

_NULL = 1e-10
"""A direction with under this share of the top curvature is one that no token has."""


class Change(NamedTuple):
    scoring: Float[np.ndarray, "heads width width+1"]
    linear: Float[np.ndarray, "features outputs"]


class Student:
    """Heads with given scores, and the linear part that then fits the samples best.

    Attributes:
        misfits: What it leaves of each answer, in units of the noise.
        cost: The sum of their squares.
    """

    def __init__(self, scoring: Float[np.ndarray, "heads width width+1"], samples: Samples) -> None:
        self.scoring, self.samples, self._gates = scoring, samples, samples.gates(scoring)
        self._features = found = samples.features(self._gates)
        self._inverse = _power(found.T @ found, -1)
        self.misfits = samples.answers * samples.weights[:, None]
        self.linear = np.zeros((found.shape[1], self.misfits.shape[1]))
        for _ in range(2):  # The second pass wins back the digits that the Gram matrix lost.
            self.linear += (step := self._inverse @ (found.T @ self.misfits))
            self.misfits -= found @ step
        self.cost = float(np.sum(self.misfits**2))

    @property
    def heads(self) -> int:
        return len(self.scoring)

    @property
    def values(self) -> Float[np.ndarray, "heads width outputs"]:
        return values_in(self.linear, self.samples.width)

    @property
    def share_fitted(self) -> float:
        return self.samples.share_fitted(self.heads) + (self.samples.width + 1) / self.samples.size

    def descended(self, steps: int) -> "Student":
        """By Levenberg–Marquardt, in at most so many steps."""
        best, damping = self, _FIRST_DAMPING
        for _ in range(steps if self.heads else 0):
            move, _ = best._system.solve(best.misfits, damping, _STEP_RESIDUAL, _STEP_ITERATIONS)
            trial = Student(best.scoring + move, self.samples)
            gain = (best.cost - trial.cost) / (best.cost + TINY)
            best = trial if gain > 0 else best
            damping = (
                damping / _DAMPING_RATIO
                if gain > 0
                else max(damping, _FIRST_DAMPING) * _DAMPING_RATIO
            )
            if abs(gain) < _LEAST_GAIN * self.share_fitted:
                break
        return best

    def typical_error(self, rng: np.random.Generator) -> Change | None:
        """One draw of the student's error, or None if the samples do not determine it.

        This is the change that the misfits would cause with their signs drawn anew, so it holds
        however the noise varies between samples and is shared between outputs.
        """
        noise = self.misfits * rng.choice([-1, 1], (self.samples.size, 1))
        noise /= max(1 - self.share_fitted, TINY) ** 0.5
        move, converged = self._system.solve(noise, 0.0, _ERROR_RESIDUAL, _ERROR_ITERATIONS)
        linear = self._inverse @ (self._features.T @ (noise - self._system.along(move)))
        return Change(move, linear) if converged else None

    @functools.cached_property
    def _system(self) -> "_System":
        slopes = self._gates * (1 - self._gates) * self.samples.weights[:, None]
        effects = (self.samples.u @ self.values).swapaxes(0, 1) * slopes[..., None]
        return _System(self.samples, effects, self._features, self._inverse)


def values_in(linear: np.ndarray, width: int) -> Float[np.ndarray, "heads width outputs"]:
    """The rows that follow are the skip's and the offset's."""
    return linear[: -width - 1].reshape(-1, width, linear.shape[1])


class _System:
    """The normal equations at one point. Their products are in float32, which is twice as fast.

    `effects` holds the derivative of each weighted answer in each head's score.
    """

    def __init__(
        self, samples: Samples, effects: np.ndarray, features: np.ndarray, inverse: np.ndarray
    ) -> None:
        self._unit = np.abs(effects).max(initial=TINY)
        self._samples, self._effects = samples.in_float32(), np.float32(effects / self._unit)
        self._basis = np.float32(features @ _power(inverse, 0.5))
        u, q, pulls = self._samples.u, self._samples.q, np.sum(self._effects**2, axis=2).T
        rows = np.array([u.T * each @ u for each in pulls], dtype=float)
        columns = np.array([q.T * each @ q / (each.sum() or 1) for each in pulls], dtype=float)
        self._rows, self._columns = (_power(each, -0.5, 1e-5) for each in (rows, columns))

    def along(self, move: np.ndarray) -> Float[np.ndarray, "count outputs"]:
        """How the weighted answers change with the scores alone."""
        return self._changes(move * self._unit)

    def solve(
        self, misfits: np.ndarray, damping: float, residual: float, iterations: int
    ) -> tuple[np.ndarray, bool]:
        """The damped move that best explains some misfits, and whether it was found."""
        size = np.abs(misfits).max() + TINY
        pull = self._pull((misfits / size).astype(np.float32))

        def product(flat: np.ndarray) -> np.ndarray:
            changes = self._changes(self._whitened(flat.reshape(pull.shape)))
            return self._pull(changes).ravel() + damping * flat

        normal = LinearOperator((pull.size, pull.size), product, dtype=float)
        found, late = cg(normal, pull.ravel(), rtol=residual, maxiter=iterations)
        return self._whitened(found.reshape(pull.shape)) * size / self._unit, not late

    def _changes(self, move: np.ndarray) -> np.ndarray:
        return np.einsum("nh,nhm->nm", self._samples.scores(move), self._effects)

    def _pull(self, misfits: np.ndarray) -> np.ndarray:
        """The whitened gradient of what the linear part cannot take up."""
        left = misfits - self._basis @ (self._basis.T @ misfits)
        return self._whitened(self._samples.pulled(np.einsum("nhm,nm->nh", self._effects, left)))

    def _whitened(self, move: np.ndarray) -> np.ndarray:
        return self._rows @ move @ self._columns


def _power(gram: np.ndarray, exponent: float, null: float = _NULL) -> np.ndarray:
    """Of positive semidefinite matrices, on the directions that they have."""
    strengths, axes = np.linalg.eigh(gram)
    real = strengths > null * strengths[..., -1:] + TINY
    return axes * (real * np.where(real, strengths, 1) ** exponent)[..., None, :] @ axes.mT
