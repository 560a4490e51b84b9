"""Pairs [x, q] of natural size, turned so that they show much of one head, their *owner*.

With u = x − q and the gate g of its score u·b(q), a head adds g·(u·v) to the answer. So the answer
depends most on that score where u lies along v, and the score is near 0.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import expit

from jax_extract.model import formula
from jax_extract.model.attention import Attention
from jax_extract.model.norm import Norm
from jax_extract.model.positions import turned
from jax_extract.numerics.arithmetic import norms, rms, row_rms
from jax_extract.numerics.significance import TINY
from jax_extract.survey.problem import Problem

NATURAL = Norm("rms", 0.0)  # Gives a token entries of RMS 1, and leaves a zero as it is.

# The share of each token's square that goes along a head's values is drawn from a range. A third is
# best for random weights. A head that matches like with like wants q left alone, as a draw under 0
# leaves it.
_LEAST_SHARES = (0.2, -0.3)  # Of x and of q.
_MOST_SHARES = (0.8, 0.4)  # Likewise.
# The range of RMS scores that pairs are drawn in to. Gates are steepest at 0, but only their bend
# parts soft heads, and the turn costs some of the step.
_SCORE_RANGE = (0.5, 3.0)
_TRIES = 3  # More would make the pairs so alike that some errors of the model went unseen.
_NUDGE = 0.05  # Moving entries by this share changes their rounding, even in bfloat16.
_NEWTON_STEPS = 4  # Each is undone a little by the return to natural size.


class SteeredPairs(NamedTuple):
    """Pairs that each show much of one head's scores.

    Attributes:
        scores: The owner's score of x.
        along: The derivative of the answer in that score.
        random: The share of u and of q that was left to chance, as a factor on an error in W.
    """

    X: Float[np.ndarray, "pairs 2 width"]
    scores: Float[np.ndarray, " pairs"]
    along: Float[np.ndarray, "pairs outputs"]
    random: Float[np.ndarray, " pairs"]


def token_size(problem: Problem) -> float:
    """Returns the RMS entry of every token. It stays legal when it is rounded."""
    view = problem.view
    return min(problem.survey.scale, view.domain.room * (1 - float(view.box.epsilon)))


def random_pairs(problem: Problem, count: int) -> Float[np.ndarray, "count 2 width"]:
    """Returns pairs of independent tokens, without asking them."""
    X = problem.rng.standard_normal((count, 2, problem.width))
    return token_size(problem) * NATURAL(X)


def nudged(X: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns sequences close to X. Their rounding and noise differ, but not a model's errors."""
    return X * rng.uniform(1 - _NUDGE, 1, X.shape)


def pair_scores(model: Attention, X: np.ndarray) -> Float[np.ndarray, "pairs heads"]:
    """Returns each head's score of x, less that of q."""
    return formula.scores(model.score_factors, model.normalised(X), model.positions)[..., 0]


def pair_steps(model: Attention, X: np.ndarray) -> Float[np.ndarray, "pairs width"]:
    """Returns x − q, as the heads see it."""
    return -np.diff(model.normalised(X), axis=1)[:, 0]


def steered_pairs(
    model: Attention, size: float, owners: Int[np.ndarray, " pairs"], rng: np.random.Generator
) -> SteeredPairs:
    """Returns one pair for each owner, with entries of RMS `size`. Each is the best of a few."""
    tries = [_candidates(model, size, owners, rng) for _ in range(_TRIES)]
    best = np.argmax([norms(each.along) * each.random for each in tries], axis=0)
    fields = zip(*tries, strict=True)
    return SteeredPairs(*(np.array(each)[best, np.arange(len(best))] for each in fields))


def derivatives(
    model: Attention, X: np.ndarray, owners: Int[np.ndarray, " pairs"], lift: float = 0.0
) -> tuple[Float[np.ndarray, " pairs"], Float[np.ndarray, "pairs outputs"]]:
    """Returns each owner's score less `lift`, and the derivative of the answer in it."""
    scores = pair_scores(model, X)[np.arange(len(X)), owners] - lift
    steps = pair_steps(model, X) * (expit(scores) * expit(-scores))[:, None]
    left, right = model.value_factors
    return scores, _by_owner(_by_owner(steps, left, owners), right, owners)


def with_scores(
    model: Attention, X: np.ndarray, wanted: Any, which: Any = True, steps: int = _NEWTON_STEPS
) -> Float[np.ndarray, "pairs 2 width"]:
    """Returns the pairs with x turned until the heads score it about as wanted.

    Args:
        wanted: The scores, broadcast to [pairs, heads].
        which: The heads whose scores matter, as a mask that is broadcast likewise.
    """
    keys, queries = model.score_factors
    size = rms(X)
    for _ in range(steps):
        seen = model.normalised(X)
        z = formula.score_vectors(formula.Factored(None, queries), seen[:, 1])
        if model.positions and model.positions.angles is not None:
            z = turned(z, model.positions.angles)
        b = z if keys is None else (z.swapaxes(0, 1) @ keys.mT).swapaxes(0, 1)
        gradients = b * rms(seen) / size * np.expand_dims(which, -1)
        lacking = (wanted - pair_scores(model, X))[..., None]
        # A head that needs a step longer than a token must not use up the others'.
        damping = np.eye(model.heads) * (1 + lacking**2) / (size**2 * model.width)
        step = np.linalg.solve(gradients @ gradients.mT + damping, lacking) * gradients
        X = np.stack([size * NATURAL(X[:, 0] + step.sum(axis=1)), X[:, 1]], axis=1)
    return X


def _candidates(
    model: Attention, size: float, owners: np.ndarray, rng: np.random.Generator
) -> SteeredPairs:
    """Moves x and q apart along the owner's values, and then turns x to draw in large scores.

    How much of each helps varies from head to head, so it is drawn at random.
    """
    left, right = model.value_factors
    count = len(owners)
    directions = _by_owner(rng.standard_normal((count, right.shape[2])), right.mT, owners)
    directions = _by_owner(directions, None if left is None else left.mT, owners)
    shares = np.maximum(rng.uniform(_LEAST_SHARES, _MOST_SHARES, (count, 2)), 0)[..., None]
    apart = NATURAL(directions)[:, None] * np.array([[1], [-1]])
    X = NATURAL(rng.standard_normal((count, 2, model.width)))
    X = size * NATURAL((1 - shares) ** 0.5 * X + shares**0.5 * apart)
    scores = pair_scores(model, X)
    shrinking = rng.uniform(*_SCORE_RANGE, (count, 1)) / (row_rms(scores.T) + TINY)
    X = with_scores(model, X, scores * np.minimum(1, shrinking), steps=1)
    random = np.sqrt((1 - shares.mean(axis=(1, 2))) * (1 - shares[:, 1, 0]))
    return SteeredPairs(X, *derivatives(model, X, owners), random)


def _by_owner(rows: np.ndarray, matrices: np.ndarray | None, owners: np.ndarray) -> np.ndarray:
    """Multiplies each row by its owner's matrix. None stands for the identity."""
    if matrices is None:
        return rows
    found = np.empty((len(rows), matrices.shape[2]))
    for head, matrix in enumerate(matrices):
        found[owners == head] = rows[owners == head] @ matrix
    return found
