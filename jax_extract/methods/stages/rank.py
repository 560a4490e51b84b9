"""The rank of a noisy matrix."""

import numpy as np
from jaxtyping import Float

from jax_extract.numerics.significance import NOISE_BOUND, Z_USUAL


def rank_of(strengths: Float[np.ndarray, " count"], noise: float, shape: tuple[int, ...]) -> int:
    """From its singular values, and the norm of its noise.

    Noise may gather in a few rows, so only values well over all of it are sure. If a gap follows
    them, that is the rank. Otherwise the signal tails off into the noise, and is kept down to twice
    the top singular value that white noise has.
    """
    sure = int(np.sum(strengths > Z_USUAL * noise))
    if 0 < sure < len(strengths) and strengths[sure - 1] > NOISE_BOUND * strengths[sure]:
        return sure
    return int(np.sum(strengths > min(2 * sum(size**-0.5 for size in shape), Z_USUAL) * noise))
