"""The methods to try when the user names none, and which of their endings stands."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jax_extract.common.status import Failure, Status
from jax_extract.engine.blackbox import Interface
from jax_extract.engine.meter import SURVEY
from jax_extract.engine.view import View
from jax_extract.methods.base import Method
from jax_extract.methods.by_value import IsolationByValue
from jax_extract.methods.fit import Fit
from jax_extract.methods.fit.effort import first_count
from jax_extract.methods.fit.method import Finishing
from jax_extract.methods.interpolation import Interpolation
from jax_extract.methods.isolation import Isolation
from jax_extract.methods.unmixing import Unmixing
from jax_extract.model.attention import Attention
from jax_extract.recovery.driver import SHORTEST, Deferring, Ending
from jax_extract.survey.natural import shows_a_norm
from jax_extract.survey.survey import Survey

IN_FLOATS: dict[str, type[Method]] = {
    kind.name: kind for kind in (IsolationByValue, Fit, Isolation, Unmixing)
}
"""The methods that take no options, by name."""

_FALLBACKS = (IsolationByValue, Fit)
_FINAL = (Status.BUDGET_SPENT, Status.WRONG_SHAPE)

_ROUGH, _CLEAN = 1e-4, 1e-5
"""Relative noise. float16 has several times the first, and float32 stays under the second."""

_TIGHT = 8
"""A cap, in natural sizes. Under it scores stay below about 100, too little for a mask."""


class Attempt(NamedTuple):
    method: Method
    ending: Ending

    @property
    def error(self) -> float:
        return float(self.ending.evidence.error if self.ending.evidence else "inf")

    @property
    def claim(self) -> float:
        return float(self.ending.evidence.claim if self.ending.evidence else "inf")

    @property
    def unconfirmed(self) -> bool:
        return bool(self.ending.failure and self.ending.failure.status is Status.UNCONFIRMED)


def for_one_number(box: Interface) -> Method:
    return Isolation() if box.digits is None else Interpolation(affine=None)


def in_order(box: Interface) -> list[Method]:
    def possible(*kinds: type[Method]) -> list[Method]:
        return [kind() for kind in kinds if not kind.obstacle(box)]

    return [*possible(Unmixing), for_one_number(box), *possible(IsolationByValue, Fit)]


def narrowed(methods: list[Method], view: View, rng: np.random.Generator) -> list[Method]:
    """Only those that read norms, if there is one. The others' surveys would be misled by it."""
    readers = [each for each in methods if each.reads_norms]
    if readers and not methods[0].reads_norms and view.domain.max_length >= SHORTEST:
        with contextlib.suppress(Failure):  # The first method will meet it too, and explain it.
            view.require(methods[0].plan(view))
            return readers if shows_a_norm(view.checks(SURVEY), rng.spawn(1)[0]) else methods
    return methods


def attempts(
    methods: Sequence[Method], run: Callable[[Method, Deferring | None], Ending]
) -> list[Attempt]:
    """Run methods in turn, for as long as the next could do better.

    The first goes last if its survey shows that it would only use up the budget.
    """
    first, *rest = methods

    def likelier(measured: Survey) -> list[Method]:
        """Under a cap isolation has no masks, and rough answers are best averaged."""
        rough, capped = measured.relative_noise > _ROUGH, _is_capped(measured)
        hindered = {Unmixing: rough and capped, IsolationByValue: rough}.get(type(first), capped)
        return [each for each in rest if hindered and _is_needed(each, measured)]

    ending = run(first, lambda measured: bool(likelier(measured)))
    if ending.deferred and ending.survey:
        ahead = likelier(ending.survey)
        first, *rest = ahead + [each for each in methods if each not in ahead]
        ending = run(first, None)
    made = [Attempt(first, ending)]
    for method in rest:
        if _could_do_better(method, made):
            made.append(Attempt(method, run(method, None)))
    if rest and Fit() in methods and (start := _worth_finishing(standing := best(made))):
        finished = Attempt(Fit(), run(Finishing(start), None))
        # The check's bounds on two such models are mostly noise, and so cannot rank them.
        return (
            [finished] if not finished.ending.failure and finished.claim < standing.claim else made
        )
    return made


def best(made: Sequence[Attempt]) -> Attempt:
    """The most accurate success, or else the failure that says most."""
    if successes := [each for each in made if not each.ending.failure]:
        return min(successes, key=lambda each: each.error)
    standing = made[0]
    for later in made[1:]:
        standing = later if _says_more(later, standing) else standing
    return standing


def _is_capped(measured: Survey) -> bool:
    cap = measured.view.box.max_token_norm or math.inf
    return cap < _TIGHT * measured.view.width**0.5 * max(measured.scale, 1)


def _is_needed(method: Method, measured: Survey) -> bool:
    """Whether it is one of the fallbacks, and suits the black box.

    From clean answers to any tokens, they find nothing that the other methods miss.
    """
    hindered = bool(measured.norm) or _is_capped(measured)
    if isinstance(method, IsolationByValue):
        return hindered and measured.relative_noise <= _ROUGH
    return isinstance(method, Fit) and (hindered or measured.relative_noise > _CLEAN)


def _worth_finishing(standing: Attempt) -> Attention | None:
    """A model from under a cap, if the user gave a budget that would take it nearer the noise."""
    ending, measured = standing.ending, standing.ending.survey
    if ending.failure or ending.ordered:
        return None
    assert ending.estimate
    assert measured
    left, spent = measured.view.meter.remaining, measured.view.meter.spent
    # It starts with no samples, so it betters another fit only if it can ask more than that did.
    least = max(first_count(measured.view.box), spent * isinstance(standing.method, Fit))
    wanted = _is_capped(measured) and ending.open_ended and least < left
    return ending.estimate.model.attention if wanted and left < math.inf else None


def _could_do_better(method: Method, made: Sequence[Attempt]) -> bool:
    standing, endings = best(made), [each.ending for each in made]
    failure, fallback = standing.ending.failure, isinstance(method, _FALLBACKS)
    if any(
        not _reads(method, each) or (each.failure and each.failure.status in _FINAL)
        for each in endings
    ):
        return False
    if not failure:  # A fit has already spent what would pay.
        settled = fallback or isinstance(standing.method, _FALLBACKS)
        return not settled and standing.error > standing.ending.aim
    if not fallback or not _reads(*standing):
        return True
    measured = standing.ending.survey
    return bool(
        measured and _is_needed(method, measured) and failure.status is not Status.NOT_ATTENTION
    )


def _reads(method: Method, ending: Ending) -> bool:
    """Whether a method covers the norm and the positions that a run has seen."""
    return (method.reads_norms or not ending.normed) and (
        method.reads_positions or not ending.ordered
    )


def _says_more(later: Attempt, earlier: Attempt) -> bool:
    """A later failure replaces an earlier one, unless that found what the black box is."""
    assert earlier.ending.failure
    assert later.ending.failure
    if later.unconfirmed and earlier.unconfirmed:
        return later.error < earlier.error
    # A model that fits says more than any failure, unless that one saw what the model lacks.
    if later.unconfirmed and _reads(later.method, earlier.ending):
        return True
    if earlier.unconfirmed and _reads(earlier.method, later.ending):
        return False
    if not _reads(*earlier) or (later.ending.ordered and not earlier.method.reads_positions):
        return True
    if isinstance(later.method, Fit):
        return later.error < earlier.error or later.ending.failure.status is Status.BUDGET_SPENT
    if isinstance(earlier.method, Fit):
        return _reads(*later) and not earlier.error < later.error
    return earlier.ending.failure.status is not Status.NOT_ATTENTION
