"""The check, shared by all methods and models: does a model predict answers it has never seen?

`procedure.py` runs it, and is the place to start reading. It asks two questions.

How accurate is the model?
    `probes.py` draws sequences on which each head shows, in each of the units of `frames.py`.
    `comparison.py` asks them, and sets each residual beside what the derivatives of
    `sensitivity.py` predict. `bounds.py` turns residuals into a bound on a part's error, and
    `evidence.py` sums up. If noise is all that stands in the way, `closer_look.py` averages it
    down, on the pairs of `steering.py`.

Is it the right function on every input?
    `wide.py` samples a whole domain with the sequences of `coverage.py`. `judge.py` says on which
    the model misses the answer, and `departures.py` narrows the domain or names the cause.
    `slight_positions.py` and `merged_heads.py` look for two things that noise would hide from that.

Those derivatives are of plain attention. `by_perturbation.py` checks a layer with further parts,
and `replica.py` a replica. Both judge answers with `function.py`.
"""

from jax_extract.checking.evidence import Evidence
from jax_extract.checking.procedure import (
    RESERVE,
    check,
    confirm,
    examine,
    glance,
    most_queries,
    verdict,
)

__all__ = [
    "RESERVE",
    "Evidence",
    "check",
    "confirm",
    "examine",
    "glance",
    "most_queries",
    "verdict",
]
