"""Growing heads that are known on a small subspace to the full width.

Move u out of the core along one new direction, or q, or both. Only a few unknowns a head then
enter the answer: a row of [W | w | v], a column of W, or a single entry. Each such small problem
is solved from zero by Gauss–Newton, at core points where the heads respond differently.
"""

import dataclasses

import numpy as np
from jaxtyping import Float
from scipy.special import expit

from jax_extract.arithmetic import rms
from jax_extract.canonical import Attention
from jax_extract.recovery.descent import Fit
from jax_extract.recovery.method import Candidate, Errors, Problem
from jax_extract.recovery.polish import COPIES
from jax_extract.recovery.residual import Residual

_ENTRIES_AT_ONCE = 2**21
_ATTEMPTS = 4


@dataclasses.dataclass(frozen=True)
class _Growth:
    """`heads` is [W | w | v] in the coordinates of `frame`, whose first `core` are known."""

    problem: Problem
    residual: Residual
    frame: Float[np.ndarray, "width width"]
    heads: Float[np.ndarray, "heads width width+2"]
    variances: Float[np.ndarray, "heads width width+2"]
    core: int
    scale: float


def extend(
    problem: Problem, residual: Residual, frame: np.ndarray, fit: Fit, scale: float
) -> Candidate:
    """The heads of a core fit, at full width and in the black box's own coordinates."""
    (count, core, _), width = fit.heads.shape, len(frame)
    inner, outer = np.arange(core), np.arange(core, width)
    known = np.append(inner, [width, width + 1])
    heads, variances = np.zeros((2, count, width, width + 2))
    heads[:, :core, known], variances[:, :core, known] = fit.heads, fit.head_errors**2
    growth = _Growth(problem, residual, frame, heads, variances, core, scale)

    _solve_all(growth, outer[:, None], np.tile(known, (len(outer), 1)))
    _solve_all(growth, np.tile(inner, (len(outer), 1)), outer[:, None])
    _solve_all(growth, np.repeat(outer, len(outer))[:, None], np.tile(outer, len(outer))[:, None])

    W = frame.T @ heads[:, :, :width] @ frame
    model = Attention(W, heads[:, :, -1] @ frame, w=heads[:, :, -2] @ frame)
    parts = variances[:, :, :width].sum(axis=2), variances[:, :, -2], variances[:, :, -1]
    # Each stage inherits the errors of those before, which its own residual does not show.
    return Candidate(model, Errors(*(3 * np.sqrt(part.sum(axis=1)) for part in parts)))


