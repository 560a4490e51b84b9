"""The frame around every extraction: arguments, ledger, and turning its end into a `Result`."""

import dataclasses
import math
import sys
import time
from collections.abc import Callable
from importlib import metadata
from typing import Any

import numpy as np

from jax_extract import arithmetic, limits
from jax_extract.arithmetic import Real
from jax_extract.engine import devices
from jax_extract.engine.meter import Ledger, Meter
from jax_extract.engine.oracle import Oracle
from jax_extract.engine.progress import progress_bar
from jax_extract.recovery.check import Evidence
from jax_extract.recovery.interpolation import Interpolation
from jax_extract.recovery.isolation import Isolation
from jax_extract.recovery.method import Method, Problem
from jax_extract.results.result import ExtractionError, Model, Result
from jax_extract.status import Failure, Status

_LIBRARIES = ("jax-extract", "jax", "flax", "numpy", "mpmath")


@dataclasses.dataclass
class Run:
    """One extraction's settings, and what it has found so far."""

    meter: Meter
    method: Method
    rng: np.random.Generator
    tolerance: float | None
    problem: Problem | None = None
    model: Model | None = None
    evidence: Evidence | None = None


def conduct(
    work: Callable[[Run], None],
    oracle: Oracle,
    method: Method | None,
    *,
    seed: int,
    throw: bool,
    max_queries: int | None,
    tolerance: float | None,
    progress: bool,
) -> Result:
    """Do `work`, which raises `Failure` unless its model has passed the final check."""
    if not isinstance(oracle, Oracle):
        raise TypeError(f"expected an Oracle, not {type(oracle).__name__}; see Oracle.from_jax")
    if method is None:
        method = Isolation() if oracle.digits is None else Interpolation(affine=None)
    if not isinstance(method, Method):
        raise TypeError(f"method must be Interpolation(...), Isolation() or None, not {method!r}")
    seed = limits.whole_number("seed", seed, least=0)
    if max_queries is not None:
        max_queries = limits.whole_number("max_queries", max_queries, least=0)
    if tolerance is not None:
        tolerance = limits.positive_number("tolerance", tolerance)

    # A stream of its own, so that a target drawn from the same seed shares no numbers with it.
    rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(int.from_bytes(b"jx"),)))
    run = Run(Meter(oracle, Ledger(max_queries)), method, rng, tolerance)
    started, failure = time.perf_counter(), None
    # A hopeless attempt may overflow on its way to being refused; that needs no warning.
    quiet = np.errstate(all="ignore")
    with progress_bar(progress) as advance, arithmetic.precision(oracle.digits), quiet:
        run.meter.ledger.on_progress = advance
        try:
            work(run)
        except Failure as caught:
            failure = caught
        result = _result(run, failure, seed, time.perf_counter() - started)
    if throw and not result.ok:
        raise ExtractionError(result)
    return result


def _result(run: Run, failure: Failure | None, seed: int, seconds: float) -> Result:
    ledger, oracle, evidence = run.meter.ledger, run.meter.oracle, run.evidence
    best = run.problem.best if run.problem else None
    model = run.model or (best.model if best else None)
    settings: dict[str, Any] = {
        "method": vars(run.method).copy(),
        "tolerance": run.tolerance,
        "max_queries": ledger.budget,
        "oracle": {name: value for name, value in vars(oracle).items() if name[0] != "_"},
    }
    return Result(
        status=failure.status if failure else Status.RECOVERED,
        message=failure.message if failure else _success(model, evidence),
        model=model,
        method=run.method._name,
        seed=seed,
        queries_by_stage=dict(ledger.by_stage),
        check_queries=ledger.checks,
        longest=ledger.longest,
        largest_token=ledger.largest_token,
        residual=_figure(evidence.residual) if evidence else math.inf,
        error_estimate=_figure(evidence.error) if evidence else math.inf,
        detection_floor=_figure(evidence.floor) if evidence else math.inf,
        noise=_figure(run.problem.survey.relative_noise) if run.problem else math.inf,
        seconds=seconds,
        diagnostics=best.diagnostics if best else {},
        settings=settings,
        environment={name: metadata.version(name) for name in _LIBRARIES}
        | {"device": devices.describe()},
        _arrays={"predicted": evidence.predicted, "observed": evidence.observed}
        if evidence
        else {},
    )


def _success(model: Model | None, evidence: Evidence | None) -> str:
    assert model is not None
    assert evidence is not None
    heads = model.heads
    return (
        f"Recovered {heads} head{'' if heads == 1 else 's'}, to an estimated error of "
        f"{_figure(evidence.error):.1e}. A head contributing under "
        f"{_figure(evidence.floor):.0e} of the answers would not have been seen."
    )


def _figure(number: Real) -> float:
    """A float that never understates: tiny numbers stay above zero, and NaN becomes infinity."""
    value = float(number)
    if math.isnan(value):
        return math.inf
    return max(value, sys.float_info.min) if number > 0 else value
