"""The fewest pairs that must turn, for a head whose rotary positions are partial.

Over a short reach, one slow pair can be fitted as well by many that nearly cancel. But the changes
S(Δ) − S(0) span only the keys and queries that truly turn. With those spans U and V, the turning
part of S(0) is U·(V·S(0)⁺·U)⁻¹·V: the only choice that leaves the rest a lower rank (Wedderburn).
"""

import numpy as np

from jax_extract.methods.stages.rank import rank_of
from jax_extract.methods.stages.rotation import (
    Matrices,
    Rotation,
    fits_as_well,
    of_step,
    settled,
    swept,
)


def with_fewest_turning(head: Rotation, found: Matrices) -> Rotation:
    """A head with fewer turning pairs that fits the matrices as well, or else this one."""
    weights = found.variances**-0.5
    still, step = head.keys @ head.turned_queries(np.array([0, 1]))
    changes = head.keys @ head.turned_queries(found.distances)
    changes -= np.average(changes, axis=0, weights=weights**2)
    changes *= weights[:, None, None]
    left, strengths, _ = np.linalg.svd(np.hstack(changes), full_matrices=False)
    right = np.linalg.svd(np.vstack(changes), full_matrices=False)[2]
    size, count = len(still), len(changes)
    turning = rank_of(strengths, count**0.5, (size, count * size))
    turning += turning % 2
    if not 0 < turning < 2 * np.count_nonzero(head.angles):
        return head

    keys, span, noise = left[:, :turning], right[:turning], found.variances.min() ** 0.5
    inverse = np.linalg.pinv(still, rtol=noise / size**0.5 / np.linalg.norm(still, ord=2))
    queries = np.linalg.pinv(span @ inverse @ keys) @ span
    turn = np.eye(turning) + keys.T @ (step - still) @ np.linalg.pinv(queries)
    moving = of_step(keys, turn, queries)

    left, strengths, right = np.linalg.svd(still - keys @ queries, full_matrices=False)
    rank = min(rank_of(strengths, noise / count**0.5, still.shape), len(head.queries) - turning)
    rank += rank % 2
    fewer = Rotation(
        np.hstack([moving.keys, left[:, :rank]]),
        np.vstack([moving.queries, (strengths[:, None] * right)[:rank]]),
        np.append(moving.angles, np.zeros(rank // 2)),
    )
    fewer = settled(swept(fewer, found), found)
    return fewer if fits_as_well(fewer, head, found) else head
