"""Each head's attention weights, read from differences once the value maps are known.

A difference is Σ_h Σ_i g_hi (x_i − q)·M_h. With few enough tokens those vectors are independent, so
least squares gives every head's weight on every token from one answer. The logarithm of a weight is
the token's score, less a constant. The stages that read scores see the black box only in this way.
"""

import abc
import dataclasses
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jax_extract.common.immutable import Immutable
from jax_extract.methods.stages.effort import Measured
from jax_extract.methods.stages.sphere import Sphere
from jax_extract.model.formula import Factored
from jax_extract.numerics.kernels import Kernel
from jax_extract.numerics.regression import refined, solver
from jax_extract.numerics.significance import Z_RARE

OVERLAP_SAMPLES = 8  # Queries that show the overlap of the vectors, which varies little.
_FEW_VECTORS = 16  # With no more than these it does vary, and is cheap to find for every query.

# A weight must exceed its error to this power: 25 times it in float32, and 1,600 times in float64.
# Rounding has heavy tails, and noise that passed for a weight would give a grossly wrong score.
_CLEAR = 0.8


@dataclasses.dataclass(frozen=True, eq=False)
class Reader(Immutable, abc.ABC):
    """A way to see attention weights. Tokens and places are as for `Sphere.differences`.

    Results are [batch, heads, tokens]. A logarithm whose weight is lost in the noise is 0, with an
    infinite variance.
    """

    sphere: Sphere
    ranks: np.ndarray  # The rank to expect in each head's scores.
    rounding: np.ndarray  # The error of each head's scores within the black box.

    @abc.abstractmethod
    def weights(self, x: np.ndarray, q: np.ndarray, places: np.ndarray) -> Measured:
        """Returns the total weight on each x."""

    def logs(self, weights: Measured) -> Measured:
        """Returns the logarithms of weights, with a last column for all the copies of q."""
        value = np.append(weights.value, 1 - weights.value.sum(axis=2, keepdims=True), axis=2)
        variance = np.append(weights.variance, weights.variance.sum(axis=2, keepdims=True), axis=2)
        seen = value > np.maximum(Z_RARE * variance**0.5, variance ** (_CLEAR / 2))
        value = np.where(seen, value, 1)
        variance = variance / value**2 + self.rounding[:, None] ** 2
        return Measured(np.log(value), np.where(seen, variance, np.inf))

    def logits(self, weights: Measured) -> Measured:
        """Returns the logarithm of each weight over that on the copies of q."""
        logs = self.logs(weights)
        return logs.at(np.s_[..., :-1]).less(logs.at(np.s_[..., -1:]))

    def scores(self, x: np.ndarray, q: np.ndarray, distances: np.ndarray) -> Measured:
        """Returns each x's score, less a constant that depends only on q and on its distance."""
        return self.logits(self.weights(x, q, places_at(distances[None])))


def places_at(distances: np.ndarray, length: int | None = None) -> np.ndarray:
    """Returns the places that put tokens at these distances [#batch, tokens] among copies of q."""
    places = np.zeros((len(distances), length or distances.max() + 1), dtype=int)
    np.put_along_axis(places, -1 - distances, 1 + np.arange(distances.shape[1]), axis=1)
    return places


class _Maps(NamedTuple):
    """The value maps M_h = V_h·O_h, arranged for `_solve`."""

    into: Any  # All V_h side by side, [width, heads·rank], or None if O_h is the whole map.
    out: Any  # [heads, rank, outputs].
    products: Any  # All O_h·O_gᵀ, [heads, rank, heads·rank], or None if that would save no work.

    def inner(self, steps: Any) -> Any:
        """Returns (x_i − q)·V_h, as [#heads, batch, tokens, rank]."""
        if self.into is None:
            return steps[None]
        inner = steps.reshape(-1, steps.shape[2]) @ self.into
        return inner.reshape(*steps.shape[:2], len(self.out), -1).transpose(2, 0, 1, 3)

    def gram(self, inner: Any) -> Any:
        """Returns the products of all (x_i − q)·M_h, as [batch, heads·tokens, heads·tokens]."""
        heads = len(self.out)
        _, batch, tokens, rank = inner.shape
        flat = inner.reshape(-1, batch * tokens, rank)
        if self.products is None:
            vectors = (flat @ self.out).reshape(heads, batch, -1).swapaxes(0, 1)
            vectors = vectors.reshape(batch, heads * tokens, -1)
            return vectors @ vectors.mT
        halfway = (flat @ self.products).reshape(heads, batch, tokens, heads, rank)
        halfway = halfway.transpose(1, 3, 0, 2, 4).reshape(batch, heads, heads * tokens, rank)
        return (inner.swapaxes(0, 1) @ halfway.mT).reshape(batch, heads * tokens, -1)


