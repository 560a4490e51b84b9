"""What the config of a `transformers` model says of its inputs, and what it gives to a layer.

A layer does not make its own rotary positions or its mask. Its model hands them in, so for a layer
alone they are made here. An argument that is not known stops the wrapping, since a layer that goes
without it may run and compute something else.
"""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

# What a layer may call its first argument, and the other arguments that are made here.
_TOKEN_NAMES = ("hidden_states", "hidden_state", "x")
_SUPPLIED = ("attention_mask", "position_ids", "cache_position", "position_embeddings")
# Caches, further outputs, padding and cross-attention, which one whole sequence goes without.
_WITHOUT_EFFECT = (
    *("cache", "past_key_value", "past_key_values", "layer_past", "use_cache"),
    *("output_attentions", "output_hidden_states", "output_router_logits", "return_dict"),
    *("mask", "head_mask", "layer_head_mask", "cross_attn_layer_head_mask", "key_value_states"),
    *("encoder_hidden_states", "encoder_attention_mask", "encoder_decoder_position_bias"),
)
# The options in which a config may give the longest sequence.
_LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


def token_width(model: Any) -> int | None:
    """Returns the width of the embeddings, which in OPT or ALBERT is not that of the layers."""
    try:
        return int(model.get_input_embeddings().embedding_dim)
    except (AttributeError, NotImplementedError):
        return getattr(_config(model), "hidden_size", None)


def longest_sequence(module: Any, model: Any) -> int | None:
    """Returns the most tokens that `model` takes when it is called through its wrapper `module`."""
    limits = [getattr(_config(model), key, None) for key in _LENGTH_KEYS]
    longest = next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)
    if longest is None:
        return None
    for name, part in model.named_modules():
        # RoBERTa and its kin number their positions from just after the padding's.
        if name.endswith("position_embeddings") and getattr(part, "padding_idx", None) is not None:
            longest = min(longest, len(part.weight) - part.padding_idx - 1)
    for wrapper in module.modules():
        if hasattr(type(wrapper), "active_peft_config"):  # A learned prompt takes up positions.
            return longest - (getattr(wrapper.active_peft_config, "num_virtual_tokens", 0) or 0)
    return longest


def adjust_copy(copy: Any, dtype: str) -> None:
    """Changes the options that keep a copy from running in batches or in `dtype`."""
    for part in copy.modules():
        # A classifier refuses a batch without a pad token. Embeddings are never taken for padding.
        is_classifier = any("ForSequenceClassification" in c.__name__ for c in type(part).__mro__)
        if is_classifier and getattr(_config(part), "pad_token_id", 0) is None:
            _config(part).pad_token_id = 0
        config: Any = vars(part).get("config")
        if dtype == "float64" and getattr(config, "_experts_implementation", None):
            config._experts_implementation = "eager"  # Their fused kernel has no float64.


def is_layer(module: Any, named: Mapping[str, bool]) -> bool:
    """Whether this is a part of a `transformers` model that takes hidden states."""
    return _source(module) is not None and next(iter(named), None) in _TOKEN_NAMES


def layer_arguments(layer: Any, named: Mapping[str, bool]) -> Callable[[Any], dict[str, Any]]:
    """Returns a function from tokens [batch, length, width] to the layer's other arguments.

    Args:
        named: The layer's arguments, each with whether it is required.
    """
    import torch

    config = _config(layer)
    others = list(named)[1:]
    # A model leaves these at None if it has no ALiBi, or if the layer makes its own bias.
    unused = ["alibi"] if getattr(config, "alibi", True) is False else []
    unused += ["position_bias"] if _attribute(layer, "has_relative_attention_bias") else []
    unknown = [name for name in others if name not in (*_SUPPLIED, *_WITHOUT_EFFECT, *unused)]
    unknown += ["alibi"] if getattr(config, "alibi", False) else []  # It may come within the mask.
    if unknown:
        raise _refusal(layer, f"`{unknown[0]}`")
    kind = _attention_kind(layer) if "attention_mask" in named else None
    window = _window(layer, kind)
    rotary = _rotary(layer, kind) if "position_embeddings" in named else None
    # Flash attention takes no matrix for a mask. It is causal, and gets its window, by itself.
    is_flash = "flash" in str(getattr(config, "_attn_implementation", ""))
    is_masked = _is_causal(layer) and not is_flash

    def arguments(X: Any) -> dict[str, Any]:
        positions = torch.arange(X.shape[1], device=X.device)
        made = {"position_ids": positions[None], "cache_position": positions}
        if rotary is not None:
            made["position_embeddings"] = rotary(X, positions[None])
        if is_masked:
            distance = positions[:, None] - positions
            hidden = (distance < 0) | (distance >= (window or len(positions)))
            mask = X.new_zeros(hidden.shape).masked_fill(hidden, torch.finfo(X.dtype).min)
            made["attention_mask"] = mask.expand(len(X), 1, -1, -1)
        return {name: made.get(name) for name in others if name in made or named[name]}

    return arguments


