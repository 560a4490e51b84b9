"""How far one layer's further parts are from another's, judged by what they do.

Answers do not determine the weights of such a part where it has no effect: a cap that is never
reached, a sink that gets no weight, or an ε far under what it is added to. So two parts are
compared on fixed random tokens, of natural size and at the small end of the checked domain.
"""

import math

import numpy as np

from jax_extract.model import formula
from jax_extract.model.attention import Attention
from jax_extract.model.norm import SMALLEST_SQUARE, Norm
from jax_extract.numerics.arithmetic import norm, rms, row_rms
from jax_extract.numerics.significance import TINY

_SEQUENCES = 32  # They give an RMS error to about 10%.
_TOKENS = 8  # In each. Positions are compared at every distance in `distances.py`.
_SIZES = (1.0, SMALLEST_SQUARE**0.5)


def of_head(found: Attention, wanted: Attention, length: int) -> float:
    """Returns the relative error of one head's scores, or of what its sink takes and gives."""
    errors = []
    spread = TINY
    count = min(_TOKENS, length, wanted.filled_positions.window or length)
    for size in _SIZES:
        X = size * _with_large_scores(wanted, _tokens(wanted.width, count))
        ours, theirs = (head.scores(head.normalised(X))[:, 0] for head in (found, wanted))
        spread = max(spread, rms(theirs.std(axis=1)))
        errors.append(rms((ours - theirs).std(axis=1)) / spread)
        if found.sinks or wanted.sinks:
            weights, added = zip(
                _sink_of(found, X[:, -1:]), _sink_of(wanted, X[:, -1:]), strict=True
            )
            errors.append(rms(np.subtract(*weights)))
            size_of_values = norm(wanted.value_factors.compact())
            errors.append(norm(np.subtract(*added)) / _SEQUENCES**0.5 / size_of_values)
    return float(np.max(errors))


def of_output_norms(found: Attention, wanted: Attention) -> float:
    """Returns the relative error of the norm after a canonical layer. One alone gives infinity."""
    ours, theirs = found.output_norm, wanted.output_norm
    if not (ours and theirs and ours.residual == theirs.residual):
        return 0.0 if ours is theirs else math.inf
    gaps = ours.gain - theirs.gain, ours.shift - theirs.shift
    errors = [norm(each) / norm(theirs.gain) for each in gaps]
    # An error in ε changes an answer by its share of the mean square that it is added to.
    small = _SIZES[-1] * _tokens(wanted.width, _TOKENS)
    square = np.median(row_rms(wanted.but(output_norm=None)(small))) ** 2 + theirs.norm.epsilon
    return float(max(*errors, abs(ours.norm.epsilon - theirs.norm.epsilon) / (square + TINY)))


def _tokens(width: int, length: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((_SEQUENCES, length, width))


def _with_large_scores(head: Attention, X: np.ndarray) -> np.ndarray:
    """Turns one token of each sequence to what the head looks for, so that a cap shows."""
    sought = formula.score_vectors(head.score_factors, head.normalised(X[:, -1]))
    return np.concatenate([Norm("rms", 0.0)(sought), X[:, 1:]], axis=1)


def _sink_of(head: Attention, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the weight of the head's sink, and what that adds to each answer."""
    weights = head.weights(head.normalised(X))[1]
    return weights, weights * (head.sinks.values if head.sinks else 0 * head.output_bias)
