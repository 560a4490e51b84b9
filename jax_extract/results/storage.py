"""The result folder: result.json, arrays.safetensors and report.html."""

import contextlib
import dataclasses
import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from jax_extract.common import limits, memory
from jax_extract.common.status import Status
from jax_extract.disk import files, staging
from jax_extract.disk.destination import Destination
from jax_extract.model.base import Model
from jax_extract.numerics.arithmetic import is_exact, pack, to_float, unpack
from jax_extract.results import migration, parts
from jax_extract.results.outcome import Outcome
from jax_extract.results.validation import require_valid

FORMAT_VERSION = 3

RECORD, ARRAYS, REPORT = "result.json", "arrays.safetensors", "report.html"

_PLAIN_FIELDS = [f.name for f in dataclasses.fields(Outcome) if f.name not in ("model", "arrays")]
_OTHER_ARRAYS = ("readout", "predicted", "observed")
_REPORT_START = re.compile(rb'<!doctype html>\s+<html lang="en"><head>[^\n]*?<title>jax-extract: ')
_FIGURES = ("residual", "error_estimate", "detection_floor", "resolution", "noise")


def record(result: Outcome) -> dict[str, Any]:
    """Everything but the arrays."""
    model = result.model
    return {
        "format_version": FORMAT_VERSION,
        "ok": result.ok,
        "heads": getattr(model, "heads", None),
        "queries": result.queries,
        "model": model and parts.encode(model.on_host(), {}),
    } | {name: getattr(result, name) for name in _PLAIN_FIELDS}


def destination(folder: files.PathLike, force: bool) -> Destination:
    names = (RECORD, ARRAYS, REPORT)
    return Destination(files.absolute(folder), names, _recognise, force, ".result-files.json")


def save(result: Outcome, place: Destination, truth: Any) -> None:
    """Write a result, and keep it only if it opens again as the same result."""
    from jax_extract.results.report import render  # Matplotlib is slow to import.

    with place.writing(confirm=lambda: _require_saved(result, place.folder)) as new:
        new.mkdir()
        (new / ARRAYS).write_bytes(_encoded_arrays(result))
        (new / RECORD).write_text(files.to_json(record(result)))
        (new / REPORT).write_text(render(result, truth), encoding="utf-8", errors="replace")


def _encoded_arrays(result: Outcome) -> bytes:
    """Return the content of arrays.safetensors."""
    arrays = dict(result.arrays)
    weights: dict[str, np.ndarray] = {}
    parts.encode(result.model and result.model.on_host(), weights)
    for name, array in weights.items():
        arrays[name] = to_float(array)
        if is_exact(array):
            arrays[f"{name}.exact"] = np.frombuffer(pack(array), dtype=np.uint8)
    contiguous = {name: np.array(array, order="C") for name, array in arrays.items()}
    return safetensors.numpy.save(contiguous)


def _require_saved(result: Outcome, folder: Path) -> None:
    """Raise `OSError` unless `load` gives this result's record, and its arrays bit for bit."""
    try:
        loaded = load(folder)
    except ValueError as error:
        raise OSError(f"the result was not saved, since it would not open: {error}") from error
    found, wanted = (json.loads(files.to_json(record(each))) for each in (loaded, result))
    if found != wanted or _encoded_arrays(loaded) != _encoded_arrays(result):
        raise OSError(f"the result was not saved, since it read back changed from {folder}")


def _recognise(folder: Path) -> list[str]:
    """The files of a result. Each must have the content that its result.json leads us to expect."""
    own, unreadable = [], (KeyError, TypeError, ValueError, OSError, safetensors.SafetensorError)
    with contextlib.suppress(*unreadable):
        saved = files.read_json(folder / RECORD)
        if 1 <= saved["format_version"] <= FORMAT_VERSION and saved["environment"]["jax-extract"]:
            own.append(RECORD)
    if not own:
        return []
    with contextlib.suppress(*unreadable):
        files.require_regular(folder / ARRAYS)
        with safetensors.safe_open(folder / ARRAYS, "numpy") as file:
            if set(file.keys()) - set(_OTHER_ARRAYS) == _names(saved["model"]):
                own.append(ARRAYS)
    with contextlib.suppress(*unreadable):
        page = files.read_bytes(folder / REPORT)
        if _REPORT_START.match(page) and page.rstrip().endswith(b"</footer></body></html>"):
            own.append(REPORT)
    return [name for name in own if staging.is_plain(folder / name)]


