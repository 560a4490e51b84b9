"""All that a file holds or names is used, has no effect, or stops the reading by its name."""

import json
import zipfile

import h5py
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
import tensorstore
from flax import serialization, traverse_util

import jax_extract as jx
from checkpoints.exported import result_with
from checkpoints.writers import written
from jax_extract.checkpoints.files.formats import keras_config
from jax_extract.checkpoints.files.locate import open_checkpoint
from jax_extract.checkpoints.running.target import open_target
from jax_extract.verification import verify_result
from support import cli

X = np.random.default_rng(0).normal(size=(2, 4, 8))
FIRST = "layer.0.attention."
SECOND = "layer.1.attention."
INDEX = "model.safetensors.index.json"
PICKLE = b"\x80\x02}q\x00."


def bert(seed=0):
    """Draws a model of two layers that has biases."""
    rng = np.random.default_rng(seed)
    while not (model := written("bert", rng, (2, 8, 2, 2, 4))).layers[0].biased:
        continue
    return model


def write(path, arrays, metadata=None):
    path.parent.mkdir(exist_ok=True)
    contiguous = {name: np.array(array, order="C") for name, array in arrays.items()}
    safetensors.numpy.save_file(contiguous, path, metadata)


def write_shards(index, arrays, **entries):
    """Puts the biases in one shard and the matrices in another."""
    index.parent.mkdir(exist_ok=True)
    places = {n: f"model-0000{a.ndim}-of-00002.safetensors" for n, a in arrays.items()}
    for shard in set(places.values()):
        write(index.with_name(shard), {n: a for n, a in arrays.items() if places[n] == shard})
    index.write_text(json.dumps({"weight_map": places} | entries))


def configured(folder, model, **options):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(model.config | options))
    return folder


def assert_reads(path, model, index=1, **options):
    found = open_target(path, readout="all", **{"layer": index} | options).truth()(X)
    np.testing.assert_allclose(found, model.answers(index, X), atol=1e-11, rtol=0)


def refusal(path):
    outcome = cli("inspect", path)
    assert outcome.exit_code == 2
    assert "unexpected" not in outcome.stderr
    return outcome.stderr


def tied(folder, ending, sharded=False):
    """Saves a model whose second layer shares the first's arrays with this ending."""
    model = bert()
    names = [name for name in model.arrays if name.startswith(SECOND) and name.endswith(ending)]
    aliases = {name: name.replace(SECOND, FIRST) for name in names}
    stored = {name: array for name, array in model.arrays.items() if name not in aliases}
    if sharded:
        write_shards(folder / INDEX, stored, metadata={"total_size": 1} | aliases)
    else:
        write(folder / "model.safetensors", stored, {"format": "pt"} | aliases)
    configured(folder, model)
    return model


@pytest.mark.parametrize("sharded", [False, True])
def test_a_layer_that_is_an_alias_of_another(sharded, tmp_path):
    model = tied(tmp_path, "", sharded)
    model.layers[1] = model.layers[0]
    assert_reads(tmp_path, model)


def test_a_shared_bias(tmp_path):
    model = tied(tmp_path, "value.bias")
    model.layers[1].V[-1] = model.layers[0].V[-1]
    assert_reads(tmp_path, model)


@pytest.mark.parametrize("layer", [0, 1])
def test_export_does_not_overwrite_a_tied_array_under_either_name(layer, tmp_path):
    tied(tmp_path / "M", "key.weight")
    truth = open_target(tmp_path / "M", layer=layer, readout="all").truth()
    with pytest.raises(ValueError, match=r"key\.weight is tied to"):
        jx.export(result_with(truth), tmp_path / "C", into=tmp_path / "M", layer=layer)
    assert not (tmp_path / "C").exists()


