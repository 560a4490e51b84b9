"""The polish: as many levelled tokens as the goal needs, and a fit of all the scores to them."""

import bisect
import math

import numpy as np

from jax_extract.methods.stages.asking import TRIAL, Asker
from jax_extract.methods.stages.belief import Belief, Block, Scores
from jax_extract.methods.stages.effort import MOST_EFFORT, NEAR_ENOUGH, goal_for
from jax_extract.methods.stages.packing import Packing
from jax_extract.numerics.significance import NOISE_MARGIN, SAFETY

_ROUNDS, _MOST_GAIN = 8, 30
"""A round divides the error by up to this much, so that the scores stay nearly linear in it."""

_MOST_BYTES = 2**30
"""Of the tokens of one round. Smaller rounds forget more, and so need more queries in all."""

_MARGIN = 1.15
"""Times the queries that an exact fit would need. A descent that stops early needs this many."""


def polish(packing: Packing, scores: Scores, floors: np.ndarray) -> Scores:
    """`floors` are the errors that no polish removes. To the fit they are noise."""
    (_, positions, sizes, _, reach), problem = scores, packing.reader.sphere.problem
    reader = packing.reader.but(rounding=np.hypot(packing.reader.rounding, floors))
    belief = Belief.of(scores, packing.distances, len(reader.sphere.basis))
    packing = packing._replace(reader=reader)
    slots = (packing.most >> k for k in range(packing.most.bit_length() - 1))
    askers = [Asker(packing, positions, reach, each) for each in slots]
    trials = [each.trial(belief.scoring) for each in askers]
    belief = belief.with_errors(belief.errors * belief.excess(trials[0]) ** 0.5)
    spare = min(MOST_EFFORT * belief.unknowns.max() / 2, problem.view.remaining / 2)
    reachable = (belief.after(spare * _a_query(belief, each, floors)).errors for each in trials)
    goal = goal_for(problem, min(np.max(np.hypot(e, floors) / sizes) for e in reachable), stages=1)
    wanted, excess = np.sqrt(np.maximum((goal * sizes) ** 2 - floors**2, floors**2)), np.ones(1)
    for _ in range(_ROUNDS):
        if np.all(SAFETY * np.hypot(belief.errors, floors) <= problem.tolerance * sizes):
            spare = min(spare, reader.sphere.most_for_aim)
        if np.all(belief.errors <= NEAR_ENOUGH * wanted) or spare < TRIAL:
            break
        aims = np.clip(wanted, belief.errors / _MOST_GAIN, belief.errors)
        counts = [_needed(belief, trial, aims, excess) for trial in trials]
        best, worst = int(np.argmin(counts)), np.argmax(belief.errors / wanted)
        count = min(counts[best], spare)
        count = math.ceil(count / math.ceil(count * trials[best][0].x[0].nbytes / _MOST_BYTES))
        hoped = _updated(belief, askers[best].ask(belief.scoring, count), aims)
        trials[best], before, spare = askers[best].trial(hoped.scoring), belief, spare - count
        belief = _tested(before, hoped, excess := hoped.excess(trials[best]))
        # A head that gets less than a third of the way has an error that no polish removes.
        if belief.errors[worst] ** 3 > before.errors[worst] ** 2 * hoped.errors[worst]:
            break
    return scores._replace(scoring=belief.scoring, errors=np.hypot(belief.errors, floors))


def _a_query(belief: Belief, trial: list[Block], left: np.ndarray) -> np.ndarray:
    """The precision that a query gives. The error that is `left` at the end acts as noise."""
    return belief.told(trial, left) / _MARGIN / sum(len(block.q) for block in trial)


def _needed(belief: Belief, trial: list[Block], aims: np.ndarray, excess: np.ndarray) -> int:
    """Queries like those of the trial that bring every head to its aim."""
    gain, counts = _a_query(belief, trial, aims) / excess[:, None, None], range(2**31)
    at = bisect.bisect(counts, False, key=lambda n: all(belief.after(n * gain).errors <= aims))
    return max(at, sum(len(block.q) for block in trial))


def _updated(belief: Belief, answers: list[Block], aims: np.ndarray) -> Belief:
    after = belief.with_errors(aims)
    for _ in range(_ROUNDS):  # What the answers tell depends on the error that they leave.
        after = belief.after(belief.told(answers, after.errors) / _MARGIN)
    return after._replace(factors=belief.fitted(answers, aims))


def _tested(before: Belief, hoped: Belief, excess: np.ndarray) -> Belief:
    """A small excess is noise, which lessens only this round's gain. A large one is error."""
    gain = (hoped.precision - before.precision) / excess[:, None, None]
    noisier = hoped._replace(precision=before.precision + gain)
    return noisier.with_errors(
        np.maximum(noisier.errors, hoped.errors * (excess / NOISE_MARGIN) ** 0.5)
    )
