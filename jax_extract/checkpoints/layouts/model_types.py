"""One family for each Hugging Face model type, as `transformers` 5 runs it.

An option that a family names is read. Any other must be listed as having no effect, by the family
or in `no_effect.py`, or it stops the reading.
"""

from jax_extract.checkpoints.files.tree import CheckpointError
from jax_extract.checkpoints.layouts import code_bases, families
from jax_extract.checkpoints.layouts.families import MLP, NO_BIASES, Biases, PreNorm, Rope, Window
from jax_extract.checkpoints.layouts.options import QK_NORM, unread_with_type
from jax_extract.checkpoints.layouts.rotary import rotary_options

MODEL_TYPES: dict[str, type["Declared"]] = {}
"""The family of each model type. Each class below enters its own `types`."""

# The options that can say which model a config is for, in order of precedence.
DECLARING = ("model_type", "architecture", "architectures")
SWIGLU = "its SwiGLU MLP is not read"
_UNCLEAR_MASK = "its own library's kernels disagree on which tokens are seen"
_NORM_AFTER = "its blocks have a norm after the attention, and so never act side by side"
_CAP = "attn_logit_softcapping"
_GPT_OSS_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False}
_GPT_OSS_YARN |= {"original_max_position_embeddings": 4096}


class Declared(families.Family):
    """A family that a config names, with the options that most model types have."""

    is_declared = True
    heads_options = "num_attention_heads"
    head_size_options = ""
    width_options = "hidden_size"
    layers_options = "num_hidden_layers"
    activation_options = "hidden_act"
    no_effect = ""  # Options of its own that change nothing in any scope.

    def __init_subclass__(cls, types: str = "") -> None:
        MODEL_TYPES.update(dict.fromkeys(types.split(), cls))

    def read_options(self, stack: str | None) -> None:
        """Applies the config's choices, and lists as `unread` the options that stop the reading.

        Args:
            stack: The part of the model that the layers lie in, such as "decoder", if any.
        """
        names = [*DECLARING, "is_causal", "pruned_heads", self.no_effect, self.activation_options]
        names += [self.heads_options, self.key_heads_options, self.head_size_options]
        names += [self.width_options, self.layers_options]
        names += [self.biases.option, self.mlp_biases.option, self.scale_option]
        names += [norm.option for norm in (self.norm, self.norm_after) if norm]
        if self.rotary:
            names += rotary_options(self.rotary)
        if self.table:
            names += ["relative_attention_num_buckets", "relative_attention_max_distance"]
        if self.window:
            names += ["sliding_window"]
        if self.window and self.window.layers == "most":
            names += ["layer_types", self.window.period_option]
        elif self.window and self.window.layers != "all":
            names += ["use_sliding_window", "layer_types", "max_window_layers"]
        self.known.update(" ".join(names).split())
        self.unread: list[tuple[str, object]] = []
        self.choose_variant(stack)
        self.unread += unread_with_type(self.config.options, self.known)

    def choose_variant(self, stack: str | None) -> None:
        """Sets the attributes that depend on the config, or on the stack that a layer lies in."""

    def switch(self, name: str, default: bool) -> bool:
        """Returns an option that is true or false, which is `known` from then on."""
        self.known.add(name)
        return self.config.switch(name, default)

    def count(self, name: str) -> int | None:
        """Returns an option that is null, 0, 1 or 2, which is `known` from then on."""
        self.known.add(name)
        if self.config.options.get(name) not in (None, 0, 1, 2):
            raise self.config.error(name, "null, true, false or 2")
        return self.config.options.get(name)


# Encoders


class Bert(Declared, types="bert roberta xlm-roberta camembert electra"):
    layouts = code_bases.BERT
    post_norm = True
    norm_after = PreNorm("output.LayerNorm", "layer", 1e-12, "layer_norm_eps")
    norm_takes_residual = True
    no_effect = "add_cross_attention embedding_size directionality"


