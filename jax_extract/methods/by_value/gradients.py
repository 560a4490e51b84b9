"""The heads' v, roughly, from gradients: a small space that holds them, and then each one's own.

For one q the difference of [x, q] is Σ_h σ(b_h·x + c_h)·v_h·(x − q), so its gradients in x lie in
the span of the b_h and the v_h. Each is taken at a point within the space found so far, since a
point outside it would bring its own direction in.

Outside that space no token has a value. So as such a token turns towards a direction e within it,
the slope is Σ_h g_h·v_h·e. Those slopes are what a vector answer would give: the heads' weights in
an unknown mixture, which unmixing's own stage undoes.
"""

import numpy as np

from jax_extract.common.status import Failure, Status
from jax_extract.methods.by_value.subsphere import PAIR, Subsphere
from jax_extract.methods.stages.algebra import tilted, unit
from jax_extract.methods.stages.effort import Measured
from jax_extract.methods.stages.values.mixture import ask_triples, find_mixture
from jax_extract.methods.stages.values.spans import Patterns, require_a_head
from jax_extract.numerics.significance import MISFIT_BOUND, NOISE_BOUND, Z_USUAL

_SHARPEST = 10.0  # Central differences suit heads whose random scores are up to this, as GPT-2's.
_CANDIDATES = 20  # Points for each gradient. It is taken at the one with the most new in it.
_TRIAL_SLOPES = 3  # Random slopes at each point, which show that.
_MISSES = 2  # Gradients in a row that are only noise, after which the space is taken to be whole.
_NEAREST = 0.01  # The least sine between x and q, at which scores of ±100 are soft.
_LEAST_LEFT = 4  # Dimensions must remain outside the space, for tokens there to move the gates.
_PATTERNS_A_DIRECTION = 3  # The singular values of noise then lie within a factor of 4.
_EFFORT = 0.6  # The share of unmixing's samples for the mixture: a fifth over its unknowns.


def hide_gradients(sphere: Subsphere) -> Subsphere:
    """Returns the sphere with a space hidden that holds every v. Its first row is a last token q.

    Heads that one q leaves saturated still show on tokens outside the space, and get another q.
    """
    # At this step a central difference errs as much by noise as by the bend of a gate.
    sphere = sphere.but(step=(_SHARPEST * sphere.typical_difference()) ** (-1 / 3))
    while True:
        q, towards = sphere.draw(2, _CANDIDATES)
        x = tilted(q, towards, sphere.rng.uniform(0.1, 1, _CANDIDATES))
        sizes = abs(sphere.pair_differences(x, q))
        # What the gradients' own errors let through is about as large as those errors.
        if len(sphere.hidden) and sizes.max() < Z_USUAL * NOISE_BOUND / sphere.step:
            return sphere
        smaller = _without_gradients(sphere, x[sizes.argmax()], q[sizes.argmax()])
        if len(smaller.hidden) == len(sphere.hidden) + 2:  # There was no gradient beyond x and q.
            return sphere
        sphere = smaller


def points_around(sphere: Subsphere, rows: np.ndarray, q: np.ndarray, count: int) -> np.ndarray:
    """Returns tokens in the span of the rows, at angles of all sizes from q."""
    towards = sphere.rng.standard_normal((count, len(rows))) @ rows
    return tilted(q, towards, _NEAREST ** sphere.rng.random(count))


def _without_gradients(sphere: Subsphere, x: np.ndarray, q: np.ndarray) -> Subsphere:
    """Hides this pair of tokens, and all the gradients for its q."""
    before = len(sphere.hidden)
    sphere = sphere.without(np.stack([q, x]))
    misses = 0
    while misses < _MISSES:
        points = np.vstack([points_around(sphere, sphere.hidden[before:], q, _CANDIDATES), x])
        trials = sphere.slopes(points[:, None], q, PAIR, sphere.draw(_TRIAL_SLOPES))
        point = points[np.linalg.norm(trials, axis=1).argmax(), None, None]
        gradient = sphere.slopes(point, q, PAIR, sphere.basis) @ sphere.basis
        if not _is_gradient(sphere, gradient, point, q):
            misses += 1
            continue
        if len(sphere.basis) <= _LEAST_LEFT:
            raise Failure(
                Status.TOO_MANY_HEADS,
                f"The answers depend on nearly all {sphere.view.width} directions of a token, and "
                "isolation by value needs two for each head and six to spare. There are too many "
                "heads for it, or something nonlinear follows the attention.",
            )
        sphere = sphere.without(gradient)
        misses = 0
    return sphere


def _is_gradient(sphere: Subsphere, found: np.ndarray, point: np.ndarray, q: np.ndarray) -> bool:
    """Whether the slope along what was found is its length. Along noise it is far less."""
    length = np.linalg.norm(found)
    # Rounding can leave no slope at all, or a single one that it would only repeat.
    if length < Z_USUAL / sphere.step:
        return False
    again = sphere.slopes(point, q, PAIR, unit(found)).item()
    return bool(2 * abs(again - length) < again)


def rough_values(sphere: Subsphere) -> np.ndarray:
    """Returns each head's v, for unit tokens and in units of the noise, from the hidden space."""
    rows = sphere.hidden
    require_a_head(len(rows))
    patterns = Patterns.random(sphere, _PATTERNS_A_DIRECTION * len(rows))

    def decomposed_slopes(directions: np.ndarray) -> tuple[np.ndarray, ...]:
        """Returns the SVD of the slopes [patterns, directions], for fresh tokens."""
        q, towards = sphere.draw(2, len(patterns.steps))
        x = tilted(q, towards, np.minimum(patterns.steps, 1))
        slopes = sphere.slopes(x[:, None], q, patterns.places, directions)
        return np.linalg.svd(slopes, full_matrices=False)

    _, strengths, right = decomposed_slopes(rows)
    # The space also holds q, x and the b_h, so its weakest directions show only noise.
    noise = strengths[3 * len(rows) // 4]
    rows = right[strengths > NOISE_BOUND * noise] @ rows
    require_a_head(len(rows))
    # A direction with both a value and a steep score errs by the bend of the gate, which passes
    # for a head. Asked again on its own, such an error has no value, and so is gone.
    left, strengths, right = decomposed_slopes(rows)
    heads = int(np.sum(strengths > MISFIT_BOUND * noise))
    require_a_head(heads)
    span = right[:heads] @ rows
    patterns = patterns.with_leverage(left[None, :, :heads], strengths[None, :heads])

    def weights(x: np.ndarray, q: np.ndarray, places: np.ndarray) -> Measured:
        slopes = np.stack([sphere.slopes(x, q, places, span, i) for i in range(x.shape[1])], axis=2)
        return Measured(slopes, np.full(slopes.shape, sphere.step**-2))

    triples = ask_triples(sphere, weights, heads, patterns, _EFFORT)
    return find_mixture(triples, np.eye(heads), sphere.rng)[0] @ span
