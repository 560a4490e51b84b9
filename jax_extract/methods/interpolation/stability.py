"""How errors in the answers carry over to the weights, from the model and the queries alone.

Perturb R = Σ_h a_h / (m + r_h), where a_h = c_h r_h. To first order δR = N/Q², where
Q(m) = Π (m + r_h) and N is the polynomial through the samples δR(m)·Q(m)². The value and the slope
of N at each pole give δr_h and δa_h. Every term is a product, so it is summed in logarithms, and
float64 serves however ill-conditioned the decoding.
"""

import mpmath
import numpy as np
from scipy.special import gammaln, logsumexp

from jax_extract.engine.queries import Pairs, paired_dot
from jax_extract.methods.interpolation.schedule import Schedule
from jax_extract.model.attention import Attention
from jax_extract.model.estimate import Errors, Estimate
from jax_extract.numerics.arithmetic import each, to_float
from jax_extract.survey.problem import Problem

_HIGHER_ORDERS = 2  # The first-order bound is doubled to cover them, below the noise limit.
_LINEAR_RANGE = 0.05  # First order is trusted while errors are under this share of every gap.
_ENTRIES_AT_ONCE = 2**20  # The terms that are summed together take 8 MB an array.


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def analyse(
    problem: Problem, model: Attention, schedule: Schedule, pairs: Pairs, margin: float
) -> tuple[Errors, dict[str, float]]:
    """Returns bounds on the model's errors if each answer is within 1, and the diagnostics.

    With answers within τ ≤ `noise_limit`, the error is at most `stability_constant`·τ.
    """
    width = schedule.width
    scores, gaps, values = _true_decodings(model, pairs)
    step = max(width, _ENTRIES_AT_ONCE // (2 * model.heads**2))
    chunks = (slice(start, start + step) for start in range(0, len(pairs), step))
    parts = zip(*(_log_gains(scores[at], gaps[at], values[at]) for at in chunks), strict=True)
    log_score, log_score_by_baseline, log_value, log_sum = map(np.concatenate, parts)

    # Each decoding also inherits the error of its baseline, which is 1 if that was asked.
    u_inverse = np.linalg.inv(pairs.u[:width])
    log_baseline = np.zeros((len(pairs.q), 1))
    if schedule.baselines == 1:
        terms = np.log(2 * abs(pairs.q[1:] @ u_inverse)) + log_sum[:width]
        log_baseline[1:, 0] = logsumexp(terms, axis=1)
    log_score = np.logaddexp(log_score, log_score_by_baseline + log_baseline[pairs.columns])
    log_value += np.log(2)

    # Undoing the bases multiplies the errors of the table by the norms of their inverses.
    q_inverse = np.linalg.inv(schedule.lifted(pairs.q[: schedule.columns]))
    table = _norms_from_logs(log_score[: width * schedule.columns]) * np.linalg.norm(u_inverse, 2)
    W = table * np.linalg.norm(q_inverse[:width], 2)
    w = table * np.linalg.norm(q_inverse[width:])
    v = _norms_from_logs(log_value[:width]) * np.linalg.norm(u_inverse, 2)
    biases = np.linalg.norm(q_inverse, 2) * schedule.columns**0.5 * schedule.affine
    bounds = Errors.even(width, W, w, v, linear=biases + v.sum(), offset=biases)
    constant = _HIGHER_ORDERS * Estimate(model, bounds).error

    # An error must not close a gap between poles, cancel a value, or undo a match of three scores.
    nearest = np.min(abs(gaps) + np.diag(np.full(model.heads, np.inf)), axis=2)
    room = np.minimum(nearest, np.clip(margin / 3, 0, 1))
    log_share = max(np.max(log_score - np.log(room)), np.max(log_value - np.log(abs(values))))
    noise_limit = _LINEAR_RANGE * mpmath.exp(-log_share) if log_share < np.inf else 0.0
    bearable = min(problem.aim / constant, noise_limit)
    digits = mpmath.ceil(mpmath.log10(problem.survey.spread / bearable)) if bearable else np.inf
    return bounds, {
        "stability_constant": float(constant),
        "noise_limit": float(noise_limit),
        "pole_separation": float(nearest.min()),
        "matching_margin": margin,
        "digits_needed": float(digits),
    }


def _norms_from_logs(logs: np.ndarray) -> np.ndarray:
    """Returns the norm of each column of exp(logs), as an `mpf`, since a float could overflow."""
    return each(mpmath.exp, logsumexp(2 * logs, axis=0) / 2)


def _true_decodings(model: Attention, pairs: Pairs) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each decoding's scores by this model, their differences, and its values."""
    lifted = np.column_stack([pairs.q, np.ones(len(pairs.q))])
    scoring = model.scoring

    def scores_by(matrix: np.ndarray) -> np.ndarray:
        return paired_dot(pairs.u @ to_float(matrix), lifted, pairs.rows, pairs.columns)

    # Subtracting before rounding to float64 keeps nearly equal heads apart.
    gaps = np.zeros((len(pairs), model.heads, model.heads))
    for g, h in zip(*np.triu_indices(model.heads, 1), strict=True):
        gaps[:, g, h] = scores_by(scoring[h] - scoring[g])
    scores = np.stack([scores_by(matrix) for matrix in scoring], axis=1)
    return scores, gaps - gaps.swapaxes(1, 2), (pairs.u @ to_float(model.v).T)[pairs.rows]


def _log_gains(scores: np.ndarray, gaps: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, ...]:
    """Returns the logarithms of four errors of each decoding, for samples that are within 1.

    They are the largest δs_h, the δs_h if all samples move by 1 together, the largest δc_h, and the
    largest δ(Σ_h c_h).
    """
    heads = scores.shape[1]
    m = np.arange(1.0, 2 * heads + 1)
    r = np.exp(scores)[:, :, None]
    logs = np.log(m + r)
    # |Q(m)² / Π_{k≠m} (m − k)|, the part of each Lagrange term that is the same at every pole.
    common = 2 * logs.sum(axis=1) - gammaln(m) - gammaln(2 * heads + 1 - m)
    between_poles = r * np.expm1(gaps) + np.diag(np.full(heads, np.inf))
    slope_of_Q = np.sum(np.log(abs(between_poles)), axis=2, where=~np.eye(heads, dtype=bool))
    at_pole = logs.sum(axis=2) - 2 * slope_of_Q
    terms = common[:, None] - logs + at_pole[:, :, None]

    to_score = -np.log(abs(values)) - 2 * scores
    score = logsumexp(terms, axis=2) + to_score
    # The logarithmic derivative of each term at its pole.
    slopes = np.sum(1 / (m + r), axis=2, keepdims=True) - 1 / (m + r) - 1 / r
    slopes += 2 * np.sum(1 / between_poles, axis=2, keepdims=True)
    value = logsumexp(terms + np.log(abs(slopes)), axis=2) - scores
    at_zero = gammaln(2 * heads + 1) - np.log(m) - 2 * scores.sum(axis=1, keepdims=True)
    return score, at_pole + to_score, value, logsumexp(common + at_zero, axis=1)
