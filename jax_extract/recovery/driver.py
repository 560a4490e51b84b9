"""`extract`: survey the black box, run a method, and check what it returns."""

import dataclasses

import numpy as np

from jax_extract.arithmetic import matmul
from jax_extract.engine.meter import Meter
from jax_extract.engine.oracle import Oracle, derive
from jax_extract.recovery import outputs
from jax_extract.recovery.heads import final_check, pose_problem, recover_heads
from jax_extract.recovery.method import Method
from jax_extract.recovery.run import Run, conduct
from jax_extract.results.result import Result


def extract(
    oracle: Oracle,
    method: Method | None = None,
    *,
    seed: int = 0,
    throw: bool = True,
    max_queries: int | None = None,
    tolerance: float | None = None,
    progress: bool = False,
) -> Result:
    """Recover the canonical heads of an attention layer from its answers.

    Args:
        oracle: The black box.
        method: `Interpolation(...)` or `Isolation()`. By default, isolation for a floating-point
            black box and interpolation for an mpmath one.
        seed: Fixes every random choice.
        throw: Whether a failure raises `ExtractionError`, or is returned as a result.
        max_queries: A budget for recovery and check queries together.
        tolerance: The error to work towards and to accept. By default a model is accepted at
            1e-2, and polished towards what the noise allows.
        progress: Whether to show a progress bar, when stderr is a terminal.

    >>> import jax_extract as jx
    >>> secret = jx.Attention(W=[[[0.5, -1.0], [2.0, 0.3]]], v=[[1.0, -2.0]])
    >>> result = jx.extract(jx.Oracle.from_batched(secret, width=2))
    >>> result.ok, jx.compare(result.model, secret) < 1e-9
    (True, True)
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
    if run.meter.oracle.outputs is None:
        recover_heads(run, pose_problem(run, run.meter))
        return
    problem = pose_problem(run, _random_readout(run)[0])
    scalar = recover_heads(run, problem)
    with run.meter.stage("outputs"):
        whole = outputs.read_outputs(run.meter, problem, scalar)
    run.model = whole.model
    # An error in any output shows through a readout that the fit knew nothing of.
    meter, readout = _random_readout(run)
    problem = dataclasses.replace(problem, meter=meter)
    run.evidence, failure = final_check(problem, outputs.through(whole, readout))
    if failure:
        raise failure


def _random_readout(run: Run) -> tuple[Meter, np.ndarray]:
    """A scalar view of a black box with several outputs, and the unit vector that it reads."""
    oracle = run.meter.oracle
    readout = run.rng.standard_normal(oracle.outputs or 1)
    readout /= np.linalg.norm(readout)
    scalar = derive(oracle, lambda ask, batch: matmul(ask(batch), readout), outputs=None)
    return Meter(scalar, run.meter.ledger), readout
