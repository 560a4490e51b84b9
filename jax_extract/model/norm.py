"""The norms round a layer: x / √(mean(x²) + ε), after centring x if it is a LayerNorm.

A norm's gain and shift fold into the weights that follow it, so only one at the output has them.
"""

import math

import equinox as eqx
import jax
from jaxtyping import Float

from jax_extract.model.base import Array, Part, is_traced, require_axes

NORM_NAMES = {"rms": "RMSNorm", "layer": "LayerNorm"}

# Entries of 1e-3 are smaller than any trained model's tokens. An ε far under their square has no
# effect, so an error in ε is measured against at least this.
SMALLEST_SQUARE = 1e-6


class Norm(Part):
    """RMSNorm or LayerNorm.

    Attributes:
        kind: "rms" or "layer".
        epsilon: It is a leaf, so that models with different ε can be stacked for `vmap`. As in
            Flax it is not trained, so its gradient is zero.
    """

    kind: str = eqx.field(static=True)
    epsilon: float

    def __call__(self, X: Array) -> Array:
        """Normalises along the last axis."""
        epsilon = jax.lax.stop_gradient(self.epsilon) if is_traced(self) else self.epsilon
        return normalised(X, self.kind, epsilon)

    def describe(self) -> str:
        return f"{NORM_NAMES[self.kind]} (ε = {float(self.epsilon):.3g})"

    def require_valid(self) -> None:
        if self.kind not in NORM_NAMES or not 0 <= self.epsilon < math.inf:
            raise ValueError(f"there is no norm of kind {self.kind!r} with epsilon {self.epsilon}")


class OutputNorm(Part):
    """A norm after a layer. It takes in the layer's own `skip`, as in BERT's norm(x + attention).

    Attributes:
        residual: Whether the last token is added after the norm, as in Gemma's sandwich.
    """

    norm: Norm
    gain: Float[Array, " outputs"]
    shift: Float[Array, " outputs"]
    residual: bool = eqx.field(default=False, static=True)

    def __call__(self, outputs: Array, last: Array) -> Array:
        """Returns the answers, from the layer's outputs and the raw last tokens."""
        answers = self.gain * self.norm(outputs) + self.shift
        return answers + last if self.residual else answers

    def describe(self) -> str:
        return self.norm.describe() + (" and then a residual connection" if self.residual else "")

    def require_valid(self) -> None:
        require_axes(gain=(self.gain, "outputs"), shift=(self.shift, "outputs"))


def normalised(X: Array, kind: str, epsilon: Array = 0.0) -> Array:
    """The norm's formula, along the last axis."""
    if kind == "layer":
        X = X - X.mean(axis=-1, keepdims=True)
    square = (X * X).mean(axis=-1, keepdims=True) + epsilon
    # An ε that was too small to measure is held as 0, and still takes a zero token to zero.
    return X / (square + (square == 0)) ** 0.5
