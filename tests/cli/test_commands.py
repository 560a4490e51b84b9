"""Each command from end to end, and how it ends on bad input."""

import logging
import runpy
import signal
import sys

import jax
import numpy as np
import pytest
from flax import serialization

import jax_extract as jx
from benchmarks.targets import flax_truth
from support import cli, cli_json

SHORT = ("--max-length", 8)


@pytest.fixture
def short_demos(monkeypatch):
    """The demos have no --max-length, and most of their time goes on checking long sequences."""

    def shortened(extract):
        return lambda box, *rest, **options: extract(
            jx.Oracle.of(box, max_length=8), *rest, **options
        )

    for name in ("extract", "extract_transformer"):
        monkeypatch.setattr(jx, name, shortened(getattr(jx, name)), raising=False)


def test_the_demo_recovers_its_layer_twice(short_demos):
    assert "just one" in cli("demo", "--whole-model", "--transformer").stderr
    outcome = cli("demo")
    assert (outcome.exit_code, outcome.stdout.count("Recovered")) == (0, 2)


@pytest.mark.slow
def test_the_demo_of_a_whole_model_gives_each_layers_errors():
    found = cli_json("demo", "--whole-model")
    assert np.shape(found["source"]["errors_by_layer"]) == (3, 2)


@pytest.mark.parametrize(
    ("options", "method", "within"),
    [
        ((), "isolation", 1e-9),
        (("--digits", 50, "--max-heads", 3), "interpolation", 1e-30),
    ],
)
def test_extract_then_verify(options, method, within, checkpoint, weights, tmp_path):
    options = ("--readout", "random", *SHORT, *options)
    found = cli_json("extract", checkpoint, "--out", tmp_path / "R", *options)
    assert {
        "ok",
        "status",
        "heads",
        "queries",
        "check_queries",
        "residual",
        "error_estimate",
    } < found.keys()
    assert (found["method"], found["heads"]) == (method, 2)
    assert found["error"] < within
    result = jx.load(tmp_path / "R")
    assert jx.compare(result.model, flax_truth(weights, result.readout)) < max(within, 1e-14)
    assert cli_json("verify", tmp_path / "R", checkpoint)["ok"]


def test_all_outputs_are_read_by_default(checkpoint, tmp_path):
    found = cli_json("extract", checkpoint, "--out", tmp_path / "R", *SHORT)
    result = jx.load(tmp_path / "R")
    assert (found["method"], result.model.outputs, result.readout) == ("unmixing", 6, None)
    X = np.random.default_rng(0).normal(size=(4, 3, 6))
    wanted = jx.Oracle.from_checkpoint(checkpoint, readout="all")(X)
    np.testing.assert_allclose(result.model(X).astype(float), wanted, atol=1e-8)


@pytest.fixture
def call(checkpoint, tmp_path, monkeypatch):
    """Gives the oracle, the method and the options with which a command calls `jx.extract`."""
    calls = []

    def noting(oracle, method, **options):
        calls.append((oracle, method, options))
        raise KeyboardInterrupt

    def run(*options):
        assert cli("extract", checkpoint, "--out", tmp_path / "R", *options).exit_code == 130
        return calls.pop()

    monkeypatch.setattr(jx, "extract", noting, raising=False)
    return run


def test_every_option_reaches_the_extraction(call, tmp_path):
    limits = "--max-token-norm 20 --max-length 9 --max-batch 7 --retries 2 --precision float32"
    oracle, method, _ = call(*limits.split(), "--method", "interpolation", "--heads", 2)
    wanted = {"max_token_norm": 20, "max_length": 9, "max_batch": 7, "retries": 2}
    assert (wanted | {"dtype": "float32"}).items() < vars(oracle).items()
    assert method == jx.Interpolation(heads=2, affine=None)
    budget = "--seed 3 --max-queries 99 --tolerance 0.5 --device cpu --journal J"
    wanted = {"seed": 3, "max_queries": 99, "tolerance": 0.5, "journal": "J", "progress": True}
    assert wanted.items() < call(*budget.split())[2].items()
    assert not call("--quiet")[2]["progress"]


@pytest.mark.parametrize(
    ("options", "distort"),
    [
        ("--noise 0.1 --seed 2", lambda clean: clean.with_noise(0.1, seed=2)),
        (
            "--noise 0.1 --noise-kind bounded --relative-noise --round-bits 9",
            lambda clean: clean.with_noise(0.1, kind="bounded", relative=True).rounded(bits=9),
        ),
        (
            "--round-digits 3 --round-decimals 2",
            lambda clean: clean.rounded(digits=3).rounded(decimals=2),
        ),
    ],
)
def test_answers_are_distorted_as_in_python(options, distort, call):
    X = np.random.default_rng(0).normal(size=(4, 3, 6))
    np.testing.assert_array_equal(call(*options.split())[0](X), distort(call()[0])(X))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_readout_in_a_text_file(encoding, checkpoint, tmp_path):
    (tmp_path / "r.txt").write_text("1 2\n3, 4; 5 6", encoding)
    options = ("--readout", tmp_path / "r.txt", "--max-queries", 0)
    cli_json("extract", checkpoint, "--out", tmp_path / "R", *options, status=1)
    assert jx.load(tmp_path / "R").readout.tolist() == [1, 2, 3, 4, 5, 6]


