"""The scores of a wide layer from 16-bit answers, where only many queries give an accurate model.

method.py   The order of the steps.
student.py  The scores as a free matrix for each distance, and one step of learning them.
lessons.py  The steered queries that it learns from.
"""
