"""Numbers and lists as people type them.

A comma may separate the values of a list, group thousands, or stand for a decimal point. Text that
can be read in two of those ways is refused, with a spelling of each that cannot be misread.
"""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

_LEADING_ZERO = re.compile(r"0\d")
_THOUSANDS = re.compile(r"(?<![\w.+-])[1-9]\d{0,2}(?:,\d{3})+(?!\d)")
_DECIMAL_COMMA = re.compile(r"(?<![\w.+-])(\d+),(\d+)")
_LIST_SEPARATOR = re.compile(r"\s+,\s*|,\s+")
"""Nobody writes a space inside a number, so a comma beside one can only separate values."""


def words(text: str) -> list[str]:
    """Splits a list of names. They come back in lower case, and each only once."""
    return list(dict.fromkeys(part.strip().lower() for part in text.split(",")))


def numbers(
    option: str,
    text: str,
    kind: Callable[[str], Any],
    *,
    named: dict[str, Any] | None = None,
    most: float = math.inf,
) -> list[Any]:
    """Reads a list of numbers, each of which comes back only once.

    Args:
        option: The flag, for messages.
        text: What was typed after it.
        kind: `int` or `float`.
        named: Words that the list may hold too, such as `none`, with their values.
        most: The option's largest value. `64,128` is no single number if 64128 is over this.

    >>> numbers("--width", "64,128", int, most=4096)
    [64, 128]
    """
    named = named or {}
    require_one_reading(option, text, kind, most)
    try:
        values = [named[word] if word in named else kind(word) for word in words(text)]
    except ValueError:
        allowed = "whole numbers" if kind is int else "numbers"
        if named:
            allowed = f"{', '.join(named)} or {allowed},"
        raise ValueError(
            f"{option} takes {allowed} with commas between them, not {text!r}"
        ) from None
    return list(dict.fromkeys(values))


def require_one_reading(
    option: str, text: str, kind: Callable[[str], Any], most: float = math.inf
) -> None:
    """Refuses a list in which a comma may be part of a number."""
    parts = [part.strip() for part in text.split(",")]
    runs = _LIST_SEPARATOR.split(text.strip())
    # A value such as the 001 of 0,001 belongs to no list.
    is_list = len(parts) == 1 or not any(map(_LEADING_ZERO.match, parts))
    readings = []
    if any(_may_group_thousands(run, most) for run in runs):
        readings.append(f"{_without_thousands(text)} if the comma groups thousands")
    if kind is float and "." not in text and any(map(_may_hold_a_decimal_comma, runs)):
        readings.append(f"{_with_points(text)} if it is a decimal comma")
    if is_list and not readings:
        return
    if is_list:
        readings.append(f'"{", ".join(parts)}", with the quotes, for separate values')
    advice = ", or ".join(readings) or "each number with no comma in it and no leading zero"
    raise ValueError(f"{option} {text} could be misread; write {advice}")


def require_no_comma(option: str, text: str, kind: Callable[[str], Any]) -> None:
    """Refuses a comma in an option that takes one number, and shows what may have been meant."""
    if "," not in text:
        return
    spellings = [_without_thousands(text)]
    if kind is float:
        spellings.append(_with_points(text))
    meant = " or ".join(spelling for spelling in spellings if "," not in spelling)
    advice = f"write {meant}" if meant else "give one value"
    raise ValueError(f"{option} takes one number with no comma, not {text}; {advice}")


def rejoined(arguments: Sequence[str], list_options: set[str]) -> list[str]:
    """Puts together the lists that a shell split at their spaces, as in `--width 3, 8`."""
    joined: list[str] = []
    in_list = False
    for previous, argument in itertools.pairwise(["", *arguments]):
        if in_list and previous.endswith(",") and not argument.startswith("--"):
            joined[-1] += f" {argument}"
            continue
        flag, equals, _ = argument.lower().partition("=")
        in_list = previous.lower() in list_options or (bool(equals) and flag in list_options)
        joined.append(argument)
    return joined


def _may_group_thousands(run: str, most: float) -> bool:
    first_two_groups = (match[0].split(",")[:2] for match in _THOUSANDS.finditer(run))
    return any(int("".join(groups)) <= most for groups in first_two_groups)


def _may_hold_a_decimal_comma(run: str) -> bool:
    """Tells `0,5`, `2,5e-3` and `1,5,2,5` from lists such as `0,1e-6` and `2,4,8`."""
    parts = [part for part in run.lower().split(",") if part != "none"]
    pairs = [(a, b) for a, b in itertools.pairwise(parts) if a.isdecimal() and b[:1].isdecimal()]
    # Nobody writes 0.1e-6 for 1e-7.
    pairs = [(a, b) for a, b in pairs if a != "0" or b.isdecimal()]
    if any(a == "0" or not b.isdecimal() or _LEADING_ZERO.match(b) for a, b in pairs):
        return True
    whole = [part for part in parts if part.isdecimal()]
    # Three or more whole numbers in rising or falling order are a list.
    in_order = sorted(set(whole), key=int) in (whole, whole[::-1])
    return bool(pairs) and not (len(whole) > 2 and in_order)


def _without_thousands(text: str) -> str:
    return _THOUSANDS.sub(lambda match: match[0].replace(",", ""), text)


def _with_points(text: str) -> str:
    return _DECIMAL_COMMA.sub(r"\1.\2", text)
