"""A sweep's trials.csv, as we write it and as spreadsheets and Windows save it again.

Rows are only ever appended, in the file's own encoding, separator and order of columns, so that
a user's notes and columns survive.
"""

import contextlib
import csv
import dataclasses
import io
import math
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from jax_extract.common.status import Status
from jax_extract.disk import files
from jax_extract.experiments.settings import DTYPES, METHODS, OPTIONAL, REAL_SETTINGS, SETTINGS

FIGURES = ("ok", "status", "error_estimate", "residual", "queries", "check_queries", "seconds")
COLUMNS = (*SETTINGS, "error", *FIGURES)
_REQUIRED = tuple(name for name in COLUMNS if name not in OPTIONAL)

_CUT_SHORT = "# cut short"
"""Ends a line that stopped in the middle of a row. It is kept, since it may be a user's."""

_LINES_ABOVE_THE_HEADER = 20


def _number(cell: str) -> float:
    if "_" in cell or not (number := float(cell.replace(",", "."))) >= 0:
        raise ValueError
    return number


def _whole(cell: str) -> int:
    # 1,000 and 1.000 are a thousand or one, depending on the country.
    if re.search(r"[.,]\d{3}$", cell) or not _number(cell).is_integer():
        raise ValueError
    return int(_number(cell))


def _finite(cell: str) -> float:
    return _number(cell) if _number(cell) < math.inf else _whole(cell)


def _method(cell: str) -> str:
    return {name: name for name in METHODS}[cell.lower()]


def _precision(cell: str) -> str:
    return cell.lower() if cell.lower() in DTYPES else str(_whole(cell))


def _or_blank(read: Callable[[str], Any], blank: Any = None) -> Callable[[str], Any]:
    return lambda cell: read(cell) if cell else blank


def _or_unknown(read: Callable[[str], float]) -> Callable[[str], float]:
    """For figures that only the summary uses. One that a spreadsheet garbled stops no sweep."""

    def lenient(cell: str) -> float:
        with contextlib.suppress(ValueError):
            return read(cell)
        return math.nan

    return lenient


_READERS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("width", "heads", "seed"), _whole),
    "method": _method,
    "precision": _precision,
    "noise": _finite,
    "error": _number,
    "status": lambda cell: Status(cell.lower()),
    "target": _or_blank(str, OPTIONAL["target"]),
    "absolute_noise": _or_blank(_finite, 0.0),
    **dict.fromkeys(("round_digits", "round_decimals", "max_queries"), _or_blank(_whole)),
    **dict.fromkeys(("max_token_norm", "tolerance"), _or_blank(_finite)),
    **dict.fromkeys(("queries", "check_queries"), _or_unknown(_whole)),
    "error_estimate": _or_unknown(_number),
}
"""The columns that are read back. `ok` is not among them: spreadsheets translate it."""

_OF_A_FUNCTION = {"heads": _or_blank(_whole), "error": _or_blank(_number, math.nan)}
"""A user's function has no weights to tell these."""


