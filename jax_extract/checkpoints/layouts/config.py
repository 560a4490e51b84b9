"""The model that a config declares, and whether all of that config is understood."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from jax_extract.checkpoints.files.assumptions import Assumptions
from jax_extract.checkpoints.files.tree import CheckpointError
from jax_extract.checkpoints.layouts import options as allowed
from jax_extract.checkpoints.layouts.config_values import Config, shown
from jax_extract.checkpoints.layouts.families import Family
from jax_extract.checkpoints.layouts.model_types import (
    CAPPED,
    MODEL_TYPES,
    ONCE_REMOTE_CODE,
    REFUSED_TYPES,
)
from jax_extract.checkpoints.layouts.timm_models import ARCHITECTURES, REFUSED_ARCHITECTURES

STACKS = ("text_model", "vision_model", "decoder", "encoder")
"""The modules that may have options of their own. The first that a layer lies in counts."""

_DECLARING = ("model_type", "architecture", "architectures")
_CLIP_TOWERS = {"text_model": ("text_config", 8), "vision_model": ("vision_config", 12)}
"""The section of each tower, and the heads that it has if that leaves them out."""

_CLIP_OPTIONS = (
    "hidden_size",
    "num_attention_heads",
    "num_hidden_layers",
    "hidden_act",
    "layer_norm_eps",
)
"""The options that are read and that a tower's class has defaults for."""

_CLASS = re.compile(
    r"(?:Flax|TF)?(\w+?)(?:Text|Vision|Encoder|WithLMHead|LMHead|DoubleHeads)?"
    r"(?:Model(?:WithProjection)?|Backbone|For[A-Z]\w+)"
)
"""How `transformers` names its classes. The first part is the model type."""


class Declaration(NamedTuple):
    """What a config says of the layers of one stack.

    Attributes:
        config: The options that hold for that stack.
        family: None if the config declares no model, or one that is not known.
        refusal: Why the stack's layers cannot be read.
        notes: What is taken for granted.
    """

    config: Config
    family: Family | None = None
    refusal: str | None = None
    notes: tuple[str, ...] = ()


def declaring_option(options: Mapping[str, Any]) -> str | None:
    """Return the option that says which model this is."""
    if options.get("model_type") == "timm_wrapper" and "architecture" in options:
        return "architecture"
    if "model_type" in options:
        return "model_type"
    return next((name for name in _DECLARING if options.get(name) is not None), None)


def declared_name(options: Mapping[str, Any]) -> str:
    """Return the model type or the architecture. A known class stands for its model type."""
    option = declaring_option(options)
    if option == "architectures":
        types = _types_of_classes(options[option])
        return types[0] if types and types[0] else shown(options[option])
    return str(options[option]).strip().lower() if option else ""


def declared_family(options: Mapping[str, Any]) -> Family | None:
    """Return the row of the model that the config declares, if it has one."""
    name = declared_name(options)
    if declaring_option(options) != "architecture":
        return MODEL_TYPES.get(name)
    name = name.partition(".")[0]  # A tag for the weights may follow.
    return next((row for names, row in ARCHITECTURES.items() if names.fullmatch(name)), None)


def without_declaration(options: Mapping[str, Any], assume: Assumptions) -> Mapping[str, Any]:
    """Drop all the options that declare a model, if the user ignores the one that decides."""
    if not assume.ignores("model_type", declaring_option(options) or "model_type"):
        return options
    described = (*_DECLARING, "pretrained_cfg", "num_features", "global_pool")
    return {name: value for name, value in options.items() if name not in described}


def type_refusal(options: Mapping[str, Any]) -> str | None:
    """Say why no layer can be read, if the config declares a model that is not known."""
    option = declaring_option(options)
    if option is None or declared_family(options):
        return None
    name = declared_name(options)
    subject = f"the {option.replace('_', ' ')} {name[:60]!r}"
    reasons = (why for words, why in REFUSED_ARCHITECTURES.items() if words.search(name))
    reason = next(reasons, None) if option == "architecture" else REFUSED_TYPES.get(name)
    is_uncapped = reason == CAPPED and options.get("attn_logit_softcapping", True) is None
    if reason and not is_uncapped:
        return f"{reason} ({subject})"
    rest = without_declaration(options, Assumptions(ignore=option))
    unread = allowed.unread_without_family(rest, Assumptions(rotary=1))
    if allowed.changes_attention(unread):
        return (
            f"{subject} is not known, and {allowed.option_refusal([*unread, (option, name)], True)}"
        )
    ignored = ",".join(dict.fromkeys([option, *(each for each, _ in unread)]))
    if any("rope" in each or "rotary" in each for each in options):
        return (
            f"{subject} is not known; if it has plain attention, with rotary positions over the "
            f"whole head, give --assume ignore={ignored} --assume rotary=BASE"
        )
    return (
        f"{subject} is not known to have plain attention; if it does, give --assume "
        f"ignore={ignored}"
    )