class DistilBert(Bert, types="distilbert"):
    layouts = code_bases.DISTILBERT
    norm_after = PreNorm("sa_layer_norm", "layer", 1e-12)
    heads_options = "num_attention_heads n_heads"
    width_options = "hidden_size dim"
    layers_options = "num_hidden_layers n_layers"
    no_effect = "layer_norm_eps activation hidden_dim sinusoidal_pos_embds"


class MPNet(Bert, types="mpnet"):
    layouts = code_bases.T5
    norm_after = Bert.norm_after._replace(name="LayerNorm")
    table = families.Table("relative_attention_bias", buckets=32)


class ViT(Declared, types="vit deit"):
    layouts = code_bases.VIT + code_bases.LLAMA  # Its names in a file, and those in memory.
    norm = PreNorm("layernorm_before", "layer", 1e-12, "layer_norm_eps")
    mlp = MLP("layernorm_after", "intermediate.dense|mlp.fc1", "output.dense|mlp.fc2")
    biases = Biases("qkv_bias", parts=families.INPUTS)
    head_size_options = "head_dim"
    no_effect = "encoder_stride"


class Dinov2(ViT, types="dinov2"):
    norm = PreNorm("norm1", "layer", 1e-6, "layer_norm_eps")
    mlp = MLP("norm2", "mlp.fc1", "mlp.fc2")
    gains = "layer_scale1 layer_scale2"
    no_effect = (
        "layerscale_value apply_layernorm reshape_hidden_states use_mask_token stage_names "
        "out_features out_indices _out_features _out_indices"
    )

    def choose_variant(self, stack: str | None) -> None:
        if self.switch("use_swiglu_ffn", False):
            self.block_refusal = f"{SWIGLU} (use_swiglu_ffn is true)"


class Clip(Declared, types="clip clip_text_model clip_vision_model"):
    """Either tower alone, or both, each with its options in an object of its own."""

    layouts = code_bases.BART
    norm = PreNorm("layer_norm1", option="layer_norm_eps")
    mlp = MLP("layer_norm2", "mlp.fc1", "mlp.fc2")
    activation = "quick_gelu"
    no_effect = "projection_dim logit_scale_init_value add_cross_attention"

    def choose_variant(self, stack: str | None) -> None:
        if self.name != "clip":
            return
        if stack not in ("text_model", "vision_model"):
            raise CheckpointError("it lies in neither the text_model nor the vision_model of CLIP")
        config = self.config
        towers = ["text_config", "vision_config", "text_config_dict", "vision_config_dict"]
        outer = {*DECLARING, *towers, *self.no_effect.split(), "pruned_heads"}
        self.unread += unread_with_type(config.options, outer)
        tower = stack.replace("model", "config")
        own = config.nested(tower)
        if config.given(f"{tower}_dict"):  # This older form wins, and so do its defaults.
            reset = "hidden_size num_attention_heads num_hidden_layers hidden_act layer_norm_eps"
            own = {name: value for name, value in own.items() if name not in reset.split()}
            own |= config.nested(f"{tower}_dict")
        default_heads = 8 if stack == "text_model" else 12
        self.config = config._replace(options={"num_attention_heads": default_heads} | own)


# Encoders with decoders, and OPT, which descends from them


class _BartLike(Declared):
    layouts = code_bases.BART
    norm = PreNorm("self_attn_layer_norm")
    mlp = MLP("final_layer_norm", "fc1", "fc2")
    activation_options = "activation_function"


class Whisper(_BartLike, types="whisper"):
    heads_options = "num_attention_heads encoder_attention_heads"
    width_options = "hidden_size d_model"
    layers_options = "num_hidden_layers encoder_layers"
    no_effect = "use_weighted_layer_sum median_filter_width"

    def choose_variant(self, stack: str | None) -> None:
        self.known |= {"decoder_attention_heads", "decoder_layers"}
        if stack == "decoder":
            self.heads_options = "decoder_attention_heads"
            self.layers_options = "decoder_layers"


