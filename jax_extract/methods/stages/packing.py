"""How scores are asked for: how many tokens share a query, and how far they lie from q.

A *pack* is [x_p, …, x_1, q, q], with each x_i turned from q by one angle. A small angle leaves the
scores in the noise, and a large one saturates the sharp heads. So the angle is chosen by trial.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jax_extract.methods.stages.effort import NEEDED, ROUGHEST_START, goal_for
from jax_extract.methods.stages.reader import Logs, Reader
from jax_extract.methods.stages.sphere import tilted
from jax_extract.methods.stages.weights import WITNESSES, VectorReader
from jax_extract.numerics.significance import NOISE_BOUND, TINY, Z_RARE, Z_USUAL

_MOST_SLOTS = 16
"""The work of reading a query goes as the square of this. More would save few queries."""

_MOST_OVERLAP = 4.0
"""Beyond this the errors of the weights grow much faster than the slots."""

_SINES = 0.9 / 1.6 ** np.arange(14)
"""Down to what suits scores of ±1,000. The nearest rung costs under a third in accuracy."""

_SCORES_A_TRIAL = 48
"""Enough to give a head's sharpness to 15%."""

_FIT_GROWTH = 3
"""A first fit errs by about this many times the error of one of its scores."""

_UNEVEN = 2.4
"""Scores of deviation s multiply the variance of a first fit by about exp(this·s²), as measured on
GPT-2's sharpest head for s from 0.6 to 1.6."""

CARRIER_SINE = 0.65
"""How far from q tokens lie once the heads are roughly known. Beyond this, a head that favours q
itself could no longer be made to look at them."""


class Packing(NamedTuple):
    """A way to ask for scores.

    Attributes:
        reader: With the rounding of the scores.
        distances: Those of the slots.
        most: The slots that one answer could tell apart, if there were no noise.
        sine, riding: The length of the step that shows the scores: alone, and on a carrier.
        noise: The error of the worst head's scores, as a share of their size.
    """

    reader: Reader
    distances: Int[np.ndarray, " slots"]
    most: int
    sine: float = 1.0
    riding: float = 1.0
    noise: float = 0.0

    @property
    def slots(self) -> int:
        return len(self.distances)

    @property
    def polishes(self) -> bool:
        """A polish compares the tokens of one query. Without one, first readings must do."""
        return self.most > 1

    def during(self, stage: str) -> "Packing":
        return self._replace(reader=self.reader.during(stage))

    def scores(self, x: Float[np.ndarray, "*batch slots width"], q: np.ndarray) -> Logs:
        """Each x's score, less a constant that depends only on q and on its slot."""
        batch, width = x.shape[:-2], x.shape[-1]
        q = np.broadcast_to(q, (*batch, width)).reshape(-1, width)
        logs = self.reader.scores(x.reshape(len(q), -1, width), q, self.distances)
        return Logs(*(each.reshape(*batch, -1, self.slots) for each in logs))


