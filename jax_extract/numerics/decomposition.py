"""A stack of matrices as a sum of rank-one terms, whose number is not known beforehand.

    slices[k] = a matrix that all share + Σ_j coefficients[k, j] · left[:, j] right[:, j]ᵀ

This is the CP decomposition of a tensor. Unlike a matrix's, it is unique, even with many more terms
than a slice has rows. Alternating least squares finds it: each of the three factors is solved for
in turn, with the other two held.

Each term has a ridge in inverse proportion to its squared size, as in automatic relevance
determination. That hardly touches a term well above some level, and takes one under it to zero. The
level starts high, so that strong terms settle first and no surplus term can share their work. It
falls only as fast as the residual does.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jax_extract.numerics import devices
from jax_extract.numerics.arithmetic import rms, to_float
from jax_extract.numerics.kernels import WORTH_COMPILING
from jax_extract.numerics.regression import solver
from jax_extract.numerics.significance import MISFIT_BOUND, Z_USUAL

_FIRST_LEVEL = 0.5  # Of a typical term. From 0.3 down, surplus terms survive and share the work.
_CAUGHT_UP = 0.7  # Times the level squared. With the right terms, the ridge leaves half of that.
_FALL = 0.4  # Of the level, after a round that has caught up with it or changed no term,
_SLOW_FALL = 0.7  # and after one that has only stalled.
_STALLED = 0.9  # A round that leaves this share of the residual has stalled.
_HOPELESS = 0.4  # With all terms in use, more rounds do not mend such a residual.
_SWEEPS = 8  # In a round.
_GRACE = 3  # The sweeps of a round in which a term of no size is free to grow,
_GRACE_RIDGE = 0.03  # under no more than this ridge.
_MOST_RIDGE = 1e3  # A dead term keeps a direction, which follows the largest part of the residual.
_MOMENTUM = 0.5  # It carries terms out of shallow valleys. With 0.8 they never settle.
_ROUNDING = 250  # Times the precision: the ridge that keeps the normal equations definite.
FLOAT32_AIM = 5e-3  # In float32, which is twice as fast, the residual is known no better.
_SETTLED = 0.1  # Under this residual most terms have been found, and dead ones can be dropped.
_ROOM = 0.15  # The share of spare terms that is then kept.
_LEAST_ROOM = 256  # Fewer cost too little to be worth dropping.
_WORTH_DROPPING = 0.9  # A new rank is compiled anew, so it must be under this share of the old.
_SPARE = 0.03  # With a smaller share of dead terms, there may be too few terms in all.


class Terms(NamedTuple):
    """The three factors, with a column for each term. The coefficients carry its size."""

    coefficients: Float[np.ndarray, "slices terms"]
    left: Float[np.ndarray, "rows terms"]
    right: Float[np.ndarray, "columns terms"]

    @property
    def rank(self) -> int:
        return self.left.shape[1]

    @property
    def sizes(self) -> np.ndarray:
        """The norm of each term, in the whitened slices."""
        return np.linalg.norm(self.coefficients, axis=0)

    def only(self, chosen: np.ndarray) -> "Terms":
        """Returns the terms that an index or a mask picks."""
        return Terms(*(factor[:, chosen] for factor in self))


class Unknown(NamedTuple):
    """What each slice leaves undetermined. The decomposition fills that in from its own terms.

    Attributes:
        left: Slice k is known up to left[k] times any row.
        right: It is known up to any column times right[k].
        matrix: It is known up to a multiple of this.
    """

    left: Any = None
    right: Any = None
    matrix: Any = None


class Decomposition(NamedTuple):
    """The terms that are alive, the share that they leave, and whether the rank was used up."""

    terms: Terms
    residual: float
    is_full: bool


def decompose(
    slices: Float[np.ndarray, "slices rows columns"],
    unknown: Unknown,
    start: Terms,
    *,
    rank: int,
    noise: float,
    aim: float,
    rng: np.random.Generator,
    report: Callable[[int, float], None],
) -> Decomposition:
    """Finds up to `rank` terms. It stops early if those are plainly too few.

    Args:
        start: Terms to begin with. They may lack coefficients for the last slices.
        noise: The RMS error of an entry of a slice.
        aim: The relative residual at which to stop. Terms that add much less are missed.
        report: Is told the number of terms and the relative residual after each round.
    """
    dtype = "float32" if aim >= FLOAT32_AIM else "float64"
    slices = slices - slices.mean(axis=0)
    rows = _whitening(slices.swapaxes(1, 2), noise)
    columns = _whitening(slices, noise)
    if not (rows.size and columns.size):
        return Decomposition(start.only(np.arange(0)), 0.0, False)
    state = _first_state(rows.T @ slices @ columns, rows, columns, start, rank, dtype, rng)
    unknown = _whitened(unknown, rows, columns, dtype)
    sweep = _sweep if slices.size * rank < WORTH_COMPILING / _SWEEPS else _compiled_sweep
    level = _FIRST_LEVEL
    residual = 1.0
    alive = np.ones(rank, dtype=bool)
    while True:
        with devices.full_precision():
            for index in range(_SWEEPS):
                most_ridge = _GRACE_RIDGE if index < _GRACE else _MOST_RIDGE
                state = sweep(state, unknown, level, most_ridge, _MOMENTUM * (index > 0))
        before = residual
        was_alive = alive
        residual = float(state.variance) ** 0.5
        alive = np.asarray(state.sizes) > max(level, residual) * max(state.slices.shape) ** 0.5
        report(int(alive.sum()), residual)
        has_stalled = residual > _STALLED * before
        has_caught_up = residual < max(_CAUGHT_UP * level**2, aim)
        is_used_up = bool(alive.mean() > 1 - _SPARE) and not has_caught_up
        is_full = is_used_up and (has_stalled or residual > _HOPELESS)
        has_met_noise = has_stalled and level < min(residual, _FIRST_LEVEL / 2)
        if is_full or has_met_noise or not min(residual, level) > aim:
            break
        if has_caught_up or (has_stalled and np.array_equal(alive, was_alive)):
            level *= _FALL
        elif has_stalled:
            level *= _SLOW_FALL
        enough = int(alive.sum() + max(_ROOM * alive.sum(), _LEAST_ROOM))
        if residual < _SETTLED and enough < _WORTH_DROPPING * len(alive):
            kept = np.argsort(-np.asarray(state.sizes))[:enough]
            state = _only(state, kept)
            alive = alive[kept]
    coefficients, left, right = (to_float(factor)[alive].T for factor in state.solved)
    coefficients = coefficients * to_float(state.sizes)[alive]
    terms = Terms(coefficients, np.linalg.pinv(rows.T) @ left, np.linalg.pinv(columns.T) @ right)
    return Decomposition(terms, residual, is_full)


class _State(NamedTuple):
    slices: Any  # Whitened, and with what is unknown filled in.
    solved: Any  # The factors as last solved for, with a row of norm 1 for each term. XLA is
    # twice as quick that way round.
    ahead: Any  # The same, carried on by momentum.
    sizes: Any  # The norm of each term.
    variance: Any  # Of the residual. That of the slices is 1.


def _only(state: _State, terms: np.ndarray) -> _State:
    solved = [np.asarray(factor)[terms] for factor in state.solved]
    ahead = [np.asarray(factor)[terms] for factor in state.ahead]
    return state._replace(solved=solved, ahead=ahead, sizes=np.asarray(state.sizes)[terms])


def _whitening(slices: np.ndarray, noise: float) -> Float[np.ndarray, "columns directions"]:
    """Returns the map under which the slices' rows weigh alike in each direction above the noise.

    Real terms crowd into a few directions, and would otherwise hide the weak ones.
    """
    rows = slices.reshape(-1, slices.shape[2])
    variances, directions = np.linalg.eigh(rows.T @ rows / len(rows))
    noise = max(noise, np.finfo(np.float32).eps * rms(rows))
    shown = variances > (Z_USUAL * noise) ** 2
    return directions[:, shown] / np.sqrt(variances[shown] + (MISFIT_BOUND * noise) ** 2)


def _whitened(unknown: Unknown, rows: np.ndarray, columns: np.ndarray, dtype: str) -> Unknown:
    left, right, matrix = unknown
    left = None if left is None else _unit(left @ rows)
    right = None if right is None else _unit(right @ columns)
    matrix = None if matrix is None else _unit(rows.T @ matrix @ columns, axis=(0, 1))
    return jax.tree.map(lambda array: array.astype(dtype), Unknown(left, right, matrix))


def _first_state(
    slices: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    start: Terms,
    rank: int,
    dtype: str,
    rng: np.random.Generator,
) -> _State:
    """Returns the state with the terms of `start`, and then random ones of no size."""
    scale = rms(slices)
    coefficients = np.pad(start.coefficients, ((0, len(slices) - len(start.coefficients)), (0, 0)))
    known = (coefficients.T, start.left.T @ rows, start.right.T @ columns)
    fresh = rank - start.rank
    factors = [_unit(np.vstack([e, rng.standard_normal((fresh, e.shape[1]))])) for e in known]
    sizes = np.pad(np.prod([np.linalg.norm(each, axis=1) for each in known], axis=0), (0, fresh))
    state = _State(slices / scale, factors, factors, sizes, np.ones(()))
    return jax.tree.map(lambda array: array.astype(dtype), state)


def _sweep(state: _State, unknown: Unknown, level: Any, most_ridge: Any, momentum: Any) -> _State:
    """Solves for each factor once. It runs in NumPy or in JAX."""
    xp = state.slices.__array_namespace__()
    slices = _filled_in(state, unknown)
    solved, ahead, sizes = list(state.solved), list(state.ahead), state.sizes
    least_ridge = float(_ROUNDING * np.finfo(slices.dtype).eps)

    def update(axis: int, products: Any) -> Any:
        """Solves for one factor, and returns the sum of squares that the terms then explain."""
        nonlocal sizes
        first, second = (ahead[other] for other in range(3) if other != axis)
        gram = (first @ first.T) * (second @ second.T)
        threshold = 2 * xp.maximum(state.variance, level**2) * products.shape[1]
        ridge = threshold / (sizes**2 + threshold / most_ridge) + least_ridge
        factor = solver((gram + xp.diag(ridge)).T)(products)  # LAPACK reads by columns.
        sizes = xp.linalg.norm(factor, axis=1)
        direction = _unit(factor)
        ahead[axis] = _unit(direction + momentum * (direction - solved[axis]))
        solved[axis] = direction
        return xp.sum(factor * products, dtype=float) + xp.sum(ridge * sizes**2, dtype=float)

    # The longest axis is contracted first, which leaves the least in memory for the other two.
    short, middle, long = np.argsort(slices.shape).tolist()
    flat = slices.transpose(short, middle, long).reshape(-1, slices.shape[long])
    partial = (ahead[long] @ flat.T).reshape(-1, slices.shape[short], slices.shape[middle])
    update(short, (partial @ ahead[middle][:, :, None])[:, :, 0])
    update(middle, (ahead[short][:, None] @ partial)[:, 0])
    pairs = (ahead[short][:, :, None] * ahead[middle][:, None]).reshape(-1, len(flat))
    explained = update(long, pairs @ flat)
    variance = abs(xp.sum(slices**2, dtype=float) - explained) / slices.size
    return _State(slices, solved, ahead, sizes, variance.astype(slices.dtype))


_compiled_sweep = jax.jit(_sweep)


def _filled_in(state: _State, unknown: Unknown) -> Any:
    """Returns the slices with what is unknown in them taken from the terms, and with no mean."""
    slices = state.slices
    coefficients, left, right = state.solved
    coefficients = coefficients.T * state.sizes
    if unknown.left is not None:
        wanted = (coefficients * (unknown.left @ left.T)) @ right
        present = (unknown.left[:, None] @ slices)[:, 0]
        slices = slices + unknown.left[:, :, None] * (wanted - present)[:, None]
    if unknown.right is not None:
        wanted = (coefficients * (unknown.right @ right.T)) @ left
        present = (slices @ unknown.right[..., None])[..., 0]
        slices = slices + (wanted - present)[:, :, None] * unknown.right[:, None]
    if unknown.matrix is not None:
        wanted = coefficients @ ((left @ unknown.matrix) * right).sum(axis=1)
        present = (slices * unknown.matrix).sum(axis=(1, 2))
        slices = slices + (wanted - present)[:, None, None] * unknown.matrix
    return slices - slices.mean(axis=0)


def _unit(array: Any, axis: Any = 1) -> Any:
    xp = array.__array_namespace__()
    squares = xp.sum(array**2, axis=axis, keepdims=True)
    return array / xp.sqrt(squares + xp.finfo(array.dtype).tiny)