class Opt(_BartLike, types="opt"):
    activation = "relu"
    biases = mlp_biases = Biases("enable_bias")
    no_effect = "word_embed_proj_dim _remove_final_layer_norm"

    def choose_variant(self, stack: str | None) -> None:
        if not self.switch("layer_norm_elementwise_affine", True):
            self.norm = self.norm._replace(learned=False)
            self.chosen_by = " (layer_norm_elementwise_affine is false)"
        if not self.switch("do_layer_norm_before", True):
            self.post_norm = self.norm_takes_residual = True
            self.norm_after = self.norm
            self.chosen_by = " (do_layer_norm_before is false)"


class T5(Declared, types="t5"):
    layouts = code_bases.T5
    norm = PreNorm("layer_norm", "rms", 1e-6, "layer_norm_epsilon")
    table = families.Table("relative_attention_bias")
    unscaled = True
    biases = NO_BIASES
    heads_options = "num_attention_heads num_heads"
    head_size_options = "head_dim d_kv"
    width_options = "hidden_size d_model"
    layers_options = "num_hidden_layers num_layers"
    no_effect = "feed_forward_proj dense_act_fn is_gated_act scale_decoder_outputs"

    def choose_variant(self, stack: str | None) -> None:
        self.known.add("num_decoder_layers")
        if stack == "decoder":
            self.layers_options = "num_decoder_layers num_layers"


# GPT-2 and its kin


class _GptLike(Declared):
    norm = PreNorm("ln_1", option="layer_norm_epsilon")
    activation = "gelu_new"
    final_norm = "ln_f"
    heads_options = "num_attention_heads n_head"
    width_options = "hidden_size n_embd"
    layers_options = "num_hidden_layers n_layer"
    activation_options = "activation_function"


class Gpt2(_GptLike, types="gpt2"):
    """GPT-2. Its subclass has `multi_query` in place of scaling by depth."""

    layouts = code_bases.GPT2
    mlp = MLP("ln_2", "mlp.c_fc", "mlp.c_proj")
    position_embeddings = "wpe"
    no_effect = "n_special predict_special_tokens"

    def choose_variant(self, stack: str | None) -> None:
        self.unscaled = not self.switch("scale_attn_weights", True)
        if self.name == "gpt2":
            self.scaled_by_depth = self.switch("scale_attn_by_inverse_layer_idx", False)
        else:
            self.one_key_head = self.switch("multi_query", True)
        if self.switch("add_cross_attention", False):
            self.block_refusal = "its blocks' cross-attention is not read (add_cross_attention)"


class GptBigCode(Gpt2, types="gpt_bigcode"):
    layouts = code_bases.hf_layouts("c_attn c_proj", "Gk")
    no_effect = (
        "num_key_value_heads inference_runner max_batch_size pad_key_length "
        "pre_allocate_kv_cache validate_runner_input"
    )


class GptJ(_GptLike, types="gptj"):
    layouts = code_bases.BART
    mlp = MLP("ln_1", "mlp.fc_in", "mlp.fc_out")
    parallel = True
    rotary = Rope(dimensions=("rotary_dim", 64), neighbours=True)
    biases = NO_BIASES
    no_effect = "rotary"


class GptNeoX(Declared, types="gpt_neox"):
    layouts = code_bases.GPT_NEOX
    norm = PreNorm("input_layernorm", option="layer_norm_eps")
    mlp = MLP("post_attention_layernorm", "mlp.dense_h_to_4h", "mlp.dense_4h_to_h")
    final_norm = "final_layer_norm"
    rotary = Rope(base_option="rotary_emb_base", share=0.25, share_option="rotary_pct")
    biases = Biases("attention_bias")

    def choose_variant(self, stack: str | None) -> None:
        self.parallel = self.switch("use_parallel_residual", True)


