"""Families with further parts, as small files. test_differential.py runs their libraries."""

import json

import numpy as np
import pytest
import safetensors.numpy

import jax_extract as jx
from benchmarks.sublayers import random_layer
from jax_extract.checkpoints.running.folding import folded
from jax_extract.checkpoints.running.target import open_target
from support import cli, cli_json

SANDWICH = {"norm": "rms", "norm_after": "rms"}
FAMILIES = {
    "qwen3": {"norm": "rms", "qk_norm": "head"},
    "gemma2": SANDWICH | {"score_cap": 50.0, "window": 4096},
    "gemma3_text": SANDWICH | {"qk_norm": "head", "window": 4096},
    "olmo2": {"norm_after": "rms", "qk_norm": "all"},
    "gpt_oss": {"norm": "rms", "sinks": True, "window": 128},
}
NORMS = {"norm": "input_layernorm", "norm_after": "post_attention_layernorm"}
NORMS |= {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}


def saved(folder, kind):
    """Writes one layer under the library's names, and returns its truth."""
    options = {"head_size": 6, "residual": True, "epsilon": 1e-6, **FAMILIES[kind]}
    layer, params = random_layer(16, 2, 0, positions="rotary", **options)
    arrays = {"self_attn.sinks": params["sink_scores"]} if layer.sinks else {}
    for name in ("query", "key", "value", "out"):
        kernel = params[name]["kernel"].reshape((-1, 16) if name == "out" else (16, -1))
        arrays[f"self_attn.{name[0]}_proj.weight"] = np.ascontiguousarray(kernel.T)
        arrays[f"self_attn.{name[0]}_proj.bias"] = params[name]["bias"].ravel()
    for name in NORMS.keys() & params.keys():
        arrays[f"{NORMS[name]}.weight"] = params[name]["scale"].ravel() - ("gemma" in kind)
    config = {"model_type": kind, "num_attention_heads": 2, "head_dim": 6, "attention_bias": True}
    config |= {"rms_norm_eps": 1e-6} | ({"query_pre_attn_scalar": 6} if "gemma" in kind else {})
    if kind != "gemma3_text":
        config["rope_parameters"] = {"rope_type": "default", "rope_theta": 10_000.0}
    named = {f"model.layers.0.{name}": array for name, array in arrays.items()}
    safetensors.numpy.save_file(named, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folded(layer, params)


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_sublayer_is_read_with_all_its_parts(kind, tmp_path):
    truth = saved(tmp_path, kind)
    assert jx.compare(open_target(tmp_path, layer=0, scope="sublayer").truth(), truth) < 1e-12
    assert cli_json("inspect", tmp_path)["layers"][0]["supported"]


@pytest.mark.parametrize("kind", FAMILIES)
def test_their_blocks_are_refused(kind, tmp_path):
    saved(tmp_path, kind)
    with pytest.raises(ValueError, match=r"not read|only for one layer|side by side"):
        jx.Oracle.from_checkpoint(tmp_path, layer=0, scope="block")


def test_a_norm_after_the_layer_takes_no_readout(tmp_path):
    saved(tmp_path, "olmo2")
    with pytest.raises(ValueError, match="all its outputs"):
        jx.Oracle.from_checkpoint(tmp_path, layer=0, scope="sublayer", readout=0)


def test_the_command_line_extracts_verifies_and_exports_a_sandwich(tmp_path):
    (model := tmp_path / "model").mkdir()
    saved(model, "gemma3_text")
    out = tmp_path / "result"
    found = cli_json("extract", model, "--scope", "sublayer", "--max-length", 5, "--out", out)
    assert found["source"]["error"] < 1e-8
    assert cli("verify", out, model).exit_code == 0
    with pytest.raises(ValueError, match="Flax module of its own"):
        jx.export(jx.load(out), tmp_path / "copy", into=model)
