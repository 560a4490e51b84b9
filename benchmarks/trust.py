"""Can `ok` be trusted? Thousands of random small black boxes, each judged against its truth."""

import collections
import concurrent.futures
import multiprocessing
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import threadpoolctl

import jax_extract as jx
from benchmarks import boxes, shipped_boxes, stack_boxes
from benchmarks.boxes import Case
from benchmarks.measure import WRONG, Row, Tables, seeds
from jax_extract.arithmetic import norms
from jax_extract.model.canonical import canonicalise

KINDS = {
    group: kinds | shipped_boxes.KINDS[group] | stack_boxes.KINDS[group]
    for group, kinds in boxes.KINDS.items()
}
LENGTHS = (1, 2, 3, 7, 20, 60, 150, 256)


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


def function_error(model: jx.Attention, case: Case, longest: int) -> float:
    """At the worst length, on tokens of about their natural size: RMS error ÷ the
    answers' spread."""
    rng, errors = np.random.default_rng(0), []
    for length in {min(length, longest) for length in LENGTHS}:
        X = (
            case.sizes
            * rng.uniform(0.5, 1.5, (48, 1, 1))
            * rng.normal(size=(48, length, model.width))
        )
        wanted = case.function(X)
        # Heads that cancel answer with rounding alone, which is no yardstick.
        spread = max(
            np.std(wanted - wanted.mean(axis=0)), 1e-3 * np.abs(case.truth.v * case.sizes[0]).min()
        )
        errors.append(np.sqrt(np.mean((model(X) - wanted) ** 2)) / spread)
    return float(np.max(errors))


def judge(group: str, kind: str, seed: int) -> Verdict:
    """A model that is `ok` must match the function, and the weights as far as it claims to."""
    case = KINDS[group][kind](np.random.default_rng([seed, *kind.encode()]))
    result = case.extract(seed)
    error = off = 0.0
    excused = False
    if result.ok:
        longest = case.options.get("max_length", 256)
        error = jx.compare(result.model, case.truth, length=longest)
        off = function_error(result.model, case, longest)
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
                pool.submit(judge, group, kind, seed) for seed in seeds(counts[group])
            ]
            for group, kinds in KINDS.items()
            for kind in kinds
        }
        found = {name: [each.result() for each in futures] for name, futures in pending.items()}
    found["all"] = [verdict for verdicts in found.values() for verdict in verdicts]
    return {
        "Random small black boxes": [summary(name, verdicts) for name, verdicts in found.items()]
    }
