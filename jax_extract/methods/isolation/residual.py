"""The black box with what is already known subtracted."""

import dataclasses

import numpy as np
from scipy.special import expit

from jax_extract.engine.queries import Pairs, paired_dot
from jax_extract.engine.view import View
from jax_extract.model import formula
from jax_extract.model.attention import Attention
from jax_extract.model.estimate import Errors, Estimate
from jax_extract.numerics import geometry
from jax_extract.numerics.arithmetic import rms
from jax_extract.survey.problem import Problem

PILOT = 12
"""Probes that are spent to choose a size, or held out to measure an error: enough for 20%."""

_LARGE = 1e3
"""Times the natural size. Such tokens leave the offset's rounding, and fixed noise, behind."""


@dataclasses.dataclass(frozen=True)
class Residual:
    """Answers to [q+u, q, …, q], less f([q]) and less the heads of `known`.

    With m copies of q, each head that is left contributes (u·v_h) σ(u·b_h(q) − log m).
    """

    view: View
    known: Attention

    def during(self, stage: str) -> "Residual":
        return Residual(self.view.during(stage), self.known)

    async def ask(self, u: np.ndarray, q: np.ndarray, copies: int = 1) -> np.ndarray:
        """One answer for each row of u with the same row of q. A single row stands for all."""
        u, q = np.atleast_2d(u, q)
        rows, columns = np.broadcast_arrays(np.arange(len(u)), np.arange(len(q)))
        return (await self.ask_pairs(Pairs(u, q, rows, columns, (copies,))))[0][:, 0]

    async def ask_pairs(self, *batches: Pairs) -> list[np.ndarray]:
        answers = await self.view.answers(*batches)
        return [
            each - predict(self.known, pairs) for each, pairs in zip(answers, batches, strict=True)
        ]


def predict(model: Attention, pairs: Pairs) -> np.ndarray:
    """The model's answers by the identity above, without writing out the sequences."""
    total = model.offset + pairs.q @ (model.skip + model.v.sum(axis=0))
    answers = np.repeat(total[pairs.columns, None], len(pairs.copies), axis=1)
    if model.heads:
        vectors = formula.score_vectors(model.score_factors, pairs.q)
        for b, v in zip(vectors.swapaxes(0, 1), model.v, strict=True):
            scores = paired_dot(pairs.u, b, pairs.rows, pairs.columns)[:, None]
            answers += (pairs.u @ v)[pairs.rows, None] * expit(scores - np.log(pairs.copies))
    return answers


def read_linear_part(problem: Problem) -> Estimate:
    """The headless model that gives the one-token answers f([q]) = offset + (skip + Σ v_h)·q."""
    view, width, rng = problem.view, problem.width, problem.rng
    size = min(_LARGE * max(problem.survey.scale, 1), view.domain.room)
    repeats = 1 + PILOT // width  # Narrow tokens still get a dozen answers to average.
    tokens = size * np.concatenate([geometry.simplex(rng, width) for _ in range(repeats)])
    fresh = view.domain.draw(rng, size, PILOT, 1)
    origins, answers, held_out = view.ask_each(
        np.zeros((PILOT // 2, 1, width)), tokens[:, None], fresh
    )
    offset = origins.mean()
    linear = tokens.T @ (answers - offset) / (len(tokens) * size**2)
    model = Attention(np.zeros((0, width, width)), np.zeros((0, width)), skip=linear, offset=offset)
    error = rms(held_out - model(fresh)) / size + view.box.epsilon * rms(linear)
    offset_error = origins.std() + problem.survey.relative_noise * abs(offset)
    if problem.survey.rounded:  # Every answer to a zero token is then rounded the same way.
        offset_error = max(offset_error, problem.survey.noise)
    return Estimate(model, Errors.even(width, linear=error, offset=offset_error))
