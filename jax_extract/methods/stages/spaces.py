"""The space that the heads' values span along one direction, and so the number of heads.

If a sequence holds only the tokens q and x = q + s·u, its shift is s·Σ_h g_h u·M_h. Whatever q, s
and the order of the tokens, that lies in the span S(u) of the H vectors u·M_h.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jax_extract.common import limits
from jax_extract.common.status import Failure, Status
from jax_extract.methods.stages import blind
from jax_extract.methods.stages.sphere import Sphere, blocks, unit
from jax_extract.numerics.kernels import mapped
from jax_extract.numerics.significance import TINY, Z_USUAL

OUTPUTS_A_HEAD = 3
"""Two tokens' weights must be read at once, with some outputs to spare."""

_CHORDS = (0.01, 1.6)
"""The range of s, on a unit sphere. The first keeps a head with scores of ±100 soft. The second
still leaves q room to vary."""

_PILOTS, _FIRST_POOL, _POOL_A_HEAD = 3, 24, 4
"""Heads are counted along three directions, lest one be blind to a head, with four contexts for
each head found, so that one which seldom stirs is seen too."""

_TOP_UPS, _GROWTH = 8, 0.5
"""Each adds half as many contexts again, to about 25 times the first number."""


class Contexts(NamedTuple):
    """Ways to ask along a direction: the step s, and 1 wherever x stands.

    `leverage` is each one's share in telling the heads apart.
    """

    chords: Float[np.ndarray, " count"]
    places: Int[np.ndarray, "count length"]
    leverage: Float[np.ndarray, " count"]

    def showing(self, left: np.ndarray, strengths: np.ndarray) -> "Contexts":
        """With the leverage that the singular vectors and values of their answers give them.

        Half is each one's share in showing the heads, and half in showing the faintest.
        """
        every, faintest = (
            np.sum(a**2, axis=(0, 2)) for a in (left, left / (strengths[:, None] + TINY))
        )
        return self._replace(leverage=every / every.sum() + faintest / faintest.sum())

    def sample(self, rng: np.random.Generator, count: int) -> "Contexts":
        """An even draw by leverage, so that heads which few contexts show are still shown."""
        marks = (rng.random() + np.arange(count)) / count * self.leverage.sum()
        chosen = np.searchsorted(np.cumsum(self.leverage), marks)
        return Contexts(*(each.take(chosen, 0, mode="clip") for each in self))


class Spaces(NamedTuple):
    """The leading singular values and vectors of each direction's shifts, and their number."""

    strengths: Float[np.ndarray, "directions kept"]
    vectors: Float[np.ndarray, "directions kept outputs"]
    contexts: Int[np.ndarray, " directions"]

    def doubt(self, heads: int) -> Float[np.ndarray, " directions"]:
        """The error of the weakest vector of each space."""
        return self.vectors.shape[2] ** 0.5 / self.strengths[:, heads - 1]


def count_heads(sphere: Sphere) -> tuple[int, Contexts]:
    """The number of heads, and contexts that show them all."""
    directions = sphere.draw(_PILOTS)
    chords, places = np.zeros(0), np.zeros((0, sphere.short), dtype=int)
    shifts = hidden = np.zeros((_PILOTS, 0, sphere.outputs))
    wanted, most = _FIRST_POOL, _most_contexts(sphere)
    while (more := int(min(wanted, most)) - len(chords)) > 0:
        fresh = random_contexts(sphere, more)
        found, unseen = _ask(sphere, directions, fresh)
        shifts = np.append(shifts, found, axis=1)
        if unseen is not None:
            shifts = blind.without(shifts, hidden := np.append(hidden, unseen, axis=1))
        chords, places = np.append(chords, fresh.chords), np.concatenate([places, fresh.places])
        left, strengths, _ = np.linalg.svd(shifts, full_matrices=False)
        seen = strengths > sphere.noise_edge(len(chords))
        heads = int(seen.sum(axis=1).max())
        _require_readable(heads, sphere.outputs)
        wanted = _POOL_A_HEAD * heads + _FIRST_POOL // 2
    return heads, Contexts(chords, places, chords).showing(left * seen[:, None], strengths)


def random_contexts(sphere: Sphere, count: int) -> Contexts:
    """Half have long steps, since those stand furthest out of the noise."""
    sizes = np.exp(sphere.rng.uniform(math.log(_CHORDS[0]), math.log(_CHORDS[1]), count))
    sizes[::2] = sphere.rng.uniform(_CHORDS[1] / 2, _CHORDS[1], len(sizes[::2]))
    patterns = sphere.rng.integers(1, 2 ** (sphere.short - 1), (count, 1))
    return Contexts(sizes, 2 * patterns >> np.arange(sphere.short)[::-1] & 1, sizes)


def first_count(heads: int) -> int:
    """Contexts for one direction. With fewer, too many directions would have to be asked again."""
    return math.ceil(1.3 * heads) + 3


