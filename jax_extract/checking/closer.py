"""Tighter bounds on each head's errors.

The usual bound blames a whole residual, noise included, on one head. A model that is fitted to
many rough answers is far better than that. Here the noise is averaged away, and each part of each
head is looked at where little else shows. For a head that gives x the weight g in [x, q], with
u = x − q:

- An error δ in its score moves the answer by δ·g(1 − g)·u·v_h, a known direction.
- If all other heads ignore x, an error in v_h is all that is wrong with f([x, q]) − f([q]).
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float
from scipy.special import expit

from jax_extract.checking.probes import informative_sizes
from jax_extract.checking.steering import (
    NATURAL,
    Telling,
    derivatives,
    nudged,
    pair_scores,
    pair_steps,
    pushed,
    telling_pairs,
)
from jax_extract.checking.tally import MARGIN, Tally
from jax_extract.engine.view import View
from jax_extract.model import formula
from jax_extract.model.attention import Attention
from jax_extract.model.estimate import Estimate
from jax_extract.numerics.arithmetic import joined, norms, rms
from jax_extract.numerics.significance import TINY
from jax_extract.survey.problem import Problem

_PROBES = 16
"""For each part of each head, at first. They give its bound to about 20%."""

_FEWEST_IN_ALL = 128
"""A small layer's error has few directions, and so scatters up to twice as much between probes."""

MOST_REPEATS = 36
"""They cut the noise to a sixth, at a tenth of what recovery from such rough answers costs."""

_IN_DOUBT = 8
"""A part in doubt gets up to this many times the queries of the longest first look."""

_DRAWN = 2
"""Pairs for each that is asked, if an answer is one number. The smaller half of normal draws
has a seventh of their mean square. A vector's size varies too little to choose by."""

_DECIDED = 4.0
"""A score at which a head gives a token 2% of its weight, or 98%."""

_SOFT = 1.5
"""The score s at which an error in proportion to it shows most: the peak of s·g(1 − g)."""


class _Part(NamedTuple):
    """One head's scores or values, or the linear part. Errors are relative to `yardstick`."""

    view: View
    model: Attention
    rng: np.random.Generator
    token_size: float
    yardstick: float
    head: int = 0

    def pairs(self, count: int) -> Float[np.ndarray, "count 2 width"]:
        return self.token_size * NATURAL(self.rng.standard_normal((count, 2, self.model.width)))

    @property
    def owner(self) -> np.ndarray:
        return np.arange(self.model.heads)[None] == self.head

    def copies(self, X: np.ndarray, repeats: int) -> np.ndarray:
        return nudged(np.tile(X, (repeats, 1, 1)), self.rng)

    def residual(self, X: np.ndarray) -> Float[np.ndarray, "count outputs"]:
        return _residual(self.view, self.model, X).reshape(len(X), -1)


_Probing: TypeAlias = Callable[[_Part, int, int], Tally]
"""Draws so many probes of a part, and asks each so many times."""


def mean_residual(
    view: View, model: Attention, X: np.ndarray, repeats: int, rng: np.random.Generator
) -> np.ndarray:
    return np.mean([_residual(view, model, nudged(X, rng)) for _ in range(repeats)], axis=0)


def queries_a_repeat(heads: int) -> int:
    """A probe takes a pair for the scores, and a pair and its last token for the values."""
    return (3 * heads + 1) * _probes(heads)


def head_bounds(problem: Problem, estimate: Estimate, repeats: int) -> Float[np.ndarray, " parts"]:
    """The relative error of each head's scores, of its values, and of the linear part, if that
    alone is to blame. It takes two `repeats` or more."""
    model, view = estimate.model, problem.view.but(readout=None)
    sizes, values, largest = estimate.reference_sizes
    size = min(_token_size(model, problem.survey.scale), view.domain.room)
    linear, count = _Part(view, model, problem.rng, size, largest), _probes(model.heads)
    parts: list[tuple[_Probing, _Part]] = [
        (probing, linear._replace(yardstick=yardstick, head=head))
        for probing, yardsticks in ((_of_scores, sizes), (_of_values, values))
        for head, yardstick in enumerate(yardsticks)
    ]
    # Behind a norm, the check's own probes must bound the linear part, and ε with it.
    parts += [] if model.norm else [(_of_linear, linear)]
    bounds = _settled(problem, parts, count, repeats)
    for head in np.flatnonzero(bounds[: model.heads] > problem.tolerance) if model.outputs else ():
        if fewer := int(min(repeats, view.remaining / (2 * count))):
            bounds[head] = min(bounds[head], MARGIN * _beside_zero(parts[head][1], count, fewer))
    return np.append(bounds, np.inf) if model.norm else bounds


def _settled(
    problem: Problem, parts: list[tuple[_Probing, _Part]], count: int, repeats: int
) -> Float[np.ndarray, " parts"]:
    """Parts that may yet prove to be within the tolerance get more probes, the worst first."""
    tallies = [probing(part, count, repeats) for probing, part in parts]
    tolerance, limit = problem.tolerance, _IN_DOUBT * MOST_REPEATS * count
    while doubtful := [
        k
        for k, each in enumerate(tallies)
        if each.least(count) < tolerance < each.most(count)
        and each.copies.sum() + 2 * count <= limit
    ]:
        k = max(doubtful, key=lambda k: tallies[k].most(count))
        spent, (probing, part) = tallies[k].copies.sum(), parts[k]
        affordable = problem.view.remaining / (2 if probing is _of_values else 1)
        if (more := min(spent / 2 + count, limit - spent, affordable)) < 2 * count:
            break
        copies = int(np.clip(tallies[k].best_copies(tolerance), 2, more / count))
        tallies[k] = joined([tallies[k], probing(part, int(more / copies), copies)])
    return np.array([each.most(count) for each in tallies])


