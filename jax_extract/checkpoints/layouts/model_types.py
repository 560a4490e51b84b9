"""One row for each Hugging Face model type, as `transformers` 5 runs it.

An option that a row names is read. Any other must be listed as having no effect, in the row or in
`harmless.py`, or it stops the reading.
"""

from jax_extract.checkpoints.layouts.families import (
    INPUTS,
    NO_BIASES,
    Biases,
    Block,
    Family,
    PreNorm,
    Rope,
    Sizes,
    Table,
    Variant,
    Window,
    layer_norm,
)

QK_NORM = "it normalises queries and keys, so its scores are not bilinear"
CAPPED = "its scores are capped by tanh, and so are not bilinear"

_GELU = ("hidden_act", "gelu")
_WITH_HEAD_SIZE = Sizes(head_size=("head_dim",))
_GROUPED = Sizes(key_heads=("num_key_value_heads",), head_size=("head_dim",))
_GPT_SIZES = Sizes(
    heads=("num_attention_heads", "n_head"),
    width=("hidden_size", "n_embd"),
    layers=("num_hidden_layers", "n_layer"),
)
_UNSCALED = Variant({"scale_attn_weights": False}, {"unscaled": True})
_UNCLEAR_MASK = {
    "refusals": {"model": "its own library's kernels disagree on which tokens are seen"}
}
_WITH_CROSS_ATTENTION = Variant(
    {"add_cross_attention": True},
    {"refusals": {"block": "the cross-attention in its blocks is not read"}},
)

# Encoders

_BERT = Family(
    post_norm=True,
    projections=("bert",),
    no_effect="layer_norm_eps add_cross_attention embedding_size directionality",
)
_DISTILBERT = _BERT._replace(
    projections=("distilbert",),
    sizes=Sizes(
        heads=("num_attention_heads", "n_heads"),
        width=("hidden_size", "dim"),
        layers=("num_hidden_layers", "n_layers"),
    ),
    no_effect="layer_norm_eps activation hidden_dim sinusoidal_pos_embds",
)
_MPNET = _BERT._replace(projections=("t5",), table=Table("relative_attention_bias", buckets=32))
_VIT = Family(
    layer_norm("layernorm_before", 1e-12),
    Block("layernorm_after", "intermediate.dense|mlp.fc1", "output.dense|mlp.fc2", _GELU),
    projections=("vit", "llama"),
    biases=Biases("qkv_bias", parts=INPUTS),
    sizes=_WITH_HEAD_SIZE,
    no_effect="encoder_stride",
)
_DINOV2 = _VIT._replace(
    norm=layer_norm("norm1", 1e-6),
    block=Block("norm2", "mlp.fc1", "mlp.fc2", _GELU, gains=("layer_scale1", "layer_scale2")),
    switches={"use_swiglu_ffn": False},
    variants=(
        Variant({"use_swiglu_ffn": True}, {"refusals": {"block": "its SwiGLU MLP is not read"}}),
    ),
    no_effect="layerscale_value apply_layernorm reshape_hidden_states use_mask_token stage_names "
    "out_features out_indices _out_features _out_indices",
)
_CLIP = Family(
    layer_norm("layer_norm1"),
    Block("layer_norm2", "mlp.fc1", "mlp.fc2", ("hidden_act", "quick_gelu")),
    projections=("bart",),
    no_effect="projection_dim logit_scale_init_value add_cross_attention",
)

# Encoders with decoders, and OPT, which descends from them

