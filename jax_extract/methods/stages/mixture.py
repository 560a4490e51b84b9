"""The mixture that turns the mixed value maps into the heads' own.

Putting tokens in front of a sequence scales all the weights within it by one factor. So if a head
gives y the weight γ, and gives y and x the weights β and α once x is put in front,

    β = γ·(1 − α)

whatever its scores and positions are. Mixed weights obey this with the product taken in an unknown
basis. That product is found by regression, and its eigenvectors are the basis.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg
from jaxtyping import Float

from jax_extract.common import limits
from jax_extract.common.status import Failure, Status
from jax_extract.methods.stages.reader import Reader
from jax_extract.methods.stages.spaces import Contexts
from jax_extract.methods.stages.sphere import blocks, tilted, unit
from jax_extract.numerics.arithmetic import triangle
from jax_extract.numerics.significance import NOISE_FREEDOM, Z_USUAL

_STARTS = 12
"""Random elements whose eigenvectors are tried. One in a few has its eigenvalues well apart."""

_STEPS = 6
"""Of Gauss–Newton, which doubles the digits each time."""

_SAMPLES_A_HEAD = 16
"""Beyond the regression's own needs, so that each entry of the mixture is known to a quarter of
the noise of one weight."""


class Triples(NamedTuple):
    """Mixed weights, the size of each sample's noise, and the shape of its covariance."""

    alpha: Float[np.ndarray, "samples heads"]
    beta: Float[np.ndarray, "samples heads"]
    gamma: Float[np.ndarray, "samples heads"]
    noise: Float[np.ndarray, "samples 1"]
    covariance: Float[np.ndarray, "heads heads"]

    def unmixed(self, basis: np.ndarray) -> "Triples":
        alpha, beta, gamma = (each @ basis for each in self[:3])
        return Triples(alpha, beta, gamma, self.noise, basis.T @ self.covariance @ basis)

    def spread(self) -> np.ndarray:
        return np.concatenate([self.gamma / self.noise, self.alpha / self.noise])

    def defect(self) -> np.ndarray:
        return (self.gamma * (1 - self.alpha) - self.beta) / self.noise


class Mixture(NamedTuple):
    """M_h = Σ_j `matrix`[h, j]·M'_j, with some of M_g left in it: `leaks`[h, g] is the variance."""

    matrix: Float[np.ndarray, "heads heads"]
    leaks: Float[np.ndarray, "heads heads"]


def find_mixture(reader: Reader, shape: np.ndarray, contexts: Contexts, effort: float) -> Mixture:
    """With a reader of the mixed values, and the shape of the covariance of its weights."""
    heads, rng = reader.heads, reader.sphere.rng
    products = heads * (heads + 1) // 2
    count = int(effort * (2 * products + _SAMPLES_A_HEAD * heads + NOISE_FREEDOM))
    limits.require_memory(3 * 8 * count * products)
    triples = _ask(reader, shape, contexts, count)

    table = _multiplication_table(triples)
    spread, pool = triangle(triples.spread()), np.zeros((heads, 0))
    for _ in range(_STARTS):
        # Under noise, some of a start's columns end at the same head, or at none.
        found = _polished(triples, _idempotents(table, rng.standard_normal(heads)))
        defects = np.linalg.norm(triples.unmixed(found).defect(), axis=0)
        pool = np.append(
            pool, found[:, Z_USUAL * defects < np.linalg.norm(spread @ found, axis=0)], 1
        )
        if pool.shape[1] >= heads:
            _, order = scipy.linalg.qr(unit((spread @ pool).T).T, mode="r", pivoting=True)
            if _are_apart(own := triples.unmixed(basis := pool[:, order[:heads]])):
                return Mixture(np.linalg.inv(basis), _newton_step(own, np.eye(heads))[1])
    raise Failure(
        Status.UNEXPLAINED_RESIDUAL,
        f"The answers vary as {heads} heads would make them, but no mixture of those has softmax "
        "weights. The noise hides a head, or two attend alike, or the black box is not softmax "
        "attention over at least 3 tokens (as with top-k).",
    )


