"""Queries for a student: tokens that it expects every head to weigh evenly."""

import math

import numpy as np

from jax_extract.methods.stages.algebra import chunks, tilted, with_one
from jax_extract.methods.stages.rough.student import Lesson, Student
from jax_extract.methods.stages.steering import SPREAD, Target
from jax_extract.methods.stages.weights import Reader, places_at
from jax_extract.numerics.arithmetic import joined

# Tokens stay so near one another that the worst head's error spreads their scores by this much.
# With more, one token would take all the weight. With less, the noise would grow for every head.
_MOST_SURPRISE = 1.0
_STEP = 0.2  # Of steering: one head's score can then use 70% of a token.


def ask_lesson(
    reader: Reader, student: Student, own: np.ndarray, distances: np.ndarray, count: int
) -> Lesson:
    """Asks `count` queries, each with a token at every one of these distances.

    Args:
        own: Each head's core at the distance 0, by which q scores itself.
    """
    reader.sphere.view.require(count)
    entries = len(distances) * student.keys[..., 0].size
    parts = chunks(count, entries // 4)
    return joined([_ask(reader, student, own, distances, p.stop - p.start) for p in parts])


def _ask(
    reader: Reader, student: Student, own: np.ndarray, distances: np.ndarray, count: int
) -> Lesson:
    sphere = reader.sphere
    root = len(sphere.basis) ** 0.5
    q = sphere.draw(count)
    features = with_one(root * q)
    z = features @ student.queries
    from_queries = z[:, None] @ student.cores.mT  # [heads, #distances, batch, rank].
    flat = from_queries.reshape(len(z), -1, z.shape[2]).astype(np.float32)
    vectors = (flat @ student.keys.mT.astype(np.float32)).reshape(*from_queries.shape[:3], -1)
    vectors = vectors.transpose(2, 1, 0, 3)

    # The tokens are lifted to the level of all the copies of q, unless those are shunned anyway.
    own_scores = np.vecdot(features @ student.keys, z @ own.mT).T
    copies = distances.max() + 1 - len(distances)
    level = np.maximum(own_scores + math.log(copies), 0)
    wanted = level[:, None] - vectors[..., -1] - (student.constants - student.constants[0])
    sine = min(_MOST_SURPRISE / student.errors.max(), 1)
    x = tilted(q[:, None], sphere.draw(count, len(distances)), sine)
    x = Target(np.float32(root) * vectors[..., :-1], wanted).steer(x, SPREAD, _STEP)

    weights, variances = reader.weights(x, q, places_at(distances[None]))
    variances = variances + (weights * reader.rounding[:, None]) ** 2
    arrays = with_one(root * x), features, weights.mT, variances.mT
    return Lesson(*(each.astype(np.float32) for each in arrays))
