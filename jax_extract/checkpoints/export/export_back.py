"""A copy of the user's own checkpoint, with recovered layers in place of its own."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from jax_extract.checkpoints.export import balancing, copying
from jax_extract.checkpoints.export.aligning import aligned
from jax_extract.checkpoints.export.factors import Factors, factors_of, weights_of
from jax_extract.checkpoints.export.refactoring import refactored
from jax_extract.checkpoints.files.locate import Checkpoint, checkpoint_of, open_checkpoint
from jax_extract.checkpoints.files.orbax_paths import require_restorable
from jax_extract.checkpoints.files.tree import CheckpointError
from jax_extract.checkpoints.layouts.catalogue import catalogue
from jax_extract.checkpoints.layouts.scoring import UNRECORDED
from jax_extract.checkpoints.running.target import Target, target_of
from jax_extract.common import limits
from jax_extract.disk import files
from jax_extract.disk.destination import Destination
from jax_extract.model import canonical, comparison
from jax_extract.model.attention import Attention
from jax_extract.model.transformer import Transformer
from jax_extract.results.result import Result
from jax_extract.results.truth import judged_length

_SLACK = 10
"""Times a result's own error, or its new dtype's rounding, by which a copy may differ."""

_COARSEST_ROUNDING = 1e-2
"""Rounding to bfloat16 moves a head by less than this, at any width."""


class Copy(NamedTuple):
    """`errors` are those of each rewritten layer against its result."""

    location: Path
    errors: dict[str, float]


def export_back(
    results: Sequence[Result],
    folder: Path,
    original: files.PathLike,
    layer: int | str | None,
    assume: Mapping[str, Any] | None,
) -> Copy:
    """Write the copy, whole or not at all. It stays only if it computes what the results do."""
    checkpoint = checkpoint_of(results[0].source, original, None, assume)
    plan = copying.plan_for(checkpoint)
    if files.is_inside(folder, checkpoint.location) or files.is_inside(checkpoint.location, folder):
        raise ValueError(f"{folder} overlaps the checkpoint; choose a folder apart from it")
    if plan.is_orbax:
        require_restorable(folder)
    place = Destination(folder, (plan.marker,), recognise=lambda _: [], force=False)
    try:
        place.require_unused()
    except FileExistsError:
        raise FileExistsError(
            f"{folder} exists, and a copy replaces nothing; choose another"
        ) from None
    for result in results:  # Before a large model is copied in vain.
        _target(result, checkpoint, layer)
    errors: dict[str, float] = {}

    def opened(copy: Path) -> Checkpoint:
        return open_checkpoint(copy / plan.weights, assume=checkpoint.assume.given)

    def confirm() -> None:
        copy = opened(folder)
        for result in results:
            target = _target(result, copy, layer)
            errors[target.name] = _confirmed_error(result, target)

    with place.writing(confirm=confirm) as new:
        for name in plan.names:  # Only content is copied, since the original may be read-only.
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(plan.root / name, new / name)
        for result in results:
            _rewrite(result, _target(result, opened(new), layer))
    return Copy(folder / plan.opened, errors)


def _target(result: Result, checkpoint: Checkpoint, layer: int | str | None) -> Target:
    found, model = catalogue(checkpoint), result.model
    chosen = found.choose(found.same_as(result.source.get("layer")) if layer is None else layer)
    if isinstance(model, Transformer) or model.outputs != chosen.outputs:
        raise ValueError(
            f"layer {chosen.name} has {chosen.outputs} outputs, and the result must hold them all; "
            "extract with --readout all"
        )
    if model.width != chosen.width or model.heads > chosen.heads:
        raise ValueError(
            f"the result has {model.heads} heads of width {model.width}, and layer {chosen.name} "
            f"{chosen.heads} of width {chosen.width}"
        )
    if chosen.storage.merged:
        raise CheckpointError(f"layer {chosen.name} has adapters; merge them into a copy first")
    if not all(leaf.overwrite for leaf in chosen.storage.arrays.values()):
        raise CheckpointError("copies are written as safetensors, msgpack, npz or Orbax only")
    return target_of(checkpoint, chosen, "all", 0, False, _scope(model))


def _rewrite(result: Result, target: Target) -> None:
    """Put the result in place of the target's layer, in the target's own files."""
    model = canonical.in_floats(result.model)
    storage = target.layer.storage
    weights = weights_of(_factors(result, target), np.asarray(model.offset), target)
    for key, array in storage.replaced(weights).items():
        if overwrite := storage.arrays[key].overwrite:
            overwrite(array)


def _factors(result: Result, target: Target) -> Factors:
    """Return factors for the result that are right under whatever positions the layer is given."""
    model = canonical.in_floats(result.model)
    allowed = _allowed_error(result, target)
    aim = allowed / 3  # The rest is left for rounding, and for measuring in other units.
    # The scores at distance 0, which are what is aligned, do not show a head's positions.
    if not (model.positions and _error(result, target) > allowed) and (
        factors := aligned(model, factors_of(target), aim)
    ):
        return factors
    # A black box's positions were measured, and a checkpoint's are known if it records them.
    was_assumed = UNRECORDED in " ".join(result.source.get("notes", ()))
    is_assumed = UNRECORDED in (target.layer.assumption or "")
    if not (was_assumed and is_assumed) or target.layer.assume.rotary is not None:
        return refactored(model, target)
    source = _source_layer(result)
    if (
        source
        and source.layer.storage.shape == target.layer.storage.shape
        and (factors := aligned(model, factors_of(source), aim))
    ):
        return factors
    raise ValueError(
        f"the result is not that of layer {target.name}, and the layer that it came from is gone, "
        "has changed or has another shape. New factors would be wrong if the model applies rotary "
        "positions, which these arrays do not record; if it applies none, give --assume rotary=0"
    )


def _source_layer(result: Result) -> Target | None:
    """Open the layer that the result was extracted from, if it is still there."""
    if "path" not in result.source:
        return None
    try:
        checkpoint = checkpoint_of(result.source, result.source["path"], None, None)
        chosen = catalogue(checkpoint).choose(result.source["layer"])
        return target_of(checkpoint, chosen, "all", 0, False, _scope(result.model))
    except (ValueError, OSError):
        return None


def _scope(model: Attention) -> str:
    return "normed" if model.norm else "attention"


def _confirmed_error(result: Result, target: Target) -> float:
    """Return how far a rewritten layer is from its result, unless that is too far."""
    error = _error(result, target)
    if not error <= _allowed_error(result, target):
        raise ValueError(
            f"layer {target.name} cannot hold this result, and would miss it by {error:.1e}. The "
            "result has something that the layer lacks: a bias, a residual connection, larger "
            "heads, or another norm or other positions"
        )
    return error


def _error(result: Result, target: Target) -> float:
    """Compare a layer with the result, in raw units and with outlier coordinates balanced."""
    model, layer = canonical.in_floats(result.model), target.truth()
    length = judged_length(result)
    error = comparison.compare(layer, model, length=length)
    if model.norm:  # It sets the units itself.
        return error
    units = balancing.outlier_units(model, _allowed_error(result, target))
    if (units == 1).all():
        return error
    return max(
        error, comparison.compare(layer.rescaled(units), model.rescaled(units), length=length)
    )


def _allowed_error(result: Result, target: Target) -> float:
    """Return how far the target's layer may be from the result once it holds it.

    A layer's heads are too small to hold a result's noise, so the result's own error is allowed.
    An estimate over the tolerance, which only the true weights or the user overrule, says nothing.
    """
    tolerance = result.settings.get("tolerance") or limits.DEFAULT_TOLERANCE
    own = min(tolerance, result.error_estimate)
    if "check_status" in result.source:
        own = max(own, result.source.get("error") or 0.0)
    precision = float(ml_dtypes.finfo(np.dtype(target.layer.dtype)).eps)
    rounding = min(precision * result.model.width**0.5, _COARSEST_ROUNDING)
    return _SLACK * max(own, rounding)
