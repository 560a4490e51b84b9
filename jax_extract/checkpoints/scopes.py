"""Any scope of a checkpoint: one layer's attention, or whole blocks."""

from typing import Any

from jax_extract.checkpoints.locate import open_checkpoint
from jax_extract.checkpoints.stacks import WHOLE_SCOPES, StackTarget, stack_of
from jax_extract.checkpoints.target import Target, open_target
from jax_extract.files import PathLike


def open_scope(
    path: PathLike,
    scope: str,
    *,
    layer: int | str | None,
    step: int | None,
    readout: Any,
    seed: int,
    transformer: bool = False,
) -> Target | StackTarget:
    if scope not in WHOLE_SCOPES:
        choice: dict[str, Any] = {"layer": layer, "step": step, "readout": readout, "seed": seed}
        return open_target(path, **choice, transformer=transformer, scope=scope)
    if transformer:
        raise ValueError(f"--transformer does not go with --scope {scope}")
    return stack_of(open_checkpoint(path, step), layer, scope, readout)
