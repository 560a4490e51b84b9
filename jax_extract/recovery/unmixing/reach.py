"""How far back the heads look: the longest sequence accepted, and any sliding window."""

import math
from typing import NamedTuple

import numpy as np

from jax_extract.model.positions import LONG
from jax_extract.recovery.significance import BULK, PEAK
from jax_extract.recovery.unmixing.sphere import tilted
from jax_extract.recovery.unmixing.weights import Reader

_SINES = np.geomspace(1, 0.3, _SAMPLES := 8)
"""Of the angles between x and q, at each distance. The sum of so many weights shows one token
among 256 even in bfloat16."""


class Reach(NamedTuple):
    """`length` is that of the longest sequence whose first token can be read."""

    length: int
    window: float = math.inf


def find_reach(reader: Reader) -> Reach:
    """A window cuts a token off that showed clearly one place later. A bias only fades it."""
    sphere = reader.sphere
    longest = int(min(LONG, sphere.view.domain.max_length))
    trial = sphere.radius * sphere.draw(1, longest)
    checking = sphere.view.checks("finding the longest sequence")
    if checking.ask_unless_refused(trial, expected=False) is None:
        longest = checking.longest_accepted(trial, sphere.short)

    def clearance(distance: int) -> float:
        """How far the weight on all tokens from this distance back stands out of the noise."""
        q, places = sphere.draw(_SAMPLES), np.arange(longest)[None, ::-1] >= distance
        x = tilted(q, sphere.draw(_SAMPLES), _SINES)[:, None]
        weights, errors = reader.weights(x, q, places.astype(int))
        deviations = (weights / errors).sum(axis=0) / _SAMPLES**0.5
        return float(max(deviations.max(), deviations.sum() / len(deviations) ** 0.5))

    seen, unseen, margin = 1, longest, math.inf
    distance = longest - 1
    while unseen - seen > 1:
        if (found := clearance(distance) / (PEAK * sphere.colour)) > 1:
            seen, margin = distance, found
        else:
            unseen = distance
        distance = (seen + unseen) // 2
    return Reach(unseen, unseen if unseen < longest and margin > BULK else math.inf)
