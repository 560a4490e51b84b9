"""`jax-extract sweep`: its targets, its defences, its log and the files beside that."""

import csv
import dataclasses
import io
import math
from xml.etree import ElementTree

import numpy as np
import pytest
from flax import serialization
from matplotlib.figure import Figure

import jax_extract as jx
from jax_extract.experiments import folder, sweep, targets
from jax_extract.experiments.settings import OPTIONAL
from support import cli

SMALL = ("--width", 2, "--heads", 1, "--method", "isolation", "--seeds", 1)
FIRST_RELEASE = (
    "width,heads,method,precision,noise,seed,error,ok,status,error_estimate,residual,queries,"
    "check_queries,seconds\n2,1,isolation,float64,0.0,0,1e-15,True,recovered,1e-14,1e-15,9,6,0.25\n"
)
FUNCTION = """
import jax_extract as jx
secret = jx.Attention(W=[[[0.5, -1.0], [2.0, 0.3]]], v=[[1.0, -2.0]])
def ask(X):
    assert X.shape[1] <= 5
    return secret(X)
"""


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr(folder.plots, "draw", lambda *_: {})


def swept(out, *arguments, table="trials.csv"):
    outcome = cli("sweep", "--out", out, *arguments)
    assert outcome.exit_code == 0, outcome.output
    return list(csv.DictReader((out / table).read_text().splitlines()))


@pytest.mark.parametrize("method", ["interpolation", "isolation"])
def test_a_sweep_compiles_once_a_shape(method, compilations):
    rows = [sweep.run_trial(sweep.Trial(5, 2, method, "float64", 1e-12, seed)) for seed in range(2)]
    compilations.clear()
    rows += [
        sweep.run_trial(sweep.Trial(5, 2, method, "float64", 1e-12, seed)) for seed in range(2, 8)
    ]
    assert sum(row["ok"] for row in rows) >= 4
    # Whether a run needs its polish, or a failure its longer queries, shows only when it happens.
    assert len(compilations) <= 2


def test_an_interrupted_sweep_resumes_with_no_row_lost_or_doubled(tmp_path, monkeypatch):
    arguments = (
        "sweep",
        "--out",
        tmp_path,
        "--width",
        2,
        "--heads",
        1,
        "--precision",
        "float64,30",
        "--seeds",
        2,
    )
    log, run_trial, ran = tmp_path / "trials.csv", sweep.run_trial, []

    def interrupted(trial):
        ran.append(trial)
        if len(ran) == 4:
            raise KeyboardInterrupt
        return run_trial(trial)

    monkeypatch.setattr(sweep, "run_trial", interrupted)
    assert cli(*arguments).exit_code == 130
    kept = log.read_text().splitlines()[:3]
    log.write_bytes(log.read_bytes()[:-20])
    assert cli(*arguments).exit_code == 0
    whole = [line for line in log.read_text().splitlines() if not line.endswith("# cut short")]
    rows = list(csv.DictReader(whole))
    assert len({(row["method"], row["precision"], row["seed"]) for row in rows}) == len(rows) == 6
    assert log.read_text().splitlines()[:3] == kept
    assert len(ran) == 4 + 4
    assert all(row["ok"] == "True" and float(row["error"]) < 1e-9 for row in rows)
    assert {"success.png", "error.png"} < {path.name for path in tmp_path.iterdir()}


def test_a_sweep_leaves_a_foreign_file_alone(tmp_path):
    (tmp_path / "trials.csv").write_text("my,own\n1,2")
    assert cli("sweep", "--out", tmp_path).exit_code == 2
    assert (tmp_path / "trials.csv").read_text() == "my,own\n1,2"


def test_a_checkpoint_under_a_budget_and_a_cap(checkpoint, tmp_path, no_plots):
    grid = ("--max-queries", "50,none", "--max-token-norm", 40, "--seeds", 2)
    short, free = swept(tmp_path / "S", checkpoint, *grid, table="summary.csv")
    assert (short["recovered"], short["failures"]) == ("0", "2 budget_spent")
    assert float(short["queries"]) <= 50
    assert (free["recovered"], free["max_queries"]) == ("2", "")
    assert float(free["error"]) < 1e-9


def test_other_weights_at_the_same_path_get_their_own_rows(checkpoint, weights, tmp_path, no_plots):
    arguments = tmp_path / "S", checkpoint, "--max-queries", 0, "--seeds", 1
    assert len(swept(*arguments)) == len(swept(*arguments)) == 1
    weights["key"]["kernel"] = 2 * weights["key"]["kernel"]
    checkpoint.write_bytes(serialization.msgpack_serialize({"params": {"attn": weights}}))
    assert len({row["target"] for row in swept(*arguments)}) == 2


def test_a_function_has_an_estimate_and_no_error(tmp_path):
    (tmp_path / "my, box.py").write_text(FUNCTION)
    box = ("--python", f"{tmp_path}/my, box.py:ask", "--width", 2, "--max-length", 5)
    for _ in range(2):
        (row,) = swept(tmp_path / "S", *box, "--seeds", 1)
    assert (row["ok"], row["heads"], row["error"]) == ("True", "", "")
    assert "estimated error" in (tmp_path / "S" / "error.svg").read_text()


