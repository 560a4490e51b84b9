"""Finds the attention layers in a tree of arrays, and reads each exactly or refuses it.

The reader is an allow-list. Every array in or near a layer, and every option of the config, is
used, or is known to have no effect, or stops the reading by its name.

Two things describe a checkpoint. A *layout* (`code_bases.py`) gives the names and axes of a layer's
arrays. A *family* (`families.py`, `model_types.py`, `timm_models.py`) says what the model does that
its arrays do not show. `reading.py` puts the steps in order, and is the place to start.
"""
