"""The tables of a sweep, with a row for each combination of settings."""

import csv
import io
import math
from typing import Any

from jax_extract.experiments.combinations import CONFIDENCE, Combination, Interval, varied

_NOTES = (
    "Errors and queries are medians over the seeds, and queries include the checks. Brackets hold "
    f"{CONFIDENCE:.0%} confidence intervals. An unconfirmed trial found a model that fits, and may "
    "well have recovered it. A failure is no proof that a model is safe.\n"
)


def as_csv(found: list[Combination]) -> str:
    """Returns summary.csv, which has every setting and figure."""
    records = [_record(each) for each in found]
    text = io.StringIO()
    writer = csv.DictWriter(text, records[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def _record(each: Combination) -> dict[str, Any]:
    record = {heading(name): value for name, value in each.settings.items()}
    record |= {"trials": each.trials, "recovered": each.recovered, "wrong": each.wrong}
    for name in ("share", "error", "error_estimate", "queries"):
        for suffix, value in zip(("", "_low", "_high"), getattr(each, name), strict=True):
            record[name + suffix] = None if math.isnan(value) else value
    return record | {"failures": each.failures, "unconfirmed": each.unconfirmed}


def as_markdown(found: list[Combination]) -> str:
    """Returns summary.md. The settings that all rows share stand above the table."""
    axes = varied(found) or ["method"]
    figures = ["recovered", "unconfirmed", "share", "error", "estimate", "queries", "failures"]
    header = [*map(heading, axes), *figures]
    rows = [header, ["---"] * len(header)]
    for each in found:
        row = [shown(each.settings[name]) for name in axes]
        row += [f"{each.recovered}/{each.trials}", f"{each.unconfirmed}/{each.trials}"]
        row += [_bracketed(each.share, ".2f"), _bracketed(each.error, ".1e")]
        row += [_bracketed(each.error_estimate, ".1e"), _bracketed(each.queries, ",.0f")]
        rows.append([*row, each.failures or "–"])
    shared = [
        f"{heading(name)} {shown(value)}"
        for name, value in found[0].settings.items()
        if name not in axes and value != (0 if name.endswith("noise") else None)
    ]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return f"Every trial has: {', '.join(shared)}.\n\n{table}\n{_NOTES}"


def heading(setting: str) -> str:
    """Returns a setting's name. `noise` is called relative, since --noise alone is absolute."""
    return "relative_noise" if setting == "noise" else setting


def shown(value: Any) -> str:
    """Returns the value of a setting as tables and plots show it."""
    if value is None or isinstance(value, str):
        return value or "none"
    return f"{value:,}" if isinstance(value, int) else f"{value:g}"


def _bracketed(interval: Interval, form: str) -> str:
    value, low, high = (format(each, form) for each in interval)
    if math.isnan(interval.low):
        return "–" if math.isnan(interval.value) else value
    return f"{value} [{low}, {high}]"
