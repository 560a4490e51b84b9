"""hf: paths, against a stand-in for the hub's client."""

import json
import types

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy

import jax_extract as jx
from jax_extract.checkpoints.running.target import open_target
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
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *arguments: None)
    assert words in cli("inspect", "hf:org/name").stderr


def fail_for(wanted, cause, monkeypatch):
    """Makes the request for one file fail as the hub's client reports it."""
    download = huggingface_hub.hf_hub_download

    def failing(repository, name):
        if name == wanted:
            raise error_named("LocalEntryNotFoundError") from cause
        return download(repository, name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", failing)


def answered(status):
    error = error_named("HfHubHTTPError", str(status))
    error.response = types.SimpleNamespace(status_code=status)
    return error


@pytest.mark.parametrize("name", ["adapter_config.json", "config.json", "model.safetensors"])
@pytest.mark.parametrize("cause", [answered(503), answered(403), TimeoutError("timed out")])
def test_a_request_that_fails_does_not_mean_that_there_is_no_file(
    name, cause, hub, tmp_path, monkeypatch
):
    for each in ("model.safetensors", "flax_model.msgpack"):
        safetensors.numpy.save_file(TENSORS, tmp_path / each)
    fail_for(name, cause, monkeypatch)
    with pytest.raises(ValueError, match=f"could not download {name}"):
        jx.Oracle.from_checkpoint("hf:org/name")


def test_a_mirrors_bare_404_means_no_adapter(hub, tmp_path, monkeypatch):
    safetensors.numpy.save_file(TENSORS, tmp_path / "model.safetensors")
    fail_for("adapter_config.json", answered(404), monkeypatch)
    assert jx.Oracle.from_checkpoint("hf:org/name").width == 2


def test_offline_the_cache_or_the_user_must_say_that_there_is_no_adapter(
    hub, tmp_path, monkeypatch
):
    safetensors.numpy.save_file(TENSORS, tmp_path / "model.safetensors")
    fail_for("adapter_config.json", error_named("OfflineModeIsEnabled"), monkeypatch)
    with pytest.raises(ValueError, match=r"ignore=adapter_config\.json"):
        jx.Oracle.from_checkpoint("hf:org/name")
    assume = {"ignore": "adapter_config.json"}
    assert jx.Oracle.from_checkpoint("hf:org/name", assume=assume).width == 2
    marker = huggingface_hub._CACHED_NO_EXIST
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *arguments: marker)
    assert jx.Oracle.from_checkpoint("hf:org/name").width == 2


def add_adapter(folder):
    """Its product adds 3 to each entry of the output projection."""
    factors = {"lora_A": np.ones((1, 2)), "lora_B": np.ones((2, 1))}
    arrays = {f"base_model.model.attn.c_proj.{name}.weight": a for name, a in factors.items()}
    safetensors.numpy.save_file(arrays, folder / "adapter_model.safetensors")
    options = {"r": 1, "lora_alpha": 3, "base_model_name_or_path": "org/base"}
    (folder / "adapter_config.json").write_text(json.dumps(options))


def test_an_ignored_model_type_keeps_its_adapter(hub, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "new", "n_head": 1}')
    safetensors.numpy.save_file(TENSORS, tmp_path / "model.safetensors")
    add_adapter(tmp_path)
    named = {"qkv": "c_attn.weight:d,3Hk", "out": "c_proj.weight:Hk,o"}
    target = open_target("hf:org/name", assume={"ignore": "model_type"} | named)
    np.testing.assert_array_equal(target.layer.storage.read()["out"]["kernel"], 4)
    assert {"adapter_config.json", "adapter_model.safetensors"} <= set(hub)


def test_a_repository_with_only_an_adapter_names_its_base_model(hub, tmp_path):
    (tmp_path / "config.json").unlink()
    add_adapter(tmp_path)
    with pytest.raises(ValueError, match=r"only an adapter.*org/base"):
        jx.Oracle.from_checkpoint("hf:org/name")


def test_the_weights_that_the_config_names_are_fetched(hub, tmp_path):
    options = {"model_type": "gpt2", "n_head": 1, "transformers_weights": "a/b.safetensors"}
    (tmp_path / "config.json").write_text(json.dumps(options))
    (tmp_path / "a").mkdir()
    for name in ("model.safetensors", "a/b.safetensors"):
        safetensors.numpy.save_file(TENSORS, tmp_path / name)
    assert jx.Oracle.from_checkpoint("hf:org/name").width == 2
    assert hub == ["config.json", "a/b.safetensors"]
