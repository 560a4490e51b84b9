"""The scores on a subspace of tokens, read a column at a time.

For one q a score is affine in x, so regression gives b_h(q). That is affine in q, so a second
regression gives the matrix S_h for which x scores xᵀS_h·(√s·q, 1), on a subspace of s dimensions.
The factor √s gives all of its entries the same noise.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jax_extract.common.status import Failure, Status
from jax_extract.methods.stages.effort import NEEDED, Reading
from jax_extract.methods.stages.levelling import Levels
from jax_extract.methods.stages.packing import Packing
from jax_extract.methods.stages.reader import Logs
from jax_extract.methods.stages.sphere import blocks, tilted, unit
from jax_extract.model.formula import Factored
from jax_extract.model.positions import Positions
from jax_extract.numerics import geometry
from jax_extract.numerics.arithmetic import joined
from jax_extract.numerics.regression import Fit, excess, regress_many
from jax_extract.numerics.significance import MISFIT_BOUND, TINY

_ANGLES = (0.5, 1.25)
"""The range of sines, relative to the packing's. At a single angle, the part of b(q) along q would
pass for a constant."""


_TRIAL = 128
"""Scores that show how noisy the needed ones are, to about a fifth."""


class Core(NamedTuple):
    """The heads on the subspace: S_h(Δ) = keys·R^Δ·queries. `errors` are norms at the worst Δ."""

    keys: Float[np.ndarray, "heads size rank"]
    queries: Float[np.ndarray, "heads rank size+1"]
    angles: Float[np.ndarray, "heads rank/2"]
    errors: Float[np.ndarray, " heads"]

    @property
    def size(self) -> int:
        return self.keys.shape[1]

    @property
    def scoring(self) -> Factored:
        """Of unit tokens."""
        return Factored(self.keys, self.queries * np.append(np.full(self.size, self.size**0.5), 1))

    @property
    def positions(self) -> Positions:
        return Positions().filled(*self.queries.shape[:2]).but(angles=self.angles)

    @property
    def ranks(self) -> np.ndarray:
        return np.count_nonzero(self.keys.any(axis=1), axis=1)

    @property
    def reference_sizes(self) -> Float[np.ndarray, " heads"]:
        return yardsticks(np.linalg.norm(self.keys @ self.queries, axis=(1, 2)))


def yardsticks(sizes: np.ndarray) -> np.ndarray:
    """What errors are relative to. A uniform head is measured against the largest."""
    return np.where(sizes > 0, sizes, sizes.max() or 1.0)


def affine(q: np.ndarray) -> np.ndarray:
    """(√s·q, 1)."""
    return np.append(q * q.shape[-1] ** 0.5, np.ones((*q.shape[:-1], 1)), axis=-1)


def spread_out(rng: np.random.Generator, size: int, *shape: int) -> np.ndarray:
    """Unit vectors that come in whole orthonormal frames, and so condition a fit best."""
    count = math.prod(shape)
    frames = [geometry.rotation(rng, size) for _ in range(-(-count // size))]
    return np.concatenate(frames)[:count].reshape(*shape, size)


def with_slots(features: Float[np.ndarray, "*sets packs slots unknowns"]) -> np.ndarray:
    """One sample a row, with a free constant for each slot."""
    *sets, packs, slots, _ = features.shape
    constants = np.broadcast_to(np.eye(slots), (*sets, packs, slots, slots))
    # Tokens near q are nearly constant.
    features = features - features.mean(axis=-3, keepdims=True)
    return np.append(features, constants, axis=-1).reshape(*sets, packs * slots, -1)


def levelled_slots(packing: Packing, known: Core, distances: np.ndarray) -> int:
    """How many levelled tokens should share a query. They show better than others do."""
    sphere, most = packing.reader.sphere, min(packing.most, len(distances))
    if most <= packing.slots:
        return most

    def cost(slots: int) -> float:
        trial, count = packing._replace(distances=distances[-slots:]), _TRIAL // slots
        q, basis = spread_out(sphere.rng, known.size, count), sphere.basis[: known.size]
        levels = Levels.of(known.scoring, known.positions, q, trial.distances)
        x = levels.tokens(spread_out(sphere.rng, known.size, count, slots, 1), packing.sine)
        variance = trial.scores(x[:, :, 0] @ basis, q @ basis).variance
        needed = np.quantile(variance, NEEDED, axis=(0, 2), method="higher")
        return np.max(needed / known.reference_sizes**2) / slots

    return min(dict.fromkeys([packing.slots, math.isqrt(packing.slots * most), most]), key=cost)


def read_alike(packing: Packing, size: int, effort: float, known: Core | None) -> Reading:
    """S [heads, 1, size, size+1], for scores whose matrix is the same in every slot."""

    def fit(x: np.ndarray, logs: Logs) -> Fit:
        value, variance = (a.swapaxes(1, 2).reshape(len(x), packing.reader.heads, -1) for a in logs)
        return regress_many(with_slots(x), value, variance, np.eye(size)[None])

    reading = read_columns(packing, size, size / packing.slots + 1, fit, effort, known)
    return Reading(*(each[:, None] for each in reading))


def read_apart(packing: Packing, size: int, effort: float, known: Core | None) -> Reading:
    """S [heads, slots, size, size+1], with a matrix for each slot."""
    heads, slots = packing.reader.heads, packing.slots

    def fit(x: np.ndarray, logs: Logs) -> Fit:
        features = with_slots(x.swapaxes(1, 2).reshape(len(x) * slots, -1, 1, size))
        value, variance = (a.transpose(0, 3, 2, 1).reshape(len(features), heads, -1) for a in logs)
        found = regress_many(features, value, variance, np.eye(size)[None])
        return Fit(*(each.reshape(len(x), slots * heads, *each.shape[2:]) for each in found))

    reading = read_columns(packing, size, size + 1, fit, effort, known)
    return Reading(*(a.reshape(slots, heads, *a.shape[1:]).swapaxes(0, 1) for a in reading))


def read_columns(
    packing: Packing,
    size: int,
    fewest: float,
    fit: Callable[[np.ndarray, Logs], Fit],
    effort: float,
    known: Core | None,
) -> Reading:
    """Matrices [targets, rows, size+1] from the columns that `fit` makes of the scores of each q.

    A column needs the `fewest` packs. The effort goes equally to more packs and to more columns,
    which stand in for those at which a head is saturated. Once anything is `known` of the heads,
    the tokens are levelled.
    """
    sphere = packing.reader.sphere
    rng, basis = sphere.rng, sphere.basis[:size]
    count = sphere.plan.samples(size, effort**0.5)
    packs, spare = math.ceil(fewest * count / size), spread_out(rng, size, count - size)
    every = np.concatenate([unit(geometry.simplex(rng, size)), spare])
    sphere.view.require(len(every) * packs)
    fits = []
    for part in blocks(len(every), packs * packing.slots * sphere.view.width):
        q = every[part]
        directions = spread_out(rng, size, 1, packing.slots, packs)
        sines = np.minimum(packing.sine * rng.uniform(*_ANGLES, (len(q), packing.slots, packs)), 1)
        if known is None:
            x = tilted(q[:, None, None], directions, sines).swapaxes(1, 2)
        else:
            levels = Levels.of(known.scoring, known.positions, q, packing.distances)
            x = levels.tokens(directions, sines).swapaxes(1, 2)
        tokens = (x.reshape(-1, size) @ basis).reshape(*x.shape[:-1], -1)
        fits.append(fit(x, packing.scores(tokens, (q @ basis)[:, None])))
    columns = joined(fits)
    growth = excess(columns, axis=0)
    _require_bilinear(np.median(growth, axis=0))
    return _across(affine(every), columns.solution, columns.variance * growth + TINY)


def _across(features: np.ndarray, columns: np.ndarray, variances: np.ndarray) -> Reading:
    """Regress columns [count, targets, rows] on the features of their q."""
    weights = variances.T[:, :, None] ** -0.5
    inverse = np.linalg.pinv(weights * features)
    weighted = weights * columns.swapaxes(0, 1)
    matrices = inverse @ weighted
    misfit = np.sum((weighted - weights * features @ matrices) ** 2, axis=(1, 2))
    growth = misfit / (len(features) - features.shape[1])
    _require_bilinear(growth)
    # What is the same for all of a column, such as the rounding of its q, shows only here.
    variance = np.sum(inverse**2, axis=(1, 2)) * np.maximum(growth, 1)
    return Reading(matrices.swapaxes(1, 2), variance[:, None, None])


def _require_bilinear(growth: np.ndarray) -> None:
    """Given how many times their variance the scores of each head and slot miss by."""
    if growth.max() > MISFIT_BOUND**2:
        raise Failure(
            Status.NOT_ATTENTION,
            "The heads and their values were found, but their scores are not bilinear in the "
            f"tokens: they miss by {growth.max() ** 0.5:.2g} times their noise. Capped scores, "
            "top-k, and normalised queries and keys are outside the model.",
        )
