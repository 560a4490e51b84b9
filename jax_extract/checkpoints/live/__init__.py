"""Models that are in memory, as black boxes."""
