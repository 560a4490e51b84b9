"""Nonlinear least squares by Gauss–Newton steps with Levenberg–Marquardt damping.

With residuals r and their Jacobian J, a step solves (JᵀJ + damping·D)·move = Jᵀr, where D is the
diagonal of JᵀJ or a preconditioner. Small problems form JᵀJ and factorise it. Large ones use
conjugate gradients, which need only products with J. All derivatives come from JAX.

An `Objective` holds the data and says what the residuals are, and `solve` minimises it. The loop
runs on the host, and the data stay on the device. Each class and shape of objective is compiled
once, so pad data whose size varies with samples of zero weight.

An objective must not hold two batched factorisations that could run side by side. On a CPU each
waits for the threads of the other, for ever. Use `jax.lax.map` over the batch there.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jax_extract.numerics import devices
from jax_extract.numerics.arithmetic import to_float
from jax_extract.numerics.significance import TINY

Point: TypeAlias = Any  # The unknowns: a float64 array, or a pytree of them.
Residual: TypeAlias = Callable[[Point, Any], Array]  # Of a point and one sample.
LinearMap: TypeAlias = Callable[[Any], Any]

MOST_DENSE = 3000  # At two samples for each unknown, the Jacobian then takes 150 MB.

_in_float64 = devices.Settings().applied()  # As a decorator, it is entered anew at each call.
_POSITIVE = lx.positive_semidefinite_tag
_EPSILON = float(np.finfo(np.float64).eps)
_DAMPING_RATIO = 8.0  # Damping spans some twenty decades, so it must move fast.
_DAMPING_JUMP = 2e-3  # Times its root: a failed step needs real damping at once.
_HOPELESS_DAMPING = 1e6  # A step is then a millionth of a useful one.
_ERROR_DAMPING = 64.0  # An error that halves under this many times the least damping is set by it.
_LOOK_AHEAD = 0.1  # The share of a step at which its curvature is sampled (Transtrum and Sethna).
_MOST_BEND = 0.4  # A larger correction for curvature is not believed. It may be only rounding.
_SCALE_PROBES = 8  # Random residuals that give the norm of each column of J to a quarter.
_ERROR_DRAWS = 2  # Each costs a long run of conjugate gradients.
_LEAST_SCALE = 1e-77  # Of an unknown that nothing depends on. Its square is still above zero.
_NULL = 1e-10  # Features with less than this share of the top eigenvalue are taken as dependent.
_CG_GAIN = 1e9  # Makes the solution tiny, so that Lineax's test of its last change always passes.


@dataclasses.dataclass(frozen=True)
class Options:
    """How `solve` works, and when it stops.

    Attributes:
        steps: The most steps to try, taken or not.
        damping: That of the first step, beside curvatures of 1. Zero suits a start near the end.
        retry_damping: The least damping after a step that failed.
        least_gain: Stop after a step that lowers the cost by less than this share.
        least_loss: Stop after a step that raises the cost by less than this share.
        batched: Whether every array of the objective and of the point has a first axis of
            independent problems. Each has its own damping, and stops in its own time.
        most_dense: With more unknowns than this, conjugate gradients are used.
        cg_tolerance: Their relative residual. A step need not be exact, as the next gains more.
        cg_iterations: The most that they take for one step.
        cg_dtype: The precision of their products with J. With "float32" they are twice as fast,
            and the solution is as accurate, since the residuals stay in float64.
    """

    steps: int
    damping: float = 0.0
    retry_damping: float = 0.0
    least_gain: float = 2e-3
    least_loss: float = _EPSILON**0.5
    batched: bool = False
    most_dense: int = MOST_DENSE
    cg_tolerance: float = 1e-3
    cg_iterations: int = 300
    cg_dtype: str = "float64"


class Evaluation(NamedTuple):
    """An objective at a point. In a batch, every array has a first axis of problems.

    Attributes:
        cost: The sum of the squared residuals.
        linear: The best linear part of a `Separable` objective.
        features: Its features, which stay on the device: `solve` does not return them.
        inverse_root: Their `whitening`.
    """

    point: Point
    residuals: Any
    cost: Any
    linear: Any = None
    features: Any = None
    inverse_root: Any = None


class Objective(eqx.Module):
    """A sum of squares. A subclass holds its data as fields, and defines `residuals` in JAX."""

    def residuals(self, point: Point) -> Array:
        """Returns an array of any shape, in units of the noise. A prior is just more residuals."""
        raise NotImplementedError

    def preconditioner(self, at: Evaluation) -> LinearMap | None:
        """Returns a linear map R of points such that J·R has about orthonormal columns.

        Conjugate gradients then need few iterations. By default each column is scaled alone.
        """
        return None

    def step_penalty(self) -> Array | float:
        """Returns p, such that a move δ is charged Σ p·δ² times the present cost.

        This is a prior on the step, which fades as the fit improves. It is a number, or a flat
        array with an entry for each unknown.
        """
        return 0.0

    def evaluate(self, point: Point) -> Evaluation:
        """Returns the residuals at a point, and their cost."""
        residuals = self.residuals(point).astype(float)
        return Evaluation(point, residuals, jnp.sum(residuals**2))

    def linearised(self, at: Evaluation, dtype: str) -> LinearMap:
        """Returns the product with J, computed in this precision."""
        objective, point = cast((self, at.point), dtype)
        return jax.linearize(lambda point: objective.residuals(point).astype(dtype), point)[1]

    def projection(self, at: Evaluation, dtype: str) -> LinearMap:
        """Returns the map that removes from some residuals whatever a linear part can explain."""
        return lambda residuals: residuals

    def jacobian(self, at: Evaluation) -> Float[Array, "residuals unknowns"]:
        """Returns J as a matrix."""
        flat, unflatten = ravel_pytree(at.point)
        forward = self.linearised(at, "float64")
        project = self.projection(at, "float64")
        columns = jax.vmap(lambda move: project(forward(unflatten(move))))(jnp.eye(len(flat)))
        return columns.reshape(len(flat), -1).T


class SampleWise(Objective):
    """One residual for each sample, so that a row of J costs only one gradient.

    Attributes:
        residual: A function of the point and one sample. Pass the same function each time, or it
            is compiled again.
        samples: A pytree of arrays [samples, ...].
    """

    residual: Residual = eqx.field(static=True)
    samples: Any

    def residuals(self, point: Point) -> Array:
        return jax.vmap(self.residual, (None, 0))(point, self.samples)

    def jacobian(self, at: Evaluation) -> Float[Array, "residuals unknowns"]:
        gradient = jax.grad(self.residual)
        return jax.vmap(lambda sample: ravel_pytree(gradient(at.point, sample))[0])(self.samples)


class Separable(Objective):
    """The residuals features(point)·linear − targets, with `linear` solved for at every point.

    This is variable projection, in Kaufman's form. A subclass defines `features`.
    """

    targets: Float[Array, "samples outputs"]

    def features(self, point: Point) -> Float[Array, "samples features"]:
        """Returns the features, weighted as the targets are. They may be linearly dependent."""
        raise NotImplementedError

    def predictions(self, point: Point, linear: Array) -> Float[Array, "samples outputs"]:
        """Only the derivative of this in the point is used. A subclass may know a cheaper form."""
        return self.features(point) @ linear

    def whitening(self, gram: Float[Array, "features features"]) -> Array:
        """Returns R such that R·Rᵀ inverts the features' Gram matrix, as far as that can be."""
        return inverse_root(gram)

    def evaluate(self, point: Point) -> Evaluation:
        features = self.features(point)
        root = self.whitening(_transposed(features) @ features)
        linear = _regressed(self.targets, features, root)
        # A second pass wins back the digits that the Gram matrix lost.
        linear += _regressed(self.targets - features @ linear, features, root)
        residuals = features @ linear - self.targets
        return Evaluation(point, residuals, jnp.sum(residuals**2), linear, features, root)

    def linearised(self, at: Evaluation, dtype: str) -> LinearMap:
        objective, point, linear = cast((self, at.point, at.linear), dtype)
        return jax.linearize(lambda point: objective.predictions(point, linear), point)[1]

    def projection(self, at: Evaluation, dtype: str) -> LinearMap:
        basis = at.features.astype(dtype) @ at.inverse_root.astype(dtype)
        return lambda residuals: residuals - basis @ (residuals.T @ basis).T


