"""The allow-list of config options: each is read, or has no effect, or stops the reading."""

import re
from collections.abc import Iterator, Mapping, Set
from typing import Any, NamedTuple, TypeAlias

from jax_extract.checkpoints.files.assumptions import Assumptions
from jax_extract.checkpoints.layouts import no_effect
from jax_extract.checkpoints.layouts.config_file import shown

Option: TypeAlias = tuple[str, Any]
"""A name and its value."""

QK_NORM = "it normalises queries and keys"
CAPPED = "its scores are capped by tanh"
ONLY_IF_DECLARED = (
    "which is read only for a known model type; wrap any other with Oracle.from_flax or from_torch"
)

# The usual names under which a config with no model type is read, at any depth.
HEAD_COUNTS = "n_heads n_head num_heads encoder_attention_heads num_attention_heads"
BIAS_SWITCHES = "bias use_bias attention_bias qkv_bias use_qkv_bias enable_bias"
ACTIVATIONS = "hidden_act activation_function activation act_layer hidden_activation"
EPSILONS = (
    "layer_norm_eps layer_norm_epsilon rms_norm_eps norm_eps norm_epsilon ln_eps "
    "normalization_layer_epsilon"
)


class Feature(NamedTuple):
    """Something that changes attention, known by a pattern in the names of its options.

    It gives a refusal its true reason, and lets through an option that turns it off.

    Attributes:
        assumption: The key of `--assume` that stands in for such an option.
        off: The values with which the option does nothing.
    """

    pattern: str
    reason: str
    assumption: str = ""
    off: tuple[Any, ...] = (None, False, {}, [])


_ROPE_CHANGES = r"rope_(scaling|parameters|type|interleave|factor|pct)|rotary_(pct|dim)"
_SCALE = r"scal.*(att(n|ention)|qk|query)|(att(n|ention)|qk|query|softmax).*(scal|multipl|temper)"
_FEATURES = (
    Feature(r"quantiz|^compression_config$", "its weights are quantised; dequantise them first"),
    Feature(r"qk_?(layer_?)?(norm|ln)|normalize_qk", f"{QK_NORM}, {ONLY_IF_DECLARED}"),
    Feature(r"^(?!final).*soft_?cap|(attn|attention).*cap", f"{CAPPED}, {ONLY_IF_DECLARED}"),
    Feature(r"^clip_qkv$", "it clips its queries, keys and values", off=(None,)),
    Feature(r"alibi", "it adds ALiBi to its scores"),
    Feature(r"sink", "its softmax has a sink beside the tokens"),
    Feature(r"^use_gate$", "it gates its heads"),
    Feature(r"^pruned_heads$", "it has pruned heads, which are read only with a model_type"),
    Feature(r"^auto_map$", "it is run by code of its own"),
    Feature(r"sparse_att|chunk.*attention|attention.*chunk", "it attends to only some tokens"),
    Feature(r"^position_embedding_type$", "its scores depend on rotary or relative positions"),
    Feature(r"relative_(attention|pos)", "it adds a relative position bias to its scores"),
    Feature(rf"{_ROPE_CHANGES}|partial_rotary|mrope", "it changes rotary positions"),
    Feature(r"(?<![a-z])rope|rotary", "it has rotary positions", "rotary"),
    Feature(r"window", "it has a sliding window", "window"),
    Feature(_SCALE, "it scales its scores in its own way", "scale", off=(None,)),
)


def feature_of(name: str) -> Feature | None:
    """Returns the first feature whose pattern is in an option's name."""
    return next((each for each in _FEATURES if re.search(each.pattern, name.lower())), None)


def unread_with_type(options: Mapping[str, Any], known: Set[str]) -> list[Option]:
    """Returns the options that stop the reading of a declared model, which has the `known` ones."""
    return [
        (name, value)
        for name, value in options.items()
        if name not in known
        and not no_effect.WITH_A_MODEL_TYPE.fullmatch(name)
        and not _has_no_effect(name, value, has_window="sliding_window" in known)
    ]


def unread_without_type(options: Mapping[str, Any], assume: Assumptions) -> list[Option]:
    """Returns the options, at any depth, that stop the reading if no model is declared."""
    read = f"{HEAD_COUNTS} {BIAS_SWITCHES} {ACTIVATIONS} {EPSILONS}".split()
    return [
        (name, value)
        for name, value in _effective(options)
        if name not in (*read, "head_dim", "decoder_attention_heads")
        and not no_effect.WITHOUT_A_MODEL_TYPE.fullmatch(name)
        and not no_effect.ON_ATTENTION.fullmatch(name)
        and not _is_assumed(name, value, assume)
    ]


def beyond_attention(options: Mapping[str, Any]) -> list[Option]:
    """Returns the options of such a config that bear only on the norms and the MLP."""
    return [each for each in _effective(options) if no_effect.ON_ATTENTION.fullmatch(each[0])]


def option_refusal(unread: list[Option], can_assume: bool = False) -> str | None:
    """Returns why these options stop the reading, starting with one whose meaning is known.

    Args:
        can_assume: Whether the user may state the scale, the rotary positions and the window,
            since no declared model fixes them.
    """
    if not unread:
        return None
    name, value = min(unread, key=lambda option: feature_of(option[0]) is None)
    names = dict.fromkeys([name, *dict(unread)])
    subject = "that has" if len(names) == 1 else "these options have"
    advice = f"{subject} no effect, give --assume ignore={','.join(names)}"
    setting = f"its config sets {name} to {shown(value)}"
    feature = feature_of(name)
    if feature is None:
        return f"{setting}, which is not read for such a layer; if {advice}"
    if not feature.assumption:
        return f"{setting}: {feature.reason}. If {advice}"
    if can_assume:
        return f"{setting}: {feature.reason}. Give --assume {feature.assumption}=…; or if {advice}"
    return f"{setting}, which its own library does not read; if {advice}"


def _has_no_effect(name: str, value: Any, has_window: bool = False) -> bool:
    if name in no_effect.WITH_VALUES:
        return value in no_effect.WITH_VALUES[name]
    if name == "layer_types" and not has_window:
        is_full = isinstance(value, list) and all(each == "full_attention" for each in value)
        return value is None or is_full
    if name in ("max_window_layers", "relative_attention_num_buckets"):
        return True  # Each means nothing without another option or an array, which is judged.
    feature = feature_of(name)
    return value in feature.off if feature else bool(no_effect.EVERYWHERE.fullmatch(name))


def _is_assumed(name: str, value: Any, assume: Assumptions) -> bool:
    """Whether the user has stated what an option is about."""
    if name == "rope_parameters" and isinstance(value, dict):
        rest = {key: each for key, each in value.items() if key != "rope_theta"}
        return assume.rotary is not None and rest in ({}, {"rope_type": "default"})
    feature = feature_of(name)
    return bool(feature and feature.assumption in assume.given)


def _effective(options: Mapping[str, Any]) -> Iterator[Option]:
    """Yields the options that may have an effect. One that holds others is judged by those."""
    for name, value in options.items():
        if _has_no_effect(name, value):
            continue
        inner = value if isinstance(value, list) and value else [value]
        if feature_of(name) or not all(isinstance(each, dict) for each in inner):
            yield name, value
        else:
            yield from (option for each in inner for option in _effective(each))
