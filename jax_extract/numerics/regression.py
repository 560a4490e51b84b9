"""Many small weighted least-squares problems at once."""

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


class Fit(NamedTuple):
    """Attributes:
    variance: The expected squared error of a solution, in the metric, if the weights are right.
    misfit, freedom: The weighted sum of squared residuals, and what it then should be.
    """

    solution: Float[np.ndarray, "sets targets unknowns"]
    variance: Float[np.ndarray, "sets targets"]
    misfit: Float[np.ndarray, "sets targets"]
    freedom: Float[np.ndarray, "sets targets"]


def regress(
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
