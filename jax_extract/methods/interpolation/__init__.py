"""The paper's method: rational interpolation, and head matching by bridge queries."""

from jax_extract.methods.interpolation.method import Interpolation

__all__ = ["Interpolation"]