class Response(NamedTuple):
    """How a solution and its linear part move, and whether conjugate gradients found that."""

    point: Point
    linear: Any
    converged: Any


class Solution(NamedTuple):
    """Each problem's point, its standard errors, and its RMS residual, which scales those."""

    points: Point
    deviations: Point
    misfits: Float[np.ndarray, "*problems"]


@_in_float64
def solve(
    objective: Objective,
    start: Point,
    options: Options,
    is_done: Callable[[list[float]], bool] | None = None,
) -> Evaluation:
    """Minimises an objective from a start, and returns the best point found, in NumPy arrays.

    Args:
        is_done: For one problem. It is told the RMS residual at the start and after each step that
            has lowered it, and may end the solve.
    """
    objective = jax.device_put(objective)
    best = _run(type(objective).evaluate, options, objective, start)
    least_damping = _EPSILON * _unknowns(start, options)  # Less would not factorise.
    damping = np.full(best.cost.shape, max(options.damping, least_damping))
    active = np.ones(best.cost.shape, dtype=bool)
    history = [_rms_residual(best)]
    for _ in range(options.steps):
        step = _step(objective, best, best.residuals, damping, options)
        trial = _run(type(objective).evaluate, options, objective, step.point)
        cost = np.asarray(best.cost)
        gain = cost - np.asarray(trial.cost)
        better = active & (gain > 0)
        best = _where(better, trial, best)

        lowered = np.maximum(damping / _DAMPING_RATIO, least_damping)
        raised = np.maximum(damping * _DAMPING_RATIO, _DAMPING_JUMP * np.sqrt(damping))
        damping = np.where(better, lowered, np.maximum(raised, options.retry_damping))
        settled = (-options.least_loss * cost <= gain) & (gain <= options.least_gain * cost)
        active &= ~(settled | np.asarray(step.is_rounding) | (damping > _HOPELESS_DAMPING))
        history += [_rms_residual(best)] if better.any() else []
        if not active.any() or (is_done and better.any() and is_done(history)):
            break
    return jax.device_get(best._replace(features=None))


