"""How a score depends on the distance Δ from a token back to the query's position.

With a head's query z = Q_h·(q, 1) and keys K_h, a token x scores

    (x·K_h + key_bias_h)·R^Δ z + bias_h(Δ)

R turns coordinates 2j and 2j+1 of z by the head's j-th angle. That covers rotary positions, T5's
table of biases, ALiBi's slope and a sliding window, alone or together.
"""

from typing import Any, Self

import equinox as eqx
import numpy as np
from jaxtyping import Float

from jax_extract.common import limits
from jax_extract.model.base import Array, Part, require_axes

# The length at which models are read, checked and compared. It is beyond T5's buckets and the
# usual sliding windows of small models, and a few such queries are cheap.
LONG = 256

_ARRAYS = ("angles", "key_bias", "table", "slope")


class Positions(Part):
    """The positions of each head. A kind that the layer does not use is None.

    Attributes:
        angles: The turn of each pair of coordinates for each token of distance. A pair with an
            angle of 0 is outside the rotation, and training leaves it so.
        key_bias: It comes with `angles`, since without rotation it cancels in the softmax.
        table: The bias at distances 0, 1, 2 and so on. Only differences from the first matter.
        slope: What each token of distance adds to the bias beyond the table's last entry.
        window: Tokens at this distance or more get no attention.
    """

    angles: Array = None  # [heads, rank/2].
    key_bias: Array = None  # [heads, rank].
    table: Array = None  # [heads, distances].
    slope: Array = None  # [heads].
    window: int | None = eqx.field(default=None, static=True)

    def filled(self, heads: int, rank: int) -> Self:
        """Returns the same positions with zeros for each absent array, for an even `rank`."""
        shapes = [(heads, rank // 2), (heads, rank), (heads, 1), (heads,)]
        zeros = dict(zip(_ARRAYS, map(np.zeros, shapes), strict=True))
        return self.but(**zeros | self._arrays())

    def pruned(self) -> Self | None:
        """Returns the same positions without the arrays that do nothing, or None if none do."""
        idle = [name for name, array in self._arrays().items() if not array.any()]
        kept = self.but(**dict.fromkeys(idle))
        kept = kept.but(key_bias=None if kept.angles is None else self.key_bias)
        if kept.slope is not None and self.table is not None and self.table.shape[1] > 1:
            kept = kept.but(table=self.table)  # Even zeros say where the slope starts.
        return kept if kept.window or kept._arrays() else None

    def of_heads(self, heads: Any) -> Self:
        """Returns the positions of the heads that an index or a mask picks."""
        return self.but(**{name: array[heads] for name, array in self._arrays().items()})

    def bias(self, distances: Array) -> Float[Array, "#heads *distances"]:
        """Returns bias_h(Δ) − bias_h(0), whatever the window."""
        distances = distances.clip(0)
        found = 0.0 * distances[None]
        if self.table is not None:
            listed = distances.clip(0, self.table.shape[1] - 1)
            found = (self.table - self.table[:, :1])[:, listed]
            distances = distances - listed
        if self.slope is not None:
            found = found + self.slope.reshape(-1, *[1] * distances.ndim) * distances
        return found

    def describe(self) -> str:
        found = []
        if self.angles is not None:
            pairs = np.count_nonzero(self.angles, axis=-1).max(initial=0)
            still = 2 * (self.angles.shape[-1] - pairs)
            others = f" (the other {still} do not turn)" if still else ""
            found.append(f"rotary positions on {2 * pairs} dimensions{others}")
        if self.table is not None:
            found.append("a bias for each distance")
        if self.slope is not None:
            found.append("a bias linear in the distance")
        if self.window:
            found.append(f"a window of {self.window} tokens")
        return " and ".join(found)

    def require_valid(self) -> None:
        if self.window is not None:
            limits.whole_number("window", self.window, most=limits.LONGEST_AXIS)
        lengths = require_axes(
            angles=(self.angles, "heads pairs"),
            key_bias=(self.key_bias, "heads rank"),
            table=(self.table, "heads distances"),
        )
        if 2 * lengths.get("pairs", -1) != lengths.get("rank", -2) or lengths.get("distances") == 0:
            raise ValueError("the angles, key_bias and table do not fit together")

    def _arrays(self) -> dict[str, Array]:
        return {name: getattr(self, name) for name in _ARRAYS if getattr(self, name) is not None}


def turned(z: Float[Array, "*rows rank"], phases: Float[Array, "*rows rank/2"]) -> Array:
    """Turns each pair of neighbouring coordinates of z by its phase."""
    xp = z.__array_namespace__()
    cos, sin = xp.cos(phases), xp.sin(phases)
    first, second = z[..., 0::2], z[..., 1::2]
    pairs = xp.stack([cos * first - sin * second, sin * first + cos * second], axis=-1)
    return pairs.reshape(*pairs.shape[:-2], z.shape[-1])
