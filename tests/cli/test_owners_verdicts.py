"""Known true weights decide what `extract`, `verify`, `export` and `sweep` say, and they agree."""

import dataclasses

import pytest
from flax import serialization

import jax_extract as jx
from benchmarks.sublayers import random_layer
from jax_extract.model.canonical import replace
from support import cli, cli_json

SHORT = ("--max-length", 8)


@pytest.mark.slow
@pytest.mark.parametrize(
    "defence",
    [("--round-decimals", 1), ("--noise", 0.05), ("--round-digits", 2, "--max-token-norm", 3)],
)
def test_a_defended_layer_whose_weights_came_back_is_recovered(defence, tmp_path):
    _, params = random_layer(8, 1, 0, "layer")
    tree = {"params": {"LayerNorm_0": params.pop("norm"), "attn": params}}
    path = tmp_path / "layer.msgpack"
    path.write_bytes(serialization.msgpack_serialize(tree))
    options = path, "--scope", "normed", "--method", "fit", "--max-queries", 9000, *defence
    record = cli_json("extract", *options, "--out", tmp_path / "R")
    assert record["error"] < 1e-2
    assert record["source"].get("check_status", "unconfirmed") == "unconfirmed"
    assert cli("verify", tmp_path / "R", path).exit_code == 0
    assert cli("export", tmp_path / "R", "--out", tmp_path / "E").exit_code == 0
    assert "1 of 1" in cli("sweep", *options, "--out", tmp_path / "S", "--seeds", 1).stdout


def test_a_right_model_that_the_check_could_not_confirm_is_recovered(checkpoint, tmp_path, ends_as):
    ends_as("unconfirmed")
    record = cli_json("extract", checkpoint, *SHORT, "--out", tmp_path / "R")
    assert (record["status"], record["source"]["check_status"]) == ("recovered", "unconfirmed")
    assert cli("verify", tmp_path / "R", checkpoint).exit_code == 0
    assert cli("export", tmp_path / "R", "--out", tmp_path / "E").exit_code == 0


def test_a_wrong_model_that_passed_the_check_exits_with_1(checkpoint, tmp_path, monkeypatch):
    extract = jx.extract

    def spoiled(*arguments, **options):
        result = extract(*arguments, **options)
        return dataclasses.replace(result, model=replace(result.model, W=1.1 * result.model.W))

    monkeypatch.setattr(jx, "extract", spoiled)
    record = cli_json("extract", checkpoint, *SHORT, "--out", tmp_path / "R", status=1)
    assert (record["status"], record["source"]["check_status"]) == ("wrong_model", "recovered")
    assert cli("verify", tmp_path / "R", checkpoint).exit_code == 1
    assert cli("export", tmp_path / "R", "--out", tmp_path / "E").exit_code == 2


def test_without_true_weights_a_model_that_fits_exits_with_3(tmp_path, ends_as):
    (tmp_path / "box.py").write_text(
        "import jax_extract as jx\n"
        "ask = jx.Attention([[[0.5, -1], [2, 0.3]]], [[1, -2]], skip=[1, 1])\n"
    )
    ends_as("unconfirmed")
    function = ("--python", f"{tmp_path / 'box.py'}:ask", "--width", 2, *SHORT)
    outcome = cli("extract", *function, "--out", tmp_path / "R")
    assert (outcome.exit_code, outcome.stdout.startswith("Fits, but unconfirmed")) == (3, True)
    assert "Not recovered" not in outcome.stdout
    command = "export", tmp_path / "R", "--out", tmp_path / "E"
    assert cli(*command).exit_code == 2
    assert cli(*command, "--unconfirmed").stdout.startswith("Exported, but unconfirmed")
