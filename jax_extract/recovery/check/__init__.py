"""The check, shared by all methods and models: does a model predict answers it has never seen?"""

from jax_extract.recovery.check.evidence import (
    Evidence,
    confirm,
    examine,
    glance,
    most_queries,
    verdict,
)
from jax_extract.recovery.check.probes import RESERVE

__all__ = ["RESERVE", "Evidence", "confirm", "examine", "glance", "most_queries", "verdict"]
