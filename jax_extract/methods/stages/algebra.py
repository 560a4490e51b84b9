"""Small operations on vectors and matrices that several stages need."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import scipy.linalg

from jax_extract.numerics import geometry
from jax_extract.numerics.significance import NOISE_BOUND, Z_USUAL

_ENTRIES_AT_ONCE = 2**22  # 32 MB of tokens. Larger arrays get fresh pages each time, and are slow.


def unit(vectors: np.ndarray) -> np.ndarray:
    """Returns the vectors scaled to length 1."""
    return vectors / np.sqrt(np.vecdot(vectors, vectors))[..., None]


def tilted(centre: np.ndarray, towards: np.ndarray, sine: np.ndarray | float) -> np.ndarray:
    """Returns the unit vectors that are turned from `centre` by an angle with this sine."""
    sine = np.asarray(sine)[..., None]
    sideways = unit(towards - np.vecdot(towards, centre)[..., None] * centre)
    return np.sqrt(1 - sine**2) * centre + sine * sideways


def spread_out(rng: np.random.Generator, size: int, *shape: int) -> np.ndarray:
    """Returns unit vectors [*shape, size] in whole orthonormal frames, which suit a fit best."""
    count = math.prod(shape)
    frames = [geometry.rotation(rng, size) for _ in range(math.ceil(count / size))]
    return np.concatenate(frames)[:count].reshape(*shape, size)


def with_one(vectors: np.ndarray) -> np.ndarray:
    """Returns the vectors with a last entry of 1, which gives a linear map its constant."""
    return np.append(vectors, np.ones_like(vectors[..., :1]), axis=-1)


def shares(weights: Any, axis: int) -> Any:
    """Returns weights that sum to 1 along an axis, or zeros where all are zero."""
    total = weights.sum(axis=axis, keepdims=True)
    return weights / (total + (total == 0))


def centred(values: Any, weights: Any, axis: int) -> Any:
    """Returns the values less their weighted mean, which removes an unknown constant from a fit."""
    return values - (shares(weights, axis) * values).sum(axis=axis, keepdims=True)


def stacked(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Returns the arrays along a new first axis, each padded with zeros to the largest."""
    found = np.zeros((len(arrays), *np.max([each.shape for each in arrays], axis=0)))
    for row, array in zip(found, arrays, strict=True):
        row[tuple(map(slice, array.shape))] = array
    return found


def chunks(count: int, entries: int, multiple: int = 1) -> Iterator[slice]:
    """Splits `count` items, of so many `entries` each, into even parts that fit in memory."""
    parts = max(math.ceil(count * entries / _ENTRIES_AT_ONCE), 1)
    step = max(math.ceil(count / parts / multiple), 1) * multiple
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def low_rank_svd(matrix: np.ndarray) -> tuple[np.ndarray, ...]:
    """Returns the thin SVD. NumPy's driver can fail where many singular values are all but zero."""
    return scipy.linalg.svd(matrix, full_matrices=False, check_finite=False, lapack_driver="gesvd")


def rank_of(strengths: np.ndarray, noise: float, shape: tuple[int, ...]) -> int:
    """Returns the rank of a matrix, from its singular values and the norm of its noise.

    Noise may gather in a few rows, so only values well over all of it are sure. If a gap follows
    them, that is the rank. Otherwise the signal tails off into the noise, and is kept down to twice
    the top singular value that white noise has.
    """
    sure = int(np.sum(strengths > Z_USUAL * noise))
    if 0 < sure < len(strengths) and strengths[sure - 1] > NOISE_BOUND * strengths[sure]:
        return sure
    white = sum(size**-0.5 for size in shape)
    return int(np.sum(strengths > min(2 * white, Z_USUAL) * noise))
