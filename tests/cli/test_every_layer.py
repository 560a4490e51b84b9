"""`extract --layer all`"""

import json

import numpy as np
import pytest

import jax_extract as jx
from checkpoints.writers import written
from support import cli, cli_json, contents


@pytest.fixture
def model():
    return written("bert", np.random.default_rng(0), (3, 6, 2, 2, 3))


def test_an_interrupted_run_resumes_and_keeps_its_results(model, tmp_path, monkeypatch):
    command = "extract", model.save(tmp_path / "M"), "--layer", "all", "--out", tmp_path / "R"
    calls, extract = [], jx.extract

    def stopping(*arguments, **options):
        calls.append(1)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return extract(*arguments, **options)

    monkeypatch.setattr(jx, "extract", stopping, raising=False)
    assert cli(*command).exit_code == 130
    summary = json.loads((tmp_path / "R" / "summary.json").read_text())
    assert (summary["ok"], summary["finished"], len(summary["layers"])) == (False, False, 1)
    first = tmp_path / "R" / summary["layers"][0]["folder"]
    before = contents(first)

    summary = cli_json(*command)
    assert (summary["ok"], len(calls), contents(first)) == (True, 4, before)
    for row in summary["layers"]:
        assert cli_json("verify", tmp_path / "R" / row["folder"], tmp_path / "M")["ok"]
    assert "other options" in cli(*command, "--seed", 1).stderr
    assert (cli(*command, "--seed", 1, "--force").exit_code, len(calls)) == (0, 7)


def test_a_refused_layer_is_counted_and_stops_no_other(model, tmp_path):
    model.arrays[model.prefixes[1] + "self.distance_embedding.weight"] = np.ones((5, 3))
    command = "extract", model.save(tmp_path / "M"), "--layer", "all", "--out", tmp_path / "R"
    statuses = [row["status"] for row in cli_json(*command, status=1)["layers"]]
    assert statuses == ["recovered", "refused", "recovered"]
    assert "Recovered 2 of 3 layers" in cli(*command).stdout


@pytest.mark.parametrize(
    ("options", "words"), [(["model"], "leave --layer out"), (["normed"], "come after")]
)
def test_a_scope_that_does_not_suit_leaves_no_folder(options, words, model, tmp_path):
    command = "extract", model.save(tmp_path / "M"), "--layer", "all", "--out", tmp_path / "R"
    outcome = cli(*command, "--scope", *options)
    assert (outcome.exit_code, words in outcome.stderr) == (2, True), outcome.stderr
    assert not (tmp_path / "R").exists()
