"""Values read again, once the heads' score matrices are known: for every output, in every frame.

Each output is linear in the heads' mean tokens y_h:

    f(X) = offset + (skip + Σ_h v_h)·q + Σ_h v_h·(y_h − q)

One-token queries give the first two terms, and a regression on about heads·width more the rest.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np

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
from jax_extract.numerics.arithmetic import matmul, rms, to_float
from jax_extract.numerics.geometry import simplex
from jax_extract.numerics.regression import regress
from jax_extract.numerics.significance import NOISE_FREEDOM
from jax_extract.survey.problem import Problem

_LENGTH = 3  # Two tokens cannot tell (W, v) from (−W, −v) beside a uniform head.
_SOFT = 2  # The size of scores that part alike heads.
_SATURATED = 100  # At this size, about one sequence in twenty is near enough a tie to depend on W.
_ALIKE = 0.9  # Heads whose matrices have a larger cosine mostly saturate on the same token.
_BYTES_AN_ENTRY = 48  # The regression holds about six float64 arrays of its features' size.


@dataclasses.dataclass(frozen=True)
class EveryOutput(Extension):
    """Finds the heads through one random readout, and then the values of all outputs."""

    def recover(self, problem: Problem) -> Iterator[Estimate]:
        for scalar in self.inner.recover(problem):
            yield scalar.but(partial=True)
        checking.confirm(problem, scalar)
        yield read_values(problem.through(problem.view.during("outputs").but(readout=None)), scalar)


def read_values(problem: Problem, estimate: Estimate) -> Estimate:
    """Fits v, skip and offset to what the problem's view answers, be that a number or a vector."""
    view = problem.view
    model = estimate.model
    every = frames.frames(problem, estimate)
    unknowns = model.heads * model.width
    count = unknowns + unknowns // 10 + NOISE_FREEDOM  # A tenth to spare keeps it well conditioned.
    outputs = 1 if view.readout is not None else view.box.outputs or 1
    limits.require_memory(_BYTES_AN_ENTRY * len(every) * count * (unknowns + outputs))

    by_frame = [_sequences(problem, estimate, frame, count) for frame in every]
    singles, X = (view.domain.shrink(np.concatenate(each)) for each in zip(*by_frame, strict=True))
    asked = view.ask_each(np.zeros((1, 1, model.width)), singles, X)
    (offset,), at_singles, answers = (each.reshape(len(each), outputs) for each in asked)
    linear, linear_errors = _regress(problem, model, singles, singles[:, 0], at_singles - offset)
    X_exact = arithmetic.like(X, answers)
    moves = (model.mean_tokens(X_exact) - X_exact[:, -1:]).reshape(len(X), unknowns)
    v, v_errors = _regress(problem, model, X, moves, answers - offset - matmul(X[:, -1], linear))
    v = v.reshape(model.heads, model.width, outputs)

    model = model.but(
        value_factors=Factored(None, v),
        skip_weights=linear - v.sum(axis=0),
        output_bias=offset,
        scalar=asked[0].ndim == 1,
    )
    errors = estimate.errors._replace(
        v=v_errors.reshape(v.shape[:2]), linear=linear_errors, offset=problem.survey.noise
    )
    return estimate.but(model=model, errors=errors)


def _sequences(
    problem: Problem, estimate: Estimate, frame: np.ndarray | None, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns one-token sequences, and longer ones that are saturated, so errors in W do no harm.

    Heads with proportional W saturate alike, so if there may be any, half are left soft.
    """
    rng = problem.rng
    model = canonical.in_floats(estimate.rescaled(frame).model)
    # Tokens of a lopsided frame must grow until their smallest coordinates stand clear of noise.
    growth = 1.0 if frame is None else frame.max() / frame.min()
    scale = frames.scale_in(problem, frame)
    singles = _SATURATED * max(scale * growth, 1) * simplex(rng, model.width)[:, None]
    X = rng.standard_normal((count, _LENGTH, model.width))
    if model.heads:
        u_sizes, q_sizes = informative_sizes(model, scale)[rng.integers(model.heads, size=count)].T
        soft = (np.arange(count) % 2 == 0) & (frame is None and _has_alike_heads(model))
        u_sizes *= np.where(soft, _SOFT, _SATURATED * growth)
        X[:, -1] *= q_sizes[:, None]
        X[:, :-1] = X[:, -1:] + u_sizes[:, None, None] * X[:, :-1]
    return frames.sent(singles, frame), frames.sent(X, frame)


def _has_alike_heads(model: Attention) -> bool:
    flat = model.scoring.reshape(model.heads, -1)
    lengths = np.linalg.norm(flat, axis=1)
    return bool(np.triu(abs(flat @ flat.T) > _ALIKE * np.outer(lengths, lengths), 1).any())


def _regress(
    problem: Problem, model: Attention, X: np.ndarray, features: np.ndarray, answers: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Weights each answer by the noise of its sequence. Also returns each row's standard error."""
    count, unknowns = features.shape
    if unknowns == 0:
        return answers[:0], np.zeros(0)
    growth = to_float(frames.noise_of(problem, model, X) / problem.survey.noise)[:, None]
    features = arithmetic.like(features, answers) / growth
    answers = answers / growth
    found = regress(to_float(features), to_float(answers))
    solution = found.solution
    if arithmetic.is_exact(answers):
        solution = arithmetic.least_squares(features, answers)
    misfit = rms(answers - matmul(features, solution)) * (count / (count - unknowns)) ** 0.5
    return solution, np.sqrt(found.variances) * max(misfit, problem.survey.noise)
