"""The result folder: result.json, arrays.safetensors and report.html. See docs/results.md."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import mpmath
import numpy as np
import safetensors.numpy

from jax_extract import files
from jax_extract.arithmetic import is_exact, to_float
from jax_extract.canonical import Attention
from jax_extract.results.result import Model, Result
from jax_extract.status import Status
from jax_extract.transformer import Transformer

FORMAT_VERSION = 1
RECORD, ARRAYS, REPORT = "result.json", "arrays.safetensors", "report.html"

_PLAIN_FIELDS = [f.name for f in dataclasses.fields(Result) if f.name not in ("model", "_arrays")]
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


def save(result: Result, folder: files.PathLike, *, force: bool, truth: Any) -> None:
    from jax_extract.results.report import render  # Matplotlib is slow to import.

    folder = files.absolute(folder)
    files.require_free(folder, force, RECORD)
    arrays = dict(result._arrays)
    for name, array in _model_arrays(result.model).items():
        arrays[name] = to_float(array)
        if is_exact(array):
            arrays[f"{name}.exact"] = _pack(array)
    contiguous = {name: np.array(array, order="C") for name, array in arrays.items()}
    with files.staged(folder, keep=True) as new:
        new.mkdir()
        (new / ARRAYS).write_bytes(safetensors.numpy.save(contiguous))
        (new / RECORD).write_text(files.to_json(record(result)))
        (new / REPORT).write_text(render(result, truth), encoding="utf-8")


def load(folder: files.PathLike) -> Result:
    """Open a result that `Result.save` or the command line wrote."""
    folder = files.absolute(folder)
    if not (folder / RECORD).is_file():
        raise ValueError(f"{folder} is not a result folder: it has no {RECORD}")
    saved = files.read_json(folder / RECORD)
    if (version := saved.get("format_version")) != FORMAT_VERSION:
        raise ValueError(
            f"{folder} has format version {version!r}, and this release reads version "
            f"{FORMAT_VERSION}; upgrade jax-extract"
        )
    try:
        return _rebuild(saved, folder)
    except (KeyError, TypeError, ValueError, OSError, safetensors.SafetensorError) as error:
        raise ValueError(
            f"the result in {folder} is damaged ({type(error).__name__}: {error})"
        ) from error


def _rebuild(saved: dict[str, Any], folder: Path) -> Result:
    arrays = safetensors.numpy.load((folder / ARRAYS).read_bytes())

    def take(name: str) -> np.ndarray:
        rough = arrays.pop(name)
        return _unpack(arrays.pop(f"{name}.exact")).reshape(rough.shape) if digits else rough

    model: Model | None = None
    if saved["model"] is not None:
        digits = saved["model"]["digits"]
        if saved["model"]["kind"] == "transformer":
            model = Transformer(take("W"), take("a"), take("b"), digits=digits)
        else:
            model = Attention(
                **{n: take(n) for n in ("W", "w", "v", "skip", "offset")}, digits=digits
            )
    fields = {name: saved[name] for name in _PLAIN_FIELDS}
    fields |= {name: _figure(saved[name]) for name in _FIGURES}
    fields["diagnostics"] = {name: _figure(value) for name, value in saved["diagnostics"].items()}
    fields["status"] = Status(saved["status"])
    return Result(**fields, model=model, _arrays=arrays)


def _figure(value: float | None) -> float:
    return math.inf if value is None else float(value)


def _model_arrays(model: Model | None) -> dict[str, np.ndarray]:
    if model is None:
        return {}
    if isinstance(model, Transformer):
        return {"W": model.attention.W, "a": model.a, "b": model.b}
    return {name: np.asarray(getattr(model, name)) for name in ("W", "w", "v", "skip", "offset")}


def _pack(array: np.ndarray) -> np.ndarray:
    """ASCII words `mantissa:exponent` in hexadecimal, each worth mantissa·2^exponent exactly."""
    parts = (number._mpf_ for number in array.flat)
    words = (
        f"{'-' * sign}{int(mantissa):x}:{int(exponent):x}" for sign, mantissa, exponent, _ in parts
    )
    return np.frombuffer(" ".join(words).encode(), dtype=np.uint8)


def _unpack(data: np.ndarray) -> np.ndarray:
    pairs = (word.split(":") for word in data.tobytes().decode().split())
    numbers = [mpmath.ldexp(mpmath.mpmathify(int(m, 16)), int(e, 16)) for m, e in pairs]
    return np.array(numbers, dtype=object)
