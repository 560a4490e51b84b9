"""Checkpoints with norms and positions, through every command."""

import json
import re

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax import serialization

import jax_extract as jx
from benchmarks.shipped_boxes import shipped, sublayer
from benchmarks.sublayers import random_layer
from jax_extract_models import Buckets, RecoveredAttention, Rotary
from support import cli, cli_json

WIDTH, HEADS, SIZE = 16, 2, 8
X = np.random.default_rng(0).normal(size=(3, 40, WIDTH))


def linear(name, part):
    """As PyTorch holds a projection."""
    kernel = part["kernel"].reshape(
        (-1, WIDTH) if part["kernel"].shape[0] == HEADS else (WIDTH, -1)
    )
    return {f"{name}.weight": kernel.T, f"{name}.bias": part["bias"].ravel()}


def llama():
    layer, p = random_layer(WIDTH, HEADS, 0, "rms", key_heads=1, rotary=Rotary.geometric(8, 500))
    tensors = {"layers.0.input_layernorm.weight": p["norm"]["scale"]}
    for part in ("query", "key", "value", "out"):
        tensors |= linear(f"layers.0.self_attn.{part[0]}_proj", p[part])
    return layer, p, tensors, {"rope_theta": 500, "rms_norm_eps": 1e-5, "attention_bias": True}


def gpt_neox():
    layer, p = random_layer(WIDTH, HEADS, 0, "layer", rotary=Rotary.geometric(4, 300))
    fused = {
        name: np.stack([p[part][name] for part in ("query", "key", "value")], axis=-2)
        for name in ("kernel", "bias")
    }
    tensors = linear("layers.0.attention.query_key_value", fused)
    tensors |= linear("layers.0.attention.dense", p["out"])
    tensors["layers.0.input_layernorm.weight"] = p["norm"]["scale"]
    tensors["layers.0.input_layernorm.bias"] = p["norm"]["bias"]
    return layer, p, tensors, {"rotary_pct": 0.5, "rotary_emb_base": 300}


def t5():
    layer, p = random_layer(WIDTH, HEADS, 0, "rms", buckets=Buckets(16, 30, bidirectional=True))
    for part in ("query", "key", "value", "out"):
        p[part]["bias"] = np.zeros_like(p[part]["bias"])
    at = "encoder.block.0.layer.0"
    tensors = {f"{at}.layer_norm.weight": p["norm"]["scale"]}
    tensors[f"{at}.SelfAttention.relative_attention_bias.weight"] = p["relative_bias"]
    unscaled = p | {"query": {name: array / SIZE**0.5 for name, array in p["query"].items()}}
    for part in ("query", "key", "value", "out"):
        name = f"{at}.SelfAttention.{part[0]}"
        tensors[f"{name}.weight"] = linear(name, unscaled[part])[f"{name}.weight"]
    return layer, p, tensors, {"relative_attention_max_distance": 30, "layer_norm_epsilon": 1e-5}


