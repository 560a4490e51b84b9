"""The norm in front of a layer whose answer to one token is not linear, whatever follows it.

`survey/norm.py` needs that linearity. Here an earlier token is changed instead: behind a norm its
size does not matter, and behind LayerNorm neither does its mean. The norm's ε is left at 0, since
on one sphere it only scales the weights. `epsilons.py` finds it once the model is known.
"""

import numpy as np

from jax_extract.engine.meter import SURVEY
from jax_extract.model.norm import Norm
from jax_extract.numerics.arithmetic import rms
from jax_extract.survey.problem import Problem
from jax_extract.survey.survey import survey

_PAIRS = 8  # The changes differ a hundredfold, so a few show that.
_UNCHANGED = 0.01  # Of what another token changes. Halving a token changes its norm's output by 2ε.


def at_natural_size(problem: Problem) -> Problem:
    """Returns the problem with a new survey, on tokens with entries of 1 and with any norm."""
    view = problem.survey.view.checks(SURVEY)
    size = min(1.0, view.domain.room)
    x, q, other = size * Norm("rms", 0.0)(problem.rng.standard_normal((3, _PAIRS, 1, view.width)))
    firsts = x, x / 2, (x + size) / 2, other
    whole, halved, shifted, replaced = view.ask_each(*(np.append(e, q, axis=1) for e in firsts))
    limit = _UNCHANGED * rms(whole - replaced)
    norm = None
    if rms(whole - halved) < limit:
        norm = Norm("layer" if rms(whole - shifted) < limit else "rms", 0.0)
    measured = survey(view, problem.rng, size).but(norm=norm)
    return problem.but(survey=measured, view=problem.view.but(readout=None))
