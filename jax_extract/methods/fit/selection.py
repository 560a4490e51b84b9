"""Which heads are real: those that lower the cost by more than fitting noise would."""

from collections.abc import Iterator

import numpy as np
import scipy.linalg

from jax_extract.methods.fit.descent import Student
from jax_extract.methods.fit.samples import Samples
from jax_extract.methods.fit.search import search
from jax_extract.numerics.significance import NOISE_BOUND, TINY, Z_USUAL

STEPS = 10
"""Of a descent from where Adam or the loss of a head left off. Soft heads need most of them."""

_TRIAL_STEPS, _RECOVERED = 3, 0.4
"""If so few steps leave over this share of what the loss of a head cost, the head was real."""

_RIDGE = 1e-11
"""Of a Gram matrix's mean diagonal: just over its rounding, so that twins can be factorised."""


def grown(known: Student, rng: np.random.Generator) -> Student:
    """With whatever heads a search adds. If it adds none, the same student."""
    if known.cost < _least_cost(samples := known.samples):
        return known
    # The search knows no linear part, so all of that is taken out first.
    left = Student(_with_uniform(known.scoring), samples).misfits / samples.weights[:, None]
    found = _selected(np.concatenate([known.scoring, search(samples, left, rng)]), samples)
    if not _score(found) < _score(known) - _price(samples) / 2:
        return known
    return min(known, pruned(found.descended(STEPS // 2)), key=_score)


def pruned(student: Student) -> Student:
    """The best student on the way down, as one head after another is dropped.

    Two heads can share the work of one, and neither can then go until the other has moved. Spare
    heads also prop each other up, so the way goes on past a loss of up to one head's price.
    """
    best = student = _settled(student)
    while student.heads > 1:
        worst = _score(best) + _price(student.samples)
        fewer = (start := _without_weakest(student)).descended(_TRIAL_STEPS)
        lasting = fewer.cost - student.cost > _RECOVERED * (start.cost - student.cost)
        if lasting and _score(fewer) > worst:
            break
        fewer = _settled(fewer)  # This may bring back a uniform head, and the way must not circle.
        if not _score(fewer) < (worst if fewer.heads < student.heads else _score(best)):
            break
        best, student = min(best, fewer, key=_score), fewer
    return best


def _settled(student: Student) -> Student:
    return min(student, _selected(student.scoring, student.samples).descended(STEPS), key=_score)


def _price(samples: Samples) -> float:
    """What a head must take off the logarithm of the cost. One that fits noise takes a third."""
    return Z_USUAL * (samples.share_fitted(1) + Z_USUAL**2 / samples.size)


def _score(student: Student) -> float:
    """Lower is better."""
    return (
        np.log(max(student.cost, _least_cost(student.samples)))
        + _price(student.samples) * student.heads
    )


def _least_cost(samples: Samples) -> float:
    """Under this, costs differ only by the fit's own rounding."""
    rounding = NOISE_BOUND**2 * np.finfo(float).eps * samples.answers * samples.weights[:, None]
    return float(np.sum(rounding**2)) + TINY


def _with_uniform(scoring: np.ndarray) -> np.ndarray:
    return np.concatenate([scoring, np.zeros((1, *scoring.shape[1:]))])


def _selected(scoring: np.ndarray, samples: Samples) -> Student:
    """The best student from these heads, their mirror images −W, and a uniform head.

    A mirror image differs by little more than a uniform head, so a descent often ends at one.
    """
    heads, uniform = len(scoring), 2 * len(scoring)
    every = _with_uniform(np.concatenate([scoring, -scoring]))
    candidates = _Candidates(every, samples)

    def neighbours(chosen: list[int]) -> Iterator[list[int]]:
        for k, head in enumerate(chosen):
            yield (others := chosen[:k] + chosen[k + 1 :])
            if head != uniform:
                yield [*others, (head + heads) % uniform]

    def improved(chosen: list[int]) -> list[int]:
        while (best := min([chosen, *neighbours(chosen)], key=candidates.score)) is not chosen:
            chosen = best
        return chosen

    first = improved([*range(heads), uniform])
    # Beside a uniform head, a wrong sign costs too little to be found out.
    second = improved([head for head in first if head != uniform])
    return Student(every[min(first, second, key=candidates.score)], samples)


def _without_weakest(student: Student) -> Student:
    """Less the head that the others can best stand in for."""
    every, candidates = list(range(student.heads)), _Candidates(student.scoring, student.samples)
    kept = min((every[:k] + every[k + 1 :] for k in every), key=candidates.score)
    return Student(student.scoring[kept], student.samples)


class _Candidates:
    """With the scores fixed the fit is linear, so one Gram matrix judges any set of heads."""

    def __init__(self, scoring: np.ndarray, samples: Samples) -> None:
        self._samples, self._heads = samples, len(scoring)
        answers = samples.answers * samples.weights[:, None]
        size = (len(scoring) + 1) * samples.width + 1
        self._gram, self._pull = np.zeros((size, size)), np.zeros((size, answers.shape[1]))
        for at in samples.blocks():
            found = (block := samples.where(at)).features(block.gates(scoring))
            self._gram += found.T @ found
            self._pull += found.T @ answers[at]
        self._gram += np.eye(size) * (_RIDGE * np.mean(np.diag(self._gram)) + TINY)
        self._total = np.sum(answers**2)

    def score(self, chosen: list[int]) -> float:
        """As `_score`, for the student with these heads."""
        width = self._samples.width
        own = np.add.outer(np.array(chosen, dtype=int) * width, np.arange(width)).ravel()
        at = np.append(own, np.arange(self._heads * width, len(self._gram)))
        factor = np.linalg.cholesky(self._gram[np.ix_(at, at)])
        explained = np.sum(scipy.linalg.solve_triangular(factor, self._pull[at], lower=True) ** 2)
        cost = max(self._total - explained, _RIDGE * self._total, TINY)
        return np.log(cost) + _price(self._samples) * len(chosen)
