"""Benchmarks of jax-extract. Run `python -m benchmarks --help`."""
