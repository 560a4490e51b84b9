"""Rotary positions from the score matrices S(Δ) = K·R^Δ·Q of one head, at several distances.

Evenly spaced distances give a power of R up to a change of basis, and its eigenvectors are the
pairs. Neighbouring distances do for precise answers. Otherwise slow pairs part only at far ones.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jax_extract.methods.stages.rank import rank_of
from jax_extract.model.positions import turned
from jax_extract.numerics.significance import TINY, Z_RARE

_PROJECTIONS = 30
"""Newton steps onto the unit circle. Eigenvalues that must first pair up take ten or twenty."""

_SWEEPS = 8
"""Of alternating least squares, from a start that is already near the noise."""

_MOST_SWEEPS, _PATIENCE, _STALLED = 1000, 25, 0.95
"""With momentum. They end when the second many leave the third share of the misfit. From three
matrices, SmolLM2's heads take 30 to 200."""

_WHITER = 0.65
"""A Hankel matrix repeats its blocks, which evens out their noise. At this share of it, `rank_of`
keeps what is a third over white noise; a weak pair that is dropped spoils its neighbours too."""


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
    """From consecutive distances."""
    return _from_zero(_shifting(near), near.distances[0])


def realised_far(far: Matrices, near: Matrices) -> Rotation:
    """From evenly spaced distances, which leave each angle open by whole turns a stride.

    Distances that follow the first of them one by one settle that.
    """
    found, stride = _shifting(far), far.distances[1] - far.distances[0]
    pairs, steps = len(found.angles), near.distances - far.distances[0]
    # Each near matrix is Σ a_j K_j·Q_j + b_j K_j·J·Q_j, where (a_j, b_j) is pair j's turn.
    queries = np.stack([found.queries, turned(found.queries.T, np.full(pairs, np.pi / 2)).T])
    products = (found.keys.T @ found.keys) * (queries[:, None] @ queries.swapaxes(1, 2))
    gram = products.reshape(2, 2, pairs, 2, pairs, 2).sum(axis=(3, 5))
    gram = gram.swapaxes(1, 2).reshape(2 * pairs, 2 * pairs)
    changes = found.keys.T @ (near.values - found.keys @ found.queries)
    pull = np.vecdot(changes[:, None], queries).reshape(len(steps), 2 * pairs, 2).sum(axis=2)
    # The ridge leaves a pair that the noise hides at its slowest choice.
    noise = near.variances.max() / near.values[0].size
    a, b = np.split(np.linalg.solve(gram + Z_RARE**2 * noise * np.eye(2 * pairs), pull.T), 2)
    aliases = (found.angles[:, None] + 2 * np.pi * np.arange(stride)) / stride
    choices = np.angle(np.exp(1j * aliases))
    agreement = np.exp(-1j * choices[..., None] * steps) @ (1 + a + 1j * b)[..., None]
    angles = choices[np.arange(pairs), agreement[..., 0].real.argmax(axis=1)]
    return _from_zero(found._replace(angles=angles), far.distances[0])


def one_further(far: Matrices, near: Matrices, rank: int) -> Matrices:
    """The last matrix, moved on by the turn between the first two near ones.

    Two pairs that one stride aliases onto the same angle are parted by the next.
    """
    left, strengths, right = np.linalg.svd(near.values[0], full_matrices=False)
    step = (right[:rank].T / strengths[:rank]) @ left[:, :rank].T @ near.values[1]
    distances, values = far.distances.copy(), far.values.copy()
    distances[-1], values[-1] = distances[-1] + 1, values[-1] @ step
    return far._replace(distances=distances, values=values)


