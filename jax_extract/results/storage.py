"""The result folder: result.json, arrays.safetensors and report.html. See docs/results.md."""

import contextlib
import dataclasses
import math
import re
from pathlib import Path
from typing import Any

import mpmath
import numpy as np
import safetensors.numpy

from jax_extract import files, limits, memory, staging
from jax_extract.arithmetic import is_exact, to_float
from jax_extract.canonical import Attention
from jax_extract.destination import Destination
from jax_extract.results.result import Model, Result
from jax_extract.results.validation import require_valid
from jax_extract.status import Status
from jax_extract.transformer import Transformer

FORMAT_VERSION = 1
RECORD, ARRAYS, REPORT = "result.json", "arrays.safetensors", "report.html"

_PLAIN_FIELDS = [f.name for f in dataclasses.fields(Result) if f.name not in ("model", "_arrays")]
_MODEL_ARRAYS = {"attention": ("W", "w", "v", "skip", "offset"), "transformer": ("W", "a", "b")}
_OTHER_ARRAYS = ("readout", "predicted", "observed")
_REPORT_START = re.compile(rb'<!doctype html>\s+<html lang="en"><head>[^\n]*?<title>jax-extract: ')
_LARGEST_EXPONENT = 2**20
"""Of an exact number. 5,000 digits are 2^14 bits, and arithmetic with huge exponents never ends."""
_FIGURES = ("residual", "error_estimate", "detection_floor", "noise")


def record(result: Result) -> dict[str, Any]:
    """Everything but the arrays."""
    model = result.model
    return {
        "format_version": FORMAT_VERSION,
        "ok": result.ok,
        "heads": None if model is None else model.heads,
        "queries": result.queries,
        "model": model and {"kind": type(model).__name__.lower(), "digits": model.digits},
    } | {name: getattr(result, name) for name in _PLAIN_FIELDS}


def destination(folder: files.PathLike, force: bool) -> Destination:
    return Destination(files.absolute(folder), (RECORD, ARRAYS, REPORT), _recognise, force)


def save(result: Result, place: Destination, truth: Any) -> None:
    from jax_extract.results.report import render  # Matplotlib is slow to import.

    arrays = dict(result._arrays)
    for name, array in _model_arrays(result.model).items():
        arrays[name] = to_float(array)
        if is_exact(array):
            arrays[f"{name}.exact"] = _pack(array)
    contiguous = {name: np.array(array, order="C") for name, array in arrays.items()}
    with place.writing() as new:
        new.mkdir()
        (new / ARRAYS).write_bytes(safetensors.numpy.save(contiguous))
        (new / RECORD).write_text(files.to_json(record(result)))
        (new / REPORT).write_text(render(result, truth), encoding="utf-8", errors="replace")


def _recognise(folder: Path) -> list[str]:
    """The files of a result. Each must have the content that its result.json leads us to expect."""
    own, unreadable = [], (KeyError, TypeError, ValueError, OSError, safetensors.SafetensorError)
    with contextlib.suppress(*unreadable):
        saved = files.read_json(folder / RECORD)
        if saved["format_version"] == FORMAT_VERSION and saved["environment"]["jax-extract"]:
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
    suffixes = ("", ".exact") if model["digits"] else ("",)
    return {name + suffix for name in _MODEL_ARRAYS[model["kind"]] for suffix in suffixes}


def load(folder: files.PathLike) -> Result:
    """Open a result that `Result.save` or the command line wrote."""
    folder = files.absolute(folder)
    if not (folder / RECORD).is_file():
        raise ValueError(f"{folder} is not a result folder: it has no {RECORD}")
    saved = files.read_json(folder / RECORD)
    version = saved.get("format_version")
    if type(version) is not int or version < 1:
        raise ValueError(f"{folder / RECORD} is not a result of jax-extract: no format_version")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{folder} has format version {version}, and this release reads version "
            f"{FORMAT_VERSION}; upgrade jax-extract"
        )
    try:
        require_valid(saved)
        return _rebuild(saved, _read_arrays(folder / ARRAYS))
    except (KeyError, TypeError, ValueError, OSError, safetensors.SafetensorError) as error:
        raise ValueError(f"the result in {folder} is damaged: {error}") from error


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    if shortage := memory.shortage(2 * files.require_regular(path)):
        raise ValueError(f"{path.name} {shortage}")
    arrays = safetensors.numpy.load(path.read_bytes())
    for name, array in arrays.items():
        if array.dtype != (np.uint8 if name.endswith(".exact") else np.float64):
            raise ValueError(f"the array {name} cannot be {array.dtype}")
    return arrays


def _rebuild(saved: dict[str, Any], arrays: dict[str, np.ndarray]) -> Result:
    fields = {name: saved[name] for name in _PLAIN_FIELDS}
    fields |= {name: _figure(saved[name]) for name in _FIGURES}
    fields["diagnostics"] = {name: _figure(value) for name, value in saved["diagnostics"].items()}
    fields["status"] = Status(saved["status"])
    if missing := _names(saved["model"]) - arrays.keys():
        raise ValueError(f"{ARRAYS} lacks {', '.join(sorted(missing))}")
    if saved["ok"] and not all(np.isfinite(array).all() for array in arrays.values()):
        raise ValueError("it is called recovered, and holds NaN or infinity")
    model = saved["model"] and _take_model(arrays, saved["model"]["kind"], saved["model"]["digits"])
    if saved.get("heads") != (model and model.heads):
        raise ValueError("heads does not agree with the arrays")
    return Result(**fields, model=model, _arrays=arrays)


def _take_model(arrays: dict[str, np.ndarray], kind: str, digits: int | None) -> Model:
    def take(name: str) -> np.ndarray:
        rough = arrays.pop(name)
        if max(rough.shape, default=0) > limits.LONGEST_AXIS:
            raise ValueError(f"the array {name} cannot have shape {rough.shape}")
        return _unpack(arrays.pop(f"{name}.exact")).reshape(rough.shape) if digits else rough

    parts = {name: take(name) for name in _MODEL_ARRAYS[kind]}
    if parts["W"].ndim == 3:
        limits.whole_number("heads", len(parts["W"]), least=0, most=limits.MAX_HEADS)
        limits.whole_number("width", parts["W"].shape[1], most=limits.MAX_WIDTH)
    return (Transformer if kind == "transformer" else Attention)(**parts, digits=digits)


def _figure(value: float | None) -> float:
    return math.inf if value is None else float(value)


def _model_arrays(model: Model | None) -> dict[str, np.ndarray]:
    if model is None:
        return {}
    if isinstance(model, Transformer):
        return {"W": model.attention.W, "a": model.a, "b": model.b}
    return {name: np.asarray(getattr(model, name)) for name in _MODEL_ARRAYS["attention"]}


def _pack(array: np.ndarray) -> np.ndarray:
    """ASCII words `mantissa:exponent` in hexadecimal, each worth mantissa·2^exponent exactly."""
    parts = (number._mpf_ for number in array.flat)
    words = (
        f"{'-' * sign}{int(mantissa):x}:{int(exponent):x}" for sign, mantissa, exponent, _ in parts
    )
    return np.frombuffer(" ".join(words).encode(), dtype=np.uint8)


def _unpack(data: np.ndarray) -> np.ndarray:
    words = data.tobytes().decode().split()
    pairs = [[int(part, 16) for part in word.split(":")] for word in words]
    if any(max(m.bit_length(), abs(e)) > _LARGEST_EXPONENT for m, e in pairs):
        raise ValueError("an exact number is out of range")
    return np.array([mpmath.ldexp(mpmath.mpmathify(m), e) for m, e in pairs], dtype=object)
