"""Extends heads that are known on a small subspace to the full width.

Move u out of the subspace along one new direction, or q, or both. Only a few unknowns a head then
enter the answer: a row of [W | w | v], a column of W, or a single entry. Each such small problem is
solved from zero, at points of the subspace where the heads respond differently.
"""

from typing import NamedTuple

import jax
import numpy as np

from jax_extract.engine.store import legal_copies
from jax_extract.methods.isolation.probes import Residual
from jax_extract.model.attention import Attention
from jax_extract.model.estimate import Errors, Estimate
from jax_extract.numerics.gauss_newton import Options, minimise
from jax_extract.numerics.significance import NOISE_BOUND, Z_USUAL
from jax_extract.survey.problem import Problem

_ENTRIES_AT_ONCE = 2**21  # The problems that are asked and solved together take 16 MB an array.
_MOVES = (1, 1 / 2, 1 / 4, 1 / 8)  # A problem that fits badly is asked again, with a smaller move.
_SAMPLES_AN_UNKNOWN = 3  # Fewer leave wrong solutions that fit as well.
_SPARE_SAMPLES = 6  # These leave enough residual to measure the error by.
_UNIFORM = 3**0.5  # The bound of a uniform draw with an RMS of 1. Such draws fit under a cap.

# From zero, a problem that converges at all takes fewer steps. Heavy damping at first keeps them
# where the linearisation holds.
_DESCENT = Options(steps=40, damping=0.1, batched=True)


class _Sample(NamedTuple):
    """answer ≈ Σ_h (value_h + value_terms·θ_h) σ(score_h + score_terms·θ_h), for unknown θ."""

    answer: np.ndarray
    scores: np.ndarray
    values: np.ndarray
    score_terms: np.ndarray
    value_terms: np.ndarray


def _misfit(point: jax.Array, sample: _Sample) -> jax.Array:
    theta = point.reshape(len(sample.scores), -1)
    gates = jax.nn.sigmoid(sample.scores + theta @ sample.score_terms)
    return gates @ (sample.values + theta @ sample.value_terms) - sample.answer


def extend(
    problem: Problem, residual: Residual, frame: np.ndarray, fit: Estimate, scale: float
) -> Estimate:
    """Returns at full width the heads that were fitted on the first rows of a rotation, `frame`."""
    width = len(frame)
    inner = fit.model.width
    # [W | w | v] in the coordinates of the frame, and the standard error of each entry.
    entries, errors = np.zeros((2, fit.model.heads, width, width + 2))
    fitted = [*range(inner), width, width + 1]
    entries[:, :inner, fitted] = np.dstack([fit.model.scoring, fit.model.v])
    errors[:, :inner, fitted] = np.dstack(fit.errors[:3])
    # q + u is at most three times a draw in the subspace, and a move out of it.
    size = min(scale, problem.view.domain.radius / (3 * (_UNIFORM * inner**0.5 + 1)))

    def ask(rows: np.ndarray, columns: np.ndarray, count: int, move: float) -> _Sample:
        """Returns `count` samples for each problem. Its unknown entries are still zero."""
        shape = (len(rows), count)
        u, q = np.zeros((2, *shape, width + 2))
        for tokens, moved in ((u, rows[:, 0]), (q, columns[:, 0])):
            tokens[..., :inner] = size * problem.rng.uniform(-_UNIFORM, _UNIFORM, (*shape, inner))
            if moved[0] >= inner:
                signs = problem.rng.choice([-1, 1], shape)
                tokens[range(len(rows)), :, moved] = size * move * signs
        u = u[..., :width] * problem.rng.choice([1, 2], (*shape, 1))
        q[..., width] = 1
        copies = np.broadcast_to(np.resize(legal_copies(problem.view), count), shape)
        sent_u, sent_q = (tokens[..., :width].reshape(-1, width) @ frame for tokens in (u, q))
        answers = residual.ask_mixed(sent_u, sent_q, copies.ravel()).reshape(shape)
        known = np.tensordot(u, entries, (2, 1))
        scores = np.vecdot(known, q[:, :, None]) - np.log(copies)[..., None]
        u_terms = np.take_along_axis(u, rows[:, None], axis=2)
        score_terms = u_terms * np.take_along_axis(q, columns[:, None], axis=2)
        value_terms = u_terms * (columns == width + 1)[:, None]
        return _Sample(answers, scores, known[..., -1], score_terms, value_terms)

    def solve(rows: np.ndarray, columns: np.ndarray, count: int) -> None:
        """Fills in entries[:, rows[k], columns[k]] for each problem k."""
        samples = ask(rows, columns, count, _MOVES[0])
        starts = np.zeros((len(rows), len(entries) * rows.shape[1]))
        typical = np.inf
        for move in [*_MOVES[1:], None]:
            # A retry solves the whole batch again, and so needs no new compilation.
            *found, misfits = minimise(_misfit, starts, samples, _DESCENT)
            typical = min(typical, np.quantile(misfits, 0.25))  # At least a quarter converge.
            bad = ~(misfits < NOISE_BOUND * typical)
            if move is None or not bad.any():
                break
            for old, new in zip(samples, ask(rows[bad], columns[bad], count, move), strict=True):
                old[bad] = new
        for table, solved in zip((entries, errors), found, strict=True):
            table[:, rows, columns] = solved.reshape(len(rows), len(table), -1).swapaxes(0, 1)

    outer = np.arange(inner, width)[:, None]
    single_entries = np.repeat(outer, len(outer), axis=0), np.tile(outer, (len(outer), 1))
    for indices in ((outer, fitted), (range(inner), outer), single_entries):
        rows, columns = np.broadcast_arrays(*indices)
        unknowns = len(entries) * rows.shape[1]
        count = _SAMPLES_AN_UNKNOWN * unknowns + _SPARE_SAMPLES
        step = max(1, _ENTRIES_AT_ONCE // (count * (width + unknowns)))
        for start in range(0, len(rows), step):
            solve(rows[start : start + step], columns[start : start + step], count)

    W = frame.T @ entries[..., :width] @ frame
    whole = Attention(W, entries[..., -1] @ frame, w=entries[..., -2] @ frame)
    # Each stage inherits the errors of those before, which its own residual does not show.
    parts = np.split(Z_USUAL * errors, [width, width + 1], axis=2)
    return Estimate(whole, Errors.even(width, *(np.linalg.norm(p, axis=(1, 2)) for p in parts)))