def most_slots(heads: int, rank: int, outputs: int) -> int:
    """The tokens' vectors may fill half of a head's values, and half of the outputs."""
    return max(min(_MOST_SLOTS, outputs // (2 * heads), rank // 2), 2)


def choose_packing(reader: VectorReader, reach: int) -> Packing:
    """The packing that should meet the goal in the fewest queries."""
    sphere, heads = reader.sphere, reader.heads
    # A second copy of q gives a reference to heads that shun the last token.
    first = 2 if reach > 3 else 1
    slots = max(min(most_slots(heads, int(reader.ranks.min()), sphere.outputs), reach - first), 2)
    while slots > 2:
        overlap = np.median(reader.overlap(sphere.draw(WITNESSES, slots)), axis=(0, 2))
        if overlap.max() <= _MOST_OVERLAP:
            break
        slots = max(slots * 3 // 4, 2)
    most, best, least = slots, None, np.inf
    # A first reading need only be good enough for the polish to start from.
    goal = min(NOISE_BOUND * goal_for(sphere.problem), ROUGHEST_START)
    while True:
        packing = _with_best_angle(Packing(reader, first + np.arange(slots), most))
        repeats = max(_FIT_GROWTH * packing.noise / goal, 1) ** 2
        if best and least < np.inf and not repeats / slots < least:
            return best
        best, least = packing, repeats / slots
        # Half the slots halve the error, and twice the samples nearly do too after a first reading.
        if repeats < 2**2 or slots == 2:
            return best
        slots = max(slots // 2, 2)


def turns_with_distance(packing: Packing, reach: int) -> bool:
    """Whether the difference between two tokens' scores depends on their distance from q."""
    sphere, count = packing.reader.sphere, -(-_SCORES_A_TRIAL // packing.slots)
    q = sphere.draw(count, 1)
    x = tilted(q[:, :, None], sphere.draw(count, 2, packing.slots), packing.sine)
    near = _differences(packing.scores(x, q))
    nearby = np.roll(packing.distances, 1) + (packing.slots == 1)
    for distances in (nearby, reach - 1 - np.arange(packing.slots)):
        moved = _differences(packing._replace(distances=distances).scores(x, q))
        # A turn moves nearly all of a head's scores. Noise that passes for a weight moves a few.
        moves = abs(near.value - moved.value) > Z_USUAL * np.sqrt(near.variance + moved.variance)
        seen = np.isfinite(near.variance + moved.variance).sum(axis=(0, 2))
        if np.any(moves.sum(axis=(0, 2)) > seen / 4 + Z_RARE):
            return True
    return False


def _with_best_angle(packing: Packing) -> Packing:
    """With the steps that show the scores best, and the noise that they then have."""
    reader, count = packing.reader, -(-_SCORES_A_TRIAL // packing.slots)
    sphere, sines = reader.sphere, _SINES[:, None]
    q = sphere.draw(len(sines), count, 1)
    x = tilted(q[..., None, :], sphere.draw(*q.shape[:2], 2, packing.slots), sines[..., None, None])
    logs = packing._replace(reader=reader.but(rounding=np.zeros(1))).scores(x, q)
    by_head = (np.moveaxis(each, -2, 1) for each in (*_differences(logs), logs.variance))
    value, variance, single = (each.reshape(len(sines), reader.heads, -1) for each in by_head)

    # A head's sharpness is taken at the widest angle that leaves most of its scores in sight.
    seen = np.isfinite(variance)
    shares = seen.mean(axis=2)
    rung = np.argmax(shares >= NEEDED * shares.max(axis=0), axis=0), np.arange(reader.heads)
    spread = np.sum(np.where(seen, value, 0) ** 2, axis=2) / (2 * seen.sum(axis=2) + TINY)
    sharpness = (np.sqrt(spread) / sines)[rung]
    rounding = sphere.view.box.epsilon + sphere.problem.survey.relative_noise * sharpness / 2
    flat = np.mean(value**2 / (variance + 2 * rounding[:, None] ** 2), axis=2)[rung] < Z_USUAL
    sizes = np.where(flat, sharpness.max() + TINY, sharpness)

    needed = np.quantile(single, NEEDED, axis=2, method="lower")

    def best(noise: np.ndarray) -> tuple[float, float]:
        worst = (np.sqrt(noise + rounding**2) / (sines * sizes)).max(axis=1)
        # If some head is short of scores at every angle, the angle with the most in sight is best.
        at = np.argmin(worst) if worst.min() < np.inf else np.argmax(shares.min(axis=1))
        return float(_SINES[at]), float(worst[at])

    # On carriers the noise is that of even weights, and grows as a step's scores spread them.
    even = np.min(needed * sines**2, axis=0) / (sines**2 + CARRIER_SINE**2)
    sine, _ = best(needed)
    riding, error = best(even * np.exp(_UNEVEN * (sines * sharpness) ** 2))
    reader = reader.but(rounding=rounding)
    return packing._replace(reader=reader, sine=sine, riding=riding, noise=error)


def _differences(logs: Logs) -> Logs:
    """Between the two packs that share a q, which stand on the last axis of the batch."""
    return Logs(np.diff(logs.value, axis=-3)[..., 0, :, :], logs.variance.sum(axis=-3))
