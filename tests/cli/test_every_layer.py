"""`extract --layer all`"""

import dataclasses
import json
import os
import shutil

import numpy as np
import pytest
import safetensors.numpy

import jax_extract as jx
from checkpoints.writers import written
from jax_extract.cli import conclusion, every_layer
from support import cli, cli_json, contents

ALL = ("--layer", "all", "--max-length", 8)


@pytest.fixture
def model():
    return written("bert", np.random.default_rng(0), (3, 2, 1, 1, 2))


def test_an_interrupted_run_resumes_and_keeps_its_results(model, tmp_path, monkeypatch):
    command = "extract", model.save(tmp_path / "M"), *ALL, "--out", tmp_path / "R"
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


def save_shards(model, folder):
    """Writes one file for each layer, and returns the index, which only a first save writes."""
    shards = {name: f"shard{int('.1.' in name)}.safetensors" for name in model.arrays}
    folder.mkdir(exist_ok=True)
    for shard in set(shards.values()):
        own = {n: np.array(a, order="C") for n, a in model.arrays.items() if shards[n] == shard}
        safetensors.numpy.save_file(own, folder / shard)
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        index.write_text(json.dumps({"weight_map": shards}))
        (folder / "config.json").write_text(json.dumps(model.config))
    return index


def llama(seed):
    model = written("llama", np.random.default_rng(seed), (2, 8, 2, 1, 4))
    model.arrays |= {f"layers.{k}.input_layernorm.weight": np.ones(8) for k in range(2)}
    return model


def new_shards(folder):
    save_shards(llama(1), folder)


def older_weights_in_the_last_layer(folder):
    save_shards(llama(1), folder.parent / "old")
    os.utime(folder.parent / "old" / "shard1.safetensors", (0, 0))
    (folder.parent / "old" / "shard1.safetensors").replace(folder / "shard1.safetensors")


def with_config(**options):
    return lambda folder: (folder / "config.json").write_text(json.dumps(llama(0).config | options))


