"""The stages that unmixing and isolation by value share, in the order in which they run.

sphere.py    The tokens that are asked, the answers to one token, and the noise.
values/      Each head's value map.
weights.py   With those, each head's attention weights from an answer.
design.py    How many tokens share a query, and how far from q they lie.
scores/      Each head's keys and queries, from the logarithms of its weights.
positions/   How the scores depend on distance.
method.py    The model that all of that makes.
"""
