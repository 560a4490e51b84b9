"""How large the tokens must be, and what stands between the residual stream and the answers.

Small tokens let the rest of the model in, as 1/t. Large ones drown the heads in the rounding of the
stream, as t. So shifts are compared along a ladder of sizes, and the quietest rung is taken.
"""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np
from jaxtyping import Float

from jax_extract.common import limits
from jax_extract.common.status import Failure, Status
from jax_extract.engine.magnified import Lens
from jax_extract.engine.view import View
from jax_extract.model.norm import Norm
from jax_extract.numerics import geometry
from jax_extract.numerics.arithmetic import norms, rms
from jax_extract.numerics.significance import NOISE_BOUND, NOISE_FREEDOM, TINY, Z_USUAL

ERROR_FOR_NOISE = 2e3
"""About the error of a first reading of the heads, as a multiple of the shifts' relative noise."""

_GOOD_ENOUGH = 1e-3
"""With no tolerance, queries are doubled to cancel the O(1/t) only for an error over this."""

_RATIO = 4.1
"""Between rungs. It is no power of 2, so that each is rounded afresh."""

_ABOVE = 3.0
"""Times the quietest rung. There the rest of the model is under the rounding, whose errors are
unrelated from one query to the next."""

_SEQUENCES = 6
"""Every output of each gives a shift, so a few suffice."""


class PostNorm(Failure):
    """A norm follows the residual connection, so neither `extract` nor `extract_heads` applies."""

    def __init__(self) -> None:
        super().__init__(
            Status.NOT_ATTENTION,
            "Earlier tokens do not fade as all tokens grow, as they would behind a norm in front. "
            "This is a post-norm block, as in BERT, whose layers never act side by side. Use "
            "extract on one layer's attention without the norm after it: its checkpoint gives "
            "that, and in a BERT of `transformers` it is `attention.self`.",
        )


class _Ladder(NamedTuple):
    """Answers to some sequences, and to copies of their last tokens, at rising sizes."""

    sizes: Float[np.ndarray, " rungs"]
    answers: Float[np.ndarray, "rungs sequences outputs"]
    copies: Float[np.ndarray, "rungs sequences outputs"]
    scatter: float

    @property
    def bounded(self) -> bool:
        """Whether answers stop growing with the tokens, as they do under a final norm."""
        return bool(rms(self.copies[-1]) < _RATIO**0.5 * rms(self.copies[-2]))

    def gaps(self, extrapolated: bool) -> np.ndarray:
        """How much the shift changes from each rung to the next, as a share of itself."""
        shifts = (self.answers - self.copies) * (self.sizes**self.bounded)[:, None, None]
        if extrapolated:
            shifts = (_RATIO * shifts[1:] - shifts[:-1]) / (_RATIO - 1)
        changes, sizes = norms(np.diff(shifts, axis=0)), norms(shifts[:-1])
        return np.append(np.where(changes * sizes > 0, changes / (sizes + TINY), np.inf), np.inf)


def find_lens(view: View, rng: np.random.Generator, tolerance: float | None) -> Lens:
    ladder = _climb(view, rng)
    plain, fine = ladder.gaps(False), ladder.gaps(True)
    wanted = ERROR_FOR_NOISE * plain.min() / 2 > (tolerance or _GOOD_ENOUGH)
    extrapolated = bool(wanted and 2 * fine.min() < plain.min())
    gaps = fine if extrapolated else plain
    if not gaps.min() < (tolerance or limits.DEFAULT_TOLERANCE):
        raise _obstacle(view, ladder, gaps, rng)
    size = min(_ABOVE * ladder.sizes[gaps.argmin() + extrapolated], ladder.sizes[-1])
    final = _final_norm(view, ladder.sizes[-1], rng) if ladder.bounded else None
    slope = _slope(view, ladder.sizes[-1], final, extrapolated, rng)
    return Lens(size, _undoing(view, slope, final, gaps.min()), final, extrapolated)


def _climb(view: View, rng: np.random.Generator) -> _Ladder:
    """Up to where the stream's rounding hides all that is added to it, or to a cap or overflow."""
    largest = float(ml_dtypes.finfo(view.box.dtype).max) / NOISE_BOUND
    top = min(NOISE_BOUND**2 / view.box.epsilon, largest, view.domain.room / 2)
    sizes = top / _RATIO ** np.arange(max(math.ceil(math.log(top, _RATIO)), 3))[::-1]
    X = Norm("rms", 0.0)(rng.standard_normal((_SEQUENCES, 3, view.width)))
    every = np.multiply.outer(sizes, np.stack([X, X[:, [2, 2, 2]]])).reshape(-1, *X.shape[1:])
    found = view.but(may_overflow=True).ask(every).reshape(len(sizes), 2, _SEQUENCES, -1)
    # Squares that overflow in a norm can also leave answers that are finite, and all alike.
    sound = np.isfinite(found).all(axis=(1, 2, 3)) & np.ptp(found, axis=2).any(axis=(1, 2))
    rungs = int(np.append(sound, False).argmin())
    if rungs < 3:
        raise Failure(
            Status.NON_FINITE_ANSWER,
            "The black box overflows, or answers all tokens alike, at sizes that are far too small "
            "for its layers to act side by side. Run it in float32 or float64.",
        )
    again = view.ask(sizes[rungs - 1] * X)
    scatter = max(rms(again - found[rungs - 1, 0]), view.box.epsilon * rms(again))
    return _Ladder(sizes[:rungs], found[:rungs, 0], found[:rungs, 1], scatter)


