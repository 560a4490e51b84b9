"""The options of a config.json, each checked for its kind as it is read."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jax_extract.checkpoints.files.tree import CheckpointError

_MOST_DIGITS = 9  # No size comes near, and a longer number could overflow an array's index.
_LARGEST = 1e38  # Libraries hold these numbers in float32, and their products then fit float64.
_LONGEST_SHOWN = 40  # Characters of a value in a message, which is one line.


class Config(NamedTuple):
    """The `options` are empty if there is no file at `path`.

    An option that is absent has its library's default. One that is null is refused, unless the
    library gives null a meaning, which the reader says with `nullable`.
    """

    options: Mapping[str, Any]
    path: Path

    def spelling(self, *names: str) -> str | None:
        """Return the first of these options that is given and is not null."""
        return next((name for name in names if self.options.get(name) is not None), None)

    def whole(self, name: str | None, default: int, nullable: bool = False, least: int = 1) -> int:
        if name is None or name not in self.options or (nullable and self.options[name] is None):
            return default
        text = str(self.options[name]).strip().removesuffix(".0")
        if not (text.isdecimal() and len(text) <= _MOST_DIGITS and int(text) >= least):
            value = shown(self.options[name])
            raise CheckpointError(f"{self.path} gives {name} as {value}; it must be a whole number")
        return int(text)

    def number(self, name: str, default: float = math.nan, nullable: bool = False) -> float:
        """Return a positive number. With no default, the option must be given."""
        given = self.options.get(name, default)
        if nullable and given is None:
            return default
        try:
            value = math.nan if isinstance(given, bool) else float(given)
        except (TypeError, ValueError, OverflowError):
            value = math.nan
        if not 1 / _LARGEST < value < _LARGEST:
            raise CheckpointError(
                f"{self.path} must give {name} as a positive number that float32 holds"
            )
        return value

    def switch(self, name: str, default: bool) -> bool:
        value = self.options.get(name, default)
        if value not in (True, False):
            raise CheckpointError(
                f"{self.path} gives {name} as {shown(value)}; it must be true or false"
            )
        return bool(value)

    def entry(self, name: str, index: int, choices: tuple[Any, ...]) -> Any:
        """Return one layer's entry in an option that lists them all."""
        entries = self.options[name]
        if not (isinstance(entries, list) and index < len(entries) and entries[index] in choices):
            wanted = " or ".join(map(shown, choices))
            raise CheckpointError(f"{self.path} must list {wanted} for layer {index} in {name}")
        return entries[index]


def shown(value: Any) -> str:
    """Return the start of a value, as JSON writes it."""
    text = json.dumps(value)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}…"


def sections(options: Any) -> Iterator[Mapping[str, Any]]:
    """Yield the options and every section that is nested in them, outermost first."""
    waiting = [options]
    for each in waiting:
        if isinstance(each, Mapping):
            yield each
            waiting.extend(each.values())
        elif isinstance(each, list):
            waiting.extend(each)
