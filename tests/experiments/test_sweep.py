"""`jax-extract sweep`: its targets, its defences, its progress and the files that it writes."""

import dataclasses
import io
import itertools
import math
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.figure import Figure

import jax_extract as jx
from benchmarks.targets import gaussian
from checkpoints.writers import written
from jax_extract.experiments import plots, sweep
from jax_extract.experiments.settings import Trial
from jax_extract.experiments.targets import RandomLayers, UserFunction
from support import cli, numpy_box

SMALL = ("--width", 2, "--heads", 1, "--method", "isolation", "--max-length", 8, "--seeds", 1)
FUNCTION = ("--python", "box:ask", "--width", 2, "--max-length", 8, "--seeds", 1)
RANDOM = RandomLayers(widths=[2], accepts={"max_length": 8})


@pytest.mark.parametrize("method", ["interpolation", "isolation"])
def test_trials_of_one_shape_share_their_compilations(method, compilations):
    def run(seeds):
        return [sweep.run_trial(RANDOM, Trial(2, 1, method, "float64", 0.0, k)) for k in seeds]

    run(range(2))
    compilations.clear()
    assert all(row.ok and row.error < 1e-9 for row in run(range(2, 6)))
    # Whether a run needs its polish shows only when it happens.
    assert len(compilations) <= 2


def test_a_grid_of_methods_and_precisions(swept, no_plots):
    rows = swept(*SMALL[:4], *SMALL[6:], "--precision", "float64,30")
    assert [(row["method"], row["precision"]) for row in rows] == [
        ("interpolation", "float64"),
        ("interpolation", "30"),
        ("isolation", "float64"),
    ]
    assert all(row["ok"] == "True" and float(row["error"]) < 1e-9 for row in rows)


@pytest.mark.parametrize(("dtype", "outputs"), [("float64", 3), ("bfloat16", None)])
def test_a_random_layer_answers_as_its_truth_does(dtype, outputs):
    target = RandomLayers(widths=[2], outputs=outputs, accepts={})
    oracle, truth = target.oracle(Trial(2, 2, "auto", dtype, 0.0, 0))
    X = np.random.default_rng(0).normal(size=(4, 3, 2)) / 4
    np.testing.assert_allclose(oracle(X), truth(X), atol=30 * oracle.epsilon)


def test_a_checkpoint_under_a_budget(checkpoint, swept, no_plots):
    grid = ("--max-queries", "50,none", "--max-length", 8, "--seeds", 2)
    short, free = swept(checkpoint, *grid, table="summary.csv")
    assert (short["recovered"], short["failures"]) == ("0", "2 budget_spent")
    assert float(short["queries"]) <= 50
    assert (free["recovered"], free["max_queries"]) == ("2", "")
    assert float(free["error"]) < 1e-9


def test_a_function_has_an_estimate_and_no_error(swept, serve, no_plots):
    serve(numpy_box(gaussian(2, 1, 0)))
    for _ in range(2):
        (row,) = swept(*FUNCTION)
    assert (row["ok"], row["heads"], row["error"]) == ("True", "", "")
    assert float(row["error_estimate"]) < 1e-9


@pytest.mark.parametrize(
    ("options", "methods", "reason"),
    [
        ((), ["auto", "fit"], "unmixing needs a width of 4 and 3 outputs"),
        (("--outputs", 6, "--scope", "block"), ["auto", "unmixing"], "fit cannot read a whole"),
    ],
)
def test_methods_that_cannot_run_are_left_out_with_their_reason(
    options, methods, reason, swept, serve, tmp_path, no_plots
):
    serve(lambda X: X[:, -1] if options else X[:, -1, 0])
    command = *FUNCTION, "--width", 6, "--method", "auto,unmixing,fit", "--max-queries", 0, *options
    assert reason in cli("sweep", "--out", tmp_path / "S", *command).stderr
    assert [row["method"] for row in swept(*command)] == methods


def test_a_whole_model_has_the_heads_of_all_its_layers(swept, tmp_path, no_plots):
    model = written("llama", np.random.default_rng(0), (2, 8, 2, 1, 4))
    shapes = {"input_layernorm": 8, "post_attention_layernorm": 8}
    shapes |= {f"mlp.{name}_proj": (8, 8) for name in ("gate", "up", "down")}
    for k, (name, shape) in itertools.product(range(2), shapes.items()):
        model.arrays[f"layers.{k}.{name}.weight"] = np.ones(shape)
    model.arrays["norm.weight"] = np.ones(8)
    (row,) = swept(model.save(tmp_path / "M"), "--scope", "model", "--max-queries", 0, "--seeds", 1)
    assert (row["width"], row["heads"]) == ("8", "4")
    assert row["target"].startswith("M:all 2 layers model vector ")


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
        assert (oracle.max_token_norm, oracle.retries, options["tolerance"]) == (4, 2, 0.5)
        raise StopIteration

    monkeypatch.setattr(sweep, "extract", look)
    target = UserFunction(ask=lambda X: X[:, -1, 0], widths=[1], accepts={"retries": 2})
    settings = {"noise": 0.0, "seed": 0, "max_token_norm": 4, "tolerance": 0.5} | defence
    with pytest.raises(StopIteration):
        sweep.run_trial(target, Trial(1, None, "auto", "float64", **settings))


