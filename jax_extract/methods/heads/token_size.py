"""How large the tokens must be, and what stands between the residual stream and the answers.

Tokens of size t let the rest of the model into a difference as 1/t, and the rounding of the stream
as t. So differences are compared over a range of sizes, and the size is taken at which they change
least. If they settle at no size, the way in which they fail names the cause.
"""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

from jax_extract.common import limits
from jax_extract.common.status import Failure, Status
from jax_extract.engine.magnified import Magnified
from jax_extract.engine.view import View
from jax_extract.model.norm import Norm
from jax_extract.numerics.arithmetic import norms, rms
from jax_extract.numerics.significance import NOISE_BOUND, TINY
from jax_extract.survey.output_map import read_output_map

ERROR_FOR_NOISE = 2e3  # A first reading errs by about so many times the relative noise.
_GOOD_ENOUGH = 1e-3  # With no tolerance, queries are doubled to cancel O(1/t) only beyond this.
_RATIO = 4.1  # From one size to the next. It is no power of 2, so that each is rounded afresh.
_ABOVE = 3.0  # At so many times the best size, O(1/t) is under the rounding, which averages out.
_SEQUENCES = 6  # Every output of each gives a difference, so a few suffice.
_SMALL = 1e-2  # A share of an answer that is negligible beside a real change of it.
_VERY_SMALL = 1e-3  # The same, where a smooth effect must not pass for none.
_ROUNDING_FLIPS = 1e-6  # The share of an answer that a flipped rounding may change.


class PostNorm(Failure):
    """A norm follows the residual connection, so `extract_heads` does not apply."""

    def __init__(self) -> None:
        super().__init__(
            Status.NOT_ATTENTION,
            "Earlier tokens do not fade as all tokens grow, as they would behind a norm in front. "
            "This is a post-norm block, as in BERT, whose layers never act side by side. Use "
            "jx.extract on one layer's attention, with no MLP: its checkpoint gives that, and in a "
            "BERT of `transformers` it is `attention`. From 16-bit answers leave out the norm "
            "after it too, as `attention.self` does.",
        )


class _Sweep(NamedTuple):
    """Answers to the same sequences at rising sizes."""

    sizes: np.ndarray
    answers: np.ndarray  # [sizes, sequences, outputs].
    copies: np.ndarray  # The answers to copies of the last tokens.
    scatter: float  # How much an answer at the largest size changes when it is asked again.

    @property
    def is_bounded(self) -> bool:
        """Whether answers stop growing with the tokens, as they do under a final norm."""
        return bool(rms(self.copies[-1]) < _RATIO**0.5 * rms(self.copies[-2]))

    def changes(self, extrapolated: bool) -> np.ndarray:
        """Returns how much the differences change from each size to the next, as a share."""
        differences = (self.answers - self.copies) * (self.sizes**self.is_bounded)[:, None, None]
        if extrapolated:
            differences = (_RATIO * differences[1:] - differences[:-1]) / (_RATIO - 1)
        shares = norms(np.diff(differences, axis=0)) / (norms(differences[:-1]) + TINY)
        return np.append(np.where(shares * norms(differences[:-1]) > 0, shares, np.inf), np.inf)


def magnify(view: View, rng: np.random.Generator, tolerance: float | None) -> Magnified:
    """Returns the view in which all layers act side by side, or fails with why there is none."""
    sweep = _sweep_sizes(view, rng)
    plain, cancelled = (sweep.changes(extrapolated).min() for extrapolated in (False, True))
    is_rough = ERROR_FOR_NOISE * plain / 2 > (tolerance or _GOOD_ENOUGH)
    extrapolated = bool(is_rough and 2 * cancelled < plain)
    changes = sweep.changes(extrapolated)
    if not changes.min() < (tolerance or limits.DEFAULT_TOLERANCE):
        raise _obstacle(view, sweep, changes.min(), rng)
    found = read_output_map(view, sweep.sizes[-1], sweep.is_bounded, extrapolated, rng)
    if found.misfit > NOISE_BOUND * changes.min():
        raise Failure(
            Status.NOT_ATTENTION,
            "The answers are not linear in the last hidden state, as with probabilities, capped "
            "logits or a pooler. Give the Oracle the hidden state, or the raw logits.",
        )
    size = min(_ABOVE * sweep.sizes[changes.argmin() + extrapolated], sweep.sizes[-1])
    magnified = Magnified.through(view, size, found.inverse(view.box.epsilon))
    return magnified.but(final_norm=found.final_norm, extrapolated=extrapolated)


