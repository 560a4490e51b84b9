"""The black box with what is already known subtracted."""

import dataclasses

import numpy as np
from scipy.special import expit

from jax_extract import canonical
from jax_extract.arithmetic import rms
from jax_extract.canonical import Attention
from jax_extract.engine.meter import Meter
from jax_extract.engine.queries import Pairs, paired_dot
from jax_extract.recovery import geometry
from jax_extract.recovery.method import Candidate, Errors, Problem


@dataclasses.dataclass(frozen=True)
class Residual:
    """Answers to [q+u, q, …, q], less f([q]) and less the heads of `known`.

    With m copies of q, each head that is left contributes (u·v_h) σ(u·b_h(q) − log m).
    """

    meter: Meter
    known: Attention

    def ask(self, u: np.ndarray, q: np.ndarray, copies: int = 1) -> np.ndarray:
        """One answer for each row of u with the same row of q. A single row stands for all."""
        u, q = np.atleast_2d(u, q)
        rows, columns = np.broadcast_arrays(np.arange(len(u)), np.arange(len(q)))
        return self.ask_pairs(Pairs(u, q, rows, columns, (copies,)))[:, 0]

    def ask_pairs(self, pairs: Pairs) -> np.ndarray:
        return self.meter.ask(pairs) - predict(self.known, pairs)


def predict(model: Attention, pairs: Pairs) -> np.ndarray:
    """The model's answers, without writing out the sequences."""
    total = model.offset + pairs.q @ (model.skip + model.v.sum(axis=0))
    answers = np.repeat(total[pairs.columns, None], len(pairs.copies), axis=1)
    for W, w, v in zip(model.W, model.w, model.v, strict=True):
        scores = paired_dot(pairs.u, pairs.q @ W.T + w, pairs.rows, pairs.columns)
        answers += (pairs.u @ v)[pairs.rows, None] * expit(scores[:, None] - np.log(pairs.copies))
    return answers


def read_linear_part(problem: Problem) -> Candidate:
    """The headless model that gives the one-token answers f([q]) = offset + (skip + Σ v_h)·q."""
    meter, width = problem.meter, problem.meter.width
    # Large tokens leave the offset's rounding, and any noise of a fixed size, behind.
    size = min(1e3 * max(problem.survey.scale, 1), meter.reach / width**0.5)
    tokens = size * np.concatenate(
        [geometry.simplex(problem.rng, width) for _ in range(1 + 16 // width)]
    )
    origins = meter.ask(np.zeros((8, 1, width)))
    offset = origins.mean()
    answers = meter.ask(tokens[:, None]) - offset
    linear = tokens.T @ answers / (len(tokens) * size**2)
    model = Attention(np.zeros((0, width, width)), np.zeros((0, width)), skip=linear, offset=offset)
    fresh = meter.within_reach(size * problem.rng.standard_normal((12, 1, width)))
    error = rms(meter.ask(fresh) - model(fresh)) / size + meter.epsilon * rms(linear)
    offset_error = origins.std() + problem.survey.relative_noise * abs(offset)
    return Candidate(model, Errors.headless(error, offset_error))


def with_heads(base: Candidate, *additions: Candidate) -> Candidate:
    """`base` and the heads of each addition, with the one-token answers kept as they are."""
    every = (base, *additions)
    arrays = {n: np.concatenate([getattr(each.model, n) for each in every]) for n in "Wwv"}
    errors = {n: np.concatenate([getattr(each.errors, n) for each in every]) for n in "Wwv"}
    skip = base.model.skip - arrays["v"][base.model.heads :].sum(axis=0)
    return Candidate(
        canonical.replace(base.model, skip=skip, **arrays),
        dataclasses.replace(base.errors, **errors),
    )


def one_head(matrix: np.ndarray, v: np.ndarray, errors: tuple[float, float, float]) -> Candidate:
    """A head [W | w], v with the errors of W, w and v."""
    model = Attention(matrix[None, :, :-1], v[None], w=matrix[None, :, -1])
    return Candidate(model, Errors(*np.array(errors)[:, None]))
