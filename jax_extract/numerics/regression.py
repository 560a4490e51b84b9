"""Weighted least squares: one problem with `regress`, or many small ones with `regress_many`.

Both solve the normal equations, scaled to a unit diagonal, and then refine the solution once on
its own residual. That is much faster than a QR decomposition, and as accurate while the features'
condition number is under about 1e6.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jax_extract.numerics.kernels import Kernel, round_count
from jax_extract.numerics.significance import TINY, Z_USUAL

# Just over the rounding of normal equations with a unit diagonal. It keeps a problem with too few
# samples finite, with a huge variance, and the refinement takes it out of the others.
_RIDGE = 1e-13

# A fit is no better than the worst sample that it needs. Samples with over this many times that
# one's weight would add nothing, and would swamp it in the normal equations.
_WEIGHT_RANGE = 1e6

_INVERSE_WORK = 8  # An inverse takes about as long as so many products of its size.


class Regression(NamedTuple):
    """The outcome of `regress`.

    Attributes:
        solution: The unknowns, with a last axis for the columns if the targets have one.
        variances: The squared standard error of each unknown, if those of the samples are right.
            All columns share them.
        misfit: The sum of the squared residuals, each over its variance. It is about the number
            of samples less the number of unknowns, if the variances are right.
    """

    solution: Float[np.ndarray, "*batch unknowns #columns"]
    variances: Float[np.ndarray, "*batch unknowns"]
    misfit: Float[np.ndarray, "*batch #columns"]


def regress(
    features: Float[np.ndarray, "*batch samples unknowns"],
    targets: Float[np.ndarray, "*batch samples #columns"],
    variances: Float[np.ndarray, "*batch samples"] | float = 1.0,
) -> Regression:
    """Returns the x that minimises Σ (features·x − targets)² / variances, with its errors.

    An unknown that the samples leave open gets a finite value and a huge variance.

    Args:
        features: One row for each sample. Any leading axes hold separate problems.
        targets: One number for each sample, or one row if there are several right-hand sides.
        variances: The squared error of each sample. An infinite one leaves the sample out.
    """
    has_columns = np.ndim(targets) == np.ndim(features)
    columns = targets if has_columns else targets[..., None]
    weights = 1 / np.broadcast_to(variances, columns.shape[:-1])[..., None]
    solution, covariance, misfit = least_squares(features, columns, weights)
    kept = slice(None) if has_columns else 0
    return Regression(solution[..., kept], abs(np.linalg.diagonal(covariance)), misfit[..., kept])


class RegressionTable(NamedTuple):
    """The outcome of `regress_many`, with an entry for each target of each set.

    Attributes:
        solution: The unknowns that the metric covers, along a last axis.
        variance: The expected squared error of a solution, in the metric.
        misfit: The sum of the squared residuals, each over its variance.
        freedom: What the misfit should be, if the variances are right.
    """

    solution: np.ndarray
    variance: np.ndarray
    misfit: np.ndarray
    freedom: np.ndarray

    def excess(self, axis: int) -> np.ndarray:
        """Returns the factor by which each problem's variances were understated.

        That is the median along an axis, or the problem's own factor where it is far higher.
        """
        own = self.misfit / np.maximum(self.freedom, 1)
        typical = np.ma.median(np.ma.masked_where(self.freedom == 0, own), axis, keepdims=True)
        typical = np.maximum(np.ma.filled(typical, 1.0), TINY)
        return np.where(own > Z_USUAL**2 * typical, own, typical)


def regress_many(
    features: np.ndarray, targets: np.ndarray, variances: np.ndarray, metric: np.ndarray
) -> RegressionTable:
    """Fits each target to the features of its set, with variances of its own.

    Args:
        features: [*sets, samples, unknowns].
        targets: [*sets, targets, samples].
        variances: Of the same shape. An infinite one leaves the sample out.
        metric: [*#sets, wanted, wanted]. An error e in the first `wanted` unknowns counts as
            eᵀ·metric·e. The other unknowns are not returned.
    """
    *sets, samples, unknowns = features.shape
    metric = np.broadcast_to(metric, (*sets, *metric.shape[-2:]))
    padding = round_count(samples) - samples

    def flat(array: np.ndarray) -> np.ndarray:
        """Returns one row for each problem. The samples that pad it have a weight of 0."""
        return np.pad(array.reshape(-1, samples), ((0, 0), (0, padding)))

    columns = flat(features.mT).reshape(-1, unknowns, samples + padding)
    kernel = Kernel(_regress_rows, (columns, metric.reshape(-1, *metric.shape[-2:])))
    owners = np.arange(len(columns)).repeat(targets.shape[-2])
    weights = 1 / within_range(variances, unknowns)
    work = 2 * unknowns**2 * (samples + padding + _INVERSE_WORK * unknowns)
    found = kernel(owners, flat(targets), flat(weights), work=work)
    used = features.any(axis=-2).sum(axis=-1, keepdims=True)
    freedom = np.maximum(np.isfinite(variances).sum(axis=-1) - used, 0)
    solution, variance, misfit = (each.reshape(freedom.shape + each.shape[1:]) for each in found)
    return RegressionTable(solution, variance, misfit, freedom)


def within_range(variances: np.ndarray, unknowns: int) -> np.ndarray:
    """Returns the variances [..., samples], with any raised that would swamp a needed sample."""
    finite = np.isfinite(variances)
    # Samples that are left out sort first. The next `unknowns` of them are those that a fit needs.
    ranked = np.sort(np.where(finite, variances, 0), axis=-1)
    needed = np.minimum((~finite).sum(axis=-1, keepdims=True) + unknowns, finite.shape[-1]) - 1
    return np.maximum(variances, np.take_along_axis(ranked, needed, axis=-1) / _WEIGHT_RANGE)


def _regress_rows(shared: Any, owners: Any, targets: Any, weights: Any) -> tuple[Any, ...]:
    """The kernel of `regress_many`. A row is one target, and `owners` has the index of its set."""
    columns, metric = (each[owners] for each in shared)
    solution, covariance, misfit = least_squares(columns.mT, targets[..., None], weights[..., None])
    wanted = metric.shape[1]
    variance = (covariance[:, :wanted, :wanted] * metric).sum(axis=(1, 2))
    return solution[:, :wanted, 0], abs(variance), misfit[:, 0]


def least_squares(features: Any, targets: Any, weights: Any = 1.0) -> tuple[Any, Any, Any]:
    """Returns the solution, its covariance and the misfit, for NumPy or JAX stacks of matrices."""
    xp = features.__array_namespace__()
    weighted = (weights * features).mT
    normal = weighted @ features
    diagonal = xp.linalg.diagonal(normal)
    scales = xp.where(diagonal > 0, diagonal, 1) ** -0.5
    scales = scales[..., None] * scales[..., None, :]
    identity = xp.broadcast_to(xp.eye(normal.shape[-1]), normal.shape)
    covariance = solver(normal * scales + _RIDGE * identity)(identity) * scales
    solution, residuals = refined(
        solve=lambda y: covariance @ (weighted @ y), predict=lambda x: features @ x, targets=targets
    )
    return solution, covariance, (weights * residuals**2).sum(axis=-2)


def refined(solve: Callable, predict: Callable, targets: Any) -> tuple[Any, Any]:
    """Returns a solution and its residuals, after a second pass that mends the first's rounding."""
    solution = solve(targets)
    solution = solution + solve(targets - predict(solution))
    return solution, targets - predict(solution)


def solver(normal: Any) -> Callable[[Any], Any]:
    """Returns a function that divides stacks of columns by these positive definite matrices."""
    if isinstance(normal, np.ndarray):
        return functools.partial(np.linalg.solve, normal)
    factor = jax.lax.linalg.cholesky(normal, symmetrize_input=False)
    return functools.partial(jax.scipy.linalg.cho_solve, (factor, True))
