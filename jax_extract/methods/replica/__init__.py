"""A replica: the MLPs, the order of the layers, and a model that runs.

Scale one token n, of unit size, by a large t. Every norm then sees n, changed only by O(1/t), so
the layers act side by side, and all the MLPs are one wide network with one hidden layer:

    f(t·n) − t·n = c + n·Σ_h v_h + Σ_j σ(u_j·n + b_j) o_j + E(n)/t + O(1/t²)

`stream.py` measures how to see that sum. `search.py` decomposes the derivatives that `slopes.py`
asks, and `curves.py` and `pairs.py` read rough units from the terms. `units.py` completes them: it
fits them by `unit_fit.py` on the tokens of `sampling.py`, and tidies them by `pruning.py` and
`signs.py`.
`order.py` reads who comes before whom from E. `embeddings.py` reads learned positions, and
`polish.py` fits the assembled model to the black box, by the steps of `descent.py`.
`recovery/replica.py` runs these in turn.
"""
