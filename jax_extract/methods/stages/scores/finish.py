"""From a first reading of the scores to their goal, by the polish and by far samples in turn.

The polish mends K and Q on short sequences. Far samples mend the rotation. The error that each
leaves is the other's noise, so the far samples are fitted both before the polish and after it.
"""

import math

import numpy as np

from jax_extract.methods.stages.design import Design
from jax_extract.methods.stages.effort import MOST_GROWTH, NEAR_ENOUGH, goal_for, within_allowance
from jax_extract.methods.stages.factors import Scores
from jax_extract.methods.stages.positions.biases import read_biases
from jax_extract.methods.stages.positions.far_fit import FarFit, fit_far
from jax_extract.methods.stages.positions.far_samples import FarSamples, ask_far, queries_a_batch
from jax_extract.methods.stages.scores.polish import polish
from jax_extract.numerics.arithmetic import joined
from jax_extract.numerics.significance import Z_USUAL

_FOR_STEERING = 0.01  # Biases with this relative error leave steered weights even.
_MOST_FITS = 4  # Each is a Newton step, from an error of a fifth at worst.


def finished(design: Design, for_biases: Design, scores: Scores, floors: np.ndarray) -> Scores:
    """Returns scores that meet the goal, if that can be afforded. `floors` are as for `polish`."""
    goal = NEAR_ENOUGH * goal_for(design.sphere, stages=1) * scores.sizes
    if np.all(scores.with_one_error().errors <= goal):
        return scores
    # Steering takes rough biases at all the distances that the polish uses.
    shortest = min(design.most_tokens + 2, scores.length)
    near = scores if scores.is_read_far else scores.but(length=shortest)
    scores = scores.but(positions=read_biases(for_biases, near, _FOR_STEERING).positions)
    if not scores.awaits_far_fit:
        return polish(design.during("polish"), scores, floors)
    return _with_far_samples(design, scores, floors, goal, shortest)


def _with_far_samples(
    design: Design, scores: Scores, floors: np.ndarray, goal: np.ndarray, shortest: int
) -> Scores:
    """Mends scores whose rotation has been read only at near distances."""
    length = scores.length
    # Two shorter sets serve the polish, and any head that looks only nearby.
    middle = round(shortest * (length / shortest) ** (1 / 3))
    design = design.during("distances")
    samples = ask_far(design, scores, [shortest, middle])
    for _ in range(_MOST_FITS):
        if np.all(scores.errors <= goal):
            break
        before = scores.worst_error
        scores = fit_far(_at_length(scores, middle), samples, goal).scores
        scores = polish(design.during("polish"), _at_length(scores, shortest), floors, rounds=1)
        if scores.worst_error > before / 2:
            break
    # Whatever the shorter sets have shown, the slow pairs may still be wrong far off.
    scores = _at_length(scores, length)
    scores = scores.but(far_errors=np.maximum(scores.far_errors, scores.errors))
    samples = joined([samples, ask_far(design, scores, [(middle + length) // 2, length])])
    fit = _settled(scores, samples, goal)
    scores, unexplained = _with_more_far_samples(design, fit, samples, goal)
    return scores.but(far_errors=np.hypot(scores.far_errors, unexplained))


def _at_length(scores: Scores, length: int) -> Scores:
    return scores.but(length=length, far_errors=scores.far_errors * length / scores.length)


def _settled(scores: Scores, samples: FarSamples, goal: np.ndarray) -> FarFit:
    """Fits again the heads whose misfit is unexplained, for as long as that halves the worst."""
    fit = FarFit(scores, np.inf * scores.sizes)
    is_done = np.zeros(len(goal), dtype=bool)
    for _ in range(_MOST_FITS):
        before = np.max(fit.unexplained / scores.sizes)
        far_errors = np.where(is_done, fit.scores.far_errors, scores.far_errors)
        fit = fit_far(fit.scores.but(far_errors=far_errors), samples, goal, is_done)
        is_done = fit.unexplained <= np.maximum(fit.scores.with_one_error().errors, goal)
        if is_done.all() or np.max(fit.unexplained / scores.sizes) > before / 2:
            break
    return fit


def _with_more_far_samples(
    design: Design, fit: FarFit, samples: FarSamples, goal: np.ndarray
) -> FarFit:
    """Asks more of the longest sequences, until their noise is no longer the largest error."""
    sphere = design.sphere
    asked = 1.5  # In batches of the longest sequences. The first were one, and a shorter one.
    for _ in range(sphere.sampling.retries):
        scores, unexplained = fit
        lacking = np.max(scores.far_errors / np.max([goal, scores.errors, unexplained], axis=0))
        error = scores.with_one_error().worst_error
        allowed = within_allowance(sphere, sphere.affordable, error, scores.length)
        batches = math.ceil(asked * min(lacking**2 - 1, MOST_GROWTH))
        batches = int(min(batches, allowed / queries_a_batch(design, scores)))
        if batches < 1:
            break
        asked += batches
        samples = joined([samples, ask_far(design, scores, [scores.length] * batches)])
        fit = fit_far(scores.but(far_errors=Z_USUAL * scores.far_errors), samples, goal)
    return fit
