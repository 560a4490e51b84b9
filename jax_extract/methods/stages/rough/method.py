"""From a rough first reading of the scores to an accurate one, by teaching a student.

Algebra alone would have to repeat each reading hundreds of times. So it reads once, and the student
learns the rest from steered queries at near distances. If scores turn, it then learns a core for
each of some far distances, and only after that is the rotation sought.
"""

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

_FEWEST_TOKENS = 8  # In a query. With fewer, a student takes more queries than algebra does.
_LESSON = 1 / 6  # Scores in a lesson, for each unknown. Smaller lessons gain hardly more.
_MOST_LESSONS = 240  # That is 40 scores for each unknown, and leaves a sixth of one score's noise.
# Two scores for each entry of a far core, which repeated steps make the most of.
_CORE_LESSONS = 12
_ROTARY_TOKENS = 4  # In a query of the first reading. With fewer, eight distances take too long.
_KEPT_BACK = 0.12  # Of the budget that a run of lessons starts with, for the biases and the check.
_NEAR_SHARE = 0.55  # Of that budget, for near lessons if far ones are to follow.
# Those may then miss the goal by this factor, since the far ones go on from them.
_NEAR_SLACK = 1.5
_TRIALS = 96  # Of the order of two stretches. They show a turn of about the noise of one score.

# The worst core has up to this many times a student's mean squared error. If that were understated,
# its noise would pass for more rotary pairs.
_UNEVEN_CORES = 1.5

_FAR_MARGIN = 1.5  # A slow pair that is taken to stand still adds about so much at the far end.


def suits_a_student(design: Design) -> bool:
    """Whether the layer is wide. If the subspace is most of it, repeated algebra does as well."""
    sphere = design.sphere
    is_wide = 2 * sphere.sampling.subspace(design.reader.ranks.max()) <= len(sphere.basis)
    return bool(is_wide and design.most_tokens >= _FEWEST_TOKENS)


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
    teacher = Teacher(design.during("lessons").reader, value_errors, near)
    goes_far = rotary and length > 2 * len(near)
    if goes_far:
        student = _taught(teacher, student, _NEAR_SLACK * goal, _NEAR_SHARE)
    else:
        student = _taught(teacher, student, goal, 1 - _KEPT_BACK)

    design = design.during("distances")
    if not rotary:
        scores = _as_scores(
            student, np.eye(student.cores.shape[2]), student.cores[:, 0].mT, sphere, length
        )
        return drift.with_drift(design, biases.read_biases(design, scores))
    if goes_far:
        student, heads = _at_far_distances(
            teacher._replace(reader=design.reader), student, length, goal
        )
    else:
        student = student.without_key_bias()
        heads = _with_cores(_unread_heads(student, design.reader.ranks), student, near)
    heads = [head.with_fewest_turning() for head in heads]
    left, right, angles = map(stacked, zip(*(head.rotation for head in heads), strict=True))
    # One core's own error is not known, so a single bad one is not held against the rotation.
    of_rotations = [_FAR_MARGIN * head.error(length, np.mean) for head in heads]
    errors = np.hypot(student.errors, of_rotations)
    scores = _as_scores(student._replace(errors=errors), left, right[:, :-1], sphere, length)
    return biases.read_biases(design, scores.but(positions=scores.positions.but(angles=angles)))


def _first_reading(design: Design, rotary: bool, near: np.ndarray) -> Scores:
    """Returns rough scores, which hold for these distances."""
    design = design.with_reader(sphere=design.sphere.but(sampling=Sampling(far=0, retries=0)))
    tokens = max(design.tokens, _ROTARY_TOKENS * rotary)
    for_subspace = design.but(distances=design.distances[0] + np.arange(tokens))
    inside = subspace.read_subspace(for_subspace.during("subspace"), rotary, near.max() + 2)
    return extension.extend(design, inside)


def _lesson_size(unknowns: int, tokens: int) -> int:
    return round_count(math.ceil(_LESSON * unknowns / tokens))


