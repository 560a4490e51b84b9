"""What the config of a `transformers` model says of its inputs, and what it gives to a layer.

A layer does not make its own rotary positions or its mask. Its model hands them in, so for a layer
alone they are made here. An argument that is not known stops the wrapping, since a layer that goes
without it may run and compute something else.
"""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

_TOKEN_NAMES = ("hidden_states", "hidden_state", "x")
_SUPPLIED = ("attention_mask", "position_ids", "cache_position", "position_embeddings")
_WITHOUT_EFFECT = (
    *("cache", "past_key_value", "past_key_values", "layer_past", "use_cache"),
    *("output_attentions", "output_hidden_states", "output_router_logits", "return_dict"),
    *("head_mask", "layer_head_mask", "cross_attn_layer_head_mask"),
    *("encoder_hidden_states", "encoder_attention_mask", "key_value_states"),
    *("encoder_decoder_position_bias", "mask"),
)
"""Caches, further outputs, padding and cross-attention, which one whole sequence goes without."""

_LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_ADVICE = (
    "Pass the whole model to extract_heads, or wrap the layer in a module whose forward(X) gives "
    "it the arguments that its model does"
)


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
        padding = getattr(part, "padding_idx", None)
        if name.endswith("position_embeddings") and padding is not None:
            # RoBERTa and its kin number their positions from just after the padding's.
            longest = min(longest, len(part.weight) - padding - 1)
    for wrapper in module.modules():
        if hasattr(type(wrapper), "active_peft_config"):  # A learned prompt takes up positions.
            return longest - (getattr(wrapper.active_peft_config, "num_virtual_tokens", 0) or 0)
    return longest


def allow_batches(model: Any) -> None:
    """Gives a classifier the pad token without which it refuses a batch. Change only a copy.

    Embeddings are never taken for padding, so the last position is read either way.
    """
    is_classifier = any(
        "ForSequenceClassification" in kind.__name__ for kind in type(model).__mro__
    )
    config = _config(model)
    if is_classifier and getattr(config, "pad_token_id", 0) is None:
        config.pad_token_id = 0


def allow_float64(model: Any) -> None:
    """Runs any experts one by one, since their fused kernel has no float64. Change only a copy."""
    for part in model.modules():
        config = vars(part).get("config")
        if getattr(config, "_experts_implementation", None) is not None:
            setattr(config, "_experts_implementation", "eager")  # noqa: B010


def is_layer(module: Any, named: Mapping[str, inspect.Parameter]) -> bool:
    """Whether this is a part of a `transformers` model that takes hidden states."""
    return _source(module) is not None and next(iter(named), None) in _TOKEN_NAMES


def layer_arguments(
    layer: Any, named: Mapping[str, inspect.Parameter]
) -> Callable[[Any], dict[str, Any]]:
    """Returns a function from tokens [batch, length, width] to the layer's other arguments."""
    import torch

    others = list(named)[1:]
    for name in others:
        if name not in (*_SUPPLIED, *_WITHOUT_EFFECT) and not _is_unused(layer, name):
            raise _refusal(layer, f"takes `{name}` from its model, and that cannot be made here")
    if getattr(_config(layer), "alibi", False):  # Falcon's may come as a part of the mask.
        raise _refusal(layer, "takes `alibi` from its model, and that cannot be made here")
    blanks = {name: None for name in others if named[name].default is named[name].empty}
    kind = _attention_kind(layer) if "attention_mask" in named else None
    window = _window(layer, kind)
    rotary = _rotary(layer, kind) if "position_embeddings" in named else None
    # Flash attention takes no matrix for a mask. It is causal, and gets its window, by itself.
    is_flash = "flash" in str(getattr(_config(layer), "_attn_implementation", ""))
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
        return blanks | {name: value for name, value in made.items() if name in named}

    return arguments


def _source(module: Any) -> Any:
    """Returns the Python module of the `transformers` model to which this part belongs, or None."""
    for kind in type(module).__mro__:
        if kind.__module__.startswith(("transformers.models.", "transformers_modules.")):
            return sys.modules[kind.__module__]
    return None


def _config(module: Any) -> Any:
    """Returns the config for text. A layer may have it only in its attention."""
    config: Any = _inner(module, "config") if _source(module) else getattr(module, "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else config


def _inner(layer: Any, name: str, default: Any = None) -> Any:
    """Returns an attribute of the first part of a layer that has it."""
    return next((vars(part)[name] for part in layer.modules() if name in vars(part)), default)


def _is_unused(layer: Any, name: str) -> bool:
    """Whether the model leaves this argument at None for this layer."""
    if name == "alibi":
        return getattr(_config(layer), "alibi", True) is False
    return name == "position_bias" and bool(_inner(layer, "has_relative_attention_bias"))


def _is_causal(layer: Any) -> bool:
    by_model = "create_causal_mask" in vars(_source(layer))
    return bool(_inner(layer, "is_causal", by_model) and getattr(_config(layer), "is_causal", True))


def _attention_kind(layer: Any) -> str | None:
    """Returns this layer's entry in the config's `layer_types`, if there is one."""
    kinds = getattr(_config(layer), "layer_types", None)
    if not kinds:
        return None
    index = _inner(layer, "layer_idx")
    if index is None and len(set(kinds)) > 1:
        raise _refusal(layer, "does not say which of the config's `layer_types` it has")
    kind = kinds[index or 0]
    if kind not in ("full_attention", "sliding_attention"):
        raise _refusal(
            layer, f"gets a mask for {kind} from its model, and that cannot be made here"
        )
    return str(kind)


def _window(layer: Any, kind: str | None) -> int | None:
    """Returns how many tokens a position sees, if the model's mask limits that."""
    if len({vars(part).get("layer_idx") for part in layer.modules()} - {None}) > 1:
        return None  # A stack of layers makes its own masks.
    code = _text(_source(layer))
    if kind == "full_attention" and "sliding_attention" in code:
        return None
    if kind == "sliding_attention" and not _is_causal(layer):
        raise _refusal(
            layer, "gets a two-sided window from its model, and that cannot be made here"
        )
    # A config may carry a `sliding_window` that its model never reads.
    if kind != "sliding_attention" and "config.sliding_window" not in code:
        return None
    return getattr(_config(layer), "sliding_window", None)


def _text(source: Any) -> str:
    """Returns a model's code, which alone shows whether it acts on a key of its config."""
    try:
        return inspect.getsource(source)
    except OSError:
        return ""


def _rotary(layer: Any, kind: str | None) -> Callable[[Any, Any], Any] | None:
    """Builds the model's own rotary embedding from the config."""
    config = _config(layer)
    if getattr(config, "position_embedding_type", "rope") not in ("rope", "rotary"):
        return None
    names = [name for name in vars(_source(layer)) if name.endswith("RotaryEmbedding")]
    is_conditional = "position_embeddings if " in _text(_source(layer))  # For some layers only.
    if len(names) != 1 or config is None or is_conditional:
        raise _refusal(layer, "takes `position_embeddings`, and how to make them is not clear")
    embedding = getattr(_source(layer), names[0])(config=config)
    by_kind = "layer_type" in inspect.signature(embedding.forward).parameters
    options = {"layer_type": kind} if by_kind else {}
    return lambda X, positions: embedding.to(X.device)(X, positions, **options)


def _refusal(layer: Any, reason: str) -> ValueError:
    return ValueError(f"{type(layer).__name__} {reason}. {_ADVICE}")
