"""Paths, steps and layer names as people type them."""

import shutil

import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import jax_extract as jx
from checkpoints.writers import written
from jax_extract.checkpoints.files.addresses import Repository, address
from jax_extract.checkpoints.files.formats import open_npy
from jax_extract.checkpoints.files.locate import checkpoint_of, open_checkpoint
from jax_extract.checkpoints.running.target import open_target
from support import cli


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("hf:org/name", ()),
        ("HF:org/name/", ()),
        ("hf://org/name", ()),
        ("https://huggingface.co/org/name?library=transformers", ()),
        ("hf:org/name/config.json", ()),
        ("hf:org/name@v1.0", ("v1.0",)),
        ("hf:org/name@refs/pr/3/text_encoder", ("refs/pr/3", "text_encoder")),
        ("hf:org/name/text_encoder", (None, "text_encoder")),
        ("https://huggingface.co/org/name/tree/step1000/a/b", ("step1000", "a/b")),
        ("huggingface.co/org/name/blob/main/model.safetensors", ("main", "model.safetensors")),
    ],
)
def test_names_on_the_hub(text, wanted):
    assert address(text) == Repository("org/name", *wanted)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("org/name", "write hf:org/name"),
        ("hf:org/../name", "not a model's name"),
        ("gs://bucket/run", "gcloud storage cp -r gs://bucket/run"),
        ("other://run", "copy it here, and"),
    ],
)
def test_text_that_is_no_path_says_what_to_type(text, words):
    with pytest.raises(ValueError, match=words):
        address(text)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("model.pt", "save its weights as"),
        ("model.eqx", "without names"),
        ("", r"several checkpoints \(a.npz, b.npz\)"),
    ],
)
def test_a_file_that_is_not_read_says_what_to_do(name, words, tmp_path):
    (tmp_path / "model.pt").write_bytes(b"\x80\x02}q\x00.")
    with (tmp_path / "model.eqx").open("wb") as file:
        np.save(file, np.ones((2, 2)))
    for each in ("a.npz", "b.npz"):
        np.savez(tmp_path / each, kernel=np.ones((2, 2)))
    with pytest.raises(ValueError, match=words):
        open_checkpoint(tmp_path / name)


def test_other_ways_to_name_a_folder(tmp_path):
    folder = written("bert", np.random.default_rng(0)).save(tmp_path / "a model")
    (folder / "checkpoint").write_text('model_checkpoint_path: "model.ckpt"')
    for text in (folder.as_uri(), folder / "config.json", f"{folder}/"):
        assert open_checkpoint(text).location == folder


def test_a_file_in_capitals_is_found_in_its_folder(checkpoint):
    checkpoint.rename(checkpoint.with_name("MODEL.MSGPACK"))
    assert jx.Oracle.from_checkpoint(checkpoint.parent).width == 6


def test_unfinished_steps_are_passed_over(checkpoint, weights, tmp_path):
    (legacy := tmp_path / "legacy").mkdir()
    for name in ("checkpoint_10", "checkpoint_20.tmp-1700000000"):
        shutil.copy(checkpoint, legacy / name)
    assert open_checkpoint(legacy).step == 10

    with ocp.StandardCheckpointer() as saver:
        saver.save(first := tmp_path / "run" / "1", weights)
    (first / "commit_success.txt").unlink(missing_ok=True)
    shutil.copytree(first, first.with_name("2"))
    assert open_checkpoint(first.parent).step == 2
    (first / "commit_success.txt").touch()
    assert open_checkpoint(first.parent).step == 1
    assert open_checkpoint(first / "_METADATA").location == first


def test_big_visions_stem_means_the_step_that_it_recorded_last(checkpoint):
    for step in (10, 20):
        shutil.copy(checkpoint, checkpoint.with_name(f"weights-{step}"))
    checkpoint.with_name("weights-LAST").write_text("10\n")
    assert open_checkpoint(checkpoint.with_name("weights")).step == 10


def test_a_results_step_is_opened_again(checkpoint):
    for step in (10, 20):
        shutil.copy(checkpoint, checkpoint.with_name(f"checkpoint_{step}"))
    checkpoint.with_name("samples_30").write_text("No weights.")
    assert checkpoint_of({"step": 10}, checkpoint.parent, None, None).step == 10
    assert checkpoint_of({"step": 10}, checkpoint.parent, 20, None).step == 20


def test_two_runs_in_one_folder_are_not_chosen_between(checkpoint):
    shutil.copy(checkpoint, checkpoint.with_name("actor_100"))
    checkpoint.rename(checkpoint.with_name("critic_100"))
    assert "actor_100, critic_100" in cli("inspect", checkpoint.parent).stderr


def test_a_unique_end_names_a_layer(weights, tmp_path):
    blocks = {name: {"attn": weights} for name in ("b0", "b1", "bb1")}
    (path := tmp_path / "M").write_bytes(serialization.to_bytes({"default": {"params": blocks}}))
    for end in ("b1/attn", "b1.attn"):
        assert open_target(path, layer=end).name == "default/params/b1/attn"
    with pytest.raises(ValueError, match="3 layers end in 'attn'"):
        open_target(path, layer="attn")


def test_one_array_in_bfloat16(tmp_path):
    readout = np.arange(6) / 4
    np.save(tmp_path / "readout.npy", readout.astype(ml_dtypes.bfloat16))
    np.testing.assert_array_equal(open_npy(tmp_path / "readout.npy").read(), readout)


def test_the_demos_checkpoints_are_found_from_anywhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert open_target("demo:attention").layer.heads == 2
    with pytest.raises(ValueError, match="choose demo:attention or demo:transformer"):
        address("demo:../..")
