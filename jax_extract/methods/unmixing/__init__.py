"""Every head at once, from vector answers to tokens of natural size. See docs/how-it-works/unmixing.md."""

from jax_extract.methods.unmixing.method import Unmixing

__all__ = ["Unmixing"]
