"""Adapters, ties and wrappers as their own libraries save and run them.

`make test-downloads` runs these.
"""

import dataclasses
import json

import numpy as np
import pytest

import jax_extract as jx

pytestmark = pytest.mark.download

WIDTH = 16
X = np.random.default_rng(0).normal(size=(2, 5, WIDTH)).astype("float32")
SIZES = {"hidden_size": WIDTH, "num_hidden_layers": 3, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 8, "intermediate_size": 12}


def redrawn(model):
    import torch

    torch.manual_seed(0)
    for array in model.eval().requires_grad_(False).parameters():
        torch.nn.init.normal_(array, std=0.3)
    return model


def built(model_type="llama", auto="AutoModel", **options):
    import transformers

    config = transformers.AutoConfig.for_model(model_type, **options or TEXT)
    return redrawn(getattr(transformers, auto).from_config(config))


def adapted(model, folder, **options):
    """Saves the model, and beside it an adapter whose every trained array has been moved."""
    import peft
    import torch

    model.save_pretrained(folder)
    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 5, "target_modules": "all-linear"} | options)
    model = peft.get_peft_model(model, config)
    for array in model.parameters():
        if array.requires_grad:
            array.data += 0.2 * torch.randn_like(array)
    model.eval().requires_grad_(False).save_pretrained(folder)
    return model


def hidden(model):
    import torch

    outputs = model(inputs_embeds=torch.from_numpy(X), output_hidden_states=True, use_cache=False)
    return outputs.hidden_states[-1]


def assert_agrees(path, wanted, **options):
    found = jx.Oracle.from_checkpoint(path, readout="all", **{"scope": "model"} | options)(X)
    wanted = np.asarray(wanted)[:, -1]
    assert np.linalg.norm(found - wanted) < 1e-5 * np.linalg.norm(wanted)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_rslora": True},
        {"use_dora": True},
        {"lora_bias": True},
        {"bias": "all"},
        {"bias": "lora_only"},
        {"rank_pattern": {"o_proj": 3, "c_proj": 3}, "alpha_pattern": {r"1\..*_(attn|proj)": 11}},
        {"modules_to_save": ["input_layernorm", "ln_1", "mlp"]},
        {"target_modules": ["q_proj", "c_attn"], "layers_to_transform": [1]},
        {"target_modules": r".*\.1\..*_proj", "exclude_modules": ["v_proj"]},
        {"target_modules": ["q_proj", "c_attn", "wpe", "embed_tokens", "lm_head"]},
        {"fan_in_fan_out": True, "lora_dropout": 0.5},
        *({"init_lora_weights": start} for start in ("gaussian", "orthogonal", "mica", "nora")),
    ],
    ids=str,
)
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_an_adapter_is_read_as_peft_runs_it(model_type, options, tmp_path):
    sizes = TEXT | {"attention_bias": True} if model_type == "llama" else SIZES | {"vocab_size": 8}
    model = adapted(built(model_type, "AutoModelForCausalLM", **sizes), tmp_path, **options)
    assert_agrees(tmp_path, hidden(model))


@pytest.mark.parametrize(
    "options",
    [{"use_dora": True}, {"modules_to_save": ["k_proj"], "alpha_pattern": {r"^layers\.1.*": 1}}],
    ids=str,
)
def test_the_whole_state_of_a_peft_model(options, tmp_path):
    import safetensors.torch

    model = adapted(built(), tmp_path, **options)
    safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    (tmp_path / "adapter_model.safetensors").unlink()
    assert_agrees(tmp_path, hidden(model))


@pytest.mark.parametrize(
    "options",
    [{"layer_replication": [[0, 2], [1, 3]]}, {"init_lora_weights": "pissa"}],
    ids=str,
)
def test_an_adapter_that_changes_its_base_model_is_refused_by_name(options, tmp_path):
    adapted(built(), tmp_path, **options)
    with pytest.raises(ValueError, match=next(iter(options))):
        jx.Oracle.from_checkpoint(tmp_path, layer=0)


def test_every_option_of_peft_is_known(tmp_path):
    import peft

    adapted(built(), tmp_path)
    path = tmp_path / "adapter_config.json"
    saved = json.loads(path.read_text())
    unknown = []
    for name in [field.name for field in dataclasses.fields(peft.LoraConfig)] + ["made_up"]:
        path.write_text(json.dumps(saved | {name: "moved"}))
        try:
            jx.Oracle.from_checkpoint(tmp_path, layer=0)
        except ValueError as error:
            unknown += [name] if "not understood" in str(error) else []
    assert unknown == ["made_up"]


@pytest.mark.parametrize("model_type", ["vit", "deit", "dinov2"])
def test_an_image_model_whose_adapter_has_newer_names_than_its_file(model_type, tmp_path):
    import torch

    sizes = SIZES | {"image_size": 4, "patch_size": 2}
    auto = "AutoModel" if model_type == "deit" else "AutoModelForImageClassification"
    model = adapted(built(model_type, auto, **sizes), tmp_path)
    block = next(m for name, m in model.named_modules() if name.endswith(("layers.1", "layer.1")))
    assert_agrees(tmp_path, block(torch.from_numpy(X)), scope="block", layer=1)


@pytest.mark.parametrize("shard_size", [None, 5000])
def test_tied_blocks_and_biases(shard_size, tmp_path):
    import huggingface_hub
    import safetensors.torch

    model = built(**TEXT, attention_bias=True)
    model.layers[2] = model.layers[1]
    model.layers[1].self_attn.v_proj.bias = model.layers[0].self_attn.v_proj.bias
    model.config.save_pretrained(tmp_path)
    if shard_size:
        huggingface_hub.save_torch_state_dict(
            model.state_dict(), tmp_path, max_shard_size=shard_size
        )
    else:
        safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    assert_agrees(tmp_path, hidden(model))


def test_compiled_checkpointed_and_parallel_modules(tmp_path):
    import safetensors.torch
    import torch
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = built()
    wanted = hidden(model)
    model.config.save_pretrained(tmp_path)
    model.layers[0] = torch.compile(checkpoint_wrapper(model.layers[0]))
    model.layers[1].self_attn = torch.compile(model.layers[1].self_attn)
    model.layers[2].mlp = torch.nn.DataParallel(model.layers[2].mlp)
    arrays = dict(torch.nn.DataParallel(torch.compile(model)).named_parameters())
    safetensors.torch.save_file(arrays, tmp_path / "model.safetensors")
    assert_agrees(tmp_path, wanted)


@pytest.mark.parametrize("named", [False, True])
def test_the_weights_that_transformers_would_load(named, tmp_path):
    import transformers

    model = built()
    model.save_pretrained(tmp_path)
    model.norm.weight.data += 1
    model.save_pretrained(tmp_path, variant="tuned")
    if named:
        config = json.loads((tmp_path / "config.json").read_text())
        config["transformers_weights"] = "model.tuned.safetensors"
        (tmp_path / "config.json").write_text(json.dumps(config))
    loaded = transformers.AutoModel.from_pretrained(tmp_path).requires_grad_(False)
    assert_agrees(tmp_path, hidden(loaded))
