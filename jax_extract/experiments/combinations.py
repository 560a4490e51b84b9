"""A sweep's trials, gathered over their seeds, with confidence intervals."""

import collections
import math
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.stats

from jax_extract.common import limits
from jax_extract.common.status import Status
from jax_extract.experiments.settings import AXES, DTYPES, Row

CONFIDENCE = 0.95  # The usual level.


class Interval(NamedTuple):
    """A figure with its confidence interval. NaN stands for whatever the trials do not give."""

    value: float
    low: float = math.nan
    high: float = math.nan

    @classmethod
    def of_share(cls, hits: int, trials: int) -> Self:
        """Returns Wilson's interval, which holds at shares of 0 and 1 too."""
        found = scipy.stats.binomtest(hits, trials).proportion_ci(CONFIDENCE, method="wilson")
        return cls(hits / trials, *map(float, found))

    @classmethod
    def of_median(cls, values: list[Any]) -> Self:
        """Returns an interval between two of the values, for any distribution. It takes six."""
        known = [value for value in values if value is not None]
        if not known:
            return cls(math.nan)
        found = scipy.stats.quantile_test(known).confidence_interval(CONFIDENCE)
        return cls(float(np.median(known)), *map(float, found))


class Combination:
    """The trials that differ only in their seed.

    Attributes:
        recovered: Those whose true error is within the tolerance, or, where that is not known,
            that passed the final check.
        unconfirmed: Those whose model fits the answers, with neither the check nor a true error
            to confirm it. They are no failures: the model may well have been recovered.
        wrong: Those whose model fits the answers, but whose true error is over the tolerance.
        failures: The count of each status other than the first two, commonest first.
        share: Of the recovered trials. `error`, `error_estimate` and `queries` are medians.
    """

    def __init__(self, rows: list[Row]) -> None:
        outcomes = collections.Counter(map(_outcome, rows))
        self.settings = {name: getattr(rows[0], name) for name in AXES}
        self.trials = len(rows)
        self.recovered = outcomes.pop(Status.RECOVERED, 0)
        self.unconfirmed = outcomes.pop(Status.UNCONFIRMED, 0)
        self.wrong = outcomes[Status.WRONG_MODEL]
        self.failures = "; ".join(f"{count} {status}" for status, count in outcomes.most_common())
        self.share = Interval.of_share(self.recovered, self.trials)
        self.error = Interval.of_median([row.error for row in rows])
        self.error_estimate = Interval.of_median([row.error_estimate for row in rows])
        self.queries = Interval.of_median([row.queries + row.check_queries for row in rows])


def _outcome(row: Row) -> str:
    """Lets a known true error overrule a row's status, which in older logs is the check's alone."""
    if row.error is None or row.status == Status.WRONG_MODEL:
        return row.status
    if row.error <= (row.tolerance or limits.DEFAULT_TOLERANCE):
        return Status.RECOVERED
    fits = row.status in (Status.RECOVERED, Status.UNCONFIRMED)
    return Status.WRONG_MODEL if fits else row.status


def gather(rows: list[Row]) -> list[Combination]:
    """Returns the combinations in a log, in order. A trial that is there twice counts once."""
    groups: dict[tuple[Any, ...], dict[int, Row]] = collections.defaultdict(dict)
    for row in rows:
        groups[tuple(sort_key(name, getattr(row, name)) for name in AXES)].setdefault(row.seed, row)
    return [Combination(list(groups[key].values())) for key in sorted(groups)]


def sort_key(name: str, value: Any) -> Any:
    """Returns what orders the values of a setting. A limit that is off lies beyond all others."""
    if name == "precision":
        return -DTYPES.index(value) if value in DTYPES else int(value)
    return math.inf if value is None else value


def varied(found: list[Combination]) -> list[str]:
    """Returns the settings that have more than one value."""
    return [name for name in AXES if len({each.settings[name] for each in found}) > 1]