def _names(model: dict[str, Any] | None) -> set[str]:
    """The arrays that hold a model with this record."""
    if model is None:
        return set()
    suffixes = ("", ".exact") if model.get("digits") else ("",)
    names = parts.array_names(model) if "part" in model else migration.ARRAY_NAMES[model["kind"]]
    return {name + suffix for name in names for suffix in suffixes}


def load(folder: files.PathLike) -> Outcome:
    folder = files.absolute(folder)
    if not (folder / RECORD).is_file():
        raise ValueError(f"{folder} is not a result folder: it has no {RECORD}")
    saved = files.read_json(folder / RECORD)
    version = saved.get("format_version")
    if type(version) is not int or version < 1:
        raise ValueError(f"{folder / RECORD} is not a result of jax-extract: no format_version")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{folder} has format version {version}, and this release reads up to version "
            f"{FORMAT_VERSION}; upgrade jax-extract"
        )
    try:
        require_valid(saved)
        return _rebuild(saved, _read_arrays(folder / ARRAYS))
    except (
        AttributeError,
        KeyError,
        TypeError,
        ValueError,
        OSError,
        safetensors.SafetensorError,
    ) as error:
        raise ValueError(f"the result in {folder} is damaged: {error}") from error


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    if shortage := memory.shortage(2 * files.require_regular(path)):
        raise ValueError(f"{path.name} {shortage}")
    arrays = safetensors.numpy.load(path.read_bytes())
    for name, array in arrays.items():
        if array.dtype != (np.uint8 if name.endswith(".exact") else np.float64):
            raise ValueError(f"the array {name} cannot be {array.dtype}")
    return arrays


def _rebuild(saved: dict[str, Any], arrays: dict[str, np.ndarray]) -> Outcome:
    if "checked_length" not in saved:
        saved = saved | {"checked_length": _length_checked_by_0_1(saved)}
    saved = {"resolution": None, "tokens": 0, "domain": ""} | saved
    fields = {name: saved[name] for name in _PLAIN_FIELDS}
    fields |= {name: _figure(saved[name]) for name in _FIGURES}
    fields["diagnostics"] = {name: _figure(value) for name, value in saved["diagnostics"].items()}
    fields["status"] = Status(saved["status"])
    if missing := _names(saved["model"]) - arrays.keys():
        raise ValueError(f"{ARRAYS} lacks {', '.join(sorted(missing))}")
    if saved["ok"] and not all(np.isfinite(array).all() for array in arrays.values()):
        raise ValueError("it is called recovered, and holds NaN or infinity")
    model = saved["model"] and _take_model(arrays, saved["model"])
    if saved.get("heads") != getattr(model, "heads", None):
        raise ValueError("heads does not agree with the arrays")
    return Outcome(**fields, model=model, arrays=arrays)


def _length_checked_by_0_1(saved: dict[str, Any]) -> int:
    """Release 0.1.0 did not record it, but always went one beyond its recovery, and to
    a minimum."""
    least = {"attention": 16, "transformer": 32}
    checked = saved["model"] and saved["residual"] is not None
    return max(saved["longest"] + 1, least[saved["model"]["kind"]]) if checked else 0


def _take_model(arrays: dict[str, np.ndarray], record: dict[str, Any]) -> Model:
    digits = record.get("digits")

    def take(name: str) -> np.ndarray:
        rough = arrays.pop(name)
        if max(rough.shape, default=0) > limits.LONGEST_AXIS:
            raise ValueError(f"the array {name} cannot have shape {rough.shape}")
        return (
            unpack(arrays.pop(f"{name}.exact").tobytes()).reshape(rough.shape) if digits else rough
        )

    return parts.decode(record, take) if "part" in record else migration.old_model(record, take)


def _figure(value: float | None) -> float:
    return math.inf if value is None else float(value)
