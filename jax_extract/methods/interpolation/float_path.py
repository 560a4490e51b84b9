"""From the schedule's answers to the weights, as one pure function for `jit` and `vmap`.

One decoding rests on this. With Q(m) = Π_h (m + r_h), the product Q·R is a polynomial of degree
under H. Its H-th differences therefore vanish, which is a linear equation in the coefficients of Q.

A head's value u·v_h is the same all along a row of the table. So, beyond the paper, the row's
decodings are then fitted together, with only the scores as their own unknowns, which is far better
conditioned. Bridges count as measurements too.

The matrices are tiny, so plain array operations factor them. Those vectorise over decodings on any
device, which LAPACK's solvers and nonsymmetric `eig` do not.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jax_extract.methods.interpolation import matching
from jax_extract.methods.interpolation.matching import Decoded, match_columns
from jax_extract.methods.interpolation.schedule import Schedule
from jax_extract.numerics.significance import NOISE_BOUND, TINY

_ENTRIES_AT_ONCE = 2**20  # The rows that are solved together take 8 MB an array.
_LARGEST_MOVE = 0.3  # Of a score in one step. Within it, the logistic function is nearly linear.

# The start is good to a few digits, and each step doubles them. A fixed count keeps the method one
# pure function, which is why a row is not fitted by the general solver.
_ROW_STEPS = 2


_FURTHEST_POLE = 1e8  # A score of ±18. Beyond it, float64 cannot tell a pole from none.
_ROOT_STEPS = 60  # Each halves the error at worst, at a double root, and float64 has 53 bits.


@functools.partial(jax.jit, static_argnames=("schedule", "heads"))
def solve(
    schedule: Schedule,
    heads: int,
    u: Float[Array, "width width"],
    q: Float[Array, "columns width"],
    answers: Float[Array, "decodings samples"],
    baselines: Float[Array, " baselines"],
) -> matching.Weights:
    """Decodes, matches and assembles. A failure shows as wrong or NaN weights, never an error."""
    table, row_bridges = jnp.split(answers, [len(u) * schedule.all_columns])
    table = table.reshape(schedule.all_columns, len(u), -1).swapaxes(0, 1)
    u_inverse = jnp.linalg.inv(u)
    if schedule.baselines == 1:  # f([q]) = q·Σ_h v_h.
        summed = u_inverse @ _decode_each(table[:, 0] - baselines[0], heads).values.sum(axis=1)
        baselines = jnp.append(baselines, schedule.with_bridges(u, q)[1][1:] @ summed)

    at_once = min(len(u), max(1, _ENTRIES_AT_ONCE // (schedule.all_columns * heads**3)))
    solve_row = functools.partial(_solve_row, schedule, heads)
    rows, margins = jax.lax.map(solve_row, table - baselines[:, None], batch_size=at_once)
    bridges = _decode_each(row_bridges - baselines[0], heads)
    return matching.assemble(rows, bridges, margins, u_inverse, jnp.linalg.inv(schedule.lifted(q)))


def _solve_row(schedule: Schedule, heads: int, R: Array) -> tuple[Decoded, Array]:
    """Returns a row's scores and values, in the order of its first decoding, and its margin."""
    n = schedule.columns
    weight = schedule.bridge_weight
    matched, margin = _match_row(_decode_each(R, heads), R[1:n], weight)
    scores = jnp.concatenate([matched.scores, weight * (matched.scores[:1] + matched.scores[1:])])
    values = matched.values[0] if schedule.baselines == 1 else jnp.median(matched.values, axis=0)
    derived = np.arange(len(R)) >= schedule.baselines
    scores, values, variances = _fit_row(R, derived, scores, values)

    # Each score was measured twice: directly, and as its bridge less the first. Weigh the two.
    bridged = scores[n:] / weight - scores[:1]
    bridged_variances = variances[n:] / weight**2 + variances[:1]
    share = jnp.nan_to_num(variances[1:n] / (variances[1:n] + bridged_variances))
    return Decoded(scores[:n].at[1:].add(share * (bridged - scores[1:n])), values), margin


def _match_row(decoded: Decoded, R: Array, weight: float) -> tuple[Decoded, Array]:
    """Puts a row's basis decodings in the order of the first. R holds the samples of the others.

    Where two poles nearly coincide, a decoding finds one of them and a stray. Its bridge, less
    the first decoding, then gives the scores. Whichever fits the samples better is kept.
    """
    n = len(R) + 1
    first, others, bridges = (decoded.at(part) for part in (np.s_[:1], np.s_[1:n], np.s_[n:]))
    order, margins = match_columns(first, others, bridges, weight)
    direct, values = (jnp.take_along_axis(part, order, axis=1) for part in others)

    sums = Decoded(bridges.scores / weight, bridges.values)
    order, bridged_margins = match_columns(Decoded(-first.scores, first.values), sums, others, 1.0)
    bridged = jnp.take_along_axis(sums.scores, order, axis=1) - first.scores

    @jax.vmap
    def misfit(scores: Array, R: Array) -> Array:
        return jnp.sum((R - jnp.sum(gates(scores, len(R)) * first.values, axis=1)) ** 2)

    scores = jnp.where((misfit(direct, R) <= misfit(bridged, R))[:, None], direct, bridged)
    matched = jax.tree.map(lambda *parts: jnp.concatenate(parts), first, Decoded(scores, values))
    return matched, jnp.min(jnp.maximum(margins, bridged_margins), initial=jnp.inf)


