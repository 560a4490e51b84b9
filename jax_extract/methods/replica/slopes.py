"""The derivative of what the layers add, at each of some tokens.

At a token n it is a linear part, the same everywhere, and one rank-one term for each unit:

    J(n) = Σ_h v_h + Σ_j σ′(u_j·n + b_j) u_j o_jᵀ

A gated unit has two terms with the same o_j, one for each of its readers. Whatever the activation,
the derivatives at a few dozen tokens are therefore a tensor whose decomposition gives every u_j and
o_j, and each unit's slope at each token.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jax_extract.methods.replica.stream import Stream
from jax_extract.numerics import geometry
from jax_extract.numerics.decomposition import Unknown

_STEP = 2.0  # Times the root of the relative rounding. Curvature and rounding then err alike.


class Slopes(NamedTuple):
    """Tokens, and the derivative at each."""

    tokens: Float[np.ndarray, "count width"]
    slices: Float[np.ndarray, "count width outputs"]


def ask_slopes(stream: Stream, tokens: np.ndarray, rng: np.random.Generator) -> Slopes:
    """Measures the derivative at each token, with one query for each dimension and one more."""
    stream.view.require(len(tokens) * (stream.width + 1))
    step = _step(stream)
    slices = np.empty((len(tokens), stream.width, stream.outputs))
    for index, token in enumerate(tokens):
        basis = geometry.basis(rng, stream.width)
        added = stream.added(np.vstack([token, token + step * basis]), stream.slope_size)
        slices[index] = basis.T @ (added[1:] - added[0]) / (step * stream.width)
    return Slopes(tokens, slices)


def slope_noise(stream: Stream) -> float:
    """Returns the error that rounding gives an entry of a derivative."""
    return stream.slope_rounding * math.sqrt(2 / stream.width) / _step(stream)


def hidden_parts(stream: Stream, tokens: np.ndarray) -> Unknown:
    """Returns what the norms hide of each derivative.

    A norm in front allows no move along the token. A final norm hides what is added along it, and
    that hidden part then turns with the token, which adds a multiple of the identity.
    """
    if not stream.final_norm:
        return Unknown(tokens if stream.norm else None)
    return Unknown(tokens, stream.hidden_directions(tokens), turning(stream))


def turning(stream: Stream) -> Float[np.ndarray, "width width"]:
    """Returns the identity on the tokens that the layers see."""
    return np.eye(stream.width) - (stream.norm == "layer") / stream.width


def _step(stream: Stream) -> float:
    return _STEP * math.sqrt(stream.slope_rounding / stream.spread)
