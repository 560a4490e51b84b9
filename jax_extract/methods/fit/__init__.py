"""Least squares on ordinary queries, for answers too rough for the other methods."""

from jax_extract.methods.fit.method import Fit

__all__ = ["Fit"]
