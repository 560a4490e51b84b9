"""The mixture that turns the mixed value maps into the heads' own.

Putting tokens in front of a sequence scales all the weights within it by one factor. So if a head
gives y the weight γ, and gives y and x the weights β and α once x is put in front,

    β = γ·(1 − α)

whatever its scores and positions are. Mixed weights obey this with the product taken in an unknown
basis. That product is found by regression, and its eigenvectors are the basis.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg

from jax_extract.common import limits
from jax_extract.common.status import Failure, Status
from jax_extract.methods.stages.algebra import chunks, tilted, unit
from jax_extract.methods.stages.effort import Measured
from jax_extract.methods.stages.sphere import Sphere
from jax_extract.methods.stages.values.spans import Patterns
from jax_extract.numerics.arithmetic import joined, triangle
from jax_extract.numerics.significance import NOISE_FREEDOM, Z_USUAL

_STARTS = 12  # Random elements whose eigenvectors are tried. One in a few has them well apart.
_NEWTON_STEPS = 6  # Each doubles the digits.
_SAMPLES_A_HEAD = 16  # Each entry of the mixture is then known to a quarter of a weight's noise.
_ENDINGS = ([1, 0], [1, 0], [1, 0, 0], [0, 1, 0], [1, 1, 0])  # The places of y and q, in turn.


class Triples(NamedTuple):
    """Samples of the three weights, [samples, heads], and the noise of each, [samples, 1]."""

    alpha: np.ndarray
    beta: np.ndarray
    gamma: np.ndarray
    noise: np.ndarray

    def in_basis(self, basis: np.ndarray) -> "Triples":
        """Returns the mixtures of these weights that the columns of `basis` give."""
        return Triples(self.alpha @ basis, self.beta @ basis, self.gamma @ basis, self.noise)

    def signal(self) -> np.ndarray:
        """Returns γ and α in units of their noise."""
        return np.concatenate([self.gamma / self.noise, self.alpha / self.noise])

    def defect(self) -> np.ndarray:
        """Returns by how much they miss the identity, in units of their noise."""
        return (self.gamma * (1 - self.alpha) - self.beta) / self.noise


def ask_triples(
    sphere: Sphere, weights: Callable[..., Measured], heads: int, patterns: Patterns, effort: float
) -> Triples:
    """Asks each ending alone and behind copies of x. `weights` reads them, as a `Reader` does."""
    products = heads * (heads + 1) // 2
    count = int(effort * (2 * products + _SAMPLES_A_HEAD * heads + NOISE_FREEDOM))
    limits.require_memory(3 * 8 * count * products)
    endings = _ENDINGS if sphere.short >= 4 else _ENDINGS[:1]
    found = []
    for ending in endings:
        whole = [2] * (sphere.short - len(ending)) + ending
        for part in chunks(math.ceil(count / len(endings)), sphere.short * sphere.view.width):
            size = part.stop - part.start
            steps = sphere.rng.permutation(patterns.sample(sphere.rng, 2 * size).steps)
            q = sphere.draw_last(size)
            tokens = tilted(q[:, None], sphere.draw(size, 2), np.minimum(steps, 1).reshape(size, 2))
            alone = weights(tokens[:, :1], q, np.array([ending]))
            behind = weights(tokens, q, np.array([whole]))
            value, variance = joined([alone, behind], axis=2)
            gamma, beta, alpha = np.moveaxis(value, 2, 0)
            found.append(Triples(alpha, beta, gamma, variance.sum(axis=(1, 2))[:, None] ** 0.5))
    return joined(found)


def find_mixture(
    triples: Triples, covariance: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the matrix A with M_h = Σ_j A_hj·M'_j, and the variance of M_g's share left in M_h.

    Args:
        triples: Mixed weights.
        covariance: That of one token's mixed weights, up to a factor.
        rng: Draws the starts.
    """
    heads = len(covariance)
    signal = triangle(triples.signal())
    table = _multiplication_table(triples, np.linalg.inv(signal))
    pool = np.zeros((heads, 0))
    for _ in range(_STARTS):
        columns = _idempotents(table, rng.standard_normal(heads))
        for _ in range(_NEWTON_STEPS):
            columns = columns + _newton_step(triples, covariance, columns)[0]
        # Under noise, some of a start's columns end at the same head, or at none.
        defects = np.linalg.norm(triples.in_basis(columns).defect(), axis=0)
        is_a_head = Z_USUAL * defects < np.linalg.norm(signal @ columns, axis=0)
        pool = np.append(pool, columns[:, is_a_head], axis=1)
        if pool.shape[1] < heads:
            continue
        # Pivoting picks the columns whose weights differ most.
        _, order = scipy.linalg.qr(unit((signal @ pool).T).T, mode="r", pivoting=True)
        basis = pool[:, order[:heads]]
        own = triples.in_basis(basis)
        if _are_apart(own):
            _, leaks = _newton_step(own, basis.T @ covariance @ basis, np.eye(heads))
            return np.linalg.inv(basis), leaks
    raise Failure(
        Status.UNEXPLAINED_RESIDUAL,
        f"The answers vary as {heads} heads would make them, but no mixture of those has softmax "
        "weights. The noise hides a head, or two attend alike, or the black box is not softmax "
        "attention over at least 3 tokens (as with top-k).",
    )


