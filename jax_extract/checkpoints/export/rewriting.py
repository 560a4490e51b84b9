"""Copies the user's checkpoint, and rewrites some of its layers in the copy with recovered ones.

The copy is opened again once it is in place, and stays only if each rewritten layer is its result.
"""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from jax_extract.checkpoints.export import copying
from jax_extract.checkpoints.export.aligning import aligned
from jax_extract.checkpoints.export.factors import Factors, factors_of_layer, weights_for_layer
from jax_extract.checkpoints.export.new_factors import new_factors
from jax_extract.checkpoints.files.locate import Checkpoint, checkpoint_of, open_checkpoint
from jax_extract.checkpoints.files.tree import CheckpointError
from jax_extract.checkpoints.layouts.catalogue import catalogue
from jax_extract.checkpoints.layouts.scoring import UNRECORDED
from jax_extract.checkpoints.running.target import Target, target_of
from jax_extract.disk.files import PathLike
from jax_extract.results.balancing import balanced_error
from jax_extract.results.result import Result
from jax_extract.results.truth import judged_length

_SLACK = 10  # Times a result's own error, or its new dtype's rounding, by which a copy may differ.
_COARSEST_ROUNDING = 1e-2  # Rounding to bfloat16 moves a head by less than this, at any width.


def write_copy(
    results: Sequence[Result],
    folder: Path,
    original: PathLike,
    layer: int | str | None,
    assume: Mapping[str, Any] | None,
) -> tuple[Path, dict[str, float]]:
    """Writes the copy for float64 results, whole or not at all.

    Returns:
        The path that the user's code opens, and each rewritten layer's error against its result.
    """
    checkpoint = checkpoint_of(results[0].source, original, None, assume)
    plan = copying.plan_for(checkpoint)
    place = copying.destination(plan, checkpoint, folder)
    for result in results:  # Any refusal comes before a large model is copied in vain.
        _target(result, checkpoint, layer)
    errors: dict[str, float] = {}

    def confirm() -> None:
        copy = open_checkpoint(folder / plan.weights, assume=checkpoint.assume.given)
        for result in results:
            target = _target(result, copy, layer)
            errors[target.name] = _error(result, target)
            if not errors[target.name] <= _allowed_error(result, target):
                raise ValueError(
                    f"layer {target.name} cannot hold this result, and would miss it by "
                    f"{errors[target.name]:.1e}. The result has something that the layer lacks: a "
                    "bias, a residual connection, larger heads, or another norm or other positions"
                )

    with place.writing(confirm) as new:
        for name in plan.names:  # Only content is copied, since the original may be read-only.
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(plan.root / name, new / name)
        for result in results:
            copy = open_checkpoint(new / plan.weights, assume=checkpoint.assume.given)
            _rewrite(result, _target(result, copy, layer))
    return folder / plan.opened, errors


def _target(result: Result, checkpoint: Checkpoint, layer: int | str | None) -> Target:
    """Opens the layer that the result is to replace, unless it plainly cannot."""
    model = result.model
    layers = catalogue(checkpoint)
    chosen = layers.choose(layers.same_as(result.source.get("layer")) if layer is None else layer)
    if model.attention.outputs != chosen.outputs:
        raise ValueError(
            f"layer {chosen.name} has {chosen.outputs} outputs, and the result must hold them all; "
            "extract with --readout all"
        )
    if model.width != chosen.width or model.heads > chosen.heads:
        raise ValueError(
            f"the result has {model.heads} heads of width {model.width}, and layer {chosen.name} "
            f"{chosen.heads} of width {chosen.width}"
        )
    if not (model.attention.is_plain and chosen.is_plain):
        raise ValueError(
            "a layer with normalised queries and keys, a cap, sinks or a norm after it becomes a "
            "Flax module of its own; leave out into (--into)"
        )
    if chosen.storage.merged:
        raise CheckpointError(f"layer {chosen.name} has adapters; merge them into a copy first")
    if not all(leaf.overwrite for leaf in chosen.storage.arrays.values()):
        raise CheckpointError("copies are written as safetensors, msgpack, npz or Orbax only")
    return target_of(checkpoint, chosen, "all", 0, False, "normed" if model.norm else "attention")


def _rewrite(result: Result, target: Target) -> None:
    """Puts the result in place of the target's layer, in the target's own files."""
    storage = target.layer.storage
    weights = weights_for_layer(_factors(result, target), result.model.output_bias, target)
    for key, array in storage.replaced(weights).items():
        if overwrite := storage.arrays[key].overwrite:
            overwrite(array)


def _factors(result: Result, target: Target) -> Factors:
    """Returns factors for the result that are right under whatever positions the layer is given."""
    model = result.model
    allowed = _allowed_error(result, target)
    aim = allowed / 3  # The rest is left for rounding, and for measuring in other units.
    # Aligning sees only the scores at distance 0, so it needs the positions to agree already.
    same_positions = not model.positions or _error(result, target) <= allowed
    if same_positions and (factors := aligned(model, factors_of_layer(target), aim)):
        return factors
    # A black box's positions were measured, and a checkpoint's are known if it records them.
    was_assumed = UNRECORDED in " ".join(result.source.get("notes", ()))
    is_assumed = UNRECORDED in (target.layer.assumption or "")
    if not (was_assumed and is_assumed) or target.layer.assume.rotary is not None:
        return new_factors(model, target)
    source = _source_factors(result, target)
    if source and (factors := aligned(model, source, aim)):
        return factors
    raise ValueError(
        f"the result is not that of layer {target.name}, and the layer that it came from is gone, "
        "has changed or has another shape. New factors would be wrong if the model applies rotary "
        "positions, which these arrays do not record; if it applies none, give --assume rotary=0"
    )


def _source_factors(result: Result, target: Target) -> Factors | None:
    """Returns the factors of the result's own layer, if it is there and has the target's shape."""
    try:
        checkpoint = checkpoint_of(result.source, result.source["path"], None, None)
        chosen = catalogue(checkpoint).choose(result.source["layer"])
        scope = "normed" if result.model.norm else "attention"
        source = target_of(checkpoint, chosen, "all", 0, False, scope)
    except (KeyError, ValueError, OSError):
        return None
    return factors_of_layer(source) if chosen.storage.shape == target.layer.storage.shape else None


def _error(result: Result, target: Target) -> float:
    """Returns how far the target's layer is from the result."""
    noise = _allowed_error(result, target)
    return balanced_error(target.truth().attention, result.model, judged_length(result), noise)


def _allowed_error(result: Result, target: Target) -> float:
    """Returns how far the target's layer may be from the result once it holds it.

    A layer's heads are too small to hold a result's noise, so the result's own error is allowed.
    An estimate over the tolerance, which only the true weights or the user overrule, says nothing.
    """
    own = min(result.tolerance, max(result.error_estimate, result.known_error))
    precision = float(ml_dtypes.finfo(np.dtype(target.layer.dtype)).eps)
    rounding = min(precision * result.model.width**0.5, _COARSEST_ROUNDING)
    return _SLACK * max(own, rounding)
