"""`export`: decides whether a result may be exported, and hands it to one of two writers."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jax_extract.common.status import Status
from jax_extract.disk import files
from jax_extract.model import canonical
from jax_extract.model.heads import ONLY_HEADS, Heads
from jax_extract.model.stack import Stack
from jax_extract.results.result import Result


@dataclasses.dataclass(frozen=True)
class Export:
    """What `export` wrote.

    Attributes:
        folder: The checkpoint. For the copy of a single file, this is that file.
        module: The Flax module that the checkpoint is for.
        arguments: Its constructor's arguments, also saved as module.json.
        skip: The file of the residual term [width, outputs], if there is one and the module has
            no place for it. Add `X @ skip` to its output.
        errors: In a copy of a checkpoint, how far each rewritten layer is from its result.
    """

    folder: Path
    module: str
    arguments: dict[str, Any]
    skip: Path | None
    errors: dict[str, float] = dataclasses.field(default_factory=dict)


def export(
    result: Result | Sequence[Result],
    folder: files.PathLike,
    *,
    force: bool = False,
    into: files.PathLike | None = None,
    layer: int | str | None = None,
    assume: Mapping[str, Any] | None = None,
    unconfirmed: bool = False,
) -> Export:
    """Writes a recovered model as an Orbax checkpoint for Flax, or into a copy of a checkpoint.

    Bare attention is written for `flax.linen.MultiHeadDotProductAttention`, attention with a norm
    or positions for `jax_extract_models.RecoveredAttention`, and a Transformer for
    `jax_extract_models.OneLayerTransformer`, in float64 and factored at the recovered rank.
    A replica is written for `jax_extract_models.RecoveredStack`.
    What is written is read back, and kept only if it computes what the result does.

    Args:
        result: A recovered result. With `into`, several may be given, each for its own layer.
        folder: A new or empty folder, or that of an earlier export.
        force: Whether to replace an earlier export. A copy never replaces anything.
        into: A checkpoint to copy, in its own layout and dtype, with the result in place of one of
            its layers. The original is only read.
        layer: That layer's name or index. By default it is the one that the result came from.
        assume: What the checkpoint does not record, as for `Oracle.from_checkpoint`.
        unconfirmed: Whether to export a result whose status is `UNCONFIRMED`.

    Returns:
        Where the checkpoint is, and how to load it.
    """
    # These import Flax and Orbax, which takes seconds.
    from jax_extract.checkpoints.export import rewriting, standalone

    folder = files.absolute(folder)
    if into is None:
        if layer is not None or assume:
            raise ValueError("a layer and assumptions describe the checkpoint to export into")
        flax = standalone.write(_exportable(result, unconfirmed), folder, force)
        skip = None if flax.skip is None else folder / standalone.SKIP
        return Export(folder, flax.module, flax.arguments, skip)
    given = result if isinstance(result, Sequence) else [result]
    results = [_exportable(each, unconfirmed) for each in given]
    if any(isinstance(each.model, Stack) for each in results):
        raise ValueError("a replica becomes a Flax module of its own; leave out into (--into)")
    if not results or (len(results) > 1 and layer is not None):
        raise ValueError("give one result for a named layer, or several for their own layers")
    location, errors = rewriting.write_copy(results, folder, into, layer, assume)
    return Export(location, "the checkpoint's own", {}, None, errors)


def _exportable(result: Any, unconfirmed: bool) -> Result:
    """Returns the result with its model in float64, or says why it is not exported."""
    if not isinstance(result, Result):
        raise TypeError(f"expected a Result, not {type(result).__name__}")
    if result.model is None or result.status not in (Status.RECOVERED, Status.UNCONFIRMED):
        raise ValueError(f"the result is not a recovered model ({result.status}) to export")
    if not (result.ok or unconfirmed):
        raise ValueError(
            "the result is unconfirmed: its model fits the answers, but may be wrong. To export "
            "it anyway, give unconfirmed=True (--unconfirmed)"
        )
    if isinstance(result.model, Heads):
        raise ValueError(f"a result of extract_heads is not exported. {ONLY_HEADS}")
    if not (hasattr(result.model, "heads") or isinstance(result.model, Stack)):
        raise ValueError(f"only attention or a whole replica is exported, and not {result.model}")
    model = canonical.in_floats(result.model)
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(model)):
        raise ValueError("the result's model holds NaN or infinity, so it is not exported")
    return dataclasses.replace(result, model=model)
