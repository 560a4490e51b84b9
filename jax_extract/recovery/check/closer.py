"""Tighter bounds on each head's errors, from vector answers.

The usual bound blames a whole residual, noise included, on one head. A model from rough vector
answers is far better than that. Here the noise is averaged away, and each part of each head is
looked at where little else shows. For a head that gives x the weight g in [x, q], with u = x − q:

- An error δ in its score moves the answer by δ·g(1 − g)·u·v_h, a known direction.
- If all other heads ignore x, an error in v_h is all that is wrong with f([x, q]) − f([q]).
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import expit

from jax_extract.arithmetic import rms
from jax_extract.engine.view import View
from jax_extract.model import formula
from jax_extract.model.attention import Attention
from jax_extract.model.formula import Factored
from jax_extract.model.norm import Norm
from jax_extract.model.positions import turned
from jax_extract.recovery.estimate import Estimate
from jax_extract.recovery.method import Problem
from jax_extract.recovery.significance import TINY

_PROBES = 16
"""For each part of each head. They give its bound to about 20%."""

_FEWEST_IN_ALL = 128
"""A small layer's error has few directions, and so scatters up to twice as much between probes."""

MARGIN = 1 + 2 / (2 * _PROBES) ** 0.5
"""Two deviations of such a bound. These are so tight that one which fell short would let a model
pass that is just over the tolerance."""

_NUDGE = 0.05
"""The share by which entries are moved to change their rounding: several steps of bfloat16."""

_DECIDED = 4.0
"""A score at which a head gives a token 2% of its weight, or 98%."""

_SOFT = 1.5
"""The score s at which an error in proportion to it shows most: the peak of s·g(1 − g)."""

_NATURAL = Norm("rms", 0.0)
"""Gives a token entries of RMS 1. It needs no ε, since no probe is small."""

_PUSHES = 4
"""Newton steps towards the wanted scores. Each is undone a little by the return to natural size."""


