"""From a rough first reading of the scores to an accurate one, by teaching a student.

Algebra alone would have to repeat each reading hundreds of times. So it reads once, and the student
learns the rest from steered queries at near distances. If scores turn, it then learns a core for
each of some far distances, and only after that is the rotation sought.
"""

import dataclasses
import math

import numpy as np

from jax_extract.methods.stages.algebra import stacked, tilted
from jax_extract.methods.stages.design import Design
from jax_extract.methods.stages.effort import Measured
from jax_extract.methods.stages.factors import Scores
from jax_extract.methods.stages.positions import biases, drift
from jax_extract.methods.stages.positions.rotary import RotaryHead, best_stride
from jax_extract.methods.stages.rough.lessons import Teacher
from jax_extract.methods.stages.rough.student import Student
from jax_extract.methods.stages.scores import extension, subspace
from jax_extract.methods.stages.sphere import Sampling, Sphere
from jax_extract.numerics.kernels import round_count
from jax_extract.numerics.significance import SAFETY, Z_RARE, Z_USUAL

# A query with fewer tokens is of a layer too narrow to steer them all, or to lift a far one.
FEWEST_TOKENS = 8

_LESSON = 1 / 6  # Scores in a lesson, for each unknown. Smaller lessons gain hardly more.
_MOST_LESSONS = 240  # That is 40 scores for each unknown, and leaves a sixth of one score's noise.
_MOST_FAR_LESSONS = 48  # Each is learned many times, so fewer are needed.
_ROTARY_TOKENS = 4  # In a query of the first reading. With fewer, eight distances take too long.
_FAR_SLACK = 1.5  # A far core may miss the goal by this factor, since the rotation averages them.
_KEPT_BACK = 0.15  # Of the budget that the lessons start with, for the biases and for the check.
_TRIALS = 96  # Of the order of two stretches. They show a turn of about the noise of one score.


class _ReadOnce(Sphere):
    """The sphere for a first reading, which is not repeated and stays at near distances."""

    sampling = Sampling(far=0, retries=0)


def read_rough_scores(
    design: Design, value_errors: np.ndarray, rotary: bool, length: int
) -> Scores:
    """Does what `read_scores` does, given the relative errors of the reader's value maps."""
    rotary = rotary or _turns_between_stretches(design, length)
    near = 1 + np.arange(design.most_tokens)
    start = _first_reading(design, rotary, near)
    student = Student.of(start, near, design.reader.ranks.max(), rotary)
    sphere = design.sphere
    goal = sphere.problem.tolerance / SAFETY
    # The far lessons get as much again. With no budget, nothing need be kept.
    kept_back = np.nan_to_num(_KEPT_BACK * (1 + rotary) * sphere.view.remaining, posinf=0)

    teacher = Teacher(design.during("lessons").reader, value_errors, near)
    count = _lesson_size(student.unknowns, len(near))
    for _ in range(_MOST_LESSONS):
        if _meets(student, goal) or sphere.view.remaining < kept_back + count:
            break
        student = student.taught(teacher.lesson(student, count))

    design = design.during("distances")
    if rotary:
        heads = _rotations(
            teacher._replace(reader=design.reader), student, length, goal, kept_back / 2
        )
        return biases.read_biases(design, _with_rotations(student, heads, sphere, length))
    keys = student.keys[:, :-1] * len(sphere.basis) ** 0.5
    scores = Scores.unbiased(keys, student.queries @ student.cores[:, 0].mT, student.errors, length)
    scores = biases.read_biases(design, scores.but(dimensions=len(sphere.basis)))
    return drift.with_drift(design, scores)


def _first_reading(design: Design, rotary: bool, near: np.ndarray) -> Scores:
    """Returns rough scores, which hold for these distances."""
    fields = {each.name: getattr(design.sphere, each.name) for each in dataclasses.fields(Sphere)}
    design = design.with_reader(sphere=_ReadOnce(**fields))
    tokens = max(design.tokens, _ROTARY_TOKENS * rotary)
    for_subspace = design.but(distances=design.distances[0] + np.arange(tokens))
    inside = subspace.read_subspace(for_subspace.during("subspace"), rotary, near.max() + 2)
    return extension.extend(design, inside)