class Falcon(Declared, types="falcon"):
    """Its older blocks have one key head or all. New ones have groups, and often two norms."""

    layouts = code_bases.hf_layouts("query_key_value dense", "Gk")
    norm = PreNorm("input_layernorm", option="layer_norm_epsilon")
    mlp = GptNeoX.mlp
    final_norm = "ln_f"
    rotary = Rope()
    biases = mlp_biases = Biases("bias", False)
    width_options = "n_embed hidden_size"
    activation_options = "activation"
    no_effect = "num_kv_heads num_key_value_heads ff_factor"

    def choose_variant(self, stack: str | None) -> None:
        is_new = self.switch("new_decoder_architecture", False)
        norms = self.count("num_ln_in_parallel_attn")
        self.alibi = self.switch("alibi", False)
        self.parallel = self.switch("parallel_attn", True)
        self.one_key_head = self.switch("multi_query", True) and not is_new
        self.key_heads_options = "num_kv_heads" if is_new else ""
        if is_new and norms in (None, 2):
            self.norm = self.norm._replace(name="ln_attn")
            self.mlp = self.mlp._replace(norm="ln_mlp")
        elif self.parallel:
            self.mlp = self.mlp._replace(norm=self.norm.name)
        if (is_new and not self.parallel) or (not is_new and self.parallel and norms == 2):
            chosen = "new_decoder_architecture, parallel_attn and num_ln_in_parallel_attn"
            self.norm_refusal = f"its own library cannot run its blocks, with its {chosen}"


# Llama and its kin


class _LlamaLike(Declared):
    layouts = code_bases.LLAMA
    norm = PreNorm("input_layernorm", "rms", 1e-6, "rms_norm_eps")
    mlp = MLP("post_attention_layernorm", "mlp.up_proj", "mlp.down_proj", gate="mlp.gate_proj")
    activation = "silu"
    final_norm = "norm"
    rotary = Rope()
    biases = Biases("attention_bias", False)
    mlp_biases = NO_BIASES
    key_heads_options = "num_key_value_heads"
    head_size_options = "head_dim"
    no_effect = "is_llama_config"


class Llama(_LlamaLike, types="llama"):
    mlp_biases = Biases("mlp_bias", False)


class Mistral(_LlamaLike, types="mistral"):
    biases = NO_BIASES
    window = Window(4096)


class Qwen2(_LlamaLike, types="qwen2"):
    biases = Biases(parts=families.INPUTS, others=False)
    window = Window(4096, "later")
    no_effect = "attention_bias"


class SmolLM3(Llama, types="smollm3"):
    rotary = Rope(base=2_000_000.0, skips_layers=True)
    window = Window(layers="no rotary")
    no_effect = ""


class Gemma(_LlamaLike, types="gemma"):
    norm = _LlamaLike.norm._replace(offset=1)
    activation = gelu_means = "gelu_tanh"
    no_effect = "hidden_activation"

    def choose_variant(self, stack: str | None) -> None:
        if self.count("use_bidirectional_attention"):
            self.model_refusal = f"{_UNCLEAR_MASK} (use_bidirectional_attention is true)"


class Qwen3(_LlamaLike, types="qwen3"):
    qk_norm = "head"
    window = Qwen2.window
    block_refusal = f"{QK_NORM}, which is read only for one layer (--scope normed)"


class Gemma2(_LlamaLike, types="gemma2"):
    norm = Gemma.norm
    norm_after = norm._replace(name="post_attention_layernorm")
    window = Window(4096, "most")
    scale_option = "query_pre_attn_scalar"
    block_refusal = _NORM_AFTER
    no_effect = "hidden_activation final_logit_softcapping sliding_window_size"

    def choose_variant(self, stack: str | None) -> None:
        self.known.add(_CAP)
        if self.config.options.get(_CAP, True) is not None:
            self.score_cap = self.config.number(_CAP, 50.0)
        self.require_causal()

    def require_causal(self) -> None:
        if self.count("use_bidirectional_attention"):
            raise CheckpointError(f"{_UNCLEAR_MASK} (use_bidirectional_attention is true)")


