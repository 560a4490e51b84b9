"""All the attention layers of a checkpoint, and the choice of one."""

import dataclasses
import re

from jax_extract.checkpoints.flax_layout import flax_layers
from jax_extract.checkpoints.hub_config import config_refusal
from jax_extract.checkpoints.hub_layout import hub_layers
from jax_extract.checkpoints.layer import Layer
from jax_extract.checkpoints.locate import Checkpoint
from jax_extract.checkpoints.tree import CheckpointError, Key, natural
from jax_extract.files import read_json

_OPTIMISER = re.compile(
    r"opt(imi[sz]er)?_?states?|(param|inner)_states?|mu|nu|trace|(acc_)?grads|cache"
)
_EMA = re.compile(r"(.*_)?ema(_.*)?", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Catalogue:
    """`layers` are the model's own. `averaged` are moving averages, used only if named."""

    layers: list[Layer]
    averaged: list[Layer]

    @property
    def every(self) -> list[Layer]:
        return self.layers + self.averaged

    def choose(self, wanted: int | str | None) -> Layer:
        """The layer with this name or index. With None, the only one."""
        if isinstance(wanted, bool) or not (
            wanted is None or isinstance(wanted, str) or hasattr(wanted, "__index__")
        ):
            raise TypeError(f"layer must be a name or an index, not {wanted!r}")
        if wanted is None and len(self.layers) == 1:
            return self.layers[0]
        if named := [layer for layer in self.every if layer.name == wanted]:
            return named[0]
        if str(wanted).isdecimal() and int(str(wanted)) < len(self.layers):
            return self.layers[int(str(wanted))]
        listed = [f"{k} = {layer.name}" for k, layer in enumerate(self.layers)]
        listing = ", ".join(listed or [layer.name for layer in self.averaged])
        problem = (
            f"there are {len(self.layers)} layers"
            if wanted is None
            else f"there is no layer {wanted!r}"
        )
        raise CheckpointError(f"{problem}; choose with --layer: {listing}")


def catalogue(checkpoint: Checkpoint) -> Catalogue:
    tree = {key: leaf for key, leaf in checkpoint.tree.items() if not _under(key, _OPTIMISER)}
    prefixes = [key[:-2] for key in tree if key[-2:] == ("query", "kernel")]
    found = [layer for prefix in prefixes for layer in flax_layers(tree, prefix)]
    found += hub_layers(tree, checkpoint.config)
    config = read_json(checkpoint.config) if not found and checkpoint.config.is_file() else {}
    if reason := config_refusal(config):
        raise CheckpointError(f"{checkpoint.location} cannot be extracted: {reason}")
    if not found:
        raise CheckpointError(
            f"{checkpoint.location} has no attention layer in its {len(checkpoint.tree)} arrays; "
            "expected query, key, value and out kernels, or a Hugging Face layout"
        )
    found.sort(key=lambda layer: natural(layer.name))
    own = [layer for layer in found if not _under(layer.prefix, _EMA)]
    return Catalogue(own, [layer for layer in found if _under(layer.prefix, _EMA)])


def _under(key: Key, pattern: re.Pattern[str]) -> bool:
    return any(pattern.fullmatch(part) for part in key)
