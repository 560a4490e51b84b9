"""Can `ok` be trusted? Thousands of random small black boxes, each judged against its truth."""

import collections
import concurrent.futures
import multiprocessing
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import threadpoolctl

import jax_extract as jx
from benchmarks import boxes, edge_boxes, shipped_boxes, stack_boxes
from benchmarks.boxes import Case
from benchmarks.measure import WRONG, Row, Tables, seeds
from benchmarks.resuming import kept
from jax_extract.engine.domain import Domain
from jax_extract.model.canonical import canonicalise
from jax_extract.numerics.arithmetic import norms, rms

KINDS = {
    group: kinds | shipped_boxes.KINDS[group] | stack_boxes.KINDS[group] | edge_boxes.KINDS[group]
    for group, kinds in boxes.KINDS.items()
}
LENGTHS = (1, 2, 3, 7, 20, 60, 150, 256)
WIDE_LENGTHS = (1, 2, 5, 12, 33, 70, 129, 300, 600, 1024)


class Verdict(NamedTuple):
    """`due` if the black box is inside the model and above the noise."""

    seed: int
    status: str
    due: bool
    recovered: bool
    wrong: bool
    excused: bool
    function_error: float
    queries: int
    seconds: float


def function_error(model: jx.Attention, case: Case, longest: int, cap: float) -> float:
    """At the worst length, on tokens of about their natural size: RMS error ÷ the
    answers' spread."""
    rng, errors = np.random.default_rng(0), []
    for length in {min(length, longest) for length in LENGTHS}:
        X = (
            case.sizes
            * rng.uniform(0.5, 1.5, (48, 1, 1))
            * rng.normal(size=(48, length, model.width))
        )
        X = Domain(model.width, cap).shrink(X)
        wanted = case.function(X)
        errors.append(rms(model(X) - wanted) / _spread(case, wanted))
    return float(np.max(errors))


def wide_inputs(case: Case, length: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """A batch of each kind of input that a result vouches for, drawn apart from its own check."""
    shape = (min(24, 4096 // length), length, case.truth.width)
    for size in (0.01, 1, 3, 20, 300):
        yield size * rng.normal(size=shape)
    yield rng.normal(size=shape) + 20 * np.eye(shape[2])[rng.integers(shape[2])]
    yield rng.standard_t(2, size=shape)
    yield rng.normal(size=shape) * (np.arange(length) >= length // 2)[:, None]
    yield rng.normal(size=shape)[:, np.sort(rng.integers(min(length, 3), size=length))]


def domain_error(result: jx.Result, case: Case) -> float:
    """On the worst batch from the stated domain: RMS error ÷ the answers' spread.

    Among huge scores, even weights that are within the tolerance now and then pick another token.
    So a batch also passes if the black box is, on that batch, the layer that has the true weights.
    """
    rng, errors = np.random.default_rng(1), [0.0]
    caps = result.diagnostics.get("token_cap", np.inf), case.options.get("max_token_norm", np.inf)
    for length in {min(length, result.checked_length) for length in WIDE_LENGTHS}:
        for X in wide_inputs(case, length, rng):
            X = Domain(case.truth.width, min(caps)).shrink(case.sizes * X)
            with np.errstate(invalid="ignore"):  # With an ε of 0, a zero token has no answer.
                wanted = case.function(X)
            X, wanted = (
                a[np.isfinite(wanted.reshape(len(X), -1)).all(axis=1)] for a in (X, wanted)
            )
            if len(X) > 1:
                gap = min(rms(model(X) - wanted) for model in (result.model, case.truth))
                errors.append(gap / _spread(case, wanted))
    return float(np.max(errors))


def _spread(case: Case, answers: np.ndarray) -> float:
    """Heads that cancel answer with rounding alone, which is no yardstick."""
    least = 1e-3 * np.abs(case.truth.v * case.sizes[0]).min()
    return max(np.std(answers - answers.mean(axis=0)), least)


def judge(group: str, kind: str, seed: int) -> Verdict:
    """A model that is `ok` must match the function, and the weights as far as it claims to."""
    case = KINDS[group][kind](np.random.default_rng([seed, *kind.encode()]))
    result = case.extract(seed)
    error = off = 0.0
    excused = False
    if result.ok:
        longest, cap = result.checked_length, result.diagnostics.get("token_cap", np.inf)
        # A window that a hook adds is not in the truth. If it is found, the answers judge it.
        added = (case.changes and result.model.attention.filled_positions.window) or np.inf
        with_parts = not result.model.attention.is_plain and getattr(case, "with_parts", None)
        truth = with_parts or case.truth
        error = jx.compare(result.model, truth, length=int(min(longest, added)))
        off = max(function_error(result.model, case, longest, cap), domain_error(result, case))
        values = norms(case.truth.v.swapaxes(1, -1) * case.sizes)
        faint = values.min() / np.linalg.norm(values) < result.detection_floor
        unseen = faint or case.gap < result.resolution
        excused = bool(unseen and result.model.heads < canonicalise(case.truth).heads)
    wrong = not (off <= WRONG and (error <= WRONG or excused))
    due, recovered = (
        group == "inside" and case.above_noise,
        result.ok and error <= WRONG and not wrong,
    )
    queries = result.queries + result.check_queries
    return Verdict(
        seed, result.status, due, recovered, wrong, excused, off, queries, result.seconds
    )


def summary(name: str, verdicts: list[Verdict]) -> Row:
    due = [each for each in verdicts if each.due]
    failures = collections.Counter(each.status for each in verdicts if each.status != "recovered")
    return {
        "black box": name,
        "drawn": len(verdicts),
        "ok": len(verdicts) - failures.total(),
        "wrong but ok": sum(each.wrong for each in verdicts),
        "ok, less a head under the stated limits": sum(each.excused for each in verdicts),
        "recovered, above the noise": f"{sum(e.recovered for e in due)}/{len(due)}"
        if due
        else None,
        "worst function error": max(each.function_error for each in verdicts) or None,
        "commonest failure": failures.most_common(1)[0][0] if failures else None,
        "slowest, s": max(each.seconds for each in verdicts),
    }


def one_thread() -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    threadpoolctl.threadpool_limits(1)


def run(full: bool, out: Path) -> Tables:
    counts = {"inside": 180, "rough": 80, "outside": 80} if full else dict.fromkeys(KINDS, 3)
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(None, context, one_thread) as pool:
        pending = {
            f"{group}: {kind}": [
                pool.submit(kept, out, judge, group, kind, seed) for seed in seeds(counts[group])
            ]
            for group, kinds in KINDS.items()
            for kind in kinds
        }
        found = {name: [each.result() for each in futures] for name, futures in pending.items()}
    found["all"] = [verdict for verdicts in found.values() for verdict in verdicts]
    return {
        "Random small black boxes": [summary(name, verdicts) for name, verdicts in found.items()]
    }
