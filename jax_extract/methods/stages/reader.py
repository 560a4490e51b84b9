"""What shows each head's attention weights. The stages that read scores see nothing else."""

import abc
import dataclasses
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from jax_extract.common.immutable import Immutable
from jax_extract.methods.stages.sphere import Sphere
from jax_extract.numerics.significance import Z_RARE

_CLEAR = 0.8
"""A weight must exceed its error to this power: 25 times it in float32, and 1,600 times in float64.
Rounding has heavy tails, and noise that passed for a weight would give a grossly wrong score."""


class Logs(NamedTuple):
    """Logarithms of weights. One that is lost in the noise is 0, with an infinite variance."""

    value: Float[np.ndarray, "*batch heads tokens"]
    variance: Float[np.ndarray, "*batch heads tokens"]

    def against_rest(self) -> "Logs":
        """Each token's score, less a constant that depends only on q and on where it stands."""
        value, variance = self
        return Logs(value[..., :-1] - value[..., -1:], variance[..., :-1] + variance[..., -1:])


@dataclasses.dataclass(frozen=True, eq=False)
class Reader(Immutable, abc.ABC):
    """Attributes:
    ranks: What the rank of each head's scores is expected to be.
    rounding: The error of a score within the black box, for each head.
    """

    sphere: Sphere
    ranks: Int[np.ndarray, " heads"]
    rounding: Float[np.ndarray, " #heads"]

    @property
    def heads(self) -> int:
        return len(self.ranks)

    @property
    def dtype(self) -> type:
        """A shift is a small part of an answer, so float32 reads it as well as float32 gave it."""
        return np.float64 if self.sphere.view.box.dtype == "float64" else np.float32

    def during(self, stage: str) -> Self:
        return self.but(sphere=self.sphere.during(stage))

    @abc.abstractmethod
    def weights(
        self, x: np.ndarray, q: np.ndarray, places: np.ndarray
    ) -> tuple[Float[np.ndarray, "batch heads tokens"], Float[np.ndarray, "batch heads tokens"]]:
        """The total weight on each x, and its error. In `places`, 0 is q and i + 1 is x_i."""

    def scores(self, x: np.ndarray, q: np.ndarray, distances: Int[np.ndarray, " tokens"]) -> Logs:
        """Each x's score, less a constant that depends only on q and on its distance."""
        return self.logs(x, q, distances[None], distances.max() + 1).against_rest()

    def logs(
        self, x: np.ndarray, q: np.ndarray, distances: Int[np.ndarray, "#batch tokens"], length: int
    ) -> Logs:
        """For x at these distances among copies of q. A last column is for all the copies."""
        places = np.zeros((len(distances), length), dtype=int)
        np.put_along_axis(places, length - 1 - distances, 1 + np.arange(x.shape[1]), axis=1)
        return self.logs_in(x, q, places)

    def logs_in(self, x: np.ndarray, q: np.ndarray, places: np.ndarray) -> Logs:
        """The same, for x in any number of `places` each."""
        return self.as_logs(*self.weights(x, q, places))

    def as_logs(self, weights: np.ndarray, errors: np.ndarray) -> Logs:
        weights = np.append(weights, 1 - weights.sum(axis=2, keepdims=True), axis=2)
        errors = np.append(errors, np.linalg.norm(errors, axis=2, keepdims=True), axis=2)
        seen = weights > np.maximum(Z_RARE * errors, errors**_CLEAR)
        weights = np.where(seen, weights, 1)
        variance = (errors / weights) ** 2 + self.rounding[:, None] ** 2
        return Logs(np.log(weights), np.where(seen, variance, np.inf))
