"""The config options that are known to have no effect on a black box.

Each list holds patterns, with spaces between, of which one must match an option's whole name.
"""

import re
from typing import Any


def _any_of(*lists: str) -> re.Pattern[str]:
    return re.compile("|".join(" ".join(lists).split()), re.IGNORECASE)


_RECORD_KEEPING = r"""
    _?name(_or_path)? _commit_hash \w*version transformers\.js_config transformers_weights
    (model|run|exp|experiment|project)_(name|id) _from_model_config unsloth_\w+ custom_pipelines
    author by license description comments? notes? tags? date created(_at)? finetuning_task
    \w*_(dir|path|file|url) wandb(_\w+)? logging eval_only
    (log|logging|eval|save|checkpoint|ckpt)_(every|interval|freq|frequency|steps|iters|level)
"""
_RUNNING = r"""
    (torch_|param_|compute_|weight_)?dtype use_b?float16 fp16 bf16 (mixed_)?precision devices?
    use_cache cache_implementation return_dict _?output_(attentions|hidden_states|past|scores)
    torchscript tf_legacy_loss chunk_size_feed_forward pretraining_tp gradient_checkpointing
    _attn_implementation_autoset _?flash_attn(_2_enabled)? (use_)?flash_attention(_2)?
    reorder_and_upcast_attn attention_softmax_in_fp32 compile remat backend
"""
_TRAINING = r"""
    \w*(dropout|pdrop|layerdrop)(_prob|_rate|_p)? \w*drop(_path)?_rate initializer_(range|factor)
    init_(std|from) \w+_(initializer|regularizer|constraint) trainable \w*seed
    (\w+_)?(lr|learning_rate)(_\w+)? weight_decay momentum (adam_)?beta_?[12] adam_\w+ betas
    optimi[sz]er scheduler? grad(ient)?_\w+ max_grad_norm label_smoothing loss(_type)? ema_decay
    ((num|n|max|total|train|training|decay)_)*(epochs?|steps?|iters) iter_num
    (\w+_)?batch_size warmup\w* (num_)?workers data(set)?(_name)?
    always_save_checkpoint apply_spec_augment mask_(time|feature|channel)_\w+ shuffle
"""
_GENERATING = r"""
    (max|min)_(length|new_tokens) do_sample early_stopping num_beams num_beam_groups
    (diversity|length|repetition|exponential_decay_length)_penalty (encoder_)?no_repeat_ngram_size
    top_p typical_p bad_words_ids num_return_sequences return_dict_in_generate
    remove_invalid_values (begin_)?suppress_tokens forced_decoder_ids task_specific_params prefix
    force_bos_token_to_be_generated
"""
_INPUTS_AND_OUTPUTS = r"""
    \w*token_ids? \w*vocab_size tokenizer(_class)? tie_(word_embeddings|weights_?|encoder_decoder)
    max_(position_embeddings|source_positions|target_positions|seq(uence)?_len(gth)?|len)
    n_(positions|ctx) block_size seq(uence)?_len(gth)? context_length model_max_length
    (image|img|patch)_size num_channels in_chans num_mel_bins scale_embedding
    id2label label2id _?num_(labels|classes) problem_type pooler_\w+ summary_\w+
    classifier_proj_size is_encoder_decoder is_decoder cross_attention_hidden_size
    sbert_ce_default_activation_function sentence_transformers
"""
_SHOWN_BY_ARRAYS = r"""
    intermediate_size n_inner d_ff (\w+_)?ffn_(dim|hidden_size) (mlp|ff)_(dim|ratio)
"""

EVERYWHERE = _any_of(
    _RECORD_KEEPING, _RUNNING, _TRAINING, _GENERATING, _INPUTS_AND_OUTPUTS, _SHOWN_BY_ARRAYS
)

ACTIVATIONS = ("hidden_act", "activation_function", "activation", "act_layer", "hidden_activation")
EPSILONS = (
    "layer_norm_eps",
    "layer_norm_epsilon",
    "rms_norm_eps",
    "norm_eps",
    "norm_epsilon",
    "normalization_layer_epsilon",
    "ln_eps",
)
"""In a config with no model type, these give the activation and the norm's ε."""

WITH_A_MODEL_TYPE = _any_of("temperature top_k hidden_act activation_function")
"""In `transformers` the first two are for sampling, and a model reads only its own activation.

In a config of unknown origin they might mean anything.
"""

WITHOUT_A_MODEL_TYPE = _any_of(
    r"""
    hidden_(size|dim) n_embe?d d_model (model_|embed_|emb_|embedding_)?dim width embedding_size
    (qkv_|out_)?features (key|value)_(dim|size) output_shape d_kv d_head head_size
    (num|n)_(kv|key_value|query)_heads (num|n)_(hidden_|encoder_|decoder_)?(layers?|blocks) depth
    (en|de)coder_layers (is_)?causal add_cross_attention projection_dim encoder_stride
    """
)
"""Sizes that the arrays show, and masks that hide nothing from the last token."""

BEYOND_ATTENTION = _any_of(
    r"""
    (do_layer_norm|normalize)_before norm_first (pre|post)_?(layer_?)?norm do_stable_layer_norm
    norm_(type|layer) rms_scaling layer_norm_elementwise_affine (add|_remove)_final_layer_norm
    use_parallel_residual parallel_attn mlp_(bias|type|activations) use_swiglu_ffn
    feed_forward_proj dense_act_fn is_gated_act layerscale_value add_bias_logits
    (normalize|layernorm)_embedding static_position_embeddings extra_pos_embeddings
    use_learned_position_embeddings word_embed_proj_dim sinusoidal_pos_embds
    conv_(dim|stride|kernel|bias) feat_(extract|proj)_\w+ num_(conv_pos|feat_extract)_\w+
    """
)
"""In a config with no model type, these leave the attention alone. They stop any larger scope."""

NEUTRAL: dict[str, tuple[Any, ...]] = {
    "position_embedding_type": ("absolute", None),
    "scale_attn_weights": (True,),
    "scale_attention_softmax_in_fp32": (True, False),
    "scale_attn_by_inverse_layer_idx": (False,),
    "rotary_scaling_factor": (1,),
    "apply_residual_connection_post_layernorm": (False,),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "rms_scaling": (False,),
    "attention_axes": (None, 1, [1], [-2]),
    "pruned_heads": ({}, None),
    "per_layer_config": ({}, None),
    **dict.fromkeys(
        ("attn_implementation", "_attn_implementation"),
        (None, "eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3"),
    ),
}
"""Options that have no effect while they have one of these values."""
