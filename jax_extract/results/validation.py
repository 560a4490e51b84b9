"""What a saved result must hold. People edit these files, and disks damage them."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from jax_extract.common import limits
from jax_extract.common.status import Status

Rule: TypeAlias = Callable[[Any], bool] | dict[str, Any]
"""A test of a value, or the rules for an object's fields. A name ending in ? may be absent."""


def _text(value: Any) -> bool:
    return isinstance(value, str)


def _count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= 1.79e308


def _size(value: Any) -> bool:
    return _number(value) and value >= 0


def _or_null(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: value is None or test(value)


def _table_of(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(test, value.values()))


def _grid(rows: Any) -> bool:
    whole = isinstance(rows, list) and all(isinstance(row, list) and row for row in rows)
    return whole and all(
        len(row) == len(rows[0]) and all(map(_or_null(_size), row)) for row in rows
    )


_EXTENDED = ("extended attention", "heads")
_SETTINGS: Rule = {
    "norm": lambda norm: norm in (None, "rms", "layer"),
    "epsilon": _size,
    "window": _or_null(lambda window: _count(window) and 0 < window <= limits.LONGEST_AXIS),
    "final_norm?": lambda norm: norm in (None, "rms", "layer"),
    "scalar": lambda scalar: type(scalar) is bool,
}
_MODEL: Rule = {
    "kind": lambda kind: kind in ("attention", "transformer", *_EXTENDED),
    "digits": _or_null(lambda digits: _count(digits) and 0 < digits <= limits.MAX_DIGITS),
}
_RECORD: Rule = {
    "status": lambda status: status in list(Status),
    **dict.fromkeys(("message", "method"), _text),
    **dict.fromkeys(("seed", "check_queries", "longest"), _count),
    **dict.fromkeys(("largest_token", "seconds"), _size),
    **dict.fromkeys(("residual", "error_estimate", "detection_floor", "noise"), _or_null(_size)),
    "checked_length?": _count,
    "domain?": _text,
    "tokens?": _count,
    "resolution?": _or_null(_size),
    "queries_by_stage": _table_of(_count),
    "diagnostics": _table_of(_or_null(_number)),
    "environment": _table_of(_text),
    "settings": {"tolerance": _or_null(lambda tolerance: _size(tolerance) and tolerance > 0)},
    "source": {
        "path?": _text,
        "layer?": _text,
        "python?": _text,
        "scope?": _text,
        "error?": _or_null(_size),
        "check_status?": lambda status: status in list(Status),
        "errors_by_layer?": _grid,
        "step?": _or_null(_count),
        "notes?": lambda notes: isinstance(notes, list) and all(map(_text, notes)),
    },
    "model": _or_null(lambda model: isinstance(model, dict)),
}


def require_valid(saved: dict[str, Any]) -> None:
    """Raise `ValueError`, naming the field, unless result.json is one that we could have made."""
    _require(_RECORD, saved, "")
    if saved["model"] is not None and saved["format_version"] < 3:
        _require(_MODEL, saved["model"], "model")
    if saved["model"] and saved["model"].get("kind") in _EXTENDED:
        _require(_SETTINGS, saved["model"], "model")
        _require({"checked_length": _count}, saved, "")
    if ("path" in saved["source"]) != ("layer" in saved["source"]):
        raise ValueError("source lacks its path or its layer")
    recovered = saved["status"] == Status.RECOVERED
    if saved.get("ok") is not recovered:
        raise ValueError("ok does not agree with status")
    if recovered and saved["model"] is None:
        raise ValueError("it is called recovered, and model is null")
    by_the_weights = "check_status" in saved["source"]
    estimate = saved["source"].get("error") if by_the_weights else saved["error_estimate"]
    estimate = math.inf if estimate is None else estimate
    if recovered and estimate > (saved["settings"]["tolerance"] or limits.DEFAULT_TOLERANCE):
        raise ValueError("it is called recovered, and error_estimate is not within the tolerance")


def _require(rule: Rule, value: Any, name: str) -> None:
    if not (rule(value) if callable(rule) else isinstance(value, dict)):
        shown = f"this {type(value).__name__}" if isinstance(value, list | dict) else repr(value)
        raise ValueError(f"{name} cannot be {shown[:40]}")
    for key, inner in () if callable(rule) else rule.items():
        field = key.removesuffix("?")
        if field in value:
            _require(inner, value[field], f"{name}.{field}".lstrip("."))
        elif field == key:
            raise ValueError(f"{name}.{field} is missing".lstrip("."))
