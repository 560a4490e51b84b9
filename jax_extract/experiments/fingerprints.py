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

# One token would not show the scores. Windows, chunks and tables of positions show only on
# sequences that are longer than they are.
_LENGTHS = (2, 3, 7, 40, 200, limits.USUAL_LENGTH)
_LONGEST = 8192  # A declared limit is asked too, up to this. A head's scores then take 0.5 GB.
_SIZE_STEP = 8  # Tokens this much smaller and larger are asked too, to show floors and clipping.
_REPEATS = 8  # Two runs then estimate a sequence's noise with 14 degrees of freedom.
_MAX_GAP = 7  # In standard errors. Student's t is then over this 6 times in a million.
_MAX_LOG_RATIO = 2.0  # Of two estimates of one noise. Its deviation is 0.4, a fifth of this.
_MAX_CONTRIBUTION = 1.5  # Of one sequence to that. Rounded answers may flicker in only one run.
_STABLE_DIGITS = 2 / 3  # The share of a dtype's digits that do not vary with machine and threads.


class Answers(TypedDict):
    """What the repeats of one sequence gave. Differences under `floor` are in the last bits."""

    mean: list[float]
    deviation: float
    floor: float


# The answers by a description of their sequence. None means that there was no usable answer.
Fingerprint: TypeAlias = dict[str, Answers | None]


def take(oracle: Oracle) -> Fingerprint:
    """Returns the answers to the fixed sequences, within the oracle's limits."""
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
    log_ratio = sum(_log_noise_ratio(a, b) for a, b in answered)
    return abs(log_ratio) <= _MAX_LOG_RATIO * math.sqrt(len(answered))


def _sequence(length: int, width: int, size: float) -> np.ndarray:
    """Returns a batch of one sequence, in which each token has entries of RMS `size`."""
    X = np.random.default_rng([length, width]).standard_normal((1, length, width))
    return size * X / np.sqrt(np.mean(X**2, axis=2, keepdims=True))


def _ask(oracle: Oracle, X: np.ndarray, mildest: np.ndarray) -> np.ndarray | None:
    """Returns the answers [repeats, outputs] to one sequence, or None if it has no usable ones.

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
    """Returns the repeats' statistics. An answer that is small by cancellation still has the
    rounding errors of a `typical` one."""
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


def _log_noise_ratio(a: Answers, b: Answers) -> float:
    """Returns the log of the ratio of two deviations, not counting the last bits as noise."""
    floor = max(a["floor"], b["floor"], np.finfo(float).tiny)
    log_ratio = math.log(max(a["deviation"], floor)) - math.log(max(b["deviation"], floor))
    return float(np.clip(log_ratio, -_MAX_CONTRIBUTION, _MAX_CONTRIBUTION))