@_in_float64
def response(objective: Objective, point: Point, noise: np.ndarray, options: Options) -> Response:
    """Returns how the solution moves if its targets change by `noise`, shaped like the residuals.

    With a draw of the real noise, this is a draw of the solution's error.
    """
    return jax.device_get(_undamped_step(objective, point, noise, options).response)


@_in_float64
def standard_errors(objective: Objective, solution: Evaluation, options: Options) -> Point:
    """Returns each unknown's standard error for noise of 1, or ∞ if the data do not fix it.

    Those of a large problem come from random draws, so only their mean over many unknowns counts.
    """
    if _unknowns(solution.point, options) <= options.most_dense:
        normal = _undamped_step(objective, solution.point, solution.residuals, options).normal
        return jax.device_get(_run(_dense_errors, options, normal, solution.point))
    noises = np.random.default_rng(0).standard_normal((_ERROR_DRAWS, *solution.residuals.shape))
    draws = [response(objective, solution.point, noise, options) for noise in noises]
    moves, _, converged = jax.tree.map(lambda *each: np.stack(each), *draws)
    # Iterations that stopped short have missed the loosest directions, so nothing is known.
    floor = np.where(converged.all(axis=0), 0, np.inf)
    return jax.tree.map(lambda move: (np.sqrt(np.mean(move**2, axis=0)).T + floor).T, moves)


@_in_float64
def minimise(residual: Residual, starts: Point, samples: Any, options: Options) -> Solution:
    """Solves a `SampleWise` problem, and measures its noise and its standard errors.

    Args:
        residual: A function of one point and one sample. Pass the same function each time.
        starts: The first point: an array, or a pytree of arrays.
        samples: A pytree of arrays [samples, ...].
        options: If they say `batched`, starts and samples have a first axis of problems too.
    """
    objective = jax.device_put(SampleWise(residual, samples))
    found = solve(objective, jax.tree.map(to_float, starts), options)
    freedom = max(found.residuals.shape[-1] - _unknowns(found.point, options), 1)
    misfits = np.sqrt(found.cost / freedom)
    errors = standard_errors(objective, found, options)
    with np.errstate(invalid="ignore"):  # An infinite error stays so, even with no misfit.
        deviations = jax.tree.map(lambda error: (error.T * misfits).T, errors)
    unknown_if_nan = functools.partial(np.nan_to_num, nan=np.inf, posinf=np.inf)
    return Solution(found.point, *jax.tree.map(unknown_if_nan, (deviations, misfits)))


