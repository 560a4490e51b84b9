"""Learned positions. Beside a huge token they pass along the residual stream unchanged:

    f(t·[q, …, q]) − f(t·[q]) = p_i − p_0 + O(1/t)

p_0 itself is a constant in front of the first layer, which the polish finds.
"""

import numpy as np
from jaxtyping import Float

from jax_extract.methods.replica.stream import Stream
from jax_extract.numerics.arithmetic import rms
from jax_extract.numerics.significance import MISFIT_BOUND

_TOKENS = 2  # A final norm hides a direction for each, so the second fills in for the first.
_TRIAL_LENGTH = 3


def read_embeddings(
    stream: Stream, length: int, rng: np.random.Generator
) -> Float[np.ndarray, "length width"] | None:
    """Returns p_i − p_0 for so many positions, or None if the model adds none."""
    stream = stream.during("positions")
    tokens = stream.draw(rng, _TOKENS)
    if rms(_differences(stream, tokens, _TRIAL_LENGTH)) < MISFIT_BOUND * stream.noise:
        return None
    differences = _differences(stream, tokens, length)
    hidden = stream.hidden_directions(tokens)
    seen = _TOKENS * np.eye(stream.width) - hidden.T @ hidden
    return np.linalg.solve(seen, differences.sum(axis=0).T).T


def _differences(stream: Stream, tokens: np.ndarray, length: int) -> np.ndarray:
    sent = stream.view.box.as_received(stream.size * tokens)[:, None].repeat(length, axis=1)
    added = stream.added_to(sent, stream.states(sent))
    return added - added[:, :1]
