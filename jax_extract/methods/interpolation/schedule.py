"""Which pairs (u, q) are decoded. No query depends on an answer.

A decoding asks [q+u, q, …, q] with m = 1 … 2H copies of q. With s_h = u·(W_h q + w_h),
r_h = exp(s_h) and c_h = u·v_h,

    R(m) = f([q+u, q, …, q]) − f([q]) = Σ_h c_h r_h / (m + r_h)

is rational in m, and its poles and residues give the unordered set {(s_h, c_h)}. Scores are
additive in u and in q, so the bridges u_1 + u_i and q_1 + q_j tell which belong to one head.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from jax_extract.engine.queries import Pairs
from jax_extract.numerics import geometry

_GRID_BITS = 18
"""Directions lie on a grid this fine, so that their sums are exact even in float32."""

_OFF_CENTRE, _UNEVEN = 0.15, 0.1
"""Enough to break a symmetry, and too little to spoil the conditioning of the bases."""


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The shape of the schedule for an upper bound of `heads`.

    Pairs come column by column: every u with each q, then with each bridge in q, and last the
    bridges in u with the first q.
    """

    width: int
    heads: int
    affine: bool = False
    direct_baselines: bool = False

    @property
    def columns(self) -> int:
        """The number of basis q. An affine map needs one more than a linear one."""
        return self.width + self.affine

    @property
    def all_columns(self) -> int:
        return 2 * self.columns - 1

    @property
    def copies(self) -> tuple[int, ...]:
        return tuple(range(1, 2 * self.heads + 1))

    @property
    def decodings(self) -> int:
        return self.width * self.all_columns + self.width - 1

    @property
    def baselines(self) -> int:
        """How many f([q]) are asked. In the paper's model, one gives all the others."""
        return self.all_columns if self.affine or self.direct_baselines else 1

    @property
    def queries(self) -> int:
        return 2 * self.heads * self.decodings + self.baselines

    @property
    def bridge_weight(self) -> float:
        """A bridge is this times q_1 + q_j. Affine scores only add up for the midpoint."""
        return 0.5 if self.affine else 1.0

    def with_bridges(self, u: Any, q: Any) -> tuple[Any, Any]:
        """The basis directions followed by their bridges, in NumPy or in JAX."""
        xp = u.__array_namespace__()
        return xp.concat([u, u[:1] + u[1:]]), xp.concat([q, (q[:1] + q[1:]) * self.bridge_weight])

    def indices(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and the column of each decoding, in the tables that `with_bridges` gives."""
        columns, rows = np.divmod(np.arange(self.width * self.all_columns), self.width)
        bridges = np.arange(self.width, 2 * self.width - 1)
        return np.concatenate([rows, bridges]), np.concatenate([columns, 0 * bridges])

    def pairs(self, u: np.ndarray, q: np.ndarray) -> Pairs:
        return Pairs(*self.with_bridges(u, q), *self.indices(), self.copies)

    def lifted(self, q: Any) -> Any:
        """The basis q as rows that [W | w] multiplies: with a final 1 if the model is affine."""
        xp = q.__array_namespace__()
        return xp.concat([q, xp.ones_like(q[:, :1])], axis=1) if self.affine else q

    def directions(self, scale: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Random well-conditioned bases u and q, with norms of at most `scale`."""
        u = geometry.rotation(rng, self.width)
        if self.affine:
            # Off centre, or at width 1 the bridge would be q = 0, where all heads score alike.
            corners = geometry.simplex(rng, self.width) / self.width**0.5
            q = (1 - _OFF_CENTRE) * corners + _OFF_CENTRE * geometry.rotation(rng, self.width)[0]
        else:
            q = geometry.rotation(rng, self.width)
        step = 2.0 ** (math.ceil(math.log2(scale)) - _GRID_BITS)
        # Uneven norms keep whole-number weights from giving coincidences at width 1.
        u, q = (each * rng.uniform(1 - _UNEVEN, 1, (len(each), 1)) * scale for each in (u, q))
        return np.trunc(u / step) * step, np.trunc(q / step) * step
