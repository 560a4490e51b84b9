"""Where the true weights are known they decide the outcome, whatever the final check said.

The check sees only answers. It can refuse a right model whose answers were too rough to show
that, and an owner would then take a stolen layer for a defended one.
"""

import dataclasses
import math
from typing import Any, TypeVar

import numpy as np

from jax_extract.common import limits
from jax_extract.common.status import Status
from jax_extract.model import canonical, comparison
from jax_extract.model.transformer import Transformer
from jax_extract.numerics.significance import OUTLIER
from jax_extract.results.outcome import Outcome

_Outcome = TypeVar("_Outcome", bound=Outcome)


def judged_length(result: Outcome) -> int:
    """The longest sequence at whose distances a model is compared with the true weights."""
    declared = result.settings.get("oracle", {}).get("max_length")
    return result.checked_length or limits.length_to_check(declared)


def error_against(result: Outcome, truth: Any) -> float | None:
    """None with no truth or no model, or if a failed run got no further than one readout."""
    if truth is None or result.model is None:
        return None
    if not result.ok and result.model.attention.outputs != canonical.as_attention(truth).outputs:
        return None
    return comparison.compare(result.model, truth, length=judged_length(result))


def judged(result: _Outcome, truth: Any) -> _Outcome:
    """The result with the status that the true weights give it.

    `source["error"]` gets the true error. If that overrules the final check, the check's own
    status is kept as `source["check_status"]`. With no truth, nothing changes but `error`.
    """
    error = error_against(result, truth)
    source = result.source | {"error": None if error == math.inf else error}
    result = dataclasses.replace(result, source=source)
    if error is None:
        return result
    tolerance = result.settings["tolerance"] or limits.DEFAULT_TOLERANCE
    if error <= tolerance:
        if result.ok or not _is_whole(result, truth, tolerance):
            return result
        status = Status.RECOVERED
        message = (
            f"Recovered: the model is within {error:.1e} of the true weights. The answers alone "
            f"did not confirm it ({result.status.replace('_', ' ')})."
        )
    elif result.ok or result.status is Status.UNCONFIRMED:
        status = Status.WRONG_MODEL
        gap = f"it is {error:.1e} from the true weights, over the tolerance of {tolerance:.1e}"
        message = (
            "The model fits the answers, but "
            f"{gap if error < math.inf else 'its heads, norm or window are not the true ones'}. "
            "More queries, more digits or another seed may do better. A failure is no proof that "
            "the model is safe."
        )
    else:
        return result
    source = source | {"check_status": result.status.value}
    return dataclasses.replace(result, status=status, message=message, source=source)


def _is_whole(result: Outcome, truth: Any, tolerance: float) -> bool:
    """Whether a small error against the weights shows that the whole function came back.

    It says nothing of a Transformer's units. And it can hide a large error in all the ordinary
    coordinates beside one whose weights are huge, so it is measured again with those balanced.
    """
    if isinstance(truth, Transformer):
        return False
    truth = canonical.in_floats(canonical.as_attention(truth))
    model = canonical.in_floats(result.model)
    if truth.norm or not truth.heads:  # A norm sets the units itself.
        return True
    gains = np.sqrt(np.sum(truth.W**2, axis=(0, 1)) + np.sum(truth.W**2, axis=(0, 2)))
    if not gains.any():
        return True
    ratios = np.where(gains > 0, gains / np.median(gains[gains > 0]), 1)
    outliers = np.maximum(ratios, 1 / ratios) > OUTLIER
    units = np.where(outliers, 1 / ratios, 1)
    model, truth = model.rescaled(units), truth.rescaled(units)
    return comparison.compare(model, truth, length=judged_length(result)) <= tolerance
