"""Biases from log weights. Within one query, those less the known part of the scores are

    key_bias·(R^Δ − 1)·z + bias(Δ) + a constant

which is linear in the unknowns. A key bias, a slope or a table is kept only if they call for it.
"""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from jax_extract.methods.stages.sphere import Sphere
from jax_extract.model.formula import Factored
from jax_extract.model.positions import Positions, turned
from jax_extract.numerics.arithmetic import triangle
from jax_extract.numerics.significance import NOISE_BOUND, TINY, Z_RARE, Z_USUAL

_JUMP = 30.0
"""A bias that no answer has shown is taken to be that of its neighbours, give or take this. A
larger jump would leave its weight under float64's rounding."""

_DRAWS = 16
"""From the covariance of the fit. They give the error at each distance to 20%."""


class Samples(NamedTuple):
    """Log weights less the known scores. The last column is for q, where it has no copies."""

    z: Float[np.ndarray, "queries heads rank"]
    distances: Int[np.ndarray, "queries tokens"]
    value: Float[np.ndarray, "queries heads tokens"]
    variance: Float[np.ndarray, "queries heads tokens"]


class Biases(NamedTuple):
    """Attributes:
    errors: The RMS error that the biases leave in a score at each distance.
    excess: How many times their expected error the samples miss by.
    """

    positions: Positions
    errors: Float[np.ndarray, "heads distances"]
    excess: Float[np.ndarray, " #heads"] = np.ones(1)

    @property
    def reach(self) -> int:
        return self.errors.shape[1]


class _Solution(NamedTuple):
    """The key bias and then the table, a root of their covariance, and the squared residual."""

    value: Float[np.ndarray, "heads rank+distances"]
    root: Float[np.ndarray, "heads rank+distances unknowns"]
    misfit: Float[np.ndarray, " heads"]

    @property
    def unknowns(self) -> int:
        return self.root.shape[2]


class Reduced(NamedTuple):
    """All samples so far, as the R factor of each head's weighted [features | targets].

    Normal equations would lose the prior on jumps in their rounding, and call an unseen bias known.
    """

    triangles: Float[np.ndarray, "heads rows rank+distances+1"]
    freedom: Int[np.ndarray, " heads"]

    @classmethod
    def prior(cls, heads: int, rank: int, reach: int) -> Self:
        every = np.eye(rank + reach + 1)[:-1]
        rows = np.concatenate([every[:rank], np.diff(every[rank:], axis=0), 0 * every[:2]]) / _JUMP
        return cls(np.broadcast_to(rows, (heads, *rows.shape)), np.zeros(heads, dtype=int))

    def plus(self, samples: Samples, angles: np.ndarray) -> Self:
        reach = self.triangles.shape[2] - samples.z.shape[2] - 1
        both = ([old, _rows(samples, angles[h], h, reach)] for h, old in enumerate(self.triangles))
        freedom = np.maximum(np.isfinite(samples.variance).sum(axis=2) - 1, 0).sum(axis=0)
        return type(self)(np.stack([triangle(np.vstack(a)) for a in both]), self.freedom + freedom)


def _rows(samples: Samples, angles: np.ndarray, h: int, reach: int) -> np.ndarray:
    z, weights = samples.z[:, None, h], 1 / samples.variance[:, h, :, None]
    key = turned(z, samples.distances[..., None] * angles) - z
    rows = np.concatenate([key, np.eye(reach)[samples.distances], samples.value[:, h, :, None]], 2)
    # Each query has a constant of its own, which taking out its mean does away with.
    shares = weights / (weights.sum(axis=1, keepdims=True) + TINY)
    rows -= shares.swapaxes(1, 2) @ rows
    return (np.sqrt(weights) * rows)[weights[..., 0] > 0]


def fit_biases(
    samples: Reduced, scoring: Factored, known: Biases, doubts: np.ndarray, sphere: Sphere
) -> Biases:
    """The simplest form that explains the samples as well as the fullest does.

    `doubts` are the errors of each head's scores so far. They are the same in every query, so they
    can pass for a bias of their own size however many samples there are.
    """
    (heads, rank, _), angles, reach = scoring.right.shape, known.positions.angles, known.reach
    (triangles, freedom), every = samples, np.eye(rank + reach)
    key, table = every[:, : rank if angles.any() else 0], every[:, rank + 1 :]
    line = table @ np.arange(1, reach)[:, None]
    fullest, linear = _solve(triangles, key, table), _solve(triangles, key, line)
    scale = np.maximum(fullest.misfit / np.maximum(freedom - fullest.unknowns, 1), 1 / Z_USUAL)

    def improves(fuller: _Solution, simpler: _Solution) -> bool:
        # The noise of a long sequence is only inferred, from the few outputs that are to spare.
        by_chance = NOISE_BOUND * scale * (fuller.unknowns - simpler.unknowns + Z_RARE**2)
        change = _sizes((fuller.value - simpler.value)[..., None], scoring, angles, sphere)
        return any((simpler.misfit - fuller.misfit > by_chance) & (change.max(axis=1) > doubts))

    positions = Positions().filled(heads, rank).but(angles=angles)
    if improves(fullest, linear):
        found = fullest if improves(fullest, keyless := _solve(triangles, table)) else keyless
        positions = positions.but(table=found.value[:, rank:])
        root = Z_USUAL * fullest.root  # Of a table's many entries, some err by this much.
    else:
        form = line if improves(linear, _solve(triangles, key)) else line[:, :0]
        keyed, keyless = _solve(triangles, key, form), _solve(triangles, form)
        found = keyed if improves(keyed, keyless) else keyless
        positions = positions.but(slope=found.value[:, rank + 1])
        root = linear.root  # A part that is dropped may still be there, up to its error.
    draws = root @ sphere.rng.standard_normal((root.shape[2], _DRAWS))
    errors = _sizes(draws, scoring, angles, sphere) * scale[:, None] ** 0.5
    return Biases(positions.but(key_bias=found.value[:, :rank]), errors, scale**0.5)


def _solve(triangles: np.ndarray, *forms: np.ndarray) -> _Solution:
    """Within the span of these columns."""
    basis = np.concatenate(forms, axis=1)
    reduced = triangle(np.append(triangles[..., :-1] @ basis, triangles[..., -1:], axis=2))
    root = basis @ np.linalg.inv(reduced[:, :-1, :-1])
    return _Solution((root @ reduced[:, :-1, -1:])[..., 0], root, reduced[:, -1, -1] ** 2)


def _sizes(
    columns: np.ndarray, scoring: Factored, angles: np.ndarray, sphere: Sphere
) -> np.ndarray:
    """The RMS of c(Δ, q) over random q and over these solutions, for each head and distance."""
    rank, draws = scoring.right.shape[1], columns.swapaxes(1, 2)
    key, table = draws[:, None, :, :rank], draws[..., rank:].swapaxes(1, 2)
    moved = turned(key, -np.arange(table.shape[1])[:, None, None] * angles[:, None, None]) - key
    linear, bias = scoring.right[..., :-1], scoring.right[:, None, None, :, -1]
    gram = linear @ linear.swapaxes(1, 2) / len(sphere.basis)
    squares = np.vecdot(moved @ gram[:, None], moved) + (np.vecdot(moved, bias) + table) ** 2
    return np.sqrt(squares.mean(axis=2))