def read_spaces(
    sphere: Sphere, directions: np.ndarray, contexts: Contexts, heads: int, count: int
) -> Spaces:
    kept = min(first_count(heads), sphere.outputs)
    shapes = (len(directions), kept), (len(directions), kept, sphere.outputs)
    nothing = Spaces(np.zeros(shapes[0]), np.zeros(shapes[1]), np.zeros(len(directions), int))
    _add(sphere, nothing, directions, np.arange(len(directions)), contexts, heads, count)
    return nothing


def top_up(
    sphere: Sphere,
    spaces: Spaces,
    directions: np.ndarray,
    contexts: Contexts,
    heads: int,
    goal: float,
) -> None:
    """Ask again along directions whose doubt is over the goal, or far over that of most."""
    for _ in range(_TOP_UPS):
        doubt = spaces.doubt(heads)
        lacking = np.flatnonzero(doubt > min(goal, Z_USUAL * np.median(doubt)))
        if not len(lacking):
            return
        count = math.ceil(_GROWTH * np.median(spaces.contexts[lacking]))
        if count * len(lacking) > sphere.view.remaining / 2:
            return
        _add(sphere, spaces, directions, lacking, contexts, heads, count)


def best_doubt(spaces: Spaces, heads: int) -> float:
    """What topping up can reach."""
    return float(np.median(spaces.doubt(heads)) / (1 + _GROWTH) ** (_TOP_UPS / 2))


def _add(
    sphere: Sphere,
    spaces: Spaces,
    directions: np.ndarray,
    chosen: np.ndarray,
    contexts: Contexts,
    heads: int,
    count: int,
) -> None:
    """Ask `count` more contexts along the chosen directions. `spaces` is too large to copy."""
    sphere.view.require(count * len(chosen))
    kept, outputs = spaces.vectors.shape[1:]
    if count > (most := max(_most_contexts(sphere), kept)):
        _add(sphere, spaces, directions, chosen, contexts, heads, int(most))
        return _add(sphere, spaces, directions, chosen, contexts, heads, count - int(most))
    for part in blocks(len(chosen), count * sphere.short * sphere.view.width, sphere.sharing):
        at = chosen[part]
        rows, unseen = _ask(sphere, directions[at], contexts.sample(sphere.rng, count))
        if spaces.contexts[at].any():
            rows = np.concatenate([spaces.strengths[at, :, None] * spaces.vectors[at], rows], 1)
        rows = rows if unseen is None else blind.completed(rows, unseen, heads)
        size = rows.shape[1] * outputs
        strengths, vectors = mapped(_singular, (), [rows], flops=8 * size * count, entries=3 * size)
        spaces.strengths[at], spaces.vectors[at] = strengths[:, :kept], vectors[:, :kept]
        spaces.contexts[at] += count


def _singular(_: Any, rows: Any) -> tuple[Any, Any]:
    right, strengths, _ = rows.__array_namespace__().linalg.svd(
        rows.swapaxes(1, 2), full_matrices=False
    )
    return strengths, right.swapaxes(1, 2)


def _ask(
    sphere: Sphere, directions: np.ndarray, contexts: Contexts
) -> tuple[Float[np.ndarray, "directions contexts outputs"], np.ndarray | None]:
    """The shifts, and any blind directions. x is the mirror image of q, so it is on the sphere."""
    q, u = _last_tokens(sphere, directions, contexts.chords), directions[:, None]
    tokens = np.stack([q, q - 2 * np.vecdot(q, u)[..., None] * u], axis=2)
    places = np.tile(contexts.places, (len(directions), 1))
    shifts = sphere.shifts(tokens.reshape(-1, 2, sphere.view.width), places)
    return shifts.reshape(*q.shape[:2], -1), sphere.blind(q)


def _last_tokens(
    sphere: Sphere, directions: np.ndarray, chords: np.ndarray
) -> Float[np.ndarray, "directions contexts width"]:
    """Random, but for half a chord along each of the directions that share them."""
    u = np.pad(directions, ((0, -len(directions) % sphere.sharing), (0, 0)))
    halves = sphere.rng.choice([0.5, -0.5], (len(u), len(chords))) * chords
    u, halves = (each.reshape(-1, sphere.sharing, each.shape[1]) for each in (u, halves))
    along, rest = halves.swapaxes(1, 2) @ u, sphere.draw(len(u), len(chords))
    lengths = np.linalg.norm(along, axis=2, keepdims=True)
    kept = np.minimum(lengths, _CHORDS[1] / 2)
    rest = unit(rest - rest @ np.linalg.pinv(u) @ u)
    q = along * (kept / lengths) + np.sqrt(1 - kept**2) * rest
    return q.repeat(sphere.sharing, axis=0)[: len(directions)]


def _most_contexts(sphere: Sphere) -> float:
    """In one reading. Blind directions must leave half of the outputs to show the heads."""
    return math.inf if sphere.blind(sphere.basis[0]) is None else sphere.outputs // 2


def require_a_head(heads: int) -> None:
    if heads == 0:
        raise Failure(
            Status.INSUFFICIENT_PRECISION,
            "Earlier tokens change the answers by no more than their noise, so no head can be "
            "seen. If there are any, run the black box in higher precision.",
        )


def _require_readable(heads: int, outputs: int) -> None:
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
