"""Compares a wrapper's answers with those of the user's own call, before any query is sent.

Two calls may differ by rounding, and a model may magnify rounding by any factor. So each test
sequence is asked a second time, nudged in its last digit. How far that moves the answer is the
scale on which a difference is judged.
"""

import collections
import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import ml_dtypes
import numpy as np

from jax_extract.engine.blackbox import Interface

LENGTH = 3  # The shortest sequence that determines the heads, so every useful model takes it.
_FLOATS = ("float64", "float32", "float16", "bfloat16")
_SEQUENCES = 5  # Their median survives two that land on a jump, such as a tie in a router.
_NUDGE = 2  # In units of the last place, so that the nudge survives its own rounding.
_ALLOWED_NUDGES = 8  # Rounding in the weights and in every layer adds to that in the tokens.
_SHARED_DIGITS = 0.6  # Two calls always agree if they share this part of their digits.


class Probes(NamedTuple):
    """A few short sequences on which two calls of a model are compared.

    Attributes:
        tokens: The sequences and then their nudged copies, as [10, length, width]. The first two
            end in the same token.
        epsilon: The spacing of numbers near 1, in the coarsest precision of either call.
    """

    tokens: np.ndarray
    epsilon: float

    @classmethod
    def draw(cls, declared: Interface, dtypes: Iterable[Any] = (), length: int = LENGTH) -> Self:
        """Draws probes for calls that compute in the declared type, or in any of `dtypes`."""
        # Many float64 models take a softmax or a norm in float32.
        epsilon = max(map(spacing, (*dtypes, declared.dtype, "float32")))
        rng = np.random.default_rng(0)
        tokens = rng.standard_normal((_SEQUENCES, length, declared.width))
        tokens[1, -1] = tokens[0, -1]
        largest = np.linalg.norm(tokens, axis=-1).max()
        tokens *= min(1, (declared.max_token_norm or math.inf) / (2 * largest))
        nudged = tokens * (1 + _NUDGE * epsilon * rng.choice([-1, 1], tokens.shape))
        return cls(np.concatenate([tokens, nudged]), epsilon)

    @np.errstate(all="ignore")
    def mismatch(self, own: np.ndarray, ours: np.ndarray, ours_is_coarser: bool = False) -> float:
        """Returns the relative difference of the answers, or 0 if rounding explains it.

        A NaN or an infinity shows nothing about the wrapper, since either precision may overflow
        alone. It is left for the extraction, which has a status for it.
        """
        own, ours = (each.reshape(2, _SEQUENCES, -1) for each in (own, ours))
        finite = np.isfinite(own).all(axis=(0, 2)) & np.isfinite(ours).all(axis=(0, 2))
        if not finite.any():
            return 0.0

        def typical(answers: np.ndarray) -> float:
            return float(np.median(np.abs(answers[finite]).mean(axis=-1)))

        plain, nudged = ours if ours_is_coarser else own
        # Below this size, float32 no longer holds an answer's digits.
        underflow = float(np.finfo(np.float32).tiny) / self.epsilon
        size = max(typical(own[0]), underflow)
        allowed = _ALLOWED_NUDGES * typical(nudged - plain) + self.epsilon**_SHARED_DIGITS * size
        difference = typical(ours[0] - own[0])
        return difference / size if difference > allowed + underflow else 0.0


def sees_earlier_tokens(answers: np.ndarray) -> bool:
    """Whether the answers to the probes depend on more than the last token.

    They do not if the module holds no attention, or if it took the sequence for a batch.
    """
    return not np.array_equal(answers[0], answers[1], equal_nan=True)


def spacing(dtype: Any) -> float:
    """Returns the gap between 1 and the next number of this floating-point type."""
    return float(ml_dtypes.finfo(dtype).eps)


def float_name(array: Any) -> str | None:
    """Returns the type of a NumPy, JAX or PyTorch array, if it is one that an oracle may have."""
    name = str(getattr(array, "dtype", None)).removeprefix("torch.")
    return name if name in _FLOATS else None


def stored_types(weights: Iterable[Any]) -> list[str]:
    """Returns the floating-point types of these arrays. The one with most entries comes first."""
    entries = collections.Counter[str]()
    for array in weights:
        if name := float_name(array):
            entries[name] += math.prod(array.shape)
    return [name for name, _ in entries.most_common()]
