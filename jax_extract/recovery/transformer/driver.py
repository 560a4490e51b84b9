"""`extract_transformer`."""

import collections
import dataclasses

import numpy as np

from jax_extract.arithmetic import Real, rms, to_float
from jax_extract.engine.meter import Meter
from jax_extract.engine.oracle import Oracle, derive
from jax_extract.engine.survey import find_scale
from jax_extract.recovery import check
from jax_extract.recovery.heads import pose_problem, recover_heads
from jax_extract.recovery.method import Method, Problem
from jax_extract.recovery.run import Run, conduct
from jax_extract.recovery.transformer import conditions
from jax_extract.recovery.transformer.units import read_units
from jax_extract.results.result import Result
from jax_extract.status import Failure, Status
from jax_extract.transformer import Transformer

_CHECK_SIZE = 24
"""Smaller than for attention alone: there are two checks, and the first costs double."""


def extract_transformer(
    oracle: Oracle,
    method: Method | None = None,
    *,
    seed: int = 0,
    throw: bool = True,
    max_queries: int | None = None,
    tolerance: float | None = None,
    progress: bool = False,
) -> Result:
    """Recover attention followed by a bias-free ReLU network with one output.

    ReLU(t) − ReLU(−t) = t, so T(X) − T(−X) is a plain attention layer, which `method` recovers
    at two queries for one. The units, whose number is unknown, are then read from the kinks of T.
    The result's model is a `Transformer` that computes the same function. If a condition of the
    model fails, it is the attention part alone, where that could be found.

    The arguments are those of `extract`.
    """
    return conduct(
        _extract,
        oracle,
        method,
        seed=seed,
        throw=throw,
        max_queries=max_queries,
        tolerance=tolerance,
        progress=progress,
    )


def _extract(run: Run) -> None:
    meter = run.meter
    if meter.oracle.outputs is not None:
        raise ValueError("extract_transformer needs a black box with one output")
    odd = Meter(derive(meter.oracle, lambda ask, batch: ask(batch) - ask(-batch)), meter.ledger)
    meter.ledger.require(2 * (run.method._plan(odd) or 0))
    with meter.stage("survey", checking=True):
        scale = find_scale(meter.ask, meter.width, meter.reach, meter.epsilon, run.rng)
    problem = pose_problem(run, odd, scale)
    problem.check_size = _CHECK_SIZE
    with meter.stage("survey", checking=True):
        violation = conditions.violation(meter, problem)
    try:
        heads = recover_heads(run, problem)
    except Failure as failure:
        raise (violation or failure) from None
    finally:
        meter.ledger.by_stage = collections.Counter({"odd part": meter.ledger.by_stage.total()})
    if violation:
        raise violation

    assert run.evidence is not None
    whole = dataclasses.replace(problem, meter=meter)
    run.model, claimed = read_units(whole, heads, max(heads.error, problem.survey.relative_noise))
    with meter.stage("final check", checking=True):
        run.evidence = _examine(whole, run.model, claimed, run.evidence.error)
    if not run.evidence.explained:
        raise Failure(
            Status.UNEXPLAINED_RESIDUAL,
            f"The heads were found, but with the units the model is off by "
            f"{float(run.evidence.residual):.1e} on fresh queries. A unit was missed, or a head is "
            "absent from the odd part. Try another seed or more digits.",
        )
    if failure_to_confirm := check.verdict(run.evidence, problem.tolerance):
        raise failure_to_confirm


def _examine(
    problem: Problem, model: Transformer, claimed: Real, head_error: Real
) -> check.Evidence:
    """The final check on the whole function, from nearly uniform attention to nearly hard."""
    observed, predicted = [], []
    for length in (1, 2, 3, max(check.final_lengths(problem)[-1], 32)):
        sizes = problem.survey.scale * np.geomspace(0.5, 3, _CHECK_SIZE)
        X = sizes[:, None, None] * problem.rng.standard_normal((len(sizes), length, model.width))
        X = problem.meter.within_reach(X)
        sizes = np.sqrt(np.mean(X**2, axis=(1, 2))) / problem.survey.scale
        observed.append(problem.meter.ask(X) / sizes)
        predicted.append(model(X) / sizes)
    answers, guesses = np.concatenate(observed), np.concatenate(predicted)
    spread = rms(answers - answers.mean()) or 1.0
    residual = rms(answers - guesses) / spread
    allowed = claimed + 3 * problem.survey.noise / spread
    return check.Evidence(
        residual=residual,
        excess=float(residual / allowed),
        error=max(head_error, claimed, residual),
        floor=check.SLACK * allowed,
        predicted=to_float(guesses),
        observed=to_float(answers),
    )
