"""The tokens that are orthogonal to some hidden directions, and slopes of the answers along those.

Once the hidden directions span every head's v, all such tokens have the same value. Then no
sequence of them differs from its last token alone.
"""

import dataclasses
from typing import Self

import numpy as np

from jax_extract.methods.stages.algebra import chunks, unit
from jax_extract.methods.stages.sphere import Sampling, Sphere
from jax_extract.numerics import geometry
from jax_extract.numerics.arithmetic import rms

PAIR = np.array([[1, 0]])  # The places of [x, q].
_SAMPLES = 32  # Enough to give the size of the differences to 15%.


@dataclasses.dataclass(frozen=True, eq=False)
class Subsphere(Sphere):
    """A sphere without the orthonormal rows of `hidden`."""

    hidden: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((0, 1)))
    step: float = 0.0  # The step of the central differences that give `slopes`.

    # A query gives one score, so every sample counts. Isolated heads leave digits to spare.
    sampling: Sampling = Sampling(  # noqa: RUF009  It is immutable.
        oversampling=1, waste=0, spare=3, room=1.2, near=2, far=2, every_distance=False
    )

    def without(self, directions: np.ndarray) -> Self:
        """Hides more directions. The first of them becomes a hidden row as it is."""
        rows, triangle = np.linalg.qr(self.basis @ directions.T, mode="complete")
        rows = np.copysign(1, triangle[0, 0]) * rows.T @ self.basis
        hidden, kept = np.split(rows, [len(directions)])
        hidden = np.vstack([self.hidden.reshape(-1, self.view.width), hidden])
        return self.but(basis=geometry.rotation(self.rng, len(kept)) @ kept, hidden=hidden)

    def draw(self, *shape: int) -> np.ndarray:
        tokens = super().draw(*shape)
        return unit(tokens - tokens @ self.hidden.T @ self.hidden) if len(self.hidden) else tokens

    def pair_differences(self, x: np.ndarray, q: np.ndarray) -> np.ndarray:
        """Returns the differences of [x, q], for tokens with any leading axes."""
        flat_q = np.broadcast_to(q, x.shape).reshape(-1, self.view.width)
        return self.differences(x.reshape(len(flat_q), 1, -1), flat_q, PAIR).reshape(x.shape[:-1])

    def typical_difference(self) -> float:
        """Returns the RMS difference of random pairs, in units of the noise, and at least 1."""
        return max(float(rms(self.pair_differences(*self.draw(2, _SAMPLES)))), 1.0)

    def slopes(
        self, x: np.ndarray, q: np.ndarray, places: np.ndarray, directions: np.ndarray, i: int = 0
    ) -> np.ndarray:
        """Returns the slopes [batch, directions] of the differences, as the token x_i turns."""
        places = np.broadcast_to(places, (len(x), places.shape[1]))
        q = np.broadcast_to(q, x[:, 0].shape)
        which, along, side = np.indices((len(x), len(directions), 2)).reshape(3, -1)
        found = np.empty(len(which))
        for at in chunks(len(which), x[0].size + self.view.width):
            sent = x[which[at]]
            sent[:, i] *= (1 - self.step**2) ** 0.5
            sent[:, i] += self.step * (1 - 2 * side[at, None]) * directions[along[at]]
            found[at] = self.differences(sent, q[which[at]], places[which[at]])[:, 0]
        return (found[0::2] - found[1::2]).reshape(len(x), -1) / (2 * self.step)
