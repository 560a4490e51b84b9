"""All the attention layers of a checkpoint, and the choice of one."""

import contextlib
import dataclasses
import re
from typing import Any

from jax_extract.checkpoints.files.adapters import with_adapters
from jax_extract.checkpoints.files.assumptions import Assumptions
from jax_extract.checkpoints.files.formats import keras_config
from jax_extract.checkpoints.files.locate import Checkpoint
from jax_extract.checkpoints.files.tree import CheckpointError, Key, key_of, natural
from jax_extract.checkpoints.layouts.config import Config, type_refusal
from jax_extract.checkpoints.layouts.finding import Site, sites
from jax_extract.checkpoints.layouts.known import NAMING, known_layouts
from jax_extract.checkpoints.layouts.layer import Layer, Unread
from jax_extract.checkpoints.layouts.reading import Context, layers_at, name_of
from jax_extract.files import read_json

_OPTIMISER = re.compile(
    r"opt(imi[sz]er)?_?states?|(param|inner)_states?|mu|nu|trace|(acc_)?grads|cache"
)
_EMA = re.compile(r"(.*_)?ema(_.*)?", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Catalogue:
    """`layers` are the model's own. `averaged` are moving averages, used only if named."""

    layers: list[Layer | Unread]
    averaged: list[Layer | Unread]

    @property
    def every(self) -> list[Layer | Unread]:
        return self.layers + self.averaged

    def choose(self, wanted: int | str | None) -> Layer:
        """The layer with this name, index or end of a name. With None, the only one."""
        found = self._find(wanted)
        if isinstance(found, Unread):
            raise CheckpointError(f"layer {found.name} cannot be extracted: {found.obstacle}")
        return found

    def same_as(self, name: str | None) -> str | None:
        """A saved layer's name, if it is here. In another format it may go by another."""
        return name if any(each.name == name for each in self.every) else None

    def _find(self, wanted: int | str | None) -> Layer | Unread:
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
        end = () if wanted is None or str(wanted).lstrip("-").isdecimal() else key_of(wanted)
        ending = [
            [layer for layer in layers if end and key_of(layer.name)[-len(end) :] == end]
            for layers in (self.layers, self.averaged)
        ]
        if len(matches := ending[0] or ending[1]) == 1:
            return matches[0]
        names = {layer.name for layer in matches or self.layers}
        listed = [f"{k} = {each.name}" for k, each in enumerate(self.layers) if each.name in names]
        listing = ", ".join(listed or [layer.name for layer in self.averaged])
        problem = (
            f"there are {len(self.layers)} layers"
            if wanted is None
            else f"{len(matches)} layers end in {wanted!r}"
            if matches
            else f"there is no layer {wanted!r}"
        )
        raise CheckpointError(f"{problem}; choose with --layer: {listing}")


def catalogue(checkpoint: Checkpoint) -> Catalogue:
    assume = checkpoint.assume
    tree = {key: leaf for key, leaf in checkpoint.tree.items() if not _under(key, _OPTIMISER)}
    layouts = known_layouts(assume)
    config = _config(checkpoint, sites(tree, layouts), assume)
    adapted = with_adapters(tree, checkpoint.folder, assume.lora_scale, config.kind == "gpt2")
    every = sites(adapted.tree, layouts)
    prefixes = {site.prefix for site in every}
    loose = [key for key in adapted.tree if prefixes.isdisjoint(key[:n] for n in range(len(key)))]
    context, found = Context(adapted, config, assume, loose), list[Layer | Unread]()
    for site in every:
        try:
            found += list(layers_at(site, context))
        except CheckpointError as error:
            found.append(Unread(name_of(site), site.prefix, str(error)))
    found.sort(key=lambda layer: natural(layer.name))
    if not any(isinstance(layer, Layer) for layer in found):
        if reason := type_refusal(config.options) or (found and found[0].obstacle):
            raise CheckpointError(f"{checkpoint.location} cannot be extracted: {reason}")
        raise CheckpointError(
            f"no attention layer was recognised among the {len(checkpoint.tree)} arrays of "
            f"{checkpoint.location}; if it has one, {NAMING}"
        )
    own = [layer for layer in found if not _under(layer.prefix, _EMA)]
    return Catalogue(own, [layer for layer in found if _under(layer.prefix, _EMA)])


def _config(checkpoint: Checkpoint, found: list[Site], assume: Assumptions) -> Config:
    """A broken file matters only to layers that do not give their own heads."""
    path = checkpoint.folder / "config.json"
    options = keras_config(checkpoint.location)
    if not isinstance(options, dict):
        needed = not all(site.readings and site.readings[0][1].sizes for site in found)
        options = {}
        with contextlib.nullcontext() if needed else contextlib.suppress(ValueError):
            options = read_json(path) if path.is_file() else {}
    return Config(_without(options, assume), path)


def _without(options: Any, assume: Assumptions) -> Any:
    if isinstance(options, dict):
        return {n: _without(each, assume) for n, each in options.items() if not assume.ignores(n)}
    return [_without(each, assume) for each in options] if isinstance(options, list) else options


def _under(key: Key, pattern: re.Pattern[str]) -> bool:
    return any(pattern.fullmatch(part) for part in key)
