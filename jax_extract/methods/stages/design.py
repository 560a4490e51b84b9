"""Trials that decide how to ask for scores.

Such a query is [x_p, …, x_1, q, q], with each x_i turned from q by one angle. A small angle leaves
the scores in the noise, and a large one saturates the sharp heads. More tokens give more scores an
answer, but noisier ones. So both are chosen by trial. Two more trials show how far back the heads
look, and whether their scores turn with distance.
"""

import bisect
import dataclasses
import functools
import math
from typing import Self, cast

import numpy as np

from jax_extract.common.immutable import Immutable
from jax_extract.methods.stages.algebra import tilted
from jax_extract.methods.stages.effort import NEEDED, ROUGHEST_START, Measured, goal_for
from jax_extract.methods.stages.sphere import Sphere
from jax_extract.methods.stages.weights import Reader, VectorReader
from jax_extract.model.positions import LONG
from jax_extract.numerics.significance import NOISE_BOUND, TINY, Z_RARE, Z_USUAL

_MOST_TOKENS = 16  # The work of reading a query goes as the square. More would save few queries.
_MOST_INFLATION = 16  # Beyond this the weights' variances grow much faster than their number.
_FULLEST = 0.75  # The share of a head's values that packed tokens fill. The rest shows the noise.
_MOST_PACKED = 44  # Two queries then hold the 88 scores that a direction needs at head size 64.
_MOST_PACKED_INFLATION = 100  # With more, float32 no longer solves for the weights.
_WORTH_PACKING = 1_000  # Queries for the scores, under which the trials would cost what they save.
_EXTENDED_GROWTH = 6  # A first reading of a wide layer errs by so many times one of its scores.
_STEERING_GAIN = 3  # The polish's scores are so many times less noisy, on GPT-2 and SmolLM2.
_SINES = 0.9 / 1.6 ** np.arange(14)  # Down to what suits scores of ±1,000, each within a third.
_TRIAL_SCORES = 48  # Enough to give a head's sharpness to 15%.
_FIT_GROWTH = 3  # A first fit errs by about this many times the error of one of its scores.
_FEW_REPEATS = 4  # Half the tokens would halve the error, which saves no more than so many repeats.

# Scores of deviation s multiply the variance of a first fit by about exp(this·s²), as measured on
# GPT-2's sharpest head for s from 0.6 to 1.6.
_UNEVEN = 2.4

# How far from q steered tokens lie, when a step is added to them. Any further, and a head that
# favours q itself could no longer be made to look at them.
STEERED_SINE = 0.65

# The sines between x and q in the search for a window. Wide angles stand out of the noise, and
# narrow ones suit sharp heads. In bfloat16, the sum of eight weights usually shows one in 256.
_WINDOW_SINES = np.geomspace(1, 0.3, 8)

# Rounding can hide one far token from a few queries by chance. So many more confirm a window.
_WINDOW_REPEATS = 8


