"""The heads' v, roughly: how many there are, their span, and each one's own.

Outside the enclosure no token has a value. So as one token turns towards a direction e within it,
the slope of the shift is Σ_h g_h·v_h·e. Those slopes are what a vector answer would give: the
heads' weights, in an unknown mixture.
"""

import dataclasses

import numpy as np
from jaxtyping import Float

from jax_extract.methods.by_value.enclosure import Enclosure
from jax_extract.methods.by_value.section import Section
from jax_extract.methods.stages.mixture import find_mixture
from jax_extract.methods.stages.reader import Reader
from jax_extract.methods.stages.spaces import Contexts, random_contexts, require_a_head
from jax_extract.methods.stages.sphere import tilted
from jax_extract.numerics.significance import MISFIT_BOUND, NOISE_BOUND

_CONTEXTS_A_DIRECTION = 3
"""The singular values of noise then lie within a factor of 4."""

_EFFORT = 0.6
"""Of the samples for a precise mixture. It leaves a fifth more than the regression needs."""


@dataclasses.dataclass(frozen=True, eq=False)
class _Slopes(Reader):
    """Mixed weights: one for each of some `directions`."""

    sphere: Section
    directions: Float[np.ndarray, "count width"]
    step: float

    def weights(
        self, x: np.ndarray, q: np.ndarray, places: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        tokens, moved = np.concatenate([q[:, None], x], axis=1), range(1, 1 + x.shape[1])
        found = [self.sphere.slopes(tokens, places, i, self.directions, self.step) for i in moved]
        return np.stack(found, axis=2), np.full((len(x), self.heads, len(moved)), 1 / self.step)


def rough_values(enclosure: Enclosure) -> Float[np.ndarray, "heads width"]:
    """For unit tokens, in units of the noise."""
    (sphere, step), rows = enclosure, enclosure.rows
    require_a_head(len(rows))

    def reader(directions: np.ndarray) -> _Slopes:
        return _Slopes(sphere, np.ones(len(directions), int), np.zeros(1), directions, step)

    contexts = random_contexts(sphere, _CONTEXTS_A_DIRECTION * len(rows))
    _, strengths, right = np.linalg.svd(_ask(reader(rows), contexts), full_matrices=False)
    # The enclosure also holds q, x and the b_h, so its weakest directions show only noise.
    noise = strengths[3 * len(rows) // 4]
    rows = right[strengths > NOISE_BOUND * noise] @ rows
    require_a_head(len(rows))
    # A direction with both a value and a steep score errs by the bend of the gate, which passes
    # for a head. Asked again on its own, such an error has no value, and so is gone.
    left, strengths, right = np.linalg.svd(_ask(reader(rows), contexts), full_matrices=False)
    require_a_head(heads := int(np.sum(strengths > MISFIT_BOUND * noise)))
    span = right[:heads] @ rows
    contexts = contexts.showing(left[None, :, :heads], strengths[None, :heads])
    return find_mixture(reader(span), np.eye(heads), contexts, _EFFORT).matrix @ span


def _ask(reader: _Slopes, contexts: Contexts) -> Float[np.ndarray, "contexts directions"]:
    q, towards = reader.sphere.draw(2, len(contexts.chords))
    x = tilted(q, towards, np.minimum(contexts.chords, 1))
    return reader.weights(x[:, None], q, contexts.places)[0][..., 0]
