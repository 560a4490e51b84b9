"""How far one head's scores are from another's, at the worst distance between two tokens."""

import math

import numpy as np

from jax_extract.model.attention import Attention
from jax_extract.model.formula import in_pairs
from jax_extract.model.positions import turned
from jax_extract.numerics.arithmetic import triangle


def worst_over_distances(found: Attention, wanted: Attention, size: float, length: int) -> float:
    """Returns the relative error of one head against another, on sequences of `length` tokens.

    At each distance Δ, a score is x·(W(Δ) q + w(Δ)) + c(Δ, q). The error of [W(Δ) | w(Δ)] is taken
    relative to `size`, and that of c(Δ, ·) relative to the larger of `size` and its own norm.
    Different windows give infinity.

    Args:
        found, wanted: Models of one head each.
        size: The norm of the wanted head's [W | w].
    """
    ours, theirs = found.filled_positions, wanted.filled_positions
    longest = min(ours.window or length, length)
    if longest != min(theirs.window or length, length):
        return math.inf
    distances = np.arange(longest)

    # The difference of two factored matrices is one factored matrix of twice the rank. Its
    # triangular factors keep every norm and are small; Gram matrices would lose half the digits.
    first, second = in_pairs(found.score_factors), in_pairs(wanted.score_factors)
    keys = triangle(np.hstack([first.left[0], -second.left[0]]))
    queries = triangle(np.vstack([first.right[0], second.right[0]]).T)
    angles = np.append(ours.angles, theirs.angles)
    matrix_errors = [
        np.linalg.norm(turned(queries, distance * angles) @ keys.T) / size
        for distance in (distances if angles.any() else distances[:1])
    ]

    constants = _constants(wanted, distances)
    gaps = np.linalg.norm(_constants(found, distances) - constants, axis=1)
    sizes = np.maximum(size, np.linalg.norm(constants, axis=1))
    return float(np.max([*matrix_errors, *gaps / sizes]))


def _constants(head: Attention, distances: np.ndarray) -> np.ndarray:
    """Returns c(Δ, ·) − c(0, ·) for each distance, as rows that act on (q, 1)."""
    positions = head.filled_positions
    key_bias = head.key_bias[0]
    turning = turned(key_bias, -distances[:, None] * positions.angles[0]) - key_bias
    rows = turning @ in_pairs(head.score_factors).right[0]
    rows[:, -1] += positions.bias(distances)[0]
    return rows
