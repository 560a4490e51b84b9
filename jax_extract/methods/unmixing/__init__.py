"""Unmixing, and the parts beyond plain attention that only it reads.

method.py       The method, and the order in which it tries each part.
front.py        The norm in front, where the answer to one token is not linear.
output_norm.py  A norm after the layer.
sinks.py        Attention sinks.
nonlinear.py    Normalised queries and keys, and a cap. `score_start.py` and `divisors.py` give it a
                start by algebra, and `score_fit.py` its least squares.
projective.py   What the norms share: vectors that are each divided by an unknown scale.
epsilons.py     The ε of each norm.
"""

from jax_extract.methods.unmixing.method import Unmixing

__all__ = ["Unmixing"]