def an_adapter(folder):
    module = "base_model.model.layers.1.self_attn.q_proj"
    arrays = {
        f"{module}.lora_A.weight": np.ones((1, 8)),
        f"{module}.lora_B.weight": np.ones((8, 1)),
    }
    safetensors.numpy.save_file(arrays, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": 1, "lora_alpha": 1}))


def a_layer_fewer(folder):
    model = llama(0)
    model.arrays = {name: array for name, array in model.arrays.items() if ".1." not in name}
    shutil.rmtree(folder)
    save_shards(model, folder)


NO_QUERIES = ("--layer", "ALL", "--scope", "normed", "--max-queries", 0)


@pytest.mark.parametrize(
    "change",
    [
        new_shards,
        older_weights_in_the_last_layer,
        with_config(rope_theta=10_000),
        with_config(rms_norm_eps=1e-3),
        an_adapter,
        a_layer_fewer,
    ],
)
def test_results_of_other_content_are_not_reused(change, tmp_path):
    command = "extract", save_shards(llama(0), tmp_path / "M"), *NO_QUERIES, "--out", tmp_path / "R"
    assert cli(*command).exit_code == 1
    before = contents(tmp_path / "R")
    change(tmp_path / "M")
    outcome = cli(*command)
    assert (outcome.exit_code, contents(tmp_path / "R")) == (2, before)
    assert "other options or weights" in outcome.stderr


def test_a_copy_with_a_harmless_edit_resumes(tmp_path, monkeypatch):
    index = save_shards(llama(0), tmp_path / "M")
    first = cli_json("extract", index, *NO_QUERIES, "--out", tmp_path / "R", status=1)
    copy = shutil.copytree(tmp_path / "M", tmp_path / "copy", copy_function=shutil.copy)
    with_config(transformers_version="5.0.0")(copy)
    again = cli_json("extract", copy, *NO_QUERIES, "--out", tmp_path / "R", status=1)
    assert again == first  # Even the seconds.


@pytest.fixture
def small(tmp_path):
    model = written("bert", np.random.default_rng(0), (2, 2, 1, 1, 2))
    return "extract", model.save(tmp_path / "M"), *ALL, "--out", tmp_path / "R"


def without_checksums(folder):
    """Turns a folder into what was written when a checkpoint was known by its path and date."""
    summary = json.loads((folder / "summary.json").read_text())
    for name in ("noise", "noise_kind", "relative_noise", "round_digits", "round_bits"):
        del summary["settings"][name]
    summary["settings"] |= {"readout": "all", "checkpoint": "M", "modified": 1.0, "assume": {}}
    (folder / "summary.json").write_text(json.dumps(summary))
    for path in folder.glob("*/result.json"):
        record = json.loads(path.read_text())
        del record["source"]["checksum"]
        path.write_text(json.dumps(record))


def test_results_with_no_checksum_are_compared_with_the_weights(small, tmp_path):
    first = cli_json(*small)
    without_checksums(tmp_path / "R")
    assert len(every_layer.results_in(tmp_path / "R")) == 2
    assert cli_json(*small)["layers"] == first["layers"]
    assert "other options or weights" in cli(*small, "--readout", "random").stderr
    assert "other options or weights" in cli(*small, "--assume", "scale=0.7072").stderr


@pytest.mark.parametrize(
    ("statuses", "exit_status", "headline"),
    [
        (("recovered", "unconfirmed"), 3, "Recovered 1 of 2 layers; 1 more may well have been"),
        (("budget_spent", "unconfirmed"), 1, "Recovered 0 of 2 layers; 1 more may well have been"),
    ],
)
def test_unconfirmed_layers_are_an_outcome_of_their_own(
    statuses, exit_status, headline, small, tmp_path, monkeypatch
):
    verdicts = map(jx.Status, statuses)
    judged = conclusion.judged
    monkeypatch.setattr(
        conclusion, "judged", lambda *a: dataclasses.replace(judged(*a), status=next(verdicts))
    )
    for _ in range(2):
        outcome = cli(*small)
        assert (outcome.exit_code, outcome.stdout.startswith(headline)) == (exit_status, True)
    fitting = [status for status in statuses if status != "budget_spent"]
    assert [each.status for each in every_layer.results_in(tmp_path / "R")] == fitting


def test_a_layer_that_the_check_refused_counts_if_it_is_right(small, ends_as):
    ends_as("insufficient_precision", "insufficient_precision")
    assert [row["status"] for row in cli_json(*small)["layers"]] == ["recovered"] * 2


def test_export_takes_the_recovered_layers_into_a_copy(small, tmp_path):
    cli_json(*small)
    command = "export", tmp_path / "R", "--out", tmp_path / "E"
    assert "give --into" in cli(*command).stderr
    assert cli(*command, "--into", tmp_path / "M").stdout.count("Replaced") == 2


def test_a_refused_layer_is_counted_and_stops_no_other(model, tmp_path):
    model.arrays[model.prefixes[1] + "self.distance_embedding.weight"] = np.ones((5, 2))
    command = "extract", model.save(tmp_path / "M"), *ALL, "--out", tmp_path / "R"
    statuses = [row["status"] for row in cli_json(*command, status=1)["layers"]]
    assert statuses == ["recovered", "refused", "recovered"]
    assert "Recovered 2 of 3 layers" in cli(*command).stdout


@pytest.mark.parametrize(
    ("options", "words"), [(["model"], "leave --layer out"), (["normed"], "come after")]
)
def test_a_scope_that_does_not_suit_leaves_no_folder(options, words, model, tmp_path):
    command = "extract", model.save(tmp_path / "M"), *ALL, "--out", tmp_path / "R"
    outcome = cli(*command, "--scope", *options)
    assert (outcome.exit_code, words in outcome.stderr) == (2, True), outcome.stderr
    assert not (tmp_path / "R").exists()
