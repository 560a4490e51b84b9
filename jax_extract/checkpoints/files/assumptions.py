"""What the user states, with `--assume` or `assume=`, where a checkpoint does not record it."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

from jax_extract.checkpoints.files.tree import CheckpointError

_MAY_BE_ZERO = ("scan_axis", "window", "rotary", "epsilon", "lora_scale")
_CHOICES = {"pairs": ("halves", "neighbours"), "norm_kind": ("layer", "rms")}
# Other text names the checkpoint's own arrays and options, in which case matters.
_ANY_CASE = (*_CHOICES, "layout", "activation")


class Assumptions(NamedTuple):
    """The stated facts. Each is None unless it was given; docs/recipes/checkpoints.md has them."""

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
        """Checks the user's values, which may be text, and gives each the type of its field."""
        if not isinstance(given, Mapping | None):
            raise TypeError(f"assume must be a dict, such as {{'heads': 3}}, not {given!r}")
        types = cls.__annotations__
        values: dict[str, Any] = {}
        for name, value in (given or {}).items():
            if name not in types:
                raise CheckpointError(f"{name!r} cannot be assumed; choose from {', '.join(types)}")
            if value is not None and types[name] == str | None:
                values[name] = _text(name, value)
            elif value is not None:
                values[name] = _number(name, value, is_whole=types[name] == int | None)
        return cls(**values)

    @property
    def given(self) -> dict[str, Any]:
        """The assumptions that were given, as `of` takes them."""
        values = zip(self._fields, self, strict=True)
        return {name: value for name, value in values if value is not None}

    def ignores(self, *names: str) -> bool:
        """Whether the user has said that any of these has no effect."""
        return not set(names).isdisjoint((self.ignore or "").split(","))


def from_flags(flags: Iterable[str] | None) -> dict[str, str]:
    """Reads KEY=VALUE pairs, in separate flags or with commas between. Only `ignore` adds up."""
    found: dict[str, str] = {}
    # A value may hold commas too, so only one before another KEY= ends it.
    for pair in (pair for flag in flags or () for pair in re.split(r",(?=\s*[\w-]+\s*=)", flag)):
        name, _, value = (part.strip() for part in pair.partition("="))
        if not value:
            raise CheckpointError(f"--assume takes KEY=VALUE, such as heads=3, not {pair!r}")
        name = name.lower().replace("-", "_")
        if found.get(name, value) != value and name != "ignore":
            raise CheckpointError(f"--assume gives {name} twice")
        found[name] = f"{found[name]},{value}" if name == "ignore" and name in found else value
    return found


def _text(name: str, value: Any) -> str:
    text = (",".join(value) if isinstance(value, list | tuple) else str(value)).strip()
    text = text.lower() if name in _ANY_CASE else text
    if name in _CHOICES and text not in _CHOICES[name]:
        raise CheckpointError(f"{name} is {' or '.join(_CHOICES[name])}, not {text!r}")
    return re.sub(r"\s*,\s*", ",", text) if name == "ignore" else text


def _number(name: str, value: Any, is_whole: bool) -> float:
    try:
        number = 0.0 if str(value).lower() in ("none", "false") else float(str(value))
    except ValueError:
        number = math.nan
    in_range = 0 < number < math.inf or (number == 0 and name in _MAY_BE_ZERO)
    if in_range and (not is_whole or (number.is_integer() and number < 2**31)):
        return int(number) if is_whole else number
    kind = "whole number" if is_whole else "number"
    advice = "; write it with no comma, as in 10000 or 0.5" if "," in str(value) else ""
    raise CheckpointError(f"the assumed {name} must be a positive {kind}, not {value!r}{advice}")
