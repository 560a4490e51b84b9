"""Tokens that lie far from q, and yet get even weights in every head.

A weight is read through (x − q)·M_h, so the further x lies from q the less noise there is in it.
And for one q, all heads' scores depend on only H directions of x. Once the core is roughly known, a
small step can therefore ride on a large one that no head sees, or that evens out its scores.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import logsumexp

from jax_extract.methods.stages.columns import Core, affine
from jax_extract.methods.stages.packing import CARRIER_SINE, Packing
from jax_extract.methods.stages.sphere import tilted
from jax_extract.model.positions import turned
from jax_extract.numerics.significance import TINY

_PUSHES = 4
"""Newton steps towards even scores. Each is undone a little by the return to the sphere."""


class Carriers(NamedTuple):
    """Unit tokens in the core's subspace, `sine` away from their q, for steps of length `step`."""

    tokens: Float[np.ndarray, "count slots size"]
    step: float
    sine: float


def carriers(
    packing: Packing, core: Core, q: np.ndarray, towards: np.ndarray, spread: float = 0.0
) -> Carriers:
    """For each q and slot, roughly `towards` a direction. Their scores may keep a random `spread`
    about the even level.

    In a small subspace there may be no room to hide a large step, and then there is none.
    """
    distances = packing.distances
    z, angles = (affine(q) @ core.queries.swapaxes(1, 2))[:, :, None], core.angles[:, None, None]
    copies = np.setdiff1d(np.arange(distances.max()), distances)[:, None]
    rivals = np.vecdot((q @ core.keys)[:, :, None], turned(z, copies * angles))
    # Many copies are to share half the weight, and a few are to get as much as any other token.
    level = logsumexp(rivals, axis=2).T[:, None] - math.log(min(len(copies), packing.slots))
    vectors = turned(z, distances[:, None] * angles) @ core.keys.swapaxes(1, 2)[:, None]
    vectors, q = np.moveaxis(vectors, 0, 2), q[:, None]

    def lacking(x: np.ndarray, step: float = packing.riding) -> np.ndarray:
        """For each head, once x is shortened to make room for the step."""
        return level - (1 - step**2) ** 0.5 * np.vecdot(vectors, x[:, :, None])

    def cost(found: Carriers) -> float:
        """The noise in the log weights of the worst head."""
        unevenness = np.quantile(abs(lacking(found.tokens, found.step)), 0.75, axis=(0, 1)).max()
        return unevenness - math.log(math.hypot(found.sine, found.step))

    sideways = vectors - np.vecdot(vectors, q[:, :, None])[..., None] * q[:, :, None]
    x = tilted(q, towards, CARRIER_SINE)
    scores = np.vecdot(sideways, x[:, :, None])
    kept = scores * np.minimum(spread / (scores.std(axis=(0, 1)) + TINY), 1)
    for _ in range(_PUSHES):
        # A head that needs a longer step than there is room for must not use up the others'.
        needed = (lacking(x) + kept)[..., None]
        damping = np.eye(len(core.keys)) * (1 + (needed / CARRIER_SINE) ** 2)
        pull = np.linalg.solve(sideways @ sideways.swapaxes(2, 3) + damping, needed)
        x = tilted(q, x + (pull * sideways).sum(axis=2), CARRIER_SINE)
    none = Carriers(np.broadcast_to(q, x.shape), packing.sine, 0.0)
    return min(Carriers(x, packing.riding, CARRIER_SINE), none, key=cost)
