"""Flax targets for jax-extract, most with an mpmath twin, and the module that exports are for."""

from jax_extract_models.attention import FlaxAttention, PaperAttention
from jax_extract_models.positions import Buckets, Rotary
from jax_extract_models.replica import RecoveredStack
from jax_extract_models.stack import Stack
from jax_extract_models.sublayer import RecoveredAttention, SubLayer
from jax_extract_models.transformer import OneLayerTransformer

__all__ = [
    "Buckets",
    "FlaxAttention",
    "OneLayerTransformer",
    "PaperAttention",
    "RecoveredAttention",
    "RecoveredStack",
    "Rotary",
    "Stack",
    "SubLayer",
]
