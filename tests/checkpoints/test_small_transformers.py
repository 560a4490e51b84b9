"""Each family, built small, against `transformers`. `make test-downloads` runs these."""

import functools

import numpy as np
import pytest
import safetensors.numpy

import jax_extract as jx
from jax_extract.checkpoints.files.locate import open_checkpoint
from jax_extract.checkpoints.layouts.catalogue import catalogue

pytestmark = pytest.mark.download

WIDTH, LENGTH = 24, 17
"""An image of 8 pixels a side has that many tokens."""

COMMON = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 3}
TEXT = COMMON | {"vocab_size": 8, "intermediate_size": 8, "pad_token_id": 0}
IMAGE = COMMON | {"intermediate_size": 8, "image_size": 8, "patch_size": 2}
GROUPED = TEXT | {"num_key_value_heads": 1}
WHISPER = {"d_model": WIDTH, "encoder_layers": 2, "decoder_layers": 2, "num_mel_bins": 4}
WHISPER |= {"encoder_attention_heads": 3, "decoder_attention_heads": 4}
WHISPER |= {"max_source_positions": LENGTH}
T5 = {"d_model": WIDTH, "d_kv": 5, "num_heads": 3, "num_layers": 2, "d_ff": 8}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}

GPTJ = COMMON | {"vocab_size": 8, "rotary_dim": 4}
FALCON = COMMON | {"vocab_size": 8, "num_attention_heads": 4, "num_kv_heads": 2}
FALCON |= {"new_decoder_architecture": True, "alibi": True}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}

BERT = None, "encoder.layer.1.attention", "output.dense"
VIT = "layers.1.layernorm_before", "layers.1.attention", "o_proj"
LLAMA = "layers.1.input_layernorm", "layers.1.self_attn", "o_proj"


def in_stack(stack, norm="self_attn_layer_norm"):
    return f"{stack}.layers.1.{norm}", f"{stack}.layers.1.self_attn", "out_proj"


def in_t5(stack):
    return f"{stack}.block.1.layer.0.layer_norm", f"{stack}.block.1.layer.0.SelfAttention", "o"


CLIP = {"text_config": TEXT, "vision_config": IMAGE | {"num_attention_heads": 2}}
CASES = [
    *((name, TEXT, BERT) for name in ("bert", "roberta", "xlm-roberta", "camembert", "electra")),
    ("distilbert", TEXT, (None, "transformer.layer.1.attention", "out_lin")),
    ("mpnet", TEXT, (None, "encoder.layer.1.attention.attn", "o")),
    ("vit", IMAGE, VIT),
    ("vit", IMAGE | {"head_dim": 16}, VIT),
    ("deit", IMAGE | {"head_dim": 5, "image_size": [6, 10]}, VIT),
    ("dinov2", IMAGE, ("encoder.layer.1.norm1", "encoder.layer.1.attention", "o_proj")),
    ("clip", CLIP, in_stack("text_model.encoder", "layer_norm1")),
    ("clip", CLIP, in_stack("vision_model.encoder", "layer_norm1")),
    ("gpt2", TEXT | {"scale_attn_by_inverse_layer_idx": True}, ("h.1.ln_1", "h.1.attn", "c_proj")),
    ("gpt2", TEXT | {"scale_attn_weights": False}, ("h.1.ln_1", "h.1.attn", "c_proj")),
    ("gpt_neox", TEXT, ("layers.1.input_layernorm", "layers.1.attention", "dense")),
    ("llama", GROUPED, LLAMA),
    ("mistral", GROUPED | {"sliding_window": 5, "head_dim": 6}, LLAMA),
    ("mistral", GROUPED | {"sliding_window": None}, LLAMA),
    ("qwen2", GROUPED | {"sliding_window": 5}, LLAMA),
    (
        "qwen2",
        GROUPED | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
        LLAMA,
    ),
    ("opt", TEXT | {"ffn_dim": 8, "word_embed_proj_dim": WIDTH}, in_stack("decoder")),
    *(("whisper", WHISPER, in_stack(stack)) for stack in ("encoder", "decoder")),
    ("gptj", GPTJ, ("h.1.ln_1", "h.1.attn", "out_proj")),
    ("falcon", FALCON, ("h.1.ln_attn", "h.1.self_attention", "dense")),
    ("phi", GROUPED | {"rope_parameters": YARN}, (*LLAMA[:2], "dense")),
    *((name, GROUPED, LLAMA) for name in ("gemma", "olmo", "phi3")),
    *(("t5", T5, in_t5(stack)) for stack in ("encoder", "decoder")),
]


def built(kind, options):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **options)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    for array in model.parameters():
        torch.nn.init.normal_(array, std=0.3)
    return model


