"""Which methods to try when the user names none, in what order, and whose ending stands.

Each method says for itself what it can read, what hinders it, and when it is worth trying as a
fallback; see `Method`.
"""

import contextlib
import math
from collections.abc import Sequence

from jax_extract.common.status import Failure, Status
from jax_extract.engine.blackbox import Interface
from jax_extract.engine.meter import SURVEY
from jax_extract.engine.view import View
from jax_extract.methods.base import Method, is_capped
from jax_extract.methods.by_value import IsolationByValue
from jax_extract.methods.fit import Fit
from jax_extract.methods.fit.effort import first_count
from jax_extract.methods.fit.method import Finishing
from jax_extract.methods.interpolation import Interpolation
from jax_extract.methods.isolation import Isolation
from jax_extract.methods.unmixing import Unmixing
from jax_extract.recovery.driver import SHORTEST, Driver, Ending
from jax_extract.survey.natural import shows_a_norm
from jax_extract.survey.survey import Survey

# The methods that take no options, by name.
IN_FLOATS: dict[str, type[Method]] = {
    kind.name: kind for kind in (IsolationByValue, Fit, Isolation, Unmixing)
}

_FINAL = (Status.BUDGET_SPENT, Status.WRONG_SHAPE)  # No other method would get past these.


def for_one_number(box: Interface) -> Method:
    """Returns the first choice for a bare layer that answers with one number."""
    return Isolation() if box.digits is None else Interpolation(affine=None)


def in_order(box: Interface) -> list[Method]:
    """Returns the methods that what is declared of a black box allows, the likeliest first."""
    every = [Unmixing(), for_one_number(box), IsolationByValue(), Fit()]
    return [method for method in every if not method.obstacle(box)]


def attempts(driver: Driver, methods: list[Method]) -> list[Ending]:
    """Runs methods in turn, for as long as the next could do better.

    If the first one's survey shows that it would only use up the budget, fallbacks go before it.
    """
    methods = _able_to_read_any_norm(driver, methods)
    first, *rest = methods

    def likelier(measured: Survey) -> list[Method]:
        hindered = first.is_hindered(measured)
        return [each for each in rest if hindered and each.is_fallback and each.helps(measured)]

    ending = driver.run(first, gives_way=likelier)
    if ending.gave_way and ending.survey:
        ahead = likelier(ending.survey)
        first, *rest = ahead + [each for each in methods if each not in ahead]
        ending = driver.run(first)
    endings = [ending]
    for method in rest:
        if _could_do_better(method, endings):
            endings.append(driver.run(method))
    if rest and Fit() in methods and (finished := _finished_by_a_fit(driver, best(endings))):
        return [finished]
    return endings


def best(endings: Sequence[Ending]) -> Ending:
    """Returns the most accurate success, or else the failure that says most."""
    if successes := [each for each in endings if not each.failure]:
        return min(successes, key=lambda each: each.error)
    standing = endings[0]
    for later in endings[1:]:
        standing = later if _says_more(later, standing) else standing
    return standing


def _able_to_read_any_norm(driver: Driver, methods: list[Method]) -> list[Method]:
    """Drops the methods that read no norm, if there is one. It would mislead their surveys."""
    view = View.of(driver.meter)
    readers = [each for each in methods if each.reads_norms]
    if readers and not methods[0].reads_norms and view.domain.max_length >= SHORTEST:
        with contextlib.suppress(Failure):  # The first method will meet it too, and explain it.
            view.require(methods[0].plan(view))
            if shows_a_norm(view.checks(SURVEY), driver.rng.spawn(1)[0]):
                return readers
    return methods


def _could_do_better(method: Method, endings: Sequence[Ending]) -> bool:
    if any(each.status in _FINAL or not each.is_within(method) for each in endings):
        return False
    standing = best(endings)
    if not standing.failure:  # A fallback has already spent what would pay.
        settled = method.is_fallback or standing.method.is_fallback
        return not settled and standing.error > standing.aim
    if not method.is_fallback or not standing.is_within(standing.method):
        return True
    if standing.survey is None or standing.status is Status.NOT_ATTENTION:
        return False
    return method.helps(standing.survey)


def _finished_by_a_fit(driver: Driver, standing: Ending) -> Ending | None:
    """Spends the rest of a budget on a success from under a cap, and returns it if it improved."""
    meter = driver.meter
    if standing.failure or standing.ordered or driver.tolerance or meter.remaining == math.inf:
        return None
    assert standing.survey
    assert standing.estimate
    assert standing.evidence
    # It starts with no samples, so it betters another fit only if it can ask more than that did.
    least = max(first_count(meter.box), meter.spent if isinstance(standing.method, Fit) else 0)
    if not is_capped(standing.survey) or meter.remaining <= least:
        return None
    finished = driver.run(Finishing(standing.estimate.model.attention))
    if finished.failure or not finished.evidence:
        return None
    # The check's bounds on two such models are mostly noise, so the methods' own claims rank them.
    return finished.but(method=Fit()) if finished.evidence.claim < standing.evidence.claim else None


def _says_more(later: Ending, earlier: Ending) -> bool:
    """Whether a later failure replaces an earlier one, which may have found the true cause."""
    later_fits = later.status is Status.UNCONFIRMED
    earlier_fits = earlier.status is Status.UNCONFIRMED
    if later_fits and earlier_fits:
        return later.error < earlier.error
    # A model that fits says more than any failure, unless that one saw what the model lacks.
    if later_fits and earlier.is_within(later.method):
        return True
    if earlier_fits and later.is_within(earlier.method):
        return False
    # The later method's own limit is no cause, if it found nothing that the earlier cannot read.
    if later.status is Status.TOO_MANY_HEADS and later.is_within(earlier.method):
        return False
    missed_positions = later.ordered and not earlier.method.reads_positions
    if missed_positions or not earlier.is_within(earlier.method):
        return True
    # A fit ends with some model whatever the cause, so only its error can speak for it.
    if isinstance(later.method, Fit):
        return later.error < earlier.error or later.status is Status.BUDGET_SPENT
    if isinstance(earlier.method, Fit):
        return later.is_within(later.method) and not earlier.error < later.error
    return earlier.status is not Status.NOT_ATTENTION
