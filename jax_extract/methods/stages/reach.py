"""How far back the heads look: the longest sequence accepted, and any sliding window."""

import math
from typing import NamedTuple

import numpy as np

from jax_extract.methods.stages.reader import Reader
from jax_extract.methods.stages.sphere import tilted
from jax_extract.model.positions import LONG
from jax_extract.numerics.significance import Z_RARE, Z_USUAL

_SAMPLES = 8
"""At each distance. The sum of so many weights shows one token among 256 even in bfloat16."""

_SINES = np.geomspace(1, 0.3, _SAMPLES)
"""Of the angles between x and q. Wide ones stand out of the noise; narrow ones suit sharp heads."""


class Reach(NamedTuple):
    """`length` is that of the longest sequence that is accepted, and within the window."""

    length: int
    window: int | None = None


def find_reach(reader: Reader) -> Reach:
    """A window cuts a token off that showed clearly one place later. A bias only fades it."""
    sphere = reader.sphere
    longest = int(min(LONG, sphere.view.domain.max_length))
    trial = sphere.radius * sphere.draw(1, longest)
    checking = sphere.view.checks("finding the longest sequence")
    if checking.ask_unless_refused(trial, expected=False) is None:
        longest = checking.longest_accepted(trial, sphere.short)

    # Long sums round more than the short ones that the noise was measured on.
    faint = min(float(sphere.problem.survey.relative_noise) ** (2 / 3), 1 / (4 * LONG))

    def clearance(distance: int) -> float:
        """How many times the weight from this distance back is what noise could pass for."""
        q, places = sphere.draw(_SAMPLES), np.arange(longest)[None, ::-1] >= distance
        x = tilted(q, sphere.draw(_SAMPLES), _SINES)[:, None]
        weights, errors = reader.weights(x, q, places.astype(int))
        deviations = (weights / errors).sum(axis=0) / _SAMPLES**0.5
        together = max(deviations.max(), deviations.sum() / len(deviations) ** 0.5)
        return float(min(together / (Z_RARE * sphere.colour), weights.mean(axis=0).max() / faint))

    found, distance = {1: math.inf, longest: 0.0}, longest - 1
    seen, unseen = found
    while unseen - seen > 1:
        found[distance] = clearance(distance)
        seen, unseen = (distance, unseen) if found[distance] > 1 else (seen, distance)
        distance = (seen + unseen) // 2
    # The nearest distance is never asked about, and so cannot vouch for a window.
    if seen > 1 and unseen < longest and found[seen] > Z_USUAL * max(Z_USUAL * found[unseen], 1):
        return Reach(unseen, unseen)
    return Reach(longest)
