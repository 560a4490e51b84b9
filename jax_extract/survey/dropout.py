"""Dropout at a low rate, which spoils a few answers badly and leaves all the others exact.

The survey's few hundred queries may well miss it, and a method then fails in any number of
misleading ways. Only many repeats of the same call show it.
"""

import numpy as np

from jax_extract.common.status import Failure, Status
from jax_extract.numerics.significance import NOISE_BOUND
from jax_extract.survey.causes import BEYOND_ROUNDING
from jax_extract.survey.survey import Survey

_QUERIES = 4096  # At a rate of 0.1% on a single output, none is hit once in sixty.
_BADLY = 1e-2  # Of the spread. Drift and rounding change answers by less from call to call.
_MOST_HIT = 0.9  # Where nearly all answers change, dropout cannot be told from added noise.


def find_dropout(measured: Survey) -> Failure | None:
    """Makes one large call twice, within the budget. Returns a failure if that shows dropout."""
    view = measured.view
    count = int(min(_QUERIES, view.remaining) // 2)
    if view.box.digits is not None or count < len(measured.sample):
        return None
    X = np.resize(measured.sample, (count, *measured.sample.shape[1:]))
    first = view.ask(X)
    changes = abs(first - view.ask(X)).max(axis=1)
    rounding = NOISE_BOUND * view.box.epsilon * abs(first).max() + BEYOND_ROUNDING * measured.spread
    share_hit = np.mean(changes > rounding)
    # Noise under the step of rounded answers also changes only some of them, by that one step.
    step = min(np.diff(np.unique(first)), default=0) if measured.rounded else 0
    spoiled = changes.max() > max(rounding, NOISE_BOUND * step, _BADLY * measured.spread)
    if not spoiled or share_hit > _MOST_HIT:
        return None
    return Failure(
        Status.NOT_ATTENTION,
        f"The black box has dropout, or something like it: the same query gets different answers "
        f"in {share_hit:.1%} of repeats, and exactly the same in the rest. Put the model in "
        "evaluation mode.",
    )
