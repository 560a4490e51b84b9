"""Takes out the units that the fit does not need: copies of others, and those that fit noise.

If the other writers are solved for again, taking out unit j adds ‖o_j‖² / C_jj to the sum of
squares, where C is the inverse of the Gram matrix of the features.
"""

import numpy as np

from jax_extract.methods.replica.unit_fit import Samples, Units
from jax_extract.methods.stages.algebra import unit
from jax_extract.model.mlp import MLP, Linear
from jax_extract.numerics.arithmetic import row_rms
from jax_extract.numerics.significance import TINY, Z_RARE

# The share of the misfit that a spare unit may explain. What is left of the layers' effect on one
# another is smooth, and so easier to fit than noise: one unit took 0.7% of it in Pythia-14m.
_SMOOTH = 0.03
_FAINT = 1e-2  # Of the median unit's part in the answers. Pythia-14m's weakest has about 0.1.
_RECOVERABLE = 300  # Times the misfit. Half of a unit that was split in two has cost 50 to 70.
_COPY = 0.98  # The cosine at which two units may be copies of one.


def without_spare(units: Units, samples: Samples, noise: float) -> Units:
    """Takes out each fitted unit whose loss costs no more than the answers' errors explain."""
    # A spare unit takes up about as much noise as it has weights.
    of_noise = (Z_RARE * units.residual) ** 2 * (2 * units.mlp.width + units.mlp.outputs)
    # A misfit over the noise comes from units that are missing, and is no reason to drop others.
    of_smooth_errors = _SMOOTH * min(units.residual, noise) ** 2 * samples.added.size
    return _without_cheap(units, max(of_noise, of_smooth_errors))


def without_suspects(units: Units, samples: Samples) -> Units:
    """Takes out copies and very faint units. Only a new fit can tell whether those were needed.

    A surplus unit makes up for the last errors of others, which then stop improving.
    """
    assert units.root is not None
    writers = units.mlp.down.kernel
    costs = np.sum(writers**2, axis=1) / np.sum(units.root[: len(writers)] ** 2, axis=1)
    near_the_misfit = (_RECOVERABLE * units.residual) ** 2 * samples.added.size
    fewer = _without_cheap(units, min(near_the_misfit, _FAINT**2 * np.median(costs)))
    return fewer._replace(mlp=_without_copies(fewer.mlp))


def _without_cheap(units: Units, bound: float) -> Units:
    """Takes out each unit whose loss adds no more than this to the sum of squares.

    They go one at a time, since of two copies of a unit either is spare, but not both.
    """
    assert units.root is not None
    count = units.mlp.units
    covariance = units.root @ units.root.T
    writers = np.vstack([units.mlp.down.kernel, units.linear, units.mlp.down.bias])
    needed = np.ones(count, dtype=bool)
    while needed.any():
        costs = np.sum(writers**2, axis=1) / (abs(np.diag(covariance)) + TINY)
        spare = np.where(needed, costs[:count], np.inf).argmin()
        if costs[spare] > bound:
            break
        shares = covariance[:, spare] / covariance[spare, spare]
        writers -= np.outer(shares, writers[spare])
        covariance -= np.outer(shares, covariance[spare])
        needed[spare] = False
    mlp = units.mlp.but(down=Linear(writers[:count], writers[-1])).of_units(needed)
    return Units(mlp, writers[count:-1], units.residual)


def _without_copies(mlp: MLP) -> MLP:
    """Returns the MLP without the lesser of any two units that read and write almost alike."""
    readers = (mlp.gate or mlp.up).kernel.T
    writers = mlp.down.kernel
    # Opposite writers are no copies. Trained MLPs use such pairs to pass a direction on.
    are_alike = abs(unit(readers) @ unit(readers).T) > _COPY
    are_alike &= unit(writers) @ unit(writers).T > _COPY
    sizes = row_rms(readers) * row_rms(writers)
    return mlp.of_units(~np.any(are_alike & (sizes > sizes[:, None]), axis=1))
