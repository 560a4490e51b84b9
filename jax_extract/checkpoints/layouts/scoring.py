"""How a layer makes scores of its queries and keys: their scale, its positions and its window.

A declared model's config records all three. For any other, they are what its code base does, as
amended by what the user assumes.
"""

import numpy as np

from jax_extract.checkpoints.files.tree import CheckpointError
from jax_extract.checkpoints.layouts import rotary
from jax_extract.checkpoints.layouts.config_file import Config
from jax_extract.checkpoints.layouts.families import Window
from jax_extract.checkpoints.layouts.layer import Layer, layer_number
from jax_extract.checkpoints.layouts.options import CAPPED, ONLY_IF_DECLARED
from jax_extract_models.positions import Buckets, Rotary, alibi_slopes

UNRECORDED = (
    "These arrays do not record rotary positions, a mask or a custom scale. What --assume does not "
    "state is taken to be absent."
)
_SCALED = "Scores are divided by the square root of the head size."
_EXACT_ALIBI = (
    "ALiBi is computed exactly. transformers rounds it to bfloat16, which changes it beyond 256 "
    "tokens, and at any length for slopes that are not powers of two."
)
_TWO_SIDED = (
    "An encoder layer also attends to later tokens. The last token has none, so the bias is "
    "recovered for earlier ones alone."
)
_LAYER_TYPES = ("full_attention", "sliding_attention")
_AGREEMENT = 1e-6  # A user who types a recorded number rounds it by about this much.
_FIRST_WINDOWED_LAYER = 28  # Qwen2's default.
_MAX_DISTANCE = 128  # Where T5's last bucket starts, by default.


def with_scoring(layer: Layer) -> Layer:
    """Returns the layer with its scale, positions and window, and with notes on what is assumed."""
    family = layer.family
    layer = _with_factor(layer, layer.storage.shape.key_size**0.5 if family.unscaled else 1.0)
    if not family.is_declared:
        return _with_buckets(_as_assumed(_as_saved(layer)))
    recorded = _as_declared(layer)
    assumed = _as_assumed(recorded)
    if not (
        assumed.window == recorded.window
        and len(assumed.angles) == len(recorded.angles)
        and np.allclose(assumed.angles, recorded.angles, rtol=_AGREEMENT, atol=0)
        and np.allclose(assumed.storage.factor, recorded.storage.factor, rtol=_AGREEMENT, atol=0)
    ):
        raise CheckpointError(
            f"the {family.option} {family.name!r} fixes its scale, rotary positions and window, "
            f"and what is assumed differs; leave that out, or add --assume ignore={family.option}"
        )
    # No config records the pairing, which a conversion may have changed.
    return _with_buckets(recorded._replace(neighbours=assumed.neighbours))


def _with_factor(layer: Layer, factor: float | np.ndarray) -> Layer:
    """Returns the layer with its scores multiplied by `factor`, besides the usual 1/√k."""
    return layer._replace(storage=layer.storage._replace(factor=factor))


def _as_declared(layer: Layer) -> Layer:
    """Returns the layer with what its config records."""
    family = layer.family
    index = layer_number(layer.prefix) or 0
    size = layer.storage.shape.key_size
    factor = layer.storage.factor / (1 + index if family.scaled_by_depth else 1)
    if family.name == "gpt2" and layer.storage.layout.projections[0].kernel[-1] == "kernel":
        factor = 1.0  # Flax's GPT-2 has these options too, and never uses them.
    if family.scale_option:
        factor *= (size / family.config.number(family.scale_option, family.default_scale)) ** 0.5
    layer = layer._replace(notes=(family.note,) if family.note else ())
    if family.alibi:
        # bfloat16 holds a slope's product with a position only if the slope is a power of two.
        mantissas, _ = np.frexp(alibi_slopes(layer.heads))
        if (mantissas != 0.5).any() and not layer.assume.ignores("alibi_rounding"):
            raise CheckpointError(
                f"with {layer.heads} heads its library rounds alibi to bfloat16 at each position, "
                "so its scores do not depend on distance alone; give --assume "
                "ignore=alibi_rounding to read it with exact slopes"
            )
        layer = layer._replace(alibi=size**-0.5, notes=(*layer.notes, _EXACT_ALIBI))
    elif family.rotary and rotary.is_rotary(family.config, family.rotary, index):
        config, rope = family.config, family.rotary
        if rope.local_base and family.window:
            config = rotary.for_one_kind(config, rope, _is_local(config, family.window, index))
        angles, gain = rotary.angles_and_gain(config, rope, size)
        layer = layer._replace(angles=tuple(angles.tolist()), neighbours=family.rotary.neighbours)
        factor = factor * np.where(np.arange(size) < 2 * len(angles), gain, 1.0)
    window = family.window and _window(family.config, family.window, index, bool(layer.angles))
    return _with_factor(layer._replace(window=window), factor)


