"""What result.json must hold besides its model. People edit these files, and disks damage them.

Most fields are checked against their annotations in `Outcome`. The structs here give the types of
the rest: only of those keys that some code reads, since others may be anything.
"""

import dataclasses
import math
from typing import Annotated, Any

import msgspec

from jax_extract.common.status import Status
from jax_extract.results import migration
from jax_extract.results.outcome import Count, Outcome, Size

PLAIN_FIELDS = [f.name for f in dataclasses.fields(Outcome) if f.name not in ("model", "arrays")]

# JSON has no infinity, so null stands for it in these fields and in the diagnostics.
_FIGURES = ("residual", "error_estimate", "detection_floor", "resolution", "noise")


class _Oracle(msgspec.Struct):
    max_length: Count | None = None


class _Settings(msgspec.Struct):
    tolerance: Annotated[float, msgspec.Meta(gt=0, lt=1e308)] | None
    oracle: _Oracle | msgspec.UnsetType = msgspec.UNSET


class _Source(msgspec.Struct):
    path: str | None = None
    layer: str | None = None
    step: Count | None = None
    python: str = ""
    scope: str = ""
    assume: dict[str, Any] = {}
    notes: list[str] = []
    error: Size | None = None
    check_status: Status = Status.RECOVERED
    errors_by_layer: list[Annotated[list[Size | None], msgspec.Meta(min_length=1)]] = []
    errors_by_block: list[tuple[Size | None, Size | None]] = []

    def __post_init__(self) -> None:
        if (self.path is None) != (self.layer is None):
            raise ValueError("source lacks its path or its layer")
        if len(set(map(len, self.errors_by_layer))) > 1:
            raise ValueError("the rows of errors_by_layer differ in length")


class _Record(msgspec.Struct):
    ok: bool
    model: dict[str, Any] | None
    diagnostics: dict[str, Any]
    settings: _Settings
    source: _Source


def outcome_of(saved: dict[str, Any]) -> Outcome:
    """Returns the outcome of a record, whose `model` is still in its JSON form.

    Raises:
        ValueError: A field has the wrong type or range, or the verdict contradicts the figures.
        KeyError: A field is missing.
    """
    msgspec.convert(saved, _Record)  # Only for the error that it raises on a wrong type.
    saved = migration.with_later_fields(saved) if saved["format_version"] < 3 else saved
    fields = {name: saved[name] for name in (*PLAIN_FIELDS, "model")}
    fields |= {name: _figure(saved[name]) for name in _FIGURES}
    fields["diagnostics"] = {name: _figure(value) for name, value in saved["diagnostics"].items()}
    result = msgspec.convert(fields, Outcome)
    if saved["ok"] != result.ok:
        raise ValueError("ok does not agree with status")
    if result.ok and result.model is None:
        raise ValueError("it is called recovered, and model is null")
    if result.ok and result.known_error > result.tolerance:
        raise ValueError("it is called recovered, and error_estimate is not within the tolerance")
    return result


def _figure(value: Any) -> Any:
    return math.inf if value is None else value
