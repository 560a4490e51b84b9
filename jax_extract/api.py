"""The public names."""

from jax_extract.checkpoints.export.exporting import export
from jax_extract.common.status import Status
from jax_extract.experiments.trials import interpolation_trials
from jax_extract.extraction import check, extract, extract_heads, extract_transformer
from jax_extract.methods.by_value import IsolationByValue
from jax_extract.methods.fit import Fit
from jax_extract.methods.interpolation import Interpolation
from jax_extract.methods.isolation import Isolation
from jax_extract.methods.unmixing import Unmixing
from jax_extract.model.attention import Attention
from jax_extract.model.comparison import compare
from jax_extract.model.transformer import Transformer
from jax_extract.oracle import Oracle
from jax_extract.results.result import ExtractionError, Result, load

__all__ = [
    "Attention",
    "ExtractionError",
    "Fit",
    "Interpolation",
    "Isolation",
    "IsolationByValue",
    "Oracle",
    "Result",
    "Status",
    "Transformer",
    "Unmixing",
    "check",
    "compare",
    "export",
    "extract",
    "extract_heads",
    "extract_transformer",
    "interpolation_trials",
    "load",
]