class Gemma3(Gemma2, types="gemma3_text"):
    """Its library reads the option of the cap, and applies none."""

    qk_norm = "head"
    rotary = Rope(base=1e6, local_base=1e4)
    window = Window(4096, "most", 6, "sliding_window_pattern")
    no_effect = f"{Gemma2.no_effect} {_CAP} _sliding_window_pattern"

    def choose_variant(self, stack: str | None) -> None:
        self.require_causal()


class Olmo2(_LlamaLike, types="olmo2"):
    qk_norm = "all"
    norm = None  # type: ignore[assignment]
    post_norm = True
    norm_after = PreNorm("post_attention_layernorm", "rms", 1e-5, "rms_norm_eps")


class GptOss(_LlamaLike, types="gpt_oss"):
    sinks = True
    norm = _LlamaLike.norm._replace(epsilon=1e-5)
    biases = Biases("attention_bias")
    rotary = Rope(base=150_000.0, default_scaling=tuple(_GPT_OSS_YARN.items()))
    window = Window(128, "most")
    block_refusal = "its blocks' experts are not read"
    no_effect = (
        "num_local_experts num_experts_per_tok experts_per_token swiglu_alpha swiglu_limit "
        "router_aux_loss_coef output_router_logits initial_context_length"
    )


class Olmo(_LlamaLike, types="olmo"):
    norm = PreNorm("input_layernorm", learned=False)


class Phi(_LlamaLike, types="phi"):
    layouts = code_bases.hf_layouts("q_proj k_proj v_proj dense")
    norm = GptNeoX.norm
    mlp = MLP("input_layernorm", "mlp.fc1", "mlp.fc2")
    activation = "gelu_new"
    parallel = True
    final_norm = "final_layernorm"
    rotary = Rope(share=0.5)
    biases = mlp_biases = Biases()


class Phi3(_LlamaLike, types="phi3"):
    layouts = code_bases.hf_layouts("qkv_proj o_proj", "Fk")
    norm = _LlamaLike.norm._replace(epsilon=1e-5)
    mlp = _LlamaLike.mlp._replace(up="mlp.gate_up_proj", gate="mlp.gate_up_proj")
    rotary = Rope(share=1.0, scalings=("default",))  # Its library takes "yarn" to mean "longrope".
    window = Window()
    biases = NO_BIASES
    no_effect = "full_attn_mod interpolate_factor lm_head_bias"


class Starcoder2(_LlamaLike, types="starcoder2"):
    norm = PreNorm("input_layernorm", option="norm_epsilon")
    mlp = MLP("post_attention_layernorm", "mlp.c_fc", "mlp.c_proj")
    activation = "gelu_tanh"
    window = Window()
    biases = mlp_biases = Biases("use_bias")
    no_effect = "mlp_type norm_type layer_norm_epsilon"


class StableLm(_LlamaLike, types="stablelm"):
    norm = GptNeoX.norm
    rotary = Rope(share=0.25)
    biases = Biases("use_qkv_bias", False, families.INPUTS, others=False)
    head_size_options = ""
    no_effect = "norm_eps rope_pct num_heads"

    def choose_variant(self, stack: str | None) -> None:
        self.parallel = self.switch("use_parallel_residual", False)
        if self.parallel:
            self.mlp = self.mlp._replace(norm=self.norm.name)
        if not self.switch("is_causal", True):
            self.model_refusal = f"{_UNCLEAR_MASK} (is_causal is false)"


# These were published with code of their own, which their configs still name in `auto_map`.
ONCE_REMOTE_CODE = ("falcon", "phi", "phi3", "stablelm")

# Patterns of the model types whose attention is known not to be plain, with the reason.
REFUSED = {
    r"^(qwen3_moe|olmo3|olmoe|gemma3|gemma3n(_text)?)$": f"{QK_NORM}, in a form that is not read",
    r"^(bloom|mpt)$": "it adds ALiBi to its scores, in a form that is not read",
}
