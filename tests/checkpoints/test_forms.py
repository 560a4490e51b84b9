"""One layer in every form of file and folder that holds a Flax tree."""

import json
import pickle
import shutil

import jax
import ml_dtypes
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax import linen, nnx, serialization, traverse_util
from flax.training.train_state import TrainState

import jax_extract as jx
from benchmarks.targets import flax_truth, flax_weights
from jax_extract.checkpoints.running.target import open_target
from support import cli


def msgpack(path, tree):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(serialization.to_bytes(tree))
    return path


def orbax(path, tree, **options):
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)) as checkpointer:
        checkpointer.save(path, tree)
    return path


def flat(tree, separator):
    return traverse_util.flatten_dict({"params": tree}, sep=separator)


def scaled(tree, factor):
    return jax.tree.map(lambda array: array * np.float32(factor), tree)


def npz(path, w):
    np.savez(path.with_suffix(".npz"), **flat(w, "/"))
    return path.with_suffix(".npz")


def safetensors_file(path, w):
    safetensors.numpy.save_file(flat(w, "."), path)
    return path


def train_state(w):
    state = TrainState.create(apply_fn=None, params={"attn": w}, tx=optax.adam(1e-3))
    return serialization.to_state_dict(state) | {"ema_params": {"attn": scaled(w, 2)}}


def run_folder(path, w):
    with ocp.CheckpointManager(path) as manager:
        for step, tree in ((9, scaled(w, 3)), (10, w)):
            items = {
                "params": ocp.args.StandardSave(tree),
                "opt_state": ocp.args.StandardSave(scaled(w, 2)),
                "config": ocp.args.JsonSave({"a": 1}),
            }
            manager.save(step, args=ocp.args.Composite(**items))
    shutil.copytree(path / "9", path / "11.orbax-checkpoint-tmp")
    return path


def legacy_run(path, w):
    msgpack(path / "checkpoint_9", scaled(w, 3))
    return msgpack(path / "checkpoint_10", w).parent


def shards(path, w):
    names = {part: f"flax_model-0000{k % 2 + 1}-of-00002.msgpack" for k, part in enumerate(w)}
    for name in set(names.values()):
        msgpack(path / name, {part: w[part] for part in w if names[part] == name})
    (path / "flax_model.msgpack.index.json").write_text(json.dumps({"weight_map": names}))
    return path


def nnx_state(path, w):
    zeros = {"kernel_init": nnx.initializers.zeros}  # Random ones would cost a compilation.
    module = nnx.MultiHeadAttention(2, 6, 6, dropout_rate=0.1, **zeros, rngs=nnx.Rngs(0))
    state = nnx.state(module)
    nnx.replace_by_pure_dict(state, w)
    return orbax(path, {"layers": {0: state}})


FORMS = {
    "msgpack": msgpack,
    "npz": npz,
    "safetensors": safetensors_file,
    "orbax": lambda path, w: orbax(path, {"params": {"params": w}, "note": "text", "step": 3}),
    "orbax without OCDBT": lambda path, w: orbax(path, w, use_ocdbt=False),
    "orbax with zarr3": lambda path, w: orbax(path, w, use_zarr3=True),
    "old aggregate": lambda path, w: msgpack(path / "checkpoint", w).parent,
    "train state": lambda path, w: orbax(path, train_state(w)),
    "run folder": run_folder,
    "legacy run": legacy_run,
    "shards": shards,
    "nnx": nnx_state,
    "partitioned": lambda path, w: orbax(
        path, jax.tree.map(lambda a: linen.Partitioned(a, (None,) * a.ndim), w)
    ),
    "replicated": lambda path, w: msgpack(
        path, jax.tree.map(lambda a: np.stack([a] * 4), train_state(w))
    ),
}


