"""How every stage probes the black box: it subtracts what is known, and turns gates into scores.

Whatever the heads are, f([q]) = offset + (skip + Σ_h v_h)·q. In the answer to [q+u, q, …, q] with
m copies of q, each head adds (u·v_h) σ(u·b_h(q) − log m) to that.

A gate is the logistic function of a score. Inverting it multiplies noise by 4·cosh²(score/2), so
probes are sized to keep scores small.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from jax_extract.engine.queries import Pairs, paired_dot
from jax_extract.engine.store import by_length, in_order
from jax_extract.engine.view import View
from jax_extract.model import formula
from jax_extract.model.attention import Attention
from jax_extract.model.estimate import Errors, Estimate
from jax_extract.numerics import geometry
from jax_extract.numerics.arithmetic import rms
from jax_extract.survey.problem import Problem

_LARGE = 1e3  # Times the natural size. Such tokens outgrow fixed noise and the offset's rounding.

PILOT = 12  # Probes that choose a size, or are held out to measure an error: enough for 20%.
WIDER = 2.5  # Test probes are this much larger than real ones, so a few meet any trouble first.
READABLE = 4.5  # Beyond this score, the logit multiplies the noise by 100 or more.
SHRINK = 8.0  # How much smaller the next probe is when the last one saturated.

_SATURATED = 12.0  # What a score is taken to be when noise has pushed its gate past 0 or 1.
_TRIES = 10  # Of shrinking, which covers nine decades.
_MOST_GROWTH = 30  # A probe grows no more than this at once, in case its scores were only noise.


class Residual(NamedTuple):
    """Answers to pairs, less those of the `known` model. They hold only the other heads' terms."""

    view: View
    known: Attention

    def during(self, stage: str) -> "Residual":
        return Residual(self.view.during(stage), self.known)

    async def ask(self, u: np.ndarray, q: np.ndarray, copies: int = 1) -> np.ndarray:
        """Asks each row of u with the same row of q. A single row stands for all."""
        u, q = np.atleast_2d(u, q)
        rows, columns = np.broadcast_arrays(np.arange(len(u)), np.arange(len(q)))
        return await self.ask_pairs(Pairs(u, q, rows, columns, (copies,)))

    async def ask_pairs(self, pairs: Pairs) -> np.ndarray:
        """Asks pairs that have one number of copies."""
        (answers,) = await self.view.answers(pairs)
        return (answers - predict(self.known, pairs))[:, 0]

    def ask_mixed(self, u: np.ndarray, q: np.ndarray, copies: np.ndarray) -> np.ndarray:
        """Asks each row of u and q at once, with its own number of copies."""
        batches = by_length(u, q, copies)
        answers = in_order(self.view.ask_each(*batches), copies)
        return answers - in_order([predict(self.known, each) for each in batches], copies)


def predict(model: Attention, pairs: Pairs) -> np.ndarray:
    """Returns a model's answers [pairs, copies], without writing out the sequences."""
    values = model.v
    one_token = model.offset + pairs.q @ (model.skip + values.sum(axis=0))
    answers = np.repeat(one_token[pairs.columns, None], len(pairs.copies), axis=1)
    vectors = formula.score_vectors(model.score_factors, pairs.q)
    for b, v in zip(vectors.swapaxes(0, 1), values, strict=True):
        scores = paired_dot(pairs.u, b, pairs.rows, pairs.columns)[:, None]
        answers += (pairs.u @ v)[pairs.rows, None] * expit(scores - np.log(pairs.copies))
    return answers


def read_linear_part(problem: Problem) -> Estimate:
    """Returns the model with no heads that gives the one-token answers."""
    view = problem.view
    width = problem.width
    size = min(_LARGE * max(problem.survey.scale, 1), view.domain.room)
    repeats = 1 + PILOT // width  # Narrow tokens still get a dozen answers to average.
    tokens = size * np.concatenate([geometry.simplex(problem.rng, width) for _ in range(repeats)])
    fresh = view.domain.draw(problem.rng, size, PILOT, 1)
    zeros = np.zeros((PILOT // 2, 1, width))
    at_zero, answers, held_out = view.ask_each(zeros, tokens[:, None], fresh)
    offset = at_zero.mean()
    linear = tokens.T @ (answers - offset) / (len(tokens) * size**2)
    model = Attention(np.zeros((0, width, width)), np.zeros((0, width)), skip=linear, offset=offset)
    error = rms(held_out - model(fresh)) / size + view.box.epsilon * rms(linear)
    offset_error = at_zero.std() + problem.survey.relative_noise * abs(offset)
    if problem.survey.rounded:  # Every answer to a zero token is then rounded the same way.
        offset_error = max(offset_error, problem.survey.noise)
    return Estimate(model, Errors.even(width, linear=error, offset=offset_error))


def scores_from(gates: np.ndarray) -> np.ndarray:
    """Inverts the logistic function."""
    return np.clip(logit(np.clip(np.nan_to_num(gates), 0, 1)), -_SATURATED, _SATURATED)


def as_at_zero(errors: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Returns the errors of these scores as they would be at a score of zero."""
    return errors / np.cosh(np.minimum(abs(scores), 2 * READABLE) / 2) ** 2


async def fit_size(scores_at: Callable, size: float, target: float, most: float) -> float:
    """Returns the probe size, up to `most`, at which `await scores_at(size)` has this RMS."""
    for _ in range(_TRIES):
        scores = await scores_at(size)
        if abs(scores).max() < READABLE:
            return min(most, size * target / max(rms(scores), target / _MOST_GROWTH))
        size /= SHRINK
    return size
