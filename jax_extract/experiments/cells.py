"""A sweep's trials, gathered over their seeds, with confidence intervals."""

import collections
import csv
import io
import math
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.stats

from jax_extract.common import limits
from jax_extract.common.status import Status
from jax_extract.experiments.settings import DTYPES, SETTINGS

AXES = tuple(name for name in SETTINGS if name != "seed")
CONFIDENCE = 0.95

_HEADINGS = {"noise": "relative_noise"}
"""The log's `noise` is relative. Tables say so, because `--noise` alone is absolute."""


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
        recovered: Those whose true error is within the tolerance, or, where that is not known,
            that passed the final check.
        unconfirmed: Those whose model fits the answers, with neither the check nor a true error
            to confirm it. They are no failures: the model may well have been recovered.
        wrong: Those whose model fits the answers, but whose true error is over the tolerance.
        share: Of the recovered trials.
        possible_share: Of the recovered and the unconfirmed ones together.
    """

    settings: dict[str, Any]
    trials: int
    recovered: int
    unconfirmed: int
    wrong: int
    share: Interval
    possible_share: Interval
    error: Interval
    error_estimate: Interval
    queries: Interval
    failures: dict[str, int]

    @classmethod
    def of(cls, rows: list[dict[str, Any]]) -> Self:
        settings = {name: rows[0][name] for name in AXES}
        tolerance = settings["tolerance"] or limits.DEFAULT_TOLERANCE
        outcomes = collections.Counter(_outcome(row, tolerance) for row in rows)
        recovered = outcomes.pop(Status.RECOVERED, 0)
        unconfirmed = outcomes.pop(Status.UNCONFIRMED, 0)
        wrong = outcomes.pop(Status.WRONG_MODEL, 0)
        return cls(
            settings,
            len(rows),
            recovered,
            unconfirmed,
            wrong,
            Interval.of_share(recovered, len(rows)),
            Interval.of_share(recovered + unconfirmed, len(rows)),
            Interval.of_median([row["error"] for row in rows]),
            Interval.of_median([row["error_estimate"] for row in rows]),
            Interval.of_median([row["queries"] + row["check_queries"] for row in rows]),
            {status.value: count for status, count in outcomes.most_common()},
        )


def _outcome(row: dict[str, Any], tolerance: float) -> Status:
    """Lets a known true error overrule a row's status, which in earlier logs is the check's."""
    if row["error"] <= tolerance:
        return Status.RECOVERED
    if row["error"] > tolerance and row["status"] in (Status.RECOVERED, Status.UNCONFIRMED):
        return Status.WRONG_MODEL
    return row["status"]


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
    any_unconfirmed = any(cell.unconfirmed for cell in cells)
    counts = ["recovered", "unconfirmed"] if any_unconfirmed else ["recovered"]
    header = [*map(_heading, axes), *counts, "share", "error", "estimate", "queries", "failures"]
    rows = [
        [
            *(shown(cell.settings[name]) for name in axes),
            *(f"{getattr(cell, name)}/{cell.trials}" for name in counts),
            _bracketed(cell.share, ".2f"),
            _bracketed(cell.error, ".1e"),
            _bracketed(cell.error_estimate, ".1e"),
            _bracketed(cell.queries, ",.0f"),
            _failures(cell) or "–",
        ]
        for cell in cells
    ]
    table = "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])
    in_use = {name: value for name, value in shared.items() if not _is_off(name, value)}
    common = ", ".join(f"{_heading(name)} {shown(value)}" for name, value in in_use.items())
    text = (
        f"Every trial has: {common}.\n\n{table}\n"
        f"Errors and queries are medians over the seeds, and queries include the checks. Brackets "
        f"hold {CONFIDENCE:.0%} confidence intervals. A failure is no proof that a model is safe.\n"
    )
    if any_unconfirmed:
        text += (
            "\nAn unconfirmed trial found a model that fits the answers. The defence may well have "
            "failed there.\n"
        )
    return text


def _is_off(name: str, value: Any) -> bool:
    return value is None or (value == 0 and name in ("noise", "absolute_noise"))


def _heading(name: str) -> str:
    return _HEADINGS.get(name, name)


def _record(cell: Cell) -> dict[str, Any]:
    record = {_heading(name): value for name, value in cell.settings.items()}
    record |= {name: getattr(cell, name) for name in ("trials", "recovered", "wrong")}
    for name in ("share", "error", "error_estimate", "queries"):
        for suffix, value in zip(("", "_low", "_high"), getattr(cell, name), strict=True):
            record[name + suffix] = None if math.isnan(value) else value
    return record | {"failures": _failures(cell), "unconfirmed": cell.unconfirmed}


def _failures(cell: Cell) -> str:
    counts = cell.failures | ({Status.WRONG_MODEL.value: cell.wrong} if cell.wrong else {})
    return "; ".join(f"{count} {name}" for name, count in counts.items())


def _bracketed(interval: Interval, form: str) -> str:
    value, low, high = (format(each, form) for each in interval)
    if math.isnan(interval.low):
        return "–" if math.isnan(interval.value) else value
    return f"{value} [{low}, {high}]"
