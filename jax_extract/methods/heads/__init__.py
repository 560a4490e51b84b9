"""Every attention head of a whole block or model, from the outside."""

from jax_extract.methods.heads.method import SideBySide

__all__ = ["SideBySide"]
