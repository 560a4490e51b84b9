"""Nonlinear least squares on the device: Levenberg–Marquardt, on a batch of problems at once.

Small problems form their normal equations. Large ones use conjugate gradients, whose memory is
that of the model and its samples. The loop stays on the host, so one step is all that is compiled,
and a caller's batch of problems may stop at different times.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jax_extract.numerics import devices

Residual: TypeAlias = Callable[[Array, Any], Array]
"""The misfit of one sample at a point, in units of its noise."""

MOST_DENSE = 3000
"""Unknowns up to which the Jacobian is formed. At two samples each, it then takes 150 MB."""

_EPSILON = float(np.finfo(np.float64).eps)
_DAMPING_RATIO = 8.0
"""Damping spans some twenty decades, so it must move fast."""

_LEAST_GAIN = 2e-3
"""A step that takes less than this off the cost moves the point by a tenth of its
standard error."""

_HOPELESS_DAMPING = 1e6
"""The normal matrix is scaled to a unit diagonal, so a step is then a millionth of a useful one."""

_LOOK_AHEAD, _MOST_BEND = 0.1, 0.4
"""The share of a step at which its curvature is sampled, and the largest correction that is
believed: Transtrum and Sethna's values. Near the solution the sample is rounding, and
is dropped."""

_ITERATIONS, _CONVERGED = 300, 1e-3
"""Of conjugate gradients. Each step needs to gain only a few digits, as the next gains more."""

_PROBES = 8
"""Random residuals that stand in for the Jacobian. They give each norm to a quarter or better."""


class Solution(NamedTuple):
    """Each problem's point, its standard errors, and its RMS residual in units of the noise."""

    points: Float[np.ndarray, "problems unknowns"]
    deviations: Float[np.ndarray, "problems unknowns"]
    misfits: Float[np.ndarray, " problems"]


def minimise(
    residual: Residual,
    starts: Float[np.ndarray, "problems unknowns"],
    samples: Any,
    *,
    steps: int,
    damping: float = 0.0,
) -> Solution:
    """Minimise each problem's sum of squares.

    Args:
        residual: It is compiled, so pass the same function each time.
        samples: A pytree of arrays [problems, samples, ...].
        steps: The most to try, taken or not.
        damping: The first step's. Zero suits a start near the solution.
    """
    count, unknowns = jax.tree.leaves(samples)[0].shape[1], starts.shape[1]
    freedom, least = max(count - unknowns, 1), _EPSILON * unknowns  # Less would not factorise.
    points, dampings = np.array(starts, dtype=float), np.full(len(starts), max(damping, least))
    active = np.ones(len(starts), dtype=bool)
    with devices.full_precision():
        samples = jax.device_put(samples)
        for _ in range(steps):
            costs, trials, trial_costs, rounding = jax.device_get(
                step(residual, points, dampings, samples, False)
            )
            better = active & (trial_costs < costs)
            points[better] = trials[better]
            settled = better & (trial_costs > (1 - _LEAST_GAIN) * costs)
            # An overshoot needs real damping at once, however little there was before.
            raised = np.maximum(dampings * _DAMPING_RATIO, np.sqrt(dampings) / _DAMPING_RATIO**3)
            dampings = np.where(better, np.maximum(dampings / _DAMPING_RATIO, least), raised)
            level = abs(trial_costs - costs) < _EPSILON**0.5 * costs
            active &= ~(settled | rounding | level | (dampings > _HOPELESS_DAMPING))
            if not active.any():
                break
        (costs, spreads, _, _), (_, damped, _, _) = jax.device_get(
            [
                step(residual, points, np.full(len(points), d), samples, True)
                for d in (least, _DAMPING_RATIO**2 * least)
            ]
        )
    # An error that depends on so slight a damping is set by it, and not by the samples.
    spreads = np.where(spreads < 2 * damped, spreads, np.inf)
    misfits = np.nan_to_num(np.sqrt(costs / freedom), nan=np.inf, posinf=np.inf)
    return Solution(
        points, np.nan_to_num(spreads * misfits[:, None], nan=np.inf, posinf=np.inf), misfits
    )


