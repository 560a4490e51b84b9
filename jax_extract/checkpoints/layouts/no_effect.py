"""The config options that are known to have no effect on a black box.

Each list holds patterns, with spaces between, of which one must match an option's whole name.
"""

import re
from typing import Any


def _any_of(*lines: str) -> re.Pattern[str]:
    return re.compile("|".join(" ".join(lines).split()), re.IGNORECASE)


EVERYWHERE = _any_of(
    # Keeping records.
    r"_?name(_or_path)? _commit_hash \w*version transformers\.js_config transformers_weights",
    r"(model|run|exp|experiment|project)_(name|id) _from_model_config unsloth_\w+ custom_pipelines",
    r"author by license description comments? notes? tags? date created(_at)? finetuning_task",
    r"\w*_(dir|path|file|url) wandb(_\w+)? logging eval_only",
    r"(log|logging|eval|save|checkpoint|ckpt)_(every|interval|freq|frequency|steps|iters|level)",
    # Running.
    r"(torch_|param_|compute_|weight_)?dtype use_b?float16 fp16 bf16 (mixed_)?precision devices?",
    r"use_cache cache_implementation return_dict _?output_(attentions|hidden_states|past|scores)",
    r"torchscript tf_legacy_loss chunk_size_feed_forward pretraining_tp gradient_checkpointing",
    r"_attn_implementation_autoset _?flash_attn(_2_enabled)? (use_)?flash_attention(_2)?",
    r"reorder_and_upcast_attn attention_softmax_in_fp32 compile remat backend",
    # Training.
    r"\w*(dropout|pdrop|layerdrop)(_prob|_rate|_p)? \w*drop(_path)?_rate shuffle",
    r"initializer_(range|factor) init_(std|from) \w+_(initializer|regularizer|constraint) \w*seed",
    r"(\w+_)?(lr|learning_rate)(_\w+)? weight_decay momentum (adam_)?beta_?[12] adam_\w+ betas",
    r"optimi[sz]er scheduler? grad(ient)?_\w+ max_grad_norm label_smoothing loss(_type)? ema_decay",
    r"((num|n|max|total|train|training|decay)_)*(epochs?|steps?|iters) iter_num trainable",
    r"(\w+_)?batch_size warmup\w* (num_)?workers data(set)?(_name)?",
    r"always_save_checkpoint apply_spec_augment mask_(time|feature|channel)_\w+",
    # Generating text.
    r"(max|min)_(length|new_tokens) do_sample early_stopping num_beams num_beam_groups prefix",
    r"(diversity|length|repetition|exponential_decay_length)_penalty",
    r"top_p typical_p bad_words_ids num_return_sequences (encoder_)?no_repeat_ngram_size",
    r"remove_invalid_values (begin_)?suppress_tokens forced_decoder_ids task_specific_params",
    r"return_dict_in_generate force_bos_token_to_be_generated",
    # What comes before the embeddings or after the last hidden state.
    r"\w*token_ids? \w*vocab_size tie_(word_embeddings|weights_?|encoder_decoder)",
    r"max_(position_embeddings|source_positions|target_positions|seq(uence)?_len(gth)?|len)",
    r"n_(positions|ctx) block_size seq(uence)?_len(gth)? context_length model_max_length",
    r"(image|img|patch)_size num_channels in_chans num_mel_bins scale_embedding",
    r"id2label label2id _?num_(labels|classes) problem_type pooler_\w+ summary_\w+",
    r"classifier_proj_size is_encoder_decoder is_decoder cross_attention_hidden_size",
    r"sbert_ce_default_activation_function sentence_transformers tokenizer(_class)?",
    # The MLP's size, which its arrays show.
    r"intermediate_size n_inner d_ff (\w+_)?ffn_(dim|hidden_size) (mlp|ff)_(dim|ratio)",
)

# In `transformers` the first two are for sampling, and a model reads only its own activation. In a
# config of unknown origin they might mean anything.
WITH_A_MODEL_TYPE = _any_of("temperature top_k hidden_act activation_function")

# Sizes that the arrays show, and masks that hide nothing from the last token.
WITHOUT_A_MODEL_TYPE = _any_of(
    r"hidden_(size|dim) n_embe?d d_model (model_|embed_|emb_|embedding_)?dim width embedding_size",
    r"(qkv_|out_)?features (key|value)_(dim|size) output_shape d_kv d_head head_size depth",
    r"(num|n)_(kv|key_value|query)_heads (num|n)_(hidden_|encoder_|decoder_)?(layers?|blocks)",
    r"(en|de)coder_layers (is_)?causal add_cross_attention projection_dim encoder_stride",
)

# In a config with no model type, these leave the attention alone. They stop any larger scope.
ON_ATTENTION = _any_of(
    r"(do_layer_norm|normalize)_before norm_first (pre|post)_?(layer_?)?norm do_stable_layer_norm",
    r"norm_(type|layer) rms_scaling layer_norm_elementwise_affine (add|_remove)_final_layer_norm",
    r"use_parallel_residual parallel_attn mlp_(bias|type|activations) use_swiglu_ffn",
    r"feed_forward_proj dense_act_fn is_gated_act layerscale_value add_bias_logits",
    r"(normalize|layernorm)_embedding static_position_embeddings extra_pos_embeddings",
    r"use_learned_position_embeddings word_embed_proj_dim sinusoidal_pos_embds",
    r"conv_(dim|stride|kernel|bias) feat_(extract|proj)_\w+ num_(conv_pos|feat_extract)_\w+",
)

_KERNELS = (None, "eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3")

# These have no effect while they have one of the listed values.
WITH_VALUES: dict[str, tuple[Any, ...]] = {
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
    "attn_implementation": _KERNELS,
    "_attn_implementation": _KERNELS,
}