def _window(config: Config, window: Window, index: int, is_rotary: bool) -> int | None:
    """Returns how many tokens layer `index` sees, or None for all."""
    is_on = config.options.get("sliding_window", window.default) is not None
    if window.layers in ("later", "no rotary"):
        is_on = config.switch("use_sliding_window", False) and is_on
    if window.layers == "most":
        is_on = _is_local(config, window, index) and is_on
    elif window.layers != "all" and config.given("layer_types"):
        kind = config.entry("layer_types", index, _LAYER_TYPES)
        if kind == "sliding_attention" and not is_on:
            raise CheckpointError(
                "its layer_types give it a window, which use_sliding_window or sliding_window "
                "turns off; give --assume ignore=layer_types if it has none"
            )
        is_on = kind == "sliding_attention"
    elif window.layers == "later":
        is_on = is_on and index >= config.whole("max_window_layers", _FIRST_WINDOWED_LAYER, least=0)
    elif window.layers == "no rotary":
        is_on = is_on and not is_rotary
    if is_on and not config.switch("is_causal", True):
        raise CheckpointError("is_causal is off, and a sliding_window to both sides is not read")
    return config.whole("sliding_window", window.default or 0) if is_on else None


def _is_local(config: Config, window: Window, index: int) -> bool:
    """Whether a layer is among the "most" that have a window."""
    if config.given("layer_types"):
        return bool(config.entry("layer_types", index, _LAYER_TYPES) == "sliding_attention")
    return (index + 1) % config.whole(config.given(window.period_option), window.period) != 0


def _as_saved(layer: Layer) -> Layer:
    """Returns the layer with notes on its code base, unless its names show that more is needed."""
    family = layer.family
    has_norm_after = layer.beside("post_attention_norm") or layer.beside("post_attn_norm")
    if layer.layout == "gemma" and has_norm_after:
        raise CheckpointError(f"like Gemma 2's, {CAPPED}, {ONLY_IF_DECLARED}")
    if layer.assume.rotary is None and (family.rotary or layer.beside("input_layernorm")):
        raise CheckpointError(
            "such layers have rotary positions, whose base is not recorded; give --assume "
            "rotary=BASE (often 10000), or rotary=0 for none"
        )
    if layer.prefix[-1:] == ("SelfAttention",) and layer.layout == "transformers":
        raise CheckpointError("its names are T5's; its relative position bias needs T5's config")
    if family.unscaled or family.rotary:
        return layer._replace(notes=(family.note or f"It is read as {layer.layout} saves it.",))
    return layer._replace(notes=(UNRECORDED,) if layer.assume.scale else (UNRECORDED, _SCALED))


def _as_assumed(layer: Layer) -> Layer:
    """Returns the layer with whatever the user states in place of what it had."""
    assume = layer.assume
    size = layer.storage.shape.key_size
    if assume.scale:
        layer = _with_factor(layer, assume.scale * size**0.5)
    if assume.rotary and size % 2:
        odd = f"rotary positions need an even head size, and it has {size}"
        raise CheckpointError(f"{odd}; give --assume rotary=0")
    if assume.rotary is not None:
        angles = Rotary.geometric(size, assume.rotary).angles if assume.rotary else ()
        layer = layer._replace(angles=angles)
    if assume.pairs and layer.angles:
        layer = layer._replace(neighbours=assume.pairs == "neighbours")
    return layer if assume.window is None else layer._replace(window=assume.window or None)


def _with_buckets(layer: Layer) -> Layer:
    """Returns the layer with the buckets of its table of biases, if its family has one."""
    family = layer.family
    config = family.config
    if family.table is None:
        return layer
    stacks = [part for part in layer.prefix if part in ("encoder", "decoder")]
    is_two_sided = stacks[-1] == "encoder" if stacks else not config.switch("is_decoder", False)
    farthest = layer.assume.max_distance or _MAX_DISTANCE
    if not family.table.buckets:
        farthest = config.whole("relative_attention_max_distance", farthest)
    count, heads = layer.table.shape if layer.table else (0, 0)
    stated = config.whole("relative_attention_num_buckets", count) if family.is_declared else count
    if layer.table and stated != count:
        raise config.error("relative_attention_num_buckets", f"{count}, the length of its table")
    # A table needs a bucket for one distance and a bucket for many, on each side that it serves.
    fits = 2 * (1 + is_two_sided) <= count < 2 * farthest and family.table.buckets in (None, count)
    if not fits or heads != layer.heads:
        advice = "; if it has none, give --assume layout=flax" if layer.layout == "t5x" else ""
        raise CheckpointError(
            "no table of its relative position bias was found that fits its heads, "
            f"relative_attention_num_buckets and relative_attention_max_distance{advice}"
        )
    notes = (*layer.notes, _TWO_SIDED) if is_two_sided else layer.notes
    return layer._replace(buckets=Buckets(count, farthest, is_two_sided), notes=notes)
