"""The rotary positions that a Hugging Face config gives a layer.

With n turning dimensions, pair j turns by base^(−2j/n) for each token of distance. To serve a
longer context, a scaling slows some or all of the pairs by a `factor`.
"""

import math

import numpy as np

from jax_extract.checkpoints.files.tree import CheckpointError
from jax_extract.checkpoints.layouts.config_file import Config, shown
from jax_extract.checkpoints.layouts.families import Rope

_BASE = "rope_theta"
_LOCAL_BASE = "rope_local_base_freq"
_SHARE = "partial_rotary_factor"
_CONTEXT = "original_max_position_embeddings"  # The length that the model was first trained on.
_LONGEST = "max_position_embeddings"
_HOLDERS = ("rope_scaling", "rope_parameters")  # Of transformers 4, which wins, and of 5.
_BY_LENGTH = ("dynamic", "longrope", "su")  # Scalings that no fixed angles can stand for.
_NARROWEST_RAMP = 1e-3  # What the library puts in place of a ramp of no width.

# Each `rope_type` that is read, with the parameters that it may have.
_SCALINGS = {
    "default": "",
    "linear": "factor",
    "llama3": "factor low_freq_factor high_freq_factor",
    "yarn": "factor attention_factor beta_fast beta_slow mscale mscale_all_dim truncate finetuned",
}


def rotary_options(rope: Rope) -> list[str]:
    """Returns the options at the config's top that this module reads."""
    if rope.dimensions:
        return [rope.dimensions[0]]
    names = [*_HOLDERS, _CONTEXT, _BASE, _SHARE, rope.base_option, rope.share_option]
    names += [_LOCAL_BASE] if rope.local_base else []
    return names + (["no_rope_layers", "no_rope_layer_interval"] if rope.skips_layers else [])


def is_rotary(config: Config, rope: Rope, index: int) -> bool:
    """Whether a layer has rotary positions. `no_rope_layers` has a 1 for those that do."""
    if rope.skips_layers and config.given("no_rope_layers"):
        return bool(config.entry("no_rope_layers", index, (0, 1)))
    return not rope.skips_layers or (index + 1) % config.whole("no_rope_layer_interval", 4) != 0


def for_one_kind(config: Config, rope: Rope, is_local: bool) -> Config:
    """Returns the options as they hold for Gemma 3's layers with a window, or for those without."""
    by_kind = config._replace(options=config.nested("rope_parameters"))
    if unknown := sorted(by_kind.options.keys() - {"sliding_attention", "full_attention"}):
        raise CheckpointError(
            f"its config sets rope_parameters.{unknown[0]}, where its library expects the "
            "parameters of sliding_attention and of full_attention"
        )
    own = dict(by_kind.nested("sliding_attention" if is_local else "full_attention"))
    options = dict(config.options) | dict.fromkeys(_HOLDERS)
    holder = "rope_parameters"
    if is_local:
        options[_BASE] = config.number(_LOCAL_BASE, rope.local_base)
    elif config.given("rope_scaling"):  # This older option is for the other layers alone.
        holder = "rope_scaling"
        own = {"rope_type": "default", **own, **config.nested(holder)}
    return config._replace(options=options | {holder: own})


def angles_and_gain(config: Config, rope: Rope, size: int) -> tuple[np.ndarray, float]:
    """Returns the angle of each pair in a head of this size, and a factor on their scores."""
    if rope.dimensions:
        dimensions = config.whole(*rope.dimensions)
        return _geometric(config, rope.dimensions[0], rope.base, dimensions, size), 1.0
    scaling, parameters = _parameters(config, rope)
    base_name, base = _setting(config, parameters, _BASE, rope.base_option, rope.base)
    share_name, share = _setting(config, parameters, _SHARE, rope.share_option, rope.share)
    if rope.share is None and share != 1:
        raise CheckpointError(
            f"its config gives a {share_name}, which its own library does not support; give "
            f"--assume ignore={share_name} to turn the whole head"
        )
    if scaling == "yarn" and base <= 1:
        raise CheckpointError(f"{config.path} must give YaRN a {base_name} over 1")
    # A share over 1 is refused next. The cap only keeps that message short.
    angles = _geometric(config, share_name, base, int(size * min(share, 2)), size)
    if scaling == "yarn":
        return _yarn(angles, base, parameters)
    if scaling == "llama3":
        return _llama3(angles, parameters), 1.0
    return angles / (parameters.number("factor") if scaling == "linear" else 1), 1.0


