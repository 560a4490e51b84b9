"""What stands between the residual stream and the answers: a final norm, and a linear map.

For a huge single token, the residual stream is that token. So a basis of such tokens gives the map.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jax_extract.common.status import Failure, Status
from jax_extract.engine.view import View
from jax_extract.model.mlp import Linear
from jax_extract.model.norm import normalised
from jax_extract.numerics import geometry
from jax_extract.numerics.arithmetic import rms
from jax_extract.numerics.significance import TINY, Z_USUAL

_TESTS = 8  # Tokens. Every output of each is a measurement, so a few suffice.
_SMALL = 1e-2  # A share of an answer that is negligible beside a real change of it.
_NULL = 1e-3  # Under LayerNorm a basis spans one dimension fewer, which only rounding would fill.


class OutputMap(NamedTuple):
    """The kind of any final norm, the map after it, and the share of an answer that they miss."""

    final_norm: str | None
    readout: Linear
    misfit: float

    def inverse(self, rounding: float) -> Float[np.ndarray, "outputs width"]:
        """Returns the map from answers back to the stream, or to what the norm makes of that."""
        left, strengths, right = np.linalg.svd(self.readout.kernel, full_matrices=False)
        rank = len(left) - (self.final_norm == "layer")
        if not strengths[rank - 1] > Z_USUAL * max(self.misfit, rounding) * rms(strengths):
            raise Failure(
                Status.INSUFFICIENT_PRECISION,
                "The answers do not show every direction of the residual stream above their noise. "
                "Give the Oracle the whole hidden state, or more logits.",
            )
        return (right[:rank].T / strengths[:rank]) @ left[:, :rank].T


def read_output_map(
    view: View, size: float, is_bounded: bool, extrapolated: bool, rng: np.random.Generator
) -> OutputMap:
    """Reads the map from tokens of one huge size.

    Args:
        is_bounded: Whether answers stop growing with the tokens, as they do under a final norm.
        extrapolated: Whether to cancel the O(1/t) that even the largest tokens leave under a cap.
    """
    final = None
    if is_bounded:
        x = normalised(rng.standard_normal((_TESTS, 1, view.width)), "layer")
        plus, minus, moved = view.ask_each(size * x, -size * x, size * (x + 1))
        final = "layer" if rms(moved - plus) < _SMALL * rms(plus - minus) else "rms"

    def ask(tokens: np.ndarray) -> np.ndarray:
        whole = view.ask(size * tokens[:, None])
        if not extrapolated:
            return whole
        return 2 * whole - view.ask(size / 2 * tokens[:, None]) * (1 if final else 2)

    def stream(tokens: np.ndarray) -> np.ndarray:
        return normalised(tokens, final) if final else size * tokens

    tests = normalised(rng.standard_normal((_TESTS, view.width)), "rms")
    rows = geometry.basis(rng, view.width)
    answers, plus, minus = map(ask, (rows, tests, -tests))
    offset = np.mean(plus + minus, axis=0) / 2
    matrix = np.linalg.lstsq(stream(rows), answers - offset, rcond=_NULL)[0]
    misfit = rms(stream(tests) @ matrix + offset - plus) / (rms(plus - offset) + TINY)
    # With no final norm, a constant is lost in the rounding here. The last layer's bias takes it.
    return OutputMap(final, Linear(matrix, offset * bool(final)), misfit)