def _final_norm(view: View, size: float, rng: np.random.Generator) -> str:
    x = Norm("layer", 0.0)(rng.standard_normal((_SEQUENCES, 1, view.width)))
    plus, minus, moved = view.ask_each(size * x, -size * x, size * (x + 1))
    return "layer" if rms(moved - plus) < rms(plus - minus) / NOISE_BOUND**2 else "rms"


class _Slope(NamedTuple):
    """The map from a huge token, or its norm, to its answer; and the share that this misses."""

    matrix: Float[np.ndarray, "width outputs"]
    misfit: float


def _slope(
    view: View, size: float, final: str | None, extrapolated: bool, rng: np.random.Generator
) -> _Slope:
    def ask(tokens: np.ndarray) -> np.ndarray:
        """Under a cap, even the largest tokens leave some O(1/t)."""
        whole = view.ask(size * tokens[:, None])
        if not extrapolated:
            return whole
        return 2 * whole - view.ask(size / 2 * tokens[:, None]) * (1 if final else 2)

    tests = Norm("rms", 0.0)(rng.standard_normal((NOISE_FREEDOM // 4, view.width)))
    rows = geometry.rotation(rng, view.width) * view.width**0.5
    answers, plus, minus = map(ask, (rows, tests, -tests))
    offset = np.mean(plus + minus, axis=0) / 2
    stream = Norm(final, 0.0) if final else lambda x: size * x
    # Under LayerNorm the rows span one dimension fewer, which only rounding would fill.
    matrix = np.linalg.lstsq(stream(rows), answers - offset, rcond=1 / NOISE_BOUND**3)[0]
    return _Slope(matrix, rms(stream(tests) @ matrix + offset - plus) / (rms(plus - offset) + TINY))


def _undoing(view: View, slope: _Slope, final: str | None, noise: float) -> np.ndarray:
    matrix, misfit = slope
    if misfit > NOISE_BOUND * noise:
        raise Failure(
            Status.NOT_ATTENTION,
            "The answers are not linear in the last hidden state, as with probabilities, capped "
            "logits or a pooler. Give the Oracle the hidden state, or the raw logits.",
        )
    left, strengths, right = np.linalg.svd(matrix, full_matrices=False)
    rank = view.width - (final == "layer")
    if not strengths[rank - 1] > Z_USUAL * max(misfit, view.box.epsilon) * rms(strengths):
        raise Failure(
            Status.INSUFFICIENT_PRECISION,
            "The answers do not show every direction of the residual stream above their noise. "
            "Give the Oracle the whole hidden state, or more logits.",
        )
    return (right[:rank].T / strengths[:rank]) @ left[:, :rank].T


def _obstacle(view: View, ladder: _Ladder, gaps: np.ndarray, rng: np.random.Generator) -> Failure:
    """Why the shifts settle at no size."""
    top, changes = ladder.sizes[-1], norms(np.diff(ladder.answers, axis=0))
    changes /= ladder.answers[0].size ** 0.5
    rough = f"At best they are {min(gaps.min(), 1):.0e} of the heads' part of an answer."
    if 2 * top >= view.domain.room:
        return Failure(
            Status.LIMIT_EXCEEDED,
            f"The cap on tokens (max_token_norm={view.box.max_token_norm:.3g}) is too low for the "
            f"layers to act side by side, so their other effects remain. {rough}",
        )
    # Added noise of any kind is in the scatter. Rounding that flips is under a share of this.
    shift = rms(ladder.answers[-1] - ladder.copies[-1])
    if (
        not shift > NOISE_BOUND * ladder.scatter
        or not shift > rms(ladder.copies[-1]) / NOISE_BOUND**6
    ):
        return Failure(
            Status.INSUFFICIENT_PRECISION,
            "There is too little precision: tokens that are large enough for the layers to act "
            f"side by side leave the heads in the noise and rounding. {rough} Run the black box in "
            f"higher precision, with no rounding or added noise.",
        )
    still = changes < NOISE_BOUND * ladder.scatter
    last = len(still) - int(np.append(still[::-1], False).argmin())
    # Whatever merely fades as 1/t has no such cliff.
    cliff = still[-1] and (last == 0 or changes[last - 1] > NOISE_BOUND**3 * ladder.scatter)
    # A post-norm block without biases has one too, once its heads are saturated. But on the way up
    # to a cap, a pre-norm block's earlier tokens fade.
    shares = norms(ladder.answers - ladder.copies) / (norms(ladder.copies) + TINY)
    if cliff and (last < 2 or shares[last] < shares[0] / _RATIO**0.5):
        return Failure(
            Status.LIMIT_EXCEEDED,
            "The black box puts a cap on tokens: those of norm over about "
            f"{ladder.sizes[last] * view.width**0.5:.0e} are clipped or normalised before they "
            f"reach the residual stream.",
        )
    final = _final_norm(view, top, rng) if ladder.bounded else None
    if _slope(view, top, final, False, rng).misfit < 1 / NOISE_BOUND**3:
        return Failure(
            Status.NOT_ATTENTION,
            "The black box is no pre-norm block: it has no norm in front of its attention, or no "
            "residual connection round it. For a lone sub-layer, use extract.",
        )
    return PostNorm()
