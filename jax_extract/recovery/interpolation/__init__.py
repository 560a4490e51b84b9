"""The paper's method: rational interpolation, and head matching by bridge queries."""

from jax_extract.recovery.interpolation.method import Interpolation

__all__ = ["Interpolation"]
