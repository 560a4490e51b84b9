"""The public ways to run the driver: `extract`, its two variants, and `check`."""

import dataclasses
import math
import sys
import time
from importlib import metadata
from typing import Any

import numpy as np

from jax_extract.common import limits
from jax_extract.common.status import Status
from jax_extract.disk.files import PathLike
from jax_extract.engine.blackbox import BlackBox
from jax_extract.engine.journal import open_journal
from jax_extract.engine.meter import Meter
from jax_extract.engine.progress import progress_bar
from jax_extract.engine.recognition import require_same_black_box
from jax_extract.engine.view import View
from jax_extract.methods.base import Method
from jax_extract.methods.given import Given, as_batches
from jax_extract.methods.heads import SideBySide
from jax_extract.methods.refine.values import EveryOutput
from jax_extract.methods.transformer import WithUnits
from jax_extract.methods.unmixing import Unmixing
from jax_extract.model import canonical
from jax_extract.model.base import Model
from jax_extract.model.heads import ONLY_HEADS, Heads
from jax_extract.numerics import arithmetic, devices
from jax_extract.numerics.arithmetic import Real
from jax_extract.recovery import choice
from jax_extract.recovery.account import with_account
from jax_extract.recovery.driver import Ending, drive
from jax_extract.results.result import ExtractionError, Result

_LIBRARIES = ("jax-extract", "jax", "flax", "numpy", "mpmath")


def extract(
    oracle: BlackBox,
    method: Method | None = None,
    *,
    seed: int = 0,
    throw: bool = True,
    max_queries: int | None = None,
    tolerance: float | None = None,
    progress: bool = False,
    journal: PathLike | None = None,
) -> Result:
    """Recover the canonical heads of an attention layer from its answers.

    Args:
        oracle: The black box.
        method: `Unmixing()`, `Isolation()`, `IsolationByValue()`, `Fit()` or `Interpolation(...)`.
            By default, unmixing for vector answers; for one number, isolation if the layer is bare
            and isolation by value if it has a norm, positions or a cap; a fit for a small layer
            with rough answers; and interpolation in mpmath.
        seed: Fixes every random choice.
        throw: Whether a failure raises `ExtractionError`, or is returned as a result.
        max_queries: A budget for recovery and check queries together, journalled ones included.
        tolerance: The error to work towards and to accept. By default a model is accepted at
            1e-2, and polished towards what the noise allows.
        progress: Whether to show a progress bar, when stderr is a terminal.
        journal: A folder in which every answer is kept before it is used. The same call then
            goes on from wherever an earlier one stopped.

    >>> import jax_extract as jx
    >>> secret = jx.Attention(W=[[[0.5, -1.0], [2.0, 0.3]]], v=[[1.0, -2.0]])
    >>> result = jx.extract(jx.Oracle.from_batched(secret, width=2))
    >>> result.ok, jx.compare(result.model, secret) < 1e-9
    (True, True)
    """
    _require(oracle, method)
    methods = [
        each if each.reads_vectors or oracle.outputs is None else EveryOutput(each)
        for each in ([method] if method else choice.in_order(oracle))
    ]
    return _Run(seed, throw, max_queries, tolerance, progress, journal).of(oracle, methods)


def extract_heads(
    oracle: BlackBox,
    method: Method | None = None,
    *,
    seed: int = 0,
    throw: bool = True,
    max_queries: int | None = None,
    tolerance: float | None = None,
    progress: bool = False,
    journal: PathLike | None = None,
) -> Result:
    """Recover every attention head of a pre-norm block or model, from embeddings and outputs.

    With very large tokens all the layers act side by side, and the MLPs drop out. The result's
    model holds the heads alone, in no order. It is no replica: `ok` means that they explain the
    black box on such tokens.

    The arguments are those of `extract`. The only method is `Unmixing()`.
    """
    _require(oracle, method)
    if method and not isinstance(method, Unmixing):
        raise ValueError("extract_heads reads vectors and positions; its only method is Unmixing()")
    run = _Run(seed, False, max_queries, tolerance, progress, journal)
    result = run.of(oracle, [SideBySide(run.tolerance)])
    model = result.model and Heads.from_layer(result.model, result.model.final_norm)
    message = f"{result.message} {ONLY_HEADS}" if result.ok else result.message
    return _delivered(dataclasses.replace(result, model=model, message=message), throw)


