"""Rough rotations from score matrices S(Δ) = K·R^Δ·Qᵀ, by algebra and with no search.

Evenly spaced distances give a power of R up to a change of basis (the Ho–Kalman method). Its
eigenvectors are the pairs, and its eigenvalues their turns. Consecutive distances do for precise
answers. Otherwise slow pairs part only at far distances, where fast ones are aliased.
"""

import numpy as np

from jax_extract.methods.stages.algebra import rank_of
from jax_extract.methods.stages.positions.rotation_fit import Matrices, Rotation
from jax_extract.numerics.significance import Z_RARE

_PROJECTIONS = 30  # Newton steps onto the unit circle. Eigenvalues that must pair up take 10 or 20.

# A Hankel matrix repeats its blocks, which evens out their noise. At this share of it, `rank_of`
# keeps what is a third over white noise. A weak pair that is dropped spoils its neighbours too.
_WHITER = 0.65


def from_near(near: Matrices, most_rank: int | None = None) -> Rotation:
    """Returns the rotation that matrices at consecutive distances show."""
    return _between_neighbours(near, most_rank).moved(-near.distances[0])


def from_far(far: Matrices, near: Matrices, most_rank: int | None = None) -> Rotation:
    """Returns the rotation that matrices at evenly spaced distances show.

    Those leave each angle open by whole turns a stride. Consecutive distances, from the same first
    one, settle that.
    """
    keys, queries, turns = _between_neighbours(far, most_rank)
    first, second = far.distances[:2]
    # Each near matrix is Σ_j Re(c_j·k̄_j·q_jᵀ), with pair j as complex columns and c_j its turn.
    pairs = [np.ascontiguousarray(each).view(complex) for each in (keys, queries)]
    terms = np.einsum("aj,bj->abj", pairs[0].conj(), pairs[1]).reshape(near.values[0].size, -1)
    features = np.ascontiguousarray(terms.conj()).view(float)
    changes = (near.values - keys @ queries.T).reshape(len(near.values), -1).T
    # The ridge leaves a pair that the noise hides at its slowest choice.
    ridge = Z_RARE**2 * near.variances.max() / len(terms) * np.eye(keys.shape[1])
    solution = np.linalg.solve(features.T @ features + ridge, features.T @ changes)
    seen = 1 + np.ascontiguousarray(solution.T).view(complex).T  # c_j at each near distance.
    aliases = (turns[:, None] + 2 * np.pi * np.arange(second - first)) / (second - first)
    choices = np.angle(np.exp(1j * aliases))
    expected = np.exp(-1j * choices[..., None] * (near.distances - first))
    agreement = (expected @ seen[..., None])[..., 0].real
    angles = choices[np.arange(len(turns)), agreement.argmax(axis=1)]
    return Rotation(keys, queries, angles).moved(-first)


def one_further(far: Matrices, near: Matrices, rank: int) -> Matrices:
    """Returns two far matrices with the second moved on by one place, as the near ones move.

    Two pairs that one stride aliases onto the same angle are parted by the next.
    """
    left, strengths, right = np.linalg.svd(near.values[0], full_matrices=False)
    step = (right[:rank].T / strengths[:rank]) @ left[:, :rank].T @ near.values[1]
    values = np.stack([far.values[0], far.values[1] @ step])
    return far._replace(distances=far.distances + np.arange(2), values=values)


def with_aliases_of(rough: Rotation, found: Rotation, far: Matrices) -> Rotation:
    """Returns `found` with each angle moved by whole turns a stride, towards its like in `rough`.

    Far matrices leave the number of turns open, and may give a weak pair the wrong one.
    """
    first, second = far.distances[:2]
    whole_turn = 2 * np.pi / (second - first)
    order = np.argsort(-abs(found.angles))[: len(rough.angles)]
    angles = found.angles.copy()
    wanted = np.copysign(np.sort(abs(rough.angles))[::-1][: len(order)], angles[order])
    angles[order] += whole_turn * np.round((wanted - angles[order]) / whole_turn)
    return found.moved(first)._replace(angles=angles).moved(-first)


def from_step(keys: np.ndarray, step: np.ndarray, queries: np.ndarray) -> Rotation:
    """Returns the rotation nearest to K·step^Δ·Qᵀ. Real eigenvalues make pairs that do not turn."""
    eigenvalues, vectors = np.linalg.eig(step)
    turning, real = _by_kind(eigenvalues)
    pairs = np.ascontiguousarray(vectors[:, turning].conj(), complex).view(float)
    basis = np.append(pairs, vectors[:, real].real, axis=1)
    padding = ((0, 0), (0, len(step) % 2))
    keys = np.pad(keys @ basis, padding)
    queries = np.pad(np.linalg.solve(basis, queries.T).T, padding)
    return Rotation(keys, queries, np.angle(eigenvalues[np.append(turning, real[::2])]))


def _by_kind(eigenvalues: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices of one of each complex pair, fastest first, and of the real, rising."""
    turning = np.flatnonzero(eigenvalues.imag > 0)
    real = np.flatnonzero(eigenvalues.imag == 0)
    fastest_first = turning[np.argsort(-np.angle(eigenvalues[turning]))]
    return fastest_first, real[np.argsort(eigenvalues[real].real)]


def _between_neighbours(found: Matrices, most_rank: int | None) -> Rotation:
    """Returns the rotation that takes each matrix to the next, from their block Hankel matrix."""
    count, size, _ = found.values.shape
    blocks = np.add.outer(np.arange(count // 2), np.arange(count - count // 2))
    hankel, following = (np.block([list(r) for r in found.values[blocks + k]]) for k in (0, 1))
    left, strengths, right = np.linalg.svd(hankel, full_matrices=False)
    rank = rank_of(strengths, _WHITER * found.variances[blocks].sum() ** 0.5, hankel.shape)
    rank = min(rank, most_rank or rank)
    roots = strengths[:rank] ** 0.5
    left = left[:, :rank]
    right = right[:rank].T
    step = onto_circle((left / roots).T @ following @ (right / roots), roots)
    return from_step(left[:size] * roots, step, right[: size + 1] * roots)


def onto_circle(step: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns a matrix with eigenvalues of modulus 1, near `step` when both sides are weighted.

    Slow pairs have close, sensitive eigenvalues. Moving those with their eigenvectors fixed would
    change the matrix by far more than its noise, so Newton's method moves the matrix instead.
    """
    scales = np.outer(weights, weights)
    tried = [(np.inf, step)]
    for _ in range(_PROJECTIONS if len(step) else 0):
        values, right = np.linalg.eig(step)
        left = np.linalg.inv(right)
        harm = float(np.linalg.norm(scales * ((right * (values - values / abs(values))) @ left)))
        tried.append((harm, step))
        # Each row has the gradient of an eigenvalue's logarithm, and then that logarithm.
        slopes = left[:, :, None] * right.T[:, None] / (values[:, None, None] * scales)
        rows = np.column_stack([slopes.reshape(len(step), -1), np.log(values + 0j)]).real
        turning, real = _by_kind(values)
        # Two real eigenvalues 1 ± δ must meet before they can leave the axis, as 1 ± iδ.
        half = len(real) // 2
        low, odd, high = np.split(rows[real], [half, len(real) - half])
        system = np.vstack([rows[turning], odd, low + high[::-1], low - high[::-1]])
        if not np.isfinite(system).all():
            break
        change = np.linalg.lstsq(system[:, :-1], -system[:, -1])[0].reshape(step.shape)
        if np.linalg.norm(change) > harm:
            break
        step = step + change / scales
    return min(tried, key=lambda each: each[0])[1]