def caught(model, kind, entry, end, X):
    """Run the whole model, but feed X to the module `entry`, and catch what `end` gives."""
    import torch

    X, found = torch.from_numpy(X).float(), []

    def feed(module, arguments, named):
        return ((X, *arguments[1:]), named) if arguments else ((), named | {"hidden_states": X})

    def catch(module, arguments, output):
        found.append(output[0] if isinstance(output, tuple) else output)

    ids, size = torch.ones((1, LENGTH), dtype=int), getattr(model.config, "image_size", 8)
    image = {"pixel_values": torch.ones((1, 3, *np.broadcast_to(size, 2)))}
    inputs = {"input_ids": ids} | (image if kind == "clip" else {})
    inputs = image if kind in ("vit", "deit", "dinov2") else inputs
    inputs = {"input_features": torch.ones((1, 4, 2 * LENGTH))} if kind == "whisper" else inputs
    inputs |= {"decoder_input_ids": ids} if kind in ("t5", "whisper") else {}
    fed = model.get_submodule(entry).register_forward_pre_hook(feed, with_kwargs=True)
    with torch.no_grad(), fed, model.get_submodule(end).register_forward_hook(catch):
        model(**inputs)
    return found[0][:, -1].numpy()


def second_layer(folder, attention):
    """The library may save a layer under another name than it has in memory."""
    stack = attention.partition(".")[0]
    layers = [each for each in catalogue(open_checkpoint(folder)).layers if not each.obstacle]
    return ([each for each in layers if each.name.startswith(stack)] or layers)[1]


def assert_close(found, wanted):
    assert np.linalg.norm(found - wanted) < 1e-5 * np.linalg.norm(wanted)


@pytest.mark.parametrize(("kind", "options", "parts"), CASES, ids=[case[0] for case in CASES])
def test_every_scope_of_one_layer(kind, options, parts, tmp_path):
    (norm, attention, projection), model = parts, built(kind, options)
    model.save_pretrained(tmp_path)
    layer, X = (
        second_layer(tmp_path, attention),
        np.random.default_rng(0).normal(size=(1, LENGTH, WIDTH)),
    )
    ours = functools.partial(jx.Oracle.from_checkpoint, tmp_path, layer=layer.name, readout="all")
    theirs, end = functools.partial(caught, model, kind), f"{attention}.{projection}"
    assert_close(ours()(X), theirs(attention, end, X))
    if norm:
        for size in (1, 3e-3):  # The second feels ε.
            assert_close(ours(scope="normed")(size * X), theirs(norm, end, size * X))
    if layer.family.mlp:
        block = attention.rpartition(".")[0]
        if (kind, block[:7]) == ("whisper", "decoder"):
            with pytest.raises(ValueError, match="also holds encoder_attn"):
                ours(scope="block")
        else:
            assert_close(ours(scope="block")(X), theirs(block, block, X))


@pytest.mark.parametrize(
    ("kind", "targets"), [("llama", ["q_proj", "o_proj"]), ("gpt2", ["c_attn"])]
)
def test_adapters_as_peft_saves_them(kind, targets, tmp_path):
    import peft

    model, options = (
        built(kind, TEXT),
        {"fan_in_fan_out": kind == "gpt2", "use_rslora": kind == "gpt2"},
    )
    model.save_pretrained(tmp_path)
    config = peft.LoraConfig(
        r=2, lora_alpha=3, target_modules=targets, init_lora_weights=False, **options
    )
    peft.get_peft_model(model, config).save_pretrained(tmp_path)
    attention, projection = ("h.1.attn", "c_proj") if kind == "gpt2" else LLAMA[1:]
    X = np.random.default_rng(0).normal(size=(1, LENGTH, WIDTH))
    found = jx.Oracle.from_checkpoint(tmp_path, layer=1, readout="all")(X)
    assert_close(found, caught(model.eval(), kind, attention, f"{attention}.{projection}", X))


@pytest.mark.parametrize("kind", ["qwen2", "gpt2", "t5", "gptj", "falcon", "phi"])
def test_the_library_loads_a_copy_with_a_recovered_layer(kind, tmp_path):
    import transformers

    options, (norm, attention, projection) = next(c[1:] for c in CASES if c[0] == kind)
    (model := built(kind, options)).save_pretrained(mine := tmp_path / "M")
    layer = second_layer(mine, attention).name
    result = jx.extract(jx.Oracle.from_checkpoint(mine, layer=layer, scope="normed"))
    # The file's layer is changed, so that only a copy which holds the result matches the model.
    arrays = safetensors.numpy.load((mine / "model.safetensors").read_bytes())
    arrays[f"{layer}.{projection}.weight"] = 1.1 * arrays[f"{layer}.{projection}.weight"]
    safetensors.numpy.save_file(arrays, mine / "model.safetensors", {"format": "pt"})
    copy = jx.export(result, tmp_path / "C", into=mine, layer=layer).folder
    both = transformers.AutoModel.from_pretrained(copy, attn_implementation="eager"), model
    X = np.random.default_rng(0).normal(size=(1, LENGTH, WIDTH))
    assert_close(*(caught(each, kind, norm, f"{attention}.{projection}", X) for each in both))
    assert (copy / "model.safetensors").read_bytes() != (mine / "model.safetensors").read_bytes()
