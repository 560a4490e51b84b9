"""Better angles and slow pairs, from tokens that are spread over long sequences.

A reading at near distances leaves an error that grows with the distance. That is an error in the
rotation's generator, which has only rank² entries, and the scores are linear in a small change of
it. So with K and Q held fixed, one regression gives that change, and the key bias with it.
"""

from typing import NamedTuple

import numpy as np

from jax_extract.methods.stages.algebra import shares
from jax_extract.methods.stages.factors import Scores
from jax_extract.methods.stages.positions.far_regression import Linearised, linearised, solved
from jax_extract.methods.stages.positions.far_samples import FarSamples
from jax_extract.methods.stages.positions.generator import with_change
from jax_extract.methods.stages.positions.rotation_fit import Rotation
from jax_extract.methods.stages.steering import variety
from jax_extract.numerics.significance import Z_USUAL

_ITERATIONS = 100  # Of conjugate gradients, for the whole generator and no key bias.
_FEW = 30  # The same, where only the angles may change.


class FarFit(NamedTuple):
    """Scores whose far errors are those that more samples would lessen, and what else is left."""

    scores: Scores
    unexplained: np.ndarray


def fit_far(
    scores: Scores, samples: FarSamples, goal: np.ndarray, is_done: np.ndarray | np.bool = np.False_
) -> FarFit:
    """Fits the rotation and the key bias of each head that is not done, and may miss its goal."""
    objective, doubt = linearised(scores, samples, may_mix=True)
    # Where K and Q err far more than the rotation does, a fit would only copy their errors into it.
    chosen = (2 * doubt > np.maximum(scores.errors, goal)) & ~is_done
    is_magnified = scores.has_large_key_bias & ~is_done
    scores = _with_better_generator(scores, samples, objective, doubt, chosen)
    # A true rotation cannot take up all of a free change. The angles and key bias make up for some.
    return _with_better_angles(scores, samples, chosen | is_magnified)


def _with_better_generator(
    scores: Scores,
    samples: FarSamples,
    objective: Linearised,
    doubt: np.ndarray,
    chosen: np.ndarray,
) -> Scores:
    """Returns the scores after a free change of the chosen heads' generators."""
    point, costs = solved(objective, scores, chosen * _ITERATIONS)

    # What the samples tell of each entry, less what fitting so many entries wastes.
    weights = np.asarray(objective.weights)
    freedom = _freedom(weights)
    unknowns = np.maximum(scores.ranks, 1) ** 2
    spare = np.maximum(1 - unknowns / (freedom + 1), Z_USUAL**-2)
    excess = np.maximum(costs / (spare * freedom + 1), Z_USUAL**-2)
    varieties = np.array([variety(each) for each in samples.x])[:, None, None]
    leverage = objective.leverage(scores.length)
    told = np.sum(leverage * (1 - shares(weights, 2)) * varieties, axis=(1, 2, 3))
    errors = (spare * told / excess / unknowns + doubt**-2.0) ** -0.5

    of_generator, of_bias, of_queries = objective.changes(point)
    scores = scores.but(queries=scores.queries + of_queries)
    # The change also copies some of the errors of K and Q, however many samples there are.
    scores = _with_new_pairs(scores, of_generator, of_bias, np.hypot(errors, scores.errors), chosen)
    return scores.but(far_errors=np.where(chosen, errors, scores.far_errors))


def _with_better_angles(scores: Scores, samples: FarSamples, chosen: np.ndarray) -> FarFit:
    """Fits the chosen heads with their pairs kept apart, so that only their angles change."""
    objective, doubt = linearised(scores, samples, may_mix=False)
    point, costs = solved(objective, scores, chosen * _FEW)
    of_generator, of_bias, of_queries = objective.changes(point)
    angles = scores.angles + np.linalg.diagonal(of_generator[:, 1::2, 0::2])
    positions = scores.positions.but(angles=angles, key_bias=scores.positions.key_bias + of_bias)

    # Misfit beyond the known errors is error too, and shows most at the far end.
    felt = objective.leverage(scores.length).sum(axis=(1, 2, 3))
    freedom = _freedom(np.asarray(objective.weights))
    unexplained = np.maximum(costs - freedom, 0) / (felt + doubt**-2.0)
    better = scores.but(queries=scores.queries + of_queries, positions=positions)
    return FarFit(better, unexplained**0.5)


def _freedom(weights: np.ndarray) -> np.ndarray:
    """Returns the number of each head's scores that were seen, less one for each query."""
    return np.maximum(np.count_nonzero(weights, axis=2) - 1, 0).sum(axis=(1, 2))


def _with_new_pairs(
    scores: Scores,
    of_generator: np.ndarray,
    of_bias: np.ndarray,
    errors: np.ndarray,
    chosen: np.ndarray,
) -> Scores:
    """Returns the scores after these changes, whose errors at the far end are given."""
    arrays = scores.keys, scores.queries, scores.angles, scores.positions.key_bias
    keys, queries, angles, key_bias = map(np.copy, arrays)
    for h in np.flatnonzero(chosen & (scores.ranks > 0)):
        head = Rotation(keys[h] / scores.dimensions**0.5, queries[h], angles[h])
        left, right, own = with_change(head, of_generator[h], scores.length, errors[h])
        keys[h] = queries[h] = angles[h] = key_bias[h] = 0
        angles[h, : len(own)] = own
        used = np.s_[: 2 * len(own)]
        keys[h, :, used] = scores.keys[h] @ left
        queries[h, :, used] = scores.queries[h] @ right
        key_bias[h, used] = (scores.positions.key_bias[h] + of_bias[h]) @ left
    key_bias *= (angles != 0).repeat(2, axis=1)  # It cancels in still pairs.
    positions = scores.positions.but(angles=angles, key_bias=key_bias)
    return scores.but(keys=keys, queries=queries, positions=positions)
