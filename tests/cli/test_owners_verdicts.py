"""Known true weights decide what `extract`, `verify`, `export` and `sweep` say, and they agree."""

import csv
import dataclasses

import numpy as np
import pytest
from flax import serialization

import jax_extract as jx
from benchmarks.sublayers import random_layer
from jax_extract.model.canonical import replace
from support import cli, cli_json

BUDGET = ("--scope", "normed", "--method", "fit", "--max-queries", 9000)


@pytest.fixture
def normed(tmp_path):
    _, params = random_layer(8, 1, 0, "layer")
    tree = {"params": {"LayerNorm_0": params.pop("norm"), "attn": params}}
    (tmp_path / "layer.msgpack").write_bytes(serialization.msgpack_serialize(tree))
    return tmp_path / "layer.msgpack"


@pytest.mark.parametrize(
    "defence",
    [("--round-decimals", 1), ("--noise", 0.05), ("--round-digits", 2, "--max-token-norm", 3)],
)
def test_a_defended_layer_whose_weights_came_back_is_recovered(defence, normed, tmp_path):
    record = cli_json("extract", normed, "--out", tmp_path / "R", *BUDGET, *defence)
    assert (record["ok"], record["error"] < 1e-2) == (True, True)
    assert record["source"].get("check_status", "unconfirmed") == "unconfirmed"
    assert cli("verify", tmp_path / "R", normed).exit_code == 0
    assert cli("export", tmp_path / "R", "--out", tmp_path / "E").exit_code == 0

    swept = cli("sweep", normed, "--out", tmp_path / "S", "--seeds", 1, *BUDGET, *defence)
    assert "1 of 1" in swept.stdout
    (row,) = csv.DictReader((tmp_path / "S" / "trials.csv").read_text().splitlines())
    assert row["status"] == "recovered"


def test_a_wrong_model_that_passed_the_check_exits_with_1(checkpoint, tmp_path, monkeypatch):
    extract = jx.extract

    def spoiled(*arguments, **options):
        result = extract(*arguments, **options)
        return dataclasses.replace(result, model=replace(result.model, W=1.1 * result.model.W))

    monkeypatch.setattr(jx, "extract", spoiled)
    record = cli_json("extract", checkpoint, "--out", tmp_path / "R", status=1)
    assert (record["status"], record["source"]["check_status"]) == ("wrong_model", "recovered")
    assert cli("verify", tmp_path / "R", checkpoint).exit_code == 1
    assert cli("export", tmp_path / "R", "--out", tmp_path / "E").exit_code == 2


def test_without_true_weights_a_model_that_fits_exits_with_3(tmp_path):
    W, v = np.random.default_rng(0).normal(size=(2, 1, 8, 8)) / 4
    (tmp_path / "box.py").write_text(
        f"import jax_extract as jx\nask = jx.Attention({W.tolist()}, {v.tolist()})\n"
    )
    function = ("--python", f"{tmp_path / 'box.py'}:ask", "--width", 8, "--outputs", 8)
    defence = ("--noise", 0.03, "--max-token-norm", 4, "--method", "fit", "--max-queries", 9000)
    outcome = cli("extract", *function, *defence, "--out", tmp_path / "R")
    assert (outcome.exit_code, outcome.stdout.startswith("Fits, but unconfirmed")) == (3, True)
    assert "Not recovered" not in outcome.stdout
    assert cli("export", tmp_path / "R", "--out", tmp_path / "E").exit_code == 2
    assert cli("export", tmp_path / "R", "--out", tmp_path / "E", "--unconfirmed").exit_code == 0
