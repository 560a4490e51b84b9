"""Runs a part of a checkpoint as a black box, and gives its true weights for comparison.

`target.py` does so for one attention layer, and `stacks.py` for a block or a whole model.
"""
