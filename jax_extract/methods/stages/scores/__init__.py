"""The keys and queries: on a subspace, then along every direction, and then polished."""
