"""Compares a wrapper's answers with those of the user's own call, before any query is sent."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np

LENGTH = 3  # The shortest sequence that determines the heads, so every useful model takes it.
_SEQUENCES = 5  # Their median survives two that land on a jump, such as a tie in a router.
_NUDGE = 2  # In units of the last place, so that the nudge survives its own rounding.
_ALLOWED_NUDGES = 8  # Rounding in the weights and in every layer adds to that in the tokens.
_FLOOR_POWER = 0.6  # Two calls always agree if they share this part of their digits.


@dataclasses.dataclass(frozen=True)
class Probes:
    """A few short sequences on which two calls of a model are compared.

    Two calls may differ by rounding, and a model may magnify rounding by any factor. So each
    sequence is asked a second time, nudged in its last place. How far that moves the answer is
    the scale on which a difference is judged.

    Attributes:
        tokens: The sequences and then their nudged twins, as [10, length, width].
        epsilon: The spacing of numbers near 1, in the coarsest precision of either call.
    """

    tokens: np.ndarray
    epsilon: float

    @classmethod
    def draw(
        cls, width: int, dtypes: Iterable[Any], max_token_norm: float | None, length: int = LENGTH
    ) -> "Probes":
        """Draws probes for calls that compute in any of `dtypes`."""
        # Many float64 models take a softmax or a norm in float32.
        epsilon = max(spacing(dtype) for dtype in (*dtypes, "float32"))
        rng = np.random.default_rng(0)
        tokens = rng.standard_normal((_SEQUENCES, length, width))
        if max_token_norm is not None:
            largest = np.linalg.norm(tokens, axis=-1).max()
            tokens *= min(1, max_token_norm / (2 * largest))
        nudged = tokens * (1 + _NUDGE * epsilon * rng.choice([-1, 1], tokens.shape))
        return cls(np.concatenate([tokens, nudged]), epsilon)

    def mismatch(self, own: np.ndarray, ours: np.ndarray, ours_is_coarser: bool) -> float:
        """Returns the relative difference of the answers, or 0 if rounding explains it.

        A NaN or an infinity shows nothing about the wrapper, since either precision may overflow
        alone. It is left for the extraction, which has a status for it.
        """
        own = own.reshape(2, _SEQUENCES, -1)
        ours = ours.reshape(2, _SEQUENCES, -1)
        finite = np.isfinite(own).all(axis=(0, 2)) & np.isfinite(ours).all(axis=(0, 2))
        if not finite.any():
            return 0.0

        def typical(answers: np.ndarray) -> float:
            return float(np.median(np.abs(answers[finite]).mean(axis=-1)))

        coarser = ours if ours_is_coarser else own
        with np.errstate(all="ignore"):
            moved = typical(coarser[1] - coarser[0])
            difference = typical(ours[0] - own[0])
        underflow = float(np.finfo(np.float32).tiny) / self.epsilon
        size = max(typical(own[0]), underflow)
        allowed = _ALLOWED_NUDGES * moved + self.epsilon**_FLOOR_POWER * size + underflow
        return difference / size if difference > allowed else 0.0


def spacing(dtype: Any) -> float:
    """Returns the gap between 1 and the next number of this floating-point type."""
    return float(ml_dtypes.finfo(dtype).eps)
