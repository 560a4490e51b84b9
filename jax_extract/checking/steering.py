"""Pairs [x, q] of natural size, turned so that they show much of one head."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import expit

from jax_extract.model import formula
from jax_extract.model.attention import Attention
from jax_extract.model.formula import Factored
from jax_extract.model.norm import Norm
from jax_extract.model.positions import turned
from jax_extract.numerics.arithmetic import norms, rms
from jax_extract.numerics.significance import TINY

NATURAL = Norm("rms", 1e-300)
"""Gives a token entries of RMS 1, and leaves a zero as it is."""

_SHARES = (0.2, -0.3), (0.8, 0.4)
"""The least and the most of the squares of x and q that go along a head's values; under 0 is 0.
What a pair tells of a head with random weights peaks at a third of each, at 0.3·width times a
random pair's. A head that matches like with like is better asked with q left alone."""

_SCORES = (0.5, 3.0)
"""The RMS scores that tries are drawn in to. Gates are steepest at 0, but only their bend parts
soft heads, and the turn costs some of the step."""

_TRIES = 3
"""More would make the pairs so alike that some errors of the model went unseen."""

_NUDGE = 0.05
"""The share by which entries are moved to change their rounding: several steps of bfloat16."""

_PUSHES = 4
"""Newton steps towards the wanted scores. Each is undone a little by the return to natural size."""


def nudged(X: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sequences close to X. Rounding and noise differ between those, and errors do not."""
    return X * rng.uniform(1 - _NUDGE, 1, X.shape)


def pair_scores(model: Attention, X: np.ndarray) -> Float[np.ndarray, "pairs heads"]:
    return formula.scores(model.score_factors, model.normalised(X), model.positions)[..., 0]


def pair_steps(model: Attention, X: np.ndarray) -> Float[np.ndarray, "pairs width"]:
    """x − q, as the heads see it."""
    return -np.diff(model.normalised(X), axis=1)[:, 0]


class Telling(NamedTuple):
    """Pairs that each show much of one head's scores.

    Attributes:
        scores: The owner's.
        along: The derivative of the answer in that score.
        random: The share of u and of q that was left to chance, as a factor on an error in W.
    """

    X: Float[np.ndarray, "pairs 2 width"]
    scores: Float[np.ndarray, " pairs"]
    along: Float[np.ndarray, "pairs outputs"]
    random: Float[np.ndarray, " pairs"]


def telling_pairs(
    model: Attention, size: float, owners: Int[np.ndarray, " pairs"], rng: np.random.Generator
) -> Telling:
    """With entries of RMS `size`. Each is the best of a few tries."""
    tries = [_tried(model, size, owners, rng) for _ in range(_TRIES)]
    best = np.argmax([norms(each.along) * each.random for each in tries], axis=0)
    return Telling(
        *(np.array(each)[best, np.arange(len(best))] for each in zip(*tries, strict=True))
    )


def derivatives(
    model: Attention, X: np.ndarray, owners: Int[np.ndarray, " pairs"], lift: float = 0.0
) -> tuple[Float[np.ndarray, " pairs"], Float[np.ndarray, "pairs outputs"]]:
    """Each owner's score less `lift`, and the derivative of the answer in it."""
    scores = pair_scores(model, X)[np.arange(len(X)), owners] - lift
    steps = pair_steps(model, X) * (expit(scores) * expit(-scores))[:, None]
    return scores, _by_owner(steps, np.atleast_3d(model.v), owners)


def _tried(model: Attention, size: float, owners: np.ndarray, rng: np.random.Generator) -> Telling:
    """x and q move apart in a direction that the owner's values amplify, and then x is turned to
    draw in scores that are too large. How much of each helps varies, so it is drawn."""
    values, count = np.atleast_3d(model.v), len(owners)
    directions = _by_owner(rng.standard_normal((count, values.shape[2])), values.mT, owners)
    shares = np.maximum(rng.uniform(*_SHARES, (count, 2)), 0)[..., None]
    apart = NATURAL(directions)[:, None] * np.array([[1], [-1]])
    X = NATURAL(rng.standard_normal((count, 2, model.width)))
    X = size * NATURAL((1 - shares) ** 0.5 * X + shares**0.5 * apart)
    scores = pair_scores(model, X)
    drawn_in = np.minimum(
        1, rng.uniform(*_SCORES, (count, 1)) / (np.sqrt(np.mean(scores**2, 0)) + TINY)
    )
    X = pushed(model, X, scores * drawn_in, np.ones((1, model.heads), dtype=bool), steps=1)
    random = np.sqrt((1 - shares.mean(axis=(1, 2))) * (1 - shares[:, 1, 0]))
    return Telling(X, *derivatives(model, X, owners), random)


def _by_owner(rows: np.ndarray, matrices: np.ndarray, owners: np.ndarray) -> np.ndarray:
    found = np.empty((len(rows), matrices.shape[2]))
    for head, matrix in enumerate(matrices):
        found[owners == head] = rows[owners == head] @ matrix
    return found


def pushed(
    model: Attention,
    X: np.ndarray,
    wanted: np.ndarray,
    which: Bool[np.ndarray, "#pairs heads"],
    steps: int = _PUSHES,
) -> Float[np.ndarray, "pairs 2 width"]:
    """The pairs, with x turned until the marked heads score it about as wanted."""
    (keys, queries), positions, size = model.score_factors, model.positions, rms(X)
    for _ in range(steps):
        seen = model.normalised(X)
        z = formula.score_vectors(Factored(None, queries), seen[:, 1])
        z = (
            turned(z, positions.angles) if positions and positions.angles is not None else z
        ).swapaxes(0, 1)
        b = (z if keys is None else z @ keys.swapaxes(1, 2)).swapaxes(0, 1) * rms(seen) / size
        b, lacking = b * which[..., None], wanted - pair_scores(model, X)
        # A head that needs a step longer than a token must not use up the others'.
        damping = np.eye(model.heads) * (1 + lacking[..., None] ** 2) / (size**2 * model.width)
        pull = np.linalg.solve(b @ b.swapaxes(1, 2) + damping, lacking[..., None])
        X = np.stack([size * NATURAL(X[:, 0] + (pull * b).sum(axis=1)), X[:, 1]], axis=1)
    return X
