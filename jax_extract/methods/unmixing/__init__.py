"""Every head at once, from vector answers to tokens of natural size."""

from jax_extract.methods.unmixing.method import Unmixing

__all__ = ["Unmixing"]
