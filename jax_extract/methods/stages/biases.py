"""The part of the scores that does not depend on x: a bias by distance, and the key bias.

Tokens are scattered over long sequences, and what the scores so far leave of their log weights is
fitted. Tokens that a bias hides are lifted into sight, and asked again.
"""

import math

import numpy as np
from scipy.special import logsumexp

from jax_extract.common.status import Failure, Status
from jax_extract.methods.stages.belief import Scores
from jax_extract.methods.stages.bias_fit import Biases, Reduced, Samples, fit_biases
from jax_extract.methods.stages.effort import goal_for
from jax_extract.methods.stages.packing import Packing
from jax_extract.methods.stages.sphere import blocks, tilted, unit
from jax_extract.model import formula
from jax_extract.model.formula import Factored
from jax_extract.model.positions import Positions, turned
from jax_extract.numerics.arithmetic import joined
from jax_extract.numerics.significance import MISFIT_BOUND, NOISE_BOUND, TINY

_SAMPLES_AN_UNKNOWN = 3
"""In the first round, which is all that a layer without biases needs."""

_SPOT_CHECKS = 8
"""Stand in for the entries of a table, until the samples call for one."""

_ROUNDS = 6
"""Each lifts the tokens that the last could not see. T5's steepest heads take four."""

_MOST_GUESS = 3.0
"""A token whose bias is in doubt is moved this much further, and still leaves others in sight."""

_MOST_PUSH = 0.9
"""The share of a token that may go to lifting its score. The rest keeps the slots apart."""


def read_biases(packing: Packing, scores: Scores) -> Scores:
    """With the biases that they lacked, or had only roughly, and with their errors."""
    scoring, known, sizes, doubts, reach = scores
    sphere, (heads, rank, _) = packing.reader.sphere, scoring.right.shape
    found, hiding = Biases(known, np.zeros((heads, reach))), known.table.any() or known.slope.any()
    fewest = _SPOT_CHECKS + rank * known.angles.any()
    count, full = (
        -(-_SAMPLES_AN_UNKNOWN * n // (packing.slots - 1)) for n in (fewest, reach + rank)
    )
    count, hiding = (full, hiding) if sphere.plan.tables else (count, True)
    samples, asked = Reduced.prior(heads, rank, reach), 0
    # The other errors would hide whatever was gained beyond this.
    goal = max(goal_for(sphere.problem), np.max(doubts / sizes) / 2)
    for done in range(_ROUNDS):
        fresh = _ask(packing, scoring, found, doubts, count, lift=hiding or done > 0)
        samples, asked = samples.plus(fresh, known.angles), asked + len(fresh.z)
        found = fit_biases(samples, scoring, found, doubts, sphere)
        yardsticks = np.maximum(sizes[:, None], abs(found.positions.bias(np.arange(reach))))
        errors = np.max(found.errors / yardsticks, axis=1)
        count = max(asked if done < 3 else count, full * found.positions.table.any())
        if errors.max() <= goal or count > sphere.view.remaining / 2:
            break
    # These queries are fresh, and go everywhere, so they also test the errors claimed so far.
    missed = np.maximum(found.excess, 1) * doubts / sizes
    if np.any((found.excess > MISFIT_BOUND) & (missed > sphere.problem.tolerance)):
        raise Failure(
            Status.NOT_ATTENTION,
            "The heads were found on short sequences, but no bias by distance explains their "
            f"weights on long ones, which miss by {found.excess.max():.2g} times their noise. The "
            "black box treats long sequences differently, as top-k or sparse attention does. Give "
            "the Oracle a small max_length to recover it for short ones.",
        )
    return scores._replace(positions=found.positions, errors=sizes * np.hypot(errors, missed))


def _ask(
    packing: Packing, scoring: Factored, known: Biases, errors: np.ndarray, count: int, lift: bool
) -> Samples:
    """Mostly long sequences, with their slots scattered. Short ones tie in the distance 0."""
    sphere, slots, reach = packing.reader.sphere, packing.slots, known.reach
    unbiased = Positions().filled(*scoring.right.shape[:2]).but(angles=known.positions.angles)
    lengths, parts = sorted({slots + 1, max(math.isqrt(reach * slots), slots + 1), reach}), []
    for length in lengths:
        share = count if length == reach else -(-count // 4)
        every = np.tile(np.arange(1, length), (share * slots // (length - 1) + 1, 1))
        turns = sphere.rng.permuted(every, axis=1)
        scattered = _without_repeats(turns.ravel()[: share * slots].reshape(share, slots), length)
        for part in blocks(share, length * scoring.right[..., 0].size):
            distances = scattered[part]
            q = sphere.draw(len(distances))
            z = formula.score_vectors(Factored(None, scoring.right), q)
            x = tilted(q[:, None], sphere.draw(*distances.shape), packing.sine)
            x = _lifted(scoring, known, x, q, distances, length) if lift else x
            value, variance = packing.reader.logs(x, q, distances, length)
            variance[variance > NOISE_BOUND**-2] = (
                np.inf
            )  # Most far weights may be nothing but noise.
            variance[..., -1] += 0 if length == slots + 1 else np.inf
            x, distances = np.append(x, q[:, None], axis=1), np.pad(distances, ((0, 0), (0, 1)))
            value -= formula.scores_at(scoring, unbiased, x, q, distances)
            parts.append(Samples(z, distances, value, variance + errors[:, None] ** 2))
    return joined(parts)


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
    lifted, heads, every = x.copy(), len(scoring.right), np.arange(length)[None]
    for h in range(min(heads, len(q))):
        at, positions = np.s_[h::heads], known.positions.of_heads([h])
        head = Factored(scoring.left[h : h + 1], scoring.right[h : h + 1])
        rivals = formula.scores_at(head, positions, q[at, None], q[at], every)[:, 0]
        np.put_along_axis(rivals, distances[at], -np.inf, axis=1)
        level = logsumexp(rivals, axis=1, keepdims=True) - math.log(x.shape[1])
        scores = formula.scores_at(head, positions, x[at], q[at], distances[at])[:, 0]
        z = formula.score_vectors(Factored(None, head.right), q[at])
        vectors = turned(z, distances[at, :, None] * positions.angles) @ head.left[0].T
        sizes = np.linalg.norm(vectors, axis=2) + TINY
        # With no copies it is q itself that may be out of sight, so the others go down.
        guess = np.minimum(known.errors[h, distances[at]], _MOST_GUESS)
        lacking = level - scores + (guess if length > x.shape[1] + 1 else -guess)
        push = (np.clip(lacking, -_MOST_PUSH * sizes, _MOST_PUSH * sizes) / sizes)[..., None]
        lifted[at] = unit(np.sqrt(1 - push**2) * x[at] + push * vectors / sizes[..., None])
    return lifted