def extract_transformer(
    oracle: BlackBox,
    method: Method | None = None,
    *,
    seed: int = 0,
    throw: bool = True,
    max_queries: int | None = None,
    tolerance: float | None = None,
    progress: bool = False,
    journal: PathLike | None = None,
) -> Result:
    """Recover attention followed by a bias-free ReLU network with one output.

    ReLU(t) − ReLU(−t) = t, so T(X) − T(−X) is a plain attention layer, which `method` recovers
    at two queries for one. The units, whose number is unknown, are then read from the kinks of T.
    The result's model is a `Transformer` that computes the same function. If a condition of the
    model fails, it is the attention part alone, where that could be found.

    The arguments are those of `extract`.
    """
    _require(oracle, method)
    if method and method.reads_vectors:
        raise ValueError(
            "a Transformer has one output and kinks; use Isolation() or Interpolation(...)"
        )
    method = WithUnits(method or choice.for_one_number(oracle))
    return _Run(seed, throw, max_queries, tolerance, progress, journal).of(oracle, [method])


def check(
    model: Any,
    oracle: BlackBox,
    inputs: Any = None,
    *,
    seed: int = 0,
    throw: bool = False,
    max_queries: int | None = None,
    tolerance: float | None = None,
) -> Result:
    """Put anyone's model through the final check. `ok` means what it does after `extract`.

    Args:
        model: An `Attention`, a `Transformer`, or anything with arrays `W` and `v`.
        oracle: The black box that it should match.
        inputs: Sequences of your own on which it must match too: an array [batch, length, width],
            or a list of sequences or of such batches.

    The other arguments are those of `extract`. A failure is returned, unless `throw` is set.

    >>> import jax_extract as jx
    >>> secret = jx.Attention(W=[[[0.5, -1.0], [2.0, 0.3]]], v=[[1.0, -2.0]])
    >>> oracle = jx.Oracle.from_batched(secret, width=2)
    >>> jx.check(secret, oracle).ok, jx.check(jx.Attention(1.1 * secret.W, secret.v), oracle).ok
    (True, False)
    """
    _require(oracle)
    model = model.on_host() if isinstance(model, Model) else canonical.as_attention(model)
    shapes = (model.width, model.attention.outputs), (oracle.width, oracle.outputs)
    if shapes[0] != shapes[1]:
        raise ValueError("the model has (width, outputs) {} and the oracle {}".format(*shapes))
    if isinstance(model, Heads):
        raise ValueError(f"these heads cannot be checked as a whole function. {ONLY_HEADS}")
    if model.norm and oracle.digits is not None:
        raise ValueError("a model with a norm is checked against a floating-point black box")
    batches = [] if inputs is None else as_batches(inputs, oracle)
    result = _Run(seed, False, max_queries, tolerance).of(oracle, [Given(model)], batches)
    return _delivered(dataclasses.replace(result, model=model), throw)


def _delivered(result: Result, throw: bool) -> Result:
    if throw and not result.ok:
        raise ExtractionError(result)
    return result


def _require(oracle: object, method: object = None) -> None:
    if not isinstance(oracle, BlackBox):
        raise TypeError(f"expected an Oracle, not {type(oracle).__name__}; see Oracle.from_jax")
    if not isinstance(method, Method | None):
        raise TypeError(
            "method must be Interpolation(...), Isolation(), IsolationByValue(), Unmixing(), Fit() "
            f"or None, not {method!r}"
        )