def test_the_random_readout_is_pythons_default(checkpoint, tmp_path):
    options = ("--readout", "Random", "--seed", 3, "--max-queries", 0)
    cli_json("extract", checkpoint, "--out", tmp_path / "R", *options, status=1)
    X = np.random.default_rng(0).normal(size=(4, 3, 6))
    outputs = jx.Oracle.from_checkpoint(checkpoint, readout="all")(X)
    by_default = jx.Oracle.from_checkpoint(checkpoint, seed=3)(X)
    np.testing.assert_allclose(outputs @ jx.load(tmp_path / "R").readout, by_default, atol=1e-12)


def test_a_layer_with_one_output_answers_with_a_number(tmp_path):
    found = cli_json("extract", "demo:attention", "--out", tmp_path, "--max-queries", 0, status=1)
    assert found["settings"]["oracle"]["outputs"] is None


def test_verify_notices_other_weights(checkpoint, weights, tmp_path):
    cli_json("extract", checkpoint, "--out", tmp_path / "R", "--readout", 3, *SHORT)
    weights["key"]["kernel"][0, 0, 0] += 1e-4
    (tmp_path / "other").write_bytes(serialization.to_bytes(weights))
    assert not cli_json("verify", tmp_path / "R", tmp_path / "other", status=1)["ok"]


def test_a_transformer_through_every_command(tmp_path, short_demos):
    path = "demo:transformer"
    assert cli_json("demo", "--transformer", "--out", tmp_path / "R")["error"] < 1e-9
    assert cli_json("verify", tmp_path / "R", path)["residual"] < 1e-8
    assert cli("export", tmp_path / "R", "--out", tmp_path / "E").exit_code == 0
    assert cli("verify", tmp_path / "R", tmp_path / "E").exit_code == 0
    options = ("--transformer", "--max-queries", 0, "--out", tmp_path / "T")
    assert cli_json("extract", path, *options, status=1)["source"]["transformer"]


def test_a_failure_exits_with_1_and_gives_the_next_step(checkpoint, tmp_path):
    outcome = cli("extract", checkpoint, "--out", tmp_path / "R", "--max-queries", 10)
    assert outcome.exit_code == 1
    assert "Next step" in outcome.stdout
    assert jx.load(tmp_path / "R").status is jx.Status.BUDGET_SPENT


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--readout", "short.npy"), "needs length 6"),
        (("--readout", "model.msgpack"), "not a .npy"),
        (("--readout", "words.txt"), "must hold numbers"),
        (("--readout", "gone.txt"), "does not exist"),
        (("--seed", -1), "at least 0"),
        (("--noise-kind", "bounded"), "need --noise"),
        (("--scope", "block", "--method", "fit"), "read by unmixing"),
        (("--width", 3), "--width does not go with a checkpoint"),
        (("--readout", 6), "0 to 5"),
        (("--layer", "nope"), "0 = params/attn"),
        (("--step", 3), "no step 3"),
        (("--heads", 2, "--max-heads", 3), "not both"),
        (("--method", "isolation", "--digits", 30), "interpolation"),
        (("--precision", "float32", "--digits", 30), "not both"),
        (("--digits", 9000), "limit"),
        (("--tolerance", -1), "tolerance"),
        (("--transformer",), "dense kernels"),
        (("--out", "."), "not written by jax-extract"),
    ],
)
def test_bad_options_get_one_line(options, words, checkpoint, monkeypatch):
    monkeypatch.chdir(checkpoint.parent)
    np.save("short.npy", np.ones(5))
    checkpoint.with_name("words.txt").write_text("one two")
    outcome = cli("extract", checkpoint, "--out", "R", *options)
    assert (outcome.exit_code, len(outcome.stderr.splitlines())) == (2, 1)
    assert words in outcome.stderr


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="there is a GPU")
def test_asking_for_a_missing_gpu():
    outcome = cli("demo", "--device", "gpu")
    assert outcome.exit_code == 2
    assert "no GPU" in outcome.stderr


@pytest.mark.parametrize("is_terminal", ["0", "1"])
def test_names_stay_text(is_terminal, tmp_path, weights, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", is_terminal)
    (tmp_path / "model").write_bytes(serialization.to_bytes({"[red]\x1b[2J": weights}))
    shown = cli("inspect", tmp_path / "model").stdout
    assert r"[red]\x1b[2J" in shown
    assert "Typical queries" in shown


@pytest.mark.parametrize(
    ("error", "words"),
    [(MemoryError(), "out of memory"), (KeyError("x"), "unexpected KeyError: 'x'")],
)
def test_any_error_gets_one_line_unless_its_traceback_is_asked_for(error, words, monkeypatch):
    def fail(folder):
        raise error

    monkeypatch.setattr(jx, "load", fail, raising=False)
    assert words in cli_json("verify", "R", "M", status=2)["message"]
    monkeypatch.setenv("JAX_EXTRACT_TRACEBACK", "1")
    with pytest.raises(type(error)):
        cli("verify", "R", "M")


def test_the_program_unwinds_on_sigterm(monkeypatch, capsys):
    handlers = {}
    monkeypatch.setattr(signal, "signal", handlers.__setitem__)
    monkeypatch.setattr(sys, "argv", ["jax-extract", "verify", "R", "M"])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it.
    for library in ("absl", "asyncio", "huggingface_hub"):
        monkeypatch.setattr(logging.getLogger(library), "disabled", False)

    def terminated(folder):
        handlers[signal.SIGTERM](signal.SIGTERM, None)

    monkeypatch.setattr(jx, "load", terminated, raising=False)
    with pytest.raises(SystemExit, match="143"):
        runpy.run_module("jax_extract", run_name="__main__")
    assert capsys.readouterr().err == "Interrupted.\n"
