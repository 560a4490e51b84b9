"""Weighted least squares: one problem with `regress`, or many small ones with `regress_many`.

Both solve the normal equations, scaled to a unit diagonal, and then refine the solution once on
its own residual. That is much faster than a QR decomposition, and as accurate while the features'
condition number is under about 1e6.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jax_extract.numerics.kernels import mapped
from jax_extract.numerics.significance import TINY, Z_USUAL

_RIDGE = 1e-13
"""Just over the rounding of normal equations with a unit diagonal. It keeps a problem with too few
samples finite, with a huge variance, and one refinement takes it out of the others."""

_RANGE = 1e6
"""A fit is no better than the worst sample that it needs. Samples with over this many times that
one's weight would add nothing, and would swamp it in the normal equations."""

_TARGETS_AT_ONCE = 16
"""For one set of features. More would take the weighted copies of them out of a CPU's cache."""


class Regression(NamedTuple):
    """The outcome of `regress`.

    Attributes:
        solution: The unknowns, with a last axis for the columns if the targets have one.
        covariance: That of the solution, if the variances are right. All columns share it.
        misfit: The sum of the squared residuals, each over its variance. It is about the number
            of samples less the number of unknowns, if the variances are right.
    """

    solution: Float[np.ndarray, "*batch unknowns #columns"]
    covariance: Float[np.ndarray, "*batch unknowns unknowns"]
    misfit: Float[np.ndarray, "*batch #columns"]

    @property
    def variances(self) -> Float[np.ndarray, "*batch unknowns"]:
        """The squared standard error of each unknown."""
        return abs(np.linalg.diagonal(self.covariance))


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
    if has_columns:
        return Regression(solution, covariance, misfit)
    return Regression(solution[..., 0], covariance, misfit[..., 0])


def least_squares(features: Any, targets: Any, weights: Any) -> tuple[Any, Any, Any]:
    """Returns the fields of a `Regression`, for NumPy or JAX stacks of matrices."""
    xp = features.__array_namespace__()
    weighted = (weights * features).mT
    normal = weighted @ features
    diagonal = xp.linalg.diagonal(normal)
    scales = xp.where(diagonal > 0, diagonal, 1) ** -0.5
    scales = scales[..., None] * scales[..., None, :]
    covariance = xp.linalg.inv(normal * scales + _RIDGE * xp.eye(normal.shape[-1])) * scales
    solution = covariance @ (weighted @ targets)
    solution += covariance @ (weighted @ (targets - features @ solution))
    misfit = (weights * (targets - features @ solution) ** 2).sum(axis=-2)
    return solution, covariance, misfit


class Fit(NamedTuple):
    """Attributes:
    variance: The expected squared error of a solution, in the metric, if the weights are right.
    misfit, freedom: The weighted sum of squared residuals, and what it then should be.
    """

    solution: Float[np.ndarray, "sets targets unknowns"]
    variance: Float[np.ndarray, "sets targets"]
    misfit: Float[np.ndarray, "sets targets"]
    freedom: Float[np.ndarray, "sets targets"]


def regress_many(
    features: Float[np.ndarray, "sets samples unknowns"],
    targets: Float[np.ndarray, "sets targets samples"],
    variances: Float[np.ndarray, "sets targets samples"],
    metric: Float[np.ndarray, "#sets wanted wanted"],
) -> Fit:
    """Fit each target to its set's features. Unknowns beyond the metric's are not returned."""
    (sets, count, size), wanted = targets.shape, metric.shape[-1]
    unknowns, pieces = features.shape[2], -(-count // _TARGETS_AT_ONCE)
    each = -(-count // pieces)
    ranked = np.sort(np.where(np.isfinite(variances), variances, 0), axis=2)
    needed = np.minimum(size - np.isfinite(variances).sum(axis=2) + unknowns, size) - 1
    variances = np.maximum(variances, np.take_along_axis(ranked, needed[..., None], 2) / _RANGE)
    cut = np.minimum(np.arange(pieces * each), count - 1)
    rows = [a[:, cut].reshape(sets * pieces, each, size) for a in (targets, 1 / variances)]
    metric = np.broadcast_to(metric, (sets, wanted, wanted))
    shared: tuple[np.ndarray, ...]
    if pieces > 1:
        shared, rows = (features, metric), [*rows, np.repeat(np.arange(sets), pieces)]
    else:
        shared, rows = (), [*rows, features, metric]
    found = mapped(
        _by_index if shared else _given,
        shared,
        rows,
        flops=2 * each * unknowns**2 * (size + 2 * unknowns),
        entries=each * unknowns * (size + unknowns),
    )
    solution, variance, misfit = (a.reshape(sets, -1, *a.shape[2:])[:, :count] for a in found)
    freedom = np.isfinite(variances).sum(axis=2) - np.any(features, axis=1).sum(axis=1)[:, None]
    return Fit(solution, variance, misfit, np.maximum(freedom, 0))


def excess(found: Fit, axis: int) -> Float[np.ndarray, "sets targets"]:
    """The factor by which variances were understated: the median along an axis, or a fit's own
    where that is far higher."""
    own = found.misfit / np.maximum(found.freedom, 1)
    typical = np.ma.median(np.ma.masked_where(found.freedom == 0, own), axis, keepdims=True)
    typical = np.maximum(np.ma.filled(typical, 1.0), TINY)
    return np.where(own > Z_USUAL**2 * typical, own, typical)


def _by_index(shared: Any, targets: Any, weights: Any, index: Any) -> tuple[Any, ...]:
    return _given((), targets, weights, *(each[index] for each in shared))


def _given(_: Any, targets: Any, weights: Any, features: Any, metric: Any) -> tuple[Any, ...]:
    xp, wanted = features.__array_namespace__(), metric.shape[1]
    sets, size, unknowns = features.shape
    weighted = features.swapaxes(1, 2)[:, None] * weights[:, :, None]
    normal = (weighted.reshape(sets, -1, size) @ features).reshape(sets, -1, unknowns, unknowns)
    diagonal = xp.linalg.diagonal(normal)
    scales = xp.where(diagonal > 0, diagonal, 1) ** -0.5
    scales = scales[..., None] * scales[..., None, :]
    inverse = xp.linalg.inv(normal * scales + _RIDGE * xp.eye(unknowns)) * scales
    solution, residual = 0 * diagonal, targets
    for _ in range(2):
        solution = solution + (inverse @ ((weights * residual) @ features)[..., None])[..., 0]
        residual = targets - solution @ features.swapaxes(1, 2)
    variance = (inverse[..., :wanted, :wanted] * metric[:, None]).sum(axis=(2, 3))
    return solution[..., :wanted], abs(variance), (weights * residual**2).sum(axis=2)
