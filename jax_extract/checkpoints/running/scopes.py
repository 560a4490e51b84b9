"""Any scope of a checkpoint: one layer's attention, or whole blocks."""

from typing import Any

from jax_extract.checkpoints.files.locate import Checkpoint
from jax_extract.checkpoints.layouts.catalogue import catalogue
from jax_extract.checkpoints.running.stacks import WHOLE_SCOPES, StackTarget, stack_of
from jax_extract.checkpoints.running.target import Target, target_of


def scope_of(
    checkpoint: Checkpoint,
    scope: str,
    layer: int | str | None,
    readout: Any,
    seed: int,
    transformer: bool = False,
) -> Target | StackTarget:
    if scope not in WHOLE_SCOPES:
        chosen = catalogue(checkpoint).choose(layer)
        return target_of(checkpoint, chosen, readout, seed, transformer, scope)
    if transformer:
        raise ValueError(f"--transformer does not go with --scope {scope}")
    return stack_of(checkpoint, layer, scope, readout)
