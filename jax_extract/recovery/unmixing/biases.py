"""The part of the scores that does not depend on x: a bias by distance, and the key bias.

Within a query, log weights less the known part of the scores are

    key_bias·(R^Δ − 1)·z + bias(Δ) + a constant

which is linear in the unknowns. Each of these is kept only if the answers call for it.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import logsumexp

from jax_extract.model import formula
from jax_extract.model.formula import Factored
from jax_extract.model.positions import Positions, turned
from jax_extract.recovery.significance import BULK, PEAK, SLACK, TINY
from jax_extract.recovery.unmixing.effort import goal_for
from jax_extract.recovery.unmixing.packing import Packing
from jax_extract.recovery.unmixing.sphere import blocks, tilted, unit

_SAMPLES_A_DISTANCE = 3
"""In the first round, which is all that a layer without biases needs."""

_ROUNDS = 4
"""Each doubles the queries, and lifts the tokens that the last one could not see."""

_UNSEEN = 30.0
"""The error of a bias that no answer has shown. Its weight would be under float64's rounding."""

_MOST_PUSH = 0.9
"""The share of a token that may go to lifting its score. The rest keeps the slots apart."""

_DRAWS = 16
"""From the covariance of the fit. They give the error at each distance to 20%."""


class _Samples(NamedTuple):
    """Log weights less the known scores. The last column is for q, where it has no copies."""

    z: Float[np.ndarray, "queries heads rank"]
    distances: Int[np.ndarray, "queries tokens"]
    value: Float[np.ndarray, "queries heads tokens"]
    variance: Float[np.ndarray, "queries heads tokens"]


class Biases(NamedTuple):
    """`errors` are the norms of the errors of c(Δ, ·), for q in the form (√n·q, 1)."""

    positions: Positions
    errors: Float[np.ndarray, "heads distances"]