def _fit_row(R: Array, derived: np.ndarray, scores: Array, values: Array) -> tuple[Array, ...]:
    """Returns a row's scores and values after Gauss–Newton, and the variances of the scores.

    A decoding's own unknowns are its scores, and its baseline if that was `derived` and not asked.
    They are projected out, which leaves a small problem in the shared values. Inside, decodings lie
    along the last axis, where the arithmetic vectorises.
    """
    heads = len(values)
    samples = R.shape[1]
    by_baseline = np.broadcast_to(derived.astype(float), (samples, 1, len(R)))

    def linearise(scores: Array, values: Array) -> tuple[Array, Array, Array]:
        """Returns the derivatives in the own unknowns and in the values, and the residuals."""
        gate = jax.vmap(gates, (1, None), 2)(scores, samples)
        terms = values[:, None] * gate
        by_own = jnp.concatenate([terms * (1 - gate), by_baseline], axis=1)
        return by_own, gate, (R.T - jnp.sum(terms, axis=1))[:, None]

    def moved(scores: Array, moves: Array) -> Array:
        return scores + jnp.clip(jnp.nan_to_num(moves[:heads]), -_LARGEST_MOVE, _LARGEST_MOVE)

    def step(_: int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        scores, values, _previous = state
        by_own, by_values, residuals = linearise(scores, values)
        solved, left = least_squares(by_own, jnp.concatenate([residuals, by_values], axis=1))
        # A decoding that fits far worse than is typical is stuck, so its variance is inflated.
        # With one head, one whose baseline is free has as many unknowns as samples, and no misfit.
        costs = jnp.nan_to_num(jnp.sum(left[:, 0] ** 2, axis=0), nan=matching.IMPOSSIBLE) + TINY
        typical = jnp.exp(jnp.mean(jnp.log(costs), where=~derived | (heads > 1)))
        inflation = 1 + costs / (NOISE_BOUND**2 * typical)
        left = jnp.nan_to_num(left)
        normal = jnp.sum(jnp.sum(left[:, 1:, None] * left[:, None], axis=0) / inflation, axis=-1)
        change = least_squares(normal[:, 1:], normal[:, :1])[0][:, 0]
        moves = solved[:, 0] - jnp.sum(solved[:, 1:] * change[:, None], axis=1)
        return moved(scores, moves), values + change, inflation

    # The first step moves the scores alone, since they were decoded with other values.
    by_own, _, residuals = linearise(scores.T, values)
    start = moved(scores.T, least_squares(by_own, residuals)[0][:, 0]), values, jnp.ones(len(R))
    scores, values, inflation = jax.lax.fori_loop(0, _ROW_STEPS, step, start)
    identity = jnp.broadcast_to(jnp.eye(samples)[..., None], (samples, samples, len(R)))
    inverse = least_squares(linearise(scores, values)[0], identity)[0]
    return scores.T, values, (jnp.sum(inverse[:heads] ** 2, axis=1) * inflation).T


def decode(R: Float[Array, " samples"], heads: int) -> Decoded:
    """Returns the scores and values that the samples of R give, by rising score."""
    m = np.arange(1.0, len(R) + 1)
    differences = jnp.diff(R[:, None] * m[:, None] ** np.arange(heads + 1), heads, axis=0)
    roots = _roots(least_squares(differences[:, :-1], -differences[:, -1:])[0][:, 0])
    # Noise can turn two close poles into a complex pair. Part them along the real line.
    r = jnp.nan_to_num(roots.imag - roots.real, nan=1.0)
    scores = jnp.sort(jnp.log(jnp.clip(r, 1 / _FURTHEST_POLE, _FURTHEST_POLE)))
    return Decoded(scores, least_squares(gates(scores, len(R)), R[:, None])[0][:, 0])


_decode_each = jax.vmap(decode, (0, None))


def gates(scores: Float[Array, " heads"], samples: int) -> Float[Array, "samples heads"]:
    """Returns the weight r_h / (m + r_h) that each head gives to q+u, for each m."""
    r = jnp.exp(scores)
    return r / (np.arange(1.0, samples + 1)[:, None] + r)


def least_squares(
    matrix: Float[Array, "rows columns *batch"], right: Float[Array, "rows sides *batch"]
) -> tuple[Float[Array, "columns sides *batch"], Float[Array, "rows sides *batch"]]:
    """Returns the solution and its residual, by modified Gram–Schmidt. Zero columns are ignored."""
    if matrix.shape[1] == 0:
        return right[:0], right
    first, others = matrix[:, :1], matrix[:, 1:]
    dual = first * (1 / jnp.maximum(jnp.sum(first**2, axis=0), TINY))
    in_others = jnp.sum(dual * others, axis=0)
    in_right = jnp.sum(dual * right, axis=0)
    rest, residual = least_squares(others - first * in_others, right - first * in_right)
    own = in_right - jnp.sum(in_others[:, None] * rest, axis=0)
    return jnp.concatenate([own[None], rest]), residual


def _roots(coefficients: Float[Array, " degree"]) -> Array:
    """Returns the complex roots of the monic polynomial with these coefficients, lowest first."""
    degree = len(coefficients)
    if degree == 1:
        return -coefficients + 0j
    if degree == 2:
        constant, linear = coefficients
        larger = -(linear + jnp.copysign(1, linear) * jnp.sqrt(linear**2 - 4 * constant + 0j)) / 2
        return jnp.stack([larger, constant / larger])

    def weierstrass_step(_: int, roots: Array) -> Array:
        values = jnp.polyval(jnp.append(coefficients, 1)[::-1], roots, unroll=degree + 1)
        return roots - values / jnp.prod(roots[:, None] - roots + np.eye(degree), axis=1)

    radius = jnp.abs(coefficients[0]) ** (1 / degree)
    # Starts are turned off the real line, which the iteration could not leave.
    start = radius * np.exp(2j * np.pi * (np.arange(degree) + 0.3) / degree)
    return jax.lax.fori_loop(0, _ROOT_STEPS, weierstrass_step, start)
