"""How far answers move when a model's parts are a little wrong, from JAX's derivatives.

Near one sequence, any model's answer is linear in each head's mean token, with some slopes s_h.
So a head adds Σ_i softmax(scores)_i (s_h·x_i) to it. JAX differentiates that sum in the scores,
for one head and one sequence to a row. The rows have the same shape whatever the model's width.

Derivatives hold while scores move only a little, as on probes. `judge.py` covers any other input.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jax_extract.model import formula
from jax_extract.model.attention import Attention
from jax_extract.model.base import Array
from jax_extract.model.estimate import Errors
from jax_extract.numerics import devices
from jax_extract.numerics.arithmetic import norms
from jax_extract.numerics.significance import TINY

_BLOCK_TOKENS = 2**13  # Rows are sent in blocks of one size, so that a new batch compiles nothing.
_SHORTEST_PADDED = 256  # Shorter rows would save less time than their compilation takes.


class Sensitivity(NamedTuple):
    """The derivatives of each answer.

    Attributes:
        scores: In each score.
        vectors: In each entry of a head's b_h(q) = W_h q + w_h, squared.
        values: In each entry of its v_h, squared, while one token's answer stays as it is.
        factor: In a common factor of all its scores.
        curvature: The second derivatives in that factor, and along a random unit change of b_h(q).
    """

    scores: Float[np.ndarray, "batch heads length"]
    vectors: Float[np.ndarray, "batch heads width"]
    values: Float[np.ndarray, "batch heads width"]
    factor: Float[np.ndarray, "batch heads"]
    curvature: Float[np.ndarray, "batch heads 2"]

    def deviations(self, heads: Attention, variances: Errors, tokens: Array) -> tuple[Array, Array]:
        """Returns two standard deviations of a right model's residual on each probe.

        The first is from the errors in the weights. The second is from the black box's rounding of
        its scores, for a relative noise of 1.
        """
        last = tokens[:, -1] ** 2
        # A head that is called uniform is allowed no error in W, which puts that to the test.
        uncertain = (norms(heads.score_factors.compact()) > 0) | bool(heads.positions)
        of_scores = self.vectors * vector_variances(variances, last) * uncertain[:, None]
        variance = of_scores.sum(axis=(1, 2)) + linear_variance(variances, self.values, last)
        # The black box rounds each whole score x·b(q), though only their differences matter.
        terms = squared_vectors(heads, last) @ tokens.mT**2
        if not heads.is_bare:  # These probes have large scores, whose terms all add up.
            terms += unmasked(formula.scores(heads.score_factors, tokens, heads.positions)) ** 2
        return np.sqrt(variance), np.sqrt(np.sum(self.scores**2 * terms, axis=(1, 2)))


def sensitivity(
    heads: Attention, slopes: Float[np.ndarray, "#batch heads width"], tokens: np.ndarray
) -> Sensitivity:
    """Returns the derivatives of float64 heads, on tokens that have passed any norm."""
    steps = tokens - tokens[:, -1:]
    scores = formula.scores(heads.score_factors, tokens, heads.positions)
    values = slopes @ steps.mT
    # Measured from the top token's value, a saturated head's tiny derivatives do not cancel.
    values = values - np.take_along_axis(values, scores.argmax(axis=2)[..., None], axis=2)
    biases = heads.filled_positions.bias(np.arange(tokens.shape[1])[::-1])
    unbiased = unmasked(scores - biases)
    change = np.random.default_rng(0).standard_normal((len(tokens), heads.heads, heads.width))
    random = change @ steps.mT / heads.width**0.5
    gradient, curvature = _in_blocks(np.stack([scores, values, unbiased, random], axis=3))

    vectors = (gradient @ steps) ** 2
    if heads.positions:
        # Each distance has its own error, which is relative to its bias where that is larger.
        shares = biases / (norms(heads.score_factors.compact())[:, None] + TINY)
        vectors = (gradient**2 * np.clip(shares**2, 1, 1 / np.finfo(float).eps)) @ tokens**2
    mean_steps = formula.softmax(scores) @ steps
    return Sensitivity(gradient, vectors, mean_steps**2, np.vecdot(gradient, unbiased), curvature)


def linear_variance(variances: Errors, values: Array, last: Array) -> Float[Array, " batch"]:
    """Returns what errors in v, skip and offset give, from the squares that multiply them."""
    of_values = (values * variances.v).sum(axis=(1, 2))
    return of_values + (last * variances.linear).sum(axis=1) + variances.offset


def vector_variances(variances: Errors, last: Array) -> Float[Array, "batch heads #width"]:
    """Returns the variance of each entry of b_h(q), from the squares of q."""
    last = last.sum(axis=1, keepdims=True) if variances.W.shape[2] == 1 else last
    return (variances.W @ last.T).transpose(2, 0, 1) + variances.w


def squared_vectors(heads: Attention, last: Array) -> Float[Array, "batch heads width"]:
    """Returns the square to expect of each entry of b_h(q), were its terms of random sign."""
    return formula.score_vectors(jax.tree.map(lambda each: each**2, heads.score_factors), last)


def readout_slopes(model: Any, X: np.ndarray, readouts: np.ndarray) -> np.ndarray:
    """Returns each readout's slope in each mean token, as [#batch, heads, width, readouts]."""
    if len(readouts) > 1:  # Reading the outputs out first keeps the values small.
        left, right = model.value_factors
        model = model.but(value_factors=formula.Factored(left, right @ readouts))
    return model.slopes(X)


def random_readouts(outputs: int | None, most: int, rng: np.random.Generator) -> np.ndarray:
    """Returns orthonormal columns. An error in any output shows in them, whatever recovery read."""
    return np.linalg.qr(rng.standard_normal((outputs or 1, min(outputs or 1, most))))[0]


def unmasked(scores: Any) -> Any:
    """Returns scores with 0 in place of the −∞ of masked tokens."""
    return scores.__array_namespace__().nan_to_num(scores, neginf=0)


def padded_length(length: int) -> int:
    """Rounds a length up to 256, 1,024 and so on, so that few shapes are compiled."""
    return max(4 ** int(np.ceil(np.log2(length) / 2)), _SHORTEST_PADDED)


@jax.jit
@jax.vmap
def row_derivatives(row: Float[jax.Array, "length 4"]) -> tuple[jax.Array, jax.Array]:
    """Returns a mean value's gradient in the scores, and its curvature in two directions.

    Args:
        row: For each token, its score, its value, and its score's change in each direction.
    """
    scores, values, directions = row[:, 0], row[:, 1], row[:, 2:].T
    gradient, hessian = jax.linearize(jax.grad(lambda s: formula.softmax(s) @ values), scores)
    return gradient, (jax.vmap(hessian)(directions) * directions).sum(axis=1)


def _in_blocks(rows: Float[np.ndarray, "batch heads length 4"]) -> tuple[np.ndarray, np.ndarray]:
    """Returns `row_derivatives` of any number of rows, of any length."""
    batch, heads, length, _ = rows.shape
    count, padded = batch * heads, padded_length(length)
    size = max(_BLOCK_TOKENS // padded, 1)
    found = []
    with devices.full_precision():
        for part in np.split(rows.reshape(count, length, 4), range(size, count, size)):
            block = np.zeros((size, padded, 4))
            block[: len(part), :length] = part
            block[:, length:, 0] = -np.inf
            gradient, curvature = jax.device_get(row_derivatives(block))
            found.append(np.hstack([gradient[:, :length], curvature])[: len(part)])
    table = np.concatenate(found).reshape(batch, heads, length + 2)
    return table[..., :length], table[..., length:]
