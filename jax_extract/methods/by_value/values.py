"""The heads' v, down to the noise. Any error in one would leak into every other head's scores.

For one q, the gated network is fitted within the space of the gradients, and then along each
further direction. That space holds nearly all of each b_h, so those hardly move a gate.
"""

import numpy as np
import scipy.linalg
from scipy.special import expit

from jax_extract.common.status import Failure, Status
from jax_extract.methods.by_value.gradients import hide_gradients, points_around, rough_values
from jax_extract.methods.by_value.network import Gates, Linear, fit_network
from jax_extract.methods.by_value.one_head import HeadReader
from jax_extract.methods.by_value.subsphere import Subsphere
from jax_extract.methods.stages.algebra import chunks, tilted, unit, with_one
from jax_extract.methods.stages.values.maps import Values
from jax_extract.model.formula import Factored
from jax_extract.numerics.regression import regress, within_range
from jax_extract.numerics.significance import MISFIT_BOUND, NOISE_BOUND

_SAMPLES_WITHIN = 4  # For each unknown in the space of the gradients, where unknowns are few.
_SAMPLES_BEYOND = 2  # For each unknown along a further direction.
_SHORT = 0.05  # A step along the values that moves scores of ±20 by 1, and shows over the noise.
_DECIDED = 3.0  # The spread of scores at which gates are mostly open or shut, and so differ most.
_CANDIDATES = 8  # For each token that is asked along every direction. They cost no query.
_OPEN = 50.0  # A score at which a gate is 1 in float64.
_ROUGH = 0.01  # The error that rough values leave in a weight.


def read_values(sphere: Subsphere) -> Values:
    """Returns every head's v, as a value map of rank 1."""
    outside = hide_gradients(sphere.during("gradients"))
    values = rough_values(outside.during("unmixing"))
    sphere = sphere.during("values")
    gates = _rough_gates(sphere, values, outside.hidden)
    gates, values, variances = _within(sphere, gates, values, outside.hidden)
    rest, more_variances = _beyond(outside.during("values"), gates, values)
    values = values + rest
    maps = Factored(unit(values)[..., None], np.linalg.norm(values, axis=1)[:, None, None])
    return Values(maps, np.sqrt(variances + more_variances))


def _rough_gates(sphere: Subsphere, values: np.ndarray, rows: np.ndarray) -> Gates:
    """Returns the gates for q = rows[0], head by head, without their parts along the values."""
    valueless = sphere.without(values)
    _, free = _split(rows, values)
    q = np.tile(rows[0], (2 * _SAMPLES_WITHIN * len(rows), 1))
    found = []
    for head in range(len(values)):
        reader = HeadReader.of(valueless, values, [head]).but(step=_SHORT)
        x = points_around(sphere, rows, rows[0], len(q))
        logits, variances = reader.pair_logits(x, q)
        variances = variances + (_ROUGH * (2 + 2 * np.cosh(logits))) ** 2
        features = with_one((reader.isolating(x, q)[0] - q) @ free.T)
        found.append(regress(features, logits, within_range(variances, len(free) + 1)).solution)
    return Gates(0 * values, np.zeros(len(values))).plus(np.array(found), free, rows[0])


def _within(
    sphere: Subsphere, gates: Gates, values: np.ndarray, rows: np.ndarray
) -> tuple[Gates, np.ndarray, np.ndarray]:
    """Returns the gates and values, exact in the span of the rows, and each v's variance there.

    Tokens first stay near q, where the unknown part of a score is small, and then go everywhere.

    A uniform head's gate is constant, so pairs give only its product with v. Behind a norm the
    one-token answers settle that: they give Σ v_h, as samples would in which every gate is open.
    """
    q = rows[0]
    open_steps = rows if sphere.problem.survey.norm else rows[:0]
    differences = open_steps @ (sphere.total_values / sphere.noise)[:, 0]
    padding = ((len(open_steps), 0), (0, 0))
    x = rows[:0]
    for sine in (_SHORT, _SHORT**0.5, 1.0):
        towards = sphere.rng.standard_normal((_SAMPLES_WITHIN * len(values) * len(rows), len(rows)))
        fresh = gates.softened(tilted(q, towards @ rows, sine), sphere.rng)
        x = np.vstack([x, fresh])
        differences = np.append(differences, sphere.pair_differences(fresh, q))
        known = np.pad(gates.scores(x), padding, constant_values=_OPEN)
        scores = Linear(known[None], np.pad(with_one((x - q) @ rows.T), padding)[None])
        steps = np.vstack([open_steps, x - q])[None]
        found, misfit = fit_network(scores, Linear(steps @ values.T, steps @ rows.T), differences)
        of_scores, of_values = np.split(found.value[0], [len(rows) + 1], axis=1)
        gates = gates.plus(of_scores, rows, q)
        values = values + of_values @ rows
    _require_fit(misfit.item(), len(values))
    return gates, values, found.variance[0, :, -len(rows) :].sum(axis=1)


def _beyond(sphere: Subsphere, gates: Gates, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the part of each v outside the sphere's hidden rows, and its variance.

    Tokens have the values of q, so a step along a further direction is their only difference.
    """
    q = sphere.hidden[0]
    along, free = _split(sphere.hidden, values)
    count = _SAMPLES_BEYOND * (len(values) + 1)
    sphere.view.require(count * len(sphere.basis))
    kept = q @ along.T @ along
    length = ((1 - kept @ kept) / 2) ** 0.5  # Half of the rest sets the gates. Half is the step.
    of_free = Gates(length * gates.vectors @ free.T, gates.vectors @ kept + gates.constants)
    starts = unit(sphere.rng.standard_normal((_CANDIDATES * count, len(free))))
    x = kept + length * of_free.softened(starts, sphere.rng, _DECIDED) @ free
    x = x[_most_distinct(expit(gates.scores(x)), count)]
    steps = length * sphere.rng.choice([-1.0, 1.0], (len(sphere.basis), count))
    differences = np.empty(steps.shape)
    for at in chunks(len(steps), 2 * x.size):
        moved = x + steps[at, :, None] * sphere.basis[at, None]
        differences[at] = sphere.pair_differences(moved, q)
    found = regress(expit(gates.scores(x)), (differences / steps).T)
    variance = found.misfit.sum() / (count - len(values))
    _require_fit(length * (variance / len(steps)) ** 0.5, len(values))
    return found.solution @ sphere.basis, variance * found.variances


def _most_distinct(weights: np.ndarray, count: int) -> np.ndarray:
    """Returns the samples whose weights [samples, heads] differ most, one set of H at a time."""
    left = every = np.arange(len(weights))
    while len(every) - len(left) < count:
        _, order = scipy.linalg.qr(weights[left].T, mode="r", pivoting=True)
        left = np.delete(left, order[: weights.shape[1]])
    return np.setdiff1d(every, left)[:count]


def _split(rows: np.ndarray, values: np.ndarray) -> list[np.ndarray]:
    """Returns orthonormal rows for the span of the values, and for the rest of the rows' span."""
    return np.split(np.linalg.svd(values @ rows.T)[2] @ rows, [len(values)])


def _require_fit(misfit: float, heads: int) -> None:
    """Fails if the network misses its answers by far more than their noise."""
    # Tokens in so small a space have large scores and values, and so more than the usual noise.
    if not misfit < MISFIT_BOUND * NOISE_BOUND:
        raise Failure(
            Status.UNEXPLAINED_RESIDUAL,
            f"The {heads} heads that were found miss the answers for one last token by "
            f"{misfit:.2g} times their noise. A head was missed, or the black box is not plain "
            "attention (as with top-k or capped scores). Try another seed.",
        )
