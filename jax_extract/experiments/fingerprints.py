"""Knows a user's function by its answers to a few fixed sequences.

Each sequence is asked several times. The mean of its answers shows the function, and their
deviation shows its noise, which is a defence and so part of what a sweep measures.
"""

import math
from typing import TypeAlias, TypedDict

import ml_dtypes
import numpy as np

from jax_extract.common import limits
from jax_extract.common.status import Failure
from jax_extract.engine.domain import Domain
from jax_extract.numerics.arithmetic import rms
from jax_extract.oracle import Oracle

_SHORTEST = 2
"""One token would not show the scores."""

_LENGTHS = (_SHORTEST, 3, 7, 40, 200, limits.USUAL_LENGTH)
"""Windows, chunks and position tables show only on sequences that are longer than they are."""

_LONGEST = 8192
"""A declared limit is asked too, up to this. A head's full table of scores then takes 0.5 GB."""

_SIZE_STEP = 8
"""Tokens this much smaller and larger than N(0, 1) are asked too, to show floors and clipping."""

_REPEATS = 8
"""Two runs then estimate a sequence's noise with 14 degrees of freedom."""

_MAX_GAP = 7
"""In standard errors. Student's t with 14 degrees of freedom is over this 6 times in a million."""

_MAX_NOISE_SHIFT = 2.0
"""The log ratio of two estimates of one noise has a deviation of 0.4. This is five times that."""

_MAX_NOISE_VOTE = 1.5
"""The most that one sequence adds to that ratio. Rounded answers may flicker in only one run."""

_STABLE_DIGITS = 2 / 3
"""The share of a dtype's digits that must agree. The rest vary with the machine and its threads."""


class Answers(TypedDict):
    """What the repeats of one sequence gave. Differences under `floor` are in the last bits."""

    mean: list[float]
    deviation: float
    floor: float


Fingerprint: TypeAlias = dict[str, Answers | None]
"""The answers by a description of their sequence. None means that there was no usable answer."""


def take(oracle: Oracle) -> Fingerprint:
    """Asks the fixed sequences, within the oracle's limits on length and on tokens."""
    domain = Domain.of(oracle)
    size = 1.0
    while size > domain.room:
        size /= _SIZE_STEP
    lengths = sorted({int(min(length, domain.max_length)) for length in _LENGTHS})
    if oracle.max_length and oracle.max_length > lengths[-1]:
        lengths.append(min(oracle.max_length, _LONGEST))
    other_sizes = [each for each in (size / _SIZE_STEP, size * _SIZE_STEP) if each <= domain.room]
    probes = [(length, size) for length in lengths] + [(lengths[0], each) for each in other_sizes]

    mildest = _sequence(lengths[0], oracle.width, size)
    repeats = {}
    for length, scale in probes:
        name = f"{oracle.dtype}, {length} tokens of width {oracle.width} and size {scale:g}"
        repeats[name] = _ask(oracle, _sequence(length, oracle.width, scale), mildest)
    sizes = [rms(answers) for answers in repeats.values() if answers is not None]
    typical = float(np.median(sizes or [0.0]))
    return {
        name: None if answers is None else _summarised(answers, typical, str(oracle.dtype))
        for name, answers in repeats.items()
    }


def agree(first: Fingerprint, second: Fingerprint) -> bool:
    """Tells whether two fingerprints share sequences, with the same answers and noise on those."""
    pairs = [(first[name], second[name]) for name in first.keys() & second.keys()]
    if not pairs or any((a is None) != (b is None) for a, b in pairs):
        return False
    answered = [(a, b) for a, b in pairs if a and b]
    if not all(_same_mean(a, b) for a, b in answered):
        return False
    shift = sum(_noise_shift(a, b) for a, b in answered)
    return abs(shift) <= _MAX_NOISE_SHIFT * math.sqrt(len(answered))


def _sequence(length: int, width: int, size: float) -> np.ndarray:
    """A batch of one sequence, in which each token has entries of RMS `size`."""
    X = np.random.default_rng([length, width]).standard_normal((1, length, width))
    return size * X / np.sqrt(np.mean(X**2, axis=2, keepdims=True))


def _ask(oracle: Oracle, X: np.ndarray, mildest: np.ndarray) -> np.ndarray | None:
    """Gives the answers [repeats, outputs] to one sequence, or None if it has no usable ones.

    A function states a limit by raising twice. If it raises on the `mildest` sequence in between,
    it is broken, and that exception propagates.
    """
    for _ in range(2):
        try:
            # One call for each repeat, since a function may draw its noise once a call.
            answers = np.stack([np.ravel(oracle(X)) for _ in range(_REPEATS)])
        except Failure:
            return None
        except ValueError:
            oracle(mildest)
        else:
            return answers if np.isfinite(answers).all() else None
    return None


def _summarised(answers: np.ndarray, typical: float, dtype: str) -> Answers:
    """An answer that is small by cancellation has the rounding errors of a `typical` one."""
    epsilon = float(ml_dtypes.finfo(dtype).eps)
    if np.array_equal(answers, answers.astype(np.float32)):  # The function computes in float32.
        epsilon = max(epsilon, float(np.finfo(np.float32).eps))
    return {
        "mean": answers.mean(axis=0).tolist(),
        "deviation": float(rms(answers.std(axis=0, ddof=1))),
        "floor": epsilon**_STABLE_DIGITS * max(float(rms(answers)), typical),
    }


def _same_mean(a: Answers, b: Answers) -> bool:
    if len(a["mean"]) != len(b["mean"]):
        return False
    gap = rms(np.subtract(a["mean"], b["mean"]))
    standard_error = math.hypot(a["deviation"], b["deviation"]) / math.sqrt(_REPEATS)
    return bool(gap <= _MAX_GAP * standard_error + max(a["floor"], b["floor"]))


def _noise_shift(a: Answers, b: Answers) -> float:
    """The log of the ratio of two deviations, in which the last bits do not count as noise."""
    floor = max(a["floor"], b["floor"], np.finfo(float).tiny)
    shift = math.log(max(a["deviation"], floor)) - math.log(max(b["deviation"], floor))
    return float(np.clip(shift, -_MAX_NOISE_VOTE, _MAX_NOISE_VOTE))