def inverse_root(gram: Float[Array, "n n"], null: float = _NULL) -> Float[Array, "n n"]:
    """Returns G^(−1/2), and zero along eigenvalues that are under `null` times the largest."""
    values, vectors = jnp.linalg.eigh(gram, symmetrize_input=False)
    roots = jnp.where(values > null * values[..., -1:] + TINY, jax.lax.rsqrt(values), 0)
    return (vectors * roots[..., None, :]) @ vectors.mT


class _Step(NamedTuple):
    point: Point  # Where the step ends.
    is_rounding: Array  # Whether it is too short to change the point.
    response: Response  # The linear solve behind it.
    normal: Array | None = None  # JᵀJ, if it was formed.


def _step(
    objective: Objective, at: Evaluation, right: Any, damping: Any, options: Options
) -> _Step:
    """Returns the damped step that would cancel the residuals `right`."""
    if _unknowns(at.point, options) <= options.most_dense:
        return _run(_dense_step, options, objective, at, right, damping)
    # The limits are arrays, so that a change in them compiles nothing.
    limits = [np.full(damping.shape, x) for x in (options.cg_tolerance, options.cg_iterations)]
    return _run(_cg_step, options, objective, at, right, damping, limits, dtype=options.cg_dtype)


def _undamped_step(objective: Objective, point: Point, right: Any, options: Options) -> _Step:
    objective = jax.device_put(objective)
    at = _run(type(objective).evaluate, options, objective, point)
    no_cost = np.zeros(at.cost.shape)  # This turns off any penalty.
    least_damping = np.full(at.cost.shape, _EPSILON * _unknowns(point, options))
    return _step(objective, at._replace(cost=no_cost), right, least_damping, options)


def _run(function: Callable[..., Any], options: Options, *arrays: Any, **static: Any) -> Any:
    """Runs a function of one problem, compiled, and over the batch if there is one."""
    return _compiled(function, options.batched, **static)(*arrays)


@functools.cache
def _compiled(function: Callable[..., Any], batched: bool, **static: Any) -> Any:
    function = functools.partial(function, **static)
    return jax.jit(jax.vmap(function) if batched else function)


def _dense_step(objective: Objective, at: Evaluation, right: Array, damping: Array) -> _Step:
    """By Cholesky, with geodesic acceleration: the step bends to follow a narrow valley."""
    point, unflatten = ravel_pytree(at.point)
    jacobian = objective.jacobian(at)
    normal = jacobian.T @ jacobian
    penalties = at.cost * objective.step_penalty() * jnp.eye(len(point))
    factorisation, scales = _cholesky(normal + penalties, damping)

    def explaining(residuals: Array) -> Array:
        gradient = residuals.ravel() @ jacobian
        return lx.Cholesky().compute(factorisation, gradient / scales, {})[0] / scales

    move = explaining(right)
    ahead = objective.evaluate(unflatten(point - _LOOK_AHEAD * move)).residuals
    curvature = (ahead - at.residuals).ravel() + _LOOK_AHEAD * (jacobian @ move)
    bend = explaining(curvature) / _LOOK_AHEAD**2
    trusted = jnp.linalg.norm(bend * scales) < _MOST_BEND * jnp.linalg.norm(move * scales)
    end = point - move - jnp.where(trusted, bend, 0)
    found = Response(unflatten(move), _linear_move(objective, at, right, unflatten(move)), True)
    return _Step(unflatten(end), _is_rounding(move, point, scales), found, normal)