def _multiplication_table(triples: Triples, whitening: np.ndarray) -> np.ndarray:
    """Returns the symmetric bilinear map [heads, heads, heads] that takes (γ, α) to γ − β."""
    alpha, _, gamma, noise = triples.in_basis(whitening)
    i, j = np.triu_indices(len(whitening))
    features = (gamma[:, i] * alpha[:, j] + gamma[:, j] * alpha[:, i]) / noise
    table = np.zeros((len(whitening),) * 3)
    table[i, j] = np.linalg.lstsq(features, (triples.gamma - triples.beta) / noise)[0]
    table = table + table.swapaxes(0, 1)
    return np.einsum("ai,bj,ijc->abc", whitening, whitening, table, optimize=True)


def _idempotents(table: np.ndarray, element: np.ndarray) -> np.ndarray:
    """Returns columns a with a·(γ∘α) = (a·γ)(a·α): the eigenvectors of a product with `element`."""
    eigenvalues, vectors = np.linalg.eig(np.tensordot(element, table, axes=1))
    vectors = np.where(eigenvalues.imag < 0, vectors.imag, vectors.real)
    sizes = np.einsum("abc,ah,bh,ch->h", table, vectors, vectors, vectors, optimize=True)
    return vectors * sizes / np.sum(vectors**2, axis=0) ** 2


def _newton_step(
    mixed: Triples, covariance: np.ndarray, columns: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns what to add to each column to lower its defect, and the variance of that.

    A defect is measured against the noise that its column lets in. Otherwise the fit would shrink
    the columns of heads with similar values, whose weights are noisy.
    """
    own = mixed.in_basis(columns)
    count, heads = own.alpha.shape
    noise_slopes = covariance @ columns / np.diag(columns.T @ covariance @ columns)
    step, variances = np.empty((2, heads, heads))
    for h, defect in enumerate(own.defect().T):
        alpha, _, gamma, _ = mixed.in_basis(columns[:, [h]])
        slopes = mixed.gamma * (1 - alpha) - mixed.beta - gamma * mixed.alpha
        inverse = np.linalg.pinv(slopes / own.noise - np.outer(defect, noise_slopes[:, h]))
        step[:, h] = -inverse @ defect
        # Each sample's own defect stands for its noise, which differs widely.
        variances[:, h] = inverse**2 @ defect**2 * count / (count - heads)
    return step, variances


def _are_apart(own: Triples) -> bool:
    """Whether each head's weight varies apart from the others' by well over its defect."""
    _, strengths, vectors = np.linalg.svd(own.signal(), full_matrices=False)
    apart = np.sum((vectors.T / strengths) ** 2, axis=1) ** -0.5
    return bool(np.all(Z_USUAL * np.linalg.norm(own.defect(), axis=0) < apart))
