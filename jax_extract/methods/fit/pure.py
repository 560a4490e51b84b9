"""A whole recovery of bare heads as one pure function, with no step on the host.

It asks pairs [q + u, q, …, q] with m copies of q. Less the one-token answer, such a pair gives

    Σ_h (u·v_h) σ(u·b_h − log m),    where b_h = W_h q.

For one q, that is a small network with 2·heads·width unknowns, and it is fitted from random starts.
Every other q starts from a neighbour's b_h, with v known. So the search is never larger than that,
and the heads need no matching.
"""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jax_extract.numerics.significance import Z_USUAL

# The black box: from u and q, which broadcast to [..., width], and m, to the answers [...].
Ask: TypeAlias = Callable[[Array, Array, int], Array]

_SIZES = tuple(3.0**k for k in range(-6, 6))  # Of |u|·|q|, for weights from 0.01 to 1,000.
_SIZE_SAMPLES = 8  # At each size. The same directions are used at all, so a few suffice.
_SATURATION = 0.8  # The share of their limit that the gates reach, with scores of about ±4.
_REPEATS = 16  # Queries that are asked twice. They give the noise to a fifth.
_SIGNS_A_HEAD = 8  # Queries with two copies of q.
_FIRST_SHARE = 0.3  # Of the other queries, for the first q. Two bases of q share the rest.
_NEAR = 0.125  # A step of this length from the first q moves the scores by about ±1.
_SEARCH_SAMPLES = 5  # For each unknown. More would make each start slower, and hardly likelier.
_MOST_STARTS = 24  # A bound on the work, since all trials of a group wait for the slowest.
_CLOSE = 1e-3  # A misfit of this share of the answers is no false minimum, even with no noise.
_MOST_STEPS = 40  # A start that needs more is better replaced.
_SETTLED = 0.002  # A step that lowers the cost by less than this share is the last.
_DAMPING_RATIO = 5.0


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a budget of queries is spent."""

    width: int
    heads: int
    queries: int

    @property
    def overhead(self) -> int:
        """The queries for the one-token answers, the token size, the noise and the signs."""
        return self.width + len(_SIZES) * _SIZE_SAMPLES + _REPEATS + _SIGNS_A_HEAD * self.heads

    @property
    def fewest(self) -> int:
        """The least budget that leaves something for every step."""
        return self.overhead + 4 * (self.width + _REPEATS)

    @property
    def for_each_column(self) -> int:
        return int((1 - _FIRST_SHARE) * (self.queries - self.overhead) / (2 * self.width))

    @property
    def for_the_first(self) -> int:
        return self.queries - self.overhead - 2 * self.width * self.for_each_column


def recover(
    plan: Plan, ask: Ask, key: Array
) -> tuple[Float[Array, "heads width width"], Float[Array, "heads width"]]:
    """Returns W and v, from exactly `plan.queries` answers."""
    keys = iter(jax.random.split(key, 7))
    identity = jnp.eye(plan.width)
    total = ask(0 * identity, identity, 1)  # Σ_h v_h.
    first = _directions(next(keys), (plan.width,))
    size = _token_size(ask, total, first, next(keys))

    def differences(u: Array, q: Array, copies: int = 1) -> Array:
        """Asks in units in which u has entries of about 1, and q has length 1."""
        return ask(size * u, size * q, copies) / size - q @ total

    # With one copy, (b, v) and (−b, −v) differ only in a linear part. So that part is left out.
    u = jax.random.normal(next(keys), (plan.for_the_first, plan.width))
    answers = differences(u, first)
    noise = _rms(differences(u[:_REPEATS], first) - answers[:_REPEATS]) / 2**0.5
    even = answers - u @ total / 2
    searched = _SEARCH_SAMPLES * 2 * plan.heads * plan.width
    found = _search(plan.heads, u[:searched], even[:searched], noise, next(keys))
    (b, v), _ = _minimised(_even_part(u, even), found)

    u = jax.random.normal(next(keys), (_SIGNS_A_HEAD * plan.heads, plan.width))
    signs = _signs(u, differences(u, first, copies=2), b, v)
    b, v = signs * b, signs * v

    def columns(q: Array, starts: Array, key: Array) -> Float[Array, "width heads width"]:
        """Returns b for each of these q."""
        u = jax.random.normal(key, (plan.width, plan.for_each_column, plan.width))
        answers = differences(u, q[:, None])
        return jax.vmap(lambda u, y, b: _minimised(_gates(u, y, v), b)[0])(u, answers, starts)

    # Short steps along each axis give a rough W, from which the axes themselves start.
    near = columns(first + _NEAR * identity, jnp.tile(b, (plan.width, 1, 1)), next(keys))
    W = columns(identity, (near - b) / _NEAR, next(keys))
    return W.transpose(1, 2, 0) / size**2, v


def _directions(key: Array, shape: tuple[int, ...]) -> Array:
    drawn = jax.random.normal(key, shape)
    return drawn / jnp.linalg.norm(drawn, axis=-1, keepdims=True)


def _rms(array: Array) -> Array:
    return jnp.sqrt(jnp.mean(array**2, axis=-1))


def _token_size(ask: Ask, total: Array, q: Array, key: Array) -> Array:
    """Returns the factor on u and on q at which the gates are neither linear nor saturated."""
    u = jax.random.normal(key, (_SIZE_SAMPLES, len(q)))
    sizes = jnp.sqrt(jnp.array(_SIZES))[:, None]
    answers = ask(sizes[..., None] * u, sizes[..., None] * q, 1) / sizes
    reach = jax.lax.cummax(_rms(answers - (q + u / 2) @ total))
    return jnp.exp(jnp.interp(_SATURATION * reach[-1], reach, jnp.log(sizes[:, 0])))


def _even_part(u: Array, answers: Array) -> Callable[[Array], tuple[Array, Array]]:
    """Returns the residuals of Σ_h (u·v_h)(σ(u·b_h) − ½), and their slopes in (b, v)."""

    def linearised(point: Array) -> tuple[Array, Array]:
        scores, values = u @ point.mT
        gates = jnp.tanh(scores / 2) / 2
        slopes = jnp.hstack([values * (0.25 - gates**2), gates])
        return jnp.sum(values * gates, axis=1) - answers, slopes[..., None] * u[:, None]

    return linearised


def _gates(u: Array, answers: Array, v: Array) -> Callable[[Array], tuple[Array, Array]]:
    """Returns the residuals of Σ_h (u·v_h) σ(u·b_h), and their slopes in b."""
    values = u @ v.T

    def linearised(b: Array) -> tuple[Array, Array]:
        gates = jax.nn.sigmoid(u @ b.T)
        slopes = values * gates * (1 - gates)
        return jnp.sum(values * gates, axis=1) - answers, slopes[..., None] * u[:, None]

    return linearised


def _search(heads: int, u: Array, even: Array, noise: Array, key: Array) -> Array:
    """Returns (b, v) from the first start that fits to within the noise, or else from the best."""
    width = u.shape[1]
    scales = jnp.stack([1.0, _rms(even) / heads**0.5])[:, None, None] / width**0.5
    goal = jnp.maximum(Z_USUAL * noise, _CLOSE * _rms(even))

    def from_a_new_start(state: tuple) -> tuple:
        best, least, starts = state
        start = scales * jax.random.normal(jax.random.fold_in(key, starts), best.shape)
        found, misfit = _minimised(_even_part(u, even), start, damping=1.0, goal=goal)
        return jnp.where(misfit < least, found, best), jnp.fmin(misfit, least), starts + 1

    def goes_on(state: tuple) -> Array:
        _, least, starts = state
        return (least > goal) & (starts < _MOST_STARTS)

    nothing = jnp.zeros((2, heads, width)), jnp.inf * _rms(even), 0
    return jax.lax.while_loop(goes_on, from_a_new_start, nothing)[0]


def _signs(u: Array, answers: Array, b: Array, v: Array) -> Float[Array, "heads 1"]:
    """Returns whether each head is (b, v) or (−b, −v), from answers with two copies of q."""
    same, opposite = (s * (u @ v.T) * jax.nn.sigmoid(s * u @ b.T - np.log(2)) for s in (1, -1))
    features = (same - opposite) / 2
    targets = answers - (same + opposite).sum(axis=1) / 2
    return jnp.sign(jnp.linalg.solve(features.T @ features, features.T @ targets))[:, None]


def _minimised(
    linearised: Callable[[Array], tuple[Array, Array]],
    start: Array,
    damping: float = 1e-3,
    goal: Array | float = 0.0,
) -> tuple[Array, Array]:
    """Returns a minimum near the start and its RMS residual, by Levenberg–Marquardt.

    `gauss_newton.solve` runs its loop on the host, and so cannot go under `jit`.
    """
    epsilon = jnp.finfo(start.dtype).eps
    least_damping = start.size * epsilon  # Less would not factorise.

    def step(state: tuple) -> tuple:
        point, misfit, damping, steps, _ = state
        residuals, slopes = linearised(point)
        slopes = slopes.reshape(len(residuals), -1)
        normal = slopes.T @ slopes
        # The unknowns of one kind share a damping, so that a head with no weight yet stays put.
        kinds = normal.diagonal().reshape(*point.shape[:-2], -1).mean(axis=-1)
        diagonal = damping * kinds.ravel().repeat(point.size // kinds.size)
        factor = jax.scipy.linalg.cho_factor(normal + jnp.diag(diagonal))
        trial = point - jax.scipy.linalg.cho_solve(factor, residuals @ slopes).reshape(point.shape)
        new = _rms(linearised(trial)[0])
        better = new < misfit
        damping = jnp.where(better, damping / _DAMPING_RATIO, damping * _DAMPING_RATIO)
        # Near the end a step doubles the digits, so one that moves only half of them is the last.
        is_short = jnp.sum((trial - point) ** 2) < epsilon * jnp.sum(point**2)
        is_done = is_short | (abs(new - misfit) <= _SETTLED / 2 * misfit) | (new <= goal)
        point, misfit = jnp.where(better, trial, point), jnp.where(better, new, misfit)
        return point, misfit, jnp.maximum(damping, least_damping), steps + 1, is_done

    first = start, _rms(linearised(start)[0]), jnp.asarray(damping, start.dtype), 0, False
    return jax.lax.while_loop(lambda s: ~s[4] & (s[3] < _MOST_STEPS), step, first)[:2]
