"""Flax targets for jax-extract, each with an mpmath twin."""

from jax_extract_models.attention import FlaxAttention, PaperAttention
from jax_extract_models.transformer import OneLayerTransformer

__all__ = ["FlaxAttention", "OneLayerTransformer", "PaperAttention"]
