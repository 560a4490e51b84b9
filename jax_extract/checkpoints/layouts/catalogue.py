"""All the attention layers of a checkpoint, and the choice of one."""

import dataclasses
import re

from jax_extract.checkpoints.files.adapters import merge_adapters
from jax_extract.checkpoints.files.locate import Checkpoint
from jax_extract.checkpoints.files.names import unwrapped_name
from jax_extract.checkpoints.files.tree import CheckpointError, Key, natural
from jax_extract.checkpoints.layouts import config as declaring
from jax_extract.checkpoints.layouts.config_file import read_config, without_ignored
from jax_extract.checkpoints.layouts.finding import Site, sites
from jax_extract.checkpoints.layouts.known import NAMING, known_layouts
from jax_extract.checkpoints.layouts.layer import Layer, Unread
from jax_extract.checkpoints.layouts.modules import Modules
from jax_extract.checkpoints.layouts.reading import Context, layers_at, name_of
from jax_extract.checkpoints.layouts.strays import Loose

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
        return found if isinstance(found, Layer) else usable(found)

    def same_as(self, name: str | None) -> str | None:
        """Return a saved layer's name here, if it is here. Wrappers in a name do not count."""
        if name is None or any(each.name == name for each in self.every):
            return name
        same = [e.name for e in self.every if unwrapped_name(e.name) == unwrapped_name(name)]
        return same[0] if len(same) == 1 else None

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
        end = (
            ()
            if wanted is None or str(wanted).lstrip("-").isdecimal()
            else unwrapped_name(str(wanted))
        )
        ending = [
            [layer for layer in layers if end and unwrapped_name(layer.name)[-len(end) :] == end]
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


def usable(layer: Layer | Unread) -> Layer:
    """Return the layer, unless there is a reason why it cannot be extracted."""
    if isinstance(layer, Unread) or layer.obstacle:
        raise CheckpointError(f"layer {layer.name} cannot be extracted: {layer.obstacle}")
    return layer


def catalogue(checkpoint: Checkpoint) -> Catalogue:
    """Find the checkpoint's layers. It is refused if not even the shape of one is clear."""
    every, context = _survey(checkpoint)
    found = list[Layer | Unread]()
    for site in every:
        try:
            found += list(layers_at(site, context))
        except CheckpointError as error:
            found.append(Unread(name_of(site), site.prefix, str(error)))
    found.sort(key=lambda layer: natural(layer.name))
    if not any(isinstance(layer, Layer) for layer in found):
        if reason := found[0].obstacle if found else context.declarations[None].refusal:
            raise CheckpointError(f"{checkpoint.location} cannot be extracted: {reason}")
        raise CheckpointError(
            f"no attention layer was recognised among the {len(checkpoint.tree)} arrays of "
            f"{checkpoint.location}; if it has one, {NAMING}"
        )
    own = [layer for layer in found if not _under(layer.prefix, _EMA)]
    return Catalogue(own, [layer for layer in found if _under(layer.prefix, _EMA)])


def _survey(checkpoint: Checkpoint) -> tuple[list[Site], Context]:
    """Return where the layers are, and all that is worked out once for all of them."""
    assume = checkpoint.assume
    whole = read_config(checkpoint)
    options = without_ignored(declaring.without_declaration(whole.options, assume), assume)
    config = whole._replace(options=options)
    is_unknown = declaring.type_refusal(whole.options) is not None

    tree = {key: leaf for key, leaf in checkpoint.tree.items() if not _under(key, _OPTIMISER)}
    adapted = merge_adapters(
        tree, checkpoint.folder, assume, declaring.declared_name(options) or None
    )
    modules = Modules(adapted.tree)
    every = sites(modules, known_layouts(assume, declaring.declared_family(options)))
    stacks = (None, *declaring.STACKS)
    return every, Context(
        adapted=adapted,
        modules=modules,
        loose=Loose(adapted.tree, {site.prefix for site in every}),
        declarations={name: declaring.declaration_of(config, name, assume) for name in stacks},
        assume=assume,
        ignored_type=declaring.declared_name(whole.options) if is_unknown else None,
    )


def _under(key: Key, pattern: re.Pattern[str]) -> bool:
    return any(pattern.fullmatch(part) for part in key)
