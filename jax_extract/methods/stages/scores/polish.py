"""The polish: as many steered tokens as the goal needs, and a fit of all factors to their scores.

Each round sizes its request from the posterior and from a small trial. A fresh trial then tests the
fit, so the error that is claimed is one that was seen.
"""

import bisect
import math

import numpy as np
from scipy.special import logsumexp

from jax_extract.methods.stages.design import Design
from jax_extract.methods.stages.effort import MOST_EFFORT, NEAR_ENOUGH, goal_for, within_allowance
from jax_extract.methods.stages.factors import Scores
from jax_extract.methods.stages.scores.posterior import TOKENS_A_BATCH, Batch, Posterior
from jax_extract.methods.stages.steering import Target, variety
from jax_extract.methods.stages.weights import places_at
from jax_extract.numerics.significance import NOISE_MARGIN

_TRIAL_SCORES = 512  # They show the noise of a design, or the error that a round left, to 5%.
_ROUNDS = 8  # Enough to go from the roughest start to the rounding of float64.
_MOST_GAIN = 30  # A round divides the error by no more, so that scores stay nearly linear in it.
_MOST_SCORES = 2  # For each unknown, in a round that noise does not limit.
_MOST_BYTES = 2**30  # Of one round's tokens. Smaller rounds forget more, and need more queries.
_MARGIN = 1.15  # A descent that stops early needs so many times the queries of an exact fit.
_COUNTS = range(2**31)  # More queries than any run could ask.


