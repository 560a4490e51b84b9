"""A preconditioner for the weights of any model, from the gradients of random residuals.

Such a gradient G has JᵀJ for its covariance. For a matrix of weights that is nearly a Kronecker
product, of one matrix over its rows and one over its columns, as K-FAC and Shampoo assume. The two
are estimated as the means of G·Gᵀ and Gᵀ·G.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jax_extract.numerics.gauss_newton import LinearMap, Point, inverse_root

_PROBES = 16  # Random gradients. An MLP's matrix, four times as wide as tall, needs a dozen.
_SAMPLES_A_ROW = 3  # With fewer, only the diagonal of a factor is used.
_RIDGE = 1e-3  # Of the mean curvature. Many moves, such as a change of a head's basis, have none.


def kronecker_preconditioner(residuals: Callable[[Point], Array], point: Point) -> LinearMap:
    """Returns a map R of points such that J·R has about orthonormal columns."""
    at_point, pull_back = jax.vjp(residuals, point)

    def squares(key: Array) -> Any:
        (gradient,) = pull_back(jax.random.normal(key, at_point.shape, at_point.dtype))
        matrices = [_as_matrices(leaf).astype(float) for leaf in jax.tree.leaves(gradient)]
        return [(each @ each.mT, each.mT @ each) for each in matrices]

    def add(sums: Any, key: Array) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, sums, squares(key)), None

    keys = jax.random.split(jax.random.key(0), _PROBES)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(squares, keys[0]))
    sums, _ = jax.lax.scan(add, zeros, keys)
    roots = [jax.lax.map(_roots, each) for each in sums]

    def precondition(move: Point) -> Point:
        leaves, structure = jax.tree.flatten(move)
        pairs = zip(leaves, roots, strict=True)
        moved = [(a @ _as_matrices(leaf) @ b).reshape(leaf.shape) for leaf, (a, b) in pairs]
        return jax.tree.unflatten(structure, moved)

    return precondition


def _as_matrices(leaf: Array) -> Float[Array, "stack rows columns"]:
    return leaf.reshape(-1, *jnp.atleast_2d(leaf).shape[-2:])


def _roots(sums: tuple[Array, Array]) -> tuple[Array, Array]:
    """Returns A and B that whiten a gradient G as A·G·B, given the sums of G·Gᵀ and of Gᵀ·G."""
    rows, columns = sums
    total = jnp.trace(rows)

    def root(squares: Array, samples: int) -> Array:
        size = len(squares)
        if samples < _SAMPLES_A_ROW * size:
            squares = jnp.diag(jnp.diag(squares))
        return inverse_root(squares + _RIDGE * total / size * jnp.eye(size))

    left = root(rows, _PROBES * len(columns))
    return left * jnp.sqrt(_PROBES * total), root(columns, _PROBES * len(rows))
