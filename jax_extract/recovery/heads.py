"""The steps that every recovery of attention heads takes: survey, method, final check."""

import numpy as np

from jax_extract.engine.meter import Meter
from jax_extract.engine.survey import Survey, survey
from jax_extract.limits import DEFAULT_TOLERANCE
from jax_extract.recovery import check, structure
from jax_extract.recovery.method import Candidate, Problem
from jax_extract.recovery.run import Run
from jax_extract.status import Failure


def pose_problem(run: Run, meter: Meter, scale: float | None = None) -> Problem:
    """Refuse what is over a limit, and measure the scalar black box that `meter` asks."""
    meter.ledger.require(run.method._plan(meter) or 0)
    with meter.stage("survey", checking=True):
        measured = survey(meter, run.rng, scale)
    tolerance, aim = run.tolerance or DEFAULT_TOLERANCE, run.tolerance or _default_aim(measured)
    run.problem = Problem(meter, measured, run.rng, tolerance, aim)
    return run.problem


def recover_heads(run: Run, problem: Problem) -> Candidate:
    """Run the method, and return its answer only if that passes the final check."""
    meter = problem.meter
    with meter.stage("survey", checking=True):
        structure.require_attention(meter, problem.survey, run.rng)
        structure.require_signal(meter, problem.survey, problem.tolerance, run.rng)
    failure: Failure | None
    try:
        candidate = problem.best = run.method._recover(problem).with_uniform_heads()
    except Failure as caught:
        failure = caught
    else:
        run.evidence, failure = final_check(problem, candidate)
    with meter.stage("diagnosis", checking=True):
        failure = run.method._review(problem, failure)
    if failure:
        raise failure
    return candidate


def final_check(problem: Problem, candidate: Candidate) -> tuple[check.Evidence, Failure | None]:
    with problem.meter.stage("final check", checking=True):
        evidence = check.examine(problem, candidate, check.final_lengths(problem))
    return evidence, check.verdict(evidence, problem.tolerance)


def _default_aim(measured: Survey) -> float:
    """1e-9 for float64 noise and 1e-3 for float32 noise, joined by a power law."""
    return float(np.clip(1e-3 * (float(measured.relative_noise) / 5e-8) ** 0.8, 1e-9, 1e-3))
