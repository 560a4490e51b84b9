"""All the attention layers of a checkpoint, and the choice of one."""

from typing import NamedTuple, SupportsIndex

from jax_extract.checkpoints.files.locate import Checkpoint
from jax_extract.checkpoints.files.names import unwrapped_name
from jax_extract.checkpoints.files.tree import CheckpointError, natural_order
from jax_extract.checkpoints.layouts.code_bases import NAMING_ADVICE
from jax_extract.checkpoints.layouts.layer import Layer, Unread, usable
from jax_extract.checkpoints.layouts.reading import Reader, lies_in

_AVERAGE = r"(?i)(.*_)?ema(_.*)?"  # What a tree of moving averages is called.


class Catalogue(NamedTuple):
    """A model's own `layers` in natural order, and moving averages, which are used only by name."""

    layers: list[Layer | Unread]
    averaged: list[Layer | Unread]

    def choose(self, wanted: int | str | None) -> Layer:
        """Returns the layer with this name, index or end of a name. With None, the only one."""
        if isinstance(wanted, bool) or not isinstance(wanted, str | SupportsIndex | None):
            raise TypeError(f"layer must be a name or an index, not {wanted!r}")
        found = self.layers if wanted is None else self._matching(wanted)
        if len(found) == 1:
            return found[0] if isinstance(found[0], Layer) else usable(found[0])
        problem = f"{len(found)} layers end in" if found else "there is no layer"
        problem = f"there are {len(found)} layers" if wanted is None else f"{problem} {wanted!r}"
        names = {layer.name for layer in found or self.layers}
        listed = [f"{k} = {each.name}" for k, each in enumerate(self.layers) if each.name in names]
        listing = ", ".join(listed or [layer.name for layer in self.averaged])
        raise CheckpointError(f"{problem}; choose with --layer: {listing}")

    def same_as(self, name: str | None) -> str | None:
        """Returns a saved layer's name here, if it is here. Wrappers in a name do not count."""
        names = [layer.name for layer in self.layers + self.averaged]
        if name is None or name in names:
            return name
        same = [each for each in names if unwrapped_name(each) == unwrapped_name(name)]
        return same[0] if len(same) == 1 else None

    def _matching(self, wanted: int | str) -> list[Layer | Unread]:
        """Returns the layer with this name, or else this index, or else all whose names end so."""
        if named := [layer for layer in self.layers + self.averaged if layer.name == wanted]:
            return named[:1]
        if str(wanted).lstrip("-").isdecimal():
            return self.layers[int(wanted) :][:1] if str(wanted).isdecimal() else []
        end = unwrapped_name(wanted)
        own, averaged = (
            [layer for layer in layers if end and unwrapped_name(layer.name)[-len(end) :] == end]
            for layers in (self.layers, self.averaged)
        )
        return own or averaged


def catalogue(checkpoint: Checkpoint) -> Catalogue:
    """Finds the checkpoint's layers. It is refused if not even the shape of one is clear."""
    reader = Reader(checkpoint)
    found = [layer for candidate in reader.candidates for layer in reader.layers_at(candidate)]
    found.sort(key=lambda layer: natural_order(layer.name))
    if not any(isinstance(layer, Layer) for layer in found):
        if reason := found[0].obstacle if found else reader.families[None].refusal:
            raise CheckpointError(f"{checkpoint.location} cannot be extracted: {reason}")
        raise CheckpointError(
            f"no attention layer was recognised among the {len(checkpoint.tree)} arrays of "
            f"{checkpoint.location}; if it has one, {NAMING_ADVICE}"
        )
    own = [layer for layer in found if not lies_in(layer.prefix, _AVERAGE)]
    return Catalogue(own, [layer for layer in found if lies_in(layer.prefix, _AVERAGE)])
