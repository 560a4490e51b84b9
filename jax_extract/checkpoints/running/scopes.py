"""Any scope of a checkpoint: one layer's attention, or whole blocks."""

from typing import Any

from jax_extract.checkpoints.files.locate import Checkpoint
from jax_extract.checkpoints.layouts.catalogue import catalogue
from jax_extract.checkpoints.running.stacks import WHOLE_SCOPES, StackTarget, stack_of
from jax_extract.checkpoints.running.target import Target, target_of


def scope_of(
    checkpoint: Checkpoint, scope: str, layer: int | str | None, readout: Any, seed: int
) -> Target | StackTarget:
    """Returns the target that the arguments of `Oracle.from_checkpoint` describe."""
    if scope in WHOLE_SCOPES:
        return stack_of(checkpoint, layer, scope, readout)
    return target_of(checkpoint, catalogue(checkpoint).choose(layer), readout, seed, False, scope)
