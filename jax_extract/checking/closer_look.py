"""Tighter bounds on each part's error, for a model that is far better than any one answer.

The usual bound blames a whole residual, noise included, on one part. Here close copies of each
probe average the noise away, and each part is looked at where little else shows. For a head that
gives x the weight g in the pair [x, q], with u = x − q:

- An error δ in its score moves the answer by δ·g(1 − g)·u·v_h, which is a known direction.
- If all other heads ignore x, an error in v_h is all that is wrong with f([x, q]) − f([q]).
"""

from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.special import expit

from jax_extract.checking import steering
from jax_extract.checking.bounds import PartResiduals
from jax_extract.checking.comparison import residuals_of
from jax_extract.checking.probes import SOFT, informative_sizes
from jax_extract.model import formula
from jax_extract.model.estimate import Estimate
from jax_extract.numerics.arithmetic import joined, norms, rms, row_rms
from jax_extract.numerics.significance import TINY, Z_USUAL
from jax_extract.survey.problem import Problem

# Steered probes favour some directions. In layers of width 4 to 16, the least favoured of random
# errors showed at about 0.7 of their size. This is also two deviations of the RMS of 16 probes.
MARGIN = 1.35

MOST_REPEATS = 36  # They cut the noise to a sixth, at a tenth of what such a recovery costs.
_PROBES = 16  # For each part, at first. They give its bound to about 20%.
_FEWEST_IN_ALL = 128  # A small layer's error has few directions, and scatters up to twice as much.
_MOST_FIRST_LOOKS = 8  # An undecided part gets up to so many times the longest first look.
_SECOND_LOOK = 3  # With so many times more probes, the scatter of a first look is halved.
_DECIDED = 4.0  # The score at which a head gives a token 98% of its weight.


def queries_a_repeat(heads: int) -> int:
    """Returns the cost of asking each first probe once. Those of values take two queries."""
    return (3 * heads + 1) * _first_count(heads)


def part_bounds(problem: Problem, estimate: Estimate, repeats: int) -> Float[np.ndarray, " parts"]:
    """Returns bounds on the errors of each head's scores, each head's values, and the linear part.

    Args:
        repeats: How often each probe is asked at first. It is two or more.
    """
    model = estimate.model
    asker = _PartProbes(problem, estimate)
    kinds = asker.of_scores, asker.of_values
    parts = [partial(kind, head) for kind in kinds for head in range(model.heads)]
    count = _first_count(model.heads)
    if model.norm:  # Then the usual probes must bound the linear part, and ε with it.
        bounds = np.append(_refined_bounds(problem, parts, count, repeats), np.inf)
    else:
        bounds = _refined_bounds(problem, [*parts, asker.of_linear_part], count, repeats)
    for head in np.flatnonzero(bounds[: model.heads] > problem.tolerance).tolist():
        if model.outputs:
            ask = partial(asker.of_scores_in_vectors, head)
            bounds[head] = min(bounds[head], _bound_from_vectors(problem, ask, count, repeats))
    return bounds


def _bound_from_vectors(problem: Problem, ask: Any, count: int, repeats: int) -> float:
    """Returns the bound on one head's scores. If it may yet pass, more probes join the first."""
    looks: list[PartResiduals] = []
    for probes in (count, _SECOND_LOOK * count):
        affordable = int(min(repeats, problem.view.remaining / (2 * probes)))
        if not affordable:
            break
        looks.append(ask(probes, affordable))
        if not looks[0].error(deviations=-2) < problem.tolerance / MARGIN < looks[0].error():
            break
    return MARGIN * joined(looks).error() if looks else np.inf


