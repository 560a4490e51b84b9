"""Head isolation: read one head at a time, while all the others are saturated.

With b_h(q) = W_h q + w_h and the logistic function σ,

    f([q+u, q]) − f([q]) = Σ_h (u·v_h) σ(u·b_h(q))

Take u = K·z for a random z and a huge K. Every gate is then 0 or 1, except near the *boundary* of
a head: the hyperplane of q on which z·b_h(q) = 0. Near one boundary and far from the others, one
head is soft, and the answer gives its score.

    probes      subtracts what is known from the answers, and turns gates into scores
    boundaries  finds where a line in q crosses the boundaries, and measures each there
    site        picks a point on one boundary, and reads v_h as the jump across it
    region      finds and tests the u and q for which only that head is soft
    reading     reads [W_h | w_h] from scores in that region
    head        holds what was read, and corrects it from later readings
    search      repeats all this with fresh z, until the heads explain the black box
    leftovers   fits the heads that have no boundary of their own, by `small_fit` and `extension`
"""

from jax_extract.methods.isolation.method import Isolation

__all__ = ["Isolation"]
