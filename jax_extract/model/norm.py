"""The norm in front of a layer. Its gain and shift fold into the weights, so it has neither."""

from typing import Any, NamedTuple

NORM_NAMES = {"rms": "RMSNorm", "layer": "LayerNorm"}

SMALLEST_SQUARE = 1e-6
"""Entries of 1e-3 are smaller than any trained model's tokens. An ε far under their square has no
effect, so its error is measured against this."""


class Norm(NamedTuple):
    """`kind` is "rms" or "layer"."""

    kind: str
    epsilon: float

    def __call__(self, X: Any) -> Any:
        """Normalise along the last axis of an array of JAX or of NumPy."""
        if self.kind == "layer":
            X = X - X.mean(axis=-1, keepdims=True)
        square = (X * X).mean(axis=-1, keepdims=True) + self.epsilon
        # An ε that was too small to measure is held as 0, and still takes a zero token to zero.
        return X / (square + (square == 0)) ** 0.5

    def describe(self) -> str:
        return f"{NORM_NAMES[self.kind]} (ε = {self.epsilon:.3g})"
