"""A result goes into a copy of a checkpoint, which then computes what the result does."""

import itertools
import json

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax import linen, serialization

import jax_extract as jx
from benchmarks.targets import flax_weights
from checkpoints.exported import applied, result_with
from checkpoints.writers import written
from jax_extract.checkpoints.running.target import open_target
from jax_extract.model.canonical import read_out
from results.stored import blank_report  # noqa: F401
from support import cli, contents


def result_of(path, **options):
    """The layer's own truth, as a result. Recovery has its own tests."""
    target = open_target(path, readout="all", **options)
    return result_with(target.truth(), source={"layer": target.name, "path": str(path)})


def save_msgpack(path, tree):
    path.write_bytes(serialization.to_bytes(tree))
    return lambda folder: serialization.from_bytes(tree, (folder / path.name).read_bytes())


def save_orbax(path, tree):
    with ocp.StandardCheckpointer() as saver:
        saver.save(path, tree)
    return lambda folder: ocp.StandardCheckpointer().restore(folder, tree)


@pytest.mark.usefixtures("blank_report")
@pytest.mark.parametrize("save", [save_msgpack, save_orbax])
def test_stock_flax_restores_and_runs_the_copy(save, checkpoint, weights, tmp_path):
    tree = {"params": {"attn": flax_weights(6, 2, 3, seed=1), "head": {"kernel": np.eye(6)}}}
    restore = save(tmp_path / "mine", tree)
    result_of(checkpoint).save(tmp_path / "R")
    before = contents(tmp_path)
    outcome = cli("export", tmp_path / "R", "--into", tmp_path / "mine", "--out", tmp_path / "C")
    assert outcome.exit_code == 0, outcome.output
    assert before.items() <= contents(tmp_path).items()

    copy, X = restore(tmp_path / "C")["params"], np.random.default_rng(0).normal(size=(5, 6))
    np.testing.assert_array_equal(copy["head"]["kernel"], np.eye(6))
    with jax.enable_x64(True):
        module = linen.MultiHeadDotProductAttention(2)
        found, wanted = (applied(module, {"params": each}, X) for each in (copy["attn"], weights))
    assert {array.dtype.name for array in jax.tree.leaves(copy["attn"])} == {"float32"}
    np.testing.assert_allclose(found, wanted, atol=np.finfo("float32").eps, rtol=0)


@pytest.mark.parametrize(
    "name", ["bert", "gpt2", "gpt_neox", "llama", "maxtext fused", "t5x scanned", "gemma", "torch"]
)
def test_a_result_takes_the_place_of_another_models_layer(name, tmp_path):
    groups = 2 if name in ("llama", "maxtext fused", "gemma") else 4
    source, mine = (written(name, np.random.default_rng(0), (2, 16, 4, groups, 4)) for _ in "ab")
    options = {"layer": 1, "assume": source.assume}
    result = result_of(source.save(tmp_path / "source"), **options)
    own = [key for key in mine.arrays if key.startswith(mine.prefixes[-1])]
    mine.arrays |= {key: 2 * mine.arrays[key] for key in own}
    written_to = jx.export(result, tmp_path / "C", into=mine.save(tmp_path / "mine"), **options)

    X = np.random.default_rng(0).normal(size=(2, 4, 16))
    copy = open_target(written_to.folder, readout="all", **options).truth()
    np.testing.assert_allclose(copy(X), source.answers(1, X), atol=1e-9, rtol=0)
    arrays = safetensors.numpy.load_file(written_to.folder / "model.safetensors")
    assert {n: a.shape for n, a in arrays.items()} == {n: a.shape for n, a in mine.arrays.items()}
    assert all((arrays[key] == array).all() for key, array in mine.arrays.items() if key not in own)