@functools.partial(jax.jit, static_argnames="residual")
def step(residual: Residual, points: Array, dampings: Array, samples: Any, final: Array) -> Any:
    """Each problem's cost, its next point, the cost there, and whether the move is only rounding.

    If `final`, the standard errors for unit noise stand in place of the next point.
    """

    def one(point: Array, damping: Array, samples: Any) -> tuple[Array, ...]:
        def residuals(point: Array) -> Array:
            return jax.vmap(residual, (None, 0))(point, samples)

        values, system = (_dense if len(point) <= MOST_DENSE else _matrix_free)(
            residual, point, damping, samples
        )

        def move() -> Array:
            """Transtrum's geodesic acceleration: the step bends to follow a narrow valley."""
            straight = system.solve(values)
            if len(point) > MOST_DENSE:  # A second solve would double the work.
                return straight
            ahead = residuals(point - _LOOK_AHEAD * straight / system.scales) - values
            bend = system.solve((ahead + _LOOK_AHEAD * system.along(straight)) / _LOOK_AHEAD**2)
            trusted = jnp.linalg.norm(bend) < _MOST_BEND * jnp.linalg.norm(straight)
            return straight + jnp.where(trusted, bend, 0)

        scaled = jax.lax.cond(final, system.spreads, move)
        trial = point - scaled / system.scales
        rounding = jnp.linalg.norm(scaled) < 4 * _EPSILON * jnp.linalg.norm(point * system.scales)
        cost = jnp.sum(residuals(trial) ** 2)
        return values @ values, jnp.where(final, scaled / system.scales, trial), cost, rounding

    return jax.vmap(one)(points, dampings, samples)


class _System(NamedTuple):
    """A problem linearised at a point. Moves are in units that give each column a norm of 1.

    Attributes:
        scales: The norms of the Jacobian's columns.
        along: How a move changes the residuals.
        solve: The damped move that best explains some residuals.
        spreads: The standard errors, for unit noise.
    """

    scales: Array
    along: Callable[[Array], Array]
    solve: Callable[[Array], Array]
    spreads: Callable[[], Array]


def _dense(residual: Residual, point: Array, damping: Array, samples: Any) -> tuple[Array, _System]:
    values, jacobian = jax.vmap(jax.value_and_grad(residual), (None, 0))(point, samples)
    normal, identity = jacobian.T @ jacobian, jnp.eye(len(point))
    scales = _positive(jnp.sqrt(jnp.diag(normal)))
    factor = jnp.linalg.cholesky(normal / jnp.outer(scales, scales) + damping * identity)
    return values, _System(
        scales,
        lambda move: jacobian @ (move / scales),
        lambda right: jax.scipy.linalg.cho_solve((factor, True), right @ jacobian / scales),
        lambda: jnp.linalg.norm(
            jax.scipy.linalg.solve_triangular(factor, identity, lower=True), axis=0
        ),
    )


def _matrix_free(
    residual: Residual, point: Array, damping: Array, samples: Any
) -> tuple[Array, _System]:
    """From products with the Jacobian alone. The errors are the moves that random
    residuals cause."""
    values, forward = jax.linearize(lambda at: jax.vmap(residual, (None, 0))(at, samples), point)
    backward = jax.linear_transpose(forward, point)
    noises = jax.random.normal(jax.random.key(0), (_PROBES, len(values)))
    pulls = jax.lax.map(lambda noise: backward(noise)[0], noises)
    scales = _positive(jnp.sqrt(jnp.mean(pulls**2, axis=0)))

    def along(move: Array) -> Array:
        return forward(move / scales)

    def normal(move: Array) -> Array:
        return backward(along(move))[0] / scales + damping * move

    def solve(right: Array) -> Array:
        gradient = backward(right)[0] / scales
        return jax.scipy.sparse.linalg.cg(normal, gradient, tol=_CONVERGED, maxiter=_ITERATIONS)[0]

    def spread(noise: Array) -> Array:
        """Iterations that stopped short have missed the loosest directions, so nothing is known."""
        move, gradient = solve(noise), backward(noise)[0] / scales
        left = jnp.linalg.norm(normal(move) - gradient) / jnp.linalg.norm(gradient)
        return jnp.where(left < 2 * _CONVERGED, move, jnp.inf)

    def spreads() -> Array:
        return jnp.sqrt(jnp.mean(jax.lax.map(spread, noises[: _PROBES // 4]) ** 2, axis=0))

    return values, _System(scales, along, solve, spreads)


def _positive(scales: Array) -> Array:
    """An unknown that no sample depends on gets a scale whose square is still above zero."""
    return scales + np.finfo(np.float64).tiny ** 0.25
