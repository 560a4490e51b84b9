"""A bound on errors that grow with the distance, such as a rotation too slow to have been seen.

Under rough answers no one score shows such an error. But it moves a score by Δ·aᵀG z, with a and z
the coordinates of the two tokens within the head. Each query gives a noisy estimate of G, and the
products of different queries' estimates give ‖G‖² without needing to know the noise.
"""

import math

import numpy as np
from jaxtyping import Float

from jax_extract.model import formula
from jax_extract.recovery.significance import BULK, TINY
from jax_extract.recovery.unmixing.asking import TRIAL, Asker
from jax_extract.recovery.unmixing.belief import Block, Scores
from jax_extract.recovery.unmixing.packing import Packing

_BLIND_SPOT = 70
"""Times the error of a near score: the least change that one far score shows. That is three
deviations of a difference, for a token with a sixteenth of the weight."""

_ROUNDS, _MOST_GROWTH = 4, 8
"""Each is sized from those before, and may be so many times as large as they were together."""


def with_drift(packing: Packing, scores: Scores) -> Scores:
    """Ask until such an error is shown to be within the tolerance, or claim all that it may be."""
    sphere, (_, positions, sizes, errors, reach) = packing.reader.sphere, scores
    if _BLIND_SPOT * packing.noise <= sphere.problem.tolerance:
        return scores
    room = (sphere.problem.tolerance * sizes) ** 2 - errors**2
    asker = Asker(packing, positions, reach, math.isqrt(packing.slots * packing.most), far=True)
    count, asked, parts = TRIAL // asker.slots, 0, []
    ranks = np.maximum(np.count_nonzero(scores.scoring.left.any(axis=1), axis=1), 1)
    spare = min(sphere.view.meter.spent, sphere.view.remaining / 2)
    for _ in range(_ROUNDS):
        parts += [
            _sums(each, scores, len(sphere.basis)) for each in asker.ask(scores.scoring, count)
        ]
        total, squares, weight = map(sum, zip(*parts, strict=True))
        scale, asked = (reach / np.where(weight > 0, weight, 1)) ** 2, asked + count
        found = np.maximum(np.sum(total**2, axis=(1, 2)) - squares, 0) * scale
        doubt = BULK * 2**0.5 * squares * scale / ranks
        doubt = np.where(weight > 0, doubt, sizes**2)
        if np.all(found + doubt <= room) or np.any(found - doubt > room) or asked >= spare:
            break
        growth = np.max(2 * doubt / np.maximum(room - found, room / BULK))
        count = math.ceil(min(asked * np.clip(growth, 1, _MOST_GROWTH), spare - asked + TRIAL))
    claimed = np.where(found + doubt <= room, np.maximum(found - doubt, 0), found + doubt)
    return scores._replace(errors=np.sqrt(errors**2 + claimed))


def _sums(
    block: Block, scores: Scores, dimensions: int
) -> tuple[Float[np.ndarray, "heads rank rank"], np.ndarray, np.ndarray]:
    """The sum of the queries' weighted estimates of G, of their squares, and of their weights."""
    scoring, positions, _, errors, _ = scores
    own, root = block.distances > 0, dimensions**0.5  # Copies of q stand at no one distance.
    x, q, distances = block.x[:, own, :-1], block.q, block.distances[own]
    weights = block.weights(errors)[:, own].astype(np.float64)
    shares = weights / (weights.sum(axis=1, keepdims=True) + TINY)
    expected = formula.scores_at(scoring, positions, x / root, q[:, :-1] / root, distances[None])
    residuals = block.scores[:, own] - (expected - positions.bias(distances)).swapaxes(1, 2)
    residuals -= np.sum(shares * residuals, axis=1, keepdims=True)

    units = np.append(np.full(x.shape[2], 1 / root), 1)
    keys, queries = (_basis(a) for a in (scoring.left, (scoring.right * units).swapaxes(1, 2)))
    pulls = (weights * residuals * distances[:, None]).swapaxes(1, 2) @ x
    a, z = pulls.swapaxes(0, 1) @ keys, q @ queries
    weight = block.variety * distances**2 @ np.sum(weights * (1 - shares), axis=0)
    return a.swapaxes(1, 2) @ z, np.vecdot(np.vecdot(a, a), np.vecdot(z, z)), weight


def _basis(factors: np.ndarray) -> np.ndarray:
    """Orthonormal columns for each head's factor, and zeros beyond its rank."""
    left, strengths, _ = np.linalg.svd(factors, full_matrices=False)
    return left * (strengths > np.finfo(np.float32).eps * strengths[:, :1])[:, None]
