"""Dropout at a low rate, which spoils a few answers badly and leaves all the others exact.

The survey's few hundred queries may well miss it, and a method then fails in any number of
misleading ways. Only many repeats of the same call show it.
"""

import numpy as np

from jax_extract.common.status import Failure, Status
from jax_extract.numerics.arithmetic import to_float
from jax_extract.numerics.significance import NOISE_BOUND
from jax_extract.survey.causes import BEYOND_ROUNDING
from jax_extract.survey.survey import Survey

_QUERIES = 4096  # At a rate of 0.1% on a single output, none is hit once in sixty.
_BADLY = 1e-2  # Of the spread. Drift and rounding change answers by less from call to call.
_MOST_HIT = 0.9  # Where nearly all answers change, dropout cannot be told from added noise.


def find_dropout(measured: Survey) -> Failure | None:
    """Make one large call twice, within the budget, and count the answers that change."""
    view = measured.view
    count = int(min(_QUERIES, view.remaining) // 2)
    if view.box.digits is not None or count < len(measured.sample):
        return None
    X = np.resize(measured.sample, (count, *measured.sample.shape[1:]))
    first, second = to_float(view.ask(X)), to_float(view.ask(X))
    rounding = NOISE_BOUND * view.box.epsilon * abs(first).max() + BEYOND_ROUNDING * measured.spread
    changes = abs(first - second).max(axis=1)
    # Noise under the step of rounded answers also changes only some of them, by that one step.
    gaps = np.diff(np.unique(first))
    step = gaps.min() if measured.rounded and len(gaps) else 0
    spoiled = changes > max(rounding, NOISE_BOUND * step, _BADLY * measured.spread)
    if not spoiled.any() or np.mean(changes > rounding) > _MOST_HIT:
        return None
    return Failure(
        Status.NOT_ATTENTION,
        f"The black box has dropout, or something like it: the same query gets different answers "
        f"in {np.mean(changes > rounding):.1%} of repeats, and exactly the same in the rest. Put "
        "the model in evaluation mode.",
    )
