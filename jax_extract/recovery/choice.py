"""The methods to try when the user names none, and which of their endings stands."""

from collections.abc import Callable, Sequence

from jax_extract.engine.blackbox import Interface
from jax_extract.recovery.driver import Ending
from jax_extract.recovery.interpolation import Interpolation
from jax_extract.recovery.isolation import Isolation
from jax_extract.recovery.method import Method
from jax_extract.recovery.unmixing import Unmixing
from jax_extract.status import Status

_FINAL = (Status.BUDGET_SPENT, Status.WRONG_SHAPE)


def for_one_number(box: Interface) -> Method:
    return Isolation() if box.digits is None else Interpolation(affine=None)


def in_order(box: Interface) -> list[Method]:
    return [*([] if Unmixing.obstacle(box) else [Unmixing()]), for_one_number(box)]


def best_ending(
    methods: Sequence[Method], run: Callable[[Method], Ending]
) -> tuple[Method, Ending]:
    """Run methods in turn, for as long as the next could do better."""
    best = methods[0], run(methods[0])
    for method in methods[1:]:
        if _is_settled(best[1]):
            break
        ending, failure = run(method), best[1].failure
        # A later failure replaces an earlier one, unless that found what the black box is.
        unnamed = failure and failure.status is not Status.NOT_ATTENTION
        if unnamed or _error(ending) < _error(best[1]):
            best = method, ending
    return best


def _is_settled(ending: Ending) -> bool:
    """Only unmixing reads norms and positions, so whatever it says of those is the last word."""
    normed = ending.survey and ending.survey.norm
    if normed or ending.ordered or (ending.estimate and ending.estimate.model.positions):
        return True
    return ending.failure.status in _FINAL if ending.failure else _error(ending) <= ending.aim


def _error(ending: Ending) -> float:
    return float(ending.evidence.error if ending.evidence and not ending.failure else "inf")
