"""Where the true weights are known they decide the outcome, whatever the final check said.

The check sees only answers. It can refuse a right model whose answers were too rough to show
that, and an owner would then take a stolen layer for a defended one.
"""

import dataclasses
import math
from typing import Any, TypeVar

from jax_extract.common import limits
from jax_extract.common.status import Status
from jax_extract.model import canonical, comparison
from jax_extract.model.attention import Attention
from jax_extract.model.stack import Stack
from jax_extract.results.balancing import balanced_error
from jax_extract.results.outcome import Outcome
from jax_extract.results.replica_errors import function_error, passes_the_check

_Outcome = TypeVar("_Outcome", bound=Outcome)


def judged_length(result: Outcome) -> int:
    """Returns the longest sequence at whose distances a model is compared with the true weights."""
    declared = result.settings.get("oracle", {}).get("max_length")
    return result.checked_length or limits.length_to_check(declared)


def error_against(result: Outcome, truth: Any) -> float | None:
    """Returns the error of the result's heads, or of a replica's answers.

    It is None with no truth, with no model of one layer of heads, and if a failed run got no
    further than one readout.
    """
    if isinstance(result.model, Stack) and isinstance(truth, Stack):
        is_whole = result.model.outputs == truth.outputs
        return function_error(result.model, truth, judged_length(result)) if is_whole else None
    if truth is None or isinstance(truth, Stack) or not hasattr(result.model, "heads"):
        return None
    if not result.ok and result.model.attention.outputs != canonical.as_attention(truth).outputs:
        return None
    return comparison.compare(result.model, truth, length=judged_length(result))


def judged(result: _Outcome, truth: Any) -> _Outcome:
    """Returns the result with the status that the true weights give it.

    `source["error"]` gets the true error. If that overrules the final check, the check's own
    status is kept as `source["check_status"]`. With no truth, nothing changes but `error`.
    """
    error = error_against(result, truth)
    source = result.source | {"error": None if error == math.inf else error}
    if error is None:
        return dataclasses.replace(result, source=source)
    tolerance = result.tolerance
    if error <= tolerance and not result.ok and _is_whole(result, truth):
        status = Status.RECOVERED
        message = (
            f"Recovered: the model is within {error:.1e} of the true weights. The answers alone "
            f"did not confirm it ({result.status.replace('_', ' ')})."
        )
    elif error > tolerance and result.status in (Status.RECOVERED, Status.UNCONFIRMED):
        status = Status.WRONG_MODEL
        gap = f"it is {error:.1e} from the true weights, over the tolerance of {tolerance:.1e}"
        if error == math.inf:
            gap = "its heads, norm or window are not the true ones"
        message = (
            f"The model fits the answers, but {gap}. More queries, more digits or another seed may "
            "do better. A failure is no proof that the model is safe."
        )
    else:
        return dataclasses.replace(result, source=source)
    source["check_status"] = result.status.value
    return dataclasses.replace(result, status=status, message=message, source=source)


def _is_whole(result: Outcome, truth: Any) -> bool:
    """Whether a small error against the weights shows that the whole function came back.

    It says nothing of what follows the heads, such as a Transformer's units. And one coordinate
    with huge weights can hide a large error in all the others, unless the units are balanced. A
    replica may lack a unit that seldom fires.
    """
    if isinstance(truth, Stack):
        return passes_the_check(result.model, truth, judged_length(result), result.tolerance)
    if not isinstance(truth, Attention) or not isinstance(result.model, Attention):
        return False
    model, truth = map(canonical.in_floats, (result.model, truth))
    return balanced_error(model, truth, judged_length(result)) <= result.tolerance
