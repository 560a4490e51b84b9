"""One run from start to end: its arguments, its journal and progress, and its `Result`."""

import contextlib
import dataclasses
import math
import sys
import time
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any

import numpy as np

from jax_extract.common import limits
from jax_extract.common.status import Status
from jax_extract.disk.files import PathLike
from jax_extract.engine.blackbox import BlackBox
from jax_extract.engine.journal import open_journal
from jax_extract.engine.meter import Meter
from jax_extract.engine.recognition import require_same_black_box
from jax_extract.methods.base import Method
from jax_extract.model.stack import Stack
from jax_extract.numerics import arithmetic, devices
from jax_extract.numerics.arithmetic import Real
from jax_extract.recovery import choice
from jax_extract.recovery.account import with_account
from jax_extract.recovery.driver import Driver, Ending
from jax_extract.results.result import ExtractionError, Result

_LIBRARIES = ("jax-extract", "jax", "flax", "numpy", "mpmath")


@dataclasses.dataclass
class Run:
    """The arguments that every kind of run shares. `extract` describes them."""

    seed: int = 0
    throw: bool = True
    max_queries: int | None = None
    tolerance: float | None = None
    progress: bool = False
    journal: PathLike | None = None

    def __post_init__(self) -> None:
        self.seed = limits.whole_number("seed", self.seed, least=0)
        if self.max_queries is not None:
            self.max_queries = limits.whole_number("max_queries", self.max_queries, least=0)
        if self.tolerance is not None:
            self.tolerance = limits.positive_number("tolerance", self.tolerance)

    def attempt(self, box: BlackBox, methods: list[Method]) -> Result:
        """Tries the methods on a black box, and returns the best outcome."""

        def best_of_all(driver: Driver) -> Ending:
            endings = choice.attempts(driver, methods)
            return with_account(choice.best(endings), endings, driver.meter, driver.rng)

        return self.conduct(box, best_of_all)

    def conduct(
        self,
        box: BlackBox,
        work: Callable[[Driver], Ending],
        inputs: Sequence[np.ndarray] = (),
        purpose: bytes = b"jx",
    ) -> Result:
        """Does some work on a black box, with its queries counted, and returns how that ended.

        Args:
            inputs: Batches of the user's own sequences.
            purpose: Names the stream of random numbers. So a target drawn from the same seed shares
                none with it, and a model that is checked later meets queries that it never saw.
        """
        stream = np.random.SeedSequence(self.seed, spawn_key=(int.from_bytes(purpose),))
        rng = np.random.default_rng(stream)
        started = time.perf_counter()
        with (
            open_journal(self.journal, box) as journal,
            arithmetic.precision(box.digits),
            np.errstate(all="ignore"),  # A hopeless attempt may overflow on its way to a refusal.
        ):
            resuming = require_same_black_box(journal, box) if journal else 0
            meter = Meter(box, self.max_queries, seed=self.seed, journal=journal)
            with meter.progress.shown() if self.progress else contextlib.nullcontext():
                ending = work(Driver(meter, rng, self.tolerance, inputs))
            return self._result(meter, ending, resuming, time.perf_counter() - started)

    def deliver(self, result: Result) -> Result:
        """Returns the result, or raises it if it is a failure and the user wants that."""
        if self.throw and not result.ok:
            raise ExtractionError(result)
        return result

    def _result(self, meter: Meter, ending: Ending, resuming: int, seconds: float) -> Result:
        failure, estimate, evidence = ending.failure, ending.estimate, ending.evidence
        coverage = evidence and evidence.coverage
        extra = {"replayed": meter.replayed, "resuming": resuming, "retried": meter.retried}
        diagnostics = dict(estimate.diagnostics) if estimate else {}
        diagnostics |= {f"{name}_queries": float(count) for name, count in extra.items() if count}
        cap = coverage.token_cap if coverage else ending.survey and ending.survey.own_cap
        if cap and cap < math.inf:
            diagnostics["token_cap"] = cap
        return Result(
            status=failure.status if failure else Status.RECOVERED,
            message=failure.message if failure else _success(ending),
            model=estimate and estimate.model,
            method=ending.method.name,
            seed=self.seed,
            queries_by_stage=dict(meter.by_stage),
            check_queries=meter.checks,
            tokens=meter.tokens,
            longest=meter.longest,
            checked_length=evidence.length if evidence else 0,
            domain=coverage.describe(meter.box.width) if coverage else "",
            largest_token=meter.largest_token,
            residual=_figure(evidence and evidence.residual),
            error_estimate=_figure(evidence and evidence.error),
            detection_floor=_figure(evidence and evidence.floor),
            resolution=_figure(evidence and evidence.resolution),
            noise=_figure(ending.survey.relative_noise if ending.survey else ending.noise),
            seconds=seconds,
            diagnostics=diagnostics,
            settings=self._settings(meter, ending.method),
            environment={name: metadata.version(name) for name in _LIBRARIES}
            | {"device": devices.describe()},
            arrays={n: getattr(evidence, n) for n in ("predicted", "observed") if evidence},
        )

    def _settings(self, meter: Meter, method: Method) -> dict[str, Any]:
        return {
            "method": method.options(),
            "tolerance": self.tolerance,
            "max_queries": self.max_queries,
            "oracle": vars(meter.box).copy(),
        }


def _success(ending: Ending) -> str:
    assert ending.estimate
    assert ending.evidence
    assert ending.evidence.coverage
    model, evidence = ending.estimate.model, ending.evidence
    domain = ending.evidence.coverage.describe(model.width)
    if isinstance(model, Stack):
        return (
            f"Recovered a replica: {model.describe()}. Its answers are within "
            f"{_figure(evidence.error):.1e} of the black box's. Checked on: {domain}"
        )
    merged = f"heads closer than {_figure(evidence.resolution):.1e} may have been merged"
    if not evidence.resolution < 1:
        merged = "heads that attend as evenly as these could not have been told apart"
    return (
        f"Recovered {model.heads} head{'' if model.heads == 1 else 's'}, to an estimated error of "
        f"{_figure(evidence.error):.1e}. A head contributing under {_figure(evidence.floor):.0e} "
        f"of the answers would not have been seen, and {merged}. Checked on: {domain}"
    )


def _figure(number: Real | None) -> float:
    """Returns a float that never understates: tiny stays above zero, and unknown is infinite."""
    if number is None or math.isnan(number):
        return math.inf
    return max(float(number), sys.float_info.min) if number > 0 else float(number)
