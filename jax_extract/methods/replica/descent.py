"""Gauss–Newton steps on a whole replica, towards the black box's answers at every position."""

import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jax_extract.methods.replica.stream import Stream
from jax_extract.model.base import Array
from jax_extract.model.norm import Norm, normalised
from jax_extract.model.stack import Stack
from jax_extract.numerics import gauss_newton
from jax_extract.numerics.arithmetic import row_rms
from jax_extract.numerics.gauss_newton import Evaluation, LinearMap
from jax_extract.numerics.kronecker import kronecker_preconditioner
from jax_extract.numerics.significance import TINY, Z_USUAL

FEW_WEIGHTS = 10_000  # So few are fitted to the last digit in seconds.
_TOKENS_AT_ONCE = 1024  # Derivatives keep the activations of only so many.
_STALLED = 0.7  # A step that leaves this share of the error is the last.
_BRIEF = gauss_newton.Options(
    steps=10, retry_damping=0.1, least_loss=1e-3, most_dense=0, cg_iterations=40, cg_dtype="float32"
)
_THOROUGH = dataclasses.replace(_BRIEF, cg_iterations=300)


class Answered(NamedTuple):
    """Sequences, and the state before any readout at each of their positions."""

    X: Float[np.ndarray, "count length width"]
    states: Float[np.ndarray, "count length outputs"]

    @classmethod
    def ask(cls, stream: Stream, X: np.ndarray) -> "Answered":
        X = stream.view.box.as_received(stream.view.domain.shrink(X))
        return cls(X, stream.states(X))

    def misses(self, model: Stack) -> Float[np.ndarray, "count length"]:
        return row_rms(model.every_position(self.X) - self.states)


def descend(
    stream: Stream,
    model: Stack,
    batches: list[Answered],
    fitted: Collection[str] = (),
    goal: float = 0.0,
) -> Stack:
    """Fits the constants, ε and some weights, until the error stalls or meets a goal.

    Args:
        model: It has no readout.
        fitted: The names of the fields whose weights are fitted, in every block.
        goal: The share of the present error that is enough.
    """
    weights, frozen = partition(model, fitted)
    norm = model.layers[0].normalisation if model.layers else model.mlps[0].normalisation
    constants = np.zeros((sublayers(model) + 1, stream.outputs))
    point = _Point(constants, np.float64(norm.epsilon if norm else 0), weights)
    objective = _Misses(frozen, [_in_chunks(batch, model, stream.spread) for batch in batches])

    def is_done(errors: list[float]) -> bool:
        stream.view.meter.progress.advance(f"{stream.view.stage}, to {errors[-1]:.0e}", 0)
        return not goal * errors[0] < errors[-1] < _STALLED * errors[-2]

    options = _THOROUGH if count_of(weights) < FEW_WEIGHTS else _BRIEF
    point = gauss_newton.solve(objective, point, options, is_done).point
    return with_epsilon(objective.model(point), max(float(point.epsilon), 0.0))


def partition(model: Stack, fitted: Collection[str]) -> tuple[Stack, Stack]:
    """Returns the weights in the fields of these names, and the rest."""

    def is_fitted(path: Any, leaf: Any) -> bool:
        names = [getattr(key, "name", None) for key in path]
        is_named = any(name in fitted for name in names)
        return is_named and names[-2:] != ["down", "bias"] and np.size(leaf) > 0

    return eqx.partition(model, jax.tree.map_with_path(is_fitted, model))


def count_of(weights: Stack) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(weights))


def sublayers(model: Stack) -> int:
    """Returns how many times the residual stream is added to."""
    return len(model.layers) + len(model.mlps) - sum(block.parallel for block in model.blocks)


def with_epsilon(model: Stack, epsilon: Any, kind: type[Norm] = Norm) -> Stack:
    """Returns the model with this ε in every norm."""

    def replaced(part: Any) -> Any:
        return kind(part.kind, epsilon) if isinstance(part, Norm) else part

    return jax.tree.map(replaced, model, is_leaf=lambda part: isinstance(part, Norm))


class _Point(NamedTuple):
    constants: Any  # The change in the sum of the constants before each sub-layer, and after all.
    epsilon: Any
    weights: Any


class _Chunks(NamedTuple):
    X: Float[Array, "chunks count length width"]
    states: Float[Array, "chunks count length outputs"]
    weights: Float[Array, "chunks count length"]


def _in_chunks(batch: Answered, model: Stack, spread: float) -> _Chunks:
    """Splits a batch evenly. Answers that are missed by far, as at a tie of scores, weigh less."""
    count, length, _ = batch.X.shape
    chunks = -(-count * length // _TOKENS_AT_ONCE)
    X, states = (e[: count - count % chunks].reshape(chunks, -1, *e.shape[1:]) for e in batch)
    misses = np.stack([Answered(*each).misses(model) for each in zip(X, states, strict=True)])
    typical = Z_USUAL * np.median(misses) + TINY
    return _Chunks(X, states, typical / np.maximum(misses, typical) / spread)


class _Misses(gauss_newton.Objective):
    frozen: Stack
    batches: list[_Chunks]

    def model(self, point: _Point) -> Stack:
        return _with_constants(eqx.combine(point.weights, self.frozen), point.constants)

    def residuals(self, point: _Point) -> Array:
        model = with_epsilon(self.model(point), point.epsilon, _FittedNorm)

        @jax.checkpoint
        def of_chunk(chunk: _Chunks) -> Array:
            return (model.every_position(chunk.X) - chunk.states) * chunk.weights[..., None]

        return jnp.concatenate([jax.lax.map(of_chunk, batch).ravel() for batch in self.batches])

    def preconditioner(self, at: Evaluation) -> LinearMap:
        objective, point = gauss_newton.cast((self, at.point), "float32")
        return kronecker_preconditioner(objective.residuals, point)


class _FittedNorm(Norm):
    """A norm whose ε has a gradient."""

    def __call__(self, X: Array) -> Array:
        return normalised(X, self.kind, self.epsilon)


def _with_constants(model: Stack, before: Any) -> Stack:
    """Adds to the sum of the constants before each sub-layer. The first is a learned position."""
    if model.position_embeddings is None:
        before = before * (np.arange(len(before)) > 0)[:, None]
    else:
        model = model.but(position_embeddings=model.position_embeddings + before[0])
    changes = iter(before[1:] - before[:-1])
    blocks = []
    for block in model.blocks:
        attention, mlp = block.attention, block.mlp
        if attention and not block.parallel:
            attention = attention.but(output_bias=attention.output_bias + next(changes))
        if mlp:
            mlp = mlp.but(down=mlp.down.but(bias=mlp.down.bias + next(changes)))
        blocks.append(block.but(attention=attention, mlp=mlp))
    return model.but(blocks=tuple(blocks))
