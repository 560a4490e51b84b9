"""Growing heads that are known on a small subspace to the full width.

Move u out of the core along one new direction, or q, or both. Only a few unknowns a head then
enter the answer: a row of [W | w | v], a column of W, or a single entry. Each such small problem
is solved from zero, at core points where the heads respond differently.
"""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from jax_extract.engine import together
from jax_extract.methods.isolation.residual import Residual
from jax_extract.methods.refine import fitting
from jax_extract.model.attention import Attention
from jax_extract.model.estimate import Errors, Estimate
from jax_extract.numerics import gauss_newton as solver
from jax_extract.numerics.significance import NOISE_BOUND, Z_USUAL
from jax_extract.survey.problem import Problem

_ENTRIES_AT_ONCE = 2**21
"""Of the problems that are asked and solved together: 16 MB an array."""

_ATTEMPTS = 4
"""A problem that fits badly is asked again, each time with half the move out of the core."""

_SAMPLES_AN_UNKNOWN, _SPARE_SAMPLES = 3, 6
"""Fewer leave wrong solutions that fit as well, and too little residual to measure the error by."""

_STEPS, _FROM_ZERO = 40, 0.1
"""Heavy damping at first keeps the steps where the linearisation holds."""

_UNIFORM = 3**0.5
"""The bound of a uniform draw with an RMS of 1. Bounded draws are sure to fit under a cap."""


class _Heads(NamedTuple):
    """[W | w | v] in the coordinates of the frame, and the variance of each entry."""

    entries: Float[np.ndarray, "heads width width+2"]
    variances: Float[np.ndarray, "heads width width+2"]


class _Setting(NamedTuple):
    """The first `core` rows of `frame` span the subspace. `size` is the RMS of a
    probe's entries."""

    problem: Problem
    residual: Residual
    frame: Float[np.ndarray, "width width"]
    core: int
    size: float


class Sample(NamedTuple):
    """answer ≈ Σ_h (value_h + value_terms·θ_h) σ(score_h + score_terms·θ_h)."""

    answer: Float[np.ndarray, ""]
    scores: Float[np.ndarray, " heads"]
    values: Float[np.ndarray, " heads"]
    score_terms: Float[np.ndarray, " unknowns"]
    value_terms: Float[np.ndarray, " unknowns"]


def misfit(point: Array, sample: Sample) -> Array:
    theta = point.reshape(len(sample.scores), -1)
    shares = jax.nn.sigmoid(sample.scores + theta @ sample.score_terms)
    return shares @ (sample.values + theta @ sample.value_terms) - sample.answer


def extend(
    problem: Problem, residual: Residual, frame: np.ndarray, fit: Estimate, scale: float
) -> Estimate:
    """The heads of a core fit, at full width and in the black box's own coordinates."""
    model, width = fit.model, len(frame)
    inner, outer = np.arange(model.width), np.arange(model.width, width)
    known = np.append(inner, [width, width + 1])
    heads = _Heads(*np.zeros((2, model.heads, width, width + 2)))
    heads.entries[:, : model.width, known] = np.dstack([model.scoring, model.v])
    heads.variances[:, : model.width, known] = np.dstack(fit.errors[:3]) ** 2
    # q + u is at most three times a draw in the core, and a move outside it.
    size = min(scale, problem.view.domain.radius / (3 * (_UNIFORM * model.width**0.5 + 1)))
    setting = _Setting(problem, residual, frame, model.width, size)

    for rows, columns in (
        (outer[:, None], np.tile(known, (len(outer), 1))),
        (np.tile(inner, (len(outer), 1)), outer[:, None]),
        (np.repeat(outer, len(outer))[:, None], np.tile(outer, len(outer))[:, None]),
    ):
        heads = _solve_all(setting, heads, rows, columns)

    entries, variances = heads
    W = frame.T @ entries[:, :, :width] @ frame
    whole = Attention(W, entries[:, :, -1] @ frame, w=entries[:, :, -2] @ frame)
    parts = variances[:, :, :width].sum(axis=2), variances[:, :, -2], variances[:, :, -1]
    # Each stage inherits the errors of those before, which its own residual does not show.
    return Estimate(
        whole, Errors.even(width, *(Z_USUAL * np.sqrt(part.sum(axis=1)) for part in parts))
    )


