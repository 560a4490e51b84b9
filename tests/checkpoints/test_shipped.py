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
from jax_extract.checkpoints.running.folding import folded
from jax_extract.checkpoints.running.target import open_target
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
        return np.asarray(jax.jit(module.apply)(ocp.StandardCheckpointer().restore(folder), X))


def at_every_position(layer, params, X):
    return np.stack([sublayer(layer, params, X[:, : n + 1]) for n in range(X.shape[1])], axis=1)


@pytest.mark.parametrize("family", [llama, gpt_neox, t5])
def test_each_family_is_read_as_it_was_written(family, tmp_path):
    layer, params = save(tmp_path / "M", family)
    behind_its_norm = jx.Oracle.from_checkpoint(tmp_path / "M", scope="normed")
    np.testing.assert_allclose(behind_its_norm(X), sublayer(layer, params, X), atol=1e-12, rtol=0)
    wanted = sublayer(layer.clone(norm=None), params, X)
    np.testing.assert_allclose(open_target(tmp_path / "M").truth()(X), wanted, atol=1e-12, rtol=0)


@pytest.mark.parametrize("change", [{"rotary_emb_base": 301}, {"layer_norm_eps": 2e-5}])
def test_the_truth_differs_with_the_base_and_with_epsilon(change, tmp_path):
    save(tmp_path / "one", gpt_neox)
    save(tmp_path / "other", gpt_neox, **change)
    truths = (open_target(tmp_path / name, scope="normed").truth() for name in ("one", "other"))
    assert jx.compare(*truths) > 1e-4


@pytest.mark.parametrize("seed", range(20))
def test_folding_keeps_the_answers_of_a_random_sublayer(seed):
    case = shipped(np.random.default_rng(seed))
    X = np.random.default_rng(0).normal(size=(2, 40, case.truth.width))
    found = folded(case.layer, case.params)(X)
    np.testing.assert_allclose(found, case.function(X), atol=1e-11, rtol=0)


@pytest.mark.slow
def test_a_layer_with_a_norm_and_positions_through_every_command(tmp_path):
    """Above all, `verify` must not confirm it against a model with another base or ε."""
    model, saved, exported = (tmp_path / name for name in "MRE")
    layer, params = save(model, gpt_neox)
    (listed,) = cli_json("inspect", model)["layers"]
    assert "rotary" in listed["positions"]
    assert listed["queries"]["isolation"] is None

    options = ("--scope", "normed", "--max-length", 8, "--assume", "pairs=halves")
    found = cli_json("extract", model, *options, "--out", saved)
    assert found["method"] == "unmixing"
    assert found["error"] < 1e-9
    assert found["source"]["assume"] == {"pairs": "halves"}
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


@pytest.mark.parametrize(("precision", "rounding"), [("bfloat16", 2**-8), ("float16", 2**-11)])
def test_a_checkpoint_that_computes_in_16_bits(precision, rounding, tmp_path):
    layer, params = random_layer(WIDTH, HEADS, 0, "layer", epsilon=1e-6)
    attention = {part: arrays for part, arrays in params.items() if part != "norm"}
    tree = {"LayerNorm_0": params["norm"], "attention": attention}
    (tmp_path / "M").write_bytes(serialization.to_bytes(tree))
    target = open_target(tmp_path / "M", scope="normed")
    assert "LayerNorm_0 is assumed" in target.norm.assumption
    wanted = sublayer(layer, params, X)
    error = np.linalg.norm(jx.Oracle.of(target.black_box(precision))(X) - wanted)
    assert 0.1 * rounding < error / np.linalg.norm(wanted) < 10 * rounding


@pytest.mark.parametrize(
    ("norms", "words"), [((), "there is none"), (("first", "second"), "first, second")]
)
def test_a_flax_tree_that_does_not_say_which_norm_is_in_front(norms, words, tmp_path, weights):
    tree = {name: {"scale": np.ones(6)} for name in norms} | {"attention": weights}
    (tmp_path / "M").write_bytes(serialization.to_bytes(tree))
    with pytest.raises(ValueError, match=words):
        jx.Oracle.from_checkpoint(tmp_path / "M", scope="normed")