@dataclasses.dataclass
class _Run:
    """The arguments that every run shares, and the frame that turns its end into a `Result`."""

    seed: int
    throw: bool
    max_queries: int | None
    tolerance: float | None
    progress: bool = False
    journal: PathLike | None = None

    def __post_init__(self) -> None:
        self.seed = limits.whole_number("seed", self.seed, least=0)
        if self.max_queries is not None:
            self.max_queries = limits.whole_number("max_queries", self.max_queries, least=0)
        if self.tolerance is not None:
            self.tolerance = limits.positive_number("tolerance", self.tolerance)

    def of(
        self, box: BlackBox, methods: list[Method], inputs: list[np.ndarray] | None = None
    ) -> Result:
        # A stream of its own, so that a target drawn from the same seed shares no numbers with it,
        # and a model that is checked later meets queries that its recovery never saw.
        stream = int.from_bytes(b"jx" if inputs is None else b"check")
        rng = np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(stream,)))
        started = time.perf_counter()
        with (
            open_journal(self.journal, box) as journal,
            progress_bar(self.progress) as advance,
            arithmetic.precision(box.digits),
            np.errstate(all="ignore"),  # A hopeless attempt may overflow on its way to a refusal.
        ):
            recognising = require_same_black_box(journal, box) if journal else 0
            meter = Meter(
                box, self.max_queries, seed=self.seed, journal=journal, on_progress=advance
            )
            made = choice.attempts(
                choice.narrowed(methods, View.of(meter), rng),
                lambda way, defers: drive(meter, way, rng, self.tolerance, inputs or (), defers),
            )
            method, ending = choice.best(made)
            if inputs is None:
                ending = with_account(ending, made, meter, rng)
            extra = {"replayed": meter.replayed, "resuming": recognising, "retried": meter.retried}
            counts = {f"{name}_queries": float(count) for name, count in extra.items() if count}
            result = self._result(meter, method, ending, counts, time.perf_counter() - started)
        return _delivered(result, self.throw)

    def _result(
        self, meter: Meter, method: Method, ending: Ending, counts: dict[str, float], seconds: float
    ) -> Result:
        failure, estimate, evidence = ending.failure, ending.estimate, ending.evidence
        names = {"residual": "residual", "error_estimate": "error", "detection_floor": "floor"}
        names |= {"resolution": "resolution"}
        figures: dict[str, Any] = {
            name: _figure(getattr(evidence, source, math.inf)) for name, source in names.items()
        }
        coverage = evidence and evidence.coverage
        cap = coverage.token_cap if coverage else ending.survey and ending.survey.own_cap
        if cap and cap < math.inf:
            counts = counts | {"token_cap": cap}
        settings = {
            "method": method.options(),
            "tolerance": self.tolerance,
            "max_queries": self.max_queries,
        }
        return Result(
            status=failure.status if failure else Status.RECOVERED,
            message=failure.message if failure else _success(ending),
            model=estimate and estimate.model,
            method=method.name,
            seed=self.seed,
            queries_by_stage=dict(meter.by_stage),
            check_queries=meter.checks,
            tokens=meter.tokens,
            longest=meter.longest,
            checked_length=evidence.length if evidence else 0,
            domain=coverage.describe(meter.box.width) if coverage else "",
            largest_token=meter.largest_token,
            **figures,
            noise=_figure(ending.survey.relative_noise) if ending.survey else math.inf,
            seconds=seconds,
            diagnostics={**(estimate.diagnostics if estimate else {}), **counts},
            settings=settings | {"oracle": vars(meter.box).copy()},
            environment={name: metadata.version(name) for name in _LIBRARIES}
            | {"device": devices.describe()},
            arrays={n: getattr(evidence, n) for n in ("predicted", "observed") if evidence},
        )


def _success(ending: Ending) -> str:
    assert ending.estimate
    assert ending.evidence
    assert ending.evidence.coverage
    model, evidence = ending.estimate.model, ending.evidence
    merged = f"heads closer than {_figure(evidence.resolution):.1e} may have been merged"
    if not evidence.resolution < 1:
        merged = "heads that attend as evenly as these could not have been told apart"
    return (
        f"Recovered {model.heads} head{'' if model.heads == 1 else 's'}, to an estimated error of "
        f"{_figure(evidence.error):.1e}. A head contributing under {_figure(evidence.floor):.0e} "
        f"of the answers would not have been seen, and {merged}. Checked on: "
        f"{ending.evidence.coverage.describe(model.width)}"
    )


def _figure(number: Real) -> float:
    """A float that never understates: tiny numbers stay above zero, and NaN becomes infinity."""
    value = float(number)
    if math.isnan(value):
        return math.inf
    return max(value, sys.float_info.min) if number > 0 else value
