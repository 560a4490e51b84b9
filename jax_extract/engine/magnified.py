"""A pre-norm block or model, seen through tokens so large that its layers act side by side.

A norm hides the size t of the tokens from each layer. But the residual stream is then t·x, so every
later norm sees the token itself, changed only by O(1/t). The MLPs see nothing but the last token q,
and drop out of the difference from a sequence of copies of q. What is left is the heads' *shift*.
"""

import dataclasses
import math
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from jax_extract.engine.blackbox import Interface
from jax_extract.engine.queries import Batch, written_out
from jax_extract.engine.view import View
from jax_extract.model.heads import visible
from jax_extract.model.norm import Norm


class Lens(NamedTuple):
    """How to see the residual stream.

    Attributes:
        size: The RMS of the entries of every token that is sent.
        undo: From an answer back to the stream, or to what a final norm makes of that.
        final: The kind of that norm, if there is one.
        extrapolated: Whether tokens of half the size are asked too, to cancel the O(1/t).
    """

    size: float
    undo: Float[np.ndarray, "outputs width"]
    final: str | None
    extrapolated: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class Magnified(View):
    """Its answer to X is the shift, for tokens in the directions of X. One token has none."""

    lens: Lens

    @classmethod
    def through(cls, lens: Lens, view: View) -> Self:
        """Tokens of any size may be asked, since the lens sets that of the ones that are sent."""
        uncapped = view.but(domain=dataclasses.replace(view.domain, radius=math.inf))
        return cls(**vars(uncapped), lens=lens)

    @property
    def box(self) -> Interface:
        return dataclasses.replace(self.meter.box, outputs=self.width, every_position=False)

    @property
    def remaining(self) -> float:
        """At worst, each sequence needs copies of its own last token."""
        return super().remaining / 2 / len(self._sizes)

    def resized(self, factor: float) -> Self:
        return self.but(lens=self.lens._replace(size=factor * self.lens.size))

    @property
    def _sizes(self) -> list[float]:
        return [self.lens.size, self.lens.size / 2][: 1 + self.lens.extrapolated]

    def _parts(self, batch: Batch) -> list[Batch]:
        X = _directions(batch)
        if X.shape[1] == 1:
            return []
        # As many copies as there are tokens, so that any embedding of the position drops out too.
        copies = X[_distinct(batch)[0], -1:].repeat(X.shape[1], axis=1)
        return [size * np.concatenate([X, copies]) for size in self._sizes]

    def _shaped(self, batch: Batch, replies: list[np.ndarray]) -> np.ndarray:
        count, (_, undo, final, extrapolated) = len(batch), self.lens
        if not replies:
            return np.zeros((count, self.width))
        which, q = _distinct(batch)[1], _directions(written_out(batch)[:, -1:])[:, 0]
        shifts = [(each[:count] - each[count:][which]) @ undo for each in replies]
        if final:
            spread = np.std(q, axis=1, keepdims=True) if final == "layer" else 1
            shifts = [size * spread * each for size, each in zip(self._sizes, shifts, strict=True)]
        return visible(2 * shifts[0] - shifts[1] if extrapolated else shifts[0], q, final)


def _directions(batch: Batch) -> np.ndarray:
    return Norm("rms", 0.0)(written_out(batch).astype(np.float64))


def _distinct(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    """A sequence for each distinct last token, and which of those each sequence ends like."""
    last = np.ascontiguousarray(written_out(batch)[:, -1])
    return np.unique(last.view(f"V{last[0].nbytes}")[:, 0], True, True)[1:]
