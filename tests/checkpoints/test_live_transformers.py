"""`from_torch` on `transformers` models, their wrappers and their layers, against the library."""

import numpy as np
import pytest

import jax_extract as jx

pytestmark = pytest.mark.download
X = np.random.default_rng(0).normal(size=(3, 9, 16))


def tiny(model_type, head="AutoModel", attention=None, **options):
    import torch
    import transformers

    torch.manual_seed(0)
    shape = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "vocab_size": 30}
    shape |= {"intermediate_size": 24, "num_key_value_heads": 2, "initializer_range": 0.3}
    shape |= {"pad_token_id": None, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(model_type, **shape | options)
    return getattr(transformers, head).from_config(config, attn_implementation=attention).eval()


def own(model, X=X):
    import torch

    tokens = torch.tensor(X).to(next(model.parameters()).dtype)
    with torch.no_grad():
        outputs = torch.cat([model(inputs_embeds=x[None])[0] for x in tokens]).double().numpy()
    return outputs[:, -1] if outputs.ndim == 3 else outputs


def test_a_bfloat16_model_keeps_its_frequencies_in_float32():
    model = tiny("llama", dtype="bfloat16")
    assert str(model.rotary_emb.inv_freq.dtype) == "torch.float32"
    long = np.random.default_rng(0).normal(size=(1, 500, 16))
    np.testing.assert_array_equal(
        jx.Oracle.from_torch(model, dtype="bfloat16")(long), own(model, long)
    )


@pytest.mark.parametrize(
    "wrapper",
    ["compiled", "compiled forward", "parallel", "lora", "prompt", "cpu", "disk", "three"],
)
def test_wrapped_models(wrapper, tmp_path):
    import accelerate
    import peft
    import torch

    model = tiny("llama", "AutoModelForCausalLM", max_position_embeddings=40)
    if wrapper in ("lora", "three"):
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_dropout=0.5)
        model = peft.get_peft_model(model, config)
    if wrapper == "prompt":
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
        model = peft.get_peft_model(model, config)
    wanted = own(model.eval())
    if wrapper in ("parallel", "three"):
        model = torch.nn.DataParallel(model)
    if wrapper in ("compiled", "three"):
        model = torch.compile(model)
    if wrapper == "compiled forward":
        model.forward = torch.compile(model.forward)
    if wrapper == "cpu":
        accelerate.cpu_offload(model, torch.device("cpu"))
    if wrapper == "disk":
        accelerate.disk_offload(model, tmp_path, torch.device("cpu"))
    oracle = jx.Oracle.from_torch(model.train())
    assert (oracle.width, oracle.max_length) == (16, 36 if wrapper == "prompt" else 40)
    np.testing.assert_allclose(oracle(X), wanted, atol=1e-4)
    assert all(part.training for part in model.modules())
    assert {str(each.dtype) for each in model.parameters()} == {"torch.float32"}


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
@pytest.mark.parametrize("head", ["AutoModelForCausalLM", "AutoModelForSequenceClassification"])
def test_a_batch_is_one_call_and_only_the_last_logits_are_computed(model_type, head):
    import torch

    model = tiny(model_type, head)
    oracle = jx.Oracle.from_torch(model)
    shapes = []

    def note(part, inputs, output):
        if getattr(part, "out_features", None) == oracle.outputs:
            shapes.append(tuple(output.shape[:2]))

    with torch.nn.modules.module.register_module_forward_hook(note):
        answers = oracle(X)
    assert shapes == [(3, 1 if "LM" in head else 9)]
    np.testing.assert_allclose(answers, own(model), atol=1e-4)
    assert model.config.pad_token_id is None


@pytest.mark.parametrize(
    ("model_type", "options"),
    [("opt", {"word_embed_proj_dim": 8, "ffn_dim": 8}), ("albert", {"embedding_size": 8})],
)
def test_embeddings_that_are_narrower_than_the_layers(model_type, options):
    model = tiny(model_type, **options)
    np.testing.assert_allclose(
        jx.Oracle.from_torch(model)(X[..., :8]), own(model, X[..., :8]), atol=1e-4
    )


