"""The span of the heads' values along one direction, and so the number of heads.

If a sequence holds only the tokens q and x = q + s·u, its difference is s·Σ_h g_h u·M_h. Whatever
q, the step s and the order of the tokens are, that lies in the span of the H vectors u·M_h.
"""

import dataclasses
import math
from typing import NamedTuple, Self

import numpy as np

from jax_extract.common import limits
from jax_extract.common.status import Failure, Status
from jax_extract.methods.stages.algebra import chunks, unit
from jax_extract.methods.stages.sphere import Sphere
from jax_extract.numerics import kernels
from jax_extract.numerics.arithmetic import joined, triangle
from jax_extract.numerics.significance import TINY, Z_USUAL

OUTPUTS_A_HEAD = 3  # Two tokens' weights must be read at once, with some outputs to spare.

_SHORTEST_STEP = 0.01  # On a unit sphere. It keeps a head with scores of ±100 soft.
_LONGEST_STEP = 1.6  # It still leaves q room to vary.
_COUNTING_DIRECTIONS = 3  # One alone might have no value in some head.
_FIRST_PATTERNS = 24  # They count up to three heads in one request.
_PATTERNS_A_HEAD = 4  # So that a head which seldom attends is seen too.
_GROWTH = 0.5  # The share by which a top-up adds to a direction's samples.
_TOP_UPS = 8  # Together they give about 25 times the first number of samples.
BEST_GAIN = (1 + _GROWTH) ** (_TOP_UPS / 2)  # The most by which top-ups can divide an error.


class Patterns(NamedTuple):
    """Ways to ask along a direction. Each gives the heads other weights."""

    steps: np.ndarray  # s.
    places: np.ndarray  # 1 wherever x stands, [patterns, length].
    leverage: np.ndarray  # Each one's share in telling the heads apart.

    @classmethod
    def random(cls, sphere: Sphere, count: int) -> Self:
        """Draws patterns. Half have long steps, since those stand furthest out of the noise."""
        rng = sphere.rng
        steps = np.exp(rng.uniform(math.log(_SHORTEST_STEP), math.log(_LONGEST_STEP), count))
        steps[::2] = rng.uniform(_LONGEST_STEP / 2, _LONGEST_STEP, len(steps[::2]))
        # The binary digits of a random number say where x stands.
        bits = 2 * rng.integers(1, 2 ** (sphere.short - 1), (count, 1))  # The last place is q's.
        return cls(steps, bits >> np.arange(sphere.short)[::-1] & 1, np.ones(count))

    def with_leverage(self, left: np.ndarray, strengths: np.ndarray) -> Self:
        """Sets the leverage from the singular vectors and values of their differences.

        Half of it is each one's share in showing the heads, and half in showing the faintest.
        """
        every = np.sum(left**2, axis=(0, 2))
        faintest = np.sum((left / (strengths[:, None] + TINY)) ** 2, axis=(0, 2))
        return self._replace(leverage=every / every.sum() + faintest / faintest.sum())

    def sample(self, rng: np.random.Generator, count: int) -> Self:
        """Draws evenly by leverage, so that heads which few patterns show are still shown."""
        quantiles = (rng.random() + np.arange(count)) / count
        chosen = np.searchsorted(np.cumsum(self.leverage), quantiles * self.leverage.sum())
        return type(self)(*(np.take(each, chosen, axis=0, mode="clip") for each in self))


