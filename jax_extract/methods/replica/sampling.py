"""The tokens on which units are fitted: enough random ones, and some near each rare kink."""

import numpy as np

from jax_extract.methods.replica.stream import Stream
from jax_extract.model.mlp import MLP
from jax_extract.numerics.kernels import round_count

SAMPLES_AN_UNKNOWN = 4  # Conjugate gradients then gain a factor of 2 or 3 with each iteration.
_LEAST_STEP = 512  # Between the counts of samples, of which each is compiled anew.
_SHARP = 3.0  # A smooth unit with a longer reader is as good as silent a deviation from its kink.
_ROOM_A_KINK = 32  # Dimensions. A token leans to one kink for each so many, and keeps its length.


def more_tokens(
    stream: Stream, mlp: MLP, asked: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Returns the tokens that a fit of these units needs beside those that have been asked."""
    unknowns = mlp.units * (stream.width * (2 if mlp.gate else 1) + stream.outputs)
    wanted = SAMPLES_AN_UNKNOWN * (unknowns // stream.outputs + stream.width + 1)
    tokens = np.vstack([asked, stream.draw(rng, max(wanted - len(asked), 0))])
    tokens = np.vstack([tokens, _at_rare_kinks(stream, mlp, tokens, rng)])
    total = round_count(len(tokens) + -len(tokens) % _LEAST_STEP)
    return np.vstack([tokens[len(asked) :], stream.draw(rng, total - len(tokens))])


def _at_rare_kinks(
    stream: Stream, mlp: MLP, tokens: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Returns tokens near the kinks of the sharp units that these tokens seldom cross.

    A unit's reader shows only in the samples on which it fires, one number in each.
    """
    reader = mlp.gate or mlp.up
    lengths = np.linalg.norm(reader.kernel, axis=0)
    firing = np.sum(reader(tokens) > 0, axis=0)
    lacking = SAMPLES_AN_UNKNOWN * stream.width - np.minimum(firing, len(tokens) - firing)
    is_sharp = (lengths > _SHARP) | (mlp.activation == "relu")
    units = rng.permutation(np.repeat(np.arange(mlp.units), is_sharp * lacking.clip(0)))
    together = max(stream.width // _ROOM_A_KINK, 1)
    leaning = stream.draw(rng, len(units) // together)
    for each in units[: len(leaning) * together].reshape(together, len(leaning)):
        directions = (reader.kernel / lengths).T[each]
        wanted = rng.standard_normal(len(each)) - (reader.bias / lengths)[each]
        leaning += (wanted - np.vecdot(leaning, directions))[:, None] * directions
    return stream.directions(leaning)