def _geometric(config: Config, option: str, base: float, dimensions: int, size: int) -> np.ndarray:
    """Returns the angles before any scaling. `option` is the one that gave `dimensions`."""
    if dimensions % 2 or dimensions > size:
        raise CheckpointError(
            f"{config.path} turns {dimensions} of a head's {size} dimensions, which do not make "
            f"whole pairs within it ({option}, and head_dim or hidden_size ÷ num_attention_heads)"
        )
    return base ** -(np.arange(0, dimensions, 2) / max(dimensions, 1))


def _parameters(config: Config, rope: Rope) -> tuple[str, Config]:
    """Returns the kind of scaling and its parameters, if all of them are understood."""
    holder = next((name for name in _HOLDERS if config.options.get(name)), _HOLDERS[0])
    given = dict(config.nested(holder) or rope.default_scaling)
    scaling = given.get("rope_type", given.get("type", "default"))
    if scaling not in rope.scalings:
        why = "changes with the input's length" if scaling in _BY_LENGTH else "is not read"
        raise CheckpointError(
            f"its rotary positions are scaled by {shown(scaling)} (the rope_type in {holder}), "
            f"which {why}"
        )
    known = {"rope_type", "type", _BASE, _SHARE, _CONTEXT, *_SCALINGS[scaling].split()}
    if unknown := sorted(given.keys() - known):
        raise CheckpointError(
            f"its config sets {holder}.{unknown[0]}, which is not read for {scaling} rotary "
            f"positions; if that has no effect, give --assume ignore={','.join(unknown)}"
        )
    if config.given(_LONGEST):
        given = dict.fromkeys((_LONGEST, _CONTEXT), config.options[_LONGEST]) | given
    if _CONTEXT in config.options:  # Unlike the other parameters, this one wins at the top.
        given[_CONTEXT] = config.options[_CONTEXT]
    return scaling, config._replace(options=given)


def _setting(
    config: Config, parameters: Config, name: str, at_top: str, default: float | None
) -> tuple[str, float]:
    """Returns the option that gives the base or the share, and its value.

    It is `name` among the parameters, or else the family's own option `at_top` of the config.
    """
    if name in parameters.options:
        return name, parameters.number(name)
    # A family with no default share takes null to mean the whole head.
    value = config.number(at_top, default) if default else config.number(config.given(at_top), 1.0)
    if at_top not in config.options and config.number(name, value) != value:
        raise CheckpointError(
            f"its config gives {name} and no {at_top}, which transformers 4 and 5 read "
            f"differently; rename it, or give --assume ignore={name} to go without it as 5 does"
        )
    return at_top, value


def _llama3(angles: np.ndarray, parameters: Config) -> np.ndarray:
    """Slows the pairs that turn few circles within the first context, and keeps the fast ones."""
    low = parameters.number("low_freq_factor")
    high = parameters.number("high_freq_factor")
    circles = parameters.number(_CONTEXT) * angles / (2 * math.pi)
    kept = np.clip((circles - low) / (high - low), 0, 1) if high > low else 1.0 * (circles >= low)
    return angles * (kept + (1 - kept) / parameters.number("factor"))


def _yarn(angles: np.ndarray, base: float, parameters: Config) -> tuple[np.ndarray, float]:
    """Slows the pairs as `_llama3` does, along a ramp in their index, and sharpens their scores."""
    context = parameters.number(_CONTEXT)
    is_implied = parameters.options.get("factor", 0) is None and parameters.given(_LONGEST)
    factor = parameters.number(_LONGEST) / context if is_implied else parameters.number("factor")

    def pair_that_turns(name: str, default: float) -> float:
        circles = parameters.number(name) if parameters.options.get(name) else default
        return len(angles) * math.log(context / (2 * math.pi * circles), base)

    first = pair_that_turns("beta_fast", 32)
    last = pair_that_turns("beta_slow", 1)
    if parameters.switch("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    ramp = (min(last, 2 * len(angles) - 1) - first) or _NARROWEST_RAMP
    slowed = np.clip((np.arange(len(angles)) - first) / ramp, 0, 1)
    amplitude = _yarn_amplitude(factor, parameters)  # It multiplies both queries and keys.
    return angles * (1 - slowed + slowed / factor), amplitude * amplitude


def _yarn_amplitude(factor: float, parameters: Config) -> float:
    """Returns what YaRN multiplies the rotating dimensions by."""
    if parameters.given("attention_factor"):
        return parameters.number("attention_factor")
    growth = 0.1 * math.log(max(factor, 1))  # The rule of the YaRN paper.
    if not (parameters.options.get("mscale") and parameters.options.get("mscale_all_dim")):
        return 1 + growth
    above = 1 + growth * parameters.number("mscale")
    return above / (1 + growth * parameters.number("mscale_all_dim"))
