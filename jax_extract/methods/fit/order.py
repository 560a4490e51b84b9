"""Whether a token's place matters. A fit has no positions, and noise would hide slight ones.

Copies of x stand among copies of q, once at the front and once as late as they can. Without
positions the two answers are the same, whatever the errors of the model.
"""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from jax_extract.checking import steering
from jax_extract.checking.probes import MIDDLE
from jax_extract.methods.fit.asking import random_pairs, token_size
from jax_extract.model.estimate import Estimate
from jax_extract.model.positions import LONG
from jax_extract.numerics.arithmetic import norms, rms
from jax_extract.numerics.significance import NOISE_BOUND, TINY, Z_RARE, Z_USUAL
from jax_extract.survey.causes import Ordered
from jax_extract.survey.problem import Problem

_PROBES, _REPEATS = 8, 4
"""For each head and layout. Where one probe has most of the noise, one such test in twenty raises
a false alarm. So an alarm is tested again, with the square of these repeats."""

_SHARE = 0.4
"""Of what is left of a budget. The rest is the check's."""

_GROWTH = 1.5
"""Of the repeats in each round, while positions could still hide in the noise."""

_DEVIATIONS = 2
"""Of its own scatter, by which a measured change is raised to a bound, as in the final check."""

_FARTHEST = 2
"""The two places are half the length apart."""

_ORDERED = (
    "The black box is position-dependent: moving a token changes its answer, as with rotary "
    "positions, a relative bias or a sliding window. Fit reads no positions. Unmixing does, from "
    "all of the layer's outputs, and IsolationByValue from one number in float32 or better."
)


class Drifts(NamedTuple):
    """Relative changes of each head's scores with the distance: those seen, and the largest steady
    one that the answers leave room for."""

    seen: Float[np.ndarray, " heads"]
    floors: Float[np.ndarray, " heads"]


def longest(problem: Problem) -> int:
    """The length to test at. Stops if order plainly matters there."""
    view, X = problem.view, random_pairs(problem, 2 * _PROBES)
    length = int(min(LONG, view.domain.max_length))
    if view.ask_unless_refused(trial := X[:1, [0] * length], expected=False) is None:
        length = view.longest_accepted(trial, 3)
    # Long sums round worse than the survey's, so the change must also be one that matters.
    plain = NOISE_BOUND * problem.survey.noise + problem.tolerance * problem.survey.spread
    if rms(_moved(problem, X, length, length // 2)) > plain:
        raise Ordered(_ORDERED)
    return length


def cost(heads: int) -> int:
    """Two answers a probe, in three layouts."""
    return 2 * 3 * _PROBES * _REPEATS * heads


def drifts(problem: Problem, estimate: Estimate, length: int) -> Drifts:
    """Stops if any is seen to be over the tolerance."""
    near = _drifts(problem, estimate, middle := min(MIDDLE, length), middle // 2)
    far = _drifts(problem, estimate, length, length // 2, farthest=True)
    # A window that drops few tokens shows only on one that outweighs all the rest, if any can.
    seen = np.max([near.seen, far.seen, _drifts(problem, estimate, length, 1).seen], axis=0)
    if seen.max() > problem.tolerance:
        raise Ordered(_ORDERED)
    return Drifts(seen, far.floors)


def _drifts(
    problem: Problem, estimate: Estimate, length: int, copies: int, farthest: bool = False
) -> Drifts:
    model, rng = estimate.model, problem.rng
    owners, lift = np.arange(model.heads).repeat(_PROBES), np.log(length / copies - 1)
    X = steering.telling_pairs(model, token_size(problem), owners, rng).X
    if lift > 1:
        X = steering.pushed(model, X, np.array(lift), owners[:, None] == np.arange(model.heads))
    along = steering.derivatives(model, X, owners, lift)[1].reshape(model.heads, _PROBES, -1)
    # An error in a bias moves a score by itself, and one in W by the square of a token's size.
    sizes = estimate.reference_sizes[0] * min(rms(model.normalised(X)) ** 2, 1)
    felt = norms(along) * sizes / _FARTHEST + TINY
    along /= np.linalg.norm(along, axis=2, keepdims=True) + TINY

    def asked(repeats: int) -> Float[np.ndarray, "repeats heads probes"]:
        near = steering.nudged(np.tile(X, (repeats, 1, 1)), rng)
        return np.vecdot(_moved(problem, near, length, copies).reshape(-1, *along.shape), along)

    found = asked(_REPEATS)
    change = _Change.of(found, problem.survey.noise)
    if (change.size > Z_USUAL * change.scatter).any():
        found = asked(_REPEATS**2)
        change = _Change.of(found, problem.survey.noise)
    # A slow change shows most between the halves of the longest sequence, so look harder there.
    queries = min(_SHARE * problem.view.remaining, problem.view.meter.spent)
    most = queries / (2 * len(X)) * farthest
    while np.max(change.bound / felt) > problem.tolerance and len(found) + 1 <= most:
        if np.max(change.seen / felt) > problem.tolerance:
            break
        more = int(min(_GROWTH * len(found), most)) - len(found)
        found = np.concatenate([found, asked(more)])
        change = _Change.of(found, problem.survey.noise)
    return Drifts(change.seen / felt, change.bound / felt)


class _Change(NamedTuple):
    """For each head, the norm over its probes of the mean change, and of that mean's noise.

    `freedom` counts the probes that share the noise.
    """

    size: Float[np.ndarray, " heads"]
    scatter: Float[np.ndarray, " heads"]
    freedom: Float[np.ndarray, " heads"]

    @classmethod
    def of(cls, found: Float[np.ndarray, "repeats heads probes"], noise: float) -> Self:
        # Rounded answers may happen not to scatter at all.
        variances = np.maximum(found.var(axis=0, ddof=1), (2 * noise) ** 2 / _PROBES) / len(found)
        shares = variances / variances.sum(axis=1, keepdims=True)
        scatter = np.sqrt(variances.sum(axis=1))
        return cls(norms(found.mean(axis=0)), scatter, 1 / np.sum(shares**2, axis=1))

    @property
    def seen(self) -> np.ndarray:
        return self.size * (self.size > Z_RARE * self.scatter)

    @property
    def bound(self) -> np.ndarray:
        """The largest true change that could have come out so small.

        In units of the noise's square, a true square t is measured as t + 1, with a variance of
        (2 + 4t)/freedom. The bound is the t that lies `_DEVIATIONS` over the measurement.
        """
        measured = np.maximum((self.size / self.scatter) ** 2 - 1, 0)
        spread = 2 * _DEVIATIONS**2 / self.freedom
        square = measured + spread + np.sqrt(spread * (1 + 2 * measured + spread))
        return self.scatter * np.sqrt(square)


def _moved(problem: Problem, X: np.ndarray, length: int, copies: int) -> np.ndarray:
    """How each answer changes as the copies of x move from the front to just before the end."""
    early = (np.arange(length) >= copies).astype(int)
    late = np.append(early[-2::-1], 1)
    parts = np.array_split(X, -(-len(X) // LONG))  # Long sequences are written out few at a time.
    asked = (problem.view.ask_each(part[:, early], part[:, late]) for part in parts)
    return np.concatenate([first - second for first, second in asked])
