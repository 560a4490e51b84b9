"""The fresh sequences of a check. Each head gets some at its own size."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jax_extract.model import formula
from jax_extract.model.attention import Attention
from jax_extract.model.norm import SMALLEST_SQUARE, Norm
from jax_extract.numerics.arithmetic import norm, norms, to_float
from jax_extract.numerics.significance import TINY

MIDDLE = 16
SHORT_COUNTS = {1: 24, 2: 72, 3: 72}
MIDDLE_COUNT, LONG_COUNT = 40, 8
"""Short sequences bound each head's error, to 20% with a dozen heads. Long ones only need to
catch what changes with the length, which is gross if it is there at all."""

FULL_COUNT = sum(SHORT_COUNTS.values()) + MIDDLE_COUNT + LONG_COUNT

_TELLING = 1.5
"""The RMS score at which an answer is most sensitive to a relative error in W."""

_SCORE_ERROR = 0.01
"""Scores may grow until the claimed error moves them by this, where first order still holds."""

_MOST_UNMASKING, _MOST_SATURATED = 1e6, 300
"""Scores that unmask a W taken for zero; and scores that show v free of W, with few near ties."""

_ALIGNED = 30.0
"""Behind a norm, scores grow only as tokens turn towards b(q), as real ones do. At this size any
cap on scores that is in use has begun to show."""


class Probes(NamedTuple):
    """`extreme` marks sequences far beyond any head's natural size."""

    X: Float[np.ndarray, "count length width"]
    extreme: Bool[np.ndarray, " count"]


class _Setting(NamedTuple):
    """The entry sizes of u and q, and a unit vector or zero along which u is lengthened."""

    u: float
    q: float
    favoured: np.ndarray | float = 0.0
    extreme: bool = False


def informative_sizes(model: Attention, scale: float) -> Float[np.ndarray, "heads 2"]:
    """For each head, the entry sizes of u and q at which its scores u·b(q) are about ±1.

    q is as large as W q needs to show beside w, but not over 1, where w would be drowned.
    A uniform head has no size of its own, and gets the black box's.
    """
    sizes = np.full((model.heads, 2), [scale**2 / min(scale, 1), min(scale, 1)])
    for h, (W, w) in enumerate(zip(norms(model.W), norms(model.w), strict=True)):
        if W or w:
            q = min(1.0, max(W**-0.5, w / W)) if W and not model.norm else 1.0
            sizes[h] = 1 / np.hypot(W * q, w), q
    return sizes


class Prober:
    """Draws sequences for a float64 model whose error is claimed to be `error`.

    `scales` are the black box's token size, and the larger one that W alone would set.
    """

    def __init__(
        self, model: Attention, scales: tuple[float, float], error: float, rng: np.random.Generator
    ) -> None:
        self._model, (self._scale, self._bilinear), self._rng = model, scales, rng
        self._huge = float(np.clip(_SCORE_ERROR / max(error, TINY), 1, _MOST_UNMASKING))
        self._settings = self._endless_settings()

    def draw(self, count: int, length: int) -> Probes:
        width, rng = self._model.width, self._rng
        X, extreme = rng.standard_normal((count, length, width)), np.zeros(count, dtype=bool)
        if self._model.norm:
            return Probes(self._behind_norm(X), extreme)
        if length == 1:
            return Probes(np.resize([self._scale, 1.0], count)[:, None, None] * X, extreme)
        for k, setting in zip(range(count), self._settings, strict=False):
            # A component along v_h makes that head's attention count for more in the answer.
            X[k, :-1] += rng.standard_normal((length - 1, 1)) * setting.favoured * width**0.5 / 2
            X[k, -1] *= setting.q
            X[k, :-1] = X[k, -1] + setting.u * X[k, :-1]
            extreme[k] = setting.extreme
        return Probes(X, extreme)

    def _behind_norm(self, X: np.ndarray) -> np.ndarray:
        """Directions that suit each head in turn, with sizes and means that the norm must undo."""
        model, rng, (count, length, width) = self._model, self._rng, X.shape
        assert model.normalisation
        if length > 1 and model.heads:
            heads, q = np.arange(count) % model.heads, model.normalised(X[:, -1])
            steps = np.minimum(_TELLING * informative_sizes(model, 1.0)[heads, 0], _TELLING)
            b = formula.score_vectors(model.score_factors, q)[np.arange(count), heads]
            turns = _ALIGNED / (
                np.vecdot(b, b) + _ALIGNED * np.sqrt(np.vecdot(b, b) / width) + TINY
            )
            centres = q + (turns * (rng.random(count) < 1 / 3))[:, None] * b
            X[:, :-1] = centres[:, None] + steps[:, None, None] * X[:, :-1]
        X += np.std(X, axis=2, keepdims=True) * rng.normal(0, 0.3, (count, length, 1))
        # A quarter of the tokens are small enough to feel ε, or else to show that there is none.
        small = min(max(model.normalisation.epsilon, SMALLEST_SQUARE) ** 0.5 / self._scale, 1)
        sizes = np.where(rng.random((count, length, 1)) < 1 / 4, small, 1) * self._scale
        return Norm("rms", 0.0)(X) * sizes * rng.uniform(0.5, 1, sizes.shape)

    def _endless_settings(self) -> Iterator[_Setting]:
        """Each head's own size in turn, then the black box's, and saturated ones."""
        model, scale = self._model, self._scale
        sizes, uniform = informative_sizes(model, scale), norms(model.scoring) == 0
        values = to_float(model.value_factors.dense())
        while True:
            for h in self._rng.permutation(model.heads):
                v = values[h] @ self._rng.standard_normal(values.shape[2])
                u, q = sizes[h] * [self._huge if uniform[h] else _TELLING, 1]
                yield _Setting(u, q, v / (norm(v) or 1), uniform[h])
            for _ in range(max(1, model.heads // 4)):
                size = self._rng.choice([scale, self._bilinear])
                yield _Setting(size, size)
                u, q = sizes[self._rng.integers(model.heads)] if model.heads else (scale, scale)
                yield _Setting(max(u, scale) * min(self._huge, _MOST_SATURATED), q, extreme=True)
