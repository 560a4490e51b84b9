"""Finds a checkpoint, and reads its files into a tree of named arrays.

Start at `locate.open_checkpoint`. Nothing here knows of attention: `layouts` finds the layers in
the tree. Whatever a file holds is used, is known to have no effect, or is refused by its name.
"""
