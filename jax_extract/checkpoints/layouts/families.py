"""What each code base and each Hugging Face model type does that its arrays do not show."""

from typing import NamedTuple


class PreNorm(NamedTuple):
    """The norm in front: its name beside the layer, its kind, and its ε's default and option.

    `offset` is added to the stored gain.
    """

    name: str
    kind: str
    default: float
    option: str = ""
    offset: float = 0.0


class Block(NamedTuple):
    """What stands beside the attention. Names are below a block, or beside the blocks.

    Attributes:
        activation, parallel: The config's option, with its default.
        gains: Vectors by which the outputs of the attention and of the MLP are multiplied.
        final_norm: None if the whole model is not read.
    """

    norm: str
    up: str
    down: str
    activation: tuple[str, str]
    gate: str | None = None
    parallel: tuple[str, bool] = ("", False)
    gains: tuple[str, ...] = ()
    final_norm: str | None = None
    positions: str | None = None


class Table(NamedTuple):
    """A bias for each bucket of distances. It is the nearest array of this name."""

    name: str
    heads_first: bool = False
    buckets: int | None = None


class Family(NamedTuple):
    """Attributes:
    norm: None if no one norm is known to stand in front.
    post_norm: Whether the norms are known to come after their layers.
    rotary: The default share of each head that turns.
    unscaled: Whether scores go without 1/√k.
    size_option: What gives the head size, where that need not be width ÷ heads.
    window: The default of `sliding_window`, if the family reads that option.
    """

    norm: PreNorm | None = None
    block: Block | None = None
    post_norm: bool = False
    rotary: float = 0.0
    table: Table | None = None
    unscaled: bool = False
    size_option: str | None = None
    window: int | None = None


def _layer_norm(name: str, default: float = 1e-5, option: str = "layer_norm_eps") -> PreNorm:
    return PreNorm(name, "layer", default, option)


_GELU, _TANH = ("hidden_act", "gelu"), ("", "gelu_new")
_BERT = Family(post_norm=True)
_VIT = Family(
    _layer_norm("layernorm_before", 1e-12),
    Block("layernorm_after", "intermediate.dense", "output.dense", _GELU),
    size_option="head_dim",
)
_GPT2 = Family(
    _layer_norm("ln_1", option="layer_norm_epsilon"),
    Block("ln_2", "mlp.c_fc", "mlp.c_proj", ("activation_function", "gelu_new"))._replace(
        final_norm="ln_f", positions="wpe"
    ),
)
_LLAMA = Family(
    PreNorm("input_layernorm", "rms", 1e-6, "rms_norm_eps"),
    Block(
        "post_attention_layernorm", "mlp.up_proj", "mlp.down_proj", ("hidden_act", "silu")
    )._replace(gate="mlp.gate_proj", final_norm="norm"),
    rotary=1,
    size_option="head_dim",
)
_CLIP = Family(
    _layer_norm("layer_norm1"),
    Block("layer_norm2", "mlp.fc1", "mlp.fc2", ("hidden_act", "quick_gelu")),
)


def _fairseq(activation: str) -> Family:
    block = Block("final_layer_norm", "fc1", "fc2", ("activation_function", activation))
    return Family(_layer_norm("self_attn_layer_norm", option=""), block)


MODEL_TYPES = {
    **dict.fromkeys(
        ("bert", "roberta", "xlm-roberta", "camembert", "electra", "distilbert"), _BERT
    ),
    "mpnet": _BERT._replace(table=Table("relative_attention_bias", buckets=32)),
    **dict.fromkeys(("vit", "deit"), _VIT),
    "dinov2": Family(
        _layer_norm("norm1", 1e-6),
        Block("norm2", "mlp.fc1", "mlp.fc2", _GELU, gains=("layer_scale1", "layer_scale2")),
        size_option="head_dim",
    ),
    **dict.fromkeys(("clip", "clip_text_model", "clip_vision_model"), _CLIP),
    "gpt2": _GPT2,
    "llama": _LLAMA,
    **dict.fromkeys(("mistral", "qwen2"), _LLAMA._replace(window=4096)),
    "gpt_neox": Family(
        _layer_norm("input_layernorm"),
        Block("post_attention_layernorm", "mlp.dense_h_to_4h", "mlp.dense_4h_to_h", _GELU)._replace(
            parallel=("use_parallel_residual", True), final_norm="final_layer_norm"
        ),
        rotary=0.25,
    ),
    "opt": _fairseq("relu"),
    "whisper": _fairseq("gelu"),
    "t5": Family(
        PreNorm("layer_norm", "rms", 1e-6, "layer_norm_epsilon"),
        table=Table("relative_attention_bias"),
        unscaled=True,
        size_option="d_kv",
    ),
}

PLAIN = Family(size_option="head_dim")
"""For arrays that no model type and no code base accounts for."""

NANODO = Family(
    _layer_norm("LayerNorm_0", 1e-6), Block("LayerNorm_1", "Mlp_0.Dense_0", "Mlp_0.Dense_1", _TANH)
)
BIG_VISION = NANODO._replace(
    block=Block("LayerNorm_1", "MlpBlock_0.Dense_0", "MlpBlock_0.Dense_1", _TANH)
)
NANOGPT = Family(_layer_norm("ln_1"), Block("ln_2", "mlp.c_fc", "mlp.c_proj", _TANH))
TIMM = Family(_layer_norm("norm1", 1e-6), Block("norm2", "mlp.fc1", "mlp.fc2", _GELU))
UVA = Family(post_norm=True)
MAXTEXT = Family(
    PreNorm("pre_self_attention_layer_norm", "rms", 1e-6),
    Block("post_self_attention_layer_norm", "mlp.wi_1", "mlp.wo", ("", "silu"), "mlp.wi_0"),
    rotary=1,
    unscaled=True,
)
T5X = Family(table=Table("relpos_bias", heads_first=True), unscaled=True)
GEMMA = Family(PreNorm("pre_attention_norm", "rms", 1e-6, offset=1), rotary=1)
