"""A pre-norm block or model, seen through tokens so large that its layers act side by side.

A norm hides the size t of the tokens from each layer. But the residual stream is then t·x, so every
later norm sees the token itself, changed only by O(1/t). The MLPs see nothing but the last token q,
so they drop out of the difference from a sequence of copies of q:

    f(t·X) − f(t·[q, …, q]) = Σ over all layers' heads of Σ_i g_hi (x_i − q)·v_h + O(1/t)
"""

import dataclasses
import math
from typing import Self

import numpy as np
from jaxtyping import Float

from jax_extract.engine.blackbox import Interface
from jax_extract.engine.queries import Batch, written_out
from jax_extract.engine.view import View
from jax_extract.model.heads import visible
from jax_extract.model.norm import Norm


@dataclasses.dataclass(frozen=True, kw_only=True)
class Magnified(View):
    """Answers with that difference. Only the directions of the tokens count.

    A prefix can be read only if it ends in the sequence's own last token, whose copies are asked.

    Attributes:
        token_size: t, the RMS of the entries of every token that is sent.
        to_stream: Maps an answer back to the stream, or to what a final norm makes of that.
        final_norm: The kind of that norm, if there is one.
        extrapolated: Whether tokens of half the size are asked too, to cancel the O(1/t).
    """

    token_size: float
    to_stream: Float[np.ndarray, "outputs width"]
    final_norm: str | None = None
    extrapolated: bool = False

    @classmethod
    def through(cls, view: View, token_size: float, to_stream: np.ndarray) -> Self:
        """Wraps a view. Its cap is lifted, since `token_size` alone decides what is sent."""
        uncapped = view.but(domain=dataclasses.replace(view.domain, radius=math.inf))
        return cls(**vars(uncapped), token_size=token_size, to_stream=to_stream)

    @property
    def box(self) -> Interface:
        return dataclasses.replace(self.meter.box, outputs=self.width)

    @property
    def remaining(self) -> float:
        """At worst, each sequence needs copies of its own last token."""
        return super().remaining / 2 / len(self._sizes)

    @property
    def _sizes(self) -> list[float]:
        return [self.token_size, self.token_size / 2] if self.extrapolated else [self.token_size]

    def _parts(self, batch: Batch) -> list[Batch]:
        X = _directions(written_out(batch))
        if X.shape[1] == 1:  # One token has no difference.
            return []
        examples, _ = _by_last_token(batch)
        # As many copies as there are tokens, so that any embedding of the position drops out too.
        copies = X[examples, -1:].repeat(X.shape[1], axis=1)
        return [size * np.concatenate([X, copies]) for size in self._sizes]

    def _shaped(self, batch: Batch, replies: list[np.ndarray]) -> np.ndarray:
        count = len(batch)
        if not replies:
            return np.zeros((count, self.width))
        _, groups = _by_last_token(batch)
        q = _directions(written_out(batch)[:, -1])
        found = [(each[:count] - each[count:][groups]) @ self.to_stream for each in replies]
        if self.final_norm:  # It has divided the stream by its size.
            spread = np.std(q, axis=1, keepdims=True) if self.final_norm == "layer" else 1
            found = [size * spread * each for size, each in zip(self._sizes, found, strict=True)]
        differences = 2 * found[0] - found[1] if self.extrapolated else found[0]
        return visible(differences, q, self.final_norm)


def _directions(tokens: np.ndarray) -> np.ndarray:
    return Norm("rms", 0.0)(tokens.astype(np.float64))


def _by_last_token(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    """Groups sequences by their last token. Returns one of each group, and each one's group."""
    last = np.ascontiguousarray(written_out(batch)[:, -1])
    as_bytes = last.view(f"V{last[0].nbytes}")[:, 0]  # Far quicker to sort than rows of numbers.
    return np.unique(as_bytes, return_index=True, return_inverse=True)[1:]
