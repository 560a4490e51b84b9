"""A hunt for the tokens on which a model is furthest off.

A unit that seldom fires is what a replica is likeliest to lack, and random tokens hardly show it.
But it shows most on the tokens that lean furthest along its reader. So new tokens are drawn round
the worst ones so far, as in the cross-entropy method. A round leans about 1.5 deviations further.
"""

from collections.abc import Callable

import numpy as np

from jax_extract.model.norm import normalised
from jax_extract.numerics.significance import TINY

_FIRST = 512  # Random tokens. They find a unit that fires on one token in two hundred.
_LIKELY = 256  # The most that are taken of the user's own.
_ROUNDS = 4  # From the faint tail of a GELU, so many reach the part that is linear.
_DRAWN = 96  # In each round.
_ELITE = 12  # The worst tokens, whose weighted mean is the next centre.
_SCATTER = 0.7  # Of new tokens about that centre, whose own size is at most 1.

HUNT_QUERIES = _FIRST + _ROUNDS * _DRAWN  # Beside the user's own tokens.


def hunt(
    misses: Callable[[np.ndarray], np.ndarray], likely: np.ndarray, rng: np.random.Generator
) -> None:
    """Calls `misses` on batches of tokens of size 1, ever nearer to where that is largest.

    Args:
        misses: Gives the size of the model's error on each of some tokens [count, width].
        likely: Tokens of the user's own to try too, of any number and size.
    """
    width = likely.shape[1]
    tokens = np.vstack([rng.standard_normal((_FIRST, width)), rng.permutation(likely)[:_LIKELY]])
    for _ in range(_ROUNDS + 1):
        tokens = normalised(tokens, "rms")
        errors = np.nan_to_num(misses(tokens))
        elite = np.argsort(-errors)[:_ELITE]
        weights = (errors[elite] / (errors.max() + TINY)) ** 2
        centre = weights @ tokens[elite] / (weights.sum() + TINY)
        tokens = centre + _SCATTER * rng.standard_normal((_DRAWN, width))
