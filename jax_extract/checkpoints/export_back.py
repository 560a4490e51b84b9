"""A copy of the user's own checkpoint, with recovered layers in place of its own."""

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from jax_extract import files
from jax_extract.checkpoints import hub
from jax_extract.checkpoints.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from jax_extract.checkpoints.catalogue import catalogue
from jax_extract.checkpoints.formats import shard_names
from jax_extract.checkpoints.locate import Checkpoint, checkpoint_of, open_checkpoint
from jax_extract.checkpoints.refactoring import weights_for
from jax_extract.checkpoints.target import Target, target_of
from jax_extract.checkpoints.tree import CheckpointError
from jax_extract.model import canonical
from jax_extract.model.transformer import Transformer
from jax_extract.results.result import Result
from jax_extract.results.truth import judged_length

_OTHER_WEIGHTS = ("*.bin", "*.pt", "*.pth", "*.ot", "*.h5", "*.onnx", "*.gguf", "onnx", "openvino")
"""Copies of a Hugging Face model in other formats, which would keep the old weights."""

_WEIGHTS = (".safetensors", ".msgpack", ".index.json")

_SLACK = 10
"""Times a result's estimated error, or its new dtype's rounding, by which a copy may differ."""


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
    """The copy is read again, and appears in `folder` only if it computes what the results do."""
    checkpoint = checkpoint_of(results[0].source, original, None, assume)
    if files.is_inside(folder, checkpoint.location) or files.is_inside(checkpoint.location, folder):
        raise ValueError(f"{folder} overlaps the checkpoint; choose a folder apart from it")
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise FileExistsError(f"{folder} exists, and a copy replaces nothing; choose another")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".jax-extract-", dir=folder.parent) as scratch:
        fresh, errors = Path(scratch) / "copy", dict[str, float]()
        for result in results:  # Before a large model is copied in vain.
            _target(result, checkpoint, layer)
        location = _copied(checkpoint, fresh)
        for result in results:
            errors |= _rewritten(result, location, checkpoint.assume.given, layer)
        if folder.is_symlink() or folder.exists():
            for entry in fresh.iterdir():
                shutil.move(entry, folder)
        else:
            fresh.rename(folder)
    return Copy(folder / location.relative_to(fresh), errors)


def _target(result: Result, checkpoint: Checkpoint, layer: int | str | None) -> Target:
    found, model = catalogue(checkpoint), result.model
    chosen = found.choose(found.same_as(result.source.get("layer")) if layer is None else layer)
    if model.kind == Transformer.kind or model.outputs != chosen.outputs:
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
    return target_of(checkpoint, chosen, "all", 0, False, "normed" if model.norm else "attention")


def _rewritten(
    result: Result, location: Path, assume: Mapping[str, Any], layer: int | str | None
) -> dict[str, float]:
    def reopened() -> Target:
        return _target(result, open_checkpoint(location, assume=assume), layer)

    target, model = reopened(), canonical.in_floats(result.model)
    storage = target.layer.storage
    for key, array in storage.replaced(weights_for(model, target)).items():
        if overwrite := storage.arrays[key].overwrite:
            overwrite(array)
    error = canonical.compare(reopened().truth(), model, length=judged_length(result))
    rounding = float(ml_dtypes.finfo(np.dtype(target.layer.dtype)).eps)
    if not error <= _SLACK * max(result.error_estimate, rounding * model.width**0.5):
        raise ValueError(
            f"layer {target.name} cannot hold this result, and would miss it by {error:.1e}. The "
            "result has something that the layer lacks: a bias, a residual connection, larger "
            "heads, or another norm or other positions"
        )
    return {target.name: error}


def _copied(checkpoint: Checkpoint, folder: Path) -> Path:
    """Where the copy is opened. Links are followed, so nothing in it leads back to the original."""
    source, beside = checkpoint.location, ["config.json", ADAPTER_CONFIG, ADAPTER_WEIGHTS]
    if source.is_file():
        folder.mkdir()
        for name in {*_with_shards(source), *beside}:
            if (source.parent / name).is_file():
                shutil.copyfile(source.parent / name, folder / name)
        return folder / source.name
    skipped = [".git", ".cache"]
    if read := [source / name for name in hub.WEIGHT_FILES if (source / name).is_file()]:
        weights = {entry.name for entry in source.iterdir() if entry.name.endswith(_WEIGHTS)}
        skipped += [*_OTHER_WEIGHTS, *weights - {*_with_shards(read[0]), ADAPTER_WEIGHTS}]

    def ignored(directory: str, names: list[str]) -> set[str]:
        return (
            shutil.ignore_patterns(*skipped)(directory, names)
            if directory == str(source)
            else set()
        )

    shutil.copytree(source, folder, ignore=ignored, copy_function=shutil.copyfile)
    for directory in (folder, *folder.rglob("*")):  # The original may be read-only.
        directory.chmod(directory.stat().st_mode | 0o200)
    return folder


def _with_shards(file: Path) -> list[str]:
    return [file.name, *(shard_names(file) if file.name.endswith(".index.json") else ())]
