"""What the user states about a checkpoint that does not record it."""

import dataclasses
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, Self

from jax_extract.checkpoints.files.tree import CheckpointError

_WHOLE = ("heads", "scan_axis", "window", "max_distance")
_REAL = ("scale", "rotary", "epsilon", "lora_scale")
_MAY_BE_ZERO = ("scan_axis", "window", "rotary", "epsilon", "lora_scale")
_CHOICES = {"pairs": ("halves", "neighbours"), "norm_kind": ("layer", "rms")}
_ANY_CASE = (*_CHOICES, "layout", "activation")
"""Other values name the checkpoint's own arrays and options, in which case matters."""

_NEXT_ASSUMPTION = re.compile(r",(?=\s*[\w-]+\s*=)")


@dataclasses.dataclass(frozen=True)
class Assumptions:
    """Each is None unless it was given. docs/recipes/checkpoints.md says what they mean."""

    heads: int | None = None
    scale: float | None = None
    rotary: float | None = None
    pairs: str | None = None
    window: int | None = None
    max_distance: int | None = None
    norm: str | None = None
    norm_kind: str | None = None
    epsilon: float | None = None
    activation: str | None = None
    scan_axis: int | None = None
    layout: str | None = None
    lora_scale: float | None = None
    ignore: str | None = None
    qkv: str | None = None
    query: str | None = None
    key: str | None = None
    value: str | None = None
    out: str | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any] | None) -> Self:
        if not isinstance(given, Mapping | None):
            raise TypeError(f"assume must be a dict, such as {{'heads': 3}}, not {given!r}")
        known = [field.name for field in dataclasses.fields(cls)]
        for name in (given := given or {}):
            if name not in known:
                raise CheckpointError(f"{name!r} cannot be assumed; choose from {', '.join(known)}")
        return cls(**{n: _parsed(n, value) for n, value in given.items() if value is not None})

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def ignores(self, *names: str) -> bool:
        return not set(names).isdisjoint((self.ignore or "").split(","))


def from_flags(flags: Iterable[str] | None) -> dict[str, str]:
    """Reads KEY=VALUE pairs, in separate flags or with commas between. Only `ignore` adds up."""
    found: dict[str, str] = {}
    for flag in (pair for text in flags or () for pair in _NEXT_ASSUMPTION.split(text)):
        name, equals, value = (part.strip() for part in flag.partition("="))
        if not (equals and value):
            raise CheckpointError(f"--assume takes KEY=VALUE, such as heads=3, not {flag!r}")
        name = name.lower().replace("-", "_")
        if found.get(name, value) != value and name != "ignore":
            raise CheckpointError(f"--assume gives {name} twice")
        found[name] = f"{found[name]},{value}" if name == "ignore" and name in found else value
    return found


def _parsed(name: str, value: Any) -> Any:
    if name not in _WHOLE + _REAL:
        text = ",".join(value) if isinstance(value, list | tuple) else str(value).strip()
        if name in _ANY_CASE:
            text = text.lower()
        if name == "ignore":
            text = ",".join(part.strip() for part in text.split(","))
        if text not in _CHOICES.get(name, (text,)):
            raise CheckpointError(f"{name} is {' or '.join(_CHOICES[name])}, not {text!r}")
        return text
    try:
        number = 0.0 if str(value).lower() in ("none", "false") else float(str(value))
    except ValueError:
        number = math.nan
    positive = 0 < number < math.inf or (number == 0 and name in _MAY_BE_ZERO)
    if not positive or (name in _WHOLE and not (number.is_integer() and number < 2**31)):
        kind = "whole number" if name in _WHOLE else "number"
        advice = "; write it with no comma, as in 10000 or 0.5" if "," in str(value) else ""
        raise CheckpointError(
            f"the assumed {name} must be a positive {kind}, not {value!r}{advice}"
        )
    return int(number) if name in _WHOLE else number