def _is_causal(layer: Any) -> bool:
    by_model = "create_causal_mask" in vars(_source(layer))
    return _attribute(layer, "is_causal", by_model) and getattr(_config(layer), "is_causal", True)


def _attention_kind(layer: Any) -> str | None:
    """Returns this layer's entry in the config's `layer_types`, if there is one."""
    kinds = getattr(_config(layer), "layer_types", None) or [None]
    index = _attribute(layer, "layer_idx") if kinds[0] else None
    if index is None and len(set(kinds)) > 1:
        raise _refusal(layer, "its entry in the config's `layer_types`")
    kind = kinds[index or 0]
    if kind not in (None, "full_attention", "sliding_attention"):
        raise _refusal(layer, f"a mask for {kind}")
    return kind


def _window(layer: Any, kind: str | None) -> int | None:
    """Returns how many tokens a position sees, if the model's mask limits that."""
    if len({vars(part).get("layer_idx") for part in layer.modules()} - {None}) > 1:
        return None  # A stack of layers makes its own masks.
    if kind == "sliding_attention" and not _is_causal(layer):
        raise _refusal(layer, "a two-sided window")
    # A config may carry a `sliding_window` or `layer_types` that its model never reads.
    code = _code(layer)
    is_exempt = kind == "full_attention" and "sliding_attention" in code
    slides = kind == "sliding_attention" or ("config.sliding_window" in code and not is_exempt)
    return getattr(_config(layer), "sliding_window", None) if slides else None


def _rotary(layer: Any, kind: str | None) -> Callable[[Any, Any], Any] | None:
    """Builds the model's own rotary embedding from the config."""
    config = _config(layer)
    if getattr(config, "position_embedding_type", "rope") not in ("rope", "rotary"):
        return None
    names = [name for name in vars(_source(layer)) if name.endswith("RotaryEmbedding")]
    is_for_some_layers = "position_embeddings if " in _code(layer)
    if len(names) != 1 or config is None or is_for_some_layers:
        raise _refusal(layer, "`position_embeddings`")
    embedding = getattr(_source(layer), names[0])(config=config)
    by_kind = "layer_type" in inspect.signature(embedding.forward).parameters
    options = {"layer_type": kind} if by_kind else {}
    return lambda X, positions: embedding.to(X.device)(X, positions, **options)


def _source(module: Any) -> Any:
    """Returns the Python module of the `transformers` model to which this part belongs, or None."""
    names = (kind.__module__ for kind in type(module).__mro__)
    packages = ("transformers.models.", "transformers_modules.")
    return next((sys.modules[name] for name in names if name.startswith(packages)), None)


def _code(layer: Any) -> str:
    """Returns the code of a layer's model, which alone shows whether it acts on an option."""
    try:
        return inspect.getsource(_source(layer))
    except OSError:
        return ""


def _config(module: Any) -> Any:
    """Returns the config for text. A layer may have it only in its attention."""
    config: Any = getattr(module, "config", None)
    config = _attribute(module, "config") if _source(module) else config
    return config.get_text_config() if hasattr(config, "get_text_config") else config


def _attribute(layer: Any, name: str, default: Any = None) -> Any:
    """Returns an attribute of the first part of a layer that has it."""
    return next((vars(part)[name] for part in layer.modules() if name in vars(part)), default)


def _refusal(layer: Any, needed: str) -> ValueError:
    return ValueError(
        f"{type(layer).__name__} needs {needed} from its model, and that cannot be made here. Pass "
        "the whole model to extract_heads, or wrap the layer in a module whose forward(X) gives it "
        "the arguments that its model does"
    )
