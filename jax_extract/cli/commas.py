"""Numbers and lists as people type them.

A comma may separate the values of a list, group thousands, or stand for a decimal point. Text that
can be read in two of those ways is refused, with a spelling of each that cannot be misread.
"""

import contextlib
import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

import typer

_LEADING_ZERO = re.compile(r"0\d")
_THOUSANDS = re.compile(r"(?<![\w.+-])[1-9]\d{0,2}(?:,\d{3})+(?!\d)")
_DECIMAL_COMMA = re.compile(r"(?<![\w.+-])(\d+),(\d+)")
# Nobody writes a space inside a number, so a comma beside one can only separate values.
_LIST_SEPARATOR = re.compile(r"\s+,\s*|,\s+")


def words(text: str) -> list[str]:
    """Splits a list of names. They come back in lower case, and each only once."""
    return list(dict.fromkeys(part.strip().lower() for part in text.split(",")))


def numbers(option: str, text: str, kind: type, most: float = math.inf, **named: Any) -> list[Any]:
    """Reads a list of numbers, each of which comes back only once.

    Args:
        option: The flag, for messages.
        text: What was typed after it.
        kind: `int` or `float`.
        most: The option's largest value. `64,128` is no single number if 64128 is over this.
        named: Words that the list may hold too, such as `none`, with their values.

    >>> numbers("--width", "64,128", int, most=4096)
    [64, 128]
    """
    if advice := _advice_if_ambiguous(text, kind, most):
        raise ValueError(f"{option} {text} could be misread; write {advice}")
    try:
        values = [named[word] if word in named else kind(word) for word in words(text)]
    except ValueError:
        allowed = " or ".join([*named, "whole numbers" if kind is int else "numbers"])
        raise ValueError(f"{option} takes {allowed}, between commas, not {text!r}") from None
    return list(dict.fromkeys(values))


def one_number(text: Any, kind: type) -> Any:
    """Reads one number. If it has a comma, the error shows what may have been meant."""
    with contextlib.suppress(ValueError):
        return kind(text)
    spellings = [_without_thousands(text), *([_with_points(text)] if kind is float else [])]
    meant = " or ".join(each for each in spellings if each != text and "," not in each)
    advice = f"write {meant}" if meant else "give one value"
    wanted = "a whole number" if kind is int else "a number"
    raise typer.BadParameter(f"{text!r} is not {wanted}; {advice}.")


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


def _advice_if_ambiguous(text: str, kind: type, most: float) -> str | None:
    """Returns a safe spelling of each reading of a list, or None if it has only one."""
    parts = [part.strip() for part in text.split(",")]
    runs = _LIST_SEPARATOR.split(text.strip())
    readings = []
    if any(_may_group_thousands(run, most) for run in runs):
        readings.append(f"{_without_thousands(text)} if the comma groups thousands")
    if kind is float and "." not in text and any(map(_may_hold_a_decimal_comma, runs)):
        readings.append(f"{_with_points(text)} if it is a decimal comma")
    if len(parts) > 1 and any(map(_LEADING_ZERO.match, parts)):  # The 001 of 0,001 is in no list.
        return ", or ".join(readings) or "each number with no comma in it and no leading zero"
    as_list = f'"{", ".join(parts)}", with the quotes, for separate values'
    return ", or ".join([*readings, as_list]) if readings else None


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
