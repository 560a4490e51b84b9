"""The check, shared by all methods and models: does a model predict answers it has never seen?"""

from jax_extract.checking.evidence import RESERVE, Evidence, examine, glance, most_queries
from jax_extract.checking.verdicts import confirm, verdict

__all__ = ["RESERVE", "Evidence", "confirm", "examine", "glance", "most_queries", "verdict"]
