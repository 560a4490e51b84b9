"""The stages that unmixing and isolation by value share, in the order in which they run.

sphere.py    The tokens that are asked, the answers to one token, and the noise.
values/      Each head's value map.
weights.py   With those, each head's attention weights from an answer.
design.py    How many tokens share a query, how far from q they lie, and how long it is.
scores/      Each head's keys and queries, from the logarithms of its weights.
positions/   How the scores depend on distance.
rough/       The same two from 16-bit answers, by a student that learns from many queries.
method.py    The order of those last stages, and the model that they make.

They share `effort.py` (how much to ask), `factors.py` (the scores found so far), `steering.py`
(tokens that get even weights) and `algebra.py`. `gains.py` prepares a norm with huge gains.
"""