def save(folder, family, **changes):
    layer, params, tensors, config = family()
    folder.mkdir()
    tensors = {name: np.ascontiguousarray(array) for name, array in tensors.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    config |= {"model_type": family.__name__, "num_attention_heads": HEADS} | changes
    (folder / "config.json").write_text(json.dumps(config))
    return layer, params


def run_exported(folder, X):
    with jax.enable_x64(True):
        module = RecoveredAttention(**json.loads((folder / "module.json").read_text()))
        return np.asarray(module.apply(ocp.StandardCheckpointer().restore(folder), X))


def at_every_position(layer, params, X):
    return np.stack([sublayer(layer, params, X[:, : n + 1]) for n in range(X.shape[1])], axis=1)


@pytest.mark.parametrize("family", [llama, gpt_neox, t5])
@pytest.mark.parametrize("scope", ["attention", "normed"])
def test_each_family_is_read_as_it_was_written(family, scope, tmp_path):
    layer, params = save(tmp_path / "M", family)
    wanted = sublayer(layer if scope == "normed" else layer.clone(norm=None), params, X)
    found = jx.Oracle.from_checkpoint(tmp_path / "M", scope=scope)(X)
    np.testing.assert_allclose(found, wanted, atol=1e-12, rtol=0)


def test_a_layer_with_a_norm_and_positions_through_every_command(tmp_path):
    model, saved, exported = (tmp_path / name for name in "MRE")
    layer, params = save(model, gpt_neox)
    (listed,) = cli_json("inspect", model)["layers"]
    assert "rotary" in listed["positions"]
    assert listed["queries"]["isolation"] is None

    found = cli_json("extract", model, "--scope", "normed", "--out", saved)
    assert (found["method"], found["format_version"]) == ("unmixing", 2)
    assert found["error"] < 1e-9
    assert 0.5 < (found["queries"] + found["check_queries"]) / listed["queries"]["unmixing"] < 2
    page = (saved / "report.html").read_text("utf-8")
    assert re.search(r"LayerNorm \(ε = 1e-05\).*rotary positions on 4 dimensions", page)

    assert cli_json("verify", saved, model)["ok"]
    for name, change in (("base", {"rotary_emb_base": 301}), ("ε", {"layer_norm_eps": 2e-5})):
        save(tmp_path / name, gpt_neox, **change)
        assert not cli_json("verify", saved, tmp_path / name, status=1)["ok"]

    assert cli("export", saved, "--out", exported).exit_code == 0
    wanted = at_every_position(layer, params, X)
    np.testing.assert_allclose(run_exported(exported, X), wanted, atol=1e-9, rtol=0)


@pytest.mark.parametrize("seed", range(8))
def test_an_export_replaces_a_random_sublayer_at_every_position(seed, tmp_path):
    case = shipped(np.random.default_rng(seed))
    shape = {"width": case.truth.width, "outputs": case.truth.outputs}
    result = jx.check(case.truth, jx.Oracle.from_batched(case.function, **shape), throw=True)
    written = jx.export(result, tmp_path / "E")
    X = np.random.default_rng(0).normal(size=(2, 40, case.truth.width))
    if written.module.endswith("RecoveredAttention"):
        wanted = at_every_position(case.layer, case.params, X)
        np.testing.assert_allclose(run_exported(written.folder, X), wanted, atol=1e-11, rtol=0)
    else:
        assert (case.truth.norm, case.truth.positions) == (None, None)


@pytest.mark.parametrize(("precision", "tolerance"), [("bfloat16", 0.1), ("float16", 1e-2)])
def test_a_checkpoint_that_computes_in_16_bits(precision, tolerance, tmp_path):
    _, params = random_layer(WIDTH, HEADS, 0, "layer")
    tree = {"LayerNorm_0": params.pop("norm"), "attention": params}
    (tmp_path / "M").write_bytes(serialization.to_bytes(tree))
    options = "--scope", "normed", "--precision", precision, "--tolerance", tolerance
    found = cli_json("extract", tmp_path / "M", *options, "--out", tmp_path / "R")
    assert 1e-4 < found["error"] < tolerance
    assert "LayerNorm_0 is assumed" in " ".join(found["source"]["notes"])


@pytest.mark.parametrize(
    ("norms", "words"), [((), "there is none"), (("first", "second"), "first, second")]
)
def test_a_flax_tree_that_does_not_say_which_norm_is_in_front(norms, words, tmp_path, weights):
    tree = {name: {"scale": np.ones(6)} for name in norms} | {"attention": weights}
    (tmp_path / "M").write_bytes(serialization.to_bytes(tree))
    with pytest.raises(ValueError, match=words):
        jx.Oracle.from_checkpoint(tmp_path / "M", scope="normed")


@pytest.mark.parametrize(
    ("family", "config", "words"),
    [
        (llama, {"rope_scaling": {"rope_type": "dynamic"}}, "changes with the input's length"),
        (llama, {"rope_scaling": {"rope_type": "linear"}}, "factor as a positive number"),
        (llama, {"rope_theta": "big"}, "rope_theta as a positive number"),
        (gpt_neox, {"rotary_pct": 0.4}, "turns 3 of"),
        (t5, {"relative_attention_max_distance": 2}, "no table"),
    ],
)
def test_positions_that_cannot_be_read_are_refused(family, config, words, tmp_path):
    save(tmp_path / "M", family, **config)
    with pytest.raises(ValueError, match=words):
        jx.Oracle.from_checkpoint(tmp_path / "M")
