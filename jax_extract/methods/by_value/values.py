"""The heads' v, down to the noise. Any error in one would leak into every other head's scores.

For one q, the gated network is fitted within the enclosure, and then along each further direction.
The enclosure holds nearly all of each b_h, so those hardly move a gate.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg
from jaxtyping import Float
from scipy.special import expit

from jax_extract.common.status import Failure, Status
from jax_extract.methods.by_value.enclosure import Enclosure, enclose
from jax_extract.methods.by_value.marking import Marked
from jax_extract.methods.by_value.network import Side, fit_network, softened
from jax_extract.methods.by_value.parting import rough_values
from jax_extract.methods.by_value.section import Section
from jax_extract.methods.stages.sphere import blocks, tilted, unit
from jax_extract.methods.stages.values import Values
from jax_extract.model.formula import Factored
from jax_extract.numerics.regression import regress_many
from jax_extract.numerics.significance import MISFIT_BOUND, NOISE_BOUND

_INSIDE, _OUTSIDE = 4, 2
"""Samples for each unknown: in the enclosure, where they are few, and along each direction."""

_NEAREST = 0.01
"""The least sine between x and q, at which scores of ±100 are soft."""

_SHORT = 0.05
"""A step along the values that moves scores of ±20 by 1, and still shows far over the noise."""

_DECIDED = 3.0
"""The spread of scores at which gates are mostly open or shut, and so tell heads apart best."""

_CHOICE = 8
"""Candidates for each token that is asked along every direction. They cost no query."""

_OPEN = 50.0
"""A score at which a gate is 1 in float64."""

_ROUGH = 0.01
"""The error that rough values leave in a weight."""


class _Gates(NamedTuple):
    """For one q, head h gives x the score `vectors`[h]·x + `constants`[h]."""

    vectors: Float[np.ndarray, "heads width"]
    constants: Float[np.ndarray, " heads"]

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return x @ self.vectors.T + self.constants


def read_values(sphere: Section) -> Values:
    enclosure = enclose(sphere.during("enclosure"))
    values = rough_values(enclosure._replace(outside=enclosure.outside.during("unmixing")))
    sphere, rows = sphere.during("values"), enclosure.rows
    gates = _rough_gates(sphere, values, rows)
    gates, values, inside = _within(sphere, gates, values, rows)
    beyond, outside = _beyond(sphere, gates, values, enclosure)
    values, errors = values + beyond, np.sqrt(inside + outside)
    sizes = np.linalg.norm(values, axis=1)[:, None, None]
    return Values(Factored(unit(values)[..., None], sizes), errors, 0.0)


def _points(sphere: Section, rows: np.ndarray, count: int) -> np.ndarray:
    """In the enclosure, at all angles from its first row, which is the q that closed it."""
    towards = sphere.rng.standard_normal((count, len(rows))) @ rows
    return tilted(rows[0], towards, _NEAREST ** sphere.rng.random(count))


def _rough_gates(sphere: Section, values: np.ndarray, rows: np.ndarray) -> _Gates:
    """By isolation, which leaves out their parts along the values."""
    section, count = sphere.without(values), 2 * _INSIDE * len(rows)
    free = _split(rows, values)[1]
    q, found = np.tile(rows[0], (count, 1)), []
    for head in range(len(values)):
        reader, x = Marked.of(section, values, [head]), _points(sphere, rows, count)
        reader = reader.but(step=_SHORT)
        logits, variances = reader.logits(x, q)
        variances = variances + (_ROUGH * (2 + 2 * np.cosh(logits))) ** 2
        features = np.append((reader.marked(x, q)[0] - q) @ free.T, np.ones((count, 1)), axis=1)
        unknowns = np.eye(features.shape[1])
        fit = regress_many(*(a[None] for a in (features, logits[None], variances[None], unknowns)))
        found.append(fit.solution[0, 0])
    vectors = np.array(found)[:, :-1] @ free
    return _Gates(vectors, np.array(found)[:, -1] - vectors @ rows[0])


def _within(
    sphere: Section, gates: _Gates, values: np.ndarray, rows: np.ndarray
) -> tuple[_Gates, np.ndarray, np.ndarray]:
    """Both, exact within the enclosure, and the squared error of each v there.

    Tokens first stay near q, where the unknown part of a score is small, and then go everywhere.

    A uniform head's gate is constant, so pairs give only its product with v. Behind a norm the
    one-token answers settle that: they give Σ v_h, as samples would in which every gate is open.
    """
    _, slope, skip = sphere.one_token
    total = ((slope - sphere.radius * skip) / sphere.noise)[:, 0]
    whole = rows if sphere.problem.survey.norm else rows[:0]
    q, count = rows[0], _INSIDE * len(values) * len(rows)
    x, shifts = np.zeros((0, len(q))), np.zeros(0)
    for sine in (_SHORT, _SHORT**0.5, 1.0):
        towards = sphere.rng.standard_normal((count, len(rows))) @ rows
        fresh = softened(tilted(q, towards, sine), *gates, sphere.rng)
        x, shifts = np.append(x, fresh, axis=0), np.append(shifts, sphere.pair_shifts(fresh, q))
        steps = (x - q) @ rows.T
        features = np.append(steps, np.ones((len(x), 1)), axis=1)
        scores = Side(
            np.pad(gates(x), ((0, len(whole)), (0, 0)), constant_values=_OPEN)[None],
            np.pad(features, ((0, len(whole)), (0, 0)))[None],
        )
        moves = np.concatenate([x - q, whole])[None]
        targets = np.append(shifts, whole @ total)[None]
        found = fit_network(scores, Side(moves @ values.T, moves @ rows.T), targets)
        b, c, v = np.split(found.unknowns[0], [len(rows), len(rows) + 1], axis=1)
        gates = _Gates(gates.vectors + b @ rows, gates.constants + c[:, 0] - b @ rows @ q)
        values = values + v @ rows
    _require_fit(found.misfit.item(), len(values))
    return gates, values, found.variances[0, :, -len(rows) :].sum(axis=1)


def _beyond(
    sphere: Section, gates: _Gates, values: np.ndarray, enclosure: Enclosure
) -> tuple[np.ndarray, np.ndarray]:
    """The part of each v outside the enclosure, and its squared error.

    Tokens have the values of q, so a step along a further direction is all that shifts them.
    """
    rng, rows, outside = sphere.rng, enclosure.rows, enclosure.outside.basis
    (along, free), q, count = _split(rows, values), rows[0], _OUTSIDE * (len(values) + 1)
    sphere.view.require(count * len(outside))
    kept = q @ along.T @ along
    length = ((1 - kept @ kept) / 2) ** 0.5
    starts = unit(rng.standard_normal((_CHOICE * count, len(free))))
    x = softened(starts, length * gates.vectors @ free.T, gates(kept), rng, _DECIDED)
    x = kept + length * x @ free
    x = x[_most_telling(expit(gates(x)), count)]
    steps = length * rng.choice([-1.0, 1.0], (len(outside), count))
    parts = blocks(len(outside), 2 * x.size)
    shifts = [sphere.pair_shifts(x + steps[at, :, None] * outside[at, None], q) for at in parts]
    slopes, inverse = np.concatenate(shifts) / steps, np.linalg.pinv(weights := expit(gates(x)))
    found = slopes @ inverse.T
    variance = np.sum((slopes - found @ weights.T) ** 2) / (count - len(values))
    _require_fit(length * (variance / len(outside)) ** 0.5, len(values))
    return found.T @ outside, variance * np.sum(inverse**2, axis=1)


def _most_telling(weights: Float[np.ndarray, "samples heads"], count: int) -> np.ndarray:
    """The samples whose weights differ most, a set of as many as there are heads at a time."""
    left, heads = np.arange(len(weights)), weights.shape[1]
    while len(weights) - len(left) < count:
        order = scipy.linalg.qr(weights[left].T, mode="r", pivoting=True)[1]
        left = np.delete(left, order[:heads])
    return np.setdiff1d(np.arange(len(weights)), left)[:count]


def _split(rows: np.ndarray, values: np.ndarray) -> list[np.ndarray]:
    """Orthonormal rows for the span of the values, and for the rest of the enclosure."""
    return np.split(np.linalg.svd(values @ rows.T)[2] @ rows, [len(values)])


def _require_fit(misfit: float, heads: int) -> None:
    """Tokens in the enclosure have large scores and values, and so more than the usual noise."""
    if not misfit < MISFIT_BOUND * NOISE_BOUND:
        raise Failure(
            Status.UNEXPLAINED_RESIDUAL,
            f"The {heads} heads that were found miss the answers for one last token by "
            f"{misfit:.2g} times their noise. A head was missed, or the black box is not plain "
            "attention (as with top-k or capped scores). Try another seed.",
        )