@dataclasses.dataclass(frozen=True, eq=False)
class VectorReader(Reader):
    """Reads the weights of all heads at once, from vector answers."""

    kernel: Kernel
    leak: float  # The share of one head's value map that may be left in another's.

    @classmethod
    def of(cls, sphere: Sphere, values: Factored, leak: float = 0.0) -> Self:
        """Makes a reader from value maps in units of the noise."""
        left, out = values
        heads, rank, outputs = out.shape
        maps = _Maps(None, out, None)  # Whole maps may be ill-conditioned, and so stay in float64.
        if left is not None:
            products = out @ np.vstack(out).T if heads * rank <= 2 * outputs else None
            maps = _Maps(np.hstack(left), out, products)
            maps = jax.tree.map(lambda array: array.astype(sphere.dtype), maps)
        ranks = np.count_nonzero(out.any(axis=2), axis=1)
        return cls(sphere, ranks, np.zeros(1), Kernel(_solve, maps), leak)

    def weights(self, x: np.ndarray, q: np.ndarray, places: np.ndarray) -> Measured:
        steps = np.subtract(x, q[:, None], out=np.empty(x.shape, self.kernel.shared.out.dtype))
        return self.solved(steps, *self.sphere.observe(x, q, places))

    def solved(self, steps: np.ndarray, differences: np.ndarray, blind: Any) -> Measured:
        """Returns the weights on the steps that explain these differences. It asks nothing."""
        out = self.kernel.shared.out
        heads, rank, outputs = out.shape
        steps = steps.astype(out.dtype, copy=False)
        rows = [steps, differences.astype(out.dtype)]
        rows += [] if blind is None else [blind.astype(out.dtype)]
        size = heads * steps.shape[1]
        work = 2 * size * (rank * (steps.shape[2] + outputs) + size * (rank + size))
        found = self.kernel(*rows, work=work)
        weights, squared_lengths, misfit = (each.astype(np.float64) for each in found)
        # The outputs that are to spare show each answer's noise. None is taken to be under average.
        noise = np.maximum(misfit / (outputs - size), np.nanmedian(misfit) / outputs)
        variance = noise[:, None, None] * self.inflation(steps)
        variance = variance + self.leak**2 * np.mean(weights**2 * squared_lengths, 1, keepdims=True)
        return Measured(weights, variance / squared_lengths)

    def gram(self, steps: np.ndarray) -> np.ndarray:
        """Returns the normal matrix of each query's weights, given its steps x − q."""
        maps = self.kernel.shared
        return maps.gram(maps.inner(steps))

    def overlap(self, tokens: int) -> np.ndarray:
        """Returns the `inflation` of some random queries with so many tokens."""
        return self.inflation(self.sphere.draw(OVERLAP_SAMPLES, tokens))

    def inflation(self, steps: np.ndarray) -> np.ndarray:
        """Returns the factor by which the overlap of the vectors raises each weight's variance."""
        heads = len(self.ranks)
        for_each = heads * steps.shape[1] <= _FEW_VECTORS
        gram = self.gram(steps if for_each else steps[:OVERLAP_SAMPLES])
        factors = abs(np.linalg.diagonal(np.linalg.inv(gram)) * np.linalg.diagonal(gram))
        factors = factors.reshape(len(gram), heads, -1)
        return factors if for_each else np.median(factors, axis=(0, 2), keepdims=True)


def _solve(maps: _Maps, steps: Any, differences: Any, blind: Any = None) -> tuple[Any, Any, Any]:
    """Returns the weights, the squared lengths of their vectors, and the squared residual."""
    count, outputs = differences.shape
    by_head = (count, len(maps.out), -1)
    out = maps.out.reshape(-1, outputs)
    inner = maps.inner(steps)
    by_query = inner.swapaxes(0, 1)

    def visible(rows: Any) -> Any:
        """Removes each row's part along its blind direction."""
        return rows if blind is None else rows - (rows * blind).sum(axis=1, keepdims=True) * blind

    def predict(weights: Any) -> Any:
        """Returns the differences that these weights would give."""
        return visible((weights.reshape(by_head)[:, :, None] @ by_query).reshape(count, -1) @ out)

    def products(rows: Any) -> Any:
        """Returns each row's products with all of its query's (x_i − q)·M_h."""
        return (by_query @ (rows @ out.T).reshape(by_head)[..., None]).reshape(count, -1, 1)

    gram = maps.gram(inner)
    if blind is not None:
        gram -= products(blind) * products(blind).mT
    divide = solver(gram)
    weights, residuals = refined(lambda rows: divide(products(rows)), predict, visible(differences))
    squared_lengths = gram.diagonal(axis1=1, axis2=2).reshape(by_head)
    return weights.reshape(by_head), squared_lengths, (residuals**2).sum(axis=1)
