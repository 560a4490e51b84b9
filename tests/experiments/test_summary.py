"""A sweep's confidence intervals and plots, from made-up rows."""

import csv
import itertools
import math

import numpy as np
import pytest

from jax_extract.common.status import Status
from jax_extract.experiments import plots, tables
from jax_extract.experiments.combinations import Interval, gather
from jax_extract.experiments.settings import Row


def row(seed=0, error=1e-9, status=Status.RECOVERED, method="isolation", noise=0.0, **settings):
    figures = {"error_estimate": 1e-8, "residual": 0, "queries": 90, "check_queries": 10}
    outcome = {"error": error, "ok": status is Status.RECOVERED, "status": status, "seconds": 1}
    return Row(3, 2, method, "float64", noise, seed, **settings, **figures, **outcome)


@pytest.mark.parametrize(("hits", "trials"), [(0, 10), (3, 10), (50, 50)])
def test_a_share_lies_196_deviations_from_each_end_of_its_interval(hits, trials):
    share, *ends = Interval.of_share(hits, trials)
    for end in ends:
        assert abs(end - share) == pytest.approx(1.96 * (end * (1 - end) / trials) ** 0.5, 1e-3)
    assert ends[0] < ends[1]


@pytest.mark.parametrize("count", [6, 25])
def test_the_interval_of_a_median_covers_it(count):
    draws = np.random.default_rng(0).lognormal(0, 5, (200, count))
    found = np.array([Interval.of_median(list(each)) for each in draws])
    assert 0.92 < np.mean((found[:, 1] <= 1) & (found[:, 2] >= 1)) < 1


def test_five_trials_give_no_interval_and_failures_count_as_infinite():
    value, low, high = Interval.of_median([1.0, 2.0, math.inf, math.inf, math.inf])
    assert value == math.inf
    assert np.isnan([low, high]).all()


def test_a_claim_that_the_truth_refutes_is_no_success():
    failed = row(2, math.inf, Status.BUDGET_SPENT)
    (combination,) = gather([row(0), row(0), row(1, error=0.3), failed])
    assert (
        combination.trials,
        combination.recovered,
        combination.wrong,
        combination.queries.value,
    ) == (3, 1, 1, 100)
    assert "1 wrong_model; 1 budget_spent" in tables.as_markdown([combination])


@pytest.mark.parametrize(
    ("status", "error", "tolerance", "counts"),
    [
        (Status.INSUFFICIENT_PRECISION, 2.9e-3, None, (1, 0, 0, "")),
        (Status.INSUFFICIENT_PRECISION, 2.9e-3, 1e-3, (0, 0, 0, "1 insufficient_precision")),
        (Status.UNCONFIRMED, 2.9e-3, None, (1, 0, 0, "")),
        (Status.UNCONFIRMED, 0.3, None, (0, 0, 1, "1 wrong_model")),
        (Status.UNCONFIRMED, None, None, (0, 1, 0, "")),
        (Status.WRONG_MODEL, 0.3, None, (0, 0, 1, "1 wrong_model")),
        (Status.WRONG_MODEL, 0.01, None, (0, 0, 1, "1 wrong_model")),  # A spreadsheet rounded it.
        (Status.RECOVERED, None, None, (1, 0, 0, "")),
    ],
)
def test_a_known_error_decides_the_outcome(status, error, tolerance, counts):
    (combination,) = gather([row(status=status, error=error, tolerance=tolerance)])
    assert (
        combination.recovered,
        combination.unconfirmed,
        combination.wrong,
        combination.failures,
    ) == counts


def test_unconfirmed_trials_stand_apart_in_tables_and_in_the_plot():
    statuses = (Status.RECOVERED, Status.UNCONFIRMED, Status.UNCONFIRMED, Status.BUDGET_SPENT)
    found = gather([row(seed, None, status) for seed, status in enumerate(statuses)])
    assert "| recovered | unconfirmed |" in tables.as_markdown(found)
    assert "| 1/4 | 2/4 |" in tables.as_markdown(found)
    (record,) = csv.DictReader(tables.as_csv(found).splitlines())
    assert (record["unconfirmed"], record["failures"]) == ("2", "1 budget_spent")
    figures = plots.draw(found)
    assert "estimated error" in figures["error"].axes[0].get_ylabel()
    figure = figures["success"]
    assert [y for line in figure.axes[0].lines for y in line.get_ydata()] == [0.25, 0.75]
    assert "unconfirmed" in figure.legends[0].get_texts()[-1].get_text()


def test_rounding_to_whole_numbers_is_named_as_a_shared_setting():
    assert "round_decimals 0" in tables.as_markdown(gather([row(round_decimals=0)]))


def test_the_axis_is_filled_and_equal_lines_lie_apart():
    grid = itertools.product(("auto", "isolation", "unmixing"), (0.0, 1e-12, 1e-3, 1e-2))
    found = gather([row(method=method, noise=noise) for method, noise in grid])
    for name in ("success", "error", "queries"):
        (axes,) = plots.draw(found)[name].axes
        assert [t.get_text() for t in axes.get_xticklabels()] == ["0", "1e-12", "0.001", "0.01"]
        places = np.log([line.get_xdata() for line in axes.lines])
        assert len(np.unique(places)) == 12
        assert np.ptp(places) > 0.75 * np.ptp(np.log(axes.get_xlim()))


def test_a_limit_that_is_off_comes_last_and_the_axis_can_be_chosen():
    grid = itertools.product((None, 1000, 20), (None, 4))
    found = gather([row(max_queries=most, round_digits=digits) for most, digits in grid])
    for across, ticks in ((None, ["20", "1,000", "none"]), ("round_digits", ["4", "none"])):
        (axes,) = plots.draw(found, across)["success"].axes
        assert [tick.get_text() for tick in axes.get_xticklabels()] == ticks


def test_numbers_lie_at_their_own_values():
    (axes,) = plots.draw(gather([row(noise=n) for n in (0.0, 1e-8, 1e-3, 1e-2)]))["error"].axes
    assert axes.get_xscale() == "log"
    zero, *others = axes.lines[0].get_xdata()
    assert np.allclose(others, [1e-8, 1e-3, 1e-2], atol=0)
    assert axes.get_xlim()[0] < zero < 1e-8
    (axes,) = plots.draw(gather([row(round_digits=n) for n in (2, 3, 7, None)]))["error"].axes
    assert (axes.get_xscale(), list(axes.lines[0].get_xdata())) == ("linear", [2, 3, 7, 8])


def test_a_third_setting_gets_panels_and_two_get_a_heat_map():
    grid = itertools.product((None, 4), (1e-4, 1e-3, 1e-2, 1e-1), (100, 1000, 10_000))
    found = gather(
        [
            row(error=noise * 1000 / most, round_digits=digits, noise=noise, max_queries=most)
            for digits, noise, most in grid
        ]
    )
    figures = plots.draw(found)
    titles = [axes.get_title(loc="left") for axes in figures["success"].axes]
    assert titles == ["round_digits 4", "round_digits none"]
    assert [len(axes.lines) for axes in figures["success"].axes] == [3, 3]
    assert len(figures["success"].legends[0].get_texts()) == 3
    shares = figures["map"].axes[0].images[0].get_array()
    assert shares.tolist() == [[1, 1, 0, 0], [1, 1, 1, 0], [1, 1, 1, 1]]
    assert "map" not in plots.draw(gather([row(noise=0.1), row(noise=0.2)]))
