"""The check of a replica, which is about its function alone.

A replica holds if its RMS error is within the tolerance at every length, over the whole domain, on
the user's own inputs, and where a hunt finds it worst.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_extract.checking.coverage import LEAST_RANGE, RANGE, Coverage, largest_size
from jax_extract.checking.evidence import Evidence
from jax_extract.checking.function import ROUND_QUERIES, FunctionJudge, Misses, narrowed, usual_size
from jax_extract.checking.hunt import HUNT_QUERIES, hunt
from jax_extract.common import limits
from jax_extract.common.status import Failure, Status
from jax_extract.engine.view import View
from jax_extract.model.positions import LONG
from jax_extract.model.stack import Stack
from jax_extract.numerics.significance import NOISE_BOUND, NOISE_MARGIN, Z_USUAL

RESERVE = HUNT_QUERIES + ROUND_QUERIES


def check_replica(
    view: View,
    model: Stack,
    inputs: Sequence[np.ndarray],
    tolerance: float,
    longest: int,
    rng: np.random.Generator,
) -> tuple[Evidence, Failure | None]:
    """Returns what fresh queries say of a replica, and what is wrong with it if anything is.

    Args:
        inputs: Batches of the user's sequences, to which nothing was fitted.
        longest: The longest sequence for which the replica might hold.
    """
    view = view.checks("final check").but(reserve=0, fresh=True, may_overflow=True)
    view.require(RESERVE + sum(map(len, inputs)))
    usual = min(usual_size(inputs), view.domain.room / 2)
    judge = FunctionJudge(view, model, usual, functools.partial(_passed_on, model), rng)
    coverage = _whole_domain(view, model, judge.usual, longest)
    drawn = list(judge.sampled(coverage))
    narrower = narrowed(coverage, drawn, tolerance)
    if narrower != coverage:
        coverage = narrower
        drawn = list(judge.sampled(coverage))
    own = [judge.on_inputs(X) for X in inputs]
    hunted = _hunted(judge, inputs)
    every = [judge.ordinary, *own, *drawn, hunted]
    error = max(each.error for each in every)
    evidence = judge.evidence(own, error, floor=Z_USUAL * hunted.error, coverage=coverage)
    if error <= tolerance:
        return evidence, None
    worst = max(every, key=lambda each: each.error)
    missed = next(each for each in [judge.ordinary, *own, worst] if not each.error <= tolerance)
    words = f"is off by {missed.error:.1e} {missed.where}, over the tolerance of {tolerance:.1e}"
    noise = judge.noise()
    if evidence.residual < NOISE_MARGIN * noise and NOISE_BOUND * noise > tolerance:
        return evidence, Failure(
            Status.UNCONFIRMED,
            "A replica fits ordinary answers as well as their noise allows, so take the model to "
            f"be exposed. It could not be confirmed: it {words}. Raise the tolerance.",
        )
    return evidence, Failure(Status.WRONG_MODEL, f"The replica {words}.")


def _hunted(judge: FunctionJudge, inputs: Sequence[np.ndarray]) -> Misses:
    """Returns the errors on the single tokens where a hunt ends."""
    where = "on tokens that random ones seldom reach, as if a unit that seldom fires is missing"
    rounds = []

    def misses(tokens: np.ndarray) -> np.ndarray:
        rounds.append(judge.ask(where, judge.view.domain.shrink(judge.usual * tokens[:, None])))
        return rounds[-1].errors

    likely = np.concatenate([np.zeros((0, judge.model.width)), *(X[:, -1] for X in inputs)])
    hunt(misses, likely[: int(min(len(likely), judge.view.remaining - HUNT_QUERIES))], judge.rng)
    return max(rounds, key=lambda each: each.error)


def _passed_on(model: Stack, last: np.ndarray) -> Any:
    """Returns what the stream makes of the last tokens, if it passes them on as they are."""
    if model.final_norm or not all(block.residual for block in model.blocks):
        return 0.0
    return last @ model.readout.kernel if model.readout else last


def _whole_domain(view: View, model: Stack, usual: float, longest: int) -> Coverage:
    length = min(longest, limits.length_to_check(view.box.max_length), model.longest)
    if len(model.blocks) > 1:
        length = min(length, LONG)
    smallest = min(1 / RANGE, usual / LEAST_RANGE)
    return Coverage(length, smallest, largest_size(view.box, usual), usual, view.domain.radius)
