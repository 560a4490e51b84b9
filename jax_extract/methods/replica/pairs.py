"""Two plain units with nearly one writer, whose terms the decomposition cannot tell apart.

With one writer o their terms add up to (s_1 u_1 + s_2 u_2) oᵀ, where s_j is a unit's slope. Any
basis of the plane of u_1 and u_2 decomposes that as well. But only in the right one is each slope
σ′ of its own reader, so the two curves are fitted together in that plane.
"""

import jax
import numpy as np
from jaxtyping import Float

from jax_extract.methods.replica.activation import index_of, slope
from jax_extract.methods.stages.algebra import unit
from jax_extract.model.base import Array
from jax_extract.model.mlp import MLP, Linear
from jax_extract.numerics import gauss_newton
from jax_extract.numerics.arithmetic import norm
from jax_extract.numerics.decomposition import Terms

_MOST_FAILED = 16  # Tries, of a second or so each. After so many, the terms are something else.
_STARTS = 32  # Random ones. Several of them end in the best fit.
_ALIKE = 0.5  # The cosine to a pair's writer from which a term is taken to be a part of the pair.
_BETTER = 0.5  # The share of a term's own misfit under which a pair takes its place.
_OPTIONS = gauss_newton.Options(steps=100, damping=1e-2, retry_damping=1e-2, batched=True)


def read_pairs(
    terms: Terms, misfits: np.ndarray, tokens: Float[np.ndarray, "count width"], activation: str
) -> tuple[list[MLP], np.ndarray]:
    """Returns an MLP of two units for each pair, and which of the terms these replace.

    Args:
        terms: Those that no single unit explains.
        misfits: The share of each term's slopes that one unit misses.
    """
    writers = unit(terms.right.T)
    are_paired = np.zeros(terms.rank, dtype=bool)
    pairs = []
    failed = 0
    for lead in np.argsort(-terms.sizes):
        are_alike = (abs(writers @ writers[lead]) > _ALIKE) & ~are_paired
        if are_paired[lead] or are_alike.sum() < 2 or failed == _MOST_FAILED:
            continue
        pair, misfit = _fitted(terms.only(are_alike), writers[lead], tokens, activation)
        if misfit < _BETTER * misfits[lead]:
            pairs.append(pair)
            are_paired |= are_alike
        else:
            failed += 1
    return pairs, are_paired


def _fitted(
    terms: Terms, writer: np.ndarray, tokens: np.ndarray, activation: str
) -> tuple[MLP, float]:
    """Returns the two units that best give these terms along a writer, and the share they miss."""
    gradients = (terms.coefficients * (writer @ terms.right)) @ terms.left.T
    plane = np.linalg.svd(gradients, full_matrices=False).Vh[:2].T
    curves = _TwoCurves((gradients @ plane).reshape(-1, 1), tokens @ plane, index_of(activation))
    curves = jax.tree.map(lambda each: np.stack([each] * _STARTS), curves)
    starts = np.random.default_rng(0).standard_normal((_STARTS, 2, 3))
    found = gauss_newton.solve(curves, starts, _OPTIONS)

    best = np.nan_to_num(found.cost, nan=np.inf).argmin()
    readers = found.point[best].T
    up = Linear(plane @ readers[:-1], readers[-1])
    down = Linear(found.linear[best] * writer, np.zeros(len(writer)))
    return MLP(up, down, activation), np.sqrt(found.cost[best]) / norm(gradients)


class _TwoCurves(gauss_newton.Separable):
    """The gradient of two units in their plane. The point is their readers, each with a bias."""

    points: Float[Array, "count 2"]
    activation: Array

    def features(self, point: Float[Array, "2 3"]) -> Array:
        readers = point[:, :-1].T
        slopes = slope(self.activation, self.points @ readers + point[:, -1])
        gradients = (slopes - slopes.mean(axis=0))[:, None] * readers
        return gradients.reshape(self.points.size, 2)
