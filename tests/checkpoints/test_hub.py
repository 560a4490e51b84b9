"""hf: paths, against a stand-in for the hub's client. Nothing here uses the network."""

import json
import types

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import constants, errors

import jax_extract as jx
from jax_extract.checkpoints.running.target import open_target
from support import cli, cli_json

TENSORS = {"attn.c_attn.weight": np.ones((2, 6)), "attn.c_proj.weight": np.ones((2, 2))}
UNKNOWN_TYPE = '{"model_type": "new", "n_head": 1, "rope_theta": 1}'


def answered(status, kind=errors.HfHubHTTPError):
    """Returns one of the client's errors. Their constructors differ between its versions."""
    error = kind.__new__(kind, str(status))
    error.response = types.SimpleNamespace(status_code=status)
    return error


class Hub:
    """Holds the files of a folder.

    Attributes:
        fetched: The files that were downloaded.
        failures: For a file's name, why a request for it fails.
        cache: For a file's name, what the client's cache says of it.
    """

    def __init__(self, folder):
        self.folder = folder
        self.fetched = []
        self.failures = {}
        self.cache = {}

    def add_weights(self, *names):
        for name in names or ["model.safetensors"]:
            (self.folder / name).parent.mkdir(exist_ok=True)
            safetensors.numpy.save_file(TENSORS, self.folder / name)

    def hf_hub_download(self, repository, name, revision):
        if name in self.failures:
            raise errors.LocalEntryNotFoundError("not in the cache") from self.failures[name]
        if not (self.folder / name).exists():
            raise answered(404)
        self.fetched.append(name if revision is None else f"{name}@{revision}")
        return str(self.folder / name)

    def try_to_load_from_cache(self, repository, name, revision):
        return self.cache.get(name)

    def get_safetensors_metadata(self, repository):
        if "headers" in self.failures:
            raise self.failures["headers"]
        tensors = {n: types.SimpleNamespace(shape=a.shape, dtype="F64") for n, a in TENSORS.items()}
        file = types.SimpleNamespace(tensors=tensors)
        return types.SimpleNamespace(files_metadata={"model.safetensors": file})


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path)
    for name in ("hf_hub_download", "try_to_load_from_cache", "get_safetensors_metadata"):
        monkeypatch.setattr(huggingface_hub, name, getattr(hub, name))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "n_head": 1}')
    return hub


def assert_opens(path="hf:org/name", **assume):
    assert open_target(path, assume=assume).layer.width == 2


@pytest.mark.parametrize("sharded", [False, True])
def test_only_the_weights_that_are_read_are_fetched(sharded, hub, tmp_path):
    index = "model.safetensors.index.json"
    needed = [index, "one.safetensors"] if sharded else ["model.safetensors"]
    hub.add_weights(needed[-1], "model.fp16.safetensors", "model_epoch3.safetensors")
    if sharded:
        (tmp_path / index).write_text(json.dumps({"weight_map": dict.fromkeys(TENSORS, needed[1])}))
    assert_opens()
    assert hub.fetched == ["config.json", *needed]


def test_a_named_file_in_a_subfolder_at_a_revision(hub, tmp_path):
    hub.add_weights("text/model.safetensors", "text/tuned.safetensors")
    (tmp_path / "config.json").rename(tmp_path / "text/config.json")
    assert_opens("hf:org/name@v2/text/tuned.safetensors")
    assert hub.fetched == ["text/config.json@v2", "text/tuned.safetensors@v2"]
    with pytest.raises(ValueError, match=r"gone\.safetensors .*no such file"):
        assert_opens("hf:org/name/text/gone.safetensors")


def test_the_weights_that_the_config_names_are_fetched(hub, tmp_path):
    options = {"model_type": "gpt2", "n_head": 1, "transformers_weights": "a/b.safetensors"}
    (tmp_path / "config.json").write_text(json.dumps(options))
    hub.add_weights("model.safetensors", "a/b.safetensors")
    assert_opens()
    assert hub.fetched == ["config.json", "a/b.safetensors"]


