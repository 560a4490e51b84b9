"""The part of the scores that does not depend on x: a bias by distance, and the key bias.

Tokens are scattered over long sequences, and what the scores so far leave of their log weights is
fitted. Tokens that a bias hides are steered into sight, and asked again.
"""

import math

import numpy as np

from jax_extract.common.status import Failure, Status
from jax_extract.methods.stages.algebra import chunks, tilted
from jax_extract.methods.stages.design import Design
from jax_extract.methods.stages.effort import RETRIES, goal_for
from jax_extract.methods.stages.factors import Scores
from jax_extract.methods.stages.positions.bias_fit import BiasEquations, BiasSamples
from jax_extract.methods.stages.steering import BOLD, Target
from jax_extract.methods.stages.weights import places_at
from jax_extract.model.positions import Positions
from jax_extract.numerics.arithmetic import joined
from jax_extract.numerics.significance import MISFIT_BOUND, NOISE_BOUND

_SAMPLES_AN_UNKNOWN = 3  # In the first round, which is all that a layer without biases needs.
_SPOT_CHECKS = 8  # They stand in for the entries of a table, until the samples call for one.
_ROUNDS = 6  # Each shows the tokens that the last could not see. T5's steepest heads take four.
_MOST_GUESS = 3.0  # A token whose bias is uncertain is raised this much more, and hides no other.
_MOST_STEERED = 0.9  # The share of a token that may go to its score. The rest keeps tokens apart.


def read_biases(design: Design, scores: Scores) -> Scores:
    """Returns the scores with the biases that they lacked or had only roughly."""
    sphere = design.sphere
    heads, _, rank = scores.keys.shape
    queries_an_unknown = _SAMPLES_AN_UNKNOWN / (design.tokens - 1)
    for_a_table = math.ceil(queries_an_unknown * (scores.length + rank))
    count = for_a_table
    steer = scores.positions.table.any() or scores.positions.slope.any()
    if not sphere.sampling.every_distance:  # So few samples must all be in sight.
        count = math.ceil(queries_an_unknown * (_SPOT_CHECKS + rank * scores.angles.any()))
        steer = True
    # The other errors would hide whatever was gained beyond this.
    goal = max(goal_for(sphere), np.max(scores.errors / scores.sizes) / 2)
    equations = BiasEquations.prior(scores)
    positions = scores.positions
    by_distance = np.zeros((heads, scores.length))
    asked = 0
    for done in range(_ROUNDS):
        guesses = np.minimum(by_distance, _MOST_GUESS) if steer or done else None
        samples = _ask(design, scores.but(positions=positions), count, guesses)
        equations = equations.plus(samples)
        positions, by_distance, excess = equations.solve(sphere.rng)
        sizes = np.maximum(scores.sizes[:, None], abs(positions.bias(np.arange(scores.length))))
        errors = np.max(by_distance / sizes, axis=1)
        asked += len(samples.q)
        count = max(asked if done < RETRIES else count, for_a_table * positions.table.any())
        if errors.max() <= goal or count > sphere.affordable:
            break
    # These queries are fresh, and go everywhere, so they also test the errors claimed so far.
    missed = np.maximum(excess, 1) * scores.errors / scores.sizes
    if np.any((excess > MISFIT_BOUND) & (missed > sphere.problem.tolerance)):
        raise Failure(
            Status.NOT_ATTENTION,
            "The heads were found on short sequences, but no bias by distance explains their "
            f"weights on long ones, which miss by {excess.max():.2g} times their noise. The "
            "black box treats long sequences differently, as top-k or sparse attention does. Give "
            "the Oracle a small max_length to recover it for short ones.",
        )
    return scores.but(positions=positions, errors=scores.sizes * np.hypot(errors, missed))


def _ask(design: Design, scores: Scores, count: int, guesses: np.ndarray | None) -> BiasSamples:
    """Asks mostly long sequences. Short ones, with no copy of q, tie in the distance 0.

    If there are `guesses` at the error of each head's bias by distance, the tokens are steered.
    """
    sphere = design.sphere
    heads, _, rank = scores.keys.shape
    unbiased = scores.but(positions=Positions(scores.angles).filled(heads, rank))
    shortest = design.tokens + 1
    middle = max(math.isqrt(scores.length * design.tokens), shortest)
    parts = []
    for length in sorted({shortest, middle, scores.length}):
        share = count if length == scores.length else math.ceil(count / 4)
        scattered = _scattered(sphere.rng, share, design.tokens, length)
        for part in chunks(share, length * heads * rank):
            distances = scattered[part]
            q = sphere.draw(len(distances))
            x = tilted(q[:, None], sphere.draw(*distances.shape), design.sine)
            if guesses is not None:
                # With no copies it is q itself that may be out of sight, so the others go down.
                extra = guesses if length > shortest else -guesses
                x = _in_sight(scores, q, distances, length, extra).steer(x, step=BOLD)
            weights = design.reader.weights(x, q, places_at(distances, length))
            value, variance = design.reader.logs(weights)
            variance[variance > NOISE_BOUND**-2] = np.inf  # Most far weights may be only noise.
            if length > shortest:  # The copies of q lie at many distances.
                variance[..., -1] = np.inf
            distances = np.pad(distances, ((0, 0), (0, 1)))
            value -= unbiased.at(np.append(x, q[:, None], axis=1), q, distances)
            parts.append(BiasSamples(q, distances, value, variance + scores.errors[:, None] ** 2))
    return joined(parts)


def _in_sight(
    scores: Scores, q: np.ndarray, distances: np.ndarray, length: int, extra: np.ndarray
) -> Target:
    """Returns a target at which each query's tokens get even weights in one head, plus `extra`."""
    rows = np.arange(len(q))
    heads = rows % len(extra)
    vectors, wanted = (a[rows, 0, :, heads] for a in Target.even(scores, q, distances, length))
    wanted = wanted - math.log(distances.shape[1]) + extra[heads[:, None], distances]
    limit = _MOST_STEERED * np.linalg.norm(vectors, axis=2)
    return Target(vectors[:, :, None], wanted.clip(-limit, limit)[..., None])


def _scattered(rng: np.random.Generator, count: int, tokens: int, length: int) -> np.ndarray:
    """Returns rows of different distances, which cover those from 1 to `length` − 1 evenly."""
    every = np.tile(np.arange(1, length), (count * tokens // (length - 1) + 1, 1))
    rows = np.sort(rng.permuted(every, axis=1).ravel()[: count * tokens].reshape(count, tokens))
    # Any that coincide are moved apart.
    steps = np.arange(tokens)
    return np.minimum(np.maximum.accumulate(rows - steps, axis=1), length - tokens) + steps