def _first_count(heads: int) -> int:
    return max(_PROBES, _FEWEST_IN_ALL // max(heads, 1))


def _refined_bounds(problem: Problem, parts: list[Any], count: int, repeats: int) -> np.ndarray:
    """Returns each part's bound. Those that may yet pass get more probes, the worst first.

    Args:
        parts: For each part, a function that asks `count` probes `repeats` times each.
    """
    tolerance, limit = problem.tolerance, _MOST_FIRST_LOOKS * MOST_REPEATS * count
    found = [ask(count, repeats) for ask in parts]

    def bound(k: int) -> float:
        return found[k].bound(Z_USUAL, MARGIN, count)

    def is_undecided(k: int) -> bool:
        low = found[k].error(deviations=-2)
        lowest_bound = MARGIN * max(low, Z_USUAL * found[k].least_factor(low, count))
        return lowest_bound < tolerance < bound(k) and found[k].copies.sum() + 2 * count <= limit

    while undecided := list(filter(is_undecided, range(len(parts)))):
        k = max(undecided, key=bound)
        spent = found[k].copies.sum()
        more = min(spent / 2 + count, limit - spent, problem.view.remaining / 2)
        if more < 2 * count:
            break
        # A bound is tightest if each probe's noise is averaged down to the error that can pass.
        wanted = (MARGIN * found[k].noise_as_error() / tolerance) ** 2
        copies = int(np.clip(wanted, 2, more / count))
        found[k] = joined([found[k], parts[k](int(more / copies), copies)])
    return np.array([bound(k) for k in range(len(parts))])


class _PartProbes:
    """Each method draws `count` probes of one part, and asks `repeats` close copies of each."""

    def __init__(self, problem: Problem, estimate: Estimate) -> None:
        self._model = model = estimate.model
        self._view = problem.view.but(readout=None)
        self._rng = problem.rng
        self._score_sizes, self._value_sizes, self._linear_size = estimate.reference_sizes
        size = problem.survey.scale
        if not model.norm:  # Noise can make the survey's scale too small. The model knows better.
            size = max(size, informative_sizes(model, size).prod(axis=1).min(initial=1) ** 0.5)
        self._size = min(size, self._view.domain.room)

    def of_scores(self, head: int, count: int, repeats: int) -> PartResiduals:
        """Asks pairs that lie along the head's values, where even one number shows little else."""
        model = self._model
        # Relative noise is least in small answers, and so is the rounding of a bias in 16 bits,
        # which no copy averages away. A vector's size varies too little to choose by.
        drawn = count if model.outputs else 2 * count
        pairs = steering.steered_pairs(model, self._size, np.full(drawn, head), self._rng)
        quiet = np.argsort(norms(model(pairs.X)))[:count]
        wanted = np.tile(np.clip(pairs.scores[quiet], -SOFT, SOFT), repeats)[:, None]
        X, scores, slopes, residuals = self._at_scores(head, pairs.X[quiet], repeats, wanted)

        q = model.normalised(X[:, 1])
        own = np.vecdot(formula.score_vectors(model.of_heads([head]).score_factors, q)[:, 0], q)
        changes = [self._score_steps(X), scores, (own + scores) ** 3 - own**3]
        random, factor, cubes = (slopes * changes).reshape(3, repeats, count).mean(axis=1)
        sensitivity = random * pairs.random[quiet] * self._score_sizes[head]
        return PartResiduals.of(residuals.reshape(repeats, count, 1), sensitivity, factor, cubes)

    def of_scores_in_vectors(self, head: int, count: int, repeats: int) -> PartResiduals:
        """Reads the error of a score itself from vector answers, which tell the heads apart.

        Random pairs are moved to either side of a score of 0. The mean of the two errors misses any
        that grows with the score. Their difference shows that, and is scaled up to usual scores.
        """
        pairs = self._random(count)
        usual = rms(steering.pair_scores(self._model, pairs)[:, head])
        soft = min(usual, SOFT)

        def scores_and_errors(wanted: float) -> Float[np.ndarray, "2 count"]:
            _, scores, slopes, residuals = self._at_scores(head, pairs, repeats, wanted)
            return np.reshape([scores, residuals / slopes], (2, repeats, count)).mean(axis=1)

        above, below = scores_and_errors(soft), scores_and_errors(-soft)
        span, rise = above - below
        # Scores that can hardly be moved are all bias, and vary no more between random pairs.
        errors = np.hypot((above[1] + below[1]) / 2, rise * usual / max(rms(span), soft + TINY))
        sensitivity = self._score_steps(pairs) * self._score_sizes[head]
        return PartResiduals.of(errors[None, :, None], sensitivity)

    def of_values(self, head: int, count: int, repeats: int) -> PartResiduals:
        """Asks pairs whose first token only this head attends to, and their last tokens alone."""
        model, view = self._model, self._view
        wanted = np.where(np.arange(model.heads) == head, _DECIDED, -_DECIDED)
        X = steering.with_scores(model, self._copies(self._random(count), repeats), wanted)
        residuals = residuals_of(view, model, X) - residuals_of(view, model, X[:, 1:])
        steps = row_rms(steering.pair_steps(model, X))
        moves = expit(steering.pair_scores(model, X)[:, head]) * steps * self._value_sizes[head]
        sensitivity = moves.reshape(repeats, count).mean(axis=0)
        return PartResiduals.of(residuals.reshape(repeats, count, -1), sensitivity)

    def of_linear_part(self, count: int, repeats: int) -> PartResiduals:
        """Asks single tokens, which show skip and offset."""
        X = self._copies(self._random(count)[:, 1:], repeats)
        residuals = residuals_of(self._view, self._model, X).reshape(repeats, count, -1)
        return PartResiduals.of(residuals, min(rms(X), 1) * self._linear_size)

    def _at_scores(self, head: int, pairs: np.ndarray, repeats: int, wanted: Any) -> tuple:
        """Asks close copies of pairs, steered again since a nudge can saturate a sharp head.

        Returns:
            The copies, the head's scores, the size of each answer's derivative in that score, and
            each residual along that derivative.
        """
        model = self._model
        X = self._copies(pairs, repeats)
        X = steering.with_scores(model, X, wanted, which=np.arange(model.heads) == head)
        scores, along = steering.derivatives(model, X, np.full(len(X), head))
        slopes = np.sqrt(np.vecdot(along, along) + TINY)
        return X, scores, slopes, np.vecdot(residuals_of(self._view, model, X), along) / slopes

    def _random(self, count: int) -> Float[np.ndarray, "count 2 width"]:
        directions = self._rng.standard_normal((count, 2, self._view.width))
        return self._size * steering.NATURAL(directions)

    def _copies(self, X: np.ndarray, repeats: int) -> np.ndarray:
        return steering.nudged(np.tile(X, (repeats, 1, 1)), self._rng)

    def _score_steps(self, X: np.ndarray) -> Float[np.ndarray, " pairs"]:
        """Returns how far an error of norm 1 moves a score, in W or in w, whichever shows less."""
        last = np.minimum(row_rms(self._model.normalised(X[:, 1])), 1)
        return row_rms(steering.pair_steps(self._model, X)) * last