def best_stride(heads: list[Rotation], longest: int) -> int:
    """A stride near the longest at which fast pairs, once aliased, stay clear of all the others."""

    def clearance(angles: np.ndarray, stride: int) -> float:
        turns = np.exp(1j * stride * np.concatenate([angles, -angles]))
        gaps = abs(turns[:, None] - turns) + 2 * np.eye(len(turns))
        return gaps[np.tile(abs(angles) * stride > np.pi / 2, 2)].min(initial=2)

    strides = range(longest, longest * 3 // 4, -1)
    return max(strides, key=lambda stride: np.median([clearance(h.angles, stride) for h in heads]))


def _from_zero(found: Rotation, first: int) -> Rotation:
    return found._replace(queries=found.turned_queries(np.array([-first]))[0])


def _shifting(near: Matrices) -> Rotation:
    """The turn from each matrix to the next: the shift of their block Hankel matrix (Ho–Kalman)."""
    count, size, _ = near.values.shape
    down, along = range(count // 2), range(count - count // 2)
    hankel, shifted = (
        np.block([[near.values[i + j + k] for j in along] for i in down]) for k in (0, 1)
    )
    left, strengths, right = np.linalg.svd(hankel, full_matrices=False)
    noise = sum(near.variances[i + j] for j in along for i in down) ** 0.5
    rank = rank_of(strengths, _WHITER * noise, hankel.shape)
    roots, left, right = strengths[:rank] ** 0.5, left[:, :rank], right[:rank]
    step = (left / roots).T @ shifted @ (right.T / roots)
    return of_step(
        left[:size] * roots, _onto_circle(step, roots), roots[:, None] * right[:, : size + 1]
    )


def fitted(start: Rotation, found: Matrices) -> Rotation:
    """The best rotation near `start`, in which pairs that do not measurably turn stand still."""
    keys, queries = np.sum(start.keys**2, axis=0), np.sum(start.queries**2, axis=1)
    # A pair that is weaker than half the noise of one matrix was made of that noise.
    real = (keys * queries).reshape(-1, 2).sum(axis=1) > found.variances.min() / 2**2
    start = Rotation(
        start.keys[:, real.repeat(2)], start.queries[real.repeat(2)], start.angles[real]
    )
    if not len(start.angles):
        return start
    best = swept(start, found)
    (_, errors), tried = _angle_step(best, found), None
    # Those errors overlook that pairs can mix, so larger angles are tried too, and the fit decides.
    for deviations in (Z_RARE**6, Z_RARE**4, Z_RARE**2, Z_RARE):
        turning = abs(best.angles) > deviations * errors
        if turning.all():
            break
        if tried == (tried := turning.sum()):
            continue
        stilled = swept(best._replace(angles=best.angles * turning), found)
        if fits_as_well(stilled, best, found):
            return stilled
    return best


def fits_as_well(simpler: Rotation, fuller: Rotation, found: Matrices) -> bool:
    """Whether the misfit grows by no more than the loss of unknowns explains."""
    # Pairs that stand still lose their angles, and every way of mixing with one another.
    fewer = Z_RARE * len(fuller.angles) + (2 * np.sum(simpler.angles == 0)) ** 2
    fewer += 2 * len(fuller.keys) * max(len(fuller.queries) - len(simpler.queries), 0)
    return simpler.misfit(found) < (1 + Z_RARE * fewer / found.values.size) * fuller.misfit(found)


def settled(head: Rotation, found: Matrices) -> Rotation:
    """Few matrices tie the pairs down so loosely that sweeps need momentum to reach the noise."""
    before, run, misfits = head, 0, [head.misfit(found)]
    for _ in range(_MOST_SWEEPS if len(head.angles) else 0):
        stalled = len(misfits) > _PATIENCE and misfits[-1] > _STALLED * misfits[-_PATIENCE]
        if stalled or misfits[-1] < len(found.distances) * 2 / 3:
            break
        pairs = zip(head, before, strict=True)
        trial = swept(Rotation(*(a + run / (run + 3) * (a - b) for a, b in pairs)), found, 1)
        better = (misfit := trial.misfit(found)) < misfits[-1]
        before, head, run = head, trial if better else head, (run + 1) * better
        misfits.append(min(misfit, misfits[-1]))
    return head


def realiased(head: Rotation, rough: Rotation, far: Matrices) -> Rotation:
    """Each angle, moved by whole turns a stride towards that of the same rank in a `rough` fit.

    Far matrices leave the number of turns open, and may give a weak pair the wrong one.
    """
    (first, second), order = far.distances[:2], np.argsort(-abs(head.angles))[: len(rough.angles)]
    turn, angles = 2 * np.pi / (second - first), head.angles.copy()
    wanted = np.copysign(np.sort(abs(rough.angles))[::-1][: len(order)], angles[order])
    angles[order] += turn * np.round((wanted - angles[order]) / turn)
    return _from_zero(Rotation(head.keys, head.turned_queries(np.array([first]))[0], angles), first)


def _onto_circle(step: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A matrix with eigenvalues of modulus 1, near `step` when both sides are weighted.

    Slow pairs have close, sensitive eigenvalues. Moving those with their eigenvectors fixed would
    change the matrix by far more than its noise, so Newton's method moves the matrix instead.
    """
    scales, best, least = np.outer(weights, weights), step, np.inf
    for _ in range(_PROJECTIONS if len(step) else 0):
        values, right = np.linalg.eig(step)
        left, logs = np.linalg.inv(right), np.log(values + 0j)
        harm = np.linalg.norm(scales * ((right * (values - values / abs(values))) @ left))
        if harm < least:
            best, least = step, float(harm)
        slopes = left[:, :, None] * right.T[:, None] / (values[:, None, None] * scales)
        turning, real = np.flatnonzero(values.imag > 0), np.flatnonzero(values.imag == 0)
        real = real[np.argsort(values[real].real)]
        # Two real eigenvalues 1 ± δ must meet before they can leave the axis, as 1 ± iδ.
        half = len(real) // 2
        a, b, odd = real[:half], real[::-1][:half], real[half : len(real) - half]
        gaps = (logs[a] - logs[b]).real
        rows = [slopes[turning], slopes[odd], slopes[a] + slopes[b], slopes[a] - slopes[b]]
        wanted = np.concatenate([logs[turning], logs[odd], logs[a] + logs[b], gaps]).real
        system = np.concatenate(rows).real.reshape(len(wanted), -1)
        if not np.isfinite(system).all():
            break
        change = np.linalg.lstsq(system, -wanted)[0].reshape(step.shape)
        if np.linalg.norm(change) > harm:
            break
        step = step + change / scales
    return best


def of_step(keys: np.ndarray, step: np.ndarray, queries: np.ndarray) -> Rotation:
    """The nearest rotation to keys·step^Δ·queries. Real eigenvalues make pairs that do not turn."""
    eigenvalues, vectors = np.linalg.eig(step)
    turning, real = np.flatnonzero(eigenvalues.imag > 0), np.flatnonzero(eigenvalues.imag == 0)
    turning = turning[np.argsort(-np.angle(eigenvalues[turning]))]
    real = real[np.argsort(eigenvalues[real].real)]
    pairs = np.stack([vectors[:, turning].real, -vectors[:, turning].imag], axis=2)
    basis = np.append(pairs.reshape(len(step), 2 * len(turning)), vectors[:, real].real, axis=1)
    keys, queries, spare = keys @ basis, np.linalg.solve(basis, queries), len(step) % 2
    angles = np.angle(eigenvalues[np.append(turning, real[::2])])
    return Rotation(
        np.pad(keys, ((0, 0), (0, spare))), np.pad(queries, ((0, spare), (0, 0))), angles
    )


def swept(now: Rotation, found: Matrices, sweeps: int = _SWEEPS) -> Rotation:
    """Least squares for K, for Q and for the angles in turn. An angle of zero stays."""
    weights = found.variances[:, None, None] ** -0.5
    for _ in range(sweeps):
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
