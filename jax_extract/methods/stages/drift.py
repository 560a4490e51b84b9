"""A bound on errors that grow with the distance, such as a rotation too slow to have been seen.

Under rough answers no one score shows such an error. But it moves a score by Δ·aᵀG z, with a and z
the coordinates of the two tokens within the head. Each query gives a noisy estimate of G, and the
products of different queries' estimates give ‖G‖² without needing to know the noise.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import logsumexp

from jax_extract.methods.stages.asking import TRIAL
from jax_extract.methods.stages.belief import Scores
from jax_extract.methods.stages.levelling import Levels
from jax_extract.methods.stages.packing import Packing
from jax_extract.methods.stages.sphere import blocks
from jax_extract.model import formula
from jax_extract.numerics.significance import SAFETY, TINY, Z_USUAL

_ROUNDS, _MOST_GROWTH = 4, 8
"""Each is sized from those before, and may be so many times as large as they were together."""


class _Sums(NamedTuple):
    """Of the queries' weighted estimates of G, of their squares, and of their weights."""

    estimates: Float[np.ndarray, "heads rank rank"]
    squares: Float[np.ndarray, " heads"]
    weights: Float[np.ndarray, " heads"]


def with_drift(packing: Packing, scores: Scores) -> Scores:
    """Ask until such an error is shown to be within the tolerance, or claim all that it may be."""
    sphere, (_, _, sizes, errors, reach) = packing.reader.sphere, scores
    if SAFETY * _blind_spot(packing, reach) <= sphere.problem.tolerance:
        return scores
    room = (sphere.problem.tolerance * sizes) ** 2 - errors**2
    slots = math.isqrt(packing.slots * packing.most)
    count, asked, parts = TRIAL // slots, 0, list[_Sums]()
    ranks = np.maximum(np.count_nonzero(scores.scoring.left.any(axis=1), axis=1), 1)
    spare = min(sphere.view.meter.spent, sphere.view.remaining / 2)
    for _ in range(_ROUNDS):
        parts += _ask(packing, scores, slots, count)
        total, squares, weight = map(sum, zip(*parts, strict=True))
        scale, asked = (reach / np.where(weight > 0, weight, 1)) ** 2, asked + count
        found = np.maximum(np.sum(total**2, axis=(1, 2)) - squares, 0) * scale
        doubt = Z_USUAL * 2**0.5 * squares * scale / ranks
        doubt = np.where(weight > 0, doubt, sizes**2)
        if np.all(found + doubt <= room) or np.any(found - doubt > room) or asked >= spare:
            break
        growth = np.max(2 * doubt / np.maximum(room - found, room / Z_USUAL))
        count = math.ceil(min(asked * np.clip(growth, 1, _MOST_GROWTH), spare - asked + TRIAL))
    claimed = np.where(found + doubt <= room, np.maximum(found - doubt, 0), found + doubt)
    return scores._replace(errors=np.sqrt(errors**2 + claimed))


def _blind_spot(packing: Packing, reach: int) -> float:
    """The least relative change that the difference of two far scores shows.

    A score errs as one over its token's weight. That is 1/reach far away, and near q it is shared
    only with the other slots and two copies of q.
    """
    return Z_USUAL * 2**0.5 * packing.noise * max(reach / (packing.slots + 2), 1)


def _ask(packing: Packing, scores: Scores, slots: int, count: int) -> Iterator[_Sums]:
    """Mostly on the longest sequences. Shorter ones serve heads that do not look so far."""
    sphere, reach = packing.reader.sphere, scores.reach
    sphere.view.require(count)
    for length in (reach, reach, math.isqrt(reach * (slots + 1))):
        marks = np.linspace(1, length, slots + 1).astype(int)
        for part in blocks(count // 3, length * scores.scoring.right[..., 0].size):
            yield _sums(packing, scores, sphere.draw(part.stop - part.start), marks)


def _sums(packing: Packing, scores: Scores, q: np.ndarray, marks: np.ndarray) -> _Sums:
    """Each token fills the stretch between two `marks`, so that it has weight in any sequence."""
    (scoring, positions, _, errors, _), sphere = scores, packing.reader.sphere
    every, root = np.arange(marks[-1]), len(sphere.basis) ** 0.5
    levels = Levels.of(scoring, positions, q, (marks[:-1] + marks[1:]) // 2, copies=every[:1])
    x = levels.tokens(sphere.draw(len(q), len(marks) - 1, 1), packing.sine)[:, :, 0]
    logs = packing.reader.logs_in(x, q, np.searchsorted(marks, every[None, ::-1], "right"))
    variety, x = 1 - np.mean(np.vecdot(x[:, 0], x[:, 1])), np.append(x, q[:, None], axis=1)

    expected, distances = np.empty((2, *logs.value.shape))
    for k, stretch in enumerate([*np.split(every, marks)[1:-1], every[:1]]):
        own = formula.scores_at(scoring, positions, x[:, k : k + 1], q, stretch[None])
        expected[..., k], distances[..., k] = logsumexp(own, axis=2), formula.softmax(own) @ stretch
    weights = 1 / (logs.variance + variety * errors[:, None] ** 2)
    shares = weights / (weights.sum(axis=2, keepdims=True) + TINY)
    residuals = logs.value - expected
    residuals -= np.sum(shares * residuals, axis=2, keepdims=True)

    units = np.append(np.full(x.shape[2], 1 / root), 1)
    keys, queries = (_basis(a) for a in (scoring.left, (scoring.right * units).swapaxes(1, 2)))
    a = ((weights * residuals * distances) @ x).swapaxes(0, 1) @ keys * root
    z = np.append(root * q, np.ones((len(q), 1)), axis=1) @ queries
    weight = variety * np.sum(distances**2 * weights * (1 - shares), axis=(0, 2))
    return _Sums(a.swapaxes(1, 2) @ z, np.vecdot(np.vecdot(a, a), np.vecdot(z, z)), weight)


def _basis(factors: np.ndarray) -> np.ndarray:
    """Orthonormal columns for each head's factor, and zeros beyond its rank."""
    left, strengths, _ = np.linalg.svd(factors, full_matrices=False)
    return left * (strengths > np.finfo(np.float32).eps * strengths[:, :1])[:, None]
