"""Queries for a student: tokens that it expects every head to weigh evenly."""

import math
from typing import NamedTuple

import numpy as np

from jax_extract.methods.stages.algebra import chunks, tilted, with_one
from jax_extract.methods.stages.rough.student import Lesson, Student
from jax_extract.methods.stages.steering import Target
from jax_extract.methods.stages.weights import Reader, places_at
from jax_extract.numerics.arithmetic import joined

# Tokens stay so near one another that the worst head's error spreads their scores by this much.
# With more, one token would take all the weight. With less, the noise would grow for every head.
_MOST_SURPRISE = 1.0
_MOST_ROTARY_SURPRISE = 3.0  # Where cores differ, what near tokens share acts as noise too.
# Of the steered scores. It shows the size of a head, and costs an eighth of the rest.
_SPREAD = 0.35
_STEP = 0.2  # Of steering: one head's score can then use 70% of a token.


class Teacher(NamedTuple):
    """Asks queries with a token at each of some distances.

    Attributes:
        value_errors: The relative error of each value map that the reader has.
        own: K, the core at the distance 0 and Q, by which q scores itself. By default the student's
            nearest core stands in.
    """

    reader: Reader
    value_errors: np.ndarray
    distances: np.ndarray
    own: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None

    def lesson(self, student: Student, count: int) -> Lesson:
        """Asks `count` queries that suit the student."""
        self.reader.sphere.view.require(count)
        parts = chunks(count, len(self.distances) * student.keys[..., 0].size // 4)
        return joined([self._ask(student, part.stop - part.start) for part in parts])

    def _ask(self, student: Student, count: int) -> Lesson:
        reader, value_errors, distances, own = self
        sphere = reader.sphere
        root = len(sphere.basis) ** 0.5
        q = sphere.draw(count)
        features = with_one(root * q)
        z = features @ student.queries
        from_queries = z[:, None] @ student.cores.mT  # [heads, #distances, batch, rank].
        flat = from_queries.reshape(len(z), -1, z.shape[2]).astype(np.float32)
        vectors = (flat @ student.keys.mT.astype(np.float32)).reshape(*from_queries.shape[:3], -1)
        vectors = vectors.transpose(2, 1, 0, 3)

        # Each token is lifted to the level of all the copies of q, unless those are shunned.
        keys, core, queries = own or (student.keys, student.cores[:, 0], student.queries)
        own_scores = np.vecdot(features @ keys, features @ queries @ core.mT).T
        copies = distances.max() + 1 - len(distances)
        level = np.maximum(own_scores + math.log(copies), 0)
        wanted = level[:, None] - vectors[..., -1] - (student.constants - student.constants[0])
        surprise = _MOST_ROTARY_SURPRISE if student.cores.shape[1] > 1 else _MOST_SURPRISE
        sine = min(surprise / student.errors.max(), 1)
        x = tilted(q[:, None], sphere.draw(count, len(distances)), sine)
        x = Target(np.float32(root) * vectors[..., :-1], wanted).steer(x, _SPREAD, _STEP)

        weights, variances = reader.weights(x, q, places_at(distances[None]))
        # The black box rounds each whole score, and these are lifted.
        rounding = np.hypot(reader.rounding, float(sphere.view.box.epsilon) * level / 2)
        variances = variances + (weights * rounding[..., None]) ** 2
        # An error within a head's own values leaves no misfit, so the reader does not see it.
        lengths = weights.sum(axis=2, keepdims=True) ** 2 + np.sum(
            weights**2, axis=2, keepdims=True
        )
        variances += lengths * (value_errors**2 / reader.ranks)[:, None]
        arrays = with_one(root * x), features, weights.mT, variances.mT
        return Lesson(*(each.astype(np.float32) for each in arrays))
