"""Hugging Face models in both frameworks' orientations, and configs as people write them."""

import json

import numpy as np
import pytest
import safetensors.numpy

import jax_extract as jx
from benchmarks.targets import flax_truth
from jax_extract.checkpoints.files.tree import CheckpointError
from jax_extract.checkpoints.running.target import open_target
from support import cli_json

NAMES = {
    "bert": ("self.query", "self.key", "self.value", "output.dense"),
    "vit": ("attention.query", "attention.key", "attention.value", "output.dense"),
    "distilbert": ("q_lin", "k_lin", "v_lin", "out_lin"),
    "gpt2": ("c_attn", "c_proj"),
    "t5": ("q", "k", "v", "o"),
}


def save(folder, weights, kind, leaf="weight", **config):
    """Flax's kernels are [in, out] and PyTorch's weights [out, in], except in GPT-2."""
    pairs = [
        (weights[part]["kernel"].reshape(6, 6), weights[part]["bias"].ravel())
        for part in ("query", "key", "value", "out")
    ]
    if kind == "gpt2":
        pairs = [
            tuple(np.concatenate(arrays, axis=-1) for arrays in zip(*pairs[:3], strict=True)),
            pairs[3],
        ]
    tensors = {"h.1.attn.bias": np.ones((1, 1, 4, 4))}
    for name, (matrix, bias) in zip(NAMES[kind], pairs, strict=True):
        flipped = (leaf == "weight") != (kind == "gpt2")
        tensors |= {
            f"h.1.attn.{name}.{leaf}": np.ascontiguousarray(matrix.T if flipped else matrix),
            f"h.1.attn.{name}.bias": bias,
        }
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    count = {"gpt2": "n_head", "distilbert": "n_heads"}.get(kind, "num_attention_heads")
    (folder / "config.json").write_text(json.dumps({"model_type": kind, count: 2} | config))
    return folder


def error(folder, weights):
    return jx.compare(open_target(folder, readout=0).truth(), flax_truth(weights, np.eye(6)[0]))


@pytest.mark.parametrize("kind", ["bert", "vit", "distilbert", "gpt2"])
@pytest.mark.parametrize("leaf", ["weight", "kernel"])
def test_both_orientations(kind, leaf, tmp_path, weights):
    assert error(save(tmp_path, weights, kind, leaf), weights) < 1e-14


def test_gpt2s_scaling_options(tmp_path, weights):
    save(tmp_path, weights, "gpt2", scale_attn_weights=False, scale_attn_by_inverse_layer_idx=True)
    weights["query"] = {
        name: np.float64(array) * 3**0.5 / 2 for name, array in weights["query"].items()
    }
    assert error(tmp_path, weights) < 1e-14


@pytest.mark.parametrize(
    ("kind", "config", "words"),
    [
        ("t5", {"relative_attention_num_buckets": 32}, "relative position"),
        ("bert", {"position_embedding_type": "relative_key"}, "relative position"),
        ("bert", {"model_type": "roformer", "rotary_value": False}, "rotary"),
        ("bert", {"model_type": "novel"}, "not known"),
    ],
)
def test_position_dependent_layers_are_listed_and_refused(kind, config, words, tmp_path, weights):
    (layer,) = cli_json("inspect", save(tmp_path, weights, kind, **config))["layers"]
    assert not layer["supported"]
    with pytest.raises(ValueError, match=words):
        jx.Oracle.from_checkpoint(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_as_windows_saves_them(encoding, tmp_path, weights):
    config = save(tmp_path, weights, "bert") / "config.json"
    config.write_text('{"model_type": "bert",\r\n"by": "é", "num_attention_heads": "2"}', encoding)
    assert error(tmp_path, weights) < 1e-14


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "missing"),
        ("{", "not valid JSON"),
        ("[]", "JSON object"),
        ("{}", "number of heads"),
        ('{"n_head": 4}', "divide"),
        ('{"n_head": 2.5}', "whole"),
        ('{"n_head": true}', "whole"),
        ('{"n_head": 1e30}', "whole"),
        ('{"n_head": "\\ud800"}', "whole"),
        ('{"one": {"n_head": 2}, "other": {"n_head": 3}}', "does not give one value"),
    ],
)
def test_bad_configs(text, words, tmp_path, weights):
    config = save(tmp_path, weights, "bert") / "config.json"
    config.unlink() if text is None else config.write_text(text)
    with pytest.raises(CheckpointError) as refusal:
        open_target(tmp_path)
    assert words in str(refusal.value).replace(str(tmp_path), "")
