"""Shifts that each lack their part along one known direction, as they do under a final norm."""

import numpy as np
from jaxtyping import Float

from jax_extract.numerics.arithmetic import triangle


def without(rows: np.ndarray, blind: np.ndarray) -> np.ndarray:
    """Stacks of rows, less their parts along all the blind directions of their stack."""
    basis = np.linalg.qr(blind.swapaxes(1, 2))[0]
    return rows - rows @ basis @ basis.swapaxes(1, 2)


def completed(
    rows: Float[np.ndarray, "stacks count outputs"],
    blind: Float[np.ndarray, "stacks last outputs"],
    rank: int,
) -> np.ndarray:
    """Rows of this rank, of which the last ones lack their parts along these unit vectors.

    Away from all those vectors, the rows show which of their combinations vanish. Those must vanish
    along the vectors too. A row that few others vouch for is scaled down, to keep its noise at 1.
    """
    last, outputs = blind.shape[1:]
    null = np.linalg.svd(triangle(without(rows, blind).swapaxes(1, 2)))[2][:, rank:]
    onto = null[..., -last:].swapaxes(1, 2) @ null
    system = onto[..., -last:] * (blind @ blind.swapaxes(1, 2))
    inverse = np.linalg.inv(system + np.finfo(float).eps * np.eye(last))
    filled = rows[:, -last:] - inverse @ np.vecdot(onto @ rows, blind)[..., None] * blind
    scales = np.sqrt(1 + abs(np.linalg.diagonal(inverse)) / outputs)[..., None]
    return np.concatenate([rows[:, :-last], filled / scales], axis=1)
