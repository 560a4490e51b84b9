"""trials.csv: how we write it, and how it is read back after a spreadsheet has saved it.

A spreadsheet may change the encoding, the separator and the decimal mark, and save small numbers
as it shows them, to three digits. Its user may add a title, comments and columns.
"""

import csv
import io
import json
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import msgspec

from jax_extract.disk import files
from jax_extract.engine import progress
from jax_extract.experiments import settings
from jax_extract.experiments.settings import COLUMNS, SETTINGS, Row, Trial

HEADER = f"{','.join(COLUMNS)}\n".encode()

# The settings that have a default. A log of release 0.1.0 has none of their columns.
_LATER = {name for name in SETTINGS if hasattr(Trial, name)}
_LINES_ABOVE_THE_HEADER = 20  # Room for a title and some notes.


def lines(rows: list[Row]) -> bytes:
    """Returns the lines of the file for some rows."""
    text = io.StringIO()
    writer = csv.DictWriter(text, COLUMNS, lineterminator="\n")
    for row in rows:
        writer.writerow(asdict(row) | {"ok": bool(row.ok), "seconds": f"{row.seconds:.6e}"})
    return text.getvalue().encode()


def find_header(path: Path) -> tuple[list[str], int, list[str], str]:
    """Returns a log's lines, the index of its header, the names in that, and their separator."""
    data = files.read_bytes(path)
    text = io.StringIO(data.decode(json.detect_encoding(data), "replace"), newline="").readlines()
    for index, line in enumerate(text[:_LINES_ABOVE_THE_HEADER]):
        for separator in ",;\t|":
            names = [name.strip().strip('"').lower() for name in line.split(separator)]
            if {"width", "method", "seed", "status"} <= set(names):
                return text, index, names, separator
    raise ValueError(f"{path} is not a sweep's log, since it has no such header; move it away")


def read(path: Path, trials: list[Trial]) -> list[Row]:
    """Returns the rows of a log. Notes, and a last row that was cut short, are passed over.

    A setting with three digits is taken for the one among `trials` that rounds to it.
    """
    text, top, names, separator = find_header(path)
    ours = COLUMNS if _LATER.intersection(names) else [n for n in COLUMNS if n not in _LATER]
    if wrong := [name for name in ours if names.count(name) != 1]:
        raise ValueError(
            f"{path} must have one column each for {', '.join(wrong)}; restore them, or rename "
            "any column of your own that has the name of a setting"
        )
    if not text[-1].endswith(("\r", "\n")) and text[-1].count(separator) < len(names) - 1:
        text.pop()
    body = ["" if line.startswith("#") else line for line in text[top + 1 :]]
    reader = csv.DictReader(body, names, delimiter=separator, skipinitialspace=True, strict=True)
    asked = ((name, getattr(trial, name)) for trial in trials for name in settings.REAL_SETTINGS)
    exact = {(name, f"{value:.2E}"): value for name, value in asked if value}
    try:
        rows = [_read_row(cells, ours, exact) for cells in reader if any(map(cells.get, ours))]
    except (ValueError, csv.Error) as error:
        where = f"{path}, row {top + 1 + reader.reader.line_num}"
        raise ValueError(f"{where}: {error}; mend the row, or delete it to run it again") from None
    if any(re.search(r"\d[.,]\d\dE-\d", line) for line in body):
        remedy = "Settings that match this command's get their exact values back"
        progress.tell(f"A spreadsheet rounded numbers in {path} to three digits. {remedy}.")
    return rows


def _read_row(cells: dict, ours: Sequence[str], exact: dict[tuple[str, str], float]) -> Row:
    """Returns a row from its cells, of which those named `ours` are not the user's."""
    if any(cells.get(None, ())) or None in map(cells.get, ours):
        raise ValueError("it has more or fewer cells than the header")
    fields: dict[str, object] = {"heads": None}
    for name in ours:
        cell = cells[name].strip()
        if name in settings.WHOLE_NUMBERS and re.search(r"[.,]\d{3}$", cell):
            raise ValueError(f"{name} is {cell}, which reads differently in different countries")
        if cell and name == "target":  # Our own labels never start as a formula does.
            fields[name] = re.sub(r"^[=+@-]", lambda sign: f"%{ord(sign[0]):x}", cell)
        elif cell:
            cell = cell.replace(",", ".")
            fields[name] = exact.get((name, cell), cell.lower())
    fields["ok"] = fields.get("status") == "recovered"  # Spreadsheets translate this column.
    row = msgspec.convert(fields, Row, strict=False)
    if (row.heads is None) != (row.error is None):
        raise ValueError("heads and error are blank only together, for a function")
    if not all(each >= 0 for each in (row.error or 0, row.error_estimate, row.seconds)):
        raise ValueError("error, error_estimate and seconds cannot be negative or NaN")
    return row
