"""The one-layer Transformer: attention from the odd part, then the ReLU units from their kinks."""

from jax_extract.recovery.transformer.driver import extract_transformer

__all__ = ["extract_transformer"]
