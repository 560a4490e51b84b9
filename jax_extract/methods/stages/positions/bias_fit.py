"""Biases from log weights. Within one query, those less the known part of the scores are

    key_bias·(R^Δ − 1)·z + bias(Δ) + a constant

which is linear in the unknowns: the key bias, and then a table with an entry for each distance. A
key bias, a slope or a table is kept only if the samples call for it.
"""

from typing import NamedTuple, Self

import numpy as np

from jax_extract.methods.stages.algebra import centred
from jax_extract.methods.stages.factors import Scores
from jax_extract.model.positions import Positions, turned
from jax_extract.numerics.arithmetic import triangle
from jax_extract.numerics.significance import NOISE_BOUND, Z_RARE, Z_USUAL

# A bias that no answer has shown is taken to be that of its neighbours, give or take this. A larger
# jump would leave its weight under float64's rounding.
_JUMP = 30.0

_DRAWS = 16  # From the covariance of the fit. They give the error at each distance to 20%.


class BiasSamples(NamedTuple):
    """Log weights less the known scores, [queries, heads, tokens], and where they were seen."""

    q: np.ndarray
    distances: np.ndarray  # [queries, tokens].
    value: np.ndarray
    variance: np.ndarray


class _Form(NamedTuple):
    """The fit of one form of the biases, for each head."""

    unknowns: np.ndarray  # [heads, rank + distances].
    root: np.ndarray  # Of their covariance, with a column for each free parameter.
    misfit: np.ndarray


class BiasEquations(NamedTuple):
    """All samples so far, as the R factor of each head's weighted [features | targets].

    Normal equations would lose the prior on jumps in their rounding, and call an unseen bias known.
    """

    scores: Scores
    triangles: np.ndarray
    freedom: np.ndarray

    @classmethod
    def prior(cls, scores: Scores) -> Self:
        """Returns the equations before any sample: a small key bias, and small jumps."""
        heads, _, rank = scores.keys.shape
        every = np.eye(rank + scores.length + 1)[:-1]
        rows = np.vstack([every[:rank], np.diff(every[rank:], axis=0)]) / _JUMP
        return cls(scores, np.tile(rows, (heads, 1, 1)), np.zeros(heads, dtype=int))

    def plus(self, samples: BiasSamples) -> Self:
        """Returns the equations with more samples."""
        of_table = np.eye(self.scores.length)[samples.distances]
        triangles = []
        for h, z in enumerate(self.scores.project(samples.q)[:, :, None]):
            of_key_bias = turned(z, samples.distances[..., None] * self.scores.angles[h]) - z
            rows = np.concatenate([of_key_bias, of_table, samples.value[:, h, :, None]], axis=2)
            weights = 1 / samples.variance[:, h, :, None]
            rows = np.vstack(np.sqrt(weights) * centred(rows, weights, axis=1))
            triangles.append(triangle(np.vstack([self.triangles[h], rows])))
        freedom = np.maximum(np.isfinite(samples.variance).sum(axis=2) - 1, 0).sum(axis=0)
        return self._replace(triangles=np.stack(triangles), freedom=self.freedom + freedom)

    def solve(self, rng: np.random.Generator) -> tuple[Positions, np.ndarray, np.ndarray]:
        """Finds the simplest form that explains the samples as well as the fullest does.

        Returns:
            The positions; the RMS error that they leave in a score, [heads, distances]; and by how
            many times their expected error each head's samples miss.
        """
        heads, _, rank = self.scores.keys.shape
        every = np.eye(rank + self.scores.length)
        key = every[:, : rank if self.scores.angles.any() else 0]
        table = every[:, rank + 1 :]
        line = table @ np.arange(1, self.scores.length)[:, None]
        fullest = self._fit(key, table)
        linear = self._fit(key, line)
        excess = fullest.misfit / np.maximum(self.freedom - fullest.root.shape[2], 1)
        excess = np.maximum(excess, 1 / Z_USUAL)

        def improves(fuller: _Form, simpler: _Form) -> bool:
            # The noise of a long sequence is only inferred, from the few outputs that are to spare.
            more = fuller.root.shape[2] - simpler.root.shape[2]
            by_chance = NOISE_BOUND * excess * (more + Z_RARE**2)
            # The scores' own errors are the same in every query, and can pass for a bias as large.
            change = self._sizes((fuller.unknowns - simpler.unknowns)[..., None]).max(axis=1)
            return any((simpler.misfit - fuller.misfit > by_chance) & (change > self.scores.errors))

        has_table = improves(fullest, linear)
        form = table if has_table else line if improves(linear, self._fit(key)) else line[:, :0]
        keyed = fullest if has_table else self._fit(key, form)
        keyless = self._fit(form)
        key_bias, biases = np.split((keyed if improves(keyed, keyless) else keyless)[0], [rank], 1)
        positions = Positions(self.scores.angles, key_bias).filled(heads, rank)
        positions = positions.but(table=biases) if has_table else positions.but(slope=biases[:, 1])
        # Of a table's many entries, some err by far more than their standard error. And a part that
        # is dropped may still be there, up to its error.
        root = Z_USUAL * fullest.root if has_table else linear.root
        errors = self._sizes(root @ rng.standard_normal((root.shape[2], _DRAWS)))
        return positions, errors * excess[:, None] ** 0.5, excess**0.5

    def _fit(self, *columns: np.ndarray) -> _Form:
        """Returns the least-squares fit with the unknowns in the span of these columns."""
        basis = np.hstack(columns)
        system = np.append(self.triangles[..., :-1] @ basis, self.triangles[..., -1:], axis=2)
        reduced = triangle(system)
        root = basis @ np.linalg.inv(reduced[:, :-1, :-1])
        return _Form((root @ reduced[:, :-1, -1:])[..., 0], root, reduced[:, -1, -1] ** 2)

    def _sizes(self, unknowns: np.ndarray) -> np.ndarray:
        """Returns the RMS score [heads, distances] that columns of unknowns give a random q."""
        queries = self.scores.queries[:, None]
        key_bias, table = np.split(unknowns, [queries.shape[3]], axis=1)
        key_bias = key_bias.mT[:, None]
        phases = np.arange(self.scores.length)[:, None, None] * self.scores.angles[:, None, None]
        moved = turned(key_bias, -phases) - key_bias
        varying = np.vecdot(moved @ (queries[:, :, :-1].mT @ queries[:, :, :-1]), moved)
        constant = np.vecdot(moved, queries[:, :, -1:]) + table
        return np.sqrt(np.mean(varying + constant**2, axis=2))
