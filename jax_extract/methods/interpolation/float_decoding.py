"""One decoding in floating point, as pure JAX functions.

With Q(m) = Π_h (m + r_h), the product Q·R is a polynomial of degree under H. Its H-th differences
therefore vanish, which is a linear equation in the coefficients of Q.

The matrices are tiny, so plain array operations factor them. Those vectorise over decodings on any
device, which LAPACK's solvers and nonsymmetric `eig` do not.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jax_extract.methods.interpolation.matching import Decoded
from jax_extract.numerics.significance import TINY

_FURTHEST_POLE = 1e8  # A score of ±18. Beyond it, float64 cannot tell a pole from none.
_ROOT_STEPS = 60  # Each halves the error at worst, at a double root, and float64 has 53 bits.


def decode(R: Float[Array, " samples"], heads: int) -> Decoded:
    """Returns the scores and values that the samples of R give, by rising score."""
    m = np.arange(1.0, len(R) + 1)
    differences = jnp.diff(R[:, None] * m[:, None] ** np.arange(heads + 1), heads, axis=0)
    roots = _roots(least_squares(differences[:, :-1], -differences[:, -1:])[0][:, 0])
    # Noise can turn two close poles into a complex pair. Part them along the real line.
    r = jnp.nan_to_num(roots.imag - roots.real, nan=1.0)
    scores = jnp.sort(jnp.log(jnp.clip(r, 1 / _FURTHEST_POLE, _FURTHEST_POLE)))
    return Decoded(scores, least_squares(gates(scores, len(R)), R[:, None])[0][:, 0])


def gates(scores: Float[Array, " heads"], samples: int) -> Float[Array, "samples heads"]:
    """Returns the weight r_h / (m + r_h) that each head gives to q+u, for each m."""
    r = jnp.exp(scores)
    return r / (np.arange(1.0, samples + 1)[:, None] + r)


def least_squares(
    matrix: Float[Array, "rows columns *batch"], right: Float[Array, "rows sides *batch"]
) -> tuple[Float[Array, "columns sides *batch"], Float[Array, "rows sides *batch"]]:
    """Returns the solution and its residual, by modified Gram–Schmidt. Zero columns are ignored."""
    if matrix.shape[1] == 0:
        return right[:0], right
    first, others = matrix[:, :1], matrix[:, 1:]
    dual = first * (1 / jnp.maximum(jnp.sum(first**2, axis=0), TINY))
    in_others = jnp.sum(dual * others, axis=0)
    in_right = jnp.sum(dual * right, axis=0)
    rest, residual = least_squares(others - first * in_others, right - first * in_right)
    own = in_right - jnp.sum(in_others[:, None] * rest, axis=0)
    return jnp.concatenate([own[None], rest]), residual


def _roots(coefficients: Float[Array, " degree"]) -> Array:
    """Returns the complex roots of the monic polynomial with these coefficients, lowest first."""
    degree = len(coefficients)
    if degree == 1:
        return -coefficients + 0j
    if degree == 2:
        constant, linear = coefficients
        larger = -(linear + jnp.copysign(1, linear) * jnp.sqrt(linear**2 - 4 * constant + 0j)) / 2
        return jnp.stack([larger, constant / larger])

    def weierstrass_step(_: int, roots: Array) -> Array:
        values = jnp.polyval(jnp.append(coefficients, 1)[::-1], roots, unroll=degree + 1)
        return roots - values / jnp.prod(roots[:, None] - roots + np.eye(degree), axis=1)

    radius = jnp.abs(coefficients[0]) ** (1 / degree)
    # Starts are turned off the real line, which the iteration could not leave.
    start = radius * np.exp(2j * np.pi * (np.arange(degree) + 0.3) / degree)
    return jax.lax.fori_loop(0, _ROOT_STEPS, weierstrass_step, start)
