"""Rotary positions from the score matrices S(Δ) = K·R^Δ·Q of one head, at several distances.

Neighbouring distances give R up to a change of basis, and its eigenvectors are the pairs. Slow
pairs part only at far distances, so those refine it.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg
from jaxtyping import Float, Int

from jax_extract.model.positions import turned
from jax_extract.recovery.significance import PEAK, TINY
from jax_extract.recovery.unmixing.rank import rank_of

_STEPS, _SWEEPS = 3, 8
"""Gauss–Newton steps on R, which double the digits, and alternating sweeps after each."""


class Matrices(NamedTuple):
    """S at some distances, and the squared norm of the error of each."""

    distances: Int[np.ndarray, " count"]
    values: Float[np.ndarray, "count size size+1"]
    variances: Float[np.ndarray, " count"]


class Rotation(NamedTuple):
    keys: Float[np.ndarray, "size rank"]
    queries: Float[np.ndarray, "rank size+1"]
    angles: Float[np.ndarray, " rank/2"]

    def turned_queries(self, distances: np.ndarray) -> Float[np.ndarray, "count rank size+1"]:
        return turned(self.queries.T, distances[:, None, None] * self.angles).swapaxes(1, 2)

    def residuals(self, found: Matrices) -> np.ndarray:
        return found.values - self.keys @ self.turned_queries(found.distances)

    def misfit(self, found: Matrices) -> float:
        return float(np.sum(self.residuals(found) ** 2, axis=(1, 2)) @ (1 / found.variances))


def realised(near: Matrices) -> Rotation:
    """From consecutive distances, by the shift of their block Hankel matrix (Ho and Kalman)."""
    count, size, _ = near.values.shape
    down, along = range(count // 2), range(count - count // 2)
    hankel, shifted = (
        np.block([[near.values[i + j + k] for j in along] for i in down]) for k in (0, 1)
    )
    left, strengths, right = np.linalg.svd(hankel, full_matrices=False)
    noise = sum(near.variances[i + j] for j in along for i in down) ** 0.5
    rank = rank_of(strengths, noise, hankel.shape)
    roots, left, right = strengths[:rank] ** 0.5, left[:, :rank], right[:rank]
    step = (left / roots).T @ shifted @ (right.T / roots)
    found = _in_pairs(left[:size] * roots, step, roots[:, None] * right[:, : size + 1])
    return found._replace(queries=found.turned_queries(-near.distances[:1])[0])


def fitted(start: Rotation, found: Matrices) -> Rotation:
    """The best rotation near `start`, in which pairs that do not measurably turn stand still."""
    if not len(start.angles):
        return start
    best = _swept(start, found)
    for _ in range(_STEPS):
        better = _swept(_stepped(best, found), found)
        if not better.misfit(found) < best.misfit(found):
            break
        best = better
    _, errors = _angle_step(best, found)
    stilled = _swept(best._replace(angles=best.angles * (abs(best.angles) > PEAK * errors)), found)
    # Errors of single angles overlook that ill-conditioned pairs can cancel, so the fit decides.
    allowed = (1 + PEAK**2 * len(errors) / found.values.size) * best.misfit(found)
    return stilled if stilled.misfit(found) < allowed else best


def _in_pairs(keys: np.ndarray, step: np.ndarray, queries: np.ndarray) -> Rotation:
    """The nearest rotation to keys·step^Δ·queries. Real eigenvalues make pairs that do not turn."""
    eigenvalues, vectors = np.linalg.eig(step)
    turning, real = np.flatnonzero(eigenvalues.imag > 0), np.flatnonzero(eigenvalues.imag == 0)
    turning, real = (
        turning[np.argsort(-np.angle(eigenvalues[turning]))],
        real[np.argsort(eigenvalues[real].real)],
    )
    pairs = np.stack([vectors[:, turning].real, -vectors[:, turning].imag], axis=2)
    basis = np.append(pairs.reshape(len(step), 2 * len(turning)), vectors[:, real].real, axis=1)
    keys, queries, spare = keys @ basis, np.linalg.solve(basis, queries), len(step) % 2
    angles = np.angle(eigenvalues[np.append(turning, real[::2])])
    return Rotation(
        np.pad(keys, ((0, 0), (0, spare))), np.pad(queries, ((0, spare), (0, 0))), angles
    )


def _stepped(now: Rotation, found: Matrices) -> Rotation:
    """A Gauss–Newton step on all entries of log R, which lets pairs mix.

    In R's eigenbasis the entries part: a change δ of entry (i, j) adds δ·(λ_i^Δ − λ_j^Δ)/(log λ_i −
    log λ_j) to that entry of R^Δ, and a change of Q adds a multiple of λ_i^Δ.
    """
    eigenbasis = np.kron(np.eye(len(now.angles)), [[1, 1], [-1j, 1j]]) / 2**0.5
    noise = found.variances.min() ** 0.5 / len(now.keys) ** 0.5
    left, right = (
        _damped_inverse(now.keys, now.queries, noise),
        _damped_inverse(now.queries.T, now.keys.T, noise).T,
    )
    residuals = eigenbasis.conj().T @ left @ now.residuals(found) @ right @ eigenbasis
    speeds, distances = np.kron(now.angles, [1, -1]), found.distances[:, None, None]
    weights = (1 / found.variances / np.sum(1 / found.variances))[:, None, None]
    gaps = distances * (speeds - speeds[:, None]) / 2
    residuals = residuals * np.exp(-1j * distances * speeds[:, None])
    slopes = distances * np.exp(1j * gaps) * np.sinc(gaps / np.pi)
    centred = slopes - np.sum(weights * slopes, axis=0)
    change = np.sum(weights * centred.conj() * residuals, axis=0)
    change /= np.sum(weights * abs(centred) ** 2, axis=0) + TINY
    shift = np.sum(weights * (residuals - change * slopes), axis=0)
    # First order says nothing of a change that is as large as the entry itself.
    small = (abs(change) * abs(slopes).max(axis=0) < 1) & (abs(shift) < 1)
    change, shift = change * small, shift * small
    generator, shift = (
        (eigenbasis @ a @ eigenbasis.conj().T).real for a in (np.diag(1j * speeds) + change, shift)
    )
    return _in_pairs(now.keys, scipy.linalg.expm(generator), now.queries + shift @ now.queries)


def _damped_inverse(factor: np.ndarray, other: np.ndarray, noise: float) -> np.ndarray:
    """The inverse of a tall factor, less the directions in which the product is mostly noise."""
    left, strengths, right = np.linalg.svd(factor, full_matrices=False)
    felt = (strengths * np.linalg.norm(right @ other, axis=1)) ** 2
    return (right.T * (felt / (felt + noise**2) / (strengths + TINY))) @ left.T


def _swept(now: Rotation, found: Matrices) -> Rotation:
    """Least squares for K, for Q and for the angles in turn. An angle of zero stays."""
    weights = found.variances[:, None, None] ** -0.5
    for _ in range(_SWEEPS):
        for _ in range(2):  # Transposed, the model has the same form with the angles reversed.
            features = np.concatenate(weights * now.turned_queries(found.distances), axis=1)
            residuals = np.concatenate(weights * now.residuals(found), axis=1)
            gram = features @ features.T
            # The ridge is just over the rounding of these normal equations.
            gram += np.diag(1e-13 * np.diag(gram) + TINY)
            keys = now.keys + np.linalg.solve(gram, features @ residuals.T).T
            now = Rotation(now.queries.T, keys.T, -now.angles)
            found = found._replace(values=found.values.swapaxes(1, 2))
        now = now._replace(angles=now.angles + _angle_step(now, found)[0] * (now.angles != 0))
    return now


def _angle_step(now: Rotation, found: Matrices) -> tuple[np.ndarray, np.ndarray]:
    """A Gauss–Newton step on the angles alone, and their standard errors."""
    pairs, weights = len(now.angles), found.values[0].size / found.variances
    quarter = now._replace(queries=turned(now.queries.T, np.full(pairs, np.pi / 2)).T)
    slopes = quarter.turned_queries(found.distances) * found.distances[:, None, None]
    pull = weights @ np.vecdot(now.keys.T @ now.residuals(found), slopes)
    gram = now.keys.T @ now.keys * np.tensordot(weights, slopes @ slopes.swapaxes(1, 2), axes=1)
    inverse = np.linalg.pinv(gram.reshape(pairs, 2, pairs, 2).sum(axis=(1, 3)), hermitian=True)
    return inverse @ pull.reshape(pairs, 2).sum(axis=1), np.sqrt(abs(np.diag(inverse)))
