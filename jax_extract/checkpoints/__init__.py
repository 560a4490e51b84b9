"""Checkpoints: read a tree, find its attention layers, run one as an Oracle, export a result."""
