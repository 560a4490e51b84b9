"""Values read again, once the heads' score matrices are known: for every output, in every frame.

Each output is linear in the heads' mean tokens y_h:

    f(X) = offset + (skip + Σ_h v_h)·q + Σ_h v_h·(y_h − q)

One-token queries give the first two terms, and a least-squares fit on about H·d more the rest.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np
import scipy.linalg

from jax_extract import checking
from jax_extract.checking import frames
from jax_extract.checking.probes import informative_sizes
from jax_extract.common import limits
from jax_extract.methods.base import Extension
from jax_extract.model import canonical
from jax_extract.model.attention import Attention
from jax_extract.model.estimate import Estimate
from jax_extract.model.formula import Factored
from jax_extract.numerics import arithmetic
from jax_extract.numerics.arithmetic import matmul, rms
from jax_extract.numerics.geometry import simplex
from jax_extract.numerics.significance import NOISE_FREEDOM
from jax_extract.survey.problem import Problem

_LENGTH = 3
"""Two tokens cannot tell (W, v) from (−W, −v) beside a uniform head."""

_SOFT, _SATURATED = 2, 100
"""Sizes of scores. At the second, one sequence in twenty or so is near enough a tie to feel W."""

_ALIKE = 0.9
"""Heads whose matrices have a larger cosine mostly saturate on the same token."""


@dataclasses.dataclass(frozen=True)
class EveryOutput(Extension):
    """Find the heads through one random readout, and then the values of all outputs."""

    def recover(self, problem: Problem) -> Iterator[Estimate]:
        for scalar in self.inner.recover(problem):
            yield scalar.but(partial=True)
        checking.confirm(problem, scalar)
        yield read_values(problem.through(problem.view.during("outputs").but(readout=None)), scalar)


def read_values(problem: Problem, estimate: Estimate) -> Estimate:
    """Fit v, skip and offset to what the problem's view answers, be that a number or a vector."""
    view, model, width = problem.view, estimate.model, problem.width
    every, unknowns = frames.frames(problem, estimate), model.heads * width
    count = unknowns + unknowns // 10 + NOISE_FREEDOM  # A tenth to spare keeps it well conditioned.
    outputs = 1 if view.readout is not None else view.box.outputs or 1
    limits.require_memory(3 * 8 * len(every) * count * (unknowns + outputs))

    tokens, X = (
        view.domain.shrink(np.concatenate(parts))
        for parts in zip(
            *(_sequences(problem, estimate, frame, count) for frame in every), strict=True
        )
    )
    batches = view.ask_each(np.zeros((1, 1, width)), tokens, X)
    (offset,), ones, answers = (each.reshape(len(each), outputs) for each in batches)
    linear, linear_errors = _fit(
        problem, model, tokens, arithmetic.like(tokens[:, 0], model.W), ones - offset
    )
    exact = arithmetic.like(X, model.W)
    moves = (model.mean_tokens(exact) - exact[:, -1:]).reshape(len(X), unknowns)
    v, v_errors = _fit(problem, model, X, moves, answers - offset - matmul(X[:, -1], linear))
    v = v.reshape(model.heads, width, outputs)

    whole = model.but(
        value_factors=Factored(None, v),
        skip_weights=linear - v.sum(axis=0),
        output_bias=offset,
        scalar=batches[0].ndim == 1,
    )
    errors = estimate.errors._replace(v=v_errors.reshape(model.heads, width), linear=linear_errors)
    return estimate.but(model=whole, errors=errors._replace(offset=problem.survey.noise))


def _sequences(
    problem: Problem, estimate: Estimate, frame: np.ndarray | None, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """One-token sequences, and longer ones that are mostly saturated, so errors in W do not matter.

    Heads with proportional W saturate alike, so if there may be any, half are left soft.
    """
    rng, model = problem.rng, canonical.in_floats(estimate.rescaled(frame).model)
    # Tokens of a lopsided frame must grow until their smallest coordinates stand clear of noise.
    growth = 1.0 if frame is None else frame.max() / frame.min()
    scale = frames.scale_in(problem, frame)
    tokens = _SATURATED * max(scale * growth, 1) * simplex(rng, model.width)[:, None]
    X = rng.standard_normal((count, _LENGTH, model.width))
    if model.heads:
        u, q = informative_sizes(model, scale)[rng.integers(model.heads, size=count)].T
        soft = (np.arange(count) % 2 == 0) & (frame is None and _has_alike_heads(model))
        X[:, -1] *= q[:, None]
        depths = np.where(soft, _SOFT, _SATURATED * growth)
        X[:, :-1] = X[:, -1:] + (u * depths)[:, None, None] * X[:, :-1]
    return frames.sent(tokens, frame), frames.sent(X, frame)


def _has_alike_heads(model: Attention) -> bool:
    directions = model.scoring.reshape(model.heads, -1)
    overlaps = directions @ directions.T
    lengths = np.sqrt(np.diag(overlaps))
    return bool(np.triu(abs(overlaps) > _ALIKE * np.outer(lengths, lengths), 1).any())


def _fit(
    problem: Problem, model: Attention, X: np.ndarray, features: np.ndarray, answers: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Least squares weighted by the noise of X, and each row's standard error for one output."""
    count, unknowns = features.shape
    if unknowns == 0:
        return answers[:0], np.zeros(0)
    growth = frames.noise_of(problem, model, X)[:, None] / problem.survey.noise
    features, answers = (each / arithmetic.to_float(growth) for each in (features, answers))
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
    misfit = rms(answers - matmul(features, solution)) * (count / (count - unknowns)) ** 0.5
    inverse = scipy.linalg.lapack.dtrtri(factor, overwrite_c=True)[0]
    return solution, np.linalg.norm(inverse, axis=1) * max(misfit, problem.survey.noise)
