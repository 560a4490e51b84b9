"""Attention weights, read from shifts once the value maps are known.

A shift is Σ_h Σ_i g_hi (x_i − q)·M_h. With few enough tokens those vectors are independent, so
least squares gives every head's weight on every token from one answer.
"""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Float

from jax_extract.methods.stages.reader import Reader
from jax_extract.methods.stages.sphere import Sphere
from jax_extract.model.formula import Factored
from jax_extract.numerics.kernels import mapped, solver

WITNESSES, _FEW = 8, 16
"""Queries of a batch on which the overlap of those vectors is measured. It varies little, unless
they are few, and then it is cheap to measure for every query."""


class _Maps(NamedTuple):
    """The M_h = V_h·O_h as the kernel wants them. Without V, O is the whole map.

    Attributes:
        into: All V_h side by side.
        products: O_h·O_gᵀ, where that is smaller than the vectors whose products it gives.
    """

    into: Float[np.ndarray, "width heads*rank"] | None
    out: Float[np.ndarray, "heads rank outputs"]
    products: Float[np.ndarray, "heads rank heads*rank"] | None


@dataclasses.dataclass(frozen=True, eq=False)
class VectorReader(Reader):
    """`leak` is the share of one head's value map that may be left in another's."""

    maps: _Maps
    leak: float

    @classmethod
    def of(cls, sphere: Sphere, values: Factored, leak: float = 0.0) -> Self:
        """For value maps in units of the noise."""
        (left, out), (heads, rank, outputs) = values, values.right.shape
        compact = left is not None and heads * rank <= 2 * outputs
        products = out @ np.vstack(out).T if compact else None
        maps = _Maps(None if left is None else np.hstack(left), out, products)
        reader = cls(sphere, np.count_nonzero(out.any(axis=2), axis=1), np.zeros(1), maps, leak)
        dtype = np.float64 if left is None else reader.dtype  # Mixed maps may be ill-conditioned.
        return reader.but(maps=jax.tree.map(lambda array: array.astype(dtype), maps))

    def weights(
        self, x: np.ndarray, q: np.ndarray, places: np.ndarray
    ) -> tuple[Float[np.ndarray, "batch heads tokens"], Float[np.ndarray, "batch heads tokens"]]:
        dtype, (heads, rank, outputs) = self.maps.out.dtype, self.maps.out.shape
        shifts = self.sphere.shifts(np.concatenate([q[:, None], x], axis=1), places).astype(dtype)
        steps, size = (x - q[:, None]).astype(dtype), heads * x.shape[1]
        blind = self.sphere.blind(q)
        weights, lengths, misfit = mapped(
            _solve,
            self.maps,
            [steps, shifts, *([] if blind is None else [blind.astype(dtype)])],
            flops=2 * size * (rank * (x.shape[2] + outputs) + size * (rank + size)),
            entries=2 * size * outputs,
        )
        noise = np.sqrt(np.maximum(misfit / (outputs - size), np.median(misfit) / outputs))
        errors = noise[:, None, None] * self.overlap(steps) / lengths
        leaked = self.leak * np.sqrt(np.mean((weights * lengths) ** 2, axis=1, keepdims=True))
        return weights.astype(np.float64), np.hypot(errors, leaked / lengths).astype(np.float64)

    def covariances(self, steps: Float[np.ndarray, "batch tokens width"]) -> np.ndarray:
        """Of the weights of each query, head by head, for noise of size 1."""
        return np.linalg.inv(_gram(self.maps, _inner(self.maps, steps)))

    def overlap(
        self, steps: Float[np.ndarray, "batch tokens width"]
    ) -> Float[np.ndarray, "#batch heads #tokens"]:
        """How many times its overlap with the others multiplies the error of each weight."""
        each = self.heads * steps.shape[1] <= _FEW
        gram = _gram(self.maps, _inner(self.maps, steps if each else steps[:WITNESSES]))
        growth = abs(np.linalg.diagonal(np.linalg.inv(gram)) * np.linalg.diagonal(gram))
        growth = np.sqrt(growth.reshape(len(gram), self.heads, -1))
        return growth if each else np.median(growth, axis=(0, 2), keepdims=True)


def _inner(maps: _Maps, steps: Any) -> Any:
    """(x_i − q)·V_h, as [#heads, batch, tokens, rank]."""
    if maps.into is None:
        return steps[None]
    inner = steps.reshape(-1, steps.shape[2]) @ maps.into
    return inner.reshape(*steps.shape[:2], len(maps.out), -1).transpose(2, 0, 1, 3)


def _vectors(maps: _Maps, inner: Any) -> Any:
    """(x_i − q)·M_h, as [batch, heads·tokens, outputs]."""
    heads, (_, batch, tokens, rank) = len(maps.out), inner.shape
    vectors = (inner.reshape(-1, batch * tokens, rank) @ maps.out).reshape(heads, batch, -1)
    return vectors.swapaxes(0, 1).reshape(batch, heads * tokens, -1)


def _gram(maps: _Maps, inner: Any) -> Any:
    """The products of those vectors, as [batch, heads·tokens, heads·tokens]."""
    if maps.products is None:
        return (vectors := _vectors(maps, inner)) @ vectors.swapaxes(1, 2)
    heads, batch, tokens, rank = inner.shape
    halfway = inner.reshape(heads, -1, rank) @ maps.products
    halfway = halfway.reshape(heads, batch, tokens, heads, rank).transpose(1, 3, 0, 2, 4)
    halfway = halfway.reshape(batch, heads, heads * tokens, rank)
    return (inner.swapaxes(0, 1) @ halfway.swapaxes(2, 3)).reshape(batch, heads * tokens, -1)


def _solve(maps: _Maps, steps: Any, shifts: Any, blind: Any = None) -> tuple[Any, Any, Any]:
    """The weights, the lengths of their vectors, and the squared residual."""
    xp, inner, count = steps.__array_namespace__(), _inner(maps, steps), len(steps)
    out, shape = maps.out.reshape(-1, shifts.shape[1]), (count, len(maps.out), -1)
    vectors = _vectors(maps, inner) if maps.products is None else None
    gram = _gram(maps, inner) if vectors is None else vectors @ vectors.swapaxes(1, 2)
    inner = inner.swapaxes(0, 1)

    def products(rows: Any) -> Any:
        if vectors is not None:
            return vectors @ rows[..., None]
        return (inner @ (rows @ out.T).reshape(shape)[..., None]).reshape(count, -1, 1)

    def combined(weights: Any) -> Any:
        if vectors is not None:
            return (weights.reshape(count, 1, -1) @ vectors)[:, 0]
        return (weights[:, :, None] @ inner).reshape(count, -1) @ out

    def seen(rows: Any) -> Any:
        return rows if blind is None else rows - (rows * blind).sum(axis=1, keepdims=True) * blind

    if blind is not None:
        gram = gram - (hidden := products(blind)) * hidden.swapaxes(1, 2)
    solve, weights, residual = solver(gram), 0, seen(shifts)
    for _ in range(2):  # The second pass mends the rounding of the normal equations.
        weights += solve(products(residual)).reshape(shape)
        residual = seen(shifts - combined(weights))
    return weights, xp.sqrt(xp.linalg.diagonal(gram)).reshape(shape), (residual**2).sum(axis=1)
