"""Extractions over a grid of settings, logged a row at a time so that a run can resume."""

import csv
import dataclasses
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from jax_extract import limits
from jax_extract.canonical import Attention, compare
from jax_extract.engine.oracle import Oracle
from jax_extract.recovery.driver import extract
from jax_extract.recovery.interpolation import Interpolation
from jax_extract.recovery.isolation import Isolation
from jax_extract_models import PaperAttention


@dataclasses.dataclass(frozen=True)
class Trial:
    """One extraction of a target with N(0, 1) weights. `precision` is a dtype, or digits."""

    width: int
    heads: int
    method: str
    precision: str
    noise: float
    seed: int

    def __post_init__(self) -> None:
        limits.whole_number("width", self.width, most=limits.MAX_WIDTH)
        limits.whole_number("heads", self.heads, most=limits.MAX_HEADS)
        if self.method not in ("interpolation", "isolation"):
            raise ValueError(f"a method is interpolation or isolation, not {self.method!r}")
        if self.digits is not None:
            limits.whole_number("digits", self.digits, most=limits.MAX_DIGITS)
        elif self.precision not in ("float32", "float64"):
            raise ValueError(f"a precision is float32, float64 or digits, not {self.precision!r}")
        if self.noise != 0:
            limits.positive_number("noise", self.noise)

    @property
    def digits(self) -> int | None:
        return int(self.precision) if self.precision.isdecimal() else None

    @property
    def key(self) -> tuple[str, ...]:
        return tuple(map(str, dataclasses.astuple(self)))


SETTINGS = tuple(field.name for field in dataclasses.fields(Trial))
_FIGURES = ("ok", "status", "error_estimate", "residual", "queries", "check_queries", "seconds")
COLUMNS = (*SETTINGS, "error", *_FIGURES)


def run_trial(trial: Trial) -> dict[str, Any]:
    rng = np.random.default_rng([trial.seed, trial.width, trial.heads])
    shapes = {"W": (trial.heads, trial.width, trial.width), "v": (trial.heads, trial.width)}
    dtype = "float64" if trial.digits else trial.precision
    params = {name: rng.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}
    if trial.digits:
        twin = PaperAttention(trial.heads).twin({"params": params})
        oracle = Oracle.from_mpmath(twin, width=trial.width, digits=trial.digits)
    else:
        oracle = Oracle.from_jax(_forward, params=params, width=trial.width, dtype=dtype)
    if trial.noise:
        oracle = oracle.with_noise(trial.noise, relative=True, seed=trial.seed)
    method = Isolation() if trial.method == "isolation" else Interpolation(heads=trial.heads)
    result = extract(oracle, method, seed=trial.seed, throw=False)
    error = compare(result.model, Attention(params["W"], params["v"])) if result.model else np.inf
    return vars(trial) | {"error": error} | {name: getattr(result, name) for name in _FIGURES}


def run_sweep(trials: list[Trial], log: Path, on_row: Callable[[], None]) -> list[dict[str, str]]:
    """Run the trials that `log` lacks, and return all its rows."""
    log.parent.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(log.with_name(f".{log.name}.lock"), timeout=0):
            done = {tuple(row[name] for name in SETTINGS) for row in _resume(log)}
            for trial in dict.fromkeys(trials):
                if trial.key not in done:
                    row = run_trial(trial)
                    _append(log, [row[name] for name in COLUMNS])
                on_row()
            return _resume(log)
    except filelock.Timeout:
        raise ValueError(f"another sweep is writing {log}") from None


def _resume(log: Path) -> list[dict[str, str]]:
    """The log's whole rows. A last row that was cut short is removed, to be run again."""
    data = log.read_bytes() if log.exists() else b""
    if ",".join(COLUMNS).encode().startswith(data):
        log.write_bytes(b"")
        _append(log, list(COLUMNS))
        return []
    whole = data[: data.rfind(b"\n") + 1]
    rows = csv.DictReader(io.StringIO(whole.decode("utf-8-sig", errors="replace")))
    if rows.fieldnames != list(COLUMNS):
        raise ValueError(
            f"{log} is not a sweep's log, or was saved by another program; move it away"
        )
    found = list(rows)
    if any(None in row or None in row.values() for row in found):
        raise ValueError(
            f"{log} has a row with the wrong number of fields; mend it or move it away"
        )
    os.truncate(log, len(whole))
    return found


def _append(log: Path, row: list[Any]) -> None:
    with log.open("a", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerow(row)
        file.flush()
        os.fsync(file.fileno())


def _forward(params: dict[str, Any], X: Any) -> Any:
    return PaperAttention(len(params["v"])).apply({"params": params}, X)
