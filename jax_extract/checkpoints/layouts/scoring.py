"""How a layer makes scores of its queries and keys: their scale, its positions and its window."""

import itertools
from collections.abc import Set
from typing import NamedTuple

import numpy as np

from jax_extract.checkpoints.files.assumptions import Assumptions
from jax_extract.checkpoints.files.tree import CheckpointError, Key
from jax_extract.checkpoints.layouts import families, rotary
from jax_extract.checkpoints.layouts.axes import Shape
from jax_extract.checkpoints.layouts.config import declared_name, declaring_option
from jax_extract.checkpoints.layouts.config_values import Config
from jax_extract.checkpoints.layouts.families import Family
from jax_extract.checkpoints.layouts.known import Layout
from jax_extract.checkpoints.layouts.model_types import CAPPED
from jax_extract.checkpoints.layouts.windows import window_of
from jax_extract_models import Rotary
from jax_extract_models.positions import alibi_slopes

UNRECORDED = (
    "These arrays do not record rotary positions, a mask or a custom scale. What --assume does not "
    "state is taken to be absent."
)
_SCALED = "Scores are divided by the square root of the head size."
_EXACT_ALIBI = (
    "ALiBi is computed exactly. transformers rounds it to bfloat16, which changes it beyond 256 "
    "tokens, and at any length for slopes that are not powers of two."
)
_AGREEMENT = 1e-6  # A user who types a recorded number rounds it by about this much.


class Scoring(NamedTuple):
    """Attributes:
    factor: What scores are multiplied by, beside 1/√k; for each dimension, if they differ.
    angles, neighbours: The rotary pairs' turn for one step, and whether they lie side by side.
    alibi: What ALiBi's usual slopes are multiplied by, or 0 for none.
    """

    factor: float | np.ndarray = 1.0
    angles: tuple[float, ...] = ()
    neighbours: bool = False
    window: int | None = None
    alibi: float = 0.0
    notes: tuple[str, ...] = ()


def number_in(prefix: Key) -> int | None:
    """Return a layer's place in its stack, if its name gives that."""
    stacks = ("block", "layers", "layer", "h", "blocks")
    for stack in stacks:  # T5 has a `layer` within each `block`, so the order matters.
        for name, number in reversed(list(itertools.pairwise(prefix))):
            if name == stack and number.isdecimal():
                return int(number)
    return next((int(part) for part in reversed(prefix) if part.isdecimal()), None)


def declared_scoring(
    prefix: Key, layout: Layout, family: Family, config: Config, assume: Assumptions, shape: Shape
) -> Scoring:
    """Return what the config records. An assumption that differs from that is refused."""
    index = number_in(prefix) or 0
    size = shape.key_size
    factor = size**0.5 if family.unscaled else 1.0
    if family.scaled_by_depth:
        factor /= 1 + index
    if family.projections == ("gpt2",) and layout.arrays[0].kernel[-1] == "kernel":
        factor = 1.0  # Flax's GPT-2 has these options too, and never uses them.
    found = Scoring(factor)
    if family.alibi:
        _require_unrounded_alibi(shape.heads, assume)
        found = found._replace(alibi=size**-0.5, notes=(_EXACT_ALIBI,))
    elif family.rotary and rotary.turns(config, family.rotary, index):
        angles, gain = rotary.turning(config, family.rotary, size)
        found = found._replace(angles=tuple(angles.tolist()), neighbours=family.rotary.neighbours)
        if gain != 1:
            gains = np.where(np.arange(size) < 2 * len(angles), gain, 1.0)
            found = found._replace(factor=factor * gains)
    if family.window:
        found = found._replace(window=window_of(config, family.window, index, bool(found.angles)))
    assumed = _assumed(found, assume, size)
    if not _agree(found, assumed):
        option = declaring_option(config.options)
        raise CheckpointError(
            f"the {option} {declared_name(config.options)!r} fixes its scale, rotary positions and "
            f"window, and what is assumed differs; leave that out, or add --assume ignore={option}"
        )
    return found._replace(neighbours=assumed.neighbours)


def assumed_scoring(
    prefix: Key, layout: Layout, siblings: Set[str], assume: Assumptions, shape: Shape
) -> Scoring:
    """Return what the code base does and the user states, where no config declares the model."""
    family = layout.family
    if family is families.GEMMA and siblings & {"post_attention_norm", "post_attn_norm"}:
        raise CheckpointError(f"like Gemma 2's, {CAPPED}")
    if assume.rotary is None and (family.rotary or "input_layernorm" in siblings):
        raise CheckpointError(
            "such layers have rotary positions, whose base is not recorded; give --assume "
            "rotary=BASE (often 10000), or rotary=0 for none"
        )
    if prefix[-1:] == ("SelfAttention",) and layout.name == "transformers":
        raise CheckpointError("its names are T5's; its relative position bias needs T5's config")
    notes: tuple[str, ...] = (UNRECORDED, _SCALED) if assume.scale is None else (UNRECORDED,)
    if family.unscaled or family.rotary:
        notes = (family.note or f"It is read as {layout.name} saves it.",)
    usual = Scoring(shape.key_size**0.5 if family.unscaled else 1.0, notes=notes)
    return _assumed(usual, assume, shape.key_size)


def _assumed(found: Scoring, assume: Assumptions, size: int) -> Scoring:
    if assume.scale is not None:
        found = found._replace(factor=assume.scale * size**0.5)
    if assume.rotary and size % 2:
        raise CheckpointError(
            f"rotary positions need an even head size, and it has {size}; give --assume rotary=0"
        )
    if assume.rotary is not None:
        angles = Rotary.geometric(size, assume.rotary).angles if assume.rotary else ()
        found = found._replace(angles=angles)
    if assume.pairs is not None and found.angles:
        found = found._replace(neighbours=assume.pairs == "neighbours")
    return found if assume.window is None else found._replace(window=assume.window or None)


def _agree(recorded: Scoring, assumed: Scoring) -> bool:
    """Compare all but the pairing, which no config records and a conversion may have changed."""
    return (
        recorded.window == assumed.window
        and len(recorded.angles) == len(assumed.angles)
        and np.allclose(assumed.factor, recorded.factor, rtol=_AGREEMENT, atol=0)
        and np.allclose(assumed.angles, recorded.angles, rtol=_AGREEMENT, atol=0)
    )


def _require_unrounded_alibi(heads: int, assume: Assumptions) -> None:
    """Refuse slopes whose products with a token's position bfloat16 cannot hold."""
    mantissas, _ = np.frexp(alibi_slopes(heads))
    if (mantissas != 0.5).any() and not assume.ignores("alibi_rounding"):
        raise CheckpointError(
            f"with {heads} heads its library rounds alibi to bfloat16 at each position, so its "
            "scores do not depend on distance alone; give --assume ignore=alibi_rounding to read "
            "it with exact slopes"
        )
