"""A layer behind a norm, seen as if it had none.

With ε > 0 a norm maps tokens one to one onto those whose mean square m is under 1. To make the
heads see n, send n·√(ε/(1 − m)).
"""

import dataclasses
from typing import Self

import numpy as np
from jaxtyping import Float

from jax_extract.engine.domain import Domain
from jax_extract.engine.queries import Batch, written_out
from jax_extract.engine.view import View
from jax_extract.model.norm import Norm

FULLEST = 0.7
"""The largest mean square that is asked for. Centring a narrow token can add a third to it."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Unnormed(View):
    """Its tokens are those that the heads see, and its answers lack the residual term `skip`.

    Under LayerNorm the heads see only centred tokens. A token's sum is taken from its coordinates
    in the proportions `centring`, so that it can be kept out of those with huge weights.
    """

    norm: Norm
    skip: Float[np.ndarray, "width outputs"]
    centring: Float[np.ndarray, " width"]

    @classmethod
    def through(cls, norm: Norm, skip: np.ndarray, centring: np.ndarray, view: View) -> Self:
        ball = Domain(view.width, (FULLEST * view.width) ** 0.5, view.domain.max_length)
        return cls(**vars(view.but(domain=ball)), norm=norm, skip=skip, centring=centring)

    def _parts(self, batch: Batch) -> list[Batch]:
        return [self._sent(written_out(part)) for part in super()._parts(batch)]

    def _shaped(self, batch: Batch, replies: list[np.ndarray]) -> np.ndarray:
        last = (self._sent(written_out(part)[:, -1]) for part in super()._parts(batch))
        heads = [reply - token @ self.skip for reply, token in zip(replies, last, strict=True)]
        return super()._shaped(batch, heads)

    def _sent(self, seen: np.ndarray) -> np.ndarray:
        seen = seen.astype(np.float64)
        if self.norm.kind == "layer":
            seen = seen - seen.sum(axis=-1, keepdims=True) * self.centring
        room = 1 - np.mean(seen**2, axis=-1, keepdims=True)
        return seen * np.sqrt(self.norm.epsilon / room)
