"""Every output of a layer, once its heads' score matrices are known.

Each output is linear in the heads' mean tokens y_h:

    f(X) = offset + (skip + Σ_h v_h)·q + Σ_h v_h·(y_h − q)

One-token queries give the first two terms, and a least-squares fit on about H·d more the rest.
"""

import dataclasses

import numpy as np
import scipy.linalg

from jax_extract import arithmetic, canonical, limits
from jax_extract.arithmetic import matmul, norm, rms
from jax_extract.engine.meter import Meter
from jax_extract.recovery.check import telling_sizes
from jax_extract.recovery.geometry import simplex
from jax_extract.recovery.method import Candidate, Problem

_LENGTH = 3
"""Two tokens cannot tell (W, v) from (−W, −v) beside a uniform head."""


def read_outputs(meter: Meter, problem: Problem, scalar: Candidate) -> Candidate:
    """Fit v, skip and offset for every output. `meter` asks for whole output vectors."""
    model, width, rng = scalar.model, meter.width, problem.rng
    unknowns = model.heads * width
    count = unknowns + unknowns // 10 + 32
    limits.require_memory(24 * count * (unknowns + (meter.oracle.outputs or 1)))

    offset = meter.ask(np.zeros((1, 1, width)))[0]
    tokens = meter.within_reach(max(problem.survey.scale, 1) * simplex(rng, width)[:, None])
    linear = arithmetic.least_squares(tokens[:, 0], meter.ask(tokens) - offset)

    X = meter.within_reach(_sequences(problem, model, count))
    exact = arithmetic.like(X, model.W)
    sizes = np.linalg.norm(X, axis=2).max(axis=1)[:, None]
    moves = (canonical.mean_tokens(model, exact) - exact[:, -1:]).reshape(count, unknowns) / sizes
    answers = (meter.ask(X) - offset - matmul(X[:, -1], linear)) / sizes
    v, deviations = _fit(moves, answers)
    v = v.reshape(model.heads, *linear.shape)
    whole = canonical.replace(model, v=v, skip=linear - v.sum(axis=0), offset=offset)
    v_errors = arithmetic.norms(deviations.reshape(model.heads, width))
    errors = dataclasses.replace(scalar.errors, v=np.maximum(v_errors, scalar.errors.v))
    return Candidate(whole, errors, scalar.diagnostics)


def through(whole: Candidate, readout: np.ndarray) -> Candidate:
    """The scalar candidate that a unit readout sees. Errors are already those of one output."""
    return dataclasses.replace(whole, model=canonical.read_out(whole.model, readout))


def _sequences(problem: Problem, model: canonical.Attention, count: int) -> np.ndarray:
    """Mostly saturated sequences, on which errors in W do not matter.

    Heads with proportional W saturate alike, so if there may be any, half are left soft.
    """
    rng, rough = problem.rng, canonical.replace(model, digits=None)
    sizes = telling_sizes(rough, problem.survey.scale)
    if not model.heads:
        return rng.standard_normal((count, _LENGTH, model.width))
    u, q = sizes[rng.integers(model.heads, size=count)].T
    directions = canonical.score_matrices(rough).reshape(model.heads, -1)
    overlaps = directions @ directions.T
    lengths = np.sqrt(np.diag(overlaps))
    alike = np.triu(abs(overlaps) > 0.9 * np.outer(lengths, lengths), 1).any()
    u = u * np.where(alike & (np.arange(count) % 2 == 0), 2, 100)
    X = rng.standard_normal((count, _LENGTH, model.width))
    X[:, -1] *= q[:, None]
    X[:, :-1] = X[:, -1:] + u[:, None, None] * X[:, :-1]
    return X


def _fit(features: np.ndarray, answers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Least squares, and the standard error of each row of the solution for one output."""
    count, unknowns = features.shape
    if unknowns == 0:
        return answers[:0], np.zeros(0)
    rough = arithmetic.to_float(features)
    factor = scipy.linalg.cholesky(rough.T @ rough, check_finite=False)
    if arithmetic.is_exact(features):
        solution = arithmetic.least_squares(features, answers)
    else:
        # The normal equations are several times faster than QR; a second pass mends their rounding.
        solution = np.zeros((unknowns, answers.shape[1]))
        for _ in range(2):
            right = features.T @ (answers - features @ solution)
            solution += scipy.linalg.cho_solve((factor, False), right, check_finite=False)
    noise = rms(answers - matmul(features, solution)) * (count / (count - unknowns)) ** 0.5
    inverse = scipy.linalg.lapack.dtrtri(factor, overwrite_c=True)[0]
    return solution, np.array([norm(row) for row in inverse]) * noise
