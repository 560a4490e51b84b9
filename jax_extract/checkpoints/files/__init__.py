"""Finding a checkpoint, and reading its files into a tree of named arrays."""
