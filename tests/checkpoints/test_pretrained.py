"""Real models, against their own library. `make test-downloads` runs these."""

import json
import runpy
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import linen

import jax_extract as jx
from jax_extract.checkpoints.layouts.reading import CROSS_ATTENTION
from jax_extract.checkpoints.running.target import open_target
from support import cli, cli_json

pytestmark = pytest.mark.download

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def library_layer(name, index, X):
    """Run the whole model, but feed X to one attention module and catch its output projection."""
    import torch
    import transformers

    model = (
        transformers.AutoModel.from_pretrained(name, attn_implementation="eager").double().eval()
    )
    modules = dict(model.named_modules())
    ends = ("attention.output.dense", "attention.out_lin", "attn.c_proj", "attention.o_proj")
    projection = [key for key in modules if key.endswith(ends)][index]
    attention = modules[projection.removesuffix(".dense").rpartition(".")[0]]
    caught = []
    modules[projection].register_forward_hook(lambda module, inputs, output: caught.append(output))
    with torch.no_grad():
        attention(torch.from_numpy(X))
    return caught[0].numpy()


@pytest.mark.parametrize(
    "name",
    [
        MINILM,
        "distilbert/distilbert-base-uncased",
        "google/vit-base-patch16-224",
        "openai-community/gpt2",
    ],
)
def test_our_black_box_agrees_with_the_models_own_library(name):
    oracle = jx.Oracle.from_checkpoint(f"hf:{name}", layer=2, readout="all")
    X = np.random.default_rng(0).normal(size=(3, 7, oracle.width)) / 2
    wanted = library_layer(name, 2, X)[:, -1]
    # Some of the library's layers take their softmax in float32.
    assert abs(oracle(X) - wanted).max() < 1e-6 * abs(wanted).max()


def test_the_papers_method_on_a_real_layer(tmp_path):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "bert_tiny.py"))["save_layer"](
        tmp_path / "CKPT"
    )
    found = cli_json(
        "extract",
        tmp_path / "CKPT",
        "--method",
        "interpolation",
        "--heads",
        2,
        "--out",
        tmp_path / "R",
    )
    assert found["error"] < 1e-3
    assert cli_json("verify", tmp_path / "R", tmp_path / "CKPT")["ok"]


def test_an_exported_minilm_layer_is_a_drop_in_replacement(tmp_path):
    assert (
        cli(
            "extract", f"hf:{MINILM}", "--layer", 0, "--readout", "all", "--out", tmp_path / "R"
        ).exit_code
        == 0
    )
    assert cli("export", tmp_path / "R", "--out", tmp_path / "E").exit_code == 0
    arguments = json.loads((tmp_path / "E" / "module.json").read_text())
    assert arguments["qkv_features"] == 384
    X = np.random.default_rng(0).normal(size=(3, 40, 384))
    with jax.enable_x64(True):
        module = linen.MultiHeadDotProductAttention(**arguments)
        found = np.asarray(module.apply(ocp.StandardCheckpointer().restore(tmp_path / "E"), X))
        original = np.asarray(
            module.apply({"params": open_target(f"hf:{MINILM}", layer=0).weights}, X)
        )
    print(f"largest difference {abs(found - original).max():.1e}")
    np.testing.assert_allclose(found, original, atol=1e-8, rtol=0)
    np.testing.assert_allclose(found, library_layer(MINILM, 0, X), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("name", "self_attention", "cross_attention"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 30, 0),
        ("google-t5/t5-small", 12, 6),
        ("openai/whisper-tiny", 8, 4),
        ("facebook/dinov2-small", 12, 0),
    ],
)
def test_every_self_attention_layer_is_listed_and_one_is_extracted(
    name, self_attention, cross_attention, tmp_path
):
    layers = cli_json("inspect", f"hf:{name}")["layers"]
    supported = [layer["index"] for layer in layers if layer["supported"]]
    refused = [layer["reason"] for layer in layers if not layer["supported"]]
    assert (len(supported), refused) == (self_attention, [CROSS_ATTENTION] * cross_attention)
    options = "--layer", supported[-2], "--scope", "normed", "--precision", "float32"
    found = cli_json("extract", f"hf:{name}", *options, "--out", tmp_path / "R")
    print(name, found["source"]["layer"], found["error"], found["queries"] + found["check_queries"])
    assert found["ok"]
    assert found["error"] < 1e-3