def _token_size(model: Attention, scale: float) -> float:
    """Noise can make the survey's scale too small, and the model then knows better."""
    if model.norm:
        return scale
    return max(scale, float(informative_sizes(model, scale).prod(axis=1).min(initial=1)) ** 0.5)


def _probes(heads: int) -> int:
    return max(_PROBES, _FEWEST_IN_ALL // max(heads, 1))


def _residual(view: View, model: Attention, X: np.ndarray) -> np.ndarray:
    """Tokens are rounded first, where they stay legal, so that their rounding is not noise."""
    units = 1.0 if view.units is None else view.units
    rounded = (X * units).astype(view.box.dtype).astype(float) / units
    X = rounded if norms(rounded.reshape(-1, view.width)).max() <= view.domain.radius else X
    answers = view.ask(X)
    return answers - model(X).reshape(answers.shape)


def _of_scores(part: _Part, count: int, repeats: int) -> Tally:
    """On pairs that lie along the head's values, so that even one number shows little else.

    The whole residual is blamed on a random error in its scores. One that grows with them shows
    less on a sharp head, and is regressed on its own.
    """
    model, owners = part.model, np.full(count * repeats, part.head)
    X, wanted, _, random = _quiet_pairs(part, count)
    wanted = np.tile(np.clip(wanted, -_SOFT, _SOFT), repeats)[:, None]
    # A nudge is enough to saturate a sharp head.
    X = pushed(model, part.copies(X, repeats), wanted, part.owner)
    scores, along = derivatives(model, X, owners)
    pulls, last = norms(along) + TINY, np.mean(model.normalised(X)[:, 1] ** 2, axis=1)
    steps = np.sqrt(np.mean(pair_steps(model, X) ** 2, axis=1) * np.minimum(last, 1))
    residuals = np.vecdot(part.residual(X), along) / pulls
    own = _own_scores(part, X)
    moves = pulls * np.array([steps, scores, (own + scores) ** 3 - own**3])
    felt, *growth = moves.reshape(3, repeats, count).mean(axis=1)
    return Tally.of(residuals.reshape(repeats, count, 1), felt * random * part.yardstick, *growth)


def _own_scores(part: _Part, X: np.ndarray) -> Float[np.ndarray, " pairs"]:
    """What each last token scores for itself, as far as the model knows."""
    q, scoring = part.model.normalised(X)[:, 1], part.model.of_heads([part.head]).score_factors
    return np.vecdot(formula.score_vectors(scoring, q)[:, 0], q)


def _quiet_pairs(part: _Part, count: int) -> Telling:
    """Relative noise is least in small answers. So is the error of a bias in 16 bits, which no
    nudge averages away, since it is rounded alike in all sums of one size."""
    drawn = count * (1 if part.model.outputs else _DRAWN)
    pairs = telling_pairs(part.model, part.token_size, np.full(drawn, part.head), part.rng)
    kept = np.argsort(norms(part.model(pairs.X).reshape(drawn, -1)))[:count]
    return Telling(*(each[kept] for each in pairs))


def _of_values(part: _Part, count: int, repeats: int) -> Tally:
    model, X = part.model, part.copies(part.pairs(count), repeats)
    X = pushed(model, X, np.where(part.owner, _DECIDED, -_DECIDED), np.ones_like(part.owner))
    residuals = part.residual(X) - part.residual(X[:, 1:])
    steps = np.sqrt(np.mean(pair_steps(model, X) ** 2, axis=1))
    felt = (expit(pair_scores(model, X)[:, part.head]) * steps).reshape(repeats, count).mean(axis=0)
    return Tally.of(residuals.reshape(repeats, count, -1), felt * part.yardstick)


def _of_linear(part: _Part, count: int, repeats: int) -> Tally:
    """Of skip and offset, from single tokens."""
    X = part.copies(part.pairs(count)[:, 1:], repeats)
    return Tally.of(part.residual(X).reshape(repeats, count, -1), min(rms(X), 1) * part.yardstick)


def _beside_zero(part: _Part, count: int, repeats: int) -> float:
    """A head's scores again, from pairs that are moved to either side of its score of 0.

    The mean of the two errors misses any that grows with the score, as when W is too large by a
    factor. Their difference shows that, and is stretched to the scores of random pairs.
    """
    model, pairs = part.model, part.pairs(count)
    natural = rms(pair_scores(model, pairs)[:, part.head])
    reach = min(natural, _SOFT)

    def measure(wanted: float) -> Float[np.ndarray, "2 count"]:
        X = pushed(model, part.copies(pairs, repeats), np.array(wanted), part.owner)
        scores, along = derivatives(model, X, np.full(len(X), part.head))
        error = np.vecdot(part.residual(X), along) / (np.vecdot(along, along) + TINY)
        return np.reshape([scores, error], (2, repeats, count)).mean(axis=1)

    above, below = measure(reach), measure(-reach)
    span, rise = map(rms, above - below)
    # Scores that can hardly be moved are all bias, and vary no more between random pairs.
    stretched = rise * natural / max(span, reach + TINY)
    # The error may lie in W or in w: whichever shows less.
    last = np.minimum(np.mean(model.normalised(pairs)[:, 1:] ** 2, axis=2), 1)
    felt = rms(pair_steps(model, pairs) * last**0.5) * part.yardstick
    return np.hypot(rms(above[1] + below[1]) / 2, stretched) / felt