def error(path, weights, **options):
    return jx.compare(
        open_target(path, readout=1, **options).truth(), flax_truth(weights, np.eye(6)[1])
    )


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_one_layer_and_is_left_untouched(form, tmp_path, weights):
    path = FORMS[form](tmp_path / "modèle 1", weights)
    before = {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")}
    assert error(path, weights) < 1e-14
    assert {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")} == before


@pytest.mark.parametrize("form", ["msgpack", "npz", "safetensors", "orbax"])
@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16])
def test_dtypes_are_kept(form, dtype, tmp_path, weights):
    weights = jax.tree.map(lambda a: (np.float64(a) + 1e-10).astype(dtype), weights)
    path = FORMS[form](tmp_path / "model", weights)
    assert error(path, weights) < 1e-14
    assert open_target(path).layer.dtype == np.dtype(dtype).name


def test_steps_and_moving_averages_on_request(tmp_path, weights):
    assert error(run_folder(tmp_path / "run", weights), scaled(weights, 3), step=9) < 1e-14
    state = msgpack(tmp_path / "state", train_state(weights))
    assert error(state, scaled(weights, 2), layer="ema_params/attn") < 1e-14
    with pytest.raises(ValueError, match="its steps are 9, 10"):
        open_target(tmp_path / "run", step=11)


@pytest.mark.parametrize("axis", [0, 1])
def test_scanned_layers_are_listed_one_by_one(axis, tmp_path):
    layers = [flax_weights(6, 2, 3, seed) for seed in range(11)]
    path = msgpack(tmp_path / "scan", jax.tree.map(lambda *arrays: np.stack(arrays, axis), *layers))
    assert error(path, layers[10], layer=10) < 1e-14
    assert error(path, layers[10], layer="attention[10]") < 1e-14
    with pytest.raises(ValueError, match=r"11 layers.*2 = attention\[2\]"):
        open_target(path)


def test_grouped_queries(tmp_path):
    weights = flax_weights(6, 4, 3, 0, groups=2)
    assert error(msgpack(tmp_path / "gqa", weights), weights) < 1e-14


def test_paths_as_people_type_them(checkpoint, weights, monkeypatch):
    monkeypatch.setenv("HOME", str(checkpoint.parent))
    monkeypatch.chdir(checkpoint.parent)
    for path in (checkpoint.name, f"~/{checkpoint.name}", "./", f"{checkpoint.parent}/"):
        assert error(path, weights) < 1e-14


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    return path


def write(path, data):
    path.write_bytes(data)
    return path


def halve_orbax(path, w):
    for file in orbax(path, w).rglob("d/*"):
        halve(file)
    return path


def object_npz(path, w):
    np.savez(path.with_suffix(".npz"), params=np.array(w, dtype=object))
    return path.with_suffix(".npz")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda path, w: path, "does not exist"),
        (lambda path, w: write(path, b""), "empty"),
        (lambda path, w: path.mkdir() or path, "no finished checkpoint"),
        (lambda path, w: halve(msgpack(path, w)), "truncated"),
        (lambda path, w: halve(npz(path, w)), "truncated"),
        (lambda path, w: halve(safetensors_file(path, w)), "truncated"),
        (halve_orbax, "truncated"),
        (lambda path, w: write(path, b"version https://git-lfs.github.com/spec/v1\n"), "LFS"),
        (lambda path, w: write(path, pickle.dumps(w)), "pickle"),
        (object_npz, "pickle"),
        (lambda path, w: write(path, b"hello"), "not a msgpack"),
        (lambda path, w: msgpack(path, {"dense": w["out"]}), "no attention layer"),
        (lambda path, w: msgpack(path, scaled(w, np.nan)), "NaN"),
        (lambda path, w: msgpack(path, w | {"query_ln": {"scale": np.ones(3)}}), "normalize_qk"),
        (lambda path, w: msgpack(path, w | {"rel_bias": np.ones(3)}), "rel_bias"),
        (lambda path, w: msgpack(path, jax.tree.map(np.int8, w)), "int8"),
    ],
)
def test_bad_checkpoints_get_one_clear_line(make, words, tmp_path, weights):
    outcome = cli("extract", make(tmp_path / "model", weights), "--out", tmp_path / "R")
    assert outcome.exit_code == 2
    assert len(outcome.stderr.splitlines()) == 1
    assert words in outcome.stderr.replace(str(tmp_path), "")
    assert not (tmp_path / "R").exists()
