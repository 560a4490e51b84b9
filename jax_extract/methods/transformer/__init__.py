"""The one-layer Transformer: attention from the odd part, then the ReLU units from their kinks."""

from jax_extract.methods.transformer.method import WithUnits

__all__ = ["WithUnits"]
