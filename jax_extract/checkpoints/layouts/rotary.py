"""The rotary positions that a Hugging Face config gives a layer."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jax_extract.checkpoints.files.tree import CheckpointError
from jax_extract.checkpoints.layouts.config_values import Config, shown
from jax_extract.checkpoints.layouts.families import Rope

_CONTEXT = "original_max_position_embeddings"
_BASE = "rope_theta"
_SHARE = "partial_rotary_factor"
_SECTIONS = ("rope_scaling", "rope_parameters")
"""transformers 4 writes the first, which wins, and 5 the second."""

_BY_LENGTH = ("dynamic", "longrope", "su")
_NARROWEST_RAMP = 1e-3  # What the library puts in place of a ramp of no width.


class Turning(NamedTuple):
    """The turn of each pair for one step of distance, and the factor on those pairs' scores."""

    angles: np.ndarray
    gain: float = 1.0


def rotary_options(rope: Rope) -> set[str]:
    """Return the options at the config's top that `turning` and `turns` read."""
    if rope.dimensions:
        return {rope.dimensions[0]}
    names = {*_SECTIONS, _CONTEXT, _BASE, _SHARE, rope.base_option, rope.share_option}
    return names | ({"no_rope_layers", "no_rope_layer_interval"} if rope.skips_layers else set())


def turns(config: Config, rope: Rope, index: int) -> bool:
    """Return whether a layer has rotary positions. `no_rope_layers` has a 1 for those that do."""
    if not rope.skips_layers:
        return True
    if config.spelling("no_rope_layers"):
        return bool(config.entry("no_rope_layers", index, (0, 1)))
    return (index + 1) % config.whole("no_rope_layer_interval", 4) != 0


def turning(config: Config, rope: Rope, size: int) -> Turning:
    """Return how the heads of a layer turn, given their size."""
    if rope.dimensions:
        dimensions = config.whole(*rope.dimensions)
        return Turning(_geometric(config, rope.dimensions[0], rope.base, dimensions, size))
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
    angles = _geometric(config, share_name, base, int(size * min(share, 2)), size)
    return _SCALINGS[scaling][0](angles, base, parameters)


def _geometric(config: Config, name: str, base: float, dimensions: int, size: int) -> np.ndarray:
    if dimensions % 2 or dimensions > size:
        raise CheckpointError(
            f"{config.path} turns {dimensions} of a head's {size} dimensions, which do not make "
            f"whole pairs within it ({name}, and head_dim or hidden_size ÷ num_attention_heads)"
        )
    return base ** -(np.arange(0, dimensions, 2) / max(dimensions, 1))


def _parameters(config: Config, rope: Rope) -> tuple[str, Config]:
    """Return the kind of scaling and its parameters, all of which are understood."""
    section = next((name for name in _SECTIONS if config.options.get(name)), _SECTIONS[0])
    given = config.options.get(section) or {}
    if not isinstance(given, dict):
        raise CheckpointError(f"{config.path} must give {section} as an object")
    scaling = given.get("rope_type", given.get("type", "default"))
    if scaling not in rope.scalings:
        why = "changes with the input's length" if scaling in _BY_LENGTH else "is not read"
        raise CheckpointError(
            f"its rotary positions are scaled by {shown(scaling)} (the rope_type in {section}), "
            f"which {why}"
        )
    known = {"rope_type", "type", _BASE, _SHARE, _CONTEXT, *_SCALINGS[scaling][1].split()}
    if unknown := sorted(given.keys() - known):
        raise CheckpointError(
            f"its config sets {section}.{unknown[0]}, which is not read for {scaling} rotary "
            f"positions; if that has no effect, give --assume ignore={','.join(unknown)}"
        )
    found = dict(given)
    if longest := config.spelling("max_position_embeddings"):
        found[longest] = config.options[longest]
        found.setdefault(_CONTEXT, found[longest])
    if _CONTEXT in config.options:  # Unlike the other parameters, this one wins at the top.
        found[_CONTEXT] = config.options[_CONTEXT]
    return scaling, config._replace(options=found)


def _setting(
    config: Config, parameters: Config, name: str, at_top: str, default: float | None
) -> tuple[str, float]:
    """Return the option that gives the base or the share, and its value. The section wins."""
    if name in parameters.options:
        return name, parameters.number(name)
    value = config.number(at_top, default or 1.0, nullable=default is None)
    if at_top not in config.options and config.number(name, value) != value:
        raise CheckpointError(
            f"its config gives {name} and no {at_top}, which transformers 4 and 5 read "
            f"differently; rename it, or give --assume ignore={name} to go without it as 5 does"
        )
    return at_top, value


def _unscaled(angles: np.ndarray, base: float, parameters: Config) -> Turning:
    return Turning(angles)


def _linear(angles: np.ndarray, base: float, parameters: Config) -> Turning:
    return Turning(angles / parameters.number("factor"))


def _llama3(angles: np.ndarray, base: float, parameters: Config) -> Turning:
    """Slow the pairs that turn few times within the first context, and keep the fast ones."""
    low = parameters.number("low_freq_factor")
    high = parameters.number("high_freq_factor")
    circles = parameters.number(_CONTEXT) * angles / (2 * math.pi)
    kept = np.clip((circles - low) / (high - low), 0, 1) if high > low else 1.0 * (circles >= low)
    return Turning(angles * (kept + (1 - kept) / parameters.number("factor")))


def _yarn(angles: np.ndarray, base: float, parameters: Config) -> Turning:
    """Slow the pairs as `_llama3` does, along a ramp in their index, and sharpen their scores."""
    context = parameters.number(_CONTEXT)
    is_implied = parameters.options.get("factor", 0) is None
    if is_implied and parameters.spelling("max_position_embeddings"):
        factor = parameters.number("max_position_embeddings") / context
    else:
        factor = parameters.number("factor")

    def pair_that_turns(name: str, default: float) -> float:
        circles = parameters.number(name) if parameters.options.get(name) else default
        return len(angles) * math.log(context / (2 * math.pi * circles), base)

    first = pair_that_turns("beta_fast", 32)
    last = pair_that_turns("beta_slow", 1)
    if parameters.switch("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    width = min(last, 2 * len(angles) - 1) - first
    slowed = np.clip((np.arange(len(angles)) - first) / (width or _NARROWEST_RAMP), 0, 1)
    # The library multiplies both the queries and the keys by the amplitude.
    amplitude = _yarn_amplitude(factor, parameters)
    return Turning(angles * (1 - slowed + slowed / factor), amplitude * amplitude)


def _yarn_amplitude(factor: float, parameters: Config) -> float:
    if parameters.spelling("attention_factor"):
        return parameters.number("attention_factor")
    growth = 0.1 * math.log(max(factor, 1))  # The rule of the YaRN paper.
    if not (parameters.options.get("mscale") and parameters.options.get("mscale_all_dim")):
        return 1 + growth
    above = 1 + growth * parameters.number("mscale")
    return above / (1 + growth * parameters.number("mscale_all_dim"))


_SCALINGS: dict[str, tuple[Callable[[np.ndarray, float, Config], Turning], str]] = {
    "default": (_unscaled, ""),
    "linear": (_linear, "factor"),
    "llama3": (_llama3, "factor low_freq_factor high_freq_factor"),
    "yarn": (
        _yarn,
        "factor attention_factor beta_fast beta_slow mscale mscale_all_dim truncate finetuned",
    ),
}
"""Each `rope_type` that is read, with the parameters that it may have."""
