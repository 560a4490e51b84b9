"""Isolation by value: one head at a time from one number, with tokens of natural size."""

from jax_extract.methods.by_value.method import IsolationByValue

__all__ = ["IsolationByValue"]
