"""Tighter bounds on each head's errors.

The usual bound blames a whole residual, noise included, on one head. A model that is fitted to
many rough answers is far better than that. Here the noise is averaged away, and each part of each
head is looked at where little else shows. For a head that gives x the weight g in [x, q], with
u = x − q:

- An error δ in its score moves the answer by δ·g(1 − g)·u·v_h, a known direction.
- If all other heads ignore x, an error in v_h is all that is wrong with f([x, q]) − f([q]).
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import expit

from jax_extract.arithmetic import norms, rms
from jax_extract.engine.view import View
from jax_extract.model.attention import Attention
from jax_extract.recovery.check.probes import telling_sizes
from jax_extract.recovery.estimate import Estimate
from jax_extract.recovery.method import Problem
from jax_extract.recovery.significance import BULK, TINY
from jax_extract.recovery.steering import (
    NATURAL,
    derivatives,
    nudged,
    pair_scores,
    pair_steps,
    pushed,
    telling_pairs,
)

_PROBES = 16
"""For each part of each head. They give its bound to about 20%."""

_FEWEST_IN_ALL = 128
"""A small layer's error has few directions, and so scatters up to twice as much between probes."""

MARGIN = 1 + 2 / (2 * _PROBES) ** 0.5
"""Two deviations of such a bound. These are so tight that one which fell short would let a model
pass that is just over the tolerance."""

_SECOND_LOOK = 4
"""Times the repeats, for the parts that a first look leaves in doubt. It halves their noise."""

_DECIDED = 4.0
"""A score at which a head gives a token 2% of its weight, or 98%."""

_SOFT = 1.5
"""The score s at which an error in proportion to it shows most: the peak of s·g(1 − g)."""


