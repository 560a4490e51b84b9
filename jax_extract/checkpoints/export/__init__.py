"""Writes recovered models as checkpoints: standalone for Flax, or into a copy of the user's own."""
