"""One visit to one head: read its values, open its region, and read or correct its W.

The head's gate shows in the answers times z·v_h, so a z with a small z·v_h gives noisy scores.
Waiting for the next z then costs less than reading the table twice.
"""

import numpy as np

from jax_extract.methods.isolation import table
from jax_extract.methods.isolation.boundaries import USABLE_ERROR
from jax_extract.methods.isolation.head import Head
from jax_extract.methods.isolation.region import open_region
from jax_extract.methods.isolation.residual import Residual
from jax_extract.methods.isolation.site import Site
from jax_extract.methods.isolation.values import read_values
from jax_extract.methods.refine import polish
from jax_extract.numerics.arithmetic import norm
from jax_extract.numerics.significance import NOISE_BOUND, SAFETY, Z_USUAL
from jax_extract.survey.problem import Problem

_USELESS = 0.1  # A reading with a larger error could be taken for another head's.


async def visit(
    problem: Problem, residual: Residual, site: Site, earlier: Head | None, rounds: int
) -> tuple[Head | None, np.ndarray | None]:
    """Returns the head as it is now known; or else, perhaps, a v for the next z to lean towards.

    Args:
        earlier: What is known of this head already.
        rounds: How many rounds came before. Later ones are less choosy, and use a larger K.
    """
    if not site.is_certain() or Z_USUAL * norm(site.q) > problem.view.domain.radius:
        return None, None
    values = await read_values(problem, residual.during("values"), site)
    if values is None or not abs(site.z @ values.rise) > NOISE_BOUND * values.error:
        return None, None
    region = await open_region(
        problem, residual.during("regions"), site, values, 2 ** (rounds // 2)
    )
    if region is None:
        return None, values.rise

    # Over a table, the noise is some three times that at the centre.
    noise = Z_USUAL * region.noise / site.own.gain
    normal_error, error = table.errors_of(region, noise, problem.width)
    can_polish = polish.is_cheap(len(site.others) + 1, problem.width)
    corrected = earlier and earlier.corrected(table.centre_of(region))
    if earlier and (can_polish or not earlier.needs_table(problem.aim) or error > _USELESS):
        return corrected, None
    if not earlier:
        height = abs(site.z @ values.rise) / norm(values.rise)  # About 1 for a typical z.
        shortfall = error * SAFETY / problem.aim
        # Beyond an error of 1, the reading would be noise, and could not even judge itself.
        useless = error > (_USELESS if height < 1 else 1)
        worth_waiting = shortfall > 1
        if can_polish:
            # A head that is too rough to give its boundary must be sought again anyway. But one
            # head in four has a height under a third, so unless such pass, a polish will come.
            worth_waiting |= normal_error > USABLE_ERROR
            worth_waiting &= Z_USUAL * shortfall * height <= 1
        if useless or (worth_waiting and rounds == 0 and height <= 1):
            return None, values.rise

    region.residual = residual.during("scores")
    head = await table.read_head(region, problem.rng)
    if head is None or not head.table_error < _USELESS * site.own.gain:
        return corrected, None
    return earlier.merged(head) if earlier else head, None
