"""The Vision Transformers of timm, whose config names an `architecture` and no model type."""

import re

from jax_extract.checkpoints.layouts.code_bases import TIMM
from jax_extract.checkpoints.layouts.families import INPUTS, MLP, Biases, PreNorm
from jax_extract.checkpoints.layouts.model_types import SWIGLU, Declared

_SIZE = r"tiny|x?small|base|large|huge|giant(opt)?|gigantic|mediumd?|betwixt|wee|little|so\d+m\d?"
_PLAIN_WORDS = r"(_(patch\d+|\d+|distilled|plus|gap|map|reg\d|miil|36x1|radio_v\d))*"
_VARIANT = r"(_(?P<variant>dinov2|tipsv2|clip|clip_quickgelu|siglip|rpn))"

# The architectures that are read: those with no unknown word. A tag for the weights may follow.
ARCHITECTURE = re.compile(
    rf"((vit|deit3?|flexivit)_(?P<size>{_SIZE}|intern300m){_PLAIN_WORDS}({_VARIANT}{_PLAIN_WORDS})?"
    r"|eva_large_patch14_\d+|test_vit[23]?)(\..*)?"
)

# Words in the name of an architecture whose attention is not plain, with the reason.
REFUSED = {
    r"rope|dinov3|eva02|vit_pe_": "it has rotary positions over the image's two axes",
    r"relpos|swin|beit(v2)?_|samvit": "it adds a bias by position in the image",
    r"vit_dp?(wee|little)": "it subtracts one attention map from another",
}


class VisionTransformer(Declared):
    """Its name gives the norm's ε and the activation, and `model_args` the other options."""

    layouts = (TIMM,)
    norm = PreNorm("norm1", epsilon=1e-6)
    mlp = MLP("norm2", "mlp.fc1", "mlp.fc2")
    biases = Biases("qkv_bias", parts=INPUTS)
    heads_options = "num_heads"
    width_options = "embed_dim"
    layers_options = "depth"
    activation_options = "act_layer"
    no_effect = (
        "pretrained_cfg num_features global_pool label_names label_descriptions init_values "
        "class_token no_embed_class reg_tokens pos_embed pre_norm final_norm fc_norm "
        "pool_include_prefix dynamic_img_size dynamic_img_pad weight_init fix_init do_pooling"
    )

    def choose_variant(self, stack: str | None) -> None:
        outer = {name: each for name, each in self.config.options.items() if name != "model_args"}
        self.config = self.config._replace(options=outer | self.config.nested("model_args"))
        words = ARCHITECTURE.fullmatch(self.name)
        assert words
        variant = words["variant"]
        self.post_norm = variant == "rpn"
        # Some SigLIP models have the exact GELU, and some the tanh form.
        self.activation = {"clip_quickgelu": "quick_gelu", "siglip": None}.get(variant, "gelu")
        if variant in ("clip", "clip_quickgelu"):
            self.norm = self.norm._replace(epsilon=1e-5)
        if variant in ("dinov2", "tipsv2") and words["size"] == "giant":
            self.block_refusal = SWIGLU
