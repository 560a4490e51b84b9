"""Balanced units, in which no coordinate's weights hide those of the others.

One coordinate of a real layer can have weights thousands of times those of the rest. In raw units
all the rest then looks like noise beside it, although the answers depend on it just as much.
Dividing each row and each column by a scale of its own removes that difference.
"""

import numpy as np

from jax_extract.model import comparison
from jax_extract.model.attention import Attention
from jax_extract.numerics.arithmetic import norm
from jax_extract.numerics.significance import OUTLIER

_SWEEPS = 30  # Each sweep at least halves the logarithm of a dense matrix's imbalance.


def scales(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns a scale for each row and for each column, by Sinkhorn's iteration.

    Divided by both, the matrix has entries of size about 1 in every row and column. A row or a
    column of zeros has the scale 0.
    """
    squares = matrix**2
    columns = np.ones(matrix.shape[1])
    for _ in range(_SWEEPS):
        rows = squares @ reciprocal(columns) / squares.shape[1]
        columns = reciprocal(rows) @ squares / squares.shape[0]
    # Only products of the two matter. An even split gives factors of like size.
    ratio = (_typical(columns) / _typical(rows)) ** 0.5
    return np.sqrt(rows * ratio), np.sqrt(columns / ratio)


def shrinking_scales(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns `scales` that shrink the strong rows and columns, and enlarge none.

    A least-squares fit is weighted by these. A weak row may be only noise, which would pull the
    fit away from the other rows if it were enlarged.
    """
    rows, columns = scales(matrix)
    return np.maximum(rows, _typical(rows)), np.maximum(columns, _typical(columns))


def reciprocal(array: np.ndarray) -> np.ndarray:
    """Returns 1 / array, with zeros left as zeros."""
    return 1 / np.where(array == 0, np.inf, array)


def token_sizes(model: Attention) -> list[np.ndarray]:
    """Returns the size of each coordinate in raw tokens, and in tokens that balance the weights.

    There is one vector for raw tokens, one that balances the scores, and one that shrinks
    outlying values. Each is scaled so that the sharpest head's x·W·q is about 1.
    """
    gains = np.sqrt(np.sum(model.value_factors.dense() ** 2, axis=(0, 2)))
    typical = _typical(gains)
    value_units = np.where(gains > OUTLIER * typical, typical * reciprocal(gains), 1)
    found = []
    for units in (np.ones(model.width), _score_units(model), value_units):
        sharpest = max((norm(units[:, None] * W * units) for W in model.W), default=0.0)
        found.append(units / (sharpest or 1.0) ** 0.5)
    return found


def balanced_error(model: Attention, reference: Attention, length: int, noise: float = 0) -> float:
    """Returns the worse of two errors: in raw units, and with outlier coordinates balanced.

    Args:
        model: The float64 model to judge.
        reference: The float64 model that it should equal, whose weights set the units.
        length: As for `compare`.
        noise: The reference's own relative error. A coordinate whose weights are under it may be
            unused, and is not enlarged.
    """
    error = comparison.compare(model, reference, length=length)
    if (
        model.norm or reference.norm or not (model.is_plain and reference.is_plain)
    ):  # A norm sets the units itself.
        return error
    units = _score_units(reference)
    outliers = (units < 1 / OUTLIER) | ((units > OUTLIER) & (units * noise < 1))
    if not outliers.any():
        return error
    rescaled = (each.rescaled(np.where(outliers, units, 1.0)) for each in (model, reference))
    return max(error, comparison.compare(*rescaled, length=length))


def _score_units(model: Attention) -> np.ndarray:
    """Returns units, with a median of 1, in which all coordinates weigh alike in the scores."""
    squares = np.zeros((model.width, model.width))
    for W in model.W:
        squares += (W / (norm(W) or 1.0)) ** 2
    rows, _ = scales(np.sqrt(squares + squares.T))
    return np.where(rows > 0, _typical(rows) * reciprocal(rows), 1.0)


def _typical(sizes: np.ndarray) -> float:
    """Returns the median of the sizes that are not zero, or 1 if there is none."""
    used = sizes[sizes > 0]
    return float(np.quantile(used, 0.5, method="lower")) if len(used) else 1.0
