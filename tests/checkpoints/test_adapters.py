"""Each option of a LoRA adapter is merged, has no effect, or is a reason to refuse by its name."""

import itertools
import json

import numpy as np
import pytest
import safetensors.numpy
from flax import serialization

import jax_extract as jx
from checkpoints.writers import written
from jax_extract.checkpoints.running.target import open_target
from support import cli, cli_json

MODULE = "layers.0.self_attn.q_proj"
ROOT = "base_model.model."
RANK = 2
X = np.random.default_rng(0).normal(size=(2, 4, 8))
A = np.random.default_rng(1).normal(size=(RANK, 8)) / 4
B = np.random.default_rng(2).normal(size=(8, RANK)) / 4
VECTOR = np.random.default_rng(3).uniform(0.5, 2, size=8)


def base_model(name="llama", biased=True):
    models = (written(name, np.random.default_rng(s), (2, 8, 2, 2, 4)) for s in itertools.count())
    return next(model for model in models if model.layers[0].biased == biased)


def factors(module=MODULE, root=ROOT):
    return {f"{root}{module}.lora_A.weight": A, f"{root}{module}.lora_B.weight": B}


def save(folder, model, arrays, metadata=None, **options):
    """Saves the model and its adapter, whose scale is 3 unless the options change it."""
    model.save(folder)
    if arrays:
        safetensors.numpy.save_file(arrays, folder / "adapter_model.safetensors", metadata)
    (folder / "adapter_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": 6} | options))
    return folder


def wrap(model, adapter="default"):
    """Puts the adapter into the model's own arrays, as the state of a PEFT model has it."""
    own = f"{MODULE}."
    model.arrays = {n.replace(own, f"{own}base_layer."): a for n, a in model.arrays.items()}
    model.arrays |= {f"{own}lora_A.{adapter}.weight": A, f"{own}lora_B.{adapter}.weight": B}
    return model


def add_product(matrix, scale):
    matrix[:-1] += scale * (B @ A).T.reshape(8, 2, 4)


def assert_reads(folder, model, **assume):
    target = open_target(folder, layer=0, readout="all", assume=assume)
    np.testing.assert_allclose(target.truth()(X), model.answers(0, X), atol=1e-11, rtol=0)
    return target


def refusal(folder, **assume):
    with pytest.raises(ValueError, match=r".") as error:
        jx.Oracle.from_checkpoint(folder, layer=0, assume=assume)
    return str(error.value).replace(str(folder), "")


@pytest.mark.parametrize(
    ("scale", "options"),
    [
        (3, {}),
        (6 / RANK**0.5, {"use_rslora": True}),
        (0.5, {"alpha_pattern": {"k_proj": 9, "q_proj": 1}}),
        (3, {"alpha_pattern": {"proj": 1, r"layers\.1\..*": 1}}),
        (2, {"alpha_pattern": {r"^layers\.0\..*": 4}}),
        (3, {"r": 7, "rank_pattern": {"self_attn.q_proj": RANK}}),
        (3, {"target_modules": ["q_proj"], "layers_to_transform": 0, "layers_pattern": "layers"}),
        (3, {"target_modules": r".*\.[qv]_proj", "exclude_modules": ["v_proj"]}),
        (3, {"fan_in_fan_out": True}),  # PEFT overrules that for a Linear.
        (3, {"lora_dropout": 0.1, "task_type": "CAUSAL_LM", "eva_config": {"rho": 2}}),
        (3, {"a_later_feature": None, "trainable_token_indices": [1]}),
    ],
)
def test_an_adapter_is_merged_and_that_is_said(scale, options, tmp_path):
    model = base_model()
    save(tmp_path / "M", model, factors(), **options)
    add_product(model.layers[0].Q, scale)
    assert "merged" in assert_reads(tmp_path / "M", model).layer.assumption


