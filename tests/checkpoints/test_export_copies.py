"""A copy of a checkpoint stands in for the original, in whatever code the original was used."""

import errno
import os
import shutil

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax import serialization
from scipy.special import softmax

import jax_extract as jx
from benchmarks.targets import flax_truth, flax_weights
from checkpoints.exported import off, result_with, with_noise
from checkpoints.writers import written
from jax_extract.checkpoints.running.target import open_target
from jax_extract.model.canonical import canonicalise, replace
from jax_extract.model.formula import Factored
from support import contents

WIDTH, HEADS, SIZE = 12, 4, 4
X = np.random.default_rng(0).normal(size=(30, 9, WIDTH))
posix = pytest.mark.skipif(os.name != "posix", reason="Windows forbids this name itself")


def run(weights, tokens=X, positions=True):
    """A Flax layer's last output, with rotary positions and ALiBi, which no weights show."""
    query, key, value = (
        np.tensordot(tokens, weights[part]["kernel"], axes=1) + weights[part]["bias"]
        for part in ("query", "key", "value")
    )
    key, value = (each.repeat(HEADS // each.shape[2], axis=2) for each in (key, value))
    distances = np.arange(tokens.shape[1])[::-1] * positions
    turns = np.exp(-1j * distances[:, None, None] * np.array([1.0, 0.3]))
    key = (key[..., :2] + 1j * key[..., 2:]) * turns
    scores = np.einsum("bhk,bnhk->bhn", query[:, -1], np.concatenate([key.real, key.imag], axis=3))
    attention = softmax(scores / SIZE**0.5 - np.outer(0.5 ** np.arange(HEADS), distances), axis=2)
    mixed = np.einsum("bhn,bnhk->bhk", attention, value)
    return np.tensordot(mixed, weights["out"]["kernel"], axes=2) + weights["out"]["bias"]


def drawn(seed=0, groups=None):
    return flax_weights(WIDTH, HEADS, SIZE, seed, groups)


def saved(path, weights):
    path.write_bytes(serialization.msgpack_serialize({"params": {"attn": weights}}))
    return path


def opened(path):
    return serialization.msgpack_restore(path.read_bytes())["params"]["attn"]


def recovered(weights, error=1e-4):
    """The layer's heads in another order and with noise, as an extraction gives them."""
    model = flax_truth(weights, np.eye(WIDTH)).of_heads([2, 0, 3, 1])
    return result_with(with_noise(model, error), 2 * error)


def test_in_another_plain_tree_the_factors_follow_those_of_the_results_own_layer(tmp_path):
    mine = saved(tmp_path / "mine", drawn())
    other = saved(tmp_path / "other", drawn(seed=1))
    layer = open_target(mine).layer
    source = {"path": str(mine), "layer": layer.name, "notes": [layer.assumption]}
    result = result_with(recovered(drawn()).model, 2e-4, source=source)
    copy = jx.export(result, tmp_path / "D", into=other).folder
    assert off(run(opened(copy)), run(drawn())) < 1e-3

    mine.unlink()
    with pytest.raises(ValueError, match="--assume rotary=0"):
        jx.export(result, tmp_path / "E", into=other)
    assert not (tmp_path / "E").exists()
    copy = jx.export(result, tmp_path / "E", into=other, assume={"rotary": 0}).folder
    assert off(run(opened(copy), positions=False), run(drawn(), positions=False)) < 1e-3


@pytest.mark.parametrize("oddity", ["none", "groups", "twins", "a dead head", "a weak direction"])
def test_the_copy_is_right_under_positions_that_the_file_does_not_record(oddity, tmp_path):
    weights = drawn(groups=2 if oddity == "groups" else None)
    if oddity == "twins":  # Alike without rotation, and not with it.
        for part in ("query", "key"):
            for array in weights[part].values():
                array[..., 1, :] = array[..., 0, ::-1]
    if oddity == "a dead head":
        weights["out"]["kernel"][1] = 0
    if oddity == "a weak direction":
        weights["key"]["kernel"][..., 0] *= 1e-5
    model = canonicalise(flax_truth(weights, np.eye(WIDTH)))
    result = result_with(with_noise(model.of_heads(np.s_[::-1]), 1e-4), 2e-4)
    copy = opened(jx.export(result, tmp_path / "C", into=saved(tmp_path / "M", weights)).folder)
    assert 1e-5 < off(run(copy), run(weights)) < 1e-3
    np.testing.assert_array_equal(copy["key"]["bias"], weights["key"]["bias"])


def test_the_copy_holds_the_result_and_not_the_layer_that_it_replaces(tmp_path):
    later = jax.tree.map(lambda a, b: a + np.float32(0.03) * b, drawn(), drawn(seed=1))
    result = recovered(drawn(), error=1e-9)
    copy = opened(jx.export(result, tmp_path / "C", into=saved(tmp_path / "M", later)).folder)
    assert off(run(copy, X, positions=False), result.model(X)) < 1e-5
    assert off(run(copy), run(later)) < 0.2


@pytest.mark.parametrize("same_layer", [True, False])
@pytest.mark.parametrize("outlier", ["large", "tiny", "output", "bias"])
def test_a_layer_with_an_outlier_goes_back(outlier, same_layer, tmp_path):
    weights, units = drawn(groups=2), np.ones(WIDTH)
    units[0] = {"large": 1e4, "tiny": 1e-4}.get(outlier, 1)
    for part in ("query", "key", "value"):
        weights[part]["kernel"][0] *= units[0]
    if outlier == "output":
        weights["out"]["kernel"][..., 0] *= 1e4
    if outlier == "bias":
        weights["query"]["bias"] *= 30
    mine = saved(tmp_path / "M", weights if same_layer else drawn(seed=1, groups=2))
    copy = opened(jx.export(recovered(weights, 4e-5), tmp_path / "C", into=mine).folder)
    both = (run(each, X / units, positions=False) for each in (copy, weights))
    assert off(*both) < 1e-3


@pytest.mark.parametrize("name", ["llama", "gpt_neox"])
def test_factors_keep_their_rotary_basis_behind_a_norm(name, tmp_path):
    rng = np.random.default_rng(2)
    model = written(name, rng, (1, 24, 2, 1 if name == "llama" else 2, 12))
    norm = model.prefixes[0].rsplit(".", 2)[0] + ".input_layernorm"
    model.arrays[f"{norm}.weight"] = rng.uniform(0.5, 2, 24)
    model.arrays |= {f"{norm}.bias": rng.normal(size=24)} if name == "gpt_neox" else {}
    mine = model.save(tmp_path / "M")
    # As an extraction leaves it: with noise, the heads in another order, and keys of other sizes.
    found = open_target(mine, scope="normed").truth().of_heads([1, 0])
    keys, queries = found.score_factors
    queries = queries * (1 + 1e-5 * rng.normal(size=queries.shape))
    positions = found.positions.but(key_bias=3 * found.positions.key_bias)
    found = found.but(score_factors=Factored(3 * keys, queries / 3), positions=positions)
    copy = jx.export(result_with(found, 1e-4), tmp_path / "C", into=mine).folder
    arrays = safetensors.numpy.load_file(copy / "model.safetensors")
    moves = [np.linalg.norm(arrays[n] - a) / np.linalg.norm(a) for n, a in model.arrays.items()]
    assert 1e-9 < np.nanmax(moves) < 1e-3


def test_only_the_layers_of_the_results_are_replaced(tmp_path):
    layers = {"a": drawn(), "b": drawn(seed=1)}
    (tmp_path / "M").write_bytes(serialization.msgpack_serialize(layers))
    result = result_with(recovered(layers["b"]).model, 2e-4, source={"layer": "b"})
    copy = jx.export([result], tmp_path / "C", into=tmp_path / "M").folder
    copy = serialization.msgpack_restore(copy.read_bytes())
    assert [name for name in layers if off(run(copy[name]), run(layers[name])) > 0] == ["b"]
    with pytest.raises(FileExistsError, match="replaces nothing"):
        jx.export(result, tmp_path / "C", into=tmp_path / "M", force=True)


def test_a_loss_that_only_balanced_units_show_is_refused(tmp_path):
    units = np.append(1e5, np.ones(WIDTH - 1))
    model = flax_truth(drawn(), np.eye(WIDTH))
    full_rank = replace(model, W=model.W + np.eye(WIDTH)).rescaled(units)
    with pytest.raises(ValueError, match="cannot hold"):
        jx.export(result_with(full_rank, 1e-4), tmp_path / "C", into=saved(tmp_path / "M", drawn()))
    assert os.listdir(tmp_path) == ["M"]


def managed(folder, **options):
    options = ocp.CheckpointManagerOptions(**options)
    with ocp.CheckpointManager(folder, options=options, metadata={"run": "a"}) as manager:
        for step in (5, 20):
            state = ocp.args.StandardSave({"params": {"attn": drawn(seed=step)}})
            items = ocp.args.Composite(state=state, data=ocp.args.JsonSave({"epoch": step}))
            manager.save(step, args=items)
    return options


@pytest.mark.parametrize(
    ("step", "out", "naming"),
    [(20, "C", {}), (5, "run[1]", {"step_prefix": "ckpt", "step_format_fixed_length": 4})],
)
def test_the_users_manager_opens_a_copy_of_its_folder(step, out, naming, tmp_path):
    options = managed(tmp_path / "run", **naming)
    before = contents(tmp_path / "run")
    result = result_with(recovered(drawn(seed=step)).model, 2e-4, source={"step": step})
    copy = jx.export(result, tmp_path / out, into=tmp_path / "run").folder
    assert (copy, contents(tmp_path / "run")) == (tmp_path / out, before)
    with ocp.CheckpointManager(copy, options=options) as manager:
        assert manager.all_steps() == [step]
        assert manager.metadata().custom_metadata == {"run": "a"}
        state = ocp.args.StandardRestore({"params": {"attn": drawn()}})
        items = manager.restore(
            step, args=ocp.args.Composite(state=state, data=ocp.args.JsonRestore())
        )
    assert items["data"] == {"epoch": step}
    assert 1e-5 < off(run(items["state"]["params"]["attn"]), run(drawn(seed=step))) < 1e-3


@posix
def test_a_backslash_is_refused_only_where_orbax_would_read_the_copy(tmp_path):
    managed(tmp_path / "run")
    result = recovered(drawn(seed=20))
    with pytest.raises(ValueError, match="backslash"):
        jx.export(result, tmp_path / "out\\flax", into=tmp_path / "run")
    assert os.listdir(tmp_path) == ["run"]
    copy = jx.export(result, tmp_path / "out\\flax", into=saved(tmp_path / "M", drawn(seed=20)))
    assert off(run(opened(copy.folder)), run(drawn(seed=20))) < 1e-3


@pytest.mark.parametrize(
    ("accident", "step"),
    [
        (OSError(errno.ENOSPC, "Full"), "shutil.copyfile"),
        (KeyboardInterrupt(), "pathlib.Path.rename"),
    ],
)
def test_an_interrupted_copy_leaves_nothing(accident, step, tmp_path, monkeypatch):
    managed(tmp_path / "run")
    (tmp_path / "C").mkdir()
    original = shutil.copyfile if "copyfile" in step else type(tmp_path).rename
    calls = []

    def failing(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise accident
        return original(*arguments)

    monkeypatch.setattr(step, failing)
    with pytest.raises(type(accident)):
        jx.export(recovered(drawn(seed=20)), tmp_path / "C", into=tmp_path / "run")
    assert (sorted(os.listdir(tmp_path)), os.listdir(tmp_path / "C")) == (["C", "run"], [])