@pytest.mark.parametrize(
    "entry", [{"rope_theta": "100"}, {f"{SECOND}self.gain": "an.array.that.is.not.stored"}]
)
@pytest.mark.parametrize("place", ["file", "index", "metadata of the index"])
def test_an_unknown_entry_is_named_and_may_be_ignored(place, entry, tmp_path):
    model = bert()
    if place == "file":
        write(tmp_path / "model.safetensors", model.arrays, entry | {"format": "pt", "epoch": "3"})
    else:
        entries = entry if place == "index" else {"metadata": entry}
        write_shards(tmp_path / INDEX, model.arrays, **entries)
    (name,) = entry
    assert f"--assume ignore={name}\n" in refusal(configured(tmp_path, model))
    assert_reads(tmp_path, model, assume={"ignore": name})


def test_unknown_entries_of_orbax_hdf5_and_npz(weights, tmp_path):
    flat = traverse_util.flatten_dict({"attn": weights}, sep="/")
    with ocp.StandardCheckpointer() as saver:
        saver.save(tmp_path / "orbax", {"attn": weights}, custom_metadata={"window": 4})
    with h5py.File(tmp_path / "M.h5", "w") as file:
        file.update(flat)
        file["attn"].attrs["window"] = 4
    np.savez(tmp_path / "M.npz", **flat, window=np.array({"size": 4}))
    for name in ("orbax", "M.h5", "M.npz"):
        assert "ignore=window" in refusal(tmp_path / name)
        assert open_target(tmp_path / name, assume={"ignore": "metadata"}).layer.heads == 2


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int64", "bool", "float16"])
def test_each_type_of_safetensors_is_read_as_it_was_saved(dtype, tmp_path):
    mask = np.tri(4, dtype=dtype)
    write(tmp_path / "M", {"mask": mask})
    np.testing.assert_array_equal(
        open_checkpoint(tmp_path / "M").tree["mask",].read(), mask, strict=True
    )


@pytest.mark.parametrize("name", ["M.npz", "M.msgpack"])
def test_overwriting_one_array_keeps_all_else(name, tmp_path):
    np.savez(tmp_path / "M.npz", **{"a/0": np.zeros(2), "a/1": np.ones(2)})
    tree = {"a": [np.zeros(2), np.ones(2)], "note": "kept"}
    (tmp_path / "M.msgpack").write_bytes(serialization.msgpack_serialize(tree))
    open_checkpoint(tmp_path / name).tree["a", "1"].overwrite(np.full(2, 5.0))
    found = {
        key: leaf.read().tolist() for key, leaf in open_checkpoint(tmp_path / name).tree.items()
    }
    assert found == {("a", "0"): [0, 0], ("a", "1"): [5, 5]}
    assert serialization.msgpack_restore((tmp_path / "M.msgpack").read_bytes())["note"] == "kept"


def test_keras_files_give_their_arrays_and_their_config(tmp_path):
    layer = {"class_name": "Dense", "config": {}}
    with h5py.File(tmp_path / "M.h5", "w") as file:
        file["dense/kernel:0"] = X
        file.attrs["model_config"] = json.dumps({"layers": [layer]})
    config = {"layers": [layer | {"module": "keras"}]}
    with zipfile.ZipFile(tmp_path / "M.keras", "w") as archive:
        archive.write(tmp_path / "M.h5", "model.weights.h5")
        archive.writestr("config.json", json.dumps(config))
    for path in (tmp_path / "M.h5", tmp_path / "M.keras"):
        np.testing.assert_array_equal(open_checkpoint(path).tree["dense", "kernel"].read(), X)
        assert keras_config(path) == config


def test_hdf5_does_not_lead_to_other_files(tmp_path):
    with h5py.File(tmp_path / "M.h5", "w") as file:
        file.create_dataset("kernel", (2,), "float32", external=[(str(tmp_path / "other"), 0, 8)])
    assert "in another file" in refusal(tmp_path / "M.h5")