def polish(design: Design, scores: Scores, floors: np.ndarray, rounds: int = _ROUNDS) -> Scores:
    """Returns better scores. `floors` are the errors that no polish removes, and act as noise."""
    sphere = design.sphere
    design = design.with_reader(rounding=np.hypot(design.reader.rounding, floors))
    trials = _trials(design, scores)
    known = Posterior.of(scores, design.distances)
    known = known.with_errors(known.errors * known.excess(trials[design.most_tokens]) ** 0.5)

    # The goal follows from the least error that all the allowed queries could reach.
    allowed = min(MOST_EFFORT * known.unknowns.max() / 2, sphere.affordable)
    at_best = (known.plus(allowed * _of_a_query(known, t, floors)) for t in trials.values())
    least = min(np.max(np.hypot(each.errors, floors) / scores.sizes) for each in at_best)
    goal = goal_for(sphere, least, stages=1) * scores.sizes
    wanted = np.sqrt(np.maximum(goal**2 - floors**2, floors**2))
    excess = np.ones(1)  # The factor by which the last trial's variance exceeded that expected.
    for _ in range(rounds):
        error = max(np.hypot(known.errors, floors) / scores.sizes)
        allowed = within_allowance(sphere, allowed, error)
        if np.all(known.errors <= NEAR_ENOUGH * wanted) or allowed < _TRIAL_SCORES:
            break
        aims = np.clip(wanted, known.errors / _MOST_GAIN, known.errors)
        count, tokens = min((_needed(known, trials[t], aims, excess), t) for t in trials)
        if np.all(_noise(trials[tokens]) < aims):
            # The model then limits what a trial shows, and the next round will have a better one.
            count = min(count, _MOST_SCORES * known.unknowns.max() // (tokens - 1))
        count = int(min(count, allowed))
        parts = math.ceil(count * trials[tokens][0].x[0].nbytes / _MOST_BYTES)
        count = math.ceil(count / parts)
        allowed -= count

        before = known
        hoped = _updated(before, trials[tokens] + _ask(design, before.scores, tokens, count), aims)
        trials[tokens] = _ask(design, hoped.scores, tokens)
        excess = hoped.excess(trials[tokens])
        known = _discounted(before, hoped, excess)
        # A head that gets less than a third of the way has an error that no polish removes.
        worst = np.argmax(before.errors / wanted)
        if known.errors[worst] ** 3 > before.errors[worst] ** 2 * hoped.errors[worst]:
            break
    return known.scores.but(errors=np.hypot(known.errors, floors))


def _trials(design: Design, scores: Scores) -> dict[int, list[Batch]]:
    """Tries the most tokens a query, and halves them while their noise is over the goal."""
    goal = goal_for(design.sphere, stages=1) * scores.sizes
    trials = {}
    for halvings in range(design.most_tokens.bit_length() - 1):
        tokens = design.most_tokens >> halvings
        trials[tokens] = _ask(design, scores, tokens)
        if np.all(_noise(trials[tokens]) < goal):
            break
    return trials


def _noise(trial: list[Batch]) -> np.ndarray:
    """Returns each head's error that would show in a typical score as much as its noise does."""
    variances = np.vstack([batch.variances / batch.variety for batch in trial])
    return np.median(variances, axis=(0, 1)) ** 0.5


def _of_a_query(known: Posterior, trial: list[Batch], errors_left: np.ndarray) -> np.ndarray:
    """Returns the precision that one query like those of the trial adds."""
    return known.information(trial, errors_left) / _MARGIN / sum(len(batch.q) for batch in trial)


def _needed(known: Posterior, trial: list[Batch], aims: np.ndarray, excess: np.ndarray) -> int:
    """Returns how many queries like those of the trial bring every head to its aim."""
    gain = _of_a_query(known, trial, aims) / excess[:, None, None]
    enough = bisect.bisect(_COUNTS, False, key=lambda n: all(known.plus(n * gain).errors <= aims))
    return max(enough, sum(len(batch.q) for batch in trial))


def _updated(known: Posterior, batches: list[Batch], aims: np.ndarray) -> Posterior:
    """Returns the posterior after these answers, if their variances are right."""
    after = known.with_errors(aims)
    for _ in range(_ROUNDS):  # What the answers tell depends on the error that they leave.
        after = known.plus(known.information(batches, after.errors) / _MARGIN)
    return after._replace(factors=known.fitted(batches, aims))


def _discounted(before: Posterior, hoped: Posterior, excess: np.ndarray) -> Posterior:
    """Corrects the `hoped` posterior for a fresh trial that missed by `excess` times its variance.

    A small excess is taken for noise, which lessens only this round's gain. A large one is error.
    """
    gain = (hoped.precision - before.precision) / excess[:, None, None]
    noisier = hoped._replace(precision=before.precision + gain)
    seen = hoped.errors * (excess / NOISE_MARGIN) ** 0.5
    return noisier.with_errors(np.maximum(noisier.errors, seen))


def _ask(design: Design, scores: Scores, tokens: int, count: int | None = None) -> list[Batch]:
    """Asks about `count` queries of so many tokens each, or by default a trial."""
    count = count or _TRIAL_SCORES // tokens
    design.sphere.view.require(count)
    # Short sequences show the most. Only long ones show slow pairs turned.
    lengths = [min(tokens + 2, scores.length)]
    if scores.angles.any() and scores.length > lengths[0]:
        lengths += [math.isqrt(lengths[0] * scores.length), scores.length]
    # Without rotation, the copies of q count as one more token.
    largest = TOKENS_A_BATCH // (tokens + (not scores.angles.any()))
    lengths *= math.ceil(count / largest / len(lengths))
    batches = []
    for length in lengths:
        # Each token takes a place in its own stretch of the sequence.
        bounds = np.linspace(1, length, tokens + 1).astype(int)
        distances = design.sphere.rng.integers(bounds[:-1], bounds[1:])
        batches.append(_ask_batch(design, scores, distances, math.ceil(count / len(lengths))))
    return batches


def _ask_batch(design: Design, scores: Scores, distances: np.ndarray, count: int) -> Batch:
    """Asks `count` queries with steered tokens at these distances."""
    sphere = design.sphere
    q = sphere.draw_shared(count)
    directions = sphere.draw(count, 1, len(distances))
    target = Target.even(scores, q, distances[None])
    target = target.in_sight(len(distances)) if scores.angles.any() else target
    x = target.tokens(q, directions, design.sine)[:, 0]
    logs = design.reader.logs(design.reader.weights(x, q, places_at(distances[None])))
    own_share = variety(x)
    bias = scores.positions.bias
    logs.value[..., :-1] -= bias(distances)
    if scores.angles.any():  # The copies of q have different scores, and so tell nothing simple.
        logs = logs.at(np.s_[..., :-1])
    else:
        copies = np.setdiff1d(np.arange(distances.max()), distances)
        logs.value[..., -1] -= logsumexp(bias(copies), axis=1)
        x = np.append(x, q[:, None], axis=1)
        distances = np.append(distances, 0)
    x, q = (scores.features(each).astype(sphere.dtype) for each in (x, q))
    return Batch(x, q, distances, logs.value.mT, logs.variance.mT, own_share)