def read_biases(
    packing: Packing,
    scoring: Factored,
    angles: np.ndarray,
    sizes: Float[np.ndarray, "2 heads"],
    reach: int,
) -> tuple[Positions, Float[np.ndarray, " heads"]]:
    """And each head's relative error. `sizes` are the RMS of a score, and that of its error."""
    sphere, (heads, rank, _) = packing.reader.sphere, scoring.right.shape
    found = Biases(Positions.none(heads, rank)._replace(angles=angles), np.zeros((heads, reach)))
    count, samples = -(-_SAMPLES_A_DISTANCE * (reach + rank) // (packing.slots - 1)), None
    # The other errors would hide whatever was gained beyond this.
    goal = max(goal_for(sphere.problem), np.max(sizes[1] / sizes[0]) / 2)
    for done in range(_ROUNDS):
        fresh = _ask(packing, scoring, found, sizes[1], count, lift=done > 0)
        samples = (
            _Samples(*map(np.concatenate, zip(samples or fresh, fresh, strict=True)))
            if done
            else fresh
        )
        found = _fit(samples, scoring, angles, reach, sphere)
        yardsticks = np.maximum(sizes[0][:, None], abs(found.positions.bias(np.arange(reach))))
        errors = np.max(found.errors / yardsticks, axis=1)
        count = len(samples.z)
        if errors.max() <= goal or count > sphere.view.remaining / 2:
            break
    return found.positions, errors


def _ask(
    packing: Packing, scoring: Factored, known: Biases, errors: np.ndarray, count: int, lift: bool
) -> _Samples:
    """Mostly long sequences, with their slots scattered. Short ones tie in the distance 0."""
    sphere, slots, reach = packing.reader.sphere, packing.slots, known.errors.shape[1]
    unbiased = Positions.none(*scoring.right.shape[:2])._replace(angles=known.positions.angles)
    lengths, parts = sorted({slots + 1, max(math.isqrt(reach * slots), slots + 1), reach}), []
    for length in lengths:
        share = count if length == reach else -(-count // 4)
        turns = sphere.rng.permuted(
            np.tile(np.arange(1, length), (share * slots // (length - 1) + 1, 1)), axis=1
        )
        scattered = _without_repeats(turns.ravel()[: share * slots].reshape(share, slots), length)
        for part in blocks(share, length * scoring.right[..., 0].size):
            distances = scattered[part]
            q = sphere.draw(len(distances))
            z = formula.score_vectors(Factored(None, scoring.right), q)
            x = tilted(q[:, None], sphere.draw(*distances.shape), packing.sine)
            x = _lifted(scoring, known, x, q, distances, length) if lift else x
            value, variance = packing.reader.logs(x, q, distances, length)
            # Most far weights are nothing but noise, and one that passed for more would be a gross error.
            variance[variance > SLACK**-2] = np.inf
            variance[..., -1] += 0 if length == slots + 1 else np.inf
            x, distances = np.append(x, q[:, None], axis=1), np.pad(distances, ((0, 0), (0, 1)))
            value -= formula.scores_at(scoring, unbiased, x, q, distances)
            parts.append((z, distances, value, variance + errors[:, None] ** 2))
    return _Samples(*map(np.concatenate, zip(*parts, strict=True)))


def _without_repeats(distances: np.ndarray, length: int) -> np.ndarray:
    """Rows of distances from 1 to `length` − 1, with any that coincide moved apart."""
    steps = np.arange(distances.shape[1])
    rising = np.maximum.accumulate(np.sort(distances, axis=1) - steps, axis=1)
    return np.minimum(rising, length - len(steps)) + steps


def _lifted(
    scoring: Factored,
    known: Biases,
    x: np.ndarray,
    q: np.ndarray,
    distances: np.ndarray,
    length: int,
) -> np.ndarray:
    """Each query serves one head, whose scores are moved to the level of the copies of q."""
    lifted, heads = x.copy(), len(scoring.right)
    for h in range(min(heads, len(q))):
        at, positions = np.s_[h::heads], known.positions.of_heads([h])
        head = Factored(scoring.left[h : h + 1], scoring.right[h : h + 1])
        rivals = formula.scores_at(head, positions, q[at, None], q[at], np.arange(length)[None])[
            :, 0
        ]
        np.put_along_axis(rivals, distances[at], -np.inf, axis=1)
        level = logsumexp(rivals, axis=1, keepdims=True) - math.log(x.shape[1])
        scores = formula.scores_at(head, positions, x[at], q[at], distances[at])[:, 0]
        z = formula.score_vectors(Factored(None, head.right), q[at])
        vectors = turned(z, distances[at, :, None] * positions.angles) @ head.left[0].T
        sizes = np.linalg.norm(vectors, axis=2) + TINY
        lacking = level - scores + known.errors[h, distances[at]]
        push = (
            np.clip(lacking, -_MOST_PUSH * sizes, _MOST_PUSH * sizes)[..., None] / sizes[..., None]
        )
        lifted[at] = unit(np.sqrt(1 - push**2) * x[at] + push * vectors / sizes[..., None])
    return lifted


def _fit(samples: _Samples, scoring: Factored, angles: np.ndarray, reach: int, sphere) -> Biases:
    """The simplest of the forms that explains the samples as well as the fullest does."""
    heads, rank, _ = scoring.right.shape
    equations = [_equations(samples, angles[h], h, reach) for h in range(heads)]
    normal, right, total, freedom = map(np.array, zip(*equations, strict=True))
    every, line = np.eye(rank + reach), np.append(np.zeros(rank), np.arange(reach))[:, None]
    key = every[:, : rank if angles.any() else 0]

    def solved(*forms: np.ndarray) -> tuple[np.ndarray, np.ndarray, float, int]:
        """Solutions, the roots of their covariances, what is left unexplained, and the unknowns."""
        basis = np.concatenate(forms, axis=1)
        reduced = basis.T @ normal @ basis + np.eye(basis.shape[1]) / _UNSEEN**2
        reduced *= 1 + 1e-13 * np.eye(basis.shape[1])  # Just over its rounding.
        roots = basis @ np.linalg.inv(np.linalg.cholesky(reduced)).swapaxes(1, 2)
        solution = np.zeros_like(right)
        for _ in range(2):
            solution += np.matvec(roots, np.vecmat(right - np.matvec(normal, solution), roots))
        left = [_misfit(samples, angles[h], h, solution[h]) for h in range(heads)]
        return solution, roots, np.array(left), basis.shape[1]

    fullest = solved(key, every[:, rank + 1 :])
    scale = np.maximum(fullest[2] / np.maximum(freedom - fullest[3], 1), 1 / BULK)

    def matters(simpler: tuple, fuller: tuple) -> bool:
        gain = (simpler[2] - fuller[2]) / scale
        return bool(gain.max() > BULK * (fuller[3] - simpler[3] + PEAK**2))

    table, chosen = every[:, rank + 1 :], fullest
    linear = solved(key, line)
    if not matters(linear, fullest):
        plain = solved(key)
        table, chosen = (line, linear) if matters(plain, linear) else (line[:, :0], plain)
    # A part that is dropped may still be there, up to its error.
    roots = (linear if table.shape[1] == 0 else chosen)[1] * scale[:, None, None] ** 0.5
    solution = chosen[0] if matters(keyless := solved(table), chosen) else keyless[0]

    draws = (roots @ sphere.rng.standard_normal((roots.shape[2], _DRAWS))).swapaxes(1, 2)
    phases = -np.arange(reach)[:, None, None] * angles[:, None, None]
    moved = turned(draws[:, None, :, :rank], phases) - draws[:, None, :, :rank]
    linear_part, bias = scoring.right[..., :-1], scoring.right[:, None, None, :, -1]
    gram = linear_part @ linear_part.swapaxes(1, 2) / len(sphere.basis)
    squares = np.vecdot(moved @ gram[:, None], moved)
    squares += (np.vecdot(moved, bias) + draws[..., rank:].swapaxes(1, 2)) ** 2
    positions = Positions.none(heads, rank)._replace(angles=angles, key_bias=solution[:, :rank])
    if table.shape[1] == 1:
        positions = positions._replace(slope=solution[:, rank + 1])
    elif table.shape[1]:
        positions = positions._replace(table=solution[:, rank:])
    return Biases(positions, np.sqrt(squares.mean(axis=2)))


def _features(samples: _Samples, angles: np.ndarray, h: int) -> np.ndarray:
    z = samples.z[:, None, h]
    return turned(z, samples.distances[..., None] * angles) - z


def _centred(array: np.ndarray, weights: np.ndarray) -> np.ndarray:
    mean = np.sum(weights * array, axis=1, keepdims=True) / (
        weights.sum(axis=1, keepdims=True) + TINY
    )
    return np.sqrt(weights) * (array - mean)


def _equations(samples: _Samples, angles: np.ndarray, h: int, reach: int) -> tuple:
    weights = 1 / samples.variance[:, h, :, None]
    features = np.append(_features(samples, angles, h), np.eye(reach)[samples.distances], axis=2)
    features = _centred(features, weights).reshape(weights.size, -1)
    targets = _centred(samples.value[:, h, :, None], weights).ravel()
    freedom = np.maximum(np.count_nonzero(weights, axis=1) - 1, 0).sum()
    return features.T @ features, targets @ features, targets @ targets, freedom


def _misfit(samples: _Samples, angles: np.ndarray, h: int, solution: np.ndarray) -> float:
    rank = samples.z.shape[2]
    predicted = _features(samples, angles, h) @ solution[:rank] + solution[rank:][samples.distances]
    return float(np.sum(_centred(samples.value[:, h] - predicted, 1 / samples.variance[:, h]) ** 2))
