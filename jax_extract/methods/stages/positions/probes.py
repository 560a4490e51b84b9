"""Two first questions about positions: how far back the heads look, and whether scores turn."""

import math

import numpy as np

from jax_extract.methods.stages.algebra import tilted
from jax_extract.methods.stages.design import Design, between_repeats
from jax_extract.methods.stages.weights import Reader
from jax_extract.model.positions import LONG
from jax_extract.numerics.significance import Z_RARE, Z_USUAL

# Of the angles between x and q. Wide ones stand out of the noise, and narrow ones suit sharp heads.
# The sum of eight weights shows one token among 256, even in bfloat16.
_SINES = np.geomspace(1, 0.3, 8)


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

    def clearance(distance: int) -> float:
        """Returns the weight from this distance back, over what noise could pass for."""
        q, towards = sphere.draw(2, len(_SINES))
        places = (np.arange(longest)[None, ::-1] >= distance).astype(int)
        weights, variances = reader.weights(tilted(q, towards, _SINES)[:, None], q, places)
        by_head = (weights / variances**0.5).sum(axis=0) / len(_SINES) ** 0.5
        z_score = max(by_head.max(), by_head.sum() / len(by_head) ** 0.5)
        return min(z_score / (Z_RARE * sphere.correlation), weights.mean(axis=0).max() / faint)

    # Bisection, from the far end since most layers have no window.
    found = {1: math.inf, longest: 0.0}
    seen, unseen = found
    distance = longest - 1
    while unseen - seen > 1:
        found[distance] = clearance(distance)
        seen, unseen = (distance, unseen) if found[distance] > 1 else (seen, distance)
        distance = (seen + unseen) // 2
    # The nearest distance is never asked about, and so cannot vouch for a window.
    if seen > 1 and unseen < longest and found[seen] > Z_USUAL * max(Z_USUAL * found[unseen], 1):
        return unseen, unseen
    return longest, None


def is_rotary(design: Design, length: int) -> bool:
    """Whether the difference between two tokens' scores depends on their distance from q."""
    x, q = design.trial(np.array([design.sine]))
    near = between_repeats(design.scores(x, q))
    nearby = np.roll(design.distances, 1) + (design.tokens == 1)
    for distances in (nearby, length - 1 - np.arange(design.tokens)):
        change, variance = between_repeats(design.but(distances=distances).scores(x, q)).less(near)
        # A turn moves nearly all of a head's scores. Noise that passes for a weight moves a few.
        moved = np.sum(change**2 > Z_USUAL**2 * variance, axis=(0, 2))
        if np.any(moved > np.isfinite(variance).sum(axis=(0, 2)) / 4 + Z_RARE):
            return True
    return False
