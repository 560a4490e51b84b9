"""Writes and opens the folder of a result: result.json, arrays.safetensors and report.html."""

import contextlib
import dataclasses
import functools
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from jax_extract.common import limits, memory
from jax_extract.disk import files
from jax_extract.disk.destination import Destination
from jax_extract.model import parts
from jax_extract.numerics.arithmetic import decode_exact, encode_exact, is_exact, to_float
from jax_extract.results import migration, validation
from jax_extract.results.outcome import Outcome

FORMAT_VERSION = 3

RECORD = "result.json"
ARRAYS = "arrays.safetensors"
REPORT = "report.html"
_MANIFEST = ".result-files.json"

_OUR_PAGE = re.compile(rb"<!doctype html>\s+<html[^\n]*<title>jax-extract: .*</html>\s*", re.DOTALL)


def record(result: Outcome) -> dict[str, Any]:
    """Returns the content of result.json, which is everything but the arrays."""
    return {
        "format_version": FORMAT_VERSION,
        "ok": result.ok,
        "heads": _heads(result.model),
        "queries": result.queries,
        "model": parts.encode(result.model, {}),
    } | {name: getattr(result, name) for name in validation.PLAIN_FIELDS}


def destination(folder: files.PathLike, force: bool) -> Destination:
    """Returns the place for a result. `force` allows an earlier result to be replaced."""
    names = (RECORD, ARRAYS, REPORT)
    return Destination(files.absolute(folder), names, _files_of_result, force, _MANIFEST)


def save(result: Outcome, place: Destination, truth: Any) -> None:
    """Writes a result, and keeps it only if it opens again as the same result."""
    from jax_extract.results.report import render  # Matplotlib is slow to import.

    text = files.to_json(record(result))
    arrays = _encoded_arrays(result)

    def confirm() -> None:
        try:
            loaded = load(place.folder)
        except ValueError as error:
            raise OSError(f"the result was not saved, since it would not open: {error}") from error
        same_record = json.loads(files.to_json(record(loaded))) == json.loads(text)
        if not same_record or _encoded_arrays(loaded) != arrays:
            raise OSError(f"the result was not saved, since it read back changed: {place.folder}")

    with place.writing(confirm) as new:
        new.mkdir()
        (new / ARRAYS).write_bytes(arrays)
        (new / RECORD).write_text(text)
        (new / REPORT).write_text(render(result, truth), encoding="utf-8", errors="replace")


def load(folder: files.PathLike) -> Outcome:
    """Opens a result of any format version, or raises a `ValueError` that names what is wrong."""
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
        return _rebuilt(saved, _read_arrays(folder / ARRAYS))
    except KeyError as error:
        raise ValueError(f"the result in {folder} is damaged: {error} is missing") from error
    except (TypeError, ValueError, OverflowError, OSError, safetensors.SafetensorError) as error:
        raise ValueError(f"the result in {folder} is damaged: {error}") from error


def _heads(model: Any) -> int | None:
    return model and sum(layer.heads for layer in parts.attention_layers(model))


def _encoded_arrays(result: Outcome) -> bytes:
    """Returns the content of arrays.safetensors."""
    arrays = dict(result.arrays)
    parts.encode(result.model, arrays)
    encoded = {name: np.array(to_float(array), order="C") for name, array in arrays.items()}
    for name, array in arrays.items():
        if is_exact(array):
            encoded[f"{name}.exact"] = np.frombuffer(encode_exact(array), dtype=np.uint8)
    return safetensors.numpy.save(encoded)


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    if shortage := memory.shortage(2 * files.require_regular(path)):
        raise ValueError(f"{path.name} {shortage}")
    arrays = {}
    for name, entry in safetensors.deserialize(path.read_bytes()):
        code, dtype = ("U8", "uint8") if name.endswith(".exact") else ("F64", "<f8")
        if entry["dtype"] != code:
            raise ValueError(f"the array {name} cannot be {entry['dtype']}")
        arrays[name] = np.frombuffer(entry["data"], dtype).reshape(entry["shape"])
    return arrays


def _rebuilt(saved: dict[str, Any], arrays: dict[str, np.ndarray]) -> Outcome:
    """Returns the result that a record and its arrays hold."""
    result = validation.outcome_of(saved)
    for name, array in arrays.items():
        if result.ok and not np.isfinite(array).all():
            raise ValueError(f"it is called recovered, and {name} holds NaN or infinity")
    decode = parts.decode if saved["format_version"] == FORMAT_VERSION else migration.old_model
    model = None if result.model is None else decode(result.model, functools.partial(_take, arrays))
    if saved["heads"] != _heads(model):
        raise ValueError("heads does not agree with the arrays")
    if unused := [name for name in arrays if name.startswith("model.")]:
        raise ValueError(f"the model has no place for the array {min(unused)}")
    return dataclasses.replace(result, model=model, arrays=arrays)


def _take(arrays: dict[str, np.ndarray], name: str) -> np.ndarray:
    """Removes an array and returns it, in mpmath numbers if it was also saved exactly."""
    array = arrays.pop(name)
    if max(array.shape, default=0) > limits.LONGEST_AXIS:
        raise ValueError(f"the array {name} cannot have shape {array.shape}")
    exact = arrays.pop(f"{name}.exact", None)
    return array if exact is None else decode_exact(exact.tobytes()).reshape(array.shape)


def _files_of_result(folder: Path) -> list[str]:
    """Lists the files of a result that opens. Those that the releases wrote have no manifest."""
    own = []
    with contextlib.suppress(ValueError, OSError):
        load(folder)
        own += [RECORD, ARRAYS]
        if _OUR_PAGE.fullmatch(files.read_bytes(folder / REPORT)):
            own.append(REPORT)
    return own
