"""How a score depends on the distance Δ from its token to the last one."""

import math
from typing import Any, NamedTuple, Self

import numpy as np

LONG = 256
"""The length at which models are read, checked and compared: beyond T5's buckets and the usual
sliding windows of small models, and cheap at a few queries."""


class Positions(NamedTuple):
    """With z = Q_h·(q, 1) for the last token q, a token x scores

        (x·K_h + key_bias_h)·R^Δ z + bias_h(Δ)

    where R turns coordinates 2j and 2j+1 of z by `angles[h, j]`. The bias is `table[h, Δ]`, and
    goes on from the table's last entry by `slope[h]` a token. It is −∞ from Δ = `window` on.
    """

    angles: Any
    """[heads, rank/2]."""
    key_bias: Any
    """[heads, rank]. Without rotation it would cancel in the softmax."""
    table: Any
    """[heads, distances], with a first column of zeros."""
    slope: Any
    """[heads]."""
    window: Any = math.inf

    @classmethod
    def none(cls, heads: int, rank: int) -> Self:
        """Positions that change nothing, for factors of an even rank."""
        angles, key_bias, table = (np.zeros((heads, size)) for size in (rank // 2, rank, 1))
        return cls(angles, key_bias, table, np.zeros(heads))

    def of_heads(self, heads: Any) -> Self:
        return self._replace(**{name: getattr(self, name)[heads] for name in self._fields[:-1]})

    def bias(self, distances: np.ndarray) -> Any:
        """[heads, *distances], without the window."""
        listed = np.minimum(distances, self.table.shape[1] - 1)
        slope = self.slope.reshape(-1, *[1] * distances.ndim)
        return self.table[:, listed] + slope * (distances - listed)

    def kinds(self) -> list[str]:
        """What is in use, in words."""
        turning = int(np.count_nonzero(self.angles, axis=1).max(initial=0))
        found = {
            f"rotary positions on {2 * turning} dimensions": turning,
            "a bias for each distance": self.table.any(),
            "a bias linear in the distance": self.slope.any(),
            f"a window of {self.window:.0f} tokens": self.window < math.inf,
        }
        return [kind for kind, used in found.items() if used]


def turned(z: Any, phases: Any) -> Any:
    """Turn each pair of coordinates of z [..., rank] by its entry of `phases` [..., rank/2]."""
    xp = z.__array_namespace__()
    cos, sin, first, second = xp.cos(phases), xp.sin(phases), z[..., 0::2], z[..., 1::2]
    pairs = xp.stack([cos * first - sin * second, sin * first + cos * second], axis=-1)
    return pairs.reshape(*pairs.shape[:-2], z.shape[-1])
