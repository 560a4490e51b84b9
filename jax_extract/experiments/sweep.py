"""Extractions over a grid of settings, logged a row at a time so that a run can resume."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jax_extract.common import limits
from jax_extract.engine.blackbox import BlackBox, Interface
from jax_extract.experiments import labels, log
from jax_extract.experiments.settings import SETTINGS, Trial
from jax_extract.extraction import extract, extract_heads
from jax_extract.methods.interpolation import Interpolation
from jax_extract.oracle import Oracle
from jax_extract.recovery.choice import IN_FLOATS
from jax_extract.results.truth import error_against, judged

_OTHER_STREAM = 2**32
"""Added to the seed of the absolute noise, so that it is independent of the relative noise."""


def obstacle(trial: Trial) -> str | None:
    """Why this trial cannot be run at all. That is no verdict on its defences."""
    target, method = trial.target, trial.method
    if trial.digits and not target.exact:
        return "this target does not run at mpmath precisions"
    if trial.digits and method in IN_FLOATS:
        return f"{method} does not run at mpmath precisions"
    if target.whole and method not in ("auto", "unmixing"):
        return f"{method} cannot read a whole block or model"
    if method not in IN_FLOATS:
        return None
    found = IN_FLOATS[method].obstacle(
        Interface(trial.width, trial.precision, outputs=target.outputs)
    )
    if found and method == "unmixing":
        return "unmixing needs a width of 4 and 3 outputs, or more (see --readout and --outputs)"
    return found


def run_trial(trial: Trial) -> dict[str, Any]:
    box, truth = trial.target.build(trial)
    method = IN_FLOATS[trial.method]() if trial.method in IN_FLOATS else None
    if trial.method == "interpolation":
        method = Interpolation(heads=trial.heads, affine=trial.target.affine)
    result = (extract_heads if trial.target.whole else extract)(
        _defended(box, trial),
        method,
        seed=trial.seed,
        throw=False,
        max_queries=trial.max_queries,
        tolerance=trial.tolerance,
    )
    error = error_against(result, truth)
    result = judged(result, truth)
    if truth is not None and not result.ok:
        # Readers of the log take a small error for a recovery, and here the weights deny that.
        misleading = error is None or error <= (trial.tolerance or limits.DEFAULT_TOLERANCE)
        error = math.inf if misleading else error
    figures = {name: getattr(result, name) for name in log.FIGURES}
    return trial.settings | {"error": error} | figures


def run_sweep(
    trials: list[Trial],
    path: Path,
    on_row: Callable[[], None],
    tell: Callable[[str], None] = lambda notice: None,
) -> list[dict[str, Any]]:
    """Run the trials of one target that the log at `path` lacks, and return all its rows."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with log.locked(path):
        held = log.resume(path)
        for trial in trials:
            held.require_columns(trial.settings)
        logged = list(dict.fromkeys(row["target"] for row in held.rows))
        trials = labels.relabelled(trials, logged, path.parent, tell)
        done = {(row["rounded"], *(row[name] for name in SETTINGS)) for row in held.rows}
        roundings = {row["rounded"] for row in held.rows}
        for trial in dict.fromkeys(trials):
            if done.isdisjoint((names, *_as_shown(trial, names)) for names in roundings):
                held.append(run_trial(trial))
            on_row()
        return log.resume(path).rows


def _as_shown(trial: Trial, rounded: tuple[str, ...]) -> list[Any]:
    settings = trial.settings.items()
    return [
        float(f"{value:.2e}") if value and name in rounded else value for name, value in settings
    ]


def _defended(box: BlackBox, trial: Trial) -> Oracle:
    oracle = Oracle.of(box, max_token_norm=trial.max_token_norm)
    if trial.noise:
        oracle = oracle.with_noise(trial.noise, relative=True, seed=trial.seed)
    if trial.absolute_noise:
        oracle = oracle.with_noise(trial.absolute_noise, seed=trial.seed + _OTHER_STREAM)
    if trial.round_digits is not None:
        oracle = oracle.rounded(digits=trial.round_digits)
    if trial.round_decimals is not None:
        oracle = oracle.rounded(decimals=trial.round_decimals)
    return oracle
