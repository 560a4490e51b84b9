"""Trained layers behind a token cap and rough answers: `extract` beside the Adam student."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import jax_extract as jx
from benchmarks.baseline import distil
from benchmarks.measure import WRONG, Outcome, Row, Tables, attempt, seeds
from benchmarks.resuming import kept
from benchmarks.sublayers import as_target
from benchmarks.trained import trained_layer

DEFENCES: dict[str, tuple[str, Callable[[jx.Oracle], jx.Oracle]]] = {
    "the cap alone": ("float32", lambda box: box),
    "2 decimals": ("float32", lambda box: box.rounded(decimals=2)),
    "relative noise 1e-2": ("float32", lambda box: box.with_noise(1e-2, relative=True)),
    "absolute noise 1e-2": ("float32", lambda box: box.with_noise(1e-2)),
    "float16": ("float16", lambda box: box),
    "bfloat16": ("bfloat16", lambda box: box),
}
CAP, STEPS = 1.06, 12_000
"""The cap is in natural sizes: a norm of 6 at width 32."""


class Duel(NamedTuple):
    ours: Outcome
    student: float

    @property
    def kept_up(self) -> bool:
        return self.ours.ok and self.ours.error <= 2 * self.student


def budget(width: int, scalar: bool) -> int:
    """At width 32, enough for the student under most of these defences."""
    return (60_000 if scalar else 20_000) * max(width // 32, 1) ** 2


def duel(width: int, heads: int, scalar: bool, defence: str, seed: int) -> Duel:
    (dtype, defend), queries = DEFENCES[defence], budget(width, scalar)
    layer = trained_layer(width, heads, seed)
    oracle, truth = as_target(*layer, dtype, scalar, max_token_norm=CAP * width**0.5)
    student = distil(defend(oracle), heads, width // heads, queries, STEPS, seed, exact=False)
    ours = attempt(defend(oracle), truth, seed=seed, max_queries=queries)
    return Duel(ours, jx.compare(student, truth))


def summary(duels: list[Duel]) -> Row:
    due = [each for each in duels if each.student <= WRONG]
    return {
        "student under 1e-2": f"{len(due)}/{len(duels)}",
        "ok": f"{sum(each.ours.ok for each in duels)}/{len(duels)}",
        "ok within twice the student's error": f"{sum(each.kept_up for each in due)}/{len(due)}",
        "wrong but ok": sum(each.ours.ok and each.ours.error > WRONG for each in duels),
        "student's median error": float(np.median([each.student for each in duels])),
        "our median error": float(np.median([each.ours.error for each in duels])),
        "median s": float(np.median([each.ours.seconds for each in duels])),
    }


def run(full: bool, out: Path) -> Tables:
    shapes = [(16, 2, 5), (32, 4, 5), (64, 4, 1)] if full else [(16, 2, 1)]
    cells = itertools.product(shapes, (False, True), DEFENCES if full else ["2 decimals"])
    rows = [
        {
            "(d, H)": str((width, heads)),
            "answer": "one number" if scalar else "vector",
            "defence": defence,
        }
        | summary([kept(out, duel, width, heads, scalar, defence, n) for n in seeds(count)])
        for (width, heads, count), scalar, defence in cells
    ]
    return {"Trained layers under a cap on tokens": rows}
