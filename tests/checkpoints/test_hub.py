"""hf: paths, against a stand-in for the hub's client."""

import json
import types

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy

import jax_extract as jx
from support import cli, cli_json

TENSORS = {"attn.c_attn.weight": np.ones((2, 6)), "attn.c_proj.weight": np.ones((2, 2))}


def error_named(name, text="404"):
    return type(name, (Exception,), {})(text)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The hub holds the files of `tmp_path`. The list gains each that is fetched."""
    fetched = []

    def download(repository, name):
        if not (tmp_path / name).exists():
            raise error_named("EntryNotFoundError")
        fetched.append(name)
        return str(tmp_path / name)

    def headers(repository):
        tensors = {n: types.SimpleNamespace(shape=a.shape, dtype="F64") for n, a in TENSORS.items()}
        file = types.SimpleNamespace(tensors=tensors)
        return types.SimpleNamespace(files_metadata={"model.safetensors": file})

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "get_safetensors_metadata", headers)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *arguments: None)
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "n_head": 1}')
    return fetched


@pytest.mark.parametrize("sharded", [False, True])
def test_only_the_weights_that_are_read_are_fetched(sharded, hub, tmp_path):
    needed = (
        ["model.safetensors.index.json", "one.safetensors"] if sharded else ["model.safetensors"]
    )
    for name in (needed[-1], "model.fp16.safetensors", "model_epoch3.safetensors"):
        safetensors.numpy.save_file(TENSORS, tmp_path / name)
    if sharded:
        index = {"weight_map": dict.fromkeys(TENSORS, needed[-1])}
        (tmp_path / needed[0]).write_text(json.dumps(index))
    assert jx.Oracle.from_checkpoint("hf:org/name").width == 2
    assert hub == ["config.json", *needed]


def test_an_unsupported_model_is_listed_and_refused_without_its_weights(hub, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "new", "n_head": 1, "rope_theta": 1}')
    safetensors.numpy.save_file(TENSORS, tmp_path / "model.safetensors")
    assert "rotary" in cli_json("inspect", "hf:org/name")["layers"][0]["reason"]
    with pytest.raises(ValueError, match="rotary"):
        jx.Oracle.from_checkpoint("hf:org/name")
    assert set(hub) == {"config.json"}


def test_a_model_with_only_pickles(hub):
    assert "pickles are not read" in cli("inspect", "hf:org/name").stderr


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("GatedRepoError", "accept its terms"),
        ("RepositoryNotFoundError", "check the name or, if it is private"),
        ("OfflineModeIsEnabled", "HF_HUB_OFFLINE"),
    ],
)
def test_the_hubs_reason_and_the_remedy_are_given(name, words, monkeypatch):
    assert hasattr(huggingface_hub.errors, name)

    def refuse(*arguments):
        raise error_named("LocalEntryNotFoundError") from error_named(name, "401")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    assert words in cli("inspect", "hf:org/name").stderr
