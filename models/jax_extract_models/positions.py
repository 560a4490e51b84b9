"""The ways in which shipped models make scores depend on position."""

import dataclasses
import math
from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


@dataclasses.dataclass(frozen=True)
class Rotary:
    """Turns pairs of a head's first coordinates by `angles` times the position.

    Coordinate j is paired with j + len(angles), as in Llama, or with its neighbour if
    `interleaved`, as in GPT-J. Coordinates beyond the pairs are left alone.
    """

    angles: tuple[float, ...]
    interleaved: bool = False

    @classmethod
    def geometric(cls, dimensions: int, base: float = 10_000.0, interleaved: bool = False) -> Self:
        return cls(tuple(base ** (-j / dimensions) for j in range(0, dimensions, 2)), interleaved)

    @property
    def pairs(self) -> Int[np.ndarray, "2 pairs"]:
        both = np.arange(2 * len(self.angles))
        return both.reshape(-1, 2).T if self.interleaved else both.reshape(2, -1)


@dataclasses.dataclass(frozen=True)
class Buckets:
    """T5's buckets: one for each small distance, then ever wider ones up to `max_distance`.

    A `bidirectional` table keeps its second half for later tokens.
    """

    count: int = 32
    max_distance: int = 128
    bidirectional: bool = False

    def of(self, distances: np.ndarray) -> np.ndarray:
        """The bucket of a token that stands so far back."""
        backwards = self.count // (1 + self.bidirectional)
        exact = backwards // 2
        share = np.log(np.maximum(distances, exact) / exact) / math.log(self.max_distance / exact)
        # A distance on the edge of a bucket belongs to the later one, however the logs round.
        wide = exact + np.floor(share * (backwards - exact) + 1e-9).astype(int)
        return np.where(distances < exact, distances, np.minimum(wide, backwards - 1))


def alibi_slopes(heads: int) -> np.ndarray:
    """ALiBi's penalty for each step of distance. Heads beyond a power of two fall in between."""
    whole = 2 ** int(math.log2(heads))
    exponents = np.append(np.arange(1, whole + 1), np.arange(heads - whole) + 0.5)
    return 2.0 ** (-8 * exponents / whole)


def rotate(
    vectors: Float[Array, "*batch length heads size"],
    positions: Int[np.ndarray, " length"],
    angles: Float[Array, "#heads pairs"],
    interleaved: bool,
) -> Array:
    """Phases are computed in at least float32, as shipped models compute them."""
    precise = jnp.promote_types(vectors.dtype, jnp.float32)
    phases = jnp.asarray(positions, precise)[:, None, None] * jnp.asarray(angles, precise)
    cos, sin = jnp.cos(phases).astype(vectors.dtype), jnp.sin(phases).astype(vectors.dtype)
    pairs = phases.shape[-1]
    axis, turning = (-1 if interleaved else -2), vectors[..., : 2 * pairs]
    shape = (*turning.shape[:-1], *((pairs, 2) if interleaved else (2, pairs)))
    first, second = jnp.unstack(turning.reshape(shape), axis=axis)
    turned = jnp.stack([cos * first - sin * second, sin * first + cos * second], axis=axis)
    return jnp.concatenate([turned.reshape(turning.shape), vectors[..., 2 * pairs :]], axis=-1)
