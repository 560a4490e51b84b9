"""The heads' v, down to the noise. Any error in one would leak into every other head's scores.

For one q, the gated network is fitted within the enclosure, and then along each further direction.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jax_extract.model.formula import Factored
from jax_extract.recovery.by_value.enclosure import Enclosure, enclose
from jax_extract.recovery.by_value.marking import Marked
from jax_extract.recovery.by_value.network import Side, Solution, fit_network, softened
from jax_extract.recovery.by_value.parting import rough_values
from jax_extract.recovery.by_value.section import Section
from jax_extract.recovery.significance import GROSS, SLACK
from jax_extract.recovery.unmixing.regression import regress
from jax_extract.recovery.unmixing.sphere import blocks, tilted, unit
from jax_extract.recovery.unmixing.values import Values
from jax_extract.status import Failure, Status

_INSIDE, _OUTSIDE = 4, 2
"""Samples for each unknown: in the enclosure, where they are few, and along each direction."""

_NEAREST = 0.01
"""The least sine between x and q, at which scores of ±100 are soft."""

_STEP = 0.3
"""The sine along a further direction. The enclosure holds nearly all of each b_h, so this hardly
moves a gate; and it shortens the rest of a token by only 5%."""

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
    beyond = _beyond(sphere, gates, values, enclosure)
    values = values + beyond.unknowns[..., 1].T @ enclosure.outside.basis
    errors = np.sqrt(inside + beyond.variances[..., 1].sum(axis=0))
    sizes = np.linalg.norm(values, axis=1)[:, None, None]
    return Values(Factored(unit(values)[..., None], sizes), errors, 0.0)


def _points(sphere: Section, rows: np.ndarray, count: int) -> np.ndarray:
    """In the enclosure, at all angles from its first row, which is the q that closed it."""
    towards = sphere.rng.standard_normal((count, len(rows))) @ rows
    return tilted(rows[0], towards, _NEAREST ** sphere.rng.random(count))


def _rough_gates(sphere: Section, values: np.ndarray, rows: np.ndarray) -> _Gates:
    """By isolation, which leaves out their parts along the values."""
    section, count = sphere.without(values), 2 * _INSIDE * len(rows)
    free = np.linalg.svd(rows @ section.hidden.T)[0][:, len(values) :].T @ rows
    q, found = np.tile(rows[0], (count, 1)), []
    for head in range(len(values)):
        reader, x = Marked.of(section, values, [head]), _points(sphere, rows, count)
        reader = reader.but(gain=reader.gain, step=0.05)
        logits, variances = reader.logits(x, q)
        variances = variances + (_ROUGH * (2 + 2 * np.cosh(logits))) ** 2
        features = np.append((reader.marked(x, q)[0] - q) @ free.T, np.ones((count, 1)), axis=1)
        unknowns = np.eye(features.shape[1])
        fit = regress(*(a[None] for a in (features, logits[None], variances[None], unknowns)))
        found.append(fit.solution[0, 0])
    vectors = np.array(found)[:, :-1] @ free
    return _Gates(vectors, np.array(found)[:, -1] - vectors @ rows[0])


def _within(
    sphere: Section, gates: _Gates, values: np.ndarray, rows: np.ndarray
) -> tuple[_Gates, np.ndarray, np.ndarray]:
    """Both, exact within the enclosure, and the squared error of each v there.

    Tokens first stay near q, where the unknown part of a score is small, and then go everywhere.
    """
    q, count = rows[0], _INSIDE * len(values) * len(rows)
    x, shifts = np.zeros((0, len(q))), np.zeros(0)
    for sine in (0.05, 0.2, 1.0):
        towards = sphere.rng.standard_normal((count, len(rows))) @ rows
        fresh = softened(tilted(q, towards, sine), *gates, sphere.rng)
        x, shifts = np.append(x, fresh, axis=0), np.append(shifts, sphere.pair_shifts(fresh, q))
        steps = (x - q) @ rows.T
        scores = Side(gates(x)[None], np.append(steps, np.ones((len(x), 1)), axis=1)[None])
        found = fit_network(scores, Side((x - q)[None] @ values.T, steps[None]), shifts[None])
        b, c, v = np.split(found.unknowns[0], [len(rows), len(rows) + 1], axis=1)
        gates = _Gates(gates.vectors + b @ rows, gates.constants + c[:, 0] - b @ rows @ q)
        values = values + v @ rows
    _require_fit(found, len(values))
    return gates, values, found.variances[0, :, -len(rows) :].sum(axis=1)


def _beyond(sphere: Section, gates: _Gates, values: np.ndarray, enclosure: Enclosure) -> Solution:
    """Each head's b and v along each direction outside the enclosure."""
    rng, rows, outside = sphere.rng, enclosure.rows, enclosure.outside.basis
    q, count, cosine = rows[0], _OUTSIDE * 2 * (len(values) + 1), (1 - _STEP**2) ** 0.5
    sphere.view.require(count * len(outside))
    towards = rng.standard_normal((count, len(rows))) @ rows
    x = cosine * softened(unit(towards), cosine * gates.vectors, gates.constants, rng)
    steps = _STEP * rng.choice([-1.0, 1.0], (len(outside), count, 1))
    parts = blocks(len(outside), 2 * x.size)
    shifts = [sphere.pair_shifts(x + steps[at] * outside[at, None], q) for at in parts]
    scores, known = Side(gates(x)[None], steps), Side((x - q)[None] @ values.T, steps)
    _require_fit(found := fit_network(scores, known, np.concatenate(shifts)), len(values))
    return found


def _require_fit(found: Solution, heads: int) -> None:
    """Tokens in the enclosure have large scores and values, and so more than the usual noise."""
    if not (misfit := found.misfit.max()) < GROSS * SLACK:
        raise Failure(
            Status.UNEXPLAINED_RESIDUAL,
            f"The {heads} heads that were found miss the answers for one last token by "
            f"{misfit:.2g} times their noise. A head was missed, or the black box is not plain "
            "attention (as with top-k or capped scores). Try another seed.",
        )