def _solve_all(setting: _Setting, known: _Heads, rows: np.ndarray, columns: np.ndarray) -> _Heads:
    """Problem k is for the entries rows[k] × columns[k]. Those that fit badly are asked again."""
    heads = _Heads(known.entries.copy(), known.variances.copy())
    unknowns = len(heads.entries) * rows.shape[1] * columns.shape[1]
    count = _SAMPLES_AN_UNKNOWN * unknowns + _SPARE_SAMPLES
    step = max(1, _ENTRIES_AT_ONCE // (count * (len(setting.frame) + unknowns)))
    for start in range(0, len(rows), step):
        pending, typical = np.arange(start, min(start + step, len(rows))), np.inf
        together_now = len(pending)
        for attempt in range(_ATTEMPTS):
            at = rows[pending], columns[pending]
            samples = _ask(setting, known.entries, *at, count, 2.0**-attempt)
            # Retries are padded to the first batch, whose compilation they then share.
            padded = jax.tree.map(
                lambda a, n=together_now: np.resize(a, (n, *a.shape[1:])), samples
            )
            found = solver.minimise(
                misfit, np.zeros((together_now, unknowns)), padded, steps=_STEPS, damping=_FROM_ZERO
            )
            points, deviations, misfits = (each[: len(pending)] for each in found)
            for table, solved in zip(heads, (points, deviations**2), strict=True):
                shaped = solved.reshape(len(pending), len(table), rows.shape[1], columns.shape[1])
                table[:, at[0][:, :, None], at[1][:, None, :]] = shaped.swapaxes(0, 1)
            typical = min(typical, np.quantile(misfits, 0.25))  # At least a quarter converge.
            pending = pending[~(misfits < NOISE_BOUND * typical)]
            if len(pending) == 0:
                break
    return heads


def _ask(
    setting: _Setting,
    entries: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    count: int,
    move: float,
) -> Sample:
    """`count` samples of each problem. The entries that they are for are zero in `entries`."""
    rng, view, width = setting.problem.rng, setting.problem.view, len(setting.frame)
    shape, each = (len(rows), count), np.arange(len(rows))[:, None]
    u, q = np.zeros((2, *shape, width + 2))
    for tokens, moved in ((u, rows), (q, columns)):
        tokens[:, :, : setting.core] = rng.uniform(-_UNIFORM, _UNIFORM, (*shape, setting.core))
        if moved.shape[1] == 1:
            tokens[each, :, moved] = move * rng.choice([-1, 1], (len(rows), 1, count))
    u, q = setting.size * u[:, :, :width] * rng.choice([1, 2], (*shape, 1)), setting.size * q
    q[:, :, width] = 1

    copies = np.broadcast_to(np.resize(fitting.legal_copies(view), count), shape)
    sent = (tokens[:, :, :width].reshape(-1, width) @ setting.frame for tokens in (u, q))
    job = setting.residual.ask_pairs(*fitting.by_length(*sent, copies.ravel()))  # type: ignore[call-arg]
    answers = fitting.in_order(together.run(view.meter, job), copies.ravel()).reshape(shape)

    known = (u @ entries.transpose(1, 0, 2).reshape(width, -1)).reshape(*shape, len(entries), -1)
    scores = np.vecdot(known, q[:, :, None]) - np.log(copies)[:, :, None]
    u_part, q_part = (
        np.take_along_axis(t, i[:, None, :], axis=2) for t, i in ((u, rows), (q, columns))
    )
    score_terms, value_terms = (
        (u_part[..., :, None] * part[..., None, :]).reshape(*shape, -1)
        for part in (q_part, (columns == width + 1)[:, None, :])
    )
    return Sample(answers, scores, known[..., -1], score_terms, value_terms)
