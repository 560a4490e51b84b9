"""One visit to one head: find a centre, read its values, mask it, and read or mend its W."""

from typing import NamedTuple

import numpy as np

from jax_extract.methods.isolation.centre import find_centre
from jax_extract.methods.isolation.head import Head
from jax_extract.methods.isolation.maps import MASKABLE, Map
from jax_extract.methods.isolation.mask import Mask, Site, open_mask
from jax_extract.methods.isolation.residual import Residual
from jax_extract.methods.isolation.table import amplification, blind_error, read_head
from jax_extract.methods.isolation.values import read_values
from jax_extract.methods.refine import polish
from jax_extract.numerics.arithmetic import norm, rms
from jax_extract.numerics.significance import NOISE_BOUND, SAFETY, Z_USUAL
from jax_extract.survey.problem import Problem

_USELESS = 0.1
"""A reading with a larger error could be taken for another head's."""


class Visit(NamedTuple):
    """Attributes:
    others: The maps of the heads to keep saturated.
    earlier: What is known of this head already, if anything.
    number: How many rounds came before. Later ones are less choosy, and mask more deeply.
    """

    z: np.ndarray
    own: Map
    others: list[Map]
    earlier: Head | None
    number: int


class Reading(NamedTuple):
    """The head as it is now known; or, if it was left, perhaps a direction for z to favour."""

    head: Head | None = None
    favoured: np.ndarray | None = None


async def read(problem: Problem, residual: Residual, visit: Visit) -> Reading:
    z, own, others, earlier, number = visit
    centre = find_centre(own, others, problem.rng, earlier.distance if earlier else None)
    distances = [
        (own, centre.margin),
        *((other, abs(other.distance(centre.q))) for other in others),
    ]
    placed = all(NOISE_BOUND * each.doubt(rms(centre.q)) < distance for each, distance in distances)
    if not placed or Z_USUAL * norm(centre.q) > problem.view.domain.radius:
        return Reading()
    values = await read_values(problem, residual.during("values"), z, own, centre)
    if values is None or not abs(z @ values.rise) > NOISE_BOUND * values.error:
        return Reading()
    site = Site(z, own, others, centre, values)
    mask = await open_mask(problem, residual.during("masks"), site, deeper=2.0 ** (number // 2))
    if mask is None:
        return Reading(favoured=values.rise)
    if earlier is not None:
        mended = earlier.anchored(mask.anchor()).with_values(mask.sign * values.rise, values.error)
        heads = len(others) + 1
        if (
            polish.is_cheap(heads, len(z))
            or not earlier.needs_a_table(problem.aim)
            or _expected(mask, own) > _USELESS
        ):
            return Reading(mended)
    elif _deserves_a_better_z(problem, mask, site, number):
        return Reading(favoured=values.rise)
    head = await read_head(mask.but(residual=residual.during("scores")), problem.rng)
    if head is None or not head.sharp_error < _USELESS * own.gain:
        return Reading(earlier and mended)
    return Reading(earlier.merged(head) if earlier else head)


def _expected(mask: Mask, own: Map) -> float:
    """The sharp error of a reading. Over a table, the noise is some three times the centre's."""
    return Z_USUAL * mask.noise * amplification(mask, len(own.normal)) / own.gain


def _deserves_a_better_z(problem: Problem, mask: Mask, site: Site, number: int) -> bool:
    """Whether a small z·v would spoil the reading. A new z costs less than reading twice."""
    v, expected = mask.values.rise, _expected(mask, site.own)
    height = abs(site.z @ v) / norm(v)
    if expected > (_USELESS if height < 1 else 1):
        return True  # Beyond 1 the reading would be noise, and could not even judge itself.
    if number > 0 or height > 1:
        return False
    shortfall = expected * SAFETY / problem.aim
    if not polish.is_cheap(len(site.others) + 1, len(v)):
        return bool(shortfall > 1)
    if Z_USUAL * shortfall * height > 1:
        return False  # One head in four has a height under a third, so a polish will come anyway.
    # A head that is too blind to mask by must be sought again anyway, so waiting costs nothing.
    return bool(shortfall > 1 or blind_error(mask, expected, len(v)) > MASKABLE)
