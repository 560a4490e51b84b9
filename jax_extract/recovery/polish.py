"""Refine a small model on fresh, ordinary queries, until the aim is met or the noise is reached."""

import numpy as np

from jax_extract import canonical
from jax_extract.arithmetic import norm, norms
from jax_extract.canonical import Attention
from jax_extract.engine.meter import Meter
from jax_extract.engine.queries import Pairs
from jax_extract.recovery.check import telling_sizes
from jax_extract.recovery.descent import Fit, Samples, descend
from jax_extract.recovery.method import Candidate, Errors, Problem

SAFETY = 2.5
"""An aim is safely met when the expected error is this many times under it."""

_MOST_UNKNOWNS = 3000
"""Beyond this a dense Jacobian is too slow, and heads are measured again instead."""

_ROUNDS = 3
COPIES = (1, 2, 5)


def can_polish(heads: int, width: int) -> bool:
    return 0 < heads * width * (width + 2) <= _MOST_UNKNOWNS


def polish(problem: Problem, candidate: Candidate) -> Candidate:
    """Fit on twice as many queries as unknowns; double them while that would reach the aim."""
    unknowns = candidate.model.heads * candidate.model.width * (candidate.model.width + 2)
    count, samples = 2 * unknowns + 128, None
    for _ in range(_ROUNDS):
        if count + 1000 > problem.meter.ledger.remaining:
            break
        fresh = _sample(problem, candidate.model, count)
        samples = fresh if samples is None else samples + fresh
        candidate = as_candidate(descend(*_parameters(candidate.model), samples, steps=12))
        shortfall = candidate.with_uniform_heads().error * SAFETY / problem.aim
        if not 1 < shortfall < 10:
            break
        count = len(samples)
    return candidate


def as_candidate(fit: Fit) -> Candidate:
    def parts(heads: np.ndarray) -> tuple[np.ndarray, ...]:
        return heads[:, :, :-2], heads[:, :, -2], heads[:, :, -1]

    W, w, v = parts(fit.heads)
    model = Attention(W, v, w=w, skip=fit.linear[:-1] - v.sum(axis=0), offset=fit.linear[-1])
    W, w, v = map(norms, parts(fit.head_errors))
    return Candidate(model, Errors(W, w, v, norm(fit.linear_errors[:-1]), fit.linear_errors[-1]))


def within_reach(meter: Meter, u: np.ndarray, q: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Shrink each pair whose tokens q+u or q would be over the cap."""
    largest = np.maximum(np.linalg.norm(u + q, axis=-1), np.linalg.norm(q, axis=-1))
    shrink = np.maximum(1, largest / meter.reach)[..., None]
    return u / shrink, q / shrink


def _parameters(model: Attention) -> tuple[np.ndarray, np.ndarray]:
    heads = np.concatenate([canonical.score_matrices(model), model.v[:, :, None]], axis=2)
    return heads, np.append(model.skip + model.v.sum(axis=0), model.offset)


def _sample(problem: Problem, model: Attention, count: int) -> Samples:
    """Queries at each head's own size, a quarter of them saturated, and some of one token."""
    rng, meter, width = problem.rng, problem.meter, model.width
    sizes = telling_sizes(model, problem.survey.scale)[rng.integers(model.heads, size=count)]
    sizes[:, 0] *= rng.choice([1, 2, 3, 10], count)
    sizes = np.concatenate(
        [sizes, np.resize([[0, 0], [0, max(problem.survey.scale, 1)]], (4 * width + 8, 2))]
    )
    copies = np.where(sizes[:, 0] > 0, rng.choice(COPIES, len(sizes)), 0)
    u, q = within_reach(meter, *(sizes.T[:, :, None] * rng.standard_normal((2, len(sizes), width))))
    answers = np.empty(len(sizes))
    answers[copies == 0] = meter.ask(q[copies == 0, None])
    for m in COPIES:
        at = np.flatnonzero(copies == m)
        answers[at] = meter.ask(Pairs(u, q, at, at, (m,)))[:, 0]
    return Samples(u, q, copies, answers, problem.survey.noise_at(np.hypot(*sizes.T)))