@pytest.mark.parametrize("recorded", [False, True])
def test_an_adapter_within_the_models_own_arrays(recorded, tmp_path):
    model = wrap(base_model())
    save(tmp_path / "M", model, {})
    add_product(model.layers[0].Q, 3)
    if not recorded:
        (tmp_path / "M" / "adapter_config.json").unlink()
        assert "--assume lora_scale=" in refusal(tmp_path / "M")
        layers = cli_json("inspect", tmp_path / "M")["layers"]
        assert [each["supported"] for each in layers] == [False, True]
    assert_reads(tmp_path / "M", model, **{} if recorded else {"lora_scale": 3})


@pytest.mark.parametrize("biased", [False, True])
def test_lora_bias_is_added_whether_or_not_the_projection_has_one(biased, tmp_path):
    model = base_model(biased=biased)
    arrays = factors() | {f"{ROOT}{MODULE}.lora_B.bias": VECTOR}
    save(tmp_path / "M", model, arrays, lora_bias=True)
    add_product(model.layers[0].Q, 3)
    model.layers[0].Q[-1] += 3 * VECTOR.reshape(2, 4)
    assert_reads(tmp_path / "M", model)


def test_dora_gives_each_output_its_stored_length(tmp_path):
    model = base_model()
    arrays = factors() | {f"{ROOT}{MODULE}.lora_magnitude_vector": VECTOR}
    save(tmp_path / "M", model, arrays, use_dora=True)
    Q = model.layers[0].Q
    add_product(Q, 3)
    Q[:-1] *= VECTOR.reshape(2, 4) / np.linalg.norm(Q[:-1], axis=0)
    assert_reads(tmp_path / "M", model)


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_module_that_was_trained_whole_replaces_the_base_models(wrapped, tmp_path):
    model = base_model(biased=False)
    name = "layers.0.self_attn.k_proj"
    if wrapped:
        wrap(model).arrays[f"{name}.original_module.weight"] = model.arrays.pop(f"{name}.weight")
        model.arrays[f"{name}.modules_to_save.default.weight"] = B @ A
    arrays = {} if wrapped else factors() | {f"{ROOT}{name}.weight": B @ A}
    save(tmp_path / "M", model, arrays, modules_to_save=["k_proj"])
    add_product(model.layers[0].Q, 3)
    model.layers[0].K[:] = 0
    add_product(model.layers[0].K, 1)
    assert_reads(tmp_path / "M", model)


@pytest.mark.parametrize(
    ("name", "prefix", "module"),
    [
        ("vit", "vit.encoder.", "vit.layers.0.attention.q_proj"),
        ("vit", "vit.encoder.", "layers.0.attention.q_proj"),
        ("dinov2", "encoder.", "encoder.layer.0.attention.q_proj"),
        ("llama", "", f"model.{MODULE}"),
        ("llama", "model.", "layers.0._orig_mod.self_attn.q_proj"),
    ],
)
def test_an_adapter_whose_names_differ_from_the_files(name, prefix, module, tmp_path):
    model = base_model(name)
    model.arrays = {prefix + each: array for each, array in model.arrays.items()}
    save(tmp_path / "M", model, factors(module) | factors("lm_head"))
    add_product(model.layers[0].Q, 3)
    assert_reads(tmp_path / "M", model)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"peft_type": "IA3"}, "only LoRA"),
        ({"use_dora": True}, "use_dora on"),
        ({"lora_bias": True}, "lora_bias on"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication, which repeats layers"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"target_parameters": ["experts"]}, "target_parameters"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights"),
        ({"trainable_token_indices": {"wpe": [1]}}, "trainable_token_indices"),
        ({"target_modules": ["v_proj"]}, "target_modules"),
        ({"exclude_modules": ".*q_proj"}, "exclude_modules"),
        ({"target_modules": ["q_proj"], "layers_to_transform": [1]}, "layers_to_transform"),
        ({"r": 4}, "the rank 4 (r)"),
        ({"use_rslora": "false"}, "use_rslora"),
        ({"lora_alpha": "6"}, "lora_alpha"),
        ({"lora_alpha": None}, "lora_alpha"),
        ({"lora_alpha": float("nan")}, "lora_alpha"),
        ({"lora_alpha": 10**400}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
    ],
)
def test_an_option_that_cannot_be_merged_is_named(options, words, tmp_path):
    assert words in refusal(save(tmp_path / "M", base_model(), factors(), **options))


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({}, "but not adapter_model.safetensors"),
        (factors() | {f"{ROOT}{MODULE}.lora_B.bias": VECTOR}, "lora_bias off"),
        (factors() | {f"{ROOT}{MODULE}.lora_B.weight": B[:6]}, "does not fit"),
        ({f"{ROOT}{MODULE}.lora_A.weight": A}, "lacks lora_A or lora_B"),
        (factors() | {f"{ROOT}{MODULE}.lora_B.weight": B.astype(int)}, "not stored in floating"),
        (factors("self_attn.q_proj"), "fits several modules"),
        (factors("layers.5.self_attn.q_proj"), "which the model lacks"),
    ],
)
def test_arrays_that_cannot_be_merged_get_their_own_cause(arrays, words, tmp_path):
    assert words in refusal(save(tmp_path / "M", base_model(), arrays))


