"""Random sets of directions that are perfectly conditioned.

For the rows P of a basis or a simplex, PᵀP is a multiple of the identity. So the gradient of an
affine function is Pᵀ times its values, over their number, and no noise is amplified.
"""

import functools

import numpy as np
from jaxtyping import Float

from jax_extract.numerics.arithmetic import rms

_LARGEST_FRESH = 64  # Up to this size, a QR decomposition is faster than a call of a black box.


def rotation(rng: np.random.Generator, size: int) -> Float[np.ndarray, "size size"]:
    """Draws an orthogonal matrix.

    A large one is a fixed rotation with its columns shuffled and signed at random. That mixes as
    well for our purposes, and needs no decomposition.
    """
    if size <= _LARGEST_FRESH:
        return _fresh_rotation(rng, size)
    return _fixed_rotation(size)[:, rng.permutation(size)] * rng.choice([-1.0, 1.0], size)


def _fresh_rotation(rng: np.random.Generator, size: int) -> np.ndarray:
    orthogonal, triangle = np.linalg.qr(rng.standard_normal((size, size)))
    return orthogonal * np.sign(np.diag(triangle))


@functools.lru_cache(maxsize=2)  # A run uses the width, and one more.
def _fixed_rotation(size: int) -> np.ndarray:
    return _fresh_rotation(np.random.default_rng(size), size)


def basis(rng: np.random.Generator, size: int) -> Float[np.ndarray, "size size"]:
    """Draws orthogonal rows whose entries have an RMS of 1."""
    return rotation(rng, size) * size**0.5


def centred_basis(
    rng: np.random.Generator, normal: Float[np.ndarray, " size"]
) -> Float[np.ndarray, "size size"]:
    """Draws the corners of a regular simplex about 0, in the plane orthogonal to `normal`.

    With P the result and n the unit normal, PᵀP = size·(I − nnᵀ) and the rows sum to zero.
    """
    size = len(normal)
    unit = normal / np.linalg.norm(normal)
    matrix = rotation(rng, size)
    # Reflect so that the rows' sum points along the normal, then take that direction out.
    total = matrix.sum(axis=0) / size**0.5
    reflected = squeezed(matrix, total + np.copysign(1, total @ unit) * unit, -1)
    return squeezed(reflected, unit, 0) * size**0.5


def simplex(rng: np.random.Generator, size: int) -> Float[np.ndarray, "size+1 size"]:
    """Draws the corners of a regular simplex about 0, with entries of RMS 1."""
    return centred_basis(rng, np.eye(1, size + 1, size)[0])[:, :size]


def fit_plane(moves: np.ndarray, answers: np.ndarray) -> tuple[float, np.ndarray, float]:
    """Returns the mean and the gradient of an affine function, and its RMS misfit.

    The first moves are the corners of a `simplex`, which fix the function. Any others are held out
    to measure the misfit.
    """
    corners = moves.shape[1] + 1
    mean = answers[:corners].mean()
    gradient = answers[:corners] @ moves[:corners] / corners
    return mean, gradient, rms(answers[corners:] - mean - moves[corners:] @ gradient)


def squeezed(points: np.ndarray, direction: np.ndarray, factor: float) -> np.ndarray:
    """Multiplies each point's component along `direction` by `factor`."""
    unit = direction / (np.linalg.norm(direction) or 1)
    return points - (1 - factor) * np.outer(points @ unit, unit)
