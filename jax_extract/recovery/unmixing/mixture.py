"""The mixture that turns the mixed value maps into the heads' own.

Putting tokens in front of a sequence scales all the weights within it by one factor. So if a head
gives y the weight γ, and gives y and x the weights β and α once x is put in front,

    β = γ·(1 − α)

whatever its scores and positions are. Mixed weights obey this with the product taken in an unknown
basis. That product is found by regression, and its eigenvectors are the basis.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jax_extract import limits
from jax_extract.recovery.significance import NOISE_FREEDOM, SLACK, TINY
from jax_extract.recovery.unmixing.spaces import Contexts
from jax_extract.recovery.unmixing.sphere import blocks, tilted
from jax_extract.recovery.unmixing.weights import Reader
from jax_extract.status import Failure, Status

_STARTS = 8
"""Random elements whose eigenvectors are tried. One in a few has eigenvalues that are well apart."""

_STEPS = 6
"""Of Gauss–Newton, which doubles the digits each time."""

_SAMPLES_A_HEAD = 16
"""Beyond the regression's own needs, so that each entry of the mixture is known to a quarter of
the noise of one weight."""


class Triples(NamedTuple):
    """Mixed weights, and how large the noise of each sample is."""

    alpha: Float[np.ndarray, "samples heads"]
    beta: Float[np.ndarray, "samples heads"]
    gamma: Float[np.ndarray, "samples heads"]
    noise: Float[np.ndarray, "samples 1"]

    def unmixed(self, basis: np.ndarray) -> "Triples":
        return Triples(*(each @ basis for each in self[:3]), self.noise)

    def defect(self) -> np.ndarray:
        return (self.gamma * (1 - self.alpha) - self.beta) / self.noise


class Mixture(NamedTuple):
    """M_h = Σ_j `matrix`[h, j]·M'_j, with some of M_g left in it: `leaks`[h, g] is the variance."""

    matrix: Float[np.ndarray, "heads heads"]
    leaks: Float[np.ndarray, "heads heads"]


def find_mixture(reader: Reader, contexts: Contexts, effort: int) -> Mixture:
    """With a reader of the mixed values."""
    heads, rng = reader.heads, reader.sphere.rng
    products = heads * (heads + 1) // 2
    count = effort * (2 * products + _SAMPLES_A_HEAD * heads + NOISE_FREEDOM)
    limits.require_memory(3 * 8 * count * products)
    triples = _ask(reader, contexts, count)

    table = _multiplication_table(triples)
    starts = (_idempotents(table, rng.standard_normal(heads)) for _ in range(_STARTS))
    basis = min(starts, key=lambda basis: _roughness(triples, basis))
    for _ in range(_STEPS):
        step, leaks = _newton_step(triples.unmixed(basis))
        basis = basis + basis @ step
    if not _roughness(triples, basis) < 1 / SLACK:
        raise Failure(
            Status.UNEXPLAINED_RESIDUAL,
            f"The answers vary as {heads} heads would make them, but no mixture of those has "
            "softmax weights. The noise hides a head, or two attend alike, or the black box is not "
            "softmax attention over at least 3 tokens (as with top-k).",
        )
    return Mixture(np.linalg.inv(basis), leaks)


def _ask(reader: Reader, contexts: Contexts, count: int) -> Triples:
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
    return Triples(*map(np.concatenate, zip(*found, strict=True)))


def _multiplication_table(triples: Triples) -> Float[np.ndarray, "heads heads heads"]:
    """The symmetric bilinear map that takes (γ, α) to γ − β."""
    spread = np.concatenate([triples.gamma / triples.noise, triples.alpha / triples.noise])
    white = np.linalg.inv(np.linalg.qr(spread, mode="r"))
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


def _roughness(triples: Triples, basis: np.ndarray) -> float:
    """The worst head's defect, as a share of how far its weight varies apart from the others'."""
    own = triples.unmixed(basis)
    change = np.concatenate([own.gamma / own.noise, own.alpha / own.noise])
    apart = 1 / (np.linalg.norm(np.linalg.pinv(change), axis=1) + TINY)
    found = np.linalg.norm(own.defect(), axis=0) / np.minimum(apart, np.linalg.norm(change, axis=0))
    return float(np.nan_to_num(found, nan=np.inf).max())


def _newton_step(own: Triples) -> tuple[np.ndarray, np.ndarray]:
    """How much of each head's weight to add to each other's, and the variance of that."""
    (count, heads), defect = own.alpha.shape, own.defect()
    step, variances = np.empty((2, heads, heads))
    for h in range(heads):
        slopes = own.gamma * (1 - own.alpha[:, h, None]) - own.beta - own.gamma[:, h, None] * own.alpha
        inverse = np.linalg.pinv(slopes / own.noise)
        step[:, h] = -inverse @ defect[:, h]
        # Each sample's own defect stands for its noise, which differs widely.
        variances[:, h] = inverse**2 @ defect[:, h] ** 2 * count / (count - heads)
    return step, variances
