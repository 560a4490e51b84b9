"""From the value maps on a subspace to every direction, at three queries for each.

The subspace shows each head's output space O_h, with M_h = V_h·O_h. If those spaces are
independent, then the one-token answers, which give Σ_h M_h, split into the heads' maps with no
further query. Real output spaces are nearly dependent, so that is only a start. The rest is a fit
of V, O and the attention weights g to the same answers, each along a random step u:

    difference = Σ_h g_h u·V_h·O_h

Heads that the sum cannot tell apart are parted here, because their weights differ.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jax_extract.methods.stages.algebra import spread_out, tilted, unit
from jax_extract.methods.stages.sphere import Sphere
from jax_extract.methods.stages.values.spans import Patterns
from jax_extract.methods.stages.weights import VectorReader
from jax_extract.model.base import Array
from jax_extract.model.formula import Factored
from jax_extract.numerics import devices, gauss_newton
from jax_extract.numerics.arithmetic import norms
from jax_extract.numerics.gauss_newton import Evaluation, LinearMap, cast, inverse_root
from jax_extract.numerics.significance import TINY, Z_USUAL

# With the one-token answers, that gives twice as many numbers as V and O have unknowns.
_QUERIES_A_DIRECTION = 3

_LENGTHS = 1.4 / 1.5 ** np.arange(7)  # Of a step. The shortest keeps scores of ±10 soft.
_TRIALS = 16  # At each length. They give the typical gap between two weights to a third.
_UNEVEN = 2  # Errors exceed those of orthogonal steps and even weights by this, as on GPT-2.

# A step gains about a digit, and float64 has 10 to gain.
_OPTIONS = gauss_newton.Options(
    steps=20,
    damping=1e-6,
    least_gain=0.3,
    most_dense=0,
    cg_tolerance=1e-2,
    cg_iterations=20,
    cg_dtype="float32",
)
_NULL = 1e-12  # Of the top curvature. Below it lie only the columns that a head does not use.


class _Unknowns(NamedTuple):
    left: Float[Array, "dimensions heads*rank"]  # All V_h side by side.
    right: Float[Array, "heads*rank outputs"]
    weights: Float[Array, "samples heads"]


class _Answers(gauss_newton.Objective):
    """Differences along steps, and the sum of the maps, all in units of the noise."""

    steps: Float[Array, "samples dimensions"]
    differences: Float[Array, "samples outputs"]
    total: Float[Array, "dimensions outputs"]

    def residuals(self, point: _Unknowns) -> Array:
        features = jnp.vstack([self._features(point.left, point.weights), point.left])
        return features @ point.right - jnp.vstack([self.differences, self.total])

    def _features(self, left: Array, weights: Array) -> Array:
        return weights.repeat(left.shape[1] // weights.shape[1], axis=1) * (self.steps @ left)

    def preconditioner(self, at: Evaluation) -> LinearMap:
        """Whitens two curvatures: that of the sum V·O, and that of the heads' unequal weights.

        The second is far smaller, and is all that resists a move which keeps the sum. It is nearly
        a product over rows and columns, and is made 1. The first is then diagonal in the singular
        vectors of V and of O.
        """
        left, right, weights = at.point
        samples, heads = weights.shape
        rank = len(right) // heads
        lengths = jnp.linalg.norm(self.steps, axis=1, keepdims=True) / len(left) ** 0.5
        mean = weights.mean(axis=1, keepdims=True)
        unequal = lengths * (weights - mean)
        features = self._features(left, weights - mean)
        of_left = jnp.kron(unequal.T @ unequal, jnp.ones((rank, rank))) * (right @ right.T)
        grams = jnp.stack([of_left, features.T @ features])
        of_left, of_right = jax.lax.map(lambda gram: inverse_root(gram, _NULL), grams)

        V, O = left @ of_right, of_left @ right  # noqa: E741
        of_rows, rows = jnp.linalg.eigh(V @ V.T)
        # One factorisation must wait for the other; see `gauss_newton`.
        O, _ = jax.lax.optimization_barrier((O, rows))  # noqa: E741
        of_columns, columns = jnp.linalg.eigh(O.T @ O)
        curvature = 1 + jnp.sum((lengths * mean) ** 2)
        root = jnp.sqrt(1 + curvature * abs(of_rows[:, None] + of_columns))
        excess = curvature / (root * (1 + root))
        of_weights = jnp.linalg.norm((self.steps @ left).reshape(samples, heads, -1), axis=2)
        arrays = rows.T @ V, O @ columns, rows, columns, of_left, of_right, excess
        V, O, rows, columns, of_left, of_right, excess = cast(arrays, "float32")  # noqa: E741

        def precondition(move: _Unknowns) -> _Unknowns:
            left, right, _ = cast(move, "float32")
            of_sum = excess * (left @ O + V @ right)
            left = rows @ (left - of_sum @ O.T) @ of_left
            right = of_right @ (right - V.T @ of_sum) @ columns.T
            return _Unknowns(left.astype(float), right.astype(float), move.weights / of_weights)

        return precondition


def completion_cost(dimensions: int) -> int:
    """Returns the queries that `completed_maps` asks."""
    return _QUERIES_A_DIRECTION * dimensions + _TRIALS * len(_LENGTHS)


def completed_maps(
    sphere: Sphere, inside: Sphere, start: Factored, start_error: float
) -> tuple[Factored, np.ndarray] | None:
    """Returns the value maps and the norm of each one's error, or None if the fit fails.

    Args:
        sphere: The sum of its value maps must be that of the heads.
        inside: A subspace of it, which shows all of each head's outputs.
        start: The maps on that subspace.
        start_error: Their relative error.
    """
    basis = sphere.basis
    heads, rank, outputs = start.right.shape
    total = basis @ sphere.total_values / sphere.noise
    lengths = np.linalg.norm(start.right, axis=2, keepdims=True)
    right = np.vstack(start.right / np.where(lengths > 0, lengths, 1))
    # Where the output spaces overlap to within their errors, the sum is shared out evenly.
    ridge = start_error**2 * np.eye(len(right))
    left = np.linalg.solve(right @ right.T + ridge, right @ total.T).T

    def as_maps(left: np.ndarray, right: np.ndarray) -> Factored:
        by_head = (basis.T @ left).reshape(-1, heads, rank).swapaxes(0, 1)
        return Factored(by_head, right.reshape(heads, rank, outputs))

    directions = spread_out(sphere.rng, len(basis), _QUERIES_A_DIRECTION * len(basis))
    steps = _best_length(inside, start) * directions
    differences, weights = _ask(sphere, as_maps(left, right), steps @ basis)
    objective = _Answers(steps, differences, total)
    first = _Unknowns(left, right, weights)
    most_noise = Z_USUAL * sphere.correlation

    def is_stalled(misfits: list[float]) -> bool:
        """Heads that attend alike are parted slowly, and keep errors that no misfit shows."""
        return misfits[-1] > max(misfits[-2] / 2, most_noise)

    found = gauss_newton.solve(objective, first, _OPTIONS, is_done=is_stalled)

    unknowns = np.count_nonzero(lengths) * (len(basis) + outputs - rank) + weights.size
    noise = np.sqrt(found.cost / (found.residuals.size - unknowns))
    if not noise < most_noise:
        return None
    white = _Unknowns(*(sphere.rng.standard_normal(each.shape) for each in first))
    with devices.full_precision():
        errors = np.sqrt(np.asarray(_squared_errors(objective, found.point, white)))
    return _with_orthonormal_left(as_maps(*found.point[:2])), _UNEVEN * noise * errors


def _best_length(inside: Sphere, maps: Factored) -> float:
    """Returns the length of step at which the two heads that are most alike differ most.

    Short steps leave all weights equal, and long ones leave two sharp heads both at zero.
    """
    lengths = _LENGTHS.repeat(_TRIALS)
    _, weights = _ask(inside, maps, lengths[:, None] * inside.draw(len(lengths)))
    first, second = np.triu_indices(weights.shape[1], 1)
    gaps = lengths[:, None] * abs(weights[:, first] - weights[:, second])
    typical = np.log(gaps + TINY).reshape(len(_LENGTHS), _TRIALS, -1).mean(axis=1)
    return _LENGTHS[typical.min(axis=1).argmax()]


def _ask(sphere: Sphere, maps: Factored, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the differences along these steps x − q, and the weights that the maps see there."""
    sphere.view.require(len(steps))
    # q lies half a step behind the equator of its step, so x is on the sphere too.
    q = tilted(-unit(steps), sphere.draw(len(steps)), np.sqrt(1 - norms(steps) ** 2 / 4))
    places = Patterns.random(sphere, len(steps)).places
    differences = sphere.differences((q + steps)[:, None], q, places)
    weights = VectorReader.of(sphere, maps).solved(steps[:, None], differences, None)
    return differences, weights.value[..., 0]


@jax.jit
def _squared_errors(objective: _Answers, point: _Unknowns, white: _Unknowns) -> Array:
    """Returns the squared norm of each map's error, for noise of 1, from a draw of white noise."""
    heads = point.weights.shape[1]
    error = objective.preconditioner(Evaluation(point, None, None))(white)
    left = jnp.stack([point.left, error.left], axis=1).reshape(len(point.left), 2, heads, -1)
    right = jnp.stack([error.right, point.right]).reshape(2, heads, -1, point.right.shape[1])
    return jnp.sum(jnp.einsum("dshr,shro->hdo", left, right) ** 2, axis=(1, 2))


def _with_orthonormal_left(maps: Factored) -> Factored:
    """Returns the same maps with orthonormal columns on the left."""
    left, triangles = np.linalg.qr(maps.left)
    return Factored(left, triangles @ maps.right)
