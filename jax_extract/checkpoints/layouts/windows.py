"""The sliding window that a Hugging Face config gives a layer."""

from jax_extract.checkpoints.files.tree import CheckpointError
from jax_extract.checkpoints.layouts.config_values import Config
from jax_extract.checkpoints.layouts.families import Window

_FIRST_WINDOWED_LAYER = 28  # Qwen2's default.


def window_options(window: Window) -> set[str]:
    """Return the options that `window_of` reads."""
    if window.layers == "all":
        return {"sliding_window"}
    return {"sliding_window", "use_sliding_window", "layer_types", "max_window_layers"}


def window_of(config: Config, window: Window, index: int, turns: bool) -> int | None:
    """Return how many tokens layer `index` sees, or None for all. `turns` says if it is rotary."""
    on = config.options.get("sliding_window", window.default) is not None
    if window.layers != "all":
        on = config.switch("use_sliding_window", False) and on
        on = _slides(config, window, index, turns, on)
    if not on:
        return None
    if not config.switch("is_causal", True):
        raise CheckpointError(
            "its config turns is_causal off, and a sliding_window to both sides is not read"
        )
    return config.whole("sliding_window", window.default or 0)


def _slides(config: Config, window: Window, index: int, turns: bool, on: bool) -> bool:
    if not config.spelling("layer_types"):
        if window.layers == "unturned":
            return on and not turns
        return on and index >= config.whole("max_window_layers", _FIRST_WINDOWED_LAYER, least=0)
    kind = config.entry("layer_types", index, ("full_attention", "sliding_attention"))
    if kind == "sliding_attention" and not on:
        raise CheckpointError(
            "its layer_types give it a window, which use_sliding_window or sliding_window turns "
            "off; give --assume ignore=layer_types if it has none"
        )
    return kind == "sliding_attention"