def test_several_adapters_in_one_model_are_not_chosen_between(tmp_path):
    model = wrap(base_model())
    model.arrays |= {f"{MODULE}.lora_A.other.weight": A, f"{MODULE}.lora_B.other.weight": B}
    assert "several adapters" in refusal(save(tmp_path / "M", model, {}))


@pytest.mark.parametrize("where", [{"gain": 2}, {"metadata": {"gain": "2"}}])
def test_an_unknown_entry_stops_the_reading_until_it_is_ignored(where, tmp_path):
    model = base_model()
    save(tmp_path / "M", model, factors(), **where)
    assert "--assume ignore=gain" in refusal(tmp_path / "M")
    add_product(model.layers[0].Q, 3)
    assert_reads(tmp_path / "M", model, ignore="gain")


def test_an_assumed_scale_must_not_contradict_the_recorded_one(tmp_path):
    model = base_model()
    save(tmp_path / "M", model, factors())
    assert "records the scale 3" in refusal(tmp_path / "M", lora_scale=1)
    add_product(model.layers[0].Q, 1)
    assert_reads(tmp_path / "M", model, lora_scale=1, ignore="lora_alpha")


def test_a_pickled_adapter_is_dropped_only_on_request(tmp_path):
    model = base_model()
    folder = model.save(tmp_path / "M")
    (folder / "adapter_model.bin").write_bytes(b"\x80\x02}q\x00.")
    assert "pickle" in refusal(folder)
    assert_reads(folder, model, ignore="adapter_config.json")


@pytest.mark.parametrize("name", ["", "adapter_model.safetensors"])
def test_an_adapter_alone_names_its_base_model(name, tmp_path):
    folder = save(tmp_path / "M", base_model(), factors(), base_model_name_or_path="org/base")
    (folder / "model.safetensors").rename(folder / "training_args.bin")
    message = cli("inspect", folder / name).stderr
    assert "only an adapter" in message
    assert "org/base" in message


def test_flax_factors_beside_a_kernel_with_head_axes(weights, tmp_path):
    down, up = A.T[:6], B.T[:, :6]
    query = weights["query"]
    adapted = weights | {"query": query | {"lora": {"lora_a": down, "lora_b": up}}}
    merged = weights | {"query": query | {"kernel": query["kernel"] + (down @ up).reshape(6, 2, 3)}}
    for name, tree in (("adapted", adapted), ("merged", merged)):
        (tmp_path / name).write_bytes(serialization.to_bytes({"attn": tree}))
    found = open_target(tmp_path / "adapted", assume={"lora_scale": 1}).truth()
    assert jx.compare(found, open_target(tmp_path / "merged").truth()) < 1e-12


def test_an_adapter_in_a_collection_of_its_own_is_refused(weights, tmp_path):
    adapter = {"attn": {"query": {"a": np.ones((6, RANK)), "b": np.ones((RANK, 6))}}}
    tree = {"params": {"attn": weights}, "lora": adapter}
    (tmp_path / "M").write_bytes(serialization.to_bytes(tree))
    with pytest.raises(ValueError, match="adapter"):
        jx.Oracle.from_checkpoint(tmp_path / "M")