@dataclasses.dataclass(frozen=True, eq=False)
class Design(Immutable):
    """A way to ask for scores."""

    reader: Reader
    distances: np.ndarray  # From each of a query's tokens x back to its last position.
    most_tokens: int  # How many one answer could tell apart, if there were no noise.
    sine: float = 1.0  # The length of a step from q that shows the scores.
    steered_step: float = 1.0  # The length of such a step from a steered token.
    noise: float = 0.0  # The error of the worst head's scores, as a share of their size.

    @property
    def sphere(self) -> Sphere:
        return self.reader.sphere

    @property
    def tokens(self) -> int:
        return len(self.distances)

    @property
    def can_polish(self) -> bool:
        """Whether a query can hold several tokens, which the polish needs to compare."""
        return self.most_tokens > 1

    def with_reader(self, **changes: object) -> Self:
        """Returns the same design, with some fields of its reader changed."""
        return self.but(reader=self.reader.but(**changes))

    def during(self, stage: str) -> Self:
        """Returns the same design, with its queries counted under this stage."""
        return self.with_reader(sphere=self.sphere.during(stage))

    def scores(self, x: np.ndarray, q: np.ndarray) -> Measured:
        """Returns each x's score, less a constant that depends only on q and on its distance.

        Args:
            x: [batch, repeats, tokens, width]. The scores are [batch, repeats, heads, tokens].
            q: [batch, width].
        """
        batch, repeats = x.shape[:2]
        x = x.reshape(-1, *x.shape[2:])
        found = self.reader.scores(x, q.repeat(repeats, axis=0), self.distances)
        return Measured(*(each.reshape(batch, repeats, -1, self.tokens) for each in found))

    def trial(self, sines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns tokens x and q for a trial of each of these angles, with two repeats a q."""
        sines = sines.repeat(math.ceil(_TRIAL_SCORES / self.tokens))
        q = self.sphere.draw(len(sines))
        towards = self.sphere.draw(len(q), 2, self.tokens)
        return tilted(q[:, None, None], towards, sines[:, None, None]), q


def _between_repeats(scores: Measured) -> Measured:
    """Returns the differences between the two repeats of a trial, in which the constants cancel."""
    return scores.at(np.s_[:, 1]).less(scores.at(np.s_[:, 0]))


def most_tokens(heads: int, rank: int, outputs: int) -> int:
    """Returns how many tokens' vectors fill half of a head's values, or half of the outputs."""
    return max(min(_MOST_TOKENS, outputs // (2 * heads), rank // 2), 2)


def choose_design(reader: VectorReader, length: int) -> Design:
    """Returns the design that should meet the goal in the fewest queries."""
    sphere = reader.sphere
    # A second copy of q gives a reference to heads that shun the last token.
    nearest = 2 if length > 3 else 1
    most = most_tokens(len(reader.ranks), int(reader.ranks.min()), sphere.outputs)
    most = max(min(most, length - nearest), 2)
    while most > 2:  # Fewer tokens share a query while their values overlap too much.
        if np.median(reader.overlap(most), axis=(0, 2)).max() <= _MOST_INFLATION:
            break
        most = max(most * 3 // 4, 2)
    # A first reading need only be good enough for the polish to start from.
    goal = min(NOISE_BOUND * goal_for(sphere), ROUGHEST_START)

    def repeats(design: Design) -> float:
        """Returns how often each score must be asked to meet the goal."""
        return max(_FIT_GROWTH * design.noise / goal, 1) ** 2

    # The tokens are halved for as long as that lowers the queries for each score.
    best = _with_best_angles(Design(reader, nearest + np.arange(most), most))
    while best.tokens > 2 and not repeats(best) < _FEW_REPEATS:
        fewer = _with_best_angles(best.but(distances=best.distances[: max(best.tokens // 2, 2)]))
        if repeats(best) < np.inf and repeats(fewer) / fewer.tokens >= repeats(best) / best.tokens:
            break
        best = fewer
    return best


def packed(design: Design, length: int) -> Design:
    """Returns the design with more tokens a query, if that saves queries even with a polish.

    Each token adds noise. But precise answers have digits to spare, and what limits a wide layer
    is then only the number of scores.
    """
    reader = cast(VectorReader, design.reader)
    sphere = design.sphere
    goal = goal_for(sphere, stages=1)
    rank = int(reader.ranks.min())
    unknowns = 2 * rank * len(sphere.basis)
    if unknowns < _WORTH_PACKING * design.tokens or design.noise > goal:
        return design

    def cost(design: Design) -> float:
        """Returns the queries for each unknown."""
        needs_polish = _EXTENDED_GROWTH * design.noise > goal
        repeats = max(design.noise / _STEERING_GAIN / goal, 1) ** 2
        return (sphere.sampling.oversampling + needs_polish * repeats) / design.tokens

    nearest = design.distances[0]
    room = min(rank, sphere.outputs / len(reader.ranks))
    tokens = min(int(_FULLEST * room), _MOST_PACKED, length - nearest)
    best = design
    while tokens > design.most_tokens:
        if np.median(reader.overlap(tokens), axis=(0, 2)).max() <= _MOST_PACKED_INFLATION:
            trial = _with_best_angles(Design(reader, nearest + np.arange(tokens), tokens))
            best = min(best, trial, key=cost)
            if trial.noise <= _STEERING_GAIN * goal:
                break
        tokens = tokens * 3 // 4
    return best


def _with_best_angles(design: Design) -> Design:
    """Returns the design with the steps that show the scores best, and the noise they leave."""
    heads = len(design.reader.ranks)
    sines = _SINES[:, None]

    def by_angle(array: np.ndarray) -> np.ndarray:
        """Returns [angles, heads, samples]."""
        array = array.reshape(len(sines), -1, heads, design.tokens)
        return array.swapaxes(1, 2).reshape(len(sines), heads, -1)

    scores = design.with_reader(rounding=np.zeros(1)).scores(*design.trial(_SINES))
    value, variance = map(by_angle, _between_repeats(scores))
    needed = np.quantile(by_angle(scores.variance), NEEDED, axis=2, method="lower")

    # A head's sharpness is taken at the widest angle that leaves most of its scores in sight.
    seen = np.isfinite(variance)
    in_sight = seen.mean(axis=2)
    widest = np.argmax(in_sight >= NEEDED * in_sight.max(axis=0), axis=0), np.arange(heads)
    spread = np.sum((seen * value) ** 2, axis=2) / (2 * seen.sum(axis=2) + TINY)
    sharpness = (np.sqrt(spread) / sines)[widest]
    rounding = score_rounding(design.sphere, sharpness)
    is_uniform = np.mean(value**2 / (variance + 2 * rounding[:, None] ** 2), 2)[widest] < Z_USUAL
    sizes = np.where(is_uniform, sharpness.max() + TINY, sharpness)

    def best(variances: np.ndarray) -> tuple[float, float]:
        """Returns the sine at which the worst head's relative error is least, and that error."""
        worst = (np.sqrt(variances + rounding**2) / (sines * sizes)).max(axis=1)
        # If some head is short of scores at every angle, the angle with the most in sight is best.
        at = np.argmin(worst) if worst.min() < np.inf else np.argmax(in_sight.min(axis=1))
        return float(_SINES[at]), float(worst[at])

    # From steered tokens the noise is that of even weights, and grows as a step spreads the scores.
    even = np.min(needed * sines**2, axis=0) / (sines**2 + STEERED_SINE**2)
    step, noise = best(even * np.exp(_UNEVEN * (sines * sharpness) ** 2))
    sine, _ = best(needed)
    return design.with_reader(rounding=rounding).but(sine=sine, steered_step=step, noise=noise)


def score_rounding(sphere: Sphere, sharpness: np.ndarray) -> np.ndarray:
    """Returns the error of a score within the black box, for heads with scores of this RMS."""
    return sphere.view.box.epsilon + sphere.problem.survey.relative_noise * sharpness / 2


def find_window(reader: Reader) -> tuple[int, int | None]:
    """Returns the length of the longest sequence worth reading, and the sliding window if any.

    A window cuts off a token that showed clearly one place later. A bias only fades it.
    """
    sphere = reader.sphere
    longest = int(min(LONG, sphere.view.domain.max_length))
    trial = sphere.radius * sphere.draw(1, longest)
    checking = sphere.view.checks("finding the longest sequence")
    if checking.ask_unless_refused(trial, expected=False) is None:
        longest = checking.longest_accepted(trial, sphere.short)
    # Long sums round more than the short ones that the noise was measured on.
    faint = min(float(sphere.problem.survey.relative_noise) ** (2 / 3), 1 / (4 * LONG))

    @functools.cache
    def visibility(distance: int, repeats: int = 1) -> float:
        """Returns the weight from this distance back, over what noise could pass for."""
        sines = np.tile(_WINDOW_SINES, repeats)
        q, towards = sphere.draw(2, len(sines))
        places = (np.arange(longest)[None, ::-1] >= distance).astype(int)
        x = tilted(q, towards, sines)
        weights, variances = reader.weights(x[:, None], q, places)
        by_head = (weights / variances**0.5).sum(axis=0) / len(sines) ** 0.5
        z_score = max(by_head.max(), by_head.sum() / len(by_head) ** 0.5)
        return min(z_score / (Z_RARE * sphere.correlation), weights.mean(axis=0).max() / faint)

    def is_cut_off(distance: int, repeats: int) -> bool:
        floor = max(Z_USUAL * visibility(distance, repeats), 1)
        return visibility(distance - 1, repeats) > Z_USUAL * floor

    if visibility(longest - 1) > 1:
        return longest, None
    window = bisect.bisect(range(longest - 1), False, lo=2, key=lambda at: visibility(at) <= 1)
    # The nearest distance is never asked about, and so cannot vouch for a window.
    if window > 2 and is_cut_off(window, 1) and is_cut_off(window, _WINDOW_REPEATS):
        return window, window
    return longest, None


def is_rotary(design: Design, length: int) -> bool:
    """Whether the difference between two tokens' scores depends on their distance from q."""
    x, q = design.trial(np.array([design.sine]))
    near = _between_repeats(design.scores(x, q))
    nearby = np.roll(design.distances, 1) + (design.tokens == 1)
    for distances in (nearby, length - 1 - np.arange(design.tokens)):
        change, variance = _between_repeats(design.but(distances=distances).scores(x, q)).less(near)
        # A turn moves nearly all of a head's scores. Noise that passes for a weight moves a few.
        moved = np.sum(change**2 > Z_USUAL**2 * variance, axis=(0, 2))
        if np.any(moved > np.isfinite(variance).sum(axis=(0, 2)) / 4 + Z_RARE):
            return True
    return False
