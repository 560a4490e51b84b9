"""The allow-list of config options: each is read, or has no effect, or stops the reading."""

import re
from collections.abc import Iterator, Mapping, Set
from typing import Any, NamedTuple

from jax_extract.checkpoints.files.assumptions import Assumptions
from jax_extract.checkpoints.layouts import harmless
from jax_extract.checkpoints.layouts.biases import BIAS_SWITCHES
from jax_extract.checkpoints.layouts.config_values import shown
from jax_extract.checkpoints.layouts.families import Family
from jax_extract.checkpoints.layouts.model_types import CAPPED, QK_NORM
from jax_extract.checkpoints.layouts.rotary import rotary_options
from jax_extract.checkpoints.layouts.shapes import HEAD_COUNTS
from jax_extract.checkpoints.layouts.windows import window_options

Option = tuple[str, Any]


class Feature(NamedTuple):
    """Something that changes attention, known by the names of its options.

    It gives a refusal its true reason, and lets through an option that turns it off.

    Attributes:
        assumption: The key of `--assume` that stands in for such an option.
        off: The values with which the option does nothing.
    """

    names: str
    reason: str
    assumption: str = ""
    off: tuple[Any, ...] = (None, False, {}, [])


_FEATURES = (
    Feature(r"quantiz|^compression_config$", "its weights are quantised; dequantise them first"),
    Feature(r"qk_?(layer_?)?(norm|ln)|normalize_qk", QK_NORM),
    Feature(r"^(?!final).*soft_?cap|(attn|attention).*cap", CAPPED),
    Feature(r"^clip_qkv$", "it clips its queries, keys and values", off=(None,)),
    Feature(r"alibi", "it adds ALiBi to its scores"),
    Feature(r"sink", "its softmax has a sink beside the tokens"),
    Feature(r"^use_gate$", "it gates its heads"),
    Feature(r"^pruned_heads$", "it has pruned heads, which are read only with a model_type"),
    Feature(r"^auto_map$", "it is run by code of its own"),
    Feature(r"sparse_att|chunk.*attention|attention.*chunk", "it attends to only some tokens"),
    Feature(r"^position_embedding_type$", "its scores depend on rotary or relative positions"),
    Feature(r"relative_(attention|pos)", "it adds a relative position bias to its scores"),
    Feature(
        r"rope_(scaling|parameters|type|interleave|factor|pct)|rotary_(pct|dim)|partial_rotary|mrope",
        "it changes rotary positions",
    ),
    Feature(r"(?<![a-z])rope|rotary", "it has rotary positions", "rotary"),
    Feature(r"window", "it has a sliding window", "window"),
    Feature(
        r"scal.*(attn|attention|qk|query)|(attn|attention|qk|query|softmax).*(scal|multipl|temper)",
        "it scales its scores in its own way",
        "scale",
        off=(None,),
    ),
)


def options_of(family: Family) -> set[str]:
    """Return the options that a declared family reads, or lists as having no effect."""
    names = {"model_type", "architecture", "architectures", "is_causal", "pruned_heads"}
    names |= {family.biases.option, *family.switches, *family.no_effect.split()}
    for sizes in (family.sizes, family.decoder_sizes or ()):
        names.update(*sizes)
    if family.norm:
        names.add(family.norm.option)
    if family.block:
        names |= {family.block.activation[0], family.block.biases.option}
    if family.rotary:
        names |= rotary_options(family.rotary)
    if family.window:
        names |= window_options(family.window)
    if family.table:
        names |= {"relative_attention_num_buckets", "relative_attention_max_distance"}
    return names - {""}


def unread_by_family(options: Mapping[str, Any], read: Set[str]) -> list[Option]:
    """Return the options of a declared model that are neither `read` nor without effect."""
    return [
        (name, value)
        for name, value in options.items()
        if name not in read
        and not harmless.WITH_A_MODEL_TYPE.fullmatch(name)
        and not _has_no_effect(name, value, has_window="sliding_window" in read)
    ]


def unread_without_family(options: Mapping[str, Any], assume: Assumptions) -> list[Option]:
    """Return the same for a config that declares no model. Its sections may be nested."""
    read = {*HEAD_COUNTS, *BIAS_SWITCHES, *harmless.ACTIVATIONS, *harmless.EPSILONS}
    read |= {"head_dim", "decoder_attention_heads"}
    return [
        (name, value)
        for name, value in _leaves(options)
        if name not in read
        and not harmless.WITHOUT_A_MODEL_TYPE.fullmatch(name)
        and not harmless.BEYOND_ATTENTION.fullmatch(name)
        and not _is_assumed(name, value, assume)
    ]


def beyond_attention(options: Mapping[str, Any]) -> list[Option]:
    """Return the options of such a config that bear only on the norms and the MLP."""
    return [each for each in _leaves(options) if harmless.BEYOND_ATTENTION.fullmatch(each[0])]


def option_refusal(unread: list[Option], can_assume: bool = False) -> str | None:
    """Say why these options stop the reading, starting with one whose meaning is known.

    With `can_assume`, no declared model fixes the scale, the rotary positions or the window.
    """
    if not unread:
        return None
    name, value = min(unread, key=lambda option: _feature(option[0]) is None)
    names = dict.fromkeys([name, *(each for each, _ in unread)])
    effect = "that has" if len(names) == 1 else "these options have"
    advice = f"{effect} no effect, give --assume ignore={','.join(names)}"
    setting = f"its config sets {name} to {shown(value)}"
    if (feature := _feature(name)) is None:
        return f"{setting}, which is not read for such a layer; if {advice}"
    if not feature.assumption:
        return f"{setting}: {feature.reason}. If {advice}"
    if can_assume:
        return f"{setting}: {feature.reason}. Give --assume {feature.assumption}=…; or if {advice}"
    return f"{setting}, which its own library does not read; if {advice}"


def changes_attention(unread: list[Option]) -> bool:
    """Return whether one of these options is known to change attention."""
    return any(_feature(name) for name, _ in unread)


def _feature(name: str) -> Feature | None:
    return next((each for each in _FEATURES if re.search(each.names, name.lower())), None)


def _has_no_effect(name: str, value: Any, has_window: bool = False) -> bool:
    if name in harmless.NEUTRAL:
        return value in harmless.NEUTRAL[name]
    if name == "layer_types" and not has_window:
        return value is None or (
            isinstance(value, list) and value == ["full_attention"] * len(value)
        )
    if name in ("max_window_layers", "relative_attention_num_buckets"):
        return True  # Each means nothing without another option or an array, which is judged.
    if feature := _feature(name):
        return value in feature.off
    return bool(harmless.EVERYWHERE.fullmatch(name))


def _is_assumed(name: str, value: Any, assume: Assumptions) -> bool:
    """Return whether the user has stated what an option is about."""
    if name == "rope_parameters" and isinstance(value, dict):
        rest = {key: each for key, each in value.items() if key != "rope_theta"}
        return assume.rotary is not None and rest in ({}, {"rope_type": "default"})
    feature = _feature(name)
    return bool(feature and feature.assumption in assume.given)


def _leaves(options: Mapping[str, Any]) -> Iterator[Option]:
    """Yield the options that may have an effect. A section is judged by what it holds."""
    for name, value in options.items():
        if _has_no_effect(name, value):
            continue
        inner = value if isinstance(value, list) and value else [value]
        if _feature(name) or not all(isinstance(each, dict) for each in inner):
            yield name, value
            continue
        for section in inner:
            yield from _leaves(section)
