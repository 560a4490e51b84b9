"""Pretrained layers that compute in bfloat16, and how their error falls with the queries."""

from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from matplotlib.figure import Figure

import jax_extract as jx
from benchmarks.measure import FIRST_SEED, Row, Tables
from benchmarks.resuming import kept
from benchmarks.shipped import GPT2, SMOL, target_of
from jax_extract.methods.stages.rough.lessons import Teacher
from jax_extract.methods.stages.rough.student import Student
from jax_extract.model.positions import turned
from jax_extract.numerics.arithmetic import norms

LAYERS = [(GPT2, 4), (GPT2, 8), (SMOL, 5), (SMOL, 15)]
TOLERANCE = 5e-2
BUDGET = 400_000
GOAL = 3e-2


def score_error(student: Student, truth: jx.Attention, growth: float) -> float:
    """The worst true head's error at the distance 1, against its nearest in the student.

    The student's features are `growth` times the normalised tokens.
    """
    keys, queries = truth.score_factors
    wanted = keys @ turned(queries.mT, truth.filled_positions.angles[:, None]).mT
    found = growth * student.keys[:, :-1] @ student.cores[:, 0] @ student.queries.mT
    found[..., :-1] *= growth
    nearest = (wanted.reshape(len(wanted), -1) @ found.reshape(len(found), -1).T) / norms(found)
    return float(np.max(norms(found[nearest.argmax(axis=1)] - wanted) / norms(wanted)))


def recover(name: str, index: int) -> Row:
    target = target_of(name, index)
    truth = target.truth()
    curve = []
    lesson = Teacher.lesson

    def noting(teacher: Teacher, student: Student, count: int) -> Any:
        sphere = teacher.reader.sphere
        if teacher.own is None:  # These are the lessons at near distances.
            growth = len(sphere.basis) ** 0.5 / sphere.seen_radius
            curve.append((sphere.view.meter.spent, score_error(student, truth, growth)))
        return lesson(teacher, student, count)

    options = {"tolerance": TOLERANCE, "max_queries": BUDGET, "seed": FIRST_SEED + index}
    with mock.patch.object(Teacher, "lesson", noting):
        result = jx.extract(target.black_box("bfloat16"), throw=False, **options)
    return {
        "model": name.split("/")[1],
        "layer": index,
        "status": str(result.status),
        "error": jx.compare(result.model, truth) if result.model else None,
        "estimate": result.error_estimate,
        "queries": result.queries + result.check_queries,
        "tokens": result.tokens,
        "s": result.seconds,
        "details": {"message": result.message, "stages": result.queries_by_stage, "curve": curve},
    }


def plot(rows: list[Row], path: Path) -> None:
    axes = Figure(figsize=(6.4, 3.6), layout="constrained").add_subplot(yscale="log")
    for row in rows:
        queries, errors = np.reshape(row["details"]["curve"], (-1, 2)).T
        (line,) = axes.plot(queries / 1e3, errors, label=f"{row['model']}, layer {row['layer']}")
        axes.plot(row["queries"] / 1e3, row["error"], "o", color=line.get_color())
    axes.axhline(GOAL, color="0.6", lw=1, ls=":")
    axes.set(xlabel="queries, thousands", ylabel="error of the worst head")
    axes.legend(fontsize=8)
    axes.figure.savefig(path, dpi=110)


def run(full: bool, out: Path) -> Tables:
    if not full:
        return {}
    rows = [kept(out, recover, *each) for each in LAYERS]
    plot(rows, out / "bfloat16.png")
    shown = [{name: each for name, each in row.items() if name != "details"} for row in rows]
    return {"Pretrained layers in bfloat16": shown}