def _cg_step(
    objective: Objective, at: Evaluation, right: Array, damping: Array, limits: Any, dtype: str
) -> _Step:
    """By conjugate gradients on z, where the move is R·z and R is the preconditioner."""
    point, unflatten = ravel_pytree(at.point)
    forward = objective.linearised(at, dtype)
    project = objective.projection(at, dtype)
    preconditioner = objective.preconditioner(at)

    def product(move: Array) -> Array:
        return forward(cast(unflatten(move), dtype))

    def gradient(residuals: Array) -> Array:
        return jax.linear_transpose(product, point)(project(residuals.astype(dtype)))[0]

    scales = 1.0 if preconditioner else _column_norms(gradient, right.shape)

    def to_move(z: Array) -> Array:
        return ravel_pytree(preconditioner(unflatten(z)))[0] if preconditioner else z / scales

    to_z = jax.linear_transpose(to_move, point)

    def normal(z: Array) -> Array:
        move = to_move(z)
        penalty = at.cost * objective.step_penalty() * move
        return _CG_GAIN * (to_z(gradient(product(move)) + penalty)[0] + damping * z)

    size = jnp.abs(right).max() + TINY  # This keeps the products within the range of float32.
    (pull,) = to_z(gradient(right / size))
    length = jnp.linalg.norm(pull) + TINY
    tolerance, iterations = limits
    solver = lx.CG(0, tolerance, jnp.linalg.norm, stabilise_every=None, max_steps=iterations)
    operator = lx.FunctionLinearOperator(normal, jax.eval_shape(lambda: point), _POSITIVE)
    z, result, _ = solver.compute(solver.init(operator, {}), pull / length, {})
    move = to_move(z) * (_CG_GAIN * length * size)
    converged = (result == lx.RESULTS.successful) & jnp.isfinite(move).all()
    linear = _linear_move(objective, at, right, unflatten(move), dtype)
    found = Response(unflatten(move), linear, converged)
    return _Step(unflatten(point - move), _is_rounding(move, point, scales), found)


def _dense_errors(normal: Array, point: Point) -> Point:
    def errors(damping: Array) -> Array:
        (factor, _), scales = _cholesky(normal, damping)
        inverse = jax.scipy.linalg.solve_triangular(factor, jnp.eye(len(normal)))
        return jnp.linalg.norm(inverse, axis=1) / scales

    least, damped = jax.lax.map(errors, _EPSILON * len(normal) * jnp.array([1, _ERROR_DAMPING]))
    return ravel_pytree(point)[1](jnp.where(least < 2 * damped, least, jnp.inf))


def _cholesky(normal: Array, damping: Array) -> tuple[Any, Array]:
    """Factorises JᵀJ, scaled to a unit diagonal and damped. Also returns the scales."""
    scales = jnp.sqrt(jnp.diag(normal)) + _LEAST_SCALE
    matrix = normal / jnp.outer(scales, scales) + damping * jnp.eye(len(normal))
    return lx.Cholesky().init(lx.MatrixLinearOperator(matrix, _POSITIVE), {}), scales


def _column_norms(gradient: LinearMap, shape: tuple[int, ...]) -> Array:
    """Estimates the norms of J's columns from the gradients of random residuals."""
    noises = jax.random.normal(jax.random.key(0), (_SCALE_PROBES, *shape))
    return jnp.sqrt(jnp.mean(jax.lax.map(gradient, noises) ** 2, axis=0)) + _LEAST_SCALE


def _linear_move(
    objective: Objective, at: Evaluation, right: Array, move: Point, dtype: str = "float64"
) -> Array | None:
    """Returns the change in any linear part that explains what a move leaves of `right`."""
    if at.linear is None:
        return None
    left = right - objective.linearised(at, dtype)(cast(move, dtype))
    return _regressed(left, at.features, at.inverse_root)


def _regressed(targets: Array, features: Array, root: Array) -> Array:
    return root @ (root.T @ (_transposed(targets) @ features).T)


def _transposed(matrix: Array) -> Array:
    """Makes a copy. On a CPU, XLA's product with a transpose on the left is twice as slow."""
    return jax.lax.optimization_barrier(matrix.T)


def _rms_residual(at: Evaluation) -> float:
    return float(np.sqrt(np.sum(np.asarray(at.cost)) / at.residuals.size))


def _is_rounding(move: Array, point: Array, scales: Any) -> Array:
    return jnp.linalg.norm(move * scales) < 4 * _EPSILON * jnp.linalg.norm(point * scales)


def _unknowns(point: Point, options: Options) -> int:
    return sum(int(np.prod(leaf.shape[options.batched :])) for leaf in jax.tree.leaves(point))


def cast(tree: Any, dtype: str) -> Any:
    """Lowers the precision of the float64 arrays in a pytree."""
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if leaf.dtype == float else leaf, tree)


def _where(chosen: np.ndarray, new: Any, old: Any) -> Any:
    """Returns the pytree `new` for the chosen problems, and `old` for the others."""
    if chosen.all() or not chosen.any():
        return new if chosen.all() else old
    new, old = jax.device_get((new, old))
    return jax.tree.map(lambda a, b: np.where(chosen, a.T, b.T).T, new, old)
