"""The architectures of timm, which its config.json names in place of a model type."""

import re

from jax_extract.checkpoints.layouts.families import (
    INPUTS,
    Biases,
    Block,
    Family,
    Sizes,
    layer_norm,
)

_SIZE = (
    r"tiny|x?small|base|large|huge|giant(opt)?|gigantic|mediumd?|betwixt|wee|little|so\d+m\d?"
    r"|intern300m"
)
_WORD = r"patch\d+|\d+|distilled|plus|gap|map|reg\d|miil|36x1|radio_v\d"


def _names(required: str = "", size: str = _SIZE) -> re.Pattern[str]:
    """Match a Vision Transformer's name if it has the `required` words, and no unknown one."""
    return re.compile(rf"(vit|deit3?|flexivit)_({size})(_({_WORD}))*{required}(_({_WORD}))*")


def _family(activation: str | None = "gelu", epsilon: float = 1e-6) -> Family:
    return Family(
        layer_norm("norm1", epsilon, option=""),
        Block("norm2", "mlp.fc1", "mlp.fc2", ("act_layer", activation)),
        projections=("timm",),
        biases=Biases("qkv_bias", parts=INPUTS),
        sizes=Sizes(heads=("num_heads",), width=("embed_dim",), layers=("depth",)),
        no_effect="pretrained_cfg num_features global_pool label_names label_descriptions "
        "init_values class_token no_embed_class reg_tokens pos_embed pre_norm final_norm fc_norm "
        "pool_include_prefix dynamic_img_size dynamic_img_pad weight_init fix_init do_pooling",
    )


_SWIGLU = _family()._replace(refusals={"block": "its SwiGLU MLP is not read"})

ARCHITECTURES = {
    _names(): _family(),
    _names("_(dinov2|tipsv2)", size="giant"): _SWIGLU,
    _names("_(dinov2|tipsv2)"): _family(),
    _names("_clip"): _family(epsilon=1e-5),
    _names("_clip_quickgelu"): _family("quick_gelu", 1e-5),
    _names("_siglip"): _family(None),  # Some have the exact GELU, and some the tanh form.
    _names("_rpn"): _family()._replace(post_norm=True),
    re.compile(r"eva_large_patch14_\d+|test_vit[23]?"): _family(),
}
"""The first pattern that matches the whole name gives the family."""

REFUSED_ARCHITECTURES = {
    re.compile(r"rope|dinov3|eva02|vit_pe_"): "it has rotary positions over the image's two axes",
    re.compile(r"relpos|swin|beit(v2)?_|samvit"): "it adds a bias by position in the image",
    re.compile(r"vit_dp?(wee|little)"): "it subtracts one attention map from another",
}
"""Words in the name of an architecture whose attention is not plain, with the reason."""