def rising_sizes(view: View) -> np.ndarray:
    """Returns token sizes from 1 up to a cap, an overflow, or rounding that hides all else."""
    largest = float(ml_dtypes.finfo(view.box.dtype).max) / NOISE_BOUND
    top = min(1 / (_SMALL * view.box.epsilon), largest, view.domain.room / 2)
    return top / _RATIO ** np.arange(max(math.ceil(math.log(top, _RATIO)), 3))[::-1]


def _sweep_sizes(view: View, rng: np.random.Generator) -> _Sweep:
    """Asks the same sequences at rising sizes, and keeps those before any overflow."""
    sizes = rising_sizes(view)
    X = Norm("rms", 0.0)(rng.standard_normal((_SEQUENCES, 3, view.width)))
    every = np.multiply.outer(sizes, np.stack([X, X[:, [2, 2, 2]]])).reshape(-1, *X.shape[1:])
    found = view.but(may_overflow=True).ask(every).reshape(len(sizes), 2, _SEQUENCES, -1)
    # Squares that overflow in a norm can also leave answers that are finite, and all alike.
    is_sound = np.isfinite(found).all(axis=(1, 2, 3)) & np.ptp(found, axis=2).any(axis=(1, 2))
    sound = int(np.append(is_sound, False).argmin())
    if sound < 3:
        raise Failure(
            Status.NON_FINITE_ANSWER,
            "The black box overflows, or answers all tokens alike, at sizes that are far too small "
            "for its layers to act side by side. Run it in float32 or float64.",
        )
    again = view.ask(sizes[sound - 1] * X)
    scatter = max(rms(again - found[sound - 1, 0]), view.box.epsilon * rms(again))
    return _Sweep(sizes[:sound], found[:sound, 0], found[:sound, 1], scatter)


def _obstacle(view: View, sweep: _Sweep, least_change: float, rng: np.random.Generator) -> Failure:
    """Returns the reason why the differences settle at no size."""
    rough = f"At best they are {min(least_change, 1):.0e} of the heads' part of an answer."
    if 2 * sweep.sizes[-1] >= view.domain.room:
        return Failure(
            Status.LIMIT_EXCEEDED,
            f"The cap on tokens (max_token_norm={view.box.max_token_norm:.3g}) is too low for the "
            f"layers to act side by side, so their other effects remain. {rough}",
        )
    noise = max(NOISE_BOUND * sweep.scatter, _ROUNDING_FLIPS * rms(sweep.copies[-1]))
    if not rms(sweep.answers[-1] - sweep.copies[-1]) > noise:
        return Failure(
            Status.INSUFFICIENT_PRECISION,
            "There is too little precision: tokens that are large enough for the layers to act "
            f"side by side leave the heads in the noise and rounding. {rough} Run the black box in "
            "higher precision, with no rounding or added noise.",
        )
    steps = norms(np.diff(sweep.answers, axis=0)) / sweep.answers[0].size ** 0.5
    is_still = steps < NOISE_BOUND * sweep.scatter
    first_still = len(steps) - int(np.append(is_still[::-1], False).argmin())
    # Whatever merely fades as 1/t does not stop so abruptly.
    is_abrupt = first_still == 0 or _VERY_SMALL * steps[first_still - 1] > sweep.scatter
    # A post-norm block without biases stops too, once its heads are saturated. But on the way up to
    # a cap, a pre-norm block's earlier tokens fade.
    shares = norms(sweep.answers - sweep.copies) / (norms(sweep.copies) + TINY)
    has_faded = first_still < 2 or shares[first_still] < shares[0] / _RATIO**0.5
    if is_still[-1] and is_abrupt and has_faded:
        return Failure(
            Status.LIMIT_EXCEEDED,
            "The black box puts a cap on tokens: those of norm over about "
            f"{sweep.sizes[first_still] * view.width**0.5:.0e} are clipped or normalised before "
            "they reach the residual stream.",
        )
    if read_output_map(view, sweep.sizes[-1], sweep.is_bounded, False, rng).misfit < _VERY_SMALL:
        return Failure(
            Status.NOT_ATTENTION,
            "The black box is no pre-norm block: it has no norm in front of its attention, or no "
            "residual connection round it. For a lone sub-layer, use extract.",
        )
    return PostNorm()