@pytest.mark.parametrize(
    "pointer", ["PLACEHOLDER://store", {"kvstore": {"path": "old/store"}, "metadata": {"rank": 3}}]
)
def test_an_old_tree_that_points_to_its_arrays(pointer, tmp_path):
    spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": str(tmp_path / "store")}}
    tensorstore.open(spec, create=True, dtype=X.dtype, shape=X.shape).result().write(X).result()
    tree = {"dense": {"kernel": pointer, "bias": np.ones(2)}}
    (tmp_path / "checkpoint").write_bytes(serialization.msgpack_serialize(tree))
    found = open_checkpoint(tmp_path).tree
    assert found.keys() == {("dense", "kernel"), ("dense", "bias")}
    np.testing.assert_array_equal(found["dense", "kernel"].read(), X)


@pytest.mark.parametrize("number", [np.float32(0.5), 0.5, 2])
@pytest.mark.parametrize("form", ["msgpack", "orbax"])
def test_a_lone_number_in_a_layer_is_not_dropped(form, number, weights, tmp_path):
    tree = {"attn": weights | {"temperature": number}, "step": 7}
    if form == "msgpack":
        (tmp_path / "M").write_bytes(serialization.msgpack_serialize(tree))
    else:
        ocp.PyTreeCheckpointer().save(tmp_path / "M", tree)
    with pytest.raises(ValueError, match="temperature"):
        jx.Oracle.from_checkpoint(tmp_path / "M")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("layer.", "module._orig_mod.layer."),
        (".attention.", "._orig_mod.attention."),
        (".attention.", "._fsdp_wrapped_module._checkpoint_wrapped_module.attention."),
        ("1.attention.", "1.attention.module."),
        ("query.", "query._orig_mod."),
    ],
)
def test_wrappers_are_no_part_of_a_name(old, new, tmp_path):
    model = bert()
    plain = open_checkpoint(model.save(tmp_path / "plain")).tree
    model.arrays = {name.replace(old, new): array for name, array in model.arrays.items()}
    assert open_checkpoint(model.save(tmp_path / "M")).tree.keys() == plain.keys()
    assert_reads(tmp_path / "M", model)


def test_a_module_called_module_among_others_keeps_its_name(tmp_path):
    write(tmp_path / "M", {"module.weight": np.ones(2), "weight": np.ones(2)})
    assert set(open_checkpoint(tmp_path / "M").tree) == {("module", "weight"), ("weight",)}


def test_a_layer_is_still_found_by_its_wrapped_name(tmp_path):
    mine, other = bert(0), bert(1)
    mine.arrays = {f"module._orig_mod.{name}": array for name, array in mine.arrays.items()}
    name = "module._orig_mod.layer.1.attention"
    assert_reads(mine.save(tmp_path / "M"), mine, layer=name)

    truth = open_target(other.save(tmp_path / "other"), layer=1, readout="all").truth()
    result = result_with(truth, source={"layer": name})
    copy = jx.export(result, tmp_path / "C", into=tmp_path / "M").folder
    assert safetensors.numpy.load_file(copy / "model.safetensors").keys() == mine.arrays.keys()
    assert_reads(copy, mine, 0)
    assert jx.compare(open_target(copy, layer=1, readout="all").truth(), truth) < 1e-9
    assert verify_result(result, open_checkpoint(copy)).ok
    assert not verify_result(result, open_checkpoint(tmp_path / "M")).ok


@pytest.mark.parametrize("other", ["a/weight", "a._orig_mod.weight"])
def test_two_arrays_with_one_name_are_not_chosen_between(other, tmp_path):
    write(tmp_path / "M", {"a.weight": np.ones(2), other: np.zeros(2)})
    assert "both named a.weight" in refusal(tmp_path / "M")


