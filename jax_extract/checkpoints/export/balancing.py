"""Factor matrices and judge errors in balanced units, where no coordinate hides the others.

One coordinate of a real layer can have weights thousands of times those of the rest. In raw units
all the rest then looks like noise beside it, although the answers depend on it just as much.
"""

import numpy as np

from jax_extract.model.attention import Attention
from jax_extract.numerics.arithmetic import norm, rms

_SWEEPS = 30  # Each sweep at least halves the logarithm of a dense matrix's imbalance.
_GAP = 5.0  # Neighbouring singular values of a head's real weights are seldom this far apart.
_OUTLIER = 30.0  # Extraction vouches for its error with coordinates beyond this ratio balanced.


def scales(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a scale for each row and for each column, by Sinkhorn's iteration.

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


def strong_scales(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return scales that shrink the strong rows and columns, and enlarge none.

    A least-squares fit is weighted by these. A weak row may be only noise, which would pull the
    fit away from the other rows if it were enlarged.
    """
    rows, columns = scales(matrix)
    return np.maximum(rows, _typical(rows)), np.maximum(columns, _typical(columns))


def reciprocal(array: np.ndarray) -> np.ndarray:
    """Return 1 / array, with zeros left as zeros."""
    return 1 / np.where(array == 0, np.inf, array)


def low_rank(
    matrix: np.ndarray, error: float, least_last_column: float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """Return two factors whose product is the matrix, less what its relative `error` explains.

    The weakest singular values of the balanced matrix are dropped if together they are within the
    error, and a gap parts them from the rest. Without a gap, they may be real weights.
    """
    rows, columns = scales(matrix)
    columns[-1] = max(columns[-1], least_last_column)
    balanced = matrix * reciprocal(rows)[:, None] * reciprocal(columns)
    left, strengths, right = np.linalg.svd(balanced, full_matrices=False)
    tails = np.sqrt(np.cumsum(strengths[::-1] ** 2))[::-1]
    after_a_gap = _GAP * strengths <= np.append(np.inf, strengths[:-1])
    cuts = np.flatnonzero(after_a_gap & (tails <= error * tails[0]))
    rank = min(cuts, default=len(strengths))
    roots = np.sqrt(strengths[:rank])
    return rows[:, None] * left[:, :rank] * roots, roots[:, None] * right[:rank] * columns


def low_rank_scoring(
    scoring: np.ndarray, error: float, sizes: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Factor one head's [W | w] as `low_rank` does, for tokens of any of these `token_sizes`.

    The bias w multiplies a constant, which no choice of units enlarges. So a w that is only noise
    beside W·q is not scaled up, and takes no dimension of its own.
    """
    _, columns = scales(scoring)
    return low_rank(scoring, error, min(rms(columns[:-1] * size) for size in sizes))


def token_sizes(model: Attention) -> list[np.ndarray]:
    """Return the size of each coordinate in raw tokens, and in tokens that balance the weights.

    There is one vector for raw tokens, one that balances the scores, and one that balances the
    values. Each is scaled so that the sharpest head's x·W·q is about 1.
    """
    found = []
    for units in (np.ones(model.width), _score_units(model), _value_units(model)):
        sharpest = max((norm(units[:, None] * W * units) for W in model.W), default=0.0)
        found.append(units / (sharpest or 1.0) ** 0.5)
    return found


def outlier_units(model: Attention, error: float) -> np.ndarray:
    """Return units that bring outlier coordinates to the median, and are 1 for all others.

    A coordinate whose weights are within the relative `error` of zero may be unused, and stays.
    """
    units = _score_units(model)
    strong = units < 1 / _OUTLIER
    weak = (units > _OUTLIER) & (units * error < 1)
    return np.where(strong | weak, units, 1.0)


def _score_units(model: Attention) -> np.ndarray:
    """Return units, with a median of 1, in which all coordinates weigh alike in the scores."""
    squares = np.zeros((model.width, model.width))
    for W in model.W:
        squares += (W / (norm(W) or 1.0)) ** 2
    rows, _ = scales(np.sqrt(squares + squares.T))
    return np.where(rows > 0, _typical(rows) * reciprocal(rows), 1.0)


def _value_units(model: Attention) -> np.ndarray:
    """Return units that shrink the coordinates with outlying values to the median."""
    gains = np.sqrt(np.sum(model.value_factors.dense() ** 2, axis=(0, 2)))
    ratios = gains / _typical(gains)
    return np.where(ratios > _OUTLIER, reciprocal(ratios), 1.0)


def _typical(sizes: np.ndarray) -> float:
    """Return the median of the sizes that are not zero, or 1 if there is none."""
    used = sizes[sizes > 0]
    return float(np.quantile(used, 0.5, method="lower")) if len(used) else 1.0