_WHISPER = Family(
    layer_norm("self_attn_layer_norm", option=""),
    Block("final_layer_norm", "fc1", "fc2", ("activation_function", "gelu")),
    projections=("bart",),
    sizes=Sizes(
        heads=("num_attention_heads", "encoder_attention_heads"),
        width=("hidden_size", "d_model"),
        layers=("num_hidden_layers", "encoder_layers"),
    ),
    decoder_sizes=Sizes(
        heads=("decoder_attention_heads",),
        width=("hidden_size", "d_model"),
        layers=("decoder_layers",),
    ),
    no_effect="use_weighted_layer_sum median_filter_width",
)
_OPT_NORM = layer_norm("self_attn_layer_norm", option="")
_OPT = Family(
    _OPT_NORM,
    Block(
        "final_layer_norm",
        "fc1",
        "fc2",
        ("activation_function", "relu"),
        biases=Biases("enable_bias"),
    ),
    projections=("bart",),
    biases=Biases("enable_bias"),
    switches={"do_layer_norm_before": True, "layer_norm_elementwise_affine": True},
    variants=(
        Variant(
            {"layer_norm_elementwise_affine": False}, {"norm": _OPT_NORM._replace(learned=False)}
        ),
        Variant({"do_layer_norm_before": False}, {"post_norm": True}),
    ),
    no_effect="word_embed_proj_dim _remove_final_layer_norm",
)
_T5_SIZES = Sizes(
    heads=("num_attention_heads", "num_heads"),
    width=("hidden_size", "d_model"),
    layers=("num_hidden_layers", "num_layers"),
    head_size=("head_dim", "d_kv"),
)
_T5 = Family(
    PreNorm("layer_norm", "rms", 1e-6, "layer_norm_epsilon"),
    table=Table("relative_attention_bias"),
    unscaled=True,
    projections=("t5",),
    biases=NO_BIASES,
    sizes=_T5_SIZES,
    decoder_sizes=_T5_SIZES._replace(layers=("num_decoder_layers", "num_layers")),
    no_effect="feed_forward_proj dense_act_fn is_gated_act scale_decoder_outputs",
)

# GPT-2 and its kin

_GPT2_BLOCK = Block(
    "ln_2",
    "mlp.c_fc",
    "mlp.c_proj",
    ("activation_function", "gelu_new"),
    final_norm="ln_f",
    positions="wpe",
)
_GPT2 = Family(
    layer_norm("ln_1", option="layer_norm_epsilon"),
    _GPT2_BLOCK,
    projections=("gpt2",),
    sizes=_GPT_SIZES,
    switches={
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    },
    variants=(
        _UNSCALED,
        Variant({"scale_attn_by_inverse_layer_idx": True}, {"scaled_by_depth": True}),
        _WITH_CROSS_ATTENTION,
    ),
    no_effect="n_special predict_special_tokens",
)
_BIGCODE = _GPT2._replace(
    block=_GPT2_BLOCK._replace(activation=("activation_function", "gelu_pytorch_tanh")),
    projections=("gpt_bigcode",),
    switches={"scale_attn_weights": True, "multi_query": True, "add_cross_attention": False},
    variants=(
        _UNSCALED,
        Variant({"multi_query": True}, {"one_key_head": True}),
        _WITH_CROSS_ATTENTION,
    ),
    no_effect="num_key_value_heads inference_runner max_batch_size pad_key_length "
    "pre_allocate_kv_cache validate_runner_input",
)
_GPTJ = Family(
    _GPT2.norm,
    Block(
        "ln_1",
        "mlp.fc_in",
        "mlp.fc_out",
        ("activation_function", "gelu_new"),
        parallel=True,
        final_norm="ln_f",
    ),
    rotary=Rope(scalings=(), dimensions=("rotary_dim", 64), neighbours=True),
    projections=("bart",),
    biases=NO_BIASES,
    sizes=_GPT_SIZES,
    no_effect="rotary",
)
_NEOX_BLOCK = Block(
    "post_attention_layernorm",
    "mlp.dense_h_to_4h",
    "mlp.dense_4h_to_h",
    _GELU,
    final_norm="final_layer_norm",
)
_NEOX = Family(
    layer_norm("input_layernorm"),
    _NEOX_BLOCK,
    rotary=Rope(base_option="rotary_emb_base", share=0.25, share_option="rotary_pct"),
    projections=("gpt_neox",),
    biases=Biases("attention_bias"),
    switches={"use_parallel_residual": True},
    variants=(
        Variant({"use_parallel_residual": True}, {"block": _NEOX_BLOCK._replace(parallel=True)}),
    ),
)