def test_methods_that_cannot_run_are_left_out_with_their_reason(tmp_path, no_plots):
    grid = ("--width", 6, "--heads", 1, "--method", "auto,unmixing", "--seeds", 1)
    assert "unmixing needs" in cli("sweep", "--out", tmp_path, *grid).stderr
    rows = swept(tmp_path, *grid, "--outputs", 6)
    assert [row["method"] for row in rows] == ["auto", "auto", "unmixing"]
    assert all(row["ok"] == "True" and float(row["error"]) < 1e-9 for row in rows)


@pytest.mark.parametrize(
    ("defence", "deviation"),
    [
        ({"noise": 1e-3}, 1e-3 * 3.0),
        ({"absolute_noise": 1e-3}, 1e-3),
        ({"noise": 1e-3, "absolute_noise": 4e-3}, 5e-3),
        ({"round_digits": 3}, 1e-2 / 12**0.5),
        ({"round_decimals": 3}, 1e-3 / 12**0.5),
    ],
    ids=str,
)
def test_each_defence_reaches_the_black_box(defence, deviation, monkeypatch):
    X = np.random.default_rng(0).uniform(2.9, 3.1, (4000, 1, 1))

    def look(oracle, method, **options):
        assert np.std(oracle(X) - X[:, 0, 0]) == pytest.approx(deviation, rel=0.05)
        assert (oracle.max_token_norm, options["tolerance"]) == (4, 0.5)
        raise StopIteration

    monkeypatch.setattr(sweep, "extract", look)
    target = targets.of_function("last", lambda X: X[:, -1, 0], None, False)
    settings = {"noise": 0.0, "seed": 0, "max_token_norm": 4, "tolerance": 0.5} | defence
    with pytest.raises(StopIteration):
        sweep.run_trial(sweep.Trial(1, None, "auto", "float64", target=target, **settings))


def test_an_old_log_takes_new_settings_once_it_has_their_columns(tmp_path, no_plots):
    log = tmp_path / "trials.csv"
    log.write_text(FIRST_RELEASE)
    refused = cli("sweep", "--out", tmp_path, *SMALL, "--round-digits", "none,9")
    assert (refused.exit_code, log.read_text()) == (2, FIRST_RELEASE)
    assert ", ".join(OPTIONAL) in refused.stderr
    header, row = FIRST_RELEASE.split()
    log.write_text(f"{header},{','.join(OPTIONAL)}\n{row}{',' * len(OPTIONAL)}\n")
    rows = swept(tmp_path, *SMALL, "--round-digits", "none,9")
    assert [row["round_digits"] for row in rows] == ["", "9"]


def test_a_users_column_with_the_name_of_a_new_setting_stays_theirs(tmp_path, no_plots):
    header, row = FIRST_RELEASE.split()
    (tmp_path / "trials.csv").write_text(f"{header},target\n{row},my notes\n")
    assert [row["target"] for row in swept(tmp_path, *SMALL, "--seeds", 2)] == ["my notes", ""]


def test_settings_that_a_spreadsheet_rounded_are_not_run_again(tmp_path, no_plots):
    grid = (*SMALL, "--absolute-noise", 3.162e-9, "--max-token-norm", 12.345, "--max-queries", 0)
    swept(tmp_path, *grid)
    log = tmp_path / "trials.csv"
    log.write_text(log.read_text().replace("3.162e-09", "3.16E-09"))
    assert len(swept(tmp_path, *grid)) == 1


def test_a_changed_or_foreign_table_or_plot_stays(tmp_path):
    (tmp_path / "summary.csv").write_text("mine")
    swept(tmp_path, *SMALL, "--max-queries", 0)
    assert ElementTree.parse(tmp_path / "success.svg").getroot().tag.endswith("svg")
    (tmp_path / "success.svg").write_text("retouched")
    outcome = cli("sweep", "--out", tmp_path, *SMALL, "--max-queries", 0, "--seeds", 2)
    assert [line.split()[0] for line in outcome.stderr.splitlines()] == [
        "success.svg",
        "summary.csv",
    ]
    assert (tmp_path / "summary.csv").read_text() == "mine"
    assert (tmp_path / "success.svg").read_text() == "retouched"
    assert "| 0/2 |" in (tmp_path / "summary.md").read_text()


@pytest.mark.parametrize("name", ["error.png", "success.png"])
def test_a_users_picture_of_the_size_of_ours_stays(name, tmp_path):
    picture = io.BytesIO()
    Figure(figsize=(7.5, 4), dpi=130).savefig(picture)  # 975 × 520
    (tmp_path / name).write_bytes(picture.getvalue())
    (tmp_path / "trials.csv").write_text(FIRST_RELEASE)
    outcome = cli("sweep", "--out", tmp_path, *SMALL)
    assert (outcome.exit_code, outcome.stderr.split()[0]) == (0, name)
    assert (tmp_path / name).read_bytes() == picture.getvalue()
    assert "| 1/1 |" in (tmp_path / "summary.md").read_text()


