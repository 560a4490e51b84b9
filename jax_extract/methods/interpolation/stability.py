"""How errors in the answers reach the parameters, from the recovered model and the queries alone.

Perturb R = Σ_h a_h / (m + r_h), where a_h = c_h r_h. To first order δR = N/Q², with
Q(m) = Π (m + r_h) and N the polynomial through the samples δR(m)·Q(m)². Reading N and its slope
at each pole gives δr_h and δa_h. Every term is a product, so it is summed in logarithms, and
float64 serves however ill-conditioned the decoding.
"""

import dataclasses
import math

import mpmath
import numpy as np
from scipy.special import gammaln, logsumexp

from jax_extract.engine.queries import Pairs, paired_dot
from jax_extract.methods.interpolation.schedule import Schedule
from jax_extract.model.attention import Attention
from jax_extract.model.estimate import Errors, Estimate
from jax_extract.numerics.arithmetic import Real, each, to_float

_HIGHER_ORDERS = 2
"""C is this times the first-order bound, which covers the higher orders below the noise limit."""

_ENTRIES_AT_ONCE = 2**20
"""Of the terms that are summed together: 8 MB an array."""

_LINEAR_RANGE = 0.05
"""First order is trusted while errors stay under this share of every gap that they could close."""


@dataclasses.dataclass(frozen=True)
class Stability:
    """With answers within τ ≤ `noise_limit`, the parameter error is at most `constant`·τ."""

    errors: Errors
    """Bounds on each part's error, for τ = 1."""
    constant: Real
    noise_limit: Real
    pole_separation: float

    def errors_at(self, noise: Real) -> Errors:
        return Errors(*(part * noise for part in self.errors))

    def digits_for(self, error: float, answer_size: float) -> float:
        """The significant digits that answers of this size need, for an error this small."""
        noise = min(error / self.constant, self.noise_limit)
        return float(mpmath.ceil(mpmath.log10(answer_size / noise))) if noise else math.inf


def analyse(model: Attention, schedule: Schedule, pairs: Pairs, margin: float) -> Stability:
    """Bound the effect of answers within 1 on the model that this schedule gives."""
    width, n = schedule.width, schedule.columns
    step = max(width, _ENTRIES_AT_ONCE // (2 * model.heads**2))
    scores, gaps, values = _decodings(model, pairs)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        chunks = (np.s_[start : start + step] for start in range(0, len(pairs), step))
        parts = [_log_gains(scores[at], gaps[at], values[at]) for at in chunks]
        score, shift, value, total = map(np.concatenate, zip(*parts, strict=True))

        # Each decoding also inherits the error of its baseline f([q]).
        baseline = np.zeros(len(pairs.q))
        inverse = np.linalg.inv(pairs.u[:width])
        if schedule.baselines == 1:
            reach = np.log(abs(pairs.q[1:] @ inverse))
            baseline[1:] = logsumexp(reach + total[:width] + math.log(2), axis=1)
        inherited = baseline[pairs.columns, None]
        score = np.logaddexp(score, shift + inherited)
        value = value + math.log(2)

        nearest = np.min(abs(gaps) + np.diag(np.full(model.heads, np.inf)), axis=2)
        # A match adds three scores, so each has a third of the margin.
        room = np.minimum(np.minimum(nearest, 1), max(margin, 0) / 3)
        closing = max(np.max(score - np.log(room)), np.max(value - np.log(abs(values))))
        left = np.linalg.norm(inverse, 2)
        right = np.linalg.inv(schedule.lifted(pairs.q[:n]))
        table = each(mpmath.exp, logsumexp(2 * score[: width * n], axis=0) / 2) * left
        v = each(mpmath.exp, logsumexp(2 * value[:width], axis=0) / 2) * left

    biases = np.linalg.norm(right, 2) * n**0.5 * schedule.affine
    errors = Errors.even(
        width,
        W=table * np.linalg.norm(right[:width], 2),
        w=table * np.linalg.norm(right[width:]),
        v=v,
        linear=biases + v.sum(),
        offset=biases,
    )
    return Stability(
        errors,
        constant=_HIGHER_ORDERS * Estimate(model, errors).error,
        noise_limit=_LINEAR_RANGE * mpmath.exp(-closing) if closing < math.inf else 0.0,
        pole_separation=float(nearest.min()),
    )


def _decodings(model: Attention, pairs: Pairs) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each decoding's scores, their differences, and its values."""
    lifted = np.column_stack([pairs.q, np.ones(len(pairs.q))])
    matrices = model.scoring

    def table(matrix: np.ndarray) -> np.ndarray:
        return paired_dot(pairs.u @ to_float(matrix), lifted, pairs.rows, pairs.columns)

    # Subtracting before rounding to float64 keeps nearly equal heads apart.
    gaps = np.zeros((len(pairs), model.heads, model.heads))
    for g, h in zip(*np.triu_indices(model.heads, 1), strict=True):
        gaps[:, g, h] = table(matrices[h] - matrices[g])
    scores = np.stack([table(matrix) for matrix in matrices], axis=1)
    return scores, gaps - gaps.swapaxes(1, 2), (pairs.u @ to_float(model.v).T)[pairs.rows]


def _log_gains(scores: np.ndarray, gaps: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, ...]:
    """Logs of the largest δs_h for samples within 1, of δs_h when all samples shift by 1, of the
    largest δc_h, and of the largest δ(Σ c_h)."""
    heads = scores.shape[1]
    m = np.arange(1.0, 2 * heads + 1)
    r = np.exp(scores)
    distances = m + r[:, :, None]
    logs = np.log(distances)
    # |Q(m)² / Π_{k≠m} (m − k)|, the part of each Lagrange term that no pole changes.
    common = 2 * logs.sum(axis=1) - gammaln(m) - gammaln(2 * heads + 1 - m)
    between = r[:, :, None] * np.expm1(gaps) + np.diag(np.full(heads, np.inf))
    slope = np.sum(np.log(abs(between)), axis=2, where=~np.eye(heads, dtype=bool))
    at_pole = logs.sum(axis=2) - 2 * slope
    terms = common[:, None] - logs + at_pole[:, :, None]

    per_score = -np.log(abs(values)) - 2 * scores
    score = logsumexp(terms, axis=2) + per_score
    inverses = 1 / distances
    bend = inverses.sum(axis=2, keepdims=True) - inverses + 2 * np.sum(1 / between, 2)[:, :, None]
    value = logsumexp(terms + np.log(abs(bend - 1 / r[:, :, None])), axis=2) - scores
    at_zero = gammaln(2 * heads + 1) - np.log(m) - 2 * scores.sum(axis=1, keepdims=True)
    return score, at_pole + per_score, value, logsumexp(common + at_zero, axis=1)
