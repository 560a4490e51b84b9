"""Damped Gauss–Newton on a whole small model, through JAX's derivatives of the canonical form."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, Float

from jax_extract.engine import devices

_CHUNK = 256


@dataclasses.dataclass(frozen=True)
class Samples:
    """Answers to [q+u, q, …, q] with `copies` of q, and the noise to expect in each."""

    u: Float[np.ndarray, "count width"]
    q: Float[np.ndarray, "count width"]
    copies: Float[np.ndarray, " count"]
    answers: Float[np.ndarray, " count"]
    noise: Float[np.ndarray, " count"]

    def __len__(self) -> int:
        return len(self.answers)

    def __add__(self, other: "Samples") -> "Samples":
        return Samples(
            *map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True))
        )


@dataclasses.dataclass(frozen=True)
class Fit:
    """Fitted heads [W | w | v], a row (linear, offset), and standard errors of the same shapes.

    `misfit` is the RMS residual in units of the expected noise.
    """

    heads: Float[np.ndarray, "heads width width+2"]
    linear: Float[np.ndarray, " width+1"]
    head_errors: Float[np.ndarray, "heads width width+2"]
    linear_errors: Float[np.ndarray, " width+1"]
    misfit: float


def _answer(heads: Array, linear: Array, u: Array, q: Array, copies: Array) -> Array:
    lifted = jnp.append(q, 1)
    rows = u @ heads
    # No copies stands for the one-token query [q].
    share = jax.nn.sigmoid(rows[:, :-1] @ lifted - jnp.log(jnp.maximum(copies, 1))) * (copies > 0)
    return linear @ lifted + rows[:, -1] @ share


@functools.partial(jax.jit, static_argnames="derivatives")
def evaluate_chunk(
    heads: Array, linear: Array, u: Array, q: Array, copies: Array, derivatives: bool
) -> Array:
    """Each query's answer, followed if asked by its derivative in every parameter."""

    def row(*query: Array) -> Array:
        if not derivatives:
            return _answer(heads, linear, *query)[None]
        value, slopes = jax.value_and_grad(_answer, (0, 1))(heads, linear, *query)
        return jnp.concatenate([value[None], slopes[0].ravel(), slopes[1]])

    return jax.vmap(row)(u, q, copies)


def descend(heads: np.ndarray, linear: np.ndarray, samples: Samples, steps: int) -> Fit:
    """Levenberg–Marquardt from a start. It ends early once a step gains next to nothing."""
    count = len(samples)
    order = np.resize(np.arange(count), (-(-count // _CHUNK), _CHUNK))
    chunks = [(samples.u[at], samples.q[at], samples.copies[at].astype(float)) for at in order]

    def split(flat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return flat[: heads.size].reshape(heads.shape), flat[heads.size :]

    def evaluate(flat: np.ndarray, derivatives: bool) -> tuple[np.ndarray, np.ndarray]:
        with devices.full_precision():
            parts = [evaluate_chunk(*split(flat), *chunk, derivatives) for chunk in chunks]
        table = np.concatenate(parts)[:count]
        residual = (samples.answers - table[:, 0]) / samples.noise
        return residual, table[:, 1:] / samples.noise[:, None]

    point, damping = np.concatenate([heads.ravel(), linear]), 1e-9
    for _ in range(steps):
        residual, jacobian = evaluate(point, True)
        normal, gradient = jacobian.T @ jacobian, jacobian.T @ residual
        cost = new_cost = residual @ residual
        while damping < 1e6:
            trial = point + _solve(normal, damping, gradient)
            trial_cost = np.sum(evaluate(trial, False)[0] ** 2)
            if trial_cost < cost:
                point, new_cost, damping = trial, trial_cost, max(damping / 8, 1e-15)
                break
            if trial_cost < 1.05 * cost and cost < 100 * count:
                break  # At the noise floor, where no step helps.
            damping = max(damping * 8, 1e-6 if trial_cost > 2 * cost else 0)
        if new_cost > (0.9 if new_cost < 4 * count else 0.998) * cost:
            break
    misfit = float(np.sqrt(new_cost / max(count - len(point), 1)))
    return Fit(*split(point), *split(misfit * _deviations(normal)), misfit)


def _factor(normal: np.ndarray, damping: float) -> tuple[np.ndarray, np.ndarray]:
    """Cholesky's factor of the damped normal matrix, scaled to a unit diagonal, and the scales."""
    scales = np.sqrt(np.diag(normal)) + 1e-150
    scaled = np.nan_to_num(normal / scales / scales[:, None])
    for extra in damping * 100.0 ** np.arange(12):
        factor, failed = scipy.linalg.lapack.dpotrf(scaled + extra * np.eye(len(scaled)))
        if not failed:
            break
    return factor, scales


def _solve(normal: np.ndarray, damping: float, gradient: np.ndarray) -> np.ndarray:
    factor, scales = _factor(normal, damping)
    return scipy.linalg.cho_solve((factor, False), gradient / scales, check_finite=False) / scales


def _deviations(normal: np.ndarray) -> np.ndarray:
    factor, scales = _factor(normal, 1e-15)
    return np.linalg.norm(scipy.linalg.lapack.dtrtri(factor)[0], axis=1) / scales