_FALCON_NORM = layer_norm("input_layernorm", option="layer_norm_epsilon")
_FALCON_BLOCK = _NEOX_BLOCK._replace(
    activation=("activation", "gelu"), final_norm="ln_f", biases=Biases("bias", False)
)
_FALCON_TWO_NORMS = {
    "norm": _FALCON_NORM._replace(name="ln_attn"),
    "block": _FALCON_BLOCK._replace(norm="ln_mlp", parallel=True),
}
_FALCON_UNRUN = {"refusals": {"normed": "its own library cannot run its blocks"}}
_FALCON = Family(
    _FALCON_NORM,
    _FALCON_BLOCK,
    rotary=Rope(),
    projections=("falcon",),
    biases=Biases("bias", False),
    sizes=Sizes(width=("n_embed", "hidden_size")),
    switches={
        "alibi": False,
        "multi_query": True,
        "new_decoder_architecture": False,
        "parallel_attn": True,
        "num_ln_in_parallel_attn": None,
    },
    variants=(
        Variant({"alibi": True}, {"alibi": True}),
        Variant({"new_decoder_architecture": False, "multi_query": True}, {"one_key_head": True}),
        Variant(
            {"new_decoder_architecture": True},
            {"sizes": Sizes(width=("n_embed", "hidden_size"), key_heads=("num_kv_heads",))},
        ),
        Variant(
            {"parallel_attn": True},
            {"block": _FALCON_BLOCK._replace(norm="input_layernorm", parallel=True)},
        ),
        Variant(
            {"new_decoder_architecture": True, "num_ln_in_parallel_attn": None}, _FALCON_TWO_NORMS
        ),
        Variant(
            {"new_decoder_architecture": True, "num_ln_in_parallel_attn": 2}, _FALCON_TWO_NORMS
        ),
        Variant({"new_decoder_architecture": True, "parallel_attn": False}, _FALCON_UNRUN),
        Variant(
            {
                "new_decoder_architecture": False,
                "parallel_attn": True,
                "num_ln_in_parallel_attn": 2,
            },
            _FALCON_UNRUN,
        ),
    ),
    no_effect="num_kv_heads num_key_value_heads ff_factor",
)

# Llama and its kin

