"""Head isolation: read one head at a time, while all the others are saturated."""

from jax_extract.methods.isolation.method import Isolation

__all__ = ["Isolation"]
