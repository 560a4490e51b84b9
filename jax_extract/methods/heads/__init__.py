"""Every attention head of a whole block or model, from the outside. See docs/recipes/whole-models.md."""

from jax_extract.methods.heads.method import SideBySide

__all__ = ["SideBySide"]