def _ask(reader: Reader, shape: np.ndarray, contexts: Contexts, count: int) -> Triples:
    """Each ending of q and y in turn, alone and behind copies of x."""
    sphere, found = reader.sphere, []
    endings = [[1, 0], [1, 0], [1, 0, 0], [0, 1, 0], [1, 1, 0]][: 1 if sphere.short < 4 else None]
    for ending in map(np.array, endings):
        whole = np.append([2] * (sphere.short - len(ending)), ending)
        for part in blocks(-(-count // len(endings)), sphere.short * sphere.view.width):
            size = part.stop - part.start
            chords = sphere.rng.permutation(contexts.sample(sphere.rng, 2 * size).chords)
            q, sines = sphere.draw(size), np.minimum(chords, 1).reshape(size, 2)
            x = tilted(q[:, None], sphere.draw(size, 2), sines)
            alone, errors = reader.weights(x[:, :1], q, ending[None])
            behind, more = reader.weights(x, q, whole[None])
            noise = np.linalg.norm(np.append(errors, more, axis=2), axis=(1, 2))[:, None]
            found.append((behind[..., 1], behind[..., 0], alone[..., 0], noise))
    alpha, beta, gamma, noise = map(np.concatenate, zip(*found, strict=True))
    return Triples(alpha, beta, gamma, noise, shape)


def _multiplication_table(triples: Triples) -> Float[np.ndarray, "heads heads heads"]:
    """The symmetric bilinear map that takes (γ, α) to γ − β."""
    white = np.linalg.inv(triangle(triples.spread()))
    gamma, alpha = triples.gamma @ white, triples.alpha @ white
    heads = len(white)
    i, j = np.triu_indices(heads)
    features = (gamma[:, i] * alpha[:, j] + gamma[:, j] * alpha[:, i]) / triples.noise
    entries = np.linalg.lstsq(features, (triples.gamma - triples.beta) / triples.noise)[0]
    table = np.zeros((heads, heads, heads))
    table[i, j] = entries
    return np.einsum("ai,bj,ijc->abc", white, white, table + table.swapaxes(0, 1), optimize=True)


def _idempotents(table: np.ndarray, element: np.ndarray) -> Float[np.ndarray, "heads heads"]:
    """Columns a_h with a_h·(γ∘α) = (a_h·γ)(a_h·α)."""
    eigenvalues, vectors = np.linalg.eig(np.tensordot(element, table, axes=1))
    vectors = np.where(eigenvalues.imag < 0, vectors.imag, vectors.real)
    sizes = np.einsum("abc,ah,bh,ch->h", table, vectors, vectors, vectors, optimize=True)
    return vectors * sizes / np.sum(vectors**2, axis=0) ** 2


def _polished(triples: Triples, columns: np.ndarray) -> np.ndarray:
    for _ in range(_STEPS):
        columns = columns + _newton_step(triples, columns)[0]
    return columns


def _newton_step(mixed: Triples, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What to add to each column, and the variance of that.

    A defect is measured against the noise that its column lets in. Otherwise the fit would shrink
    the columns of heads with similar values, whose weights are noisy.
    """
    own = mixed.unmixed(columns)
    (count, heads), defect = own.alpha.shape, own.defect()
    growth = mixed.covariance @ columns / np.diag(own.covariance)
    step, variances = np.empty((2, heads, heads))
    for h in range(heads):
        alpha, gamma = own.alpha[:, [h]], own.gamma[:, [h]]
        slopes = mixed.gamma * (1 - alpha) - mixed.beta - gamma * mixed.alpha
        inverse = np.linalg.pinv(slopes / own.noise - np.outer(defect[:, h], growth[:, h]))
        step[:, h] = -inverse @ defect[:, h]
        # Each sample's own defect stands for its noise, which differs widely.
        variances[:, h] = inverse**2 @ defect[:, h] ** 2 * count / (count - heads)
    return step, variances


def _are_apart(own: Triples) -> bool:
    """Whether each head's weight varies apart from the others' by well over its defect."""
    _, strengths, vectors = np.linalg.svd(own.spread(), full_matrices=False)
    apart = np.sum((vectors.T / strengths) ** 2, axis=1) ** -0.5
    return bool(np.all(Z_USUAL * np.linalg.norm(own.defect(), axis=0) < apart))