def _lesson_size(unknowns: int, tokens: int) -> int:
    return round_count(math.ceil(_LESSON * unknowns / tokens))


def _meets(student: Student, goal: float) -> bool:
    return bool(np.all(student.errors <= goal * student.sizes))


def _rotations(
    teacher: Teacher, student: Student, length: int, goal: float, kept_back: float
) -> list[RotaryHead]:
    """Returns each head's rotation between K and Q, from near cores and then from far ones."""
    near, sphere = teacher.distances, teacher.reader.sphere

    def with_cores(heads: list[RotaryHead], distances: np.ndarray, found: Measured) -> list:
        cores = np.pad(found.value, ((0, 0), (0, 0), (0, 0), (0, 1)))
        variances = np.repeat(found.variance[:, None], len(distances), axis=1)
        return [
            each.plus(distances, Measured(cores[h], variances[h])) for h, each in enumerate(heads)
        ]

    # A score's error is shared among the unknowns that it depends on.
    variances = student.errors**2 * student.cores[0].size / student.unknowns
    heads = [RotaryHead() for _ in student.cores]
    heads = with_cores(heads, near, Measured(student.cores, variances))
    if length <= 2 * len(near):
        return heads

    far = np.arange(1, length, best_stride(heads, max((length - 2) // (len(near) - 1), 2)))
    far = far[: len(near)]
    own, cores = (
        np.stack([h.rotation.at(at)[..., :-1] for h in heads]) for at in (0 * far[:1], far)
    )
    errors = np.minimum([head.error(length) for head in heads], student.sizes)
    student = student._replace(cores=cores, constants=np.zeros((len(far), len(heads))))
    student = student._replace(errors=np.maximum(errors, 2 * goal * student.sizes))
    count = _lesson_size(cores[0].size, len(far))
    teacher = teacher._replace(distances=far, own=own[:, 0])
    lessons = []
    for _ in range(_MOST_FAR_LESSONS):
        if _meets(student, _FAR_SLACK * goal) or sphere.view.remaining < kept_back + count:
            break
        lessons.append(student.projected(teacher.lesson(student, count)))
        student = student.with_cores_taught(lessons[-1])
        # Long sequences are costly, so each lesson is gone over again. Only a new one shows errors.
        for earlier in sphere.rng.permutation(len(lessons)):
            student = student.with_cores_taught(lessons[earlier])._replace(errors=student.errors)
    return with_cores(heads, far, Measured(student.cores, student.errors**2))


def _with_rotations(
    student: Student, heads: list[RotaryHead], sphere: Sphere, length: int
) -> Scores:
    """Returns the scores with these rotations in place of the student's cores."""
    heads = [head.with_fewest_turning() for head in heads]
    left, right, angles = map(stacked, zip(*(head.rotation for head in heads), strict=True))
    keys = student.keys[:, :-1] @ left * len(sphere.basis) ** 0.5
    errors = np.hypot(student.errors, [head.error(length) for head in heads])
    scores = Scores.unbiased(keys, student.queries @ right[:, :-1], errors, length)
    return scores.but(positions=scores.positions.but(angles=angles), dimensions=len(sphere.basis))


def _turns_between_stretches(design: Design, length: int) -> bool:
    """Whether two tokens' scores change unlike each other when they swap halves of a sequence.

    A single far token has too little weight to show that through rough answers. These fill the
    sequence between them. A bias by distance changes all such pairs alike.
    """
    sphere = design.sphere
    for half in {math.isqrt(length), (length - 1) // 2}:
        q = sphere.draw(_TRIALS)
        x = tilted(q[:, None], sphere.draw(_TRIALS, 2), design.sine)
        places = np.append(np.repeat([1, 2], half), 0)[None]
        logs = (design.reader.logs(design.reader.weights(e, q, places)) for e in (x, x[:, ::-1]))
        first, second = (each.at(np.s_[..., 0]).less(each.at(np.s_[..., 1])) for each in logs)
        change = np.ma.masked_where(
            np.isinf(first.variance + second.variance), first.value + second.value
        )
        change = change - np.ma.median(change, axis=0)
        moved = np.sum(change**2 > Z_USUAL**2 * (first.variance + second.variance), axis=0)
        if np.any(moved.filled(0) > change.count(axis=0) / 4 + Z_RARE):
            return True
    return False
