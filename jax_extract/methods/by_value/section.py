"""The tokens that are orthogonal to some hidden directions, and slopes of the answers along those.

Once the hidden directions span every head's v, all such tokens have the same value, and no shift.
"""

import dataclasses
from typing import ClassVar, Self

import numpy as np
from jaxtyping import Float, Int

from jax_extract.methods.stages.effort import Plan
from jax_extract.methods.stages.sphere import Sphere, blocks, unit
from jax_extract.numerics import geometry
from jax_extract.numerics.arithmetic import rms

_SHARPEST = 10.0
"""Differences are sized for heads whose random scores are up to this, as GPT-2's are."""

_SAMPLES = 32
"""Enough to give the size of the shifts to 15%."""


@dataclasses.dataclass(frozen=True, eq=False)
class Section(Sphere):
    """A sphere, less the orthonormal rows of `hidden`."""

    hidden: Float[np.ndarray, "directions width"] = dataclasses.field(
        default_factory=lambda: np.zeros((0, 1))
    )

    plan: ClassVar[Plan] = Plan(
        oversampling=1, waste=0, spare=3, room=1.2, near=2, strides=2, tables=False
    )
    """A query gives one score, so every sample counts. Isolated heads leave digits to spare."""

    def without(self, directions: Float[np.ndarray, "count width"]) -> Self:
        """The first of them that is hidden keeps its direction."""
        every, triangle = np.linalg.qr(self.basis @ directions.T, mode="complete")
        every = np.copysign(1, triangle[0, 0]) * every.T @ self.basis
        hidden, kept = np.split(every, [len(directions)])
        before = self.hidden.reshape(-1, self.view.width)
        mixed = geometry.rotation(self.rng, len(kept)) @ kept
        return self.but(basis=mixed, hidden=np.concatenate([before, hidden]))

    def draw(self, *shape: int) -> Float[np.ndarray, "*shape width"]:
        tokens = super().draw(*shape)
        return unit(tokens - tokens @ self.hidden.T @ self.hidden) if len(self.hidden) else tokens

    def pair_shifts(self, x: np.ndarray, q: np.ndarray) -> np.ndarray:
        """Of [x, q], for tokens with any leading axes."""
        tokens = np.stack(np.broadcast_arrays(q, x), axis=-2)
        found = self.shifts(tokens.reshape(-1, *tokens.shape[-2:]), np.array([[1, 0]]))
        return found.reshape(tokens.shape[:-2])

    def typical_shift(self) -> float:
        """Of random pairs, in units of the noise, and so at least 1."""
        return max(float(rms(self.pair_shifts(*self.draw(2, _SAMPLES)))), 1.0)

    def slopes(
        self,
        tokens: Float[np.ndarray, "batch tokens width"],
        places: Int[np.ndarray, "#batch length"],
        moved: int,
        directions: Float[np.ndarray, "count width"],
        step: float,
    ) -> Float[np.ndarray, "batch count"]:
        """Of the shifts, as one of the tokens turns towards directions orthogonal to it."""
        places = np.broadcast_to(places, (len(tokens), places.shape[1]))
        which, along, sign = np.indices((len(tokens), len(directions), 2)).reshape(3, -1)
        found = np.empty(len(which))
        for at in blocks(len(which), tokens[0].size):
            sent = tokens[which[at]]
            sent[:, moved] *= (1 - step**2) ** 0.5
            sent[:, moved] += (step * (1 - 2 * sign[at]))[:, None] * directions[along[at]]
            found[at] = self.shifts(sent, places[which[at]])[:, 0]
        return (found[0::2] - found[1::2]).reshape(len(tokens), -1) / (2 * step)


def step_for(shift: float) -> float:
    """The step at which a central difference errs as much by noise as by the bend of a gate."""
    return (_SHARPEST * shift) ** (-1 / 3)
