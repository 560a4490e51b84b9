"""Finds a checkpoint, and reads its files into a tree of named arrays.

Start at `locate.open_checkpoint`. It is for `layouts` to find the attention layers in that tree.
Whatever a file holds is used, is known to have no effect, or is refused by its name.
"""