class _Look(NamedTuple):
    """Random pairs [x, q], each of which probes the one head that is its owner."""

    view: View
    model: Attention
    X: Float[np.ndarray, "pairs 2 width"]
    owner: Bool[np.ndarray, "pairs heads"]
    repeats: int
    rng: np.random.Generator

    def mean(self, measure: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        return _averaged(measure, self.X, self.repeats, self.rng)

    def residual(self, X: np.ndarray) -> np.ndarray:
        return self.view.ask(X) - self.model(X)

    def by_head(self, found: np.ndarray) -> Float[np.ndarray, " heads"]:
        """The RMS over each head's probes."""
        return np.sqrt(np.mean(found.reshape(self.model.heads, -1) ** 2, axis=1))


def mean_residual(
    view: View, model: Attention, X: np.ndarray, repeats: int, rng: np.random.Generator
) -> np.ndarray:
    return _averaged(lambda near: view.ask(near) - model(near), X, repeats, rng)


def queries_a_repeat(heads: int) -> int:
    """A probe takes two pairs for the scores, and a pair and its last token for the values."""
    return 4 * heads * _probes(heads)


def head_bounds(problem: Problem, estimate: Estimate, repeats: int) -> Float[np.ndarray, " parts"]:
    """The relative error of each head's scores, and then of its values, if it alone is to blame."""
    model, rng, view = estimate.model, problem.rng, problem.view.but(readout=None)
    sizes, values, _ = estimate.yardsticks
    owner = np.eye(model.heads, dtype=bool).repeat(_probes(model.heads), axis=0)
    size = min(problem.survey.scale, view.domain.room)
    X = size * _NATURAL(rng.standard_normal((len(owner), 2, model.width)))
    look = _Look(view, model, X, owner, repeats, rng)
    return MARGIN * np.concatenate([_score_errors(look) / sizes, _value_errors(look) / values])


def _probes(heads: int) -> int:
    return max(_PROBES, _FEWEST_IN_ALL // max(heads, 1))


def _averaged(
    measure: Callable[[np.ndarray], np.ndarray],
    X: np.ndarray,
    repeats: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Over sequences close to X. Rounding and noise differ between those, and errors do not."""
    return np.mean([measure(X * rng.uniform(1 - _NUDGE, 1, X.shape)) for _ in range(repeats)], 0)


def _score_errors(look: _Look) -> Float[np.ndarray, " heads"]:
    """Each pair is moved to either side of its head's score of 0, and the other heads are let be.

    The mean of the two errors misses any that grows with the score, as when W is too large by a
    factor. Their difference shows that, and is stretched to the scores of random pairs.
    """
    model, owner = look.model, look.owner
    natural = look.by_head(_scores(model, look.X)[owner])
    reach = np.minimum(natural, _SOFT)

    def measure(wanted: np.ndarray, X: np.ndarray) -> np.ndarray:
        scores = _scores(model, X := _pushed(model, X, wanted, owner))[owner]
        steps = _steps(model, X) * (expit(scores) * expit(-scores))[:, None]
        along = (steps.reshape(model.heads, -1, model.width) @ model.v).reshape(len(X), -1)
        error = np.vecdot(look.residual(X), along) / (np.vecdot(along, along) + TINY)
        return np.stack([scores, error])

    above, below = (look.mean(functools.partial(measure, side)) for side in (reach, -reach))
    span, rise = map(look.by_head, above - below)
    # Scores that can hardly be moved are all bias, and vary no more between random pairs.
    stretched = rise * natural / np.maximum(span, reach + TINY)
    # The error may lie in W or in w: whichever shows less.
    last = np.minimum(np.mean(model.normalised(look.X)[:, 1:] ** 2, axis=2), 1)
    felt = look.by_head(_steps(model, look.X) * last**0.5)
    return np.hypot(look.by_head(above[1] + below[1]) / 2, stretched) / felt


def _value_errors(look: _Look) -> Float[np.ndarray, " heads"]:
    model, owner = look.model, look.owner

    def alone(X: np.ndarray) -> np.ndarray:
        return _pushed(model, X, np.where(owner, _DECIDED, -_DECIDED), np.ones_like(owner))

    errors = look.mean(lambda X: look.residual(alone(X)) - look.residual(X[:, 1:]))
    X = alone(look.X)
    felt = look.by_head(expit(_scores(model, X)[owner])[:, None] * _steps(model, X))
    return look.by_head(errors) / (felt + TINY)


def _steps(model: Attention, X: np.ndarray) -> Float[np.ndarray, "pairs width"]:
    return -np.diff(model.normalised(X), axis=1)[:, 0]


def _scores(model: Attention, X: np.ndarray) -> Float[np.ndarray, "pairs heads"]:
    return formula.scores(model.parameters.scoring, model.normalised(X), model.positions)[..., 0]


def _pushed(model: Attention, X: np.ndarray, wanted: np.ndarray, which: np.ndarray) -> np.ndarray:
    """The pairs, with x turned until the marked heads score it about as wanted."""
    (keys, queries), positions, size = model.parameters.scoring, model.positions, rms(X)
    for _ in range(_PUSHES):
        seen = model.normalised(X)
        z = formula.score_vectors(Factored(None, queries), seen[:, 1])
        z = (turned(z, positions.angles) if positions else z).swapaxes(0, 1)
        b = (z if keys is None else z @ keys.swapaxes(1, 2)).swapaxes(0, 1) * rms(seen) / size
        b, lacking = b * which[..., None], wanted - _scores(model, X)
        # A head that needs a step longer than a token must not use up the others'.
        damping = np.eye(model.heads) * (1 + lacking[..., None] ** 2) / (size**2 * model.width)
        pull = np.linalg.solve(b @ b.swapaxes(1, 2) + damping, lacking[..., None])
        X = np.stack([size * _NATURAL(X[:, 0] + (pull * b).sum(axis=1)), X[:, 1]], axis=1)
    return X
