"""A sweep's trials, gathered over their seeds, with confidence intervals."""

import collections
import csv
import io
import math
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.stats

from jax_extract import limits
from jax_extract.experiments.settings import DTYPES, SETTINGS
from jax_extract.status import Status

AXES = tuple(name for name in SETTINGS if name != "seed")
CONFIDENCE = 0.95


class Interval(NamedTuple):
    """NaN stands for whatever the trials do not give."""

    value: float
    low: float = math.nan
    high: float = math.nan

    @classmethod
    def of_share(cls, hits: int, trials: int) -> Self:
        """Wilson's, which holds at shares of 0 and 1 too."""
        found = scipy.stats.binomtest(hits, trials).proportion_ci(CONFIDENCE, method="wilson")
        return cls(hits / trials, *map(float, found))

    @classmethod
    def of_median(cls, values: list[float]) -> Self:
        """Between two of the values, whatever their distribution. That takes six or more."""
        known = np.array([value for value in values if not math.isnan(value)])
        if not len(known):
            return cls(math.nan)
        found = scipy.stats.quantile_test(known).confidence_interval(CONFIDENCE)
        return cls(float(np.median(known)), *map(float, found))


class Cell(NamedTuple):
    """The trials that differ only in their seed.

    Attributes:
        recovered: Those that said so, and whose true error, if known, is within the tolerance.
        wrong: Those that said so, and whose true error is not.
    """

    settings: dict[str, Any]
    trials: int
    recovered: int
    wrong: int
    share: Interval
    error: Interval
    error_estimate: Interval
    queries: Interval
    failures: dict[str, int]

    @classmethod
    def of(cls, rows: list[dict[str, Any]]) -> Self:
        settings = {name: rows[0][name] for name in AXES}
        tolerance = settings["tolerance"] or limits.DEFAULT_TOLERANCE
        claims = [row["error"] for row in rows if row["status"] is Status.RECOVERED]
        wrong = sum(error > tolerance for error in claims)
        failures = (row["status"].value for row in rows if row["status"] is not Status.RECOVERED)
        return cls(
            settings,
            len(rows),
            len(claims) - wrong,
            wrong,
            Interval.of_share(len(claims) - wrong, len(rows)),
            Interval.of_median([row["error"] for row in rows]),
            Interval.of_median([row["error_estimate"] for row in rows]),
            Interval.of_median([row["queries"] + row["check_queries"] for row in rows]),
            dict(collections.Counter(failures).most_common()),
        )


def gather(rows: list[dict[str, Any]]) -> list[Cell]:
    """In order. A trial that is in the log twice counts once."""
    groups: dict[tuple[Any, ...], dict[int, dict[str, Any]]] = collections.defaultdict(dict)
    for row in rows:
        groups[tuple(rank(name, row[name]) for name in AXES)].setdefault(row["seed"], row)
    return [Cell.of(list(groups[key].values())) for key in sorted(groups)]


def rank(name: str, value: Any) -> Any:
    """What orders the values of a setting. A limit that is off lies beyond all others."""
    if name == "precision":
        return -DTYPES.index(value) if value in DTYPES else int(value)
    return math.inf if value is None else value


def varied(cells: list[Cell]) -> list[str]:
    return [name for name in AXES if len({cell.settings[name] for cell in cells}) > 1]


def shown(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or "none"
    return f"{value:,}" if isinstance(value, int) else f"{value:g}"


def as_csv(cells: list[Cell]) -> str:
    records = [_record(cell) for cell in cells]
    writer = csv.DictWriter(text := io.StringIO(), records[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def as_markdown(cells: list[Cell]) -> str:
    """The settings that all cells share stand above the table."""
    axes = varied(cells) or ["method"]
    shared = {name: value for name, value in cells[0].settings.items() if name not in axes}
    header = [*axes, "recovered", "share", "error", "estimate", "queries", "failures"]
    rows = [
        [
            *(shown(cell.settings[name]) for name in axes),
            f"{cell.recovered}/{cell.trials}",
            _bracketed(cell.share, ".2f"),
            _bracketed(cell.error, ".1e"),
            _bracketed(cell.error_estimate, ".1e"),
            _bracketed(cell.queries, ",.0f"),
            _failures(cell) or "–",
        ]
        for cell in cells
    ]
    table = "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])
    common = ", ".join(f"{n} {shown(v)}" for n, v in shared.items() if v is not None and v != 0.0)
    return (
        f"Every trial has: {common}.\n\n{table}\n"
        f"Errors and queries are medians over the seeds, and queries include the checks. Brackets "
        f"hold {CONFIDENCE:.0%} confidence intervals. A failure is no proof that a model is safe.\n"
    )


def _record(cell: Cell) -> dict[str, Any]:
    record = cell.settings | {n: getattr(cell, n) for n in ("trials", "recovered", "wrong")}
    for name in ("share", "error", "error_estimate", "queries"):
        for suffix, value in zip(("", "_low", "_high"), getattr(cell, name), strict=True):
            record[name + suffix] = None if math.isnan(value) else value
    return record | {"failures": _failures(cell)}


def _failures(cell: Cell) -> str:
    counts = cell.failures | ({"ok but over the tolerance": cell.wrong} if cell.wrong else {})
    return "; ".join(f"{count} {name}" for name, count in counts.items())


def _bracketed(interval: Interval, form: str) -> str:
    value, low, high = (format(each, form) for each in interval)
    if math.isnan(interval.low):
        return "–" if math.isnan(interval.value) else value
    return f"{value} [{low}, {high}]"
