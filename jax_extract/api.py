"""The public names."""

from jax_extract.canonical import Attention, compare
from jax_extract.checkpoints.export import export
from jax_extract.engine.oracle import Oracle
from jax_extract.experiments.trials import interpolation_trials
from jax_extract.recovery.driver import extract
from jax_extract.recovery.interpolation import Interpolation
from jax_extract.recovery.isolation import Isolation
from jax_extract.recovery.transformer import extract_transformer
from jax_extract.results.result import ExtractionError, Result
from jax_extract.results.storage import load
from jax_extract.status import Status
from jax_extract.transformer import Transformer

__all__ = [
    "Attention",
    "ExtractionError",
    "Interpolation",
    "Isolation",
    "Oracle",
    "Result",
    "Status",
    "Transformer",
    "compare",
    "export",
    "extract",
    "extract_transformer",
    "interpolation_trials",
    "load",
]
