"""Extractions over a grid of settings, logged a row at a time so that a run can resume."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jax_extract import limits, memory
from jax_extract.experiments import log
from jax_extract.extraction import extract
from jax_extract.model.attention import Attention
from jax_extract.model.canonical import compare
from jax_extract.oracle import Oracle
from jax_extract.recovery.interpolation import Interpolation
from jax_extract.recovery.isolation import Isolation
from jax_extract_models import PaperAttention

_COPIES = 3
"""A target's weights are held as drawn, in their dtype, and on the device."""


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
            object.__setattr__(self, "precision", str(self.digits))
        elif self.precision not in ("float32", "float64"):
            raise ValueError(f"a precision is float32, float64 or digits, not {self.precision!r}")
        if self.noise != 0:
            limits.positive_number("noise", self.noise)

    @property
    def digits(self) -> int | None:
        return int(self.precision) if self.precision.isdecimal() else None


def run_trial(trial: Trial) -> dict[str, Any]:
    if shortage := memory.shortage(_COPIES * 8 * trial.heads * trial.width**2):
        raise ValueError(f"a target of width {trial.width} with {trial.heads} heads {shortage}")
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
    return vars(trial) | {"error": error} | {name: getattr(result, name) for name in log.FIGURES}


def run_sweep(trials: list[Trial], path: Path, on_row: Callable[[], None]) -> list[dict[str, Any]]:
    """Run the trials that the log at `path` lacks, and return all its rows."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with log.locked(path):
        held = log.resume(path)
        done = {(row["rounded"], *(row[name] for name in log.SETTINGS)) for row in held.rows}
        for trial in dict.fromkeys(trials):
            shown = dataclasses.replace(trial, noise=float(f"{trial.noise:.2e}"))
            if done.isdisjoint({(False, *vars(trial).values()), (True, *vars(shown).values())}):
                held.append(run_trial(trial))
            on_row()
        return log.resume(path).rows


def _forward(params: dict[str, Any], X: Any) -> Any:
    return PaperAttention(len(params["v"])).apply({"params": params}, X)
