"""Queries of levelled tokens, with a random last token each."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from jax_extract.methods.stages.belief import Block
from jax_extract.methods.stages.levelling import Levels
from jax_extract.methods.stages.packing import Packing
from jax_extract.methods.stages.sphere import blocks
from jax_extract.model.formula import Factored
from jax_extract.model.positions import Positions

TRIAL = 512
"""Scores that show the noise of a packing, or the error that a round left, to about 5%."""

_TOKENS_A_BLOCK = 4096
"""Enough for matrix products to run at full speed."""


class Asker(NamedTuple):
    """For queries of so many `slots`, which lie just before q unless pairs turn."""

    packing: Packing
    positions: Positions
    reach: int
    slots: int

    @property
    def lengths(self) -> list[int]:
        """Short sequences show the most. Only long ones show slow pairs turned."""
        shortest = min(self.slots + 2, self.reach)
        if not self.positions.angles.any():
            return [shortest]
        return [shortest, math.isqrt(shortest * self.reach), self.reach]

    def trial(self, scoring: Factored) -> list[Block]:
        return self.ask(scoring, TRIAL // self.slots)

    def ask(self, scoring: Factored, count: int) -> list[Block]:
        """About so many queries, in blocks of one size, which take turns at the lengths."""
        sphere, lengths = self.packing.reader.sphere, self.lengths
        sphere.view.require(count)
        turns = math.ceil(count * self.slots / _TOKENS_A_BLOCK / len(lengths))
        size = math.ceil(count / turns / len(lengths))
        # Each slot takes a place in its own stretch of the sequence.
        marks = (np.linspace(1, length, self.slots + 1).astype(int) for length in lengths * turns)
        return [self._block(scoring, sphere.rng.integers(m[:-1], m[1:]), size) for m in marks]

    def _block(self, scoring: Factored, distances: np.ndarray, count: int) -> Block:
        reader, positions, length = self.packing.reader, self.positions, distances.max() + 1
        q, x = reader.sphere.draw(count), reader.sphere.draw(count, self.slots)
        for part in blocks(count, x[0].size * reader.heads):
            levels = Levels.of(scoring, positions, q[part], distances)
            x[part] = levels.tokens(x[part, :, None], self.packing.sine)[:, :, 0]
        variety = 1 - np.mean(np.vecdot(x[:, 0], x[:, 1]))
        value, variance = (a.swapaxes(1, 2) for a in reader.logs(x, q, distances[None], length))
        value[:, :-1] -= positions.bias(distances).T
        if positions.angles.any():
            value, variance = value[:, :-1], variance[:, :-1]
        else:
            copies = np.setdiff1d(np.arange(length), distances)
            value[:, -1] -= logsumexp(positions.bias(copies), axis=1)
            x, distances = np.append(x, q[:, None], axis=1), np.append(distances, 0)
        root, dtype = len(reader.sphere.basis) ** 0.5, reader.dtype
        x, q = (
            np.concatenate([root * a, np.ones_like(a[..., :1])], -1, dtype=dtype) for a in (x, q)
        )
        return Block(x, q, distances, value.astype(dtype), variance, variety)
