"""Layers, blocks and whole models, against `transformers`. `make test-downloads` runs these."""

import numpy as np
import pytest

import jax_extract as jx

pytestmark = pytest.mark.download

LENGTH = 200
LLAMA = "layers.1.input_layernorm", "layers.1.self_attn.o_proj"
NEOX = "layers.1.input_layernorm", "layers.1.attention.dense"
T5 = "block.1.layer.0.layer_norm", "block.1.layer.0.SelfAttention.o"


def library_sublayer(model, norm, projection, X):
    """Run the whole model, but feed X to one norm, and catch the projection that follows it."""
    import torch

    model, X, caught = model.double().eval(), torch.from_numpy(X), []
    model.get_submodule(norm).register_forward_pre_hook(lambda module, inputs: (X,))
    model.get_submodule(projection).register_forward_hook(lambda *call: caught.append(call[2]))
    with torch.no_grad():
        model(inputs_embeds=X, use_cache=False)
    return caught[0][:, -1].numpy()


def assert_agrees(path, layer, model, parts):
    oracle = jx.Oracle.from_checkpoint(path, layer=layer, scope="normed")
    X = np.random.default_rng(0).normal(size=(2, LENGTH, oracle.width))
    X[1] *= 3e-3  # Small enough to feel ε.
    wanted = library_sublayer(model, *parts, X)
    # The library takes norms, angles and softmaxes in float32 even in a float64 model.
    assert np.linalg.norm(oracle(X) - wanted) < 1e-5 * np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("name", "stack", "parts"),
    [
        ("openai-community/gpt2", "", ("h.1.ln_1", "h.1.attn.c_proj")),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "", LLAMA),
        ("EleutherAI/pythia-70m", "", NEOX),
        ("google-t5/t5-small", "encoder", T5),
        ("google-t5/t5-small", "decoder", T5),
    ],
)
def test_pretrained_models(name, stack, parts):
    import transformers

    model = transformers.AutoModel.from_pretrained(name, attn_implementation="eager")
    layer = f"{stack}.block.1.layer.0.SelfAttention" if stack else 1
    assert_agrees(f"hf:{name}", layer, model.get_submodule(stack), parts)


@pytest.mark.parametrize(
    "name",
    ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m"],
)
def test_whole_models_and_blocks(name):
    import torch
    import transformers

    model = (
        transformers.AutoModel.from_pretrained(name, attn_implementation="eager").double().eval()
    )
    X = np.random.default_rng(0).normal(size=(2, 9, model.config.hidden_size)) / 10
    with torch.no_grad():
        states = model(inputs_embeds=torch.from_numpy(X), output_hidden_states=True).hidden_states
    cases = [
        (jx.Oracle.from_checkpoint(f"hf:{name}", scope="model"), X, states[-1]),
        (jx.Oracle.from_checkpoint(f"hf:{name}", scope="block", layer=1), states[1], states[2]),
        (jx.Oracle.from_torch(model), X, states[-1]),
    ]
    for oracle, inputs, outputs in cases:
        wanted = outputs[:, -1].numpy()
        assert np.linalg.norm(oracle(np.asarray(inputs)) - wanted) < 1e-5 * np.linalg.norm(wanted)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        | {"original_max_position_embeddings": 64},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_small_llamas_with_each_scaling_of_the_angles(rope, tmp_path):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=8,
        hidden_size=24,
        intermediate_size=8,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        attention_bias=True,
        initializer_range=0.2,
        rope_parameters=rope | {"rope_theta": 500.0},
    )
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    for array in model.parameters():
        torch.nn.init.normal_(array, std=0.4)
    model.save_pretrained(tmp_path)
    assert_agrees(tmp_path, 1, model, LLAMA)