@dataclasses.dataclass(frozen=True)
class Log:
    """`rows` are the trials that the file held when it was opened; the rest is its dialect."""

    path: Path
    rows: list[dict[str, Any]]
    columns: tuple[str, ...] = COLUMNS
    encoding: str = "utf-8"
    separator: str = ","
    newline: str = "\n"
    decimal_mark: str = "."

    @property
    def ours(self) -> tuple[str, ...]:
        """In a log of release 0.1.0, a column with the name of a later setting is the user's."""
        return COLUMNS if set(COLUMNS) <= set(self.columns) else _REQUIRED

    def require_columns(self, settings: dict[str, Any]) -> None:
        for name, default in OPTIONAL.items():
            if settings[name] != default and name not in self.ours:
                raise ValueError(
                    f"{self.path} has no column of ours for {name}; give another --out, or add "
                    f"empty columns named {', '.join(OPTIONAL)}"
                    + (". Its noise is that of --relative-noise" * (name == "absolute_noise"))
                )

    def append(self, row: dict[str, Any]) -> None:
        def cell(name: str) -> Any:
            value = row[name] if name in self.ours else None
            if not isinstance(value, float):
                return value
            return (f"{value:.6e}" if name == "seconds" else str(value)).replace(
                ".", self.decimal_mark
            )

        line = io.StringIO()
        writer = csv.writer(line, delimiter=self.separator, lineterminator=self.newline)
        writer.writerow(map(cell, self.columns))
        self.write(line.getvalue())

    def write(self, text: str) -> None:
        with self.path.open("ab") as file:
            file.write(text.encode(self.encoding))
            file.flush()
            os.fsync(file.fileno())


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other sweeps away from a log."""
    try:
        with files.lock_beside(path):
            yield
    except filelock.Timeout:
        raise ValueError(f"another sweep is writing {path}") from None


def resume(path: Path) -> Log:
    """Open a log, or start one. A last line with no ending gets one, and is never removed."""
    data = files.read_bytes(path) if os.path.lexists(path) else b""
    if not data:
        log = Log(path, [])
        log.write(",".join(COLUMNS) + "\n")
        return log
    encoding = files.encoding_of(data)
    lines = io.StringIO(data.decode(encoding, errors="replace"), newline="").readlines()
    top, log = _find_header(path, lines, encoding)
    table = _cells(log, lines, top + 1)
    unended = not lines[-1].endswith(("\r", "\n"))
    torn = unended and len(table) > 0 and _is_torn(log, table[-1][1])
    table = table[: len(table) - torn]
    rows = [_read_row(log, *numbered) for numbered in table if _is_trial(log, numbered[1])]
    commas = any(re.fullmatch(r"\d+,\d+.*", cell) for _, cells in table for cell in cells)
    if encoding.startswith("utf-16") and len(data) % 2:
        os.truncate(path, len(data) + 1)  # Adds a zero byte, to complete half a character.
    if unended:
        log.write(f" {_CUT_SHORT}" * torn + log.newline)
    return dataclasses.replace(log, rows=rows, decimal_mark="," if commas else ".")


def _find_header(path: Path, lines: list[str], encoding: str) -> tuple[int, Log]:
    for index, line in enumerate(lines[:_LINES_ABOVE_THE_HEADER]):
        text = line.removeprefix("\ufeff").rstrip("\r\n")
        for separator in ",;\t|":
            columns = tuple(name.strip().strip('"').lower() for name in text.split(separator))
            if all(columns.count(name) == 1 for name in _REQUIRED):
                newline = line[len(line.rstrip("\r\n")) :] or "\n"
                return index, Log(path, [], columns, encoding, separator, newline)
    raise ValueError(
        f"{path} is not a sweep's log: it has no header with {', '.join(_REQUIRED)}; move it away"
    )


def _cells(log: Log, lines: list[str], start: int) -> list[tuple[int, list[str]]]:
    """The rows from line `start` on, each with its number as an editor shows it."""
    reader = csv.reader(lines[start:], delimiter=log.separator, skipinitialspace=True, strict=True)
    try:
        return [(start + reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise ValueError(f"{log.path}, row {start + reader.line_num}: {error}") from None


def _is_trial(log: Log, cells: list[str]) -> bool:
    """Passes over blank rows, comments, rows cut short, and those with only a user's columns."""
    if any(cell.endswith(_CUT_SHORT) for cell in cells):
        return False
    filled = (cell for name, cell in zip(log.columns, cells, strict=False) if name in log.ours)
    return any(filled) and not cells[0].startswith("#")


def _is_torn(log: Log, cells: list[str]) -> bool:
    """Whether a line with no ending reads as the start of a trial's row, and lacks some cells."""
    if len(cells) >= len(log.columns) or not _is_trial(log, cells):
        return False
    last = dict(zip(log.columns, cells, strict=False))
    try:
        for name in list(last)[: max(len(last) - 1, 1)]:
            (_READERS | _OF_A_FUNCTION).get(name, str)(last[name])
    except (ValueError, KeyError):
        return False
    return True


def _read_row(log: Log, number: int, cells: list[str]) -> dict[str, Any]:
    where, remedy = f"{log.path}, row {number}", "mend the row, or delete it to run it again"
    if len(cells) < len(log.columns) or any(cells[len(log.columns) :]):
        raise ValueError(f"{where} has {len(cells)} cells, not {len(log.columns)}; {remedy}")
    named = dict.fromkeys(COLUMNS, "")
    named |= {n: cell for n, cell in zip(log.columns, cells, strict=False) if n in log.ours}
    # A spreadsheet saves a small number as it shows it, to three digits.
    rounded = (name for name in REAL_SETTINGS if re.fullmatch(r"\d[.,]\d\dE-\d+", named[name]))
    row: dict[str, Any] = {"rounded": tuple(rounded)}
    for name, read in (
        _READERS if named["heads"] or not named["target"] else _READERS | _OF_A_FUNCTION
    ).items():
        try:
            row[name] = read(named[name])
        except (ValueError, KeyError):
            found = repr(named[name][:40]) if named[name] else "blank"
            raise ValueError(f"{where}: {name} cannot be {found}; {remedy}") from None
    return row
