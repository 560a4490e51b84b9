"""Writing a recovered model: for stock Flax, or into a copy of a checkpoint."""
