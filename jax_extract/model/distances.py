"""How far one head's scores are from another's, at the worst distance."""

import math

import numpy as np

from jax_extract.model.attention import Attention
from jax_extract.model.formula import in_pairs
from jax_extract.model.positions import Positions, turned
from jax_extract.numerics.arithmetic import triangle


def worst_over_distances(
    model: Attention, m: int, truth: Attention, t: int, size: float, length: int
) -> float:
    """The error of head m against true head t, whose [W | w] has norm `size`, on `length` tokens.

    At each distance that is the error of [W(Δ) | w(Δ)] relative to `size`, or that of c(Δ, ·)
    relative to the larger of `size` and its own norm. Different windows give infinity.
    """
    heads = _Head(model, m), _Head(truth, t)
    reach, other = (min(head.positions.window, length) for head in heads)
    if reach != other:
        return math.inf
    # The triangular factors keep every norm, and are small. Squares would lose half the digits.
    keys = triangle(np.hstack([heads[0].keys, -heads[1].keys]))
    queries = triangle(np.vstack([head.queries for head in heads]).T)
    angles = np.concatenate([head.positions.angles[0] for head in heads])
    distances = np.arange(int(reach))
    apart = max(
        np.linalg.norm(turned(queries, distance * angles) @ keys.T)
        for distance in (distances if angles.any() else distances[:1])
    )
    found, wanted = (head.constants(distances) for head in heads)
    sizes = np.maximum(size, np.linalg.norm(wanted, axis=1))
    return float(np.max([apart / size, *np.linalg.norm(found - wanted, axis=1) / sizes]))


class _Head:
    """One head's factors, of an even rank."""

    def __init__(self, model: Attention, index: int) -> None:
        (self.keys,), (self.queries,) = in_pairs(model.of_heads([index]).parameters.scoring)
        idle = Positions.none(1, len(self.queries))
        self.positions = model.positions.of_heads([index]) if model.positions else idle

    def constants(self, distances: np.ndarray) -> np.ndarray:
        """c(Δ, ·) − c(0, ·), as rows that act on (q, 1)."""
        angles, key_bias = self.positions.angles[0], self.positions.key_bias[0]
        rows = (turned(key_bias, -distances[:, None] * angles) - key_bias) @ self.queries
        rows[:, -1] += self.positions.bias(distances)[0]
        return rows
