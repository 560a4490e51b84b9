"""The account of a run that failed: one last search for the cause, and what was tried.

Owners judge their defences by this message, so it ends by saying that a failure proves nothing.
"""

import contextlib
import dataclasses
from collections.abc import Sequence

import numpy as np

from jax_extract.common.status import Failure, Status
from jax_extract.engine.magnified import Magnified
from jax_extract.engine.meter import Meter
from jax_extract.engine.view import View
from jax_extract.methods.heads.token_size import PostNorm, magnify
from jax_extract.recovery.driver import Ending
from jax_extract.survey.causes import NotOneLayer, find_dropout
from jax_extract.survey.natural import NARROWEST

_BROKEN = (Status.WRONG_SHAPE, Status.NON_FINITE_ANSWER)
_NOT_FROM_DROPOUT = (*_BROKEN, Status.LIMIT_EXCEEDED, Status.BUDGET_SPENT)


def with_account(
    ending: Ending, endings: Sequence[Ending], meter: Meter, rng: np.random.Generator
) -> Ending:
    """Adds to a failure what was tried and spent, unless the black box is simply broken."""
    failure = ending.failure
    if not failure or failure.status in _BROKEN:
        return ending
    view = View.of(meter).checks("diagnosis").but(fresh=True)
    with contextlib.suppress(Failure):  # With no budget left, the first account stands.
        failure = _dropout(ending, failure) or _with_advice(failure, view, rng)
    *others, last = [each.method.name for each in endings]
    tried = f"{', '.join(others)} and {last}" if others else last
    sentences = [failure.message, f"Tried: {tried}, with {meter.spent:,} queries in all."]
    if meter.replayed and failure.status not in (Status.BUDGET_SPENT, Status.UNCONFIRMED):
        sentences.append("If the black box has changed since its journal was kept, use a new one.")
    sentences.append("A failure is no proof that the model is safe.")
    return ending.but(failure=Failure(failure.status, " ".join(sentences)))


def _dropout(ending: Ending, failure: Failure) -> Failure | None:
    """Returns a failure that names dropout, if repeated queries show it."""
    measured = ending.survey
    if not measured or failure.status in _NOT_FROM_DROPOUT or isinstance(measured.view, Magnified):
        return None
    if ending.evidence and ending.evidence.departure and failure.status is Status.NOT_ATTENTION:
        return None  # That cause was seen in answers that repeat.
    view = measured.view.checks("diagnosis").but(fresh=True)
    found = find_dropout(dataclasses.replace(measured, view=view))
    if found and failure.status is Status.UNCONFIRMED:
        return Failure(failure.status, f"{failure.message} {found.message}")
    return found


def _with_advice(failure: Failure, view: View, rng: np.random.Generator) -> Failure:
    """Sends the user on to `extract_heads` only if its first step works on this black box."""
    if not isinstance(failure, NotOneLayer):
        return failure
    advice = "use extract_heads (--scope block or model) for its heads."
    if view.box.digits is not None or (view.box.outputs or 1) < max(view.width, NARROWEST):
        advice = f"If it is a pre-norm block or model, read all its outputs and {advice}"
        return Failure(failure.status, f"{failure.message} {advice}")
    try:
        magnify(view, rng, None)
    except PostNorm as obstacle:
        return Failure(failure.status, f"{failure.message} {obstacle.message}")
    except Exception as error:
        # These tokens are huge. A black box that refuses them must not cost the user the result.
        if isinstance(error, Failure) or error is view.meter.raised:
            return failure
        raise
    return Failure(failure.status, f"{failure.message} It is a pre-norm block or model: {advice}")