@pytest.mark.parametrize("cached", [False, True])
def test_an_unsupported_model_is_listed_and_refused_without_its_weights(cached, hub, tmp_path):
    (tmp_path / "config.json").write_text(UNKNOWN_TYPE)
    hub.add_weights()
    if cached:
        hub.failures["headers"] = TimeoutError()
        with pytest.raises(ValueError, match=r"org/name cannot be extracted.*rotary"):
            assert_opens()
        hub.cache["model.safetensors"] = str(tmp_path / "model.safetensors")
    assert "rotary" in cli_json("inspect", "hf:org/name")["layers"][0]["reason"]
    with pytest.raises(ValueError, match="rotary"):
        jx.Oracle.from_checkpoint("hf:org/name")
    assert set(hub.fetched) == {"config.json"}


def test_a_model_with_only_pickles():
    assert "pickles are not read" in cli("inspect", "hf:org/name").stderr


@pytest.mark.parametrize(
    ("cause", "words"),
    [
        (answered(401, errors.GatedRepoError), "accept its terms"),
        (answered(404, errors.RepositoryNotFoundError), "check the name or, if it is private"),
        (answered(404, errors.RevisionNotFoundError), "no such branch"),
        (errors.OfflineModeIsEnabled(), "HF_HUB_OFFLINE"),
    ],
)
def test_the_hubs_reason_and_the_remedy_are_given(cause, words, hub):
    hub.failures["config.json"] = cause
    assert words in cli("inspect", "hf:org/name").stderr


@pytest.mark.parametrize("name", ["adapter_config.json", "config.json", "model.safetensors"])
@pytest.mark.parametrize("cause", [answered(503), answered(403), TimeoutError("timed out")])
def test_a_request_that_fails_does_not_mean_that_there_is_no_file(name, cause, hub):
    hub.add_weights("model.safetensors", "flax_model.msgpack")
    hub.failures[name] = cause
    with pytest.raises(ValueError, match=f"could not download {name}"):
        assert_opens()


def test_a_mirrors_bare_404_means_no_adapter(hub):
    hub.add_weights()
    hub.failures["adapter_config.json"] = answered(404)
    assert_opens()


def test_offline_the_cache_or_the_user_must_say_that_there_is_no_adapter(hub):
    hub.add_weights()
    hub.failures["adapter_config.json"] = errors.OfflineModeIsEnabled()
    with pytest.raises(ValueError, match=r"ignore=adapter_config\.json"):
        assert_opens()
    assert_opens(ignore="adapter_config.json")
    hub.cache["adapter_config.json"] = huggingface_hub._CACHED_NO_EXIST
    assert_opens()


def test_offline_the_weights_are_the_first_in_the_cache(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.failures["model.safetensors"] = errors.OfflineModeIsEnabled()
    hub.add_weights("flax_model.msgpack")
    with pytest.raises(ValueError, match="not in the cache"):
        assert_opens()
    hub.cache["flax_model.msgpack"] = str(tmp_path / "flax_model.msgpack")
    assert_opens()


def add_adapter(folder):
    """Its product adds 3 to each entry of the output projection."""
    factors = {"lora_A": np.ones((1, 2)), "lora_B": np.ones((2, 1))}
    arrays = {f"base_model.model.attn.c_proj.{name}.weight": a for name, a in factors.items()}
    safetensors.numpy.save_file(arrays, folder / "adapter_model.safetensors")
    options = {"r": 1, "lora_alpha": 3, "base_model_name_or_path": "org/base"}
    (folder / "adapter_config.json").write_text(json.dumps(options))


def test_an_ignored_model_type_keeps_its_adapter(hub, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "new", "n_head": 1}')
    hub.add_weights()
    add_adapter(tmp_path)
    named = {"qkv": "c_attn.weight:d,3Hk", "out": "c_proj.weight:Hk,o"}
    target = open_target("hf:org/name", assume={"ignore": "model_type"} | named)
    np.testing.assert_array_equal(target.layer.storage.read()["out"]["kernel"], 4)
    assert {"adapter_config.json", "adapter_model.safetensors"} <= set(hub.fetched)


@pytest.mark.parametrize("path", ["hf:org/name", "hf:org/name/adapter_model.safetensors"])
def test_a_repository_with_only_an_adapter_names_its_base_model(path, tmp_path):
    (tmp_path / "config.json").unlink()
    add_adapter(tmp_path)
    with pytest.raises(ValueError, match=r"only an adapter.*org/base"):
        assert_opens(path)