def behind_norms(name, seed):
    rng = np.random.default_rng(2)
    model = written(name, rng, (2, 24, 2, 1 if name == "llama" else 2, 12))
    rng = np.random.default_rng(seed)
    model.arrays = {k: a * rng.uniform(0.2, 2, a.shape) for k, a in model.arrays.items()}
    for prefix in model.prefixes:
        norm = prefix.rsplit(".", 2)[0] + (".layer_norm" if name == "t5" else ".input_layernorm")
        model.arrays[f"{norm}.weight"] = rng.uniform(0.5, 2, 24)
        model.arrays |= {f"{norm}.bias": rng.normal(size=24)} if name == "gpt_neox" else {}
    model.arrays = {key: array.astype("float32") for key, array in model.arrays.items()}
    return model


@pytest.mark.parametrize(
    ("name", "seed"), [("llama", 0), ("llama", 1), ("gpt_neox", 0), ("gpt_neox", 1), ("t5", 0)]
)
def test_every_layer_behind_its_norm_goes_back_in_float32(name, seed, tmp_path):
    """With seed 1 the results are another model's, and need new factors."""
    model = behind_norms(name, 0)
    mine = model.save(tmp_path / "M")
    source = behind_norms(name, seed).save(tmp_path / "S")
    results = [result_of(source, layer=index, scope="normed") for index in range(2)]
    copy = jx.export(results, tmp_path / "C", into=mine)
    for index, result in enumerate(results):
        layer = open_target(copy.folder, layer=index, scope="normed").truth()
        assert jx.compare(layer, result.model) < 1e-5
    assert list(copy.errors) == [result.source["layer"] for result in results]
    assert json.loads((copy.folder / "config.json").read_text()) == model.config


def test_a_layernorms_shift_stands_in_for_biases_that_the_layer_lacks(tmp_path):
    source = behind_norms("gpt_neox", 0)
    result = result_of(source.save(tmp_path / "S"), layer=0, scope="normed")
    for prefix in source.prefixes:
        del source.arrays[f"{prefix}query_key_value.bias"]
    copy = jx.export(result, tmp_path / "C", into=source.save(tmp_path / "M")).folder
    assert jx.compare(open_target(copy, layer=0, scope="normed").truth(), result.model) < 1e-5


def test_the_values_bias_holds_the_offset_where_the_output_has_none(tmp_path):
    rngs = map(np.random.default_rng, itertools.count())
    models = (written("llama", rng, (1, 16, 4, 2, 4)) for rng in rngs)
    model = next(each for each in models if each.layers[0].biased)
    del model.arrays["layers.0.self_attn.o_proj.bias"]
    result = result_of(mine := model.save(tmp_path / "M"))
    copy = open_target(jx.export(result, tmp_path / "C", into=mine).folder).truth()
    np.testing.assert_allclose(copy.offset, result.model.offset, atol=1e-10)
    assert abs(copy.offset).max() > 0.01


def test_what_a_layer_cannot_hold_is_refused_and_nothing_is_left(checkpoint, weights, tmp_path):
    result = result_of(checkpoint)
    save_msgpack(tmp_path / "unbiased", {n: {"kernel": a["kernel"]} for n, a in weights.items()})
    save_msgpack(tmp_path / "narrow", flax_weights(6, 2, 1, seed=0))
    save_msgpack(tmp_path / "other", flax_weights(5, 2, 3, seed=0))
    save_msgpack(tmp_path / "single", flax_weights(6, 1, 3, seed=0))
    before = contents(tmp_path)
    causes = {"unbiased": "cannot hold", "narrow": "cannot hold"}
    causes |= {"other": "has 5 outputs", "single": "has 2 heads"}
    for name, words in causes.items():
        with pytest.raises(ValueError, match=words):
            jx.export(result, tmp_path / "C", into=tmp_path / name)
    with pytest.raises(ValueError, match="--readout all"):
        jx.export(result_with(read_out(result.model, np.ones(6))), tmp_path / "C", into=checkpoint)
    with pytest.raises(ValueError, match="overlaps"):
        jx.export(result, tmp_path, into=checkpoint, force=True)
    assert contents(tmp_path) == before
