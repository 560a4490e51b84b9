"""The model that a config declares, and whether all of that config is understood."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from jax_extract.checkpoints.files.assumptions import Assumptions
from jax_extract.checkpoints.files.tree import CheckpointError
from jax_extract.checkpoints.layouts import model_types, timm_models
from jax_extract.checkpoints.layouts.config_file import Config, shown
from jax_extract.checkpoints.layouts.families import Family
from jax_extract.checkpoints.layouts.model_types import DECLARING, MODEL_TYPES, Declared
from jax_extract.checkpoints.layouts.options import feature_of, option_refusal, unread_without_type

# How `transformers` names its classes. The first part is the model type.
_CLASS = re.compile(
    r"(?:Flax|TF)?(\w+?)(?:Text|Vision|Encoder|WithLMHead|LMHead|DoubleHeads)?"
    r"(?:Model(?:WithProjection)?|Backbone|For[A-Z]\w+)"
)


class Declaration(NamedTuple):
    """The `option` that says which model this is, the model's `name`, and its family if known."""

    option: str = ""
    name: str = ""
    family: type[Declared] | None = None


def declaration(options: Mapping[str, Any]) -> Declaration:
    """Returns the model type, or else timm's architecture, or else the type of a listed class."""
    if options.get("model_type") == "timm_wrapper" and "architecture" in options:
        option = "architecture"
    elif "model_type" in options:
        option = "model_type"
    else:
        option = next((name for name in DECLARING if options.get(name) is not None), "")
    name = str(options[option]).strip().lower() if option else ""
    if option == "architecture":
        is_known = timm_models.ARCHITECTURE.fullmatch(name)
        return Declaration(option, name, timm_models.VisionTransformer if is_known else None)
    if option == "architectures":
        name = next(iter(_types_of_classes(options[option])), "") or shown(options[option])
    return Declaration(option, name, MODEL_TYPES.get(name))


def without_ignored(options: Mapping[str, Any], assume: Assumptions) -> Mapping[str, Any]:
    """Returns the options without those that the user ignores, at any depth.

    To ignore the option that declares the model is to ignore all those that could.
    """

    def kept(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: kept(each) for name, each in value.items() if not assume.ignores(name)}
        return list(map(kept, value)) if isinstance(value, list) else value

    if assume.ignores("model_type", declaration(options).option or "model_type"):
        options = _without_declaration(options)
    return kept(options)


def type_refusal(options: Mapping[str, Any]) -> str | None:
    """Returns why no layer can be read, if the config declares a model that is not known."""
    option, name, family = declaration(options)
    if family or not option:
        return None
    subject = f"the {option.replace('_', ' ')} {name[:60]!r}"
    refused = timm_models.REFUSED if option == "architecture" else model_types.REFUSED
    reason = next((why for pattern, why in refused.items() if re.search(pattern, name)), None)
    if reason:
        return f"{reason} ({subject})"
    unread = unread_without_type(_without_declaration(options), Assumptions(rotary=1))
    if any(map(feature_of, dict(unread))):
        return f"{subject} is not known, and {option_refusal([*unread, (option, name)], True)}"
    advice = f"give --assume ignore={','.join(dict([(option, name), *unread]))}"
    if any("rope" in each or "rotary" in each for each in options):
        return (
            f"{subject} is not known; if it has plain attention, with rotary positions over the "
            f"whole head, {advice} --assume rotary=BASE"
        )
    return f"{subject} is not known to have plain attention; if it does, {advice}"


def family_of(config: Config, stack: str | None, assume: Assumptions) -> Family:
    """Returns what the config says of the layers in one stack, with any `refusal` of them all."""
    option, name, kind = declaration(config.options)
    if kind is None:
        unread = unread_without_type(config.options, assume)
        plain = Family(config if option else _with_heads_of(stack, config))
        plain.refusal = type_refusal(config.options) or option_refusal(unread, can_assume=True)
        return plain
    family = kind(config, option, name)
    try:
        family.read_options(stack)
    except CheckpointError as error:
        family.refusal = str(error)
        return family
    unread = family.unread
    classes = config.options.get("architectures") or []
    kinds = {MODEL_TYPES.get(each) for each in _types_of_classes(classes)}
    if option != "architecture" and kinds - {kind}:  # Another family's class, or the user's own.
        unread = [("architectures", classes), *unread]
    if _names_published_code(config.options.get("auto_map"), name):
        unread = [each for each in unread if each[0] != "auto_map"]
        family.note = "It is read as transformers runs it, without the code that auto_map names."
    family.refusal = option_refusal(unread)
    return family


def _without_declaration(options: Mapping[str, Any]) -> Mapping[str, Any]:
    describing = (*DECLARING, "pretrained_cfg", "num_features", "global_pool")
    return {name: value for name, value in options.items() if name not in describing}


def _with_heads_of(stack: str | None, config: Config) -> Config:
    """Returns the config with only this stack's number of heads, if it gives one for the stack."""
    name = config.given(f"{stack}_attention_heads")
    if name is None:
        return config
    rest = {each: value for each, value in config.options.items() if "_attention_heads" not in each}
    return config._replace(options=rest | {"num_attention_heads": config.options[name]})


def _types_of_classes(classes: Any) -> list[str]:
    """Returns the model type of each class of `transformers`, or "" if it has no known one."""
    types = {re.sub(r"_text$|[_-]", "", name): name for name in MODEL_TYPES}
    matches = map(_CLASS.fullmatch, map(str, classes if isinstance(classes, list) else [classes]))
    return [types.get(match[1].lower(), "") if match else "" for match in matches]


def _names_published_code(auto_map: Any, model_type: str) -> bool:
    """Whether all the code that a config names is what the library has since taken in."""
    if model_type not in model_types.ONCE_REMOTE_CODE or not isinstance(auto_map, dict):
        return False
    published = re.compile(rf"(.+--)?(configuration|modeling)_{model_type}\.\w+")
    return all(published.fullmatch(str(name)) for name in auto_map.values())