def _solve_all(growth: _Growth, rows: np.ndarray, columns: np.ndarray) -> None:
    """Problem k is for the entries rows[k] × columns[k]. Those that fit badly are asked again."""
    if len(rows) == 0:
        return
    unknowns = len(growth.heads) * rows.shape[1] * columns.shape[1]
    samples = 3 * unknowns + 6
    step = max(1, _ENTRIES_AT_ONCE // (samples * (len(growth.frame) + unknowns)))
    for start in range(0, len(rows), step):
        pending = np.arange(start, min(start + step, len(rows)))
        typical = np.inf
        for attempt in range(_ATTEMPTS):
            misfits = _solve(
                growth, rows[pending], columns[pending], samples * (1 + attempt), attempt
            )
            typical = min(typical, np.quantile(misfits, 0.25))
            pending = pending[~(misfits < 8 * typical)]
            if len(pending) == 0:
                break


def _solve(
    growth: _Growth, rows: np.ndarray, columns: np.ndarray, samples: int, attempt: int
) -> np.ndarray:
    """Ask and solve a batch of problems, write their entries, and return their misfits."""
    heads, rng, width = growth.heads, growth.problem.rng, len(growth.frame)
    count, each = len(rows), np.arange(len(rows))[:, None]
    at = np.s_[:, rows[:, :, None], columns[:, None, :]]
    heads[at] = 0

    u, q = np.zeros((2, count, samples, width + 2))
    for tokens, moved in ((u, rows), (q, columns)):
        tokens[:, :, : growth.core] = rng.uniform(-1.7, 1.7, (count, samples, growth.core))
        if moved.shape[1] == 1:
            tokens[each, :, moved] = rng.choice([-1, 1], (count, 1, samples)) / 2**attempt
    u *= rng.choice([1, 2], (count, samples, 1))
    size = min(growth.scale, growth.problem.meter.reach / (5.1 * growth.core**0.5 + 3))
    u, q = size * u[:, :, :width], size * q
    q[:, :, width] = 1

    copies = np.resize(COPIES, samples)
    answers = np.empty((count, samples))
    for m in COPIES:
        moves, lasts = (
            tokens[:, copies == m, :width].reshape(-1, width) @ growth.frame for tokens in (u, q)
        )
        answers[:, copies == m] = growth.residual.ask(moves, lasts, m).reshape(count, -1)

    known = (u @ heads.transpose(1, 0, 2).reshape(width, -1)).reshape(
        count, samples, len(heads), -1
    )
    scores, values = np.vecdot(known, q[:, :, None]) - np.log(copies)[:, None], known[..., -1]
    is_value = (columns == width + 1)[:, None, :]
    u_part, q_part = (
        np.take_along_axis(t, i[:, None, :], axis=2) for t, i in ((u, rows), (q, columns))
    )
    score_terms, value_terms = (
        (u_part[..., :, None] * part[..., None, :]).reshape(count, samples, -1)
        for part in (q_part, is_value)
    )
    solution, variances, misfits = _gauss_newton(answers, scores, values, score_terms, value_terms)
    shape = (len(heads), count, rows.shape[1], columns.shape[1])
    heads[at], growth.variances[at] = (
        a.swapaxes(0, 1).reshape(shape) for a in (solution, variances)
    )
    return misfits


def _gauss_newton(
    answers: Float[np.ndarray, "problems samples"],
    scores: Float[np.ndarray, "problems samples heads"],
    values: Float[np.ndarray, "problems samples heads"],
    score_terms: Float[np.ndarray, "problems samples unknowns"],
    value_terms: Float[np.ndarray, "problems samples unknowns"],
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fit answers ≈ Σ_h (value_h + value_terms·θ_h) σ(score_h + score_terms·θ_h)."""
    count, samples, heads = scores.shape
    theta = np.zeros((count, heads, score_terms.shape[2]))
    for step in range(30):
        share = expit(scores + score_terms @ theta.swapaxes(1, 2))
        value = values + value_terms @ theta.swapaxes(1, 2)
        residual = answers - np.vecdot(share, value)
        jacobian = (value * share * (1 - share))[..., None] * score_terms[:, :, None]
        jacobian = (jacobian + share[..., None] * value_terms[:, :, None]).reshape(
            count, samples, -1
        )
        scales = np.linalg.norm(jacobian, axis=1, keepdims=True) + 1e-150
        scaled = jacobian / scales
        # Heavy damping at first keeps the steps where the linearisation holds.
        damping = max(0.1 / 3**step, 1e-14) * np.eye(scaled.shape[2])
        inverse = np.linalg.inv(scaled.swapaxes(1, 2) @ scaled + damping)
        change = (residual[:, None] @ scaled @ inverse / scales).reshape(theta.shape)
        leap = abs(score_terms @ change.swapaxes(1, 2)).max(axis=(1, 2))
        theta += change / np.maximum(1, leap)[:, None, None]
        if step > 12 and rms(leap) < 1e-14:
            break
    misfits = np.sqrt(np.sum(residual**2, axis=1) / (samples - theta[0].size))
    variances = np.diagonal(inverse, axis1=1, axis2=2) / scales[:, 0] ** 2 * misfits[:, None] ** 2
    return theta, variances.reshape(theta.shape), misfits
