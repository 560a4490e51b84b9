"""Paths, text files, and output folders that never lose a user's data."""
