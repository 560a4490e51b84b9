"""Solves exactly for the few rank-one terms that alternating least squares leaves tangled.

Trained MLPs hold pairs of nearly opposite units, whose terms almost cancel. Under a ridge, such a
pair settles as two distorted terms, or as three or four smaller ones. But these span only two
directions along each axis, and a tensor whose rank is no more than its sides is decomposed exactly
by one eigenproblem (Jennrich's algorithm).
"""

import numpy as np
from scipy.sparse.csgraph import connected_components

_LINKED = 0.7  # The cosine, along the second or the third axis, that links terms into a tangle.
_ALIKE = 0.5  # Two terms hardly cancel unless they have this cosine along both.
_LARGEST = 32  # Terms. A larger cluster is a direction that many share, and no tangle.
_CLOSE = 0.1  # The share of a tangle by which the fewer terms may miss it.

Factors = list[np.ndarray]  # Three matrices, with a column for each term.


def untangled(
    tensor: np.ndarray, factors: Factors, sizes: np.ndarray
) -> tuple[Factors, np.ndarray]:
    """Returns factors and sizes again. A term that is no longer needed has the size 0.

    Args:
        tensor: What all the terms together approximate.
        factors: Their columns have norm 1.
        sizes: The norm of each term. Those of size 0 are left alone.
    """
    factors = [each.copy() for each in factors]
    sizes = sizes.copy()
    alive = np.flatnonzero(sizes)
    # The first axis may be short, and unrelated terms are then alike along it by chance.
    cosines = [abs(each[:, alive].T @ each[:, alive]) for each in factors[1:]]
    links = np.maximum(*cosines) > _LINKED
    _, labels = connected_components(links, directed=False)
    counts = np.bincount(labels)
    for label in np.flatnonzero((counts > 1) & (counts <= _LARGEST)):
        members = labels == label
        terms = alive[members]
        if len(terms) == 2 and min(each[members][:, members].min() for each in cosines) < _ALIKE:
            continue
        if solved := _solved(tensor, factors, sizes, terms):
            lengths = [np.linalg.norm(each, axis=0) for each in solved]
            kept = terms[: len(lengths[0])]
            sizes[terms] = 0
            sizes[kept] = np.prod(lengths, axis=0)
            for factor, columns, length in zip(factors, solved, lengths, strict=True):
                factor[:, kept] = columns / length
    return factors, sizes


def _solved(
    tensor: np.ndarray, factors: Factors, sizes: np.ndarray, terms: np.ndarray
) -> Factors | None:
    """Returns the fewest terms that make up what all others leave in the span of these."""
    bases = [np.linalg.qr(each[:, terms])[0] for each in factors]
    # The tangle's own sum will not do: it lacks the small part that tells the two units apart.
    others = np.where(np.isin(np.arange(len(sizes)), terms), 0, sizes)
    projected = [basis.T @ each for basis, each in zip(bases, factors, strict=True)]
    core = np.einsum("abc,ai,bj,ck->ijk", tensor, *bases, optimize=True)
    core = core - np.einsum("t,it,jt,kt->ijk", others, *projected, dtype=float)
    own = [each[:, terms] for each in projected]
    missed_now = np.linalg.norm(core - np.einsum("t,it,jt,kt->ijk", sizes[terms], *own))
    unfolded = [np.moveaxis(core, axis, 0).reshape(core.shape[axis], -1) for axis in range(3)]
    axes = [np.linalg.svd(each, full_matrices=False)[0] for each in unfolded]
    for rank in range(2, min(len(terms), *core.shape) + 1):
        spans = [each[:, :rank] for each in axes]
        found = _jennrich(np.einsum("abc,ai,bj,ck->ijk", core, *spans, optimize=True))
        found = [span @ each for span, each in zip(spans, found, strict=True)]
        missed = np.linalg.norm(core - np.einsum("aj,bj,cj->abc", *found))
        if missed < (_CLOSE * np.linalg.norm(core) if rank < len(terms) else missed_now):
            return [basis @ each for basis, each in zip(bases, found, strict=True)]
    return None


def _jennrich(core: np.ndarray) -> Factors:
    """Slices A·D·Bᵀ differ only in the diagonal D, so A is the eigenvectors of a ratio of two."""
    _, first = np.linalg.eig(core[..., 1] @ np.linalg.pinv(core[..., 0]))
    first = first.real
    rest = np.tensordot(np.linalg.pinv(first), core, axes=1)
    second, strengths, third = np.linalg.svd(rest)
    return [first * strengths[:, 0], second[..., 0].T, third[:, 0].T]
