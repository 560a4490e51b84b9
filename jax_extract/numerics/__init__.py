"""Numerical tools that know nothing of attention: solvers, statistics and devices."""