class _Look(NamedTuple):
    """Random pairs [x, q], each of which probes the one head that is its owner."""

    view: View
    model: Attention
    X: Float[np.ndarray, "pairs 2 width"]
    owner: Bool[np.ndarray, "pairs heads"]
    repeats: int
    rng: np.random.Generator

    @property
    def heads(self) -> Bool[np.ndarray, " heads"]:
        """Those that are probed."""
        return self.owner.sum(axis=0) > 0

    def at(self, heads: Bool[np.ndarray, " heads"], repeats: float) -> "_Look":
        kept = self.owner[:, heads].any(axis=1)
        return self._replace(X=self.X[kept], owner=self.owner[kept], repeats=int(repeats))

    def mean(self, measure: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        return _averaged(measure, self.X, self.repeats, self.rng)

    def lasting(self, measure: Callable[[np.ndarray], np.ndarray], groups: int) -> np.ndarray:
        """A bound on the RMS of what averaging would leave, in each of so many groups of probes.

        Two halves of the repeats share that, and not their noise. With many outputs, their
        product shows it far under the noise of their mean.
        """
        a, b = (self._replace(repeats=self.repeats // 2).mean(measure) for _ in range(2))
        whole, noise = (np.mean(each**2, axis=1).reshape(groups, -1) / 4 for each in (a + b, a - b))
        doubt = BULK * np.std(noise, axis=1) * (2 / noise.shape[1]) ** 0.5
        less_noise = np.maximum(np.mean(whole - noise, axis=1), 0) + doubt
        return np.sqrt(np.minimum(whole.mean(axis=1), less_noise))

    def residual(self, X: np.ndarray) -> np.ndarray:
        return self.view.ask(X) - self.model(X).reshape(len(X), -1)

    def by_head(self, found: np.ndarray) -> Float[np.ndarray, " probed"]:
        """The RMS over each head's probes."""
        return np.sqrt(np.mean(found.reshape(self.heads.sum(), -1) ** 2, axis=1))


def mean_residual(
    view: View, model: Attention, X: np.ndarray, repeats: int, rng: np.random.Generator
) -> np.ndarray:
    return _averaged(lambda near: view.ask(near) - model(near), X, repeats, rng)


def queries_a_repeat(heads: int) -> int:
    """A probe takes a pair for the scores, and a pair and its last token for the values."""
    return 3 * heads * _probes(heads) + 2 * _PROBES


def head_bounds(problem: Problem, estimate: Estimate, repeats: int) -> Float[np.ndarray, " parts"]:
    """The relative error of each head's scores, of its values, and of the linear part, if that
    alone is to blame. It takes two `repeats` or more."""
    model, rng, view = estimate.model, problem.rng, problem.view.but(readout=None)
    sizes, values, largest = estimate.yardsticks
    owner = np.eye(model.heads, dtype=bool).repeat(_probes(model.heads), axis=0)
    size = min(_token_size(model, problem.survey.scale), view.domain.room)
    X = size * NATURAL(rng.standard_normal((len(owner), 2, model.width)))
    look = _Look(view, model, X, owner, repeats, rng)
    of_values, of_scores = _value_errors(look) / values, _steered_errors(look, sizes) / sizes
    of_linear, most = _linear_error(look) / largest, problem.tolerance / MARGIN
    weak, rough = of_values > most, of_scores > most
    cost = _probes(model.heads) * (2 * weak.sum() + rough.sum())
    if cost and (more := min(_SECOND_LOOK * repeats, view.remaining / cost)) >= repeats + 2:
        if weak.any():
            of_values[weak] = _value_errors(look.at(weak, more)) / values[weak]
        if rough.any():
            of_scores[rough] = _steered_errors(look.at(rough, more), sizes[rough]) / sizes[rough]
    if model.outputs and of_scores.max() > most:
        fewer = look._replace(repeats=int(min(repeats, view.remaining / (2 * len(X)))))
        of_scores = np.minimum(of_scores, _score_errors(fewer) / sizes if fewer.repeats else np.inf)
    return MARGIN * np.concatenate([of_scores, of_values, of_linear])


def _token_size(model: Attention, scale: float) -> float:
    """Noise can make the survey's scale too small, and the model then knows better."""
    if model.norm:
        return scale
    return max(scale, float(telling_sizes(model, scale).prod(axis=1).min(initial=1)) ** 0.5)


def _probes(heads: int) -> int:
    return max(_PROBES, _FEWEST_IN_ALL // max(heads, 1))


def _averaged(
    measure: Callable[[np.ndarray], np.ndarray],
    X: np.ndarray,
    repeats: int,
    rng: np.random.Generator,
) -> np.ndarray:
    return np.mean([measure(nudged(X, rng)) for _ in range(repeats)], axis=0)


def _score_errors(look: _Look) -> Float[np.ndarray, " heads"]:
    """Each pair is moved to either side of its head's score of 0, and the other heads are let be.

    The mean of the two errors misses any that grows with the score, as when W is too large by a
    factor. Their difference shows that, and is stretched to the scores of random pairs.
    """
    model, owner = look.model, look.owner
    natural = look.by_head(pair_scores(model, look.X)[owner])
    reach = np.minimum(natural, _SOFT)

    def measure(wanted: np.ndarray, X: np.ndarray) -> np.ndarray:
        X = pushed(model, X, wanted, owner)
        scores, along = derivatives(model, X, owner.argmax(axis=1))
        error = np.vecdot(look.residual(X), along) / (np.vecdot(along, along) + TINY)
        return np.stack([scores, error])

    above, below = (look.mean(functools.partial(measure, side)) for side in (reach, -reach))
    span, rise = map(look.by_head, above - below)
    # Scores that can hardly be moved are all bias, and vary no more between random pairs.
    stretched = rise * natural / np.maximum(span, reach + TINY)
    # The error may lie in W or in w: whichever shows less.
    last = np.minimum(np.mean(model.normalised(look.X)[:, 1:] ** 2, axis=2), 1)
    felt = look.by_head(pair_steps(model, look.X) * last**0.5)
    return np.hypot(look.by_head(above[1] + below[1]) / 2, stretched) / felt


def _steered_errors(look: _Look, sizes: np.ndarray) -> Float[np.ndarray, " heads"]:
    """On pairs that lie along the owner's values, so that even one number shows little else.

    The whole residual is blamed on a random error in its scores. One that grows with them shows
    less on a sharp head, and is regressed on its own.
    """
    model, owners = look.model, look.owner.argmax(axis=1)
    X, wanted, _, random = telling_pairs(model, rms(look.X), owners, look.rng)
    wanted = np.clip(wanted, -_SOFT, _SOFT)[:, None]

    def measure(X: np.ndarray) -> np.ndarray:
        X = pushed(model, X, wanted, look.owner)  # A nudge is enough to saturate a sharp head.
        scores, along = derivatives(model, X, owners)
        pulls, last = norms(along) + TINY, np.mean(model.normalised(X)[:, 1] ** 2, axis=1)
        steps = np.sqrt(np.mean(pair_steps(model, X) ** 2, axis=1) * np.minimum(last, 1))
        return np.stack([np.vecdot(look.residual(X), along) / pulls, pulls * steps, pulls * scores])

    residuals, felt, stretched = look._replace(X=X).mean(measure)
    r, s = (each.reshape(len(sizes), -1) for each in (residuals, stretched))
    weights = s / (np.sum(s**2, axis=1, keepdims=True) + TINY)
    factors = np.vecdot(weights, r)
    factors = abs(factors) + BULK * norms(weights * (r - factors[:, None] * s))
    return np.maximum(
        look.by_head(residuals) / (look.by_head(felt * random) + TINY), factors * sizes
    )


def _value_errors(look: _Look) -> Float[np.ndarray, " heads"]:
    model, owner = look.model, look.owner

    def alone(X: np.ndarray) -> np.ndarray:
        return pushed(model, X, np.where(owner, _DECIDED, -_DECIDED), np.ones_like(owner))

    errors = look.lasting(
        lambda X: look.residual(alone(X)) - look.residual(X[:, 1:]), look.heads.sum()
    )
    X = alone(look.X)
    felt = look.by_head(expit(pair_scores(model, X)[owner])[:, None] * pair_steps(model, X))
    return errors / (felt + TINY)


def _linear_error(look: _Look) -> Float[np.ndarray, " 1"]:
    """Of skip and offset. Behind a norm, the check's own probes must bound it, and ε with it."""
    if look.model.norm:
        return np.full(1, np.inf)
    single = look._replace(X=look.X[: 2 * _PROBES, 1:])
    return single.lasting(look.residual, 1) / min(rms(single.X), 1)
