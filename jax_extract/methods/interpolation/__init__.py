"""The paper's method: rational interpolation of the answers to ever longer sequences."""

from jax_extract.methods.interpolation.method import Interpolation

__all__ = ["Interpolation"]
