"""The queries of interpolation. None of them depends on an answer.

A *decoding* asks [q+u, q, …, q] with m = 1 … 2H copies of q. With the scores
s_h = u·(W_h q + w_h), r_h = exp(s_h) and the values c_h = u·v_h, the difference

    R(m) = f([q+u, q, …, q]) − f([q]) = Σ_h c_h r_h / (m + r_h)

is rational in m. Its poles and residues give the set {(s_h, c_h)}, in no order. The schedule
decodes a table with a row for each u of one basis, and a column for each q of another. Scores add,
so decodings of the sums u_1 + u_i and q_1 + q_j, the *bridges*, tell which belong to one head.
A *baseline* is an answer f([q]).
"""

import dataclasses
import math

import numpy as np

from jax_extract.engine.queries import Pairs
from jax_extract.model.base import Array
from jax_extract.numerics import geometry

_GRID_BITS = 18  # Directions lie on a grid this fine, so their sums are exact even in float32.
_OFF_CENTRE = 0.15  # Enough to break a symmetry, and too little to spoil a basis's conditioning.
_UNEVEN = 0.1  # Norms differ by this share, or whole-number weights give coincidences at width 1.


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The decodings for at most `heads` heads. The options are those of `Interpolation`.

    They come column by column: every u with each q, then every u with each bridge in q, and last
    the bridges in u with the first q.
    """

    width: int
    heads: int
    affine: bool = False
    direct_baselines: bool = False

    @property
    def columns(self) -> int:
        """The number of q in the basis. An affine map needs one more than a linear one."""
        return self.width + self.affine

    @property
    def all_columns(self) -> int:
        """The number of q, with their bridges."""
        return 2 * self.columns - 1

    @property
    def copies(self) -> tuple[int, ...]:
        """The numbers m of copies of q in a decoding."""
        return tuple(range(1, 2 * self.heads + 1))

    @property
    def baselines(self) -> int:
        """How many f([q]) are asked. In the paper's model, the first gives all the others."""
        return self.all_columns if self.affine or self.direct_baselines else 1

    @property
    def queries(self) -> int:
        """The number of queries in all."""
        decodings = self.width * self.all_columns + self.width - 1
        return 2 * self.heads * decodings + self.baselines

    @property
    def bridge_weight(self) -> float:
        """A bridge is this times q_1 + q_j. Affine scores add up only for the midpoint."""
        return 0.5 if self.affine else 1.0

    def with_bridges(self, u: Array, q: Array) -> tuple[Array, Array]:
        """Returns each basis followed by its bridges."""
        xp = u.__array_namespace__()
        return xp.concat([u, u[:1] + u[1:]]), xp.concat([q, (q[:1] + q[1:]) * self.bridge_weight])

    def indices(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns each decoding's place among the u and among the q of `with_bridges`."""
        columns, rows = np.divmod(np.arange(self.width * self.all_columns), self.width)
        bridges = np.arange(self.width, 2 * self.width - 1)
        return np.concatenate([rows, bridges]), np.concatenate([columns, 0 * bridges])

    def pairs(self, u: np.ndarray, q: np.ndarray) -> Pairs:
        """Returns the queries of all decodings, for these bases."""
        return Pairs(*self.with_bridges(u, q), *self.indices(), self.copies)

    def lifted(self, q: Array) -> Array:
        """Returns the q as rows that [W | w] multiplies: with a final 1 if the model is affine."""
        xp = q.__array_namespace__()
        return xp.concat([q, xp.ones_like(q[:, :1])], axis=1) if self.affine else q

    def directions(self, scale: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Draws well-conditioned bases u and q, with norms of at most `scale`."""
        u = geometry.rotation(rng, self.width)
        if self.affine:
            # Off centre, or at width 1 the bridge would be q = 0, where all heads score alike.
            corners = geometry.simplex(rng, self.width) / self.width**0.5
            q = (1 - _OFF_CENTRE) * corners + _OFF_CENTRE * geometry.rotation(rng, self.width)[0]
        else:
            q = geometry.rotation(rng, self.width)
        u, q = (basis * rng.uniform(1 - _UNEVEN, 1, (len(basis), 1)) * scale for basis in (u, q))
        step = 2.0 ** (math.ceil(math.log2(scale)) - _GRID_BITS)
        return np.trunc(u / step) * step, np.trunc(q / step) * step
