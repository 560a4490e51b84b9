"""The sequences that measure a model's accuracy.

An error in a head's W shows only while the head is soft, and not uniform. So each head gets probes
at its own size of token. A few more are saturated, and show v free of W.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jax_extract.checking import frames
from jax_extract.model import formula
from jax_extract.model.attention import Attention
from jax_extract.model.canonical import in_floats
from jax_extract.model.estimate import Estimate
from jax_extract.model.norm import SMALLEST_SQUARE, Norm
from jax_extract.numerics.arithmetic import norm, norms
from jax_extract.numerics.significance import TINY
from jax_extract.survey.problem import Problem

# Probes of each short length. They bound each head's error, to 20% with a dozen heads.
SHORT_COUNTS = {1: 24, 2: 72, 3: 72}
SHORT = max(SHORT_COUNTS)
MIDDLE = 16  # A length between the short ones and the longest.
MIDDLE_COUNT = 40  # Longer probes need only catch what changes with the length, which is gross.
LONG_COUNT = 8  # Fewer still, since each is costly.
FULL_COUNT = sum(SHORT_COUNTS.values()) + MIDDLE_COUNT + LONG_COUNT

SOFT = 1.5  # An error in proportion to a score s shows most at this s, the peak of s·g(1 − g).
_SCORE_ERROR = 0.01  # Scores may grow until the claimed error moves them by this. It stays linear.
_LARGEST_SCORES = 1e6  # These show a tiny W that was taken for zero.
_SATURATED_SCORES = 300  # These show v free of W, with few near ties.
_ALIGNED_SCORES = 30.0  # At this size, any cap on scores that is in use has begun to show.


class Probes(NamedTuple):
    """Sequences, and which of them are far beyond any head's own size."""

    X: Float[np.ndarray, "count length width"]
    extreme: Bool[np.ndarray, " count"]


def informative_sizes(model: Attention, scale: float) -> Float[np.ndarray, "heads 2"]:
    """Returns for each head the entry sizes of u and q at which its scores u·b(q) are about ±1.

    q is as large as W q needs to show beside w, but not over 1, where w would be drowned.
    A uniform head has no size of its own, and gets the black box's `scale`.
    """
    sizes = np.full((model.heads, 2), [scale**2 / min(scale, 1), min(scale, 1)])
    for h, matrix in enumerate(model.score_factors.compact()):
        W, w = norm(matrix[:, :-1]), norm(matrix[:, -1])
        if W or w:
            q = min(1.0, max(W**-0.5, w / W)) if W and not model.norm else 1.0
            sizes[h] = 1 / np.hypot(W * q, w), q
    return sizes


class Prober:
    """Draws probes that suit a model in one frame.

    Args:
        estimate: In the frame's units.

    Attributes:
        usual_sizes: The sizes of entry at which the black box as a whole, and each head, is soft.
    """

    def __init__(self, problem: Problem, estimate: Estimate, frame: frames.Frame) -> None:
        self._model = model = in_floats(estimate.model.attention)
        self._rng = problem.rng
        self._error = max(float(estimate.error), TINY)
        self._scale = frames.scale_in(problem, frame)
        self._sizes = informative_sizes(model, 1.0 if model.norm else self._scale)
        self._settings = self._endless_settings()
        self.usual_sizes = [self._scale]
        if not model.norm:  # W alone may set a larger size than the survey found.
            size = max(self._scale, frames.bilinear_size(estimate))
            self.usual_sizes = [size, *np.sqrt(informative_sizes(model, size).prod(axis=1))]

    def draw(self, count: int, length: int) -> Probes:
        """Returns the next probes. Without a norm, they are [q + u_1, q + u_2, …, q]."""
        X = self._rng.standard_normal((count, length, self._model.width))
        extreme = np.zeros(count, dtype=bool)
        if self._model.norm:
            return Probes(self._behind_norm(X), extreme)
        if length == 1:
            return Probes(np.resize([self._scale, 1.0], count)[:, None, None] * X, extreme)
        for k in range(count):
            u_size, q_size, favoured, extreme[k] = next(self._settings)
            u = X[k, :-1] + self._rng.standard_normal((length - 1, 1)) * favoured
            X[k, -1] *= q_size
            X[k, :-1] = X[k, -1] + u_size * u
        return Probes(X, extreme)

    def _endless_settings(self) -> Iterator[tuple[float, float, np.ndarray | float, bool]]:
        """Yields the sizes of u and q, a vector to favour in u, and whether the probe is extreme.

        Each head has its turn. Then come the black box's own size, and saturated probes.
        """
        model, scale, rng = self._model, self._scale, self._rng
        largest_scores = np.clip(_SCORE_ERROR / self._error, 1, _LARGEST_SCORES)
        uniform = norms(model.score_factors.compact()) == 0
        values = model.value_factors.dense()
        while True:
            for h in rng.permutation(model.heads):
                # A component along v_h makes that head's attention count for more in the answer.
                v = values[h] @ rng.standard_normal(values.shape[2])
                v *= model.width**0.5 / 2 / (norm(v) or 1)
                u, q = self._sizes[h]
                yield u * (largest_scores if uniform[h] else SOFT), q, v, uniform[h]
            for _ in range(max(1, model.heads // 4)):
                size = rng.choice([scale, self.usual_sizes[0]])
                yield size, size, 0.0, False
                u, q = self._sizes[rng.integers(model.heads)] if model.heads else (scale, scale)
                yield max(u, scale) * min(largest_scores, _SATURATED_SCORES), q, 0.0, True

    def _behind_norm(self, X: np.ndarray) -> np.ndarray:
        """Returns directions that suit each head in turn, with sizes and means to be undone."""
        model, rng = self._model, self._rng
        count, length, width = X.shape
        assert model.normalisation
        if length > 1 and model.heads:
            heads = np.arange(count) % model.heads
            q = model.normalised(X[:, -1])
            b = formula.score_vectors(model.score_factors, q)[np.arange(count), heads]
            # Scores grow only as tokens turn towards b(q), as real ones do. A third are turned.
            squares = np.vecdot(b, b)
            turns = 1 / (squares / _ALIGNED_SCORES + np.sqrt(squares / width) + TINY)
            centres = q + (turns * (rng.random(count) < 1 / 3))[:, None] * b
            steps = SOFT * np.minimum(self._sizes[heads, 0], 1)
            X[:, :-1] = centres[:, None] + steps[:, None, None] * X[:, :-1]
        X += np.std(X, axis=2, keepdims=True) * rng.normal(0, 0.3, (count, length, 1))
        # A quarter of the tokens are so small that ε shows, or else that there is none.
        small = min(max(model.normalisation.epsilon, SMALLEST_SQUARE) ** 0.5 / self._scale, 1)
        sizes = np.where(rng.random((count, length, 1)) < 1 / 4, small, 1) * self._scale
        return Norm("rms", 0.0)(X) * sizes * rng.uniform(0.5, 1, sizes.shape)
