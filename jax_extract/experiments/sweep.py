"""Extractions over a grid of settings. Each is logged as it ends, so that a sweep can resume."""

import contextlib
import dataclasses
import itertools
import math
from pathlib import Path
from typing import Any

from jax_extract.common import limits
from jax_extract.engine.blackbox import Interface
from jax_extract.engine.progress import Progress, tell
from jax_extract.experiments.log import open_log
from jax_extract.experiments.settings import SETTINGS, Row, Trial
from jax_extract.experiments.targets import RandomLayers, SweepTarget
from jax_extract.extraction import extract, extract_heads
from jax_extract.methods.interpolation import Interpolation
from jax_extract.oracle import Oracle
from jax_extract.recovery.choice import IN_FLOATS
from jax_extract.results.truth import error_against, judged

_OTHER_STREAM = 2**32  # Added to the absolute noise's seed, to part it from the relative noise.


def possible_trials(target: SweepTarget, grid: dict[str, Any]) -> list[Trial]:
    """Returns the trials that can be run, and tells the user why any others cannot.

    The target gives the widths and the heads, and `grid` the values of each other setting.
    """
    grid = {"width": target.widths, "heads": target.heads, **grid}
    count = math.prod(map(len, grid.values()))
    limits.whole_number("the number of trials", count, most=limits.MAX_TRIALS)
    mixes = itertools.product(*grid.values())
    trials = [Trial(**dict(zip(grid, values, strict=True))) for values in mixes]
    obstacles = {trial: _obstacle(target, trial) for trial in trials}
    reasons = dict.fromkeys(filter(None, obstacles.values()))
    if all(obstacles.values()):
        raise ValueError(f"no trial can be run: {'; '.join(reasons)}")
    for reason in reasons:
        tell(f"Some trials are left out: {reason}.")
    return [trial for trial in trials if not obstacles[trial]]


def _obstacle(target: SweepTarget, trial: Trial) -> str | None:
    """Returns why a trial cannot be run at all. That is no verdict on its defences."""
    if trial.digits and not target.runs_in_mpmath:
        return "this target does not run at mpmath precisions"
    if trial.digits and trial.method in IN_FLOATS:
        return f"{trial.method} does not run at mpmath precisions"
    if target.is_whole and trial.method not in ("auto", "unmixing"):
        return f"{trial.method} cannot read a whole block or model"
    if trial.method not in IN_FLOATS:
        return None
    interface = Interface(trial.width, trial.precision, outputs=target.outputs)
    found = IN_FLOATS[trial.method].obstacle(interface)
    if found and trial.method == "unmixing":
        return "unmixing needs a width of 4 and 3 outputs, or more (see --readout and --outputs)"
    return found


def run_sweep(target: SweepTarget, trials: list[Trial], folder: Path, quiet: bool) -> list[Row]:
    """Runs the trials that the log in `folder` lacks, and returns all the log's rows."""
    with open_log(folder, trials) as log:
        label = target.label(trials, log)
        done = {Trial(*(getattr(row, name) for name in SETTINGS)) for row in log.rows}
        labelled = (dataclasses.replace(trial, target=label) for trial in trials)
        missing = [trial for trial in labelled if trial not in done]
        progress = Progress("trials")
        progress.expect("sweep", len(missing))
        if not quiet:
            tell(f"Trials to run: {len(missing):,}.")
        with contextlib.nullcontext() if quiet else progress.shown():
            for trial in missing:
                log.add(run_trial(target, trial))
                progress.advance("sweep", 1)
        return log.rows


def run_trial(target: SweepTarget, trial: Trial) -> Row:
    """Runs one extraction, and returns its row. Known true weights decide its status."""
    oracle, truth = target.oracle(trial)
    method = IN_FLOATS[trial.method]() if trial.method in IN_FLOATS else None
    if trial.method == "interpolation":
        biases = False if isinstance(target, RandomLayers) else None  # None: queries must tell.
        method = Interpolation(heads=trial.heads, affine=biases)
    options: dict[str, Any] = {"max_queries": trial.max_queries, "tolerance": trial.tolerance}
    run = extract_heads if target.is_whole else extract
    result = run(_defended(oracle, trial), method, seed=trial.seed, throw=False, **options)
    error = error_against(result, truth)
    result = judged(result, truth)
    if truth is not None and not result.ok:
        # Readers of the log take a small error for a recovery, and here the weights deny that.
        misleading = error is None or error <= (trial.tolerance or limits.DEFAULT_TOLERANCE)
        error = math.inf if misleading else error
    names = "ok", "status", "error_estimate", "residual", "seconds"
    figures = {name: getattr(result, name) for name in names}
    figures |= {name: int(getattr(result, name)) for name in ("queries", "check_queries")}
    return Row(**vars(trial), error=error, **figures)


def _defended(oracle: Oracle, trial: Trial) -> Oracle:
    """Returns the oracle with the trial's noise, and then its rounding."""
    if trial.noise:
        oracle = oracle.with_noise(trial.noise, relative=True, seed=trial.seed)
    if trial.absolute_noise:
        oracle = oracle.with_noise(trial.absolute_noise, seed=trial.seed + _OTHER_STREAM)
    if trial.round_digits is not None:
        oracle = oracle.rounded(digits=trial.round_digits)
    if trial.round_decimals is not None:
        oracle = oracle.rounded(decimals=trial.round_decimals)
    return oracle