_RMS = PreNorm("input_layernorm", "rms", 1e-6, "rms_norm_eps")
_GATED = Block(
    "post_attention_layernorm",
    "mlp.up_proj",
    "mlp.down_proj",
    ("hidden_act", "silu"),
    gate="mlp.gate_proj",
    final_norm="norm",
    biases=NO_BIASES,
)
_LLAMA = Family(
    _RMS,
    _GATED._replace(biases=Biases("mlp_bias", False)),
    rotary=Rope(),
    projections=("llama",),
    biases=Biases("attention_bias", False),
    sizes=_GROUPED,
    no_effect="is_llama_config",
)
_MISTRAL = _LLAMA._replace(block=_GATED, biases=NO_BIASES, window=Window(4096))
_QWEN2 = _LLAMA._replace(
    block=_GATED,
    biases=Biases(parts=INPUTS, others=False),
    window=Window(4096, "later"),
    no_effect="attention_bias",
)
_SMOLLM3 = _LLAMA._replace(
    rotary=Rope(base=2_000_000.0, skips_layers=True),
    window=Window(layers="unturned"),
    no_effect="max_window_layers",
)
_GEMMA = _LLAMA._replace(
    norm=_RMS._replace(offset=1),
    block=_GATED._replace(
        activation=("hidden_act", "gelu_pytorch_tanh"), renamed={"gelu": "gelu_pytorch_tanh"}
    ),
    switches={"use_bidirectional_attention": None},
    variants=(Variant({"use_bidirectional_attention": True}, _UNCLEAR_MASK),),
    no_effect="hidden_activation",
)
_OLMO = _LLAMA._replace(norm=PreNorm("input_layernorm", "layer", 1e-5, learned=False), block=_GATED)
_PHI = _LLAMA._replace(
    norm=layer_norm("input_layernorm"),
    block=Block(
        "input_layernorm",
        "mlp.fc1",
        "mlp.fc2",
        ("hidden_act", "gelu_new"),
        parallel=True,
        final_norm="final_layernorm",
    ),
    rotary=Rope(share=0.5),
    projections=("phi",),
    biases=Biases(),
)
_PHI3 = _LLAMA._replace(
    norm=_RMS._replace(default=1e-5),
    block=_GATED._replace(up="mlp.gate_up_proj", gate="mlp.gate_up_proj"),
    rotary=Rope(share=1.0, scalings=("default",)),  # Its library takes "yarn" to mean "longrope".
    window=Window(),
    projections=("phi3",),
    biases=NO_BIASES,
    no_effect="full_attn_mod interpolate_factor lm_head_bias",
)
_STARCODER2 = _LLAMA._replace(
    norm=layer_norm("input_layernorm", option="norm_epsilon"),
    block=Block(
        "post_attention_layernorm",
        "mlp.c_fc",
        "mlp.c_proj",
        ("hidden_act", "gelu_pytorch_tanh"),
        final_norm="norm",
        biases=Biases("use_bias"),
    ),
    window=Window(),
    biases=Biases("use_bias"),
    no_effect="mlp_type norm_type layer_norm_epsilon",
)
_STABLELM = _LLAMA._replace(
    norm=layer_norm("input_layernorm"),
    block=_GATED,
    rotary=Rope(share=0.25),
    biases=Biases("use_qkv_bias", False, INPUTS, others=False),
    sizes=_GROUPED._replace(head_size=()),
    switches={"use_parallel_residual": False, "is_causal": True},
    variants=(
        Variant(
            {"use_parallel_residual": True},
            {"block": _GATED._replace(norm="input_layernorm", parallel=True)},
        ),
        Variant({"is_causal": False}, _UNCLEAR_MASK),
    ),
    no_effect="norm_eps rope_pct num_heads",
)

MODEL_TYPES = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert", "electra"), _BERT),
    **dict.fromkeys(("vit", "deit"), _VIT),
    **dict.fromkeys(("clip", "clip_text_model", "clip_vision_model"), _CLIP),
    "dinov2": _DINOV2,
    "distilbert": _DISTILBERT,
    "falcon": _FALCON,
    "gemma": _GEMMA,
    "gpt2": _GPT2,
    "gpt_bigcode": _BIGCODE,
    "gpt_neox": _NEOX,
    "gptj": _GPTJ,
    "llama": _LLAMA,
    "mistral": _MISTRAL,
    "mpnet": _MPNET,
    "olmo": _OLMO,
    "opt": _OPT,
    "phi": _PHI,
    "phi3": _PHI3,
    "qwen2": _QWEN2,
    "smollm3": _SMOLLM3,
    "stablelm": _STABLELM,
    "starcoder2": _STARCODER2,
    "t5": _T5,
    "whisper": _WHISPER,
}

ONCE_REMOTE_CODE = ("falcon", "phi", "phi3", "stablelm")
"""These were published with code of their own, which their configs still name in `auto_map`."""

REFUSED_TYPES = {
    **dict.fromkeys(("qwen3", "qwen3_moe", "olmo2", "olmo3", "olmoe"), QK_NORM),
    **dict.fromkeys(("gemma3", "gemma3_text", "gemma3n", "gemma3n_text"), QK_NORM),
    "gemma2": CAPPED,
    "gpt_oss": "its softmax has a learned sink beside the tokens",
    **dict.fromkeys(("bloom", "mpt"), "it adds ALiBi to its scores, in a form that is not read"),
}
"""Model types whose attention is known not to be plain, with the reason."""
