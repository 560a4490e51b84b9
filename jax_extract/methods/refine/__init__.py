"""Refinement of a model that is already near the truth, shared by the methods."""
