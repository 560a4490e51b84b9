"""LoRA adapters are merged where their scale is known, and are otherwise a reason to refuse."""

import json

import numpy as np
import pytest
import safetensors.numpy
from flax import serialization

import jax_extract as jx
from checkpoints.writers import written
from jax_extract.checkpoints.running.target import open_target
from support import cli, cli_json

MODULE, RANK = "layers.0.self_attn.q_proj", 2
X = np.random.default_rng(0).normal(size=(2, 4, 8))


def adapted(folder, scale, wrapped=False, **options):
    """A Llama whose first queries are adapted, beside the model or in it as PEFT wraps them."""
    rng = np.random.default_rng(0)
    model = written("llama", rng, (2, 8, 2, 1, 4))
    A, B = rng.normal(size=(RANK, 8)) / 4, rng.normal(size=(8, RANK)) / 4
    if wrapped:
        own = f"{MODULE}."
        model.arrays = {n.replace(own, f"{own}base_layer."): a for n, a in model.arrays.items()}
        model.arrays |= {f"{own}lora_A.default.weight": A, f"{own}lora_B.default.weight": B}
    model.save(folder)
    if not wrapped:
        adapter = {f"base_model.model.{MODULE}.lora_{n}.weight": a for n, a in (("A", A), ("B", B))}
        safetensors.numpy.save_file(adapter, folder / "adapter_model.safetensors")
    if options:
        (folder / "adapter_config.json").write_text(json.dumps({"r": RANK} | options))
    model.layers[0].Q[:-1] += scale * (B @ A).T.reshape(8, 2, 4)
    return model


@pytest.mark.parametrize(
    ("scale", "options", "assume"),
    [
        (3, {"lora_alpha": 6}, None),
        (6 / RANK**0.5, {"lora_alpha": 6, "use_rslora": True}, None),
        (3, {"lora_alpha": 6, "wrapped": True}, None),
        (3, {"wrapped": True}, {"lora_scale": 3}),
    ],
)
def test_an_adapter_is_merged_and_that_is_said(scale, options, assume, tmp_path):
    model = adapted(tmp_path / "M", scale, **options)
    target = open_target(tmp_path / "M", layer=0, assume=assume)
    np.testing.assert_allclose(target.truth()(X), model.answers(0, X), atol=1e-11, rtol=0)
    assert "merged" in target.layer.assumption


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "--assume lora_scale="),
        ({"lora_alpha": 6, "use_dora": True}, "use_dora"),
        ({"lora_alpha": 6, "alpha_pattern": {"q_proj": 1}}, "alpha_pattern"),
        ({"peft_type": "IA3"}, "only LoRA"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(options, words, tmp_path):
    adapted(tmp_path / "M", 1, **options)
    assert words in cli("extract", tmp_path / "M", "--layer", 0, "--out", tmp_path / "R").stderr


def test_a_wrapped_layer_keeps_its_index(tmp_path):
    adapted(tmp_path / "M", 1, wrapped=True)
    assert [each["supported"] for each in cli_json("inspect", tmp_path / "M")["layers"]] == [0, 1]


def test_an_adapter_in_a_collection_of_its_own_is_refused(weights, tmp_path):
    adapter = {"attn": {"query": {"a": np.ones((6, RANK)), "b": np.ones((RANK, 6))}}}
    tree = {"params": {"attn": weights}, "lora": adapter}
    (tmp_path / "M").write_bytes(serialization.to_bytes(tree))
    with pytest.raises(ValueError, match="adapter"):
        jx.Oracle.from_checkpoint(tmp_path / "M")
