import jax
import numpy as np
import pytest
from flax import serialization

import jax_extract as jx
from benchmarks.targets import flax_truth, transformer
from support import cli, cli_json


@pytest.mark.parametrize("options", [(), ("--transformer",)])
def test_demo(options):
    outcome = cli("demo", *options)
    assert outcome.exit_code == 0
    assert "Recovered" in outcome.stdout
    assert "Not recovered" not in outcome.stdout


@pytest.mark.parametrize(
    ("options", "method", "within"),
    [
        ((), "isolation", 1e-9),
        (("--precision", "float32", "--device", "cpu"), "isolation", 1e-3),
        (("--method", "interpolation", "--heads", 2), "interpolation", 1e-5),
        (("--digits", 50, "--max-heads", 3), "interpolation", 1e-30),
        (
            ("--noise", 1e-6, "--relative-noise", "--round-bits", 30, "--max-token-norm", 20),
            "isolation",
            1e-3,
        ),
    ],
)
def test_extract_then_verify(options, method, within, checkpoint, weights, tmp_path):
    options = ("--readout", "random", *options)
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


@pytest.mark.parametrize(
    ("options", "method"), [((), "unmixing"), (("--digits", 40, "--heads", 2), "interpolation")]
)
def test_all_outputs_are_read_by_default(options, method, checkpoint, tmp_path):
    found = cli_json("extract", checkpoint, "--out", tmp_path / "R", *options)
    result = jx.load(tmp_path / "R")
    assert (found["method"], result.model.outputs, result.readout) == (method, 6, None)
    X = np.random.default_rng(0).normal(size=(4, 3, 6))
    wanted = jx.Oracle.from_checkpoint(checkpoint, readout="all")(X)
    np.testing.assert_allclose(result.model(X).astype(float), wanted, atol=1e-8)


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
    cli_json("extract", checkpoint, "--out", tmp_path / "R", "--readout", 3)
    weights["key"]["kernel"][0, 0, 0] += 1e-4
    (tmp_path / "other").write_bytes(serialization.to_bytes(weights))
    assert not cli_json("verify", tmp_path / "R", tmp_path / "other", status=1)["ok"]


def test_a_transformer_through_every_command(tmp_path):
    path = tmp_path / "model"
    path.write_bytes(serialization.to_bytes(transformer(4, 2, 6, 0)[1]))
    assert cli_json("extract", path, "--transformer", "--out", tmp_path / "R")["error"] < 1e-9
    assert cli_json("verify", tmp_path / "R", path)["residual"] < 1e-8
    assert cli("export", tmp_path / "R", "--out", tmp_path / "E").exit_code == 0
    assert cli("verify", tmp_path / "R", tmp_path / "E").exit_code == 0
    assert "ReLU units" in (tmp_path / "R" / "report.html").read_text("utf-8")


def test_a_failure_exits_with_1_and_gives_the_next_step(checkpoint, tmp_path):
    outcome = cli("extract", checkpoint, "--out", tmp_path / "R", "--heads", 2, "--round-digits", 4)
    assert outcome.exit_code == 1
    assert "--digits" in outcome.stdout
    assert jx.load(tmp_path / "R").status is jx.Status.INSUFFICIENT_PRECISION


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--readout", "short.npy"), "needs length 6"),
        (("--readout", "model.msgpack"), "not a .npy"),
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
    outcome = cli("extract", checkpoint, "--out", "R", *options)
    assert (outcome.exit_code, len(outcome.stderr.splitlines())) == (2, 1)
    assert words in outcome.stderr


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="there is a GPU")
def test_asking_for_a_missing_gpu():
    outcome = cli("demo", "--device", "gpu")
    assert outcome.exit_code == 2
    assert "no GPU" in outcome.stderr


def test_names_stay_text_in_the_terminal(tmp_path, weights):
    (tmp_path / "model").write_bytes(serialization.to_bytes({"[red]\x1b[2J": weights}))
    assert r"[red]\x1b[2J" in cli("inspect", tmp_path / "model").stdout