def _taught(teacher: Teacher, student: Student, goal: float, share: float) -> Student:
    """Gives lessons until the student meets the goal, or they use this share of the budget."""
    view = teacher.reader.sphere.view
    count = _lesson_size(student.unknowns, len(teacher.distances))
    for _ in range(int(min(_MOST_LESSONS, share * view.remaining / count))):
        if np.all(student.errors <= goal * student.sizes):
            break
        student = student.taught(teacher.lesson(student, count))
    return student


def _at_far_distances(
    teacher: Teacher, near: Student, length: int, goal: float
) -> tuple[Student, list[RotaryHead]]:
    """Returns a student for evenly spaced distances, and rotations fitted to both students."""
    sphere, tokens = teacher.reader.sphere, len(teacher.distances)
    heads = _with_cores(_unread_heads(near, teacher.reader.ranks), near, teacher.distances)
    far = np.arange(1, length, best_stride(heads, (length - 2) // (tokens - 1)))[:tokens]
    cores = np.stack([head.rotation.at(np.append(0, far))[..., :-1] for head in heads])
    errors = np.minimum([head.error(length) for head in heads], near.sizes)
    student = near._replace(cores=cores[:, 1:], constants=0 * near.constants, errors=errors)
    far_teacher = teacher._replace(distances=far, own=(near.keys, cores[:, 0], near.queries))

    # At first the error is nearly all in the cores. Long sequences are costly, so each lesson is
    # gone over again, though only a new one shows the error.
    count = _lesson_size(student.cores[0].size, tokens)
    lessons = []
    for _ in range(int(min(_CORE_LESSONS, _KEPT_BACK * sphere.view.remaining / count))):
        lessons.append(student.projected(far_teacher.lesson(student, count)))
        student = student.with_cores_taught(lessons[-1])
        for earlier in sphere.rng.permutation(len(lessons)):
            student = student.with_cores_taught(lessons[earlier])._replace(errors=student.errors)
    # Some directions of K and Q matter only once a slow pair has turned.
    student = student._replace(errors=np.maximum(student.errors, near.errors))
    student = _taught(far_teacher, student, goal, 1 - 2 * _KEPT_BACK)

    student = student.without_key_bias()
    of_keys, of_queries = student.keys.mT @ near.keys, near.queries.mT @ student.queries
    near = near._replace(cores=of_keys[:, None] @ near.cores @ of_queries[:, None])
    heads = _with_cores(_unread_heads(student, teacher.reader.ranks), near, teacher.distances)
    return student, _with_cores(heads, student, far)


def _unread_heads(student: Student, value_ranks: np.ndarray) -> list[RotaryHead]:
    """Returns heads with the rank of their values, or more if that stands out of the error."""
    squares = np.linalg.eigvalsh((student.cores @ student.cores.mT).mean(axis=1))
    ranks = np.maximum(np.sum(squares > student.errors[:, None] ** 2, axis=1), value_ranks)
    return [RotaryHead(most_rank=rank + rank % 2) for rank in ranks]


def _with_cores(
    heads: list[RotaryHead], student: Student, distances: np.ndarray
) -> list[RotaryHead]:
    """Returns the heads with the student's cores as one more reading."""
    cores = np.pad(student.cores, ((0, 0), (0, 0), (0, 0), (0, 1)))
    variances = np.outer(_UNEVEN_CORES * student.errors**2, np.ones(len(distances)))
    return [each.plus(distances, Measured(cores[h], variances[h])) for h, each in enumerate(heads)]


def _as_scores(
    student: Student, left: np.ndarray, right: np.ndarray, sphere: Sphere, length: int
) -> Scores:
    """Returns the scores with the factors K·left and Q·right, and with no positions yet."""
    dimensions = len(sphere.basis)
    keys = student.keys[:, :-1] @ left * dimensions**0.5
    scores = Scores.unbiased(keys, student.queries @ right, student.errors, length)
    return scores.but(dimensions=dimensions)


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
