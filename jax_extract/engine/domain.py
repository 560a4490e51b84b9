"""Which queries are legal. Methods shape their queries through this, and know no other limits."""

import dataclasses
import math
from typing import Self

import numpy as np

from jax_extract.engine.blackbox import Interface

_MARGIN = 0.999  # Of a cap, so that rounding a token to float32 cannot take it over.


@dataclasses.dataclass(frozen=True)
class Domain:
    """Sequences of at most `max_length` tokens in a ball. With no cap its radius is infinite."""

    width: int
    radius: float = math.inf
    max_length: float = math.inf

    @classmethod
    def of(cls, box: Interface) -> Self:
        """Returns the queries that a black box's declared limits allow."""
        radius = cls.just_inside(box.max_token_norm or math.inf)
        return cls(box.width, radius, box.max_length or math.inf)

    @staticmethod
    def just_inside(cap: float) -> float:
        """Returns the radius that queries keep within, under a cap on the norm of a token."""
        return _MARGIN * cap

    @property
    def room(self) -> float:
        """The largest RMS that a token's entries can have."""
        return self.radius / self.width**0.5

    def capped(self, radius: float) -> Self:
        """Returns the part of the domain whose tokens have at most this norm."""
        return dataclasses.replace(self, radius=min(self.radius, radius))

    def shrink(self, X: np.ndarray, headroom: float = 1.0) -> np.ndarray:
        """Scales down each sequence whose tokens, grown `headroom` times, would leave the ball."""
        largest = np.linalg.norm(X, axis=2).max(axis=1) * headroom
        return X / np.maximum(1, largest / self.radius)[:, None, None]

    def shrink_pairs(self, u: np.ndarray, q: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Scales down each pair whose tokens q+u or q would leave the ball."""
        largest = np.maximum(np.linalg.norm(u + q, axis=-1), np.linalg.norm(q, axis=-1))
        factor = np.maximum(1, largest / self.radius)[..., None]
        return u / factor, q / factor

    def draw(self, rng: np.random.Generator, size: float, count: int, length: int) -> np.ndarray:
        """Draws random legal sequences, with entries of RMS `size` if there is room."""
        return self.shrink(size * rng.standard_normal((count, length, self.width)))