@pytest.mark.parametrize(
    ("options", "relative", "absolute"),
    [
        (("--noise", 1e-3), "0.0", "0.001"),
        (("--noise", 1e-3, "--relative-noise"), "0.001", "0.0"),
        (("--absolute-noise", 1e-3), "0.0", "0.001"),
        (("--noise", 1e-3, "--relative-noise", "--absolute-noise", 0.5), "0.001", "0.5"),
    ],
)
def test_noise_is_absolute_unless_it_is_called_relative(
    options, relative, absolute, tmp_path, no_plots
):
    arguments = tmp_path, *SMALL, "--max-queries", 0, *options
    (row,) = swept(*arguments)
    assert (row["noise"], row["absolute_noise"]) == (relative, absolute)
    (cell,) = swept(*arguments, table="summary.csv")
    assert (cell["relative_noise"], cell["absolute_noise"]) == (relative, absolute)
    table = (tmp_path / "summary.md").read_text()
    assert (f"relative_noise {relative}" in table) == (relative != "0.0")


@pytest.mark.parametrize(
    ("options", "axis"),
    [
        (("--noise", "0,1e-3", "--across", "noise"), "absolute_noise"),
        (("--noise", "0,1e-3", "--relative-noise", "--across", "Noise"), "noise"),
        (("--noise", "1e-3", "--relative-noise", "--across", "relative-noise"), "noise"),
    ],
)
def test_across_noise_follows_the_noise_that_was_swept(options, axis, tmp_path, monkeypatch):
    axes = []
    monkeypatch.setattr(folder.plots, "draw", lambda found, across: axes.append(across) or {})
    swept(tmp_path, *SMALL, "--max-queries", 0, *options)
    swept(tmp_path, *SMALL, "--max-queries", 0, "--across", "noise")
    assert axes == [axis, axis]


def test_a_log_with_only_relative_noise_names_the_switch(tmp_path):
    (tmp_path / "trials.csv").write_text(FIRST_RELEASE)
    refused = cli("sweep", "--out", tmp_path, *SMALL, "--noise", "0,1e-6")
    assert (refused.exit_code, "--relative-noise" in refused.stderr) == (2, True)


@pytest.fixture
def ends_with(monkeypatch):
    """Makes every extraction end with a given status, and with its W scaled by a given factor."""

    def arrange(status, factor=1.0):
        def extract(*arguments, **options):
            result = jx.extract(*arguments, **options)
            model = jx.Attention(factor * result.model.W, result.model.v)
            return dataclasses.replace(result, status=status, model=model)

        monkeypatch.setattr(sweep, "extract", extract)

    return arrange


@pytest.mark.parametrize(
    ("status", "factor", "logged", "recovered"),
    [
        (jx.Status.INSUFFICIENT_PRECISION, 1.001, ("True", "recovered"), "1"),
        (jx.Status.RECOVERED, 1.5, ("False", "wrong_model"), "0"),
    ],
)
def test_the_true_weights_decide_a_row(
    status, factor, logged, recovered, ends_with, tmp_path, no_plots
):
    ends_with(status, factor)
    (row,) = swept(tmp_path, *SMALL)
    assert (row["ok"], row["status"]) == logged
    assert swept(tmp_path, *SMALL, table="summary.csv")[0]["recovered"] == recovered


def test_a_small_error_that_the_weights_do_not_accept_is_no_recovery(ends_with, monkeypatch):
    ends_with(jx.Status.INSUFFICIENT_PRECISION)
    monkeypatch.setattr(sweep, "judged", lambda result, truth: result)
    assert sweep.run_trial(sweep.Trial(2, 1, "isolation", "float64", 0.0, 0))["error"] == math.inf


def test_an_unconfirmed_function_is_not_called_a_failure(ends_with, tmp_path, no_plots):
    ends_with(jx.Status.UNCONFIRMED)
    (tmp_path / "box.py").write_text(FUNCTION)
    box = ("--python", f"{tmp_path}/box.py:ask", "--width", 2, "--max-length", 5, "--seeds", 1)
    shown = cli("sweep", "--out", tmp_path / "S", *box).stdout
    assert "1, which may well have been recovered" in shown
    assert "failure" not in shown


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("model.msgpack", "--heads", 2), "--heads does not go with a checkpoint"),
        (("--layer", 0), "give a checkpoint"),
        (("--python", "math:sin"), "needs --width"),
        (("--python", "math:sin", "--width", 2, "--precision", 30), "no trial can be run"),
        (("--round-decimals", "1.5"), "whole numbers"),
        (("--round-digits", 0), "at least 1"),
        (("--max-token-norm", "nan"), "finite"),
        (("--max-length", 0), "at least 1"),
        (("--method", "guess"), "unmixing"),
        (("--across", "seed"), "max_queries"),
        (("--relative-noise",), "needs --noise"),
        (("--noise", 0.1, "--absolute-noise", 0.2), "add --relative-noise"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(arguments, words, tmp_path):
    outcome = cli("sweep", "--out", tmp_path / "S", *arguments)
    assert (outcome.exit_code, (tmp_path / "S").exists()) == (2, False)
    assert words in outcome.stderr
