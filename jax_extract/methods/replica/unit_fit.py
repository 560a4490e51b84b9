"""Polishes units on what the layers add to random tokens.

For given readers, the writers and any linear part are a linear solve, so Gauss–Newton steps move
only the readers. Conjugate gradients need a dozen iterations for a step, because the curvature is
nearly known beforehand. Between readers i and j it is (o_i·o_j)·cov(σ′_i, σ′_j) in every direction
of a token. The exception is a move that only rescales or shifts a unit. Its own writer absorbs most
of that, so those moves get a small matrix for each unit.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jax_extract.engine.memo import remembered
from jax_extract.methods.replica.activation import activation, index_of
from jax_extract.methods.replica.stream import Stream
from jax_extract.methods.stages.algebra import with_one
from jax_extract.model.base import Array
from jax_extract.model.mlp import MLP, Linear
from jax_extract.numerics import gauss_newton
from jax_extract.numerics.arithmetic import rms
from jax_extract.numerics.gauss_newton import Evaluation, LinearMap
from jax_extract.numerics.significance import TINY

FINEST = 1e-9  # Of the spread. The polish of the whole model goes on from there, if that is cheap.
_STALLED = 0.5  # The fit ends when its last steps together leave this share of the residual.
_CURVATURE_SAMPLES = 1024  # They give each entry of a covariance to 3%.
_RIDGE = 1e-3  # Of the mean variance of a slope, for units that fire on none of those samples.
_LEAST_RIDGE = 1e-13  # Of a trace. It is over the rounding, for features that are not independent.
_LONG_MOVE = 0.3  # The share of its length by which a reader may move in a step, at a guess.
_NO_CURVATURE = 1e-9  # Of a unit's largest. Under ReLU, or in a gated unit, a scale is free.

_OPTIONS = gauss_newton.Options(
    steps=30,  # Smooth units take four, and ReLU units twice as many.
    retry_damping=0.1,
    least_gain=0.05,
    least_loss=1e-3,
    most_dense=0,
    cg_tolerance=3e-3,
    cg_iterations=30,
    cg_dtype="float32",
)


class Samples(NamedTuple):
    """Tokens as the layers see them, and what is added to each."""

    tokens: Float[np.ndarray, "count width"]
    added: Float[np.ndarray, "count outputs"]


class Units(NamedTuple):
    """An MLP beside a linear map.

    Attributes:
        residual: The RMS by which they miss the samples to which they were fitted.
        root: A root R of the covariance R·Rᵀ between the writers, the rows of the linear
            map and the constant, for noise of 1.
    """

    mlp: MLP
    linear: Float[np.ndarray, "width outputs"]
    residual: float = np.inf
    root: Float[np.ndarray, "features features"] | None = None

    def misses(self, samples: Samples) -> np.ndarray:
        """Returns what was added less what these units add."""
        added = self.mlp.down(self.mlp.hidden(samples.tokens)) + samples.tokens @ self.linear
        return samples.added - added

    def visible_misses(self, stream: Stream, samples: Samples) -> np.ndarray:
        """Returns the misses without the part that a final norm hides."""
        missed = self.misses(samples)
        along = stream.hidden_directions(samples.tokens)
        return missed - np.vecdot(missed, along)[:, None] * along


def fit_units(stream: Stream, samples: Samples, start: Units, *, free_linear: bool) -> Units:
    """Returns the units that fit best. Their linear map is fitted too, or else held."""
    readers = _readers(start.mlp)
    along = stream.hidden_directions(samples.tokens)
    point = _Point(readers, -np.vecdot(start.misses(samples), along))
    objective = _Fit(
        targets=samples.added - (0 if free_linear else samples.tokens @ start.linear),
        tokens=with_one(samples.tokens),
        along=along,
        penalty=_penalty(readers),
        activation=index_of(start.mlp.activation),
        free_linear=np.bool(free_linear),
    )

    def is_done(residuals: list[float]) -> bool:
        relative = residuals[-1] / stream.spread
        stream.view.meter.progress.advance(f"{start.mlp.units:,} units, to {relative:.0e}", 0)
        # With the linear part held, the start is close, and that part's own error sets the floor.
        patience = 2 if free_linear else 1
        before = residuals[-1 - patience] if len(residuals) > patience else np.inf
        has_stalled = residuals[-1] > _STALLED * before
        return has_stalled or relative < FINEST or residuals[-1] < stream.noise

    def compute() -> tuple[Any, ...]:
        found = gauss_newton.solve(objective, point, _OPTIONS, is_done)
        return found.point.readers, found.linear, rms(found.residuals), found.inverse_root

    like: tuple[Any, ...] = (0, 0, 0, 0)
    found = remembered(stream.view.meter.journal, "fit", (objective, point), compute, like)
    return _units(start, free_linear, *found)


def _readers(mlp: MLP) -> Float[np.ndarray, "readers units width+1"]:
    """Returns any gate and then `up`, each with its bias last."""
    return np.stack([np.vstack([e.kernel, e.bias]).T for e in (mlp.gate, mlp.up) if e])


def _penalty(readers: np.ndarray) -> Float[np.ndarray, "readers units"]:
    """Charges the whole cost for a long move of every reader. That holds back a poor start."""
    squares = np.sum(readers**2, axis=2)
    return 1 / (squares.size * _LONG_MOVE**2 * squares + TINY)


def _units(
    before: Units,
    free_linear: bool,
    readers: np.ndarray,
    writers: np.ndarray,
    residual: float,
    root: np.ndarray,
) -> Units:
    *gate, up = (Linear(each[:, :-1].T, each[:, -1]) for each in readers)
    count = before.mlp.units
    down = Linear(writers[:count], writers[-1])
    mlp = before.mlp.but(up=up, gate=gate[0] if gate else None, down=down)
    return Units(mlp, writers[count:-1] if free_linear else before.linear, residual, root)


class _Point(NamedTuple):
    readers: Float[Array, "readers units width+1"]
    unseen: Float[Array, " count"]  # How much of each answer a final norm hides.


class _Fit(gauss_newton.Separable):
    tokens: Float[Array, "count width+1"]
    along: Float[Array, "count outputs"]
    penalty: Float[Array, "readers units"]
    activation: Array
    free_linear: Array

    def features(self, point: _Point) -> Array:
        others = self.tokens.at[:, :-1].multiply(self.free_linear)
        return jnp.hstack([self._hidden(self.tokens @ point.readers.mT), others])

    def whitening(self, gram: Array) -> Array:
        """Uses Cholesky's factor, which for thousands of units is ten times as quick."""
        return _inverse_factor(gram + _LEAST_RIDGE * jnp.trace(gram) * jnp.eye(len(gram)))

    def evaluate(self, point: _Point) -> Evaluation:
        whole = dataclasses.replace(self, targets=self.targets + point.unseen[:, None] * self.along)
        return gauss_newton.Separable.evaluate(whole, point)

    def predictions(self, point: _Point, linear: Array) -> Array:
        hidden = self._hidden(self.tokens @ point.readers.mT)
        return hidden @ linear[: hidden.shape[1]] - point.unseen[:, None] * self.along

    def step_penalty(self) -> Array:
        of_readers = jnp.repeat(self.penalty.ravel(), self.tokens.shape[1])
        return jnp.pad(of_readers, (0, len(self.tokens)))

    def preconditioner(self, at: Evaluation) -> LinearMap:
        readers, count, _ = at.point.readers.shape
        writers = at.linear[:count]
        tokens = self.tokens[:: max(len(self.tokens) // _CURVATURE_SAMPLES, 1)]
        share = len(tokens) / len(self.tokens)
        hidden, pull_back = jax.vjp(self._hidden, tokens @ at.point.readers.mT)
        (slopes,) = pull_back(jnp.ones_like(hidden))
        penalty = at.cost * self.penalty

        varying = slopes - self.free_linear * slopes.mean(axis=1, keepdims=True)
        varying = varying.mT.reshape(readers * count, -1)
        of_slopes = varying @ varying.T / share
        of_writers = jnp.tile(writers @ writers.T, (readers, readers))
        ridge = _RIDGE * jnp.mean(jnp.diag(of_slopes)) * jnp.diag(of_writers) + penalty.ravel()
        across = _inverse_factor(of_slopes * of_writers + jnp.diag(ridge)).astype("float32")

        # For each unit: the direction of its bias, and those of its readers.
        bias = jnp.zeros_like(at.point.readers[0]).at[:, -1].set(1)
        own = _orthonormal([bias, *at.point.readers])
        coordinates = own @ tokens.T
        absorbed = _orthonormal([coordinates[0], *self.free_linear * coordinates[1:], hidden.T])
        moves = (slopes.mT[:, None] * coordinates).reshape(-1, count, len(tokens))
        moves -= jnp.einsum("iuk,kun->iun", jnp.einsum("iun,kun->iuk", moves, absorbed), absorbed)
        curvature = jnp.einsum("iun,jun,u->uij", moves, moves, jnp.sum(writers**2, axis=1)) / share
        strengths, axes = jnp.linalg.eigh(curvature)
        is_free = strengths <= _NO_CURVATURE * strengths[:, -1:]
        roots = jnp.where(is_free, 0, jax.lax.rsqrt(strengths + penalty.max(axis=0)[:, None]))
        within = (axes * roots[:, None]) @ axes.mT

        def precondition(point: _Point) -> _Point:
            move = point.readers
            parts = jnp.einsum("rud,kud->urk", move, own)
            rest = (move - jnp.einsum("urk,kud->rud", parts, own)).astype("float32")
            rest = (across @ rest.reshape(len(across), -1)).reshape(move.shape).astype(float)
            parts = (within @ parts.reshape(count, -1, 1)).reshape(parts.shape)
            parts -= jnp.einsum("rud,kud->urk", rest, own)
            return point._replace(readers=rest + jnp.einsum("urk,kud->rud", parts, own))

        return precondition

    def _hidden(self, inputs: Float[Array, "readers count units"]) -> Array:
        gate = activation(self.activation, inputs[0])
        return gate * inputs[1] if len(inputs) > 1 else gate


def _inverse_factor(matrix: Array) -> Array:
    """Returns R with R·Rᵀ the inverse of a positive definite matrix."""
    factor = jnp.linalg.cholesky(matrix, upper=True, symmetrize_input=False)
    return jax.scipy.linalg.solve_triangular(factor, jnp.eye(len(factor)))


def _orthonormal(vectors: list[Array]) -> Array:
    """Gram–Schmidt along the last axis, for every unit at once."""
    basis: list[Array] = []
    for vector in vectors:
        for earlier in basis:
            vector -= jnp.vecdot(vector, earlier)[..., None] * earlier
        basis.append(vector / jnp.sqrt(jnp.vecdot(vector, vector) + TINY)[..., None])
    return jnp.stack(basis)
