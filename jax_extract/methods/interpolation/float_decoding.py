"""One decoding in floating point, as pure JAX functions.

The matrices are tiny, so they are factored by plain array operations. Those vectorise over
decodings on any device, which LAPACK's solvers and nonsymmetric `eig` do not.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jax_extract.methods.interpolation.matching import Decoded
from jax_extract.numerics.significance import TINY

_FURTHEST_POLE = 1e8
"""A score of ±18. Beyond it float64 cannot tell a pole from none, and it would only overflow."""

_ROOT_STEPS = 60
"""Weierstrass's iteration halves the error at worst, at a double root, and float64 has 53 bits."""


def least_squares(
    matrix: Float[Array, "rows columns *batch"], right: Float[Array, "rows sides *batch"]
) -> tuple[Float[Array, "columns sides *batch"], Float[Array, "rows sides *batch"]]:
    """The solution and its residual, by modified Gram–Schmidt. A zero column is ignored."""
    steps = []
    for _ in range(matrix.shape[1]):
        head, matrix = matrix[:, :1], matrix[:, 1:]
        dual = head * (1 / jnp.maximum(jnp.sum(head**2, axis=0), TINY))
        steps.append((jnp.sum(dual * matrix, axis=0), jnp.sum(dual * right, axis=0)))
        matrix, right = matrix - head * steps[-1][0], right - head * steps[-1][1]
    solution = right[:0]
    for couplings, part in reversed(steps):
        solution = jnp.concatenate(
            [(part - jnp.sum(couplings[:, None] * solution, axis=0))[None], solution]
        )
    return solution, right


def shares(scores: Float[Array, " heads"], samples: int) -> Float[Array, "samples heads"]:
    """The attention r_h / (m + r_h) that each head gives to q+u, for each m."""
    r = jnp.exp(scores)
    return r / (np.arange(1.0, samples + 1)[:, None] + r)


def decode(R: Float[Array, " samples"], heads: int) -> Decoded:
    """Poles and residues of R, by rising score.

    With Q(m) = Π (m + r_h), the product Q·R is a polynomial of degree under H. Its H-th
    differences therefore vanish, which is linear in Q's coefficients.
    """
    m = np.arange(1.0, len(R) + 1)
    differences = jnp.diff(R[:, None] * m[:, None] ** np.arange(heads + 1), heads, axis=0)
    coefficients = least_squares(differences[:, :-1], -differences[:, -1:])[0][:, 0]
    roots = _roots(coefficients)
    # Noise can turn two close poles into a complex pair. Part them along the real line.
    r = jnp.clip(
        jnp.nan_to_num(roots.imag - roots.real, nan=1.0), 1 / _FURTHEST_POLE, _FURTHEST_POLE
    )
    scores = jnp.sort(jnp.log(r))
    return Decoded(scores, least_squares(shares(scores, len(R)), R[:, None])[0][:, 0])


def _roots(coefficients: Float[Array, " degree"]) -> Array:
    """Roots of the monic polynomial with these lower coefficients, lowest first."""
    degree = len(coefficients)
    if degree == 1:
        return -coefficients + 0j
    if degree == 2:
        constant, linear = coefficients
        larger = -(linear + jnp.copysign(1, linear) * jnp.sqrt(linear**2 - 4 * constant + 0j)) / 2
        return jnp.stack([larger, constant / larger])

    def weierstrass(_: int, roots: Array) -> Array:
        value = jnp.ones_like(roots)
        for k in reversed(range(degree)):
            value = value * roots + coefficients[k]
        return roots - value / jnp.prod(roots[:, None] - roots + np.eye(degree), axis=1)

    radius = jnp.abs(coefficients[0]) ** (1 / degree)
    # Starts are turned off the real line, from which the iteration could not leave.
    start = radius * np.exp(2j * np.pi * (np.arange(degree) + 0.3) / degree)
    return jax.lax.fori_loop(0, _ROOT_STEPS, weierstrass, start)
