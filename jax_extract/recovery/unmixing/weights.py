"""Attention weights, read from shifts once the value maps are known.

A shift is Σ_h Σ_i g_hi (x_i − q)·M_h. With few enough tokens those vectors are independent, so
least squares gives every head's weight on every token from one answer.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jax_extract.engine.kernels import mapped
from jax_extract.model.formula import Factored
from jax_extract.recovery.significance import BULK
from jax_extract.recovery.unmixing.sphere import Sphere

_WITNESSES = 8
"""Queries of a batch on which the overlap of those vectors is measured. It varies little."""


class Logs(NamedTuple):
    """Logarithms of weights. One that is lost in the noise is 0, with an infinite variance."""

    value: Float[np.ndarray, "*batch heads tokens"]
    variance: Float[np.ndarray, "*batch heads tokens"]

    def against_rest(self) -> "Logs":
        """Each token's score, less a constant that depends only on q and the places of its copies."""
        value, variance = self
        return Logs(value[..., :-1] - value[..., -1:], variance[..., :-1] + variance[..., -1:])


class Reader(NamedTuple):
    """Attributes:
    values: The M_h, in units of the noise.
    rounding: The error of a score within the black box, for each head.
    """

    sphere: Sphere
    values: Factored
    rounding: Float[np.ndarray, " heads"]

    @property
    def heads(self) -> int:
        return len(self.values.right)

    def during(self, stage: str) -> "Reader":
        return self._replace(sphere=self.sphere.during(stage))

    def weights(
        self, x: np.ndarray, q: np.ndarray, places: np.ndarray
    ) -> tuple[Float[np.ndarray, "batch heads tokens"], Float[np.ndarray, "batch heads tokens"]]:
        """The total weight on each x, and its error. In `places`, 0 is q and i + 1 is x_i."""
        shifts = self.sphere.shifts(np.concatenate([q[:, None], x], axis=1), places)
        steps = x - q[:, None]
        (heads, rank, outputs), (_, tokens, width) = self.values.right.shape, x.shape
        size = heads * tokens
        weights, lengths, misfit = mapped(
            _solve,
            self.values,
            [steps, shifts],
            flops=2 * size * (rank * (width + outputs) + size * outputs),
            entries=2 * size * outputs,
        )
        noise = np.sqrt(np.maximum(misfit / (outputs - size), np.median(misfit) / outputs))
        return weights, noise[:, None, None] * self.overlap(steps[:_WITNESSES])[:, None] / lengths

    def logs(self, x: np.ndarray, q: np.ndarray, distances: Int[np.ndarray, "#batch tokens"], length: int) -> Logs:
        """For x at these distances among copies of q. A last column is for all the copies."""
        places = np.zeros((len(distances), length), dtype=int)
        np.put_along_axis(places, length - 1 - distances, 1 + np.arange(x.shape[1]), axis=1)
        weights, errors = self.weights(x, q, places)
        weights = np.append(weights, 1 - weights.sum(axis=2, keepdims=True), axis=2)
        errors = np.append(errors, np.linalg.norm(errors, axis=2, keepdims=True), axis=2)
        seen = weights > BULK * errors
        weights = np.where(seen, weights, 1)
        variance = (errors / weights) ** 2 + self.rounding[:, None] ** 2
        return Logs(np.log(weights), np.where(seen, variance, np.inf))

    def overlap(self, steps: Float[np.ndarray, "batch tokens width"]) -> Float[np.ndarray, " heads"]:
        """How many times its overlap with the others multiplies the error of a head's weights."""
        vectors = _vectors(self.values, steps)
        gram = vectors @ vectors.swapaxes(1, 2)
        growth = abs(np.linalg.diagonal(np.linalg.inv(gram)) * np.linalg.diagonal(gram))
        return np.sqrt(np.median(growth.reshape(len(steps), self.heads, -1), axis=(0, 2)))


def _vectors(values: Factored, steps: Any) -> Any:
    """(x_i − q)·M_h, as [batch, heads·tokens, outputs]."""
    (left, right), (batch, tokens, width) = values, steps.shape
    flat = steps.reshape(batch * tokens, width)
    vectors = (flat if left is None else flat @ left) @ right
    return vectors.reshape(len(right), batch, -1).swapaxes(0, 1).reshape(batch, -1, right.shape[2])


def _solve(values: Factored, steps: Any, shifts: Any) -> tuple[Any, Any, Any]:
    xp, vectors = steps.__array_namespace__(), _vectors(values, steps)
    gram = vectors @ vectors.swapaxes(1, 2)
    weights = xp.linalg.solve(gram, vectors @ shifts[..., None])
    residual = shifts - (weights.swapaxes(1, 2) @ vectors)[:, 0]
    shape = len(steps), -1, steps.shape[1]
    lengths = xp.sqrt(xp.linalg.diagonal(gram))
    return weights.reshape(shape), lengths.reshape(shape), (residual**2).sum(axis=1)
