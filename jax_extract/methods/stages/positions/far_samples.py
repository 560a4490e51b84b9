"""Log weights of steered tokens that are spread over long sequences, for `far_fit.py`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jax_extract.methods.stages.algebra import chunks
from jax_extract.methods.stages.design import Design
from jax_extract.methods.stages.factors import Scores
from jax_extract.methods.stages.steering import Target
from jax_extract.methods.stages.weights import places_at
from jax_extract.numerics.arithmetic import joined
from jax_extract.numerics.kernels import round_count

_SCORES_AN_UNKNOWN = 3.5  # In a batch. The first long ones then leave about one score's error.
_FEWEST_QUERIES = 32  # In a batch, so that small heads have their noise measured too.

# In the sets of one batch together. A turning key bias must be seen at all its phases.
_FEWEST_DISTANCES = 24

# Of a token. A soft head cannot be steered to one token among many copies of q. With more copies,
# their mean distance would not stand for them all.
_MOST_COPIES = 8


class FarSamples(NamedTuple):
    """Sets of equally many queries. Those of a set have their tokens in the same places."""

    x: Float[np.ndarray, "sets queries tokens width"]
    q: Float[np.ndarray, "sets queries width"]
    nearest: np.ndarray  # The distance of each token's nearest copy, [sets, tokens].
    copies: np.ndarray  # [sets].
    logs: Float[np.ndarray, "sets queries heads tokens"]
    variances: Float[np.ndarray, "sets queries heads tokens"]


def _sets_a_batch(design: Design) -> int:
    return math.ceil(_FEWEST_DISTANCES / design.most_tokens)


def queries_a_batch(design: Design, scores: Scores) -> int:
    """Returns how many queries `ask_far` asks at each length."""
    wanted = _SCORES_AN_UNKNOWN * scores.ranks.max() ** 2 / (design.most_tokens - 1)
    sets = _sets_a_batch(design)
    return sets * round_count(math.ceil(max(wanted, _FEWEST_QUERIES) / sets))


def ask_far(design: Design, scores: Scores, lengths: Sequence[int]) -> FarSamples:
    """Asks a batch at each of these lengths."""
    sets = _sets_a_batch(design)
    count = queries_a_batch(design, scores)
    design.sphere.view.require(len(lengths) * count)
    return joined([_ask_set(design, scores, n, count // sets) for n in [*lengths] * sets])


def _ask_set(design: Design, scores: Scores, length: int, count: int) -> FarSamples:
    """Asks steered tokens, each at neighbouring places in its own stretch of the sequence."""
    sphere = design.sphere
    tokens = design.most_tokens
    bounds = np.linspace(1, length, tokens + 1).astype(int)
    copies = min(_MOST_COPIES, np.diff(bounds).min())
    nearest = sphere.rng.integers(bounds[:-1], bounds[1:] - copies + 1)
    places = -(-places_at((nearest[:, None] + np.arange(copies)).reshape(1, -1)) // copies)
    of_q = np.flatnonzero(places[0, ::-1] == 0)
    q = sphere.draw_shared(count)
    x = []
    for part in chunks(len(q), tokens * scores.keys[..., 0].size):
        target = Target.even(scores, q[part], nearest[None] + copies // 2, of_q)
        directions = sphere.draw(len(q[part]), 1, tokens)
        x.append(target.in_sight(tokens * copies).tokens(q[part], directions, design.sine)[:, 0])
    found = np.concatenate(x)
    logs, variances = design.reader.logs(design.reader.weights(found, q, places)).at(
        np.s_[..., :-1]
    )
    arrays: tuple = found.astype(sphere.dtype), q, nearest, np.array(copies), logs, variances
    return FarSamples(*(each[None] for each in arrays))