def declaration_of(config: Config, stack: str | None, assume: Assumptions) -> Declaration:
    """Read the config for the layers within one of the `STACKS`, or within none."""
    if refusal := type_refusal(config.options):
        return Declaration(config, refusal=refusal)
    family = declared_family(config.options)
    if family is None:
        return _undeclared(config, stack, assume)
    try:
        return _declared(config, family, stack)
    except CheckpointError as error:
        return Declaration(config, family, str(error))


def _undeclared(config: Config, stack: str | None, assume: Assumptions) -> Declaration:
    unread = allowed.unread_without_family(config.options, assume)
    refusal = allowed.option_refusal(unread, can_assume=True)
    if heads := config.spelling(f"{stack}_attention_heads"):
        own = {
            name: each for name, each in config.options.items() if "_attention_heads" not in name
        }
        config = config._replace(options=own | {"num_attention_heads": config.options[heads]})
    return Declaration(config, refusal=refusal)


def _declared(config: Config, family: Family, stack: str | None) -> Declaration:
    name = declared_name(config.options)
    read = allowed.options_of(family)
    unread = _foreign_classes(config.options, family)
    notes: tuple[str, ...] = ()
    if name in ONCE_REMOTE_CODE and _names_published_code(config.options.get("auto_map"), name):
        read.add("auto_map")
        notes = ("It is read as transformers runs it, without the code that auto_map names.",)
    if name == "clip":
        towers = {option + end for option, _ in _CLIP_TOWERS.values() for end in ("", "_dict")}
        outer = {*_DECLARING, *towers, *family.no_effect.split(), "pruned_heads"}
        unread += allowed.unread_by_family(config.options, outer)
        config = _clip_tower(config, stack)
    if declaring_option(config.options) == "architecture":
        config = _with_model_args(config)
    unread += allowed.unread_by_family(config.options, read)
    family = _variant(family, config)
    if stack == "decoder" and family.decoder_sizes:
        family = family._replace(sizes=family.decoder_sizes)
    return Declaration(config, family, allowed.option_refusal(unread), notes)


def _variant(family: Family, config: Config) -> Family:
    """Apply the variants that the config's switches choose."""
    values: dict[str, Any] = {}
    for name, default in family.switches.items():
        if default is not None:
            values[name] = config.switch(name, default)
        elif (value := config.options.get(name)) in (None, 0, 1, 2):  # A count, or a switch.
            values[name] = value
        else:
            raise CheckpointError(
                f"{config.path} gives {name} as {shown(value)}, which is not read"
            )
    for when, change in family.variants:
        if when.items() <= values.items():
            chosen_by = ", ".join(f"{name} is {shown(value)}" for name, value in when.items())
            family = family._replace(**change, chosen_by=f" ({chosen_by})")
    return family


def _section(config: Config, name: str) -> dict[str, Any]:
    section = config.options.get(name) or {}
    if not isinstance(section, dict):
        raise CheckpointError(f"{config.path} must give {name} as an object")
    return section


def _clip_tower(config: Config, stack: str | None) -> Config:
    """Return one tower's options. The older `_dict` section replaces the other, defaults too."""
    if stack not in _CLIP_TOWERS:
        raise CheckpointError("it lies in neither the text_model nor the vision_model of CLIP")
    name, heads = _CLIP_TOWERS[stack]
    section = _section(config, name)
    if config.spelling(f"{name}_dict"):
        kept = {option: value for option, value in section.items() if option not in _CLIP_OPTIONS}
        section = kept | _section(config, f"{name}_dict")
    own = {"num_attention_heads": heads} | section | {"model_type": "clip"}
    return config._replace(options=own)


def _with_model_args(config: Config) -> Config:
    """Lift the arguments that timm passes to the model's class to the top."""
    outer = {name: value for name, value in config.options.items() if name != "model_args"}
    return config._replace(options=outer | _section(config, "model_args"))


def _types_of_classes(classes: Any) -> list[str | None]:
    """Return the known model type of each class, or None for a class that has none."""
    types = {re.sub(r"[_-]", "", name): name for name in MODEL_TYPES}
    matches = map(_CLASS.fullmatch, map(str, classes if isinstance(classes, list) else [classes]))
    return [match and types.get(match[1].lower()) for match in matches]


def _foreign_classes(options: Mapping[str, Any], family: Family) -> list[allowed.Option]:
    """Return `architectures` if it names a class of another family, or of the user's own."""
    classes = options.get("architectures") or []
    if declaring_option(options) == "architecture" or all(
        MODEL_TYPES.get(name or "") is family for name in _types_of_classes(classes)
    ):
        return []
    return [("architectures", classes)]


def _names_published_code(auto_map: Any, model_type: str) -> bool:
    """Return whether all the code that a config names has the file names of the library's own."""
    if not isinstance(auto_map, dict):
        return False
    own = re.compile(rf"(.+--)?(configuration|modeling)_{model_type}\.\w+")
    return all(own.fullmatch(str(name)) for name in auto_map.values())
