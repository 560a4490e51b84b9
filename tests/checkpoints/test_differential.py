"""Every model type, with each config option moved in turn, against `transformers`.

At each scope, the black box gives the library's answers, or is refused by the option's name.
`make test-downloads` runs these; add `-s` to pytest for the counts.
"""

import collections
import dataclasses
import functools
import json
import re

import numpy as np
import pytest
import safetensors.numpy

import jax_extract as jx
from jax_extract.checkpoints.layouts.model_types import MODEL_TYPES
from jax_extract.checkpoints.running.target import open_target
from jax_extract.common import memory

pytestmark = pytest.mark.download

WIDTH = 32
LENGTH = 17  # An image of 8 pixels a side has that many tokens.
TOLERANCE = 1e-5  # The library takes norms and angles in float32 even in a float64 model.
SCOPES = ("attention", "normed", "block", "model")
ABSENT = object()

COMMON = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4}
TOKENS = {"vocab_size": 8, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TEXT = COMMON | TOKENS | {"intermediate_size": 8}
GROUPED = TEXT | {"num_key_value_heads": 2}
SMALL_HEADS = GROUPED | {"head_dim": 6}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
IMAGE = COMMON | {"intermediate_size": 8, "image_size": 8, "patch_size": 2}
GPT = TOKENS | {"n_embd": WIDTH, "n_layer": 2, "n_head": 4, "n_positions": 32}
WHISPER = TOKENS | {"d_model": WIDTH, "encoder_layers": 2, "decoder_layers": 2, "num_mel_bins": 4}
WHISPER |= {"encoder_attention_heads": 4, "decoder_attention_heads": 2}
WHISPER |= {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "max_source_positions": LENGTH}
T5 = TOKENS | {"d_model": WIDTH, "d_kv": 5, "num_heads": 4, "num_layers": 2, "d_ff": 8}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
CLIP = {"text_config": TEXT, "vision_config": IMAGE | {"num_attention_heads": 2}}
SLIDING = {"use_sliding_window": True, "sliding_window": 5}
WINDOWS = "window|layer_types|no_rope|causal"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@dataclasses.dataclass(frozen=True)
class Subject:
    """A small model. Its last block is compared, at the first so many of the `SCOPES`.

    `blocks`, `attention` and `out` are modules in memory, each within the one before.
    The options of `section`, if there is one, are moved in place of those at the top.
    A second variant of one model type moves `only` the options that match this pattern.
    What enters the module `sublayer` of a block is the answer at that scope.
    """

    kind: str
    options: dict
    blocks: str = "layers"
    attention: str = "self_attn"
    out: str = "o_proj"
    scopes: int = 4
    section: str | None = None
    only: str = ""
    sublayer: str = ""


def falcon(**options):
    only = "alibi|bias|query|decoder_arch|parallel|_heads|causal|rope_theta" if options else ""
    return Subject("falcon", COMMON | TOKENS | options, "h", "self_attention", "dense", only=only)


def clip(tower, section):
    return Subject("clip", CLIP, f"{tower}.encoder.layers", "self_attn", "out_proj", 3, section)


SUBJECTS = {
    **{
        kind: Subject(
            kind, TEXT, "encoder.layer", "attention", "output.dense", 1, sublayer="intermediate"
        )
        for kind in ("bert", "roberta", "xlm-roberta", "camembert", "electra")
    },
    "distilbert": Subject(
        "distilbert",
        TOKENS | {"dim": WIDTH, "n_layers": 2, "n_heads": 4, "hidden_dim": 8},
        *("transformer.layer", "attention", "out_lin", 1),
        sublayer="ffn",
    ),
    "mpnet": Subject(
        "mpnet", TEXT, "encoder.layer", "attention.attn", "o", 1, sublayer="intermediate"
    ),
    **{kind: Subject(kind, IMAGE, attention="attention", scopes=3) for kind in ("vit", "deit")},
    "dinov2": Subject("dinov2", IMAGE, "encoder.layer", "attention", scopes=3),
    "clip": clip("text_model", None),
    "clip, text": clip("text_model", "text_config"),
    "clip, vision": clip("vision_model", "vision_config"),
    **{
        kind: Subject(kind, options, "encoder.layers", out="out_proj", scopes=3)
        for kind, options in (("clip_text_model", TEXT), ("clip_vision_model", IMAGE))
    },
    "opt": Subject(
        "opt", COMMON | TOKENS | {"ffn_dim": 8}, "decoder.layers", out="out_proj", scopes=3
    ),
    "whisper, encoder": Subject("whisper", WHISPER, "encoder.layers", out="out_proj", scopes=3),
    "whisper, decoder": Subject("whisper", WHISPER, "decoder.layers", out="out_proj", scopes=2),
    **{
        f"t5, {stack}": Subject("t5", T5, f"{stack}.block", "layer.0.SelfAttention", "o", 2)
        for stack in ("encoder", "decoder")
    },
    **{kind: Subject(kind, GPT, "h", "attn", "c_proj") for kind in ("gpt2", "gpt_bigcode")},
    "gptj": Subject("gptj", GPT | {"rotary_dim": 4}, "h", "attn", "out_proj"),
    "gpt_neox": Subject("gpt_neox", TEXT, attention="attention", out="dense"),
    "falcon": falcon(),
    "falcon, alibi": falcon(alibi=True, multi_query=False, parallel_attn=False, bias=True),
    "falcon, grouped": falcon(new_decoder_architecture=True, num_kv_heads=2),
    **{
        kind: Subject(kind, GROUPED)
        for kind in ("llama", "mistral", "qwen2", "olmo", "phi3", "stablelm", "starcoder2")
    },
    "llama, yarn": Subject("llama", GROUPED | {"rope_parameters": YARN}, section="rope_parameters"),
    "llama, llama3": Subject(
        "llama", GROUPED | {"rope_scaling": LLAMA3}, section="rope_scaling", only="^(?!beta|mscale)"
    ),
    "qwen2, sliding": Subject("qwen2", GROUPED | SLIDING | {"max_window_layers": 0}, only=WINDOWS),
    "gemma": Subject("gemma", GROUPED | {"head_dim": 6}),
    "qwen3": Subject("qwen3", SMALL_HEADS, scopes=2, sublayer="post_attention_layernorm"),
    **{
        kind: Subject(kind, SMALL_HEADS, scopes=2, sublayer="pre_feedforward_layernorm")
        for kind in ("gemma2", "gemma3_text")
    },
    **{
        f"{kind}, sliding": Subject(
            kind,
            SMALL_HEADS | {"sliding_window": 5, "num_hidden_layers": layers},
            scopes=2,
            only=f"{WINDOWS}|rope",
        )
        for kind, layers in (("gemma2", 3), ("gemma3_text", 6))
    },
    "olmo2": Subject("olmo2", GROUPED, scopes=1, sublayer="mlp"),
    "gpt_oss": Subject(
        "gpt_oss",
        SMALL_HEADS | EXPERTS | {"sliding_window": 5, "num_hidden_layers": 3},
        scopes=2,
        sublayer="post_attention_layernorm",
    ),
    "phi": Subject("phi", GROUPED, out="dense"),
    "smollm3": Subject("smollm3", GROUPED | {"num_hidden_layers": 5}),
    "smollm3, sliding": Subject(
        "smollm3", GROUPED | SLIDING | {"no_rope_layer_interval": 2}, scopes=3, only=WINDOWS
    ),
}

ACTIVATIONS = ["relu", "gelu", "gelu_new", "mish", None]
ROPES = [{"rope_type": "default", "rope_theta": 50.0}, {"type": "linear", "factor": 3.0}]
ROPES += [YARN, LLAMA3, {"rope_type": "dynamic", "factor": 2.0}]
LISTED = {
    **dict.fromkeys(("hidden_act", "activation_function", "activation"), ACTIVATIONS),
    **dict.fromkeys(("num_key_value_heads", "num_kv_heads"), (1, 4, None)),
    "num_ln_in_parallel_attn": [1, 2],
    "rope_parameters": [*ROPES, {"partial_rotary_factor": 0.75}],
    "layer_types": [["sliding_attention", "full_attention"], ["sliding_attention"] * 2],
    "no_rope_layers": [[0, 1, 1, 0, 0], [1] * 5],
    "max_window_layers": [1],
    "sliding_window": [3, None],
    "clip_qkv": [0.5],
    "use_bidirectional_attention": [True],
    "feed_forward_proj": ["gated-gelu"],
    "dtype": ["bfloat16"],
    "architectures": [["MyOwnModel"]],
}
"""The values to try where none follows from the default."""

UNDECLARED = {
    "is_causal": [False, True, None],
    "head_dim": [4],
    "sliding_window": [3],
    "layer_types": [["sliding_attention"] * 2],
    "attention_bias": [True, False],
    "hidden_act": ["relu"],
    "num_attention_heads": [2],
    "num_hidden_layers": [1, 3],
    "n_head": [2],
    "attention_multiplier": [0.1],
}
"""Options that a class need not declare, and that the library may read all the same."""

UNDECLARED_IF_ROTARY = {
    "rope_theta": [50.0, None],
    "rope_local_base_freq": [50.0],
    "sliding_window_pattern": [1, 4],
    "rotary_emb_base": [50.0],
    "partial_rotary_factor": [0.75, None],
    "rotary_pct": [0.75],
    "rope_scaling": [*ROPES, None],
}
WITHIN_ROPE = {
    "rope_theta": [50.0, None],
    "factor": [0.5, 16.0, None],
    "original_max_position_embeddings": [8, 4096, ABSENT],
    "partial_rotary_factor": [0.5],
    "attention_factor": [1.5, None],
    "beta_fast": [4, 0],
    "beta_slow": [0.1, 32],
    "mscale": [2.0],
    "mscale_all_dim": [2.0],
    "truncate": [False],
    "low_freq_factor": [0.25, 4.0],
    "high_freq_factor": [32.0, 0.5],
    "type": ["linear"],
}


def moved_values(name, value):
    """Return other values for an option, of the kind that it has."""
    if name in LISTED:
        return list(LISTED[name])
    if isinstance(value, bool):
        return [not value, None]
    if isinstance(value, int):
        return [value * 2 if 0 < value <= 64 else value // 2 + 1]
    if isinstance(value, float):
        return [0.25, None] if "eps" in name else [0.25]
    return [4] if value is None else []


def moves(subject):
    """Yield each option of the model's config class, and each other one above, with a value."""
    import transformers

    if subject.section in ("rope_parameters", "rope_scaling"):
        table = WITHIN_ROPE
    else:
        config = transformers.AutoConfig.for_model(subject.kind, **copied(subject.options))
        config = getattr(config, subject.section) if subject.section else config
        names = [field.name for field in dataclasses.fields(config)]
        table = UNDECLARED | {name: moved_values(name, getattr(config, name)) for name in names}
        table |= UNDECLARED_IF_ROTARY if {"rope_parameters", "rotary_dim"} & set(names) else {}
        table |= (
            {"text_config_dict": [TEXT | {"hidden_act": "relu"}]} if "text_config" in names else {}
        )
    return [
        (name, value) for name in table if re.search(subject.only, name) for value in table[name]
    ]


def copied(options):
    return json.loads(json.dumps(options))


def with_move(subject, name, value):
    options = copied(subject.options)
    section = options[subject.section] if subject.section else options
    section[name] = value
    if value is ABSENT:
        del section[name]
    return options


def built(subject, options, folder):
    """Save a random model under a config that holds just these options, as a user might."""
    import torch
    import transformers

    text = json.dumps(options | {"model_type": subject.kind})
    folder.mkdir()
    (folder / "config.json").write_text(text)
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder)
    # Only the eager kernel applies Gemma 2's cap, and only eager experts take float64.
    kernel = {"attn_implementation": "eager"} if subject.kind in ("gemma2", "gpt_oss") else {}
    kernel |= {"experts_implementation": "eager"} if subject.kind == "gpt_oss" else {}
    model = transformers.AutoModel.from_config(config, dtype=torch.float64, **kernel).eval()
    for array in model.parameters():
        torch.nn.init.normal_(array, std=0.3)
    model.save_pretrained(folder)
    (folder / "config.json").write_text(text)
    return model


def library_answers(subject, model):
    """Return the last block's number, and what goes in and comes out at each scope."""
    import torch

    blocks = model.get_submodule(subject.blocks)
    attention = blocks[-1].get_submodule(subject.attention)
    modules = {
        "block": blocks[-1],
        "attention": attention,
        "out": attention.get_submodule(subject.out),
    }
    if subject.sublayer:
        modules["next"] = blocks[-1].get_submodule(subject.sublayer)
    seen = {}
    for name, module in modules.items():

        def note(module, arguments, named, output, name=name):
            given = arguments[0] if arguments else named.get("hidden_states", named.get("query"))
            seen[name] = given, output[0] if isinstance(output, tuple) else output

        module.register_forward_hook(note, with_kwargs=True)
    inputs = inputs_for(subject.kind, model.config)
    with torch.no_grad():
        output = model(**inputs)
    pairs = [(seen["attention"][0], seen["out"][1]), (seen["block"][0], seen["out"][1])]
    pairs += [seen["block"], (inputs.get("inputs_embeds"), output[0])]
    kept = list(zip(SCOPES[: subject.scopes], pairs, strict=False))
    kept += [("sublayer", (seen["block"][0], seen["next"][0]))] if subject.sublayer else []
    return len(blocks) - 1, {scope: (X.numpy(), Y[:, -1].numpy()) for scope, (X, Y) in kept}


def inputs_for(kind, config):
    import torch

    def normal(*shape):
        return torch.randn((2, *shape), dtype=torch.float64)

    ids = torch.randint(3, 8, (2, LENGTH))
    vision = getattr(config, "vision_config", config)
    if kind in ("vit", "deit", "dinov2", "clip", "clip_vision_model"):
        image = {"pixel_values": normal(vision.num_channels, vision.image_size, vision.image_size)}
        return image | ({"input_ids": ids} if kind == "clip" else {})
    if kind == "whisper":
        sound = normal(config.num_mel_bins, 2 * config.max_source_positions)
        return {"input_features": sound, "decoder_input_ids": ids}
    if kind in ("t5", "clip_text_model", "electra", "opt"):
        return {"input_ids": ids} | ({"decoder_input_ids": ids} if kind == "t5" else {})
    sizes = torch.tensor([1, 3e-3])[:, None, None]  # The second is small enough to feel ε.
    return {"inputs_embeds": sizes * normal(LENGTH, config.hidden_size)}


def layer_name(subject, folder, number):
    """The library may save a layer under another name than it has in memory."""
    for name in safetensors.numpy.load_file(folder / "model.safetensors"):
        start, found, _ = name.partition(f".{number}.{subject.attention}.")
        if found and (subject.blocks in start or subject.kind in ("vit", "deit")):
            return f"{start}.{number}.{subject.attention}"
    raise AssertionError(f"no layer {number} was saved")


def black_box(folder, layer, scope):
    return jx.Oracle.from_checkpoint(folder, layer=layer, scope=scope, readout="all")


def uncompiled(folder, layer, scope):
    """For one layer, return the truth that `verify` uses, which needs no compilation."""
    if scope in ("block", "model"):
        return black_box(folder, layer, scope)
    return open_target(folder, layer=layer, scope=scope, readout="all").truth()


def outcomes(subject, folder, number, answers, read=uncompiled):
    """Yield each scope with its error, or with the words of its refusal."""
    for scope, (X, wanted) in answers.items():
        layer = None if scope == "model" else layer_name(subject, folder, number)
        try:
            oracle = read(folder, layer, scope)
        except ValueError as error:
            yield scope, str(error).replace(str(folder), "")
        else:
            errors = np.linalg.norm(oracle(X) - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
            yield scope, float(errors.max())


def modules_of(folder):
    """Return the names of a saved model's modules. A leftover one may be refused by its own."""
    arrays = safetensors.numpy.load_file(folder / "model.safetensors")
    return {part for name in arrays for part in name.split(".") if not part.isdecimal()}


def with_leftovers(folder, other, copy):
    """Copy a model, and add the arrays that only the other has. Return None if there are none."""
    own, theirs = (safetensors.numpy.load_file(f / "model.safetensors") for f in (folder, other))
    if not theirs.keys() > own.keys():
        return None
    copy.mkdir()
    (copy / "config.json").write_text((folder / "config.json").read_text())
    safetensors.numpy.save_file(theirs | own, copy / "model.safetensors")
    return copy


def test_every_model_type_is_a_subject():
    assert {subject.kind for subject in SUBJECTS.values()} == set(MODEL_TYPES)


@pytest.mark.parametrize("label", SUBJECTS)
def test_each_option_is_read_or_refused_by_name(label, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "limit", functools.cache(memory.limit))  # A third of the time.
    subject = SUBJECTS[label]
    base = tmp_path / "base"
    usual = library_answers(subject, built(subject, subject.options, base))
    for scope, outcome in outcomes(subject, base, *usual, read=black_box):
        assert isinstance(outcome, float), (scope, outcome)
        assert outcome < TOLERANCE, scope

    counts = collections.Counter()
    wrong = []
    for k, (name, value) in enumerate(moves(subject)):
        folder = tmp_path / str(k)
        try:
            found = library_answers(
                subject, built(subject, with_move(subject, name, value), folder)
            )
        except Exception:  # The library has many ways to say so.
            counts["configs that the library cannot run"] += 1
            continue
        # A file may also hold arrays that its config leaves out, as after an edit to either.
        cases = [(folder, found), (with_leftovers(folder, base, tmp_path / f"{k}a"), found)]
        if value is True and name not in subject.options:
            off = with_leftovers(base, folder, tmp_path / f"{k}b")
            if off:
                options = with_move(subject, name, False) | {"model_type": subject.kind}
                (off / "config.json").write_text(json.dumps(options))
                cases.append((off, usual))
        for case, answers in (each for each in cases if each[0]):
            counts["checkpoints"] += 1
            names = {name, *(value if name == "rope_parameters" else ())}
            if case != folder:
                names |= modules_of(base) ^ modules_of(folder)
            for scope, outcome in outcomes(subject, case, *answers):
                is_read = isinstance(outcome, float)
                counts["scopes read" if is_read else "scopes refused"] += 1
                if not (outcome < TOLERANCE if is_read else any(n in outcome for n in names)):
                    wrong.append(f"{name}={value} {case.name} {scope}: {outcome}")
    print(f"\n{label}: {json.dumps(counts)}")
    assert not wrong, "\n".join(wrong)
    assert counts["scopes read"] > counts["scopes refused"]