@pytest.mark.parametrize(("model_type", "longest"), [("roberta", 9), ("mpnet", 9), ("bert", 11)])
def test_the_longest_sequence_is_the_models_own(model_type, longest):
    model = tiny(model_type, max_position_embeddings=11, pad_token_id=1)
    oracle = jx.Oracle.from_torch(model)
    tokens = np.random.default_rng(0).normal(size=(1, longest + 1, 16))
    assert oracle.max_length == longest
    np.testing.assert_allclose(oracle(tokens[:, 1:]), own(model, tokens[:, 1:]), atol=1e-4)
    with pytest.raises((IndexError, RuntimeError)):
        own(model, tokens)


def seen_inside(model, part):
    """The tokens that a part gets while the whole model runs, and its answers at the last."""
    seen = []

    def note(_, arguments, options, output):
        tokens = arguments[0] if arguments else options["hidden_states"]
        output = output[0] if isinstance(output, tuple) else output
        seen.append((tokens[0].numpy().copy(), output[0, -1].numpy().copy()))

    with part.register_forward_hook(note, with_kwargs=True):
        own(model)
    return map(np.array, zip(*seen, strict=True))


SLIDING = {"sliding_window": 4, "layer_types": ["full_attention", "sliding_attention"]}
LAYERS = [
    ("llama", {"sliding_window": 4}, "layers.1", "self_attn"),
    ("mistral", {"sliding_window": 4}, "layers.1", "self_attn"),
    ("qwen2", SLIDING | {"use_sliding_window": True}, "layers.0", "self_attn"),
    ("qwen2", SLIDING | {"use_sliding_window": True}, "layers.1", "self_attn"),
    ("gemma3_text", SLIDING | {"head_dim": 8}, "layers.1", "self_attn"),
    ("mixtral", {"sliding_window": 4}, "layers.1", "self_attn"),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "h.1", "attn"),
    ("gpt_neox", {}, "layers.1", "attention"),
    ("gptj", {"rotary_dim": 4}, "h.1", "attn"),
    ("falcon", {}, "h.1", "self_attention"),
    ("opt", {"word_embed_proj_dim": 16, "ffn_dim": 8}, "decoder.layers.1", "self_attn"),
    ("bert", {}, "encoder.layer.1", "attention.self"),
]


@pytest.mark.parametrize("attention", ["eager", None])
@pytest.mark.parametrize(("model_type", "options", "layer", "inner"), LAYERS)
def test_a_layer_or_its_attention_computes_what_it_does_in_its_model(
    model_type, options, layer, inner, attention
):
    model = tiny(model_type, attention=attention, **options)
    for part in map(model.get_submodule, (layer, f"{layer}.{inner}")):
        tokens, wanted = seen_inside(model, part)
        np.testing.assert_allclose(jx.Oracle.from_torch(part)(tokens), wanted, atol=2e-4)


@pytest.mark.parametrize(
    ("model_type", "options", "layer", "words"),
    [
        ("bloom", {}, "h.1", "`alibi`"),
        ("falcon", {"alibi": True}, "h.1", "`alibi`"),
        ("mpnet", {}, "encoder.layer.1", "`position_bias`"),
        ("modernbert", {"pad_token_id": 0}, "layers.1", "two-sided window"),
    ],
)
def test_a_layer_that_needs_more_from_its_model_is_refused(model_type, options, layer, words):
    with pytest.raises(ValueError, match=f"{words}.*whole model"):
        jx.Oracle.from_torch(tiny(model_type, **options).get_submodule(layer), width=16)


def test_the_attention_of_a_bert_is_recovered():
    model = tiny("bert", max_position_embeddings=16)
    attention = model.encoder.layer[0].attention.self
    tokens, wanted = seen_inside(model, attention)
    result = jx.extract(jx.Oracle.from_torch(attention))
    np.testing.assert_allclose(result.model(tokens), wanted, atol=1e-4)