def test_an_array_called_value_keeps_its_name(weights, tmp_path):
    np.savez(tmp_path / "M.npz", **{f"attn/{n}": own["kernel"] for n, own in weights.items()})
    assert "name its arrays" in refusal(tmp_path / "M.npz")
    named = {name: f"{name}:d,H,k" for name in ("query", "key", "value")} | {"out": "out:H,k,o"}
    found = open_target(tmp_path / "M.npz", assume=named).layer.storage.read()
    np.testing.assert_array_equal(found["value"]["kernel"], weights["value"]["kernel"])


def test_an_array_called_value_beside_a_whole_layer(weights, tmp_path):
    flat = traverse_util.flatten_dict({"attn": weights}, sep="/")
    np.savez(tmp_path / "M.npz", **flat, **{"attn/value": np.ones(3)})
    with pytest.raises(ValueError, match="it has a part, value"):
        jx.Oracle.from_checkpoint(tmp_path / "M.npz")


@pytest.mark.parametrize("name", ["tuned.safetensors", "best/tuned.safetensors.index.json"])
def test_the_weights_that_the_config_names_are_read_and_replaced(name, tmp_path):
    folder = bert(0).save(tmp_path / "M")
    model = bert(1)
    (write_shards if name.endswith(".json") else write)(folder / name, model.arrays)
    assert_reads(configured(folder, model, transformers_weights=name), model)

    truth = open_target(folder, layer=0, readout="all").truth()
    copy = jx.export(result_with(truth), tmp_path / "C", into=folder, layer=1).folder
    assert jx.compare(open_target(copy, layer=1, readout="all").truth(), truth) < 1e-9


@pytest.mark.parametrize("name", ["gone.safetensors", "../M/model.safetensors", "w.bin", 1])
def test_named_weights_that_cannot_be_read_are_not_replaced_by_others(name, tmp_path):
    folder = bert().save(tmp_path / "M")
    assert "transformers_weights" in refusal(configured(folder, bert(), transformers_weights=name))


def test_a_variant_is_read_if_it_is_named_or_alone(tmp_path):
    usual, variant = bert(0), bert(1)
    folder = usual.save(tmp_path / "M")
    index = folder / "model.safetensors.index.fp16.json"
    write_shards(index, variant.arrays)
    assert_reads(folder, usual)
    assert_reads(index, variant)
    (folder / "model.safetensors").unlink()
    assert_reads(folder, variant)
    (folder / "pytorch_model.bin").write_bytes(PICKLE)
    assert "transformers would load" in refusal(folder)


def test_shards_must_be_whole_and_agree_with_their_index(tmp_path):
    model = bert()
    write_shards(configured(tmp_path, model) / INDEX, model.arrays)
    assert "one shard of a model" in refusal(tmp_path / "model-00002-of-00002.safetensors")
    write(tmp_path / "model-00001-of-00002.safetensors", {"other.bias": np.ones(2)})
    assert "not from one save" in refusal(tmp_path)
    (tmp_path / "model-00001-of-00002.safetensors").unlink()
    assert "not beside it" in refusal(tmp_path)


@pytest.mark.parametrize("inside", [None, "hparams.yaml"])
def test_a_numbered_folder_without_weights_is_no_step(inside, checkpoint):
    (logs := checkpoint.with_name("version_0")).mkdir()
    if inside:
        (logs / inside).write_text("lr: 1")
    assert open_checkpoint(checkpoint.parent).step is None
    (logs / "model.npz").write_bytes(b"PK")
    assert "damaged" in refusal(checkpoint.parent)


@pytest.mark.parametrize("name", ["config.json", "adapter_config.json", INDEX])
@pytest.mark.parametrize("pair", [("[", "]"), ('{"a":', "}")])
def test_json_that_is_nested_500_deep(name, pair, tmp_path):
    model = bert()
    write_shards(configured(tmp_path, model) / INDEX, model.arrays)
    (tmp_path / name).write_text('{"a":' + pair[0] * 500 + "1" + pair[1] * 500 + "}")
    assert f"{name} is nested too deeply" in refusal(tmp_path)