def count_heads(sphere: Sphere) -> tuple[int, Patterns]:
    """Returns the number of heads, which is the rank of the differences, and patterns for them."""
    directions = sphere.draw(_COUNTING_DIRECTIONS)
    patterns = Patterns.random(sphere, 0)
    rows = hidden = np.zeros((len(directions), 0, sphere.outputs))
    wanted = min(_FIRST_PATTERNS, sphere.most_patterns)
    while wanted > len(patterns.steps):
        fresh = Patterns.random(sphere, int(wanted) - len(patterns.steps))
        patterns = joined([patterns, fresh])
        differences, blind = _ask(sphere, directions, fresh)
        rows = np.append(rows, differences, axis=1)
        if blind is not None:
            hidden = np.append(hidden, blind, axis=1)
            rows = _without(rows, hidden)
        left, strengths, _ = np.linalg.svd(rows, full_matrices=False)
        seen = strengths > Z_USUAL * sphere.correlation * (wanted**0.5 + sphere.outputs**0.5)
        heads = int(seen.sum(axis=1).max())
        _require_readable(heads, sphere.outputs)
        wanted = min(_PATTERNS_A_HEAD * heads + _FIRST_PATTERNS // 2, sphere.most_patterns)
    return heads, patterns.with_leverage(left * seen[:, None], strengths)


def first_count(heads: int) -> int:
    """Returns the samples for one direction. With fewer, too many would have to be asked again."""
    return math.ceil(1.3 * heads) + 3


@dataclasses.dataclass
class Spans:
    """The leading singular values and vectors of each direction's differences so far.

    They are too large to copy, so they are updated in place as more is asked.
    """

    sphere: Sphere
    patterns: Patterns
    heads: int
    directions: np.ndarray

    def __post_init__(self) -> None:
        count = len(self.directions)
        kept = min(first_count(self.heads), self.sphere.outputs)
        self.strengths = np.zeros((count, kept))
        self.vectors = np.zeros((count, kept, self.sphere.outputs))
        self.samples = np.zeros(count, dtype=int)

    @property
    def errors(self) -> np.ndarray:
        """The error of the weakest head's unit vector in each span."""
        return self.sphere.outputs**0.5 / self.strengths[:, self.heads - 1]

    def ask(self, count: int, chosen: np.ndarray | None = None) -> None:
        """Adds `count` samples along the chosen directions, or along all."""
        sphere = self.sphere
        chosen = np.arange(len(self.directions)) if chosen is None else chosen
        answers = 2 if sphere.reads_prefixes else 1  # To each query.
        sphere.view.require(count * len(chosen) // answers)
        kept = self.strengths.shape[1]
        while count > 0:
            now = int(min(count, max(sphere.most_patterns, self.heads + 2)))
            entries = now * sphere.short * sphere.view.width
            for part in chunks(len(chosen), entries, sphere.queries_a_q):
                at = chosen[part]
                patterns = self.patterns.sample(sphere.rng, math.ceil(now / answers))
                rows, blind = _ask(sphere, self.directions[at], patterns, twice=answers == 2)
                if self.samples[at].any():
                    rows = np.append(self.strengths[at, :, None] * self.vectors[at], rows, axis=1)
                rows = rows if blind is None else completed(rows, blind, self.heads)
                _, strengths, vectors = kernels.svd(rows)
                self.strengths[at, : strengths.shape[1]] = strengths[:, :kept]
                self.vectors[at, : strengths.shape[1]] = vectors[:, :kept]
                self.samples[at] += now
            count -= now

    def top_up(self, goal: float, reserve: float) -> None:
        """Asks again along the directions whose error is over the goal, or far over most.

        It leaves at least `reserve` queries of the budget.
        """
        for _ in range(_TOP_UPS):
            lacking = np.flatnonzero(self.errors > min(goal, Z_USUAL * np.median(self.errors)))
            if not len(lacking):
                return
            count = math.ceil(_GROWTH * np.median(self.samples[lacking]))
            if count * len(lacking) + reserve > self.sphere.view.remaining:
                return
            self.ask(count, lacking)


def completed(rows: np.ndarray, blind: np.ndarray, rank: int) -> np.ndarray:
    """Returns stacks of rows with the parts that a final norm hid put back.

    Away from all blind directions, the rows show which of their combinations vanish. Those must
    vanish along the blind directions too. A row that few others vouch for is scaled down, to keep
    its noise at 1.

    Args:
        rows: [stacks, count, outputs], of this `rank` when whole.
        blind: The unit vectors along which the last rows lack a part, [stacks, last, outputs].
        rank: The number of heads.
    """
    _, last, outputs = blind.shape
    vanishing = np.linalg.svd(triangle(_without(rows, blind).mT))[2][:, rank:]
    projector = vanishing[..., -last:].mT @ vanishing
    system = projector[..., -last:] * (blind @ blind.mT)
    inverse = np.linalg.inv(system + np.finfo(float).eps * np.eye(last))
    filled = rows[:, -last:] - inverse @ np.vecdot(projector @ rows, blind)[..., None] * blind
    scales = np.sqrt(1 + abs(np.linalg.diagonal(inverse)) / outputs)[..., None]
    return np.append(rows[:, :-last], filled / scales, axis=1)


def _without(rows: np.ndarray, blind: np.ndarray) -> np.ndarray:
    """Returns stacks of rows, less their parts along all the blind directions of their stack."""
    basis = np.linalg.qr(blind.mT)[0]
    return rows - rows @ basis @ basis.mT


def _ask(
    sphere: Sphere, directions: np.ndarray, patterns: Patterns, twice: bool = False
) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns the differences [directions, patterns, outputs], and any blind directions.

    Each q is random, but for half a step along u. Then x, its mirror image, is on the sphere too.
    With `twice`, each pattern gives two rows, as `Sphere.observe_twice` does.
    """
    sharing = sphere.queries_a_q  # So many directions take their half steps in the same q.
    u = np.pad(directions, ((0, -len(directions) % sharing), (0, 0)))
    halves = sphere.rng.choice([0.5, -0.5], (len(u), len(patterns.steps))) * patterns.steps
    u = u.reshape(-1, sharing, sphere.view.width)
    along = halves.reshape(len(u), sharing, -1).mT @ u
    lengths = np.linalg.norm(along, axis=2, keepdims=True)
    kept = np.minimum(lengths, _LONGEST_STEP / 2)
    rest = sphere.draw_last(*along.shape[:2])
    q = along * (kept / lengths) + np.sqrt(1 - kept**2) * unit(rest - rest @ np.linalg.pinv(u) @ u)
    q = q.repeat(sharing, axis=0)[: len(directions)]
    x = q - 2 * (q @ directions[..., None]) * directions[:, None]
    places = np.tile(patterns.places, (len(directions), 1))
    observe = sphere.observe_twice if twice else sphere.observe
    differences, blind = observe(np.vstack(x)[:, None], np.vstack(q), places)
    shape = len(directions), -1, sphere.outputs
    return differences.reshape(shape), None if blind is None else blind.reshape(shape)


def require_a_head(heads: int) -> None:
    """Fails if no head stands out of the noise."""
    if heads == 0:
        raise Failure(
            Status.INSUFFICIENT_PRECISION,
            "Earlier tokens change the answers by no more than their noise, so no head can be "
            "seen. If there are any, run the black box in higher precision.",
        )


def _require_readable(heads: int, outputs: int) -> None:
    """Fails if there are no heads, or more than unmixing can tell apart."""
    require_a_head(heads)
    if OUTPUTS_A_HEAD * heads > outputs:
        raise Failure(
            Status.TOO_MANY_HEADS,
            f"The answers vary as {heads} heads or more would make them, and unmixing needs "
            f"{OUTPUTS_A_HEAD} outputs a head; there are {outputs}. Give the Oracle all of the "
            "layer's outputs. If it has them, something nonlinear follows the attention.",
        )
    if heads > limits.MAX_HEADS:
        raise Failure(
            Status.LIMIT_EXCEEDED,
            f"The answers vary as more than {limits.MAX_HEADS} heads would make them, which is "
            "the limit. If there are fewer, something nonlinear follows the attention.",
        )