def test_a_terminal_gets_the_count_of_trials_and_quiet_gets_nothing(
    tmp_path, monkeypatch, no_plots
):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    command = "sweep", "--out", tmp_path, *SMALL, "--max-queries", 0
    assert "sweep: 2 trials in" in cli(*command, "--seeds", 2).stderr
    assert cli(*command, "--seeds", 3, "--quiet").stderr == ""


def test_a_changed_or_foreign_table_or_plot_stays(tmp_path, monkeypatch):
    monkeypatch.setattr(plots, "draw", lambda *_: {"success": Figure(), "error": Figure()})
    picture = io.BytesIO()
    Figure().savefig(picture)
    mine = {"error.png": picture.getvalue(), "success.svg": b"retouched", "summary.csv": b"mine"}
    for name in ("error.png", "summary.csv"):
        (tmp_path / name).write_bytes(mine[name])
    command = "sweep", "--out", tmp_path, *SMALL, "--max-queries", 0, "--quiet"
    cli(*command)
    assert ElementTree.parse(tmp_path / "success.svg").getroot().tag.endswith("svg")
    (tmp_path / "success.svg").write_bytes(mine["success.svg"])
    outcome = cli(*command, "--seeds", 2)
    assert [line.split()[0] for line in outcome.stderr.splitlines()] == list(mine)
    assert {name: (tmp_path / name).read_bytes() for name in mine} == mine
    assert "| 0/2 |" in (tmp_path / "summary.md").read_text()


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
    options, relative, absolute, swept, tmp_path, no_plots
):
    arguments = *SMALL, "--max-queries", 0, *options
    (row,) = swept(*arguments)
    assert (row["noise"], row["absolute_noise"]) == (relative, absolute)
    (summary,) = swept(*arguments, table="summary.csv")
    assert (summary["relative_noise"], summary["absolute_noise"]) == (relative, absolute)
    table = (tmp_path / "S" / "summary.md").read_text()
    assert (f"relative_noise {relative}" in table) == (relative != "0.0")


@pytest.mark.parametrize(
    ("options", "axis"),
    [
        (("--noise", "0,1e-3", "--across", "noise"), "absolute_noise"),
        (("--noise", "0,1e-3", "--relative-noise", "--across", "Noise"), "noise"),
        (("--noise", "0,1e-3", "--relative-noise", "--across", "relative-noise"), "noise"),
    ],
)
def test_across_noise_follows_the_noise_that_was_swept(options, axis, swept, monkeypatch):
    axes = []
    monkeypatch.setattr(plots, "draw", lambda found, across: axes.append(across) or {})
    swept(*SMALL, "--max-queries", 0, *options)
    swept(*SMALL, "--max-queries", 0, "--across", "noise")
    assert axes == [axis, axis]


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
    status, factor, logged, recovered, ends_with, swept, no_plots
):
    ends_with(status, factor)
    (row,) = swept(*SMALL)
    assert (row["ok"], row["status"]) == logged
    assert swept(*SMALL, table="summary.csv")[0]["recovered"] == recovered


def test_a_small_error_that_the_weights_do_not_accept_is_no_recovery(ends_with, monkeypatch):
    ends_with(jx.Status.INSUFFICIENT_PRECISION)
    monkeypatch.setattr(sweep, "judged", lambda result, truth: result)
    assert sweep.run_trial(RANDOM, Trial(2, 1, "isolation", "float64", 0.0, 0)).error == math.inf


def test_an_unconfirmed_function_is_not_called_a_failure(ends_with, serve, tmp_path, no_plots):
    ends_with(jx.Status.UNCONFIRMED)
    serve(numpy_box(gaussian(2, 1, 0)))
    shown = cli("sweep", "--out", tmp_path / "S", *FUNCTION).stdout
    assert "1, which may well have been recovered" in shown
    assert "failure" not in shown


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("model.msgpack", "--heads", 2), "--heads does not go with a checkpoint"),
        (("--layer", 0), "--layer does not go with random layers"),
        (("--python", "math:sin"), "needs --width"),
        (("--python", "math:sin", "--width", 2, "--precision", 30), "no trial can be run"),
        (("--round-decimals", "1.5"), "whole numbers"),
        (("--round-digits", 0), "at least 1"),
        (("--max-token-norm", "nan"), "finite"),
        (("--max-length", 0), "at least 1"),
        (("--seeds", 0), "at least 1"),
        (("--noise", ""), "noise is empty"),
        (("--precision", -3), "or digits"),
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
