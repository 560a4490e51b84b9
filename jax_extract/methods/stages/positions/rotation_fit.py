"""One head's score matrices S(Δ) = K·R^Δ·Qᵀ, and the least-squares fit of K, Q and the angles.

R turns each pair of neighbouring columns by its angle. S is linear in K and in Q, so the fit takes
K, Q and the angles in turn. It needs a start near the truth, which `rotation_start.py` gives.
"""

from typing import NamedTuple

import numpy as np

from jax_extract.model.positions import turned
from jax_extract.numerics.regression import regress
from jax_extract.numerics.significance import Z_RARE

_SWEEPS = 8  # Enough from a start that is already near the noise.
_MOST_SWEEPS = 1000  # With momentum. From three matrices, SmolLM2's heads take 30 to 200.
_STALL_SWEEPS = 25  # Stop once this many sweeps in a row
_STALL_GAIN = 0.05  # have together cut the misfit by less than this share.

# Angles under so many standard errors are tried at zero, the boldest first. Those errors overlook
# that pairs can mix, so they may be far too small, and the misfit decides.
_ZERO_TRIALS = (14_000, 570, 24, Z_RARE)


class Matrices(NamedTuple):
    """One head's S at some distances."""

    distances: np.ndarray
    values: np.ndarray  # [distances, size, size + 1].
    variances: np.ndarray  # The squared norm of each one's error.


class Rotation(NamedTuple):
    """One head's factors and angles."""

    keys: np.ndarray  # [size, rank].
    queries: np.ndarray  # [size + 1, rank].
    angles: np.ndarray  # [rank/2].

    def queries_at(self, distances: np.ndarray | int) -> np.ndarray:
        """Returns Q turned to each distance."""
        return turned(self.queries, np.multiply.outer(distances, self.angles)[..., None, :])

    def at(self, distances: np.ndarray) -> np.ndarray:
        """Returns S at each distance."""
        return self.keys @ self.queries_at(distances).mT

    def moved(self, distance: int) -> "Rotation":
        """Returns the rotation whose S(0) is this one's S(distance)."""
        return self._replace(queries=self.queries_at(distance))

    def squared_residuals(self, found: Matrices) -> np.ndarray:
        """Returns the squared norm of what this rotation leaves of each matrix."""
        return np.sum((found.values - self.at(found.distances)) ** 2, axis=(1, 2))

    def misfit(self, found: Matrices) -> float:
        """Returns about the number of matrices, if this rotation explains them."""
        return float(np.sum(self.squared_residuals(found) / found.variances))


def fitted(start: Rotation, found: Matrices) -> Rotation:
    """Returns the best rotation near `start`, with zero for angles that cannot be told from it."""
    strengths = np.sum(start.keys**2, axis=0) * np.sum(start.queries**2, axis=0)
    # A pair that is weaker than half the noise of one matrix was made of that noise.
    real = strengths.reshape(-1, 2).sum(axis=1) > found.variances.min() / 4
    columns = real.repeat(2)
    start = Rotation(start.keys[:, columns], start.queries[:, columns], start.angles[real])
    if not real.any():
        return start
    best = swept(start, found)
    _, errors = _angle_step(best, found)
    choices = dict.fromkeys(tuple(abs(best.angles) > each * errors) for each in _ZERO_TRIALS)
    for turning in (each for each in choices if not all(each)):
        simpler = swept(best._replace(angles=best.angles * turning), found)
        if fits_as_well(simpler, best, found):
            return simpler
    return best


def fits_as_well(simpler: Rotation, fuller: Rotation, found: Matrices) -> bool:
    """Whether the misfit grows by no more than the loss of unknowns explains."""
    size, rank = fuller.keys.shape
    # Pairs that do not turn lose their angles, and every way of mixing with one another.
    lost = Z_RARE * len(fuller.angles) + (2 * np.sum(simpler.angles == 0)) ** 2
    lost += 2 * size * max(rank - simpler.keys.shape[1], 0)
    return simpler.misfit(found) < (1 + Z_RARE * lost / found.values.size) * fuller.misfit(found)


def settled(best: Rotation, found: Matrices) -> Rotation:
    """Returns the fit to a few matrices, which tie pairs down so loosely that it needs momentum."""
    previous = best
    streak = 0
    misfits = [best.misfit(found)]
    for _ in range(_MOST_SWEEPS if len(best.angles) else 0):
        earlier = misfits[-_STALL_SWEEPS] if len(misfits) > _STALL_SWEEPS else np.inf
        if misfits[-1] > (1 - _STALL_GAIN) * earlier or misfits[-1] < len(found.distances) * 2 / 3:
            break
        momentum = streak / (streak + 3)  # Nesterov's schedule, restarted after a bad step.
        ahead = (now + momentum * (now - old) for now, old in zip(best, previous, strict=True))
        trial = swept(Rotation(*ahead), found, sweeps=1)
        misfits.append(min(trial.misfit(found), misfits[-1]))
        previous = best
        best, streak = (trial, streak + 1) if misfits[-1] < misfits[-2] else (best, 0)
    return best


def swept(now: Rotation, found: Matrices, sweeps: int = _SWEEPS) -> Rotation:
    """Returns the rotation after least squares for K, Q and the angles. An angle of zero stays."""
    for _ in range(sweeps):
        for _ in range(2):  # Transposed, the model has the same form with the angles reversed.
            features = np.concatenate(now.queries_at(found.distances))
            residuals = np.concatenate(found.values.mT) - features @ now.keys.T
            step = regress(features, residuals, found.variances.repeat(len(now.queries))).solution
            now = Rotation(now.queries, now.keys + step.T, -now.angles)
            found = found._replace(values=found.values.mT)
        now = now._replace(angles=now.angles + _angle_step(now, found)[0] * (now.angles != 0))
    return now


def _angle_step(now: Rotation, found: Matrices) -> tuple[np.ndarray, np.ndarray]:
    """Returns a Gauss–Newton step on the angles alone, and their standard errors."""
    pairs = len(now.angles)
    weights = found.values[0].size / found.variances
    # A turning pair's derivative is the pair turned by a further quarter.
    slopes = turned(now.queries_at(found.distances), np.full(pairs, np.pi / 2))
    slopes *= found.distances[:, None, None]
    residuals = found.values - now.at(found.distances)
    pull = weights @ np.sum(residuals.mT @ now.keys * slopes, axis=1)
    gram = now.keys.T @ now.keys * np.tensordot(weights, slopes.mT @ slopes, axes=1)
    inverse = np.linalg.pinv(gram.reshape(pairs, 2, pairs, 2).sum(axis=(1, 3)), hermitian=True)
    return inverse @ pull.reshape(pairs, 2).sum(axis=1), np.sqrt(abs(np.diag(inverse)))
