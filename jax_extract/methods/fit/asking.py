"""The queries of a fit: random at first, and then steered by the heads that are known."""

import numpy as np
import scipy.optimize
from jaxtyping import Float

from jax_extract.checking import steering
from jax_extract.methods.fit.descent import Student
from jax_extract.methods.fit.samples import Samples
from jax_extract.model.attention import Attention
from jax_extract.numerics.significance import TINY
from jax_extract.survey.problem import Problem

_TRIPLES_AT_RANDOM, _TRIPLES_STEERED = 1 / 3, 0.1
"""The share of queries with two copies of q. Pairs show the most, but only a third token tells
(W, v) from (−W, −v), which matters most while heads are sought."""

_NEAR, _NEAREST = 0.25, 0.1
"""The share of random pairs whose x is near q, and the least step: heads that are ten times too
sharp for the others are soft on those."""

_STEERED_AT_ONCE = 1024
"""Pairs whose tries stay in a core's cache."""

_QUIETEST = 0.02
"""No answer is trusted to under this share of the mean variance: the student errs by as much."""


def token_size(problem: Problem) -> float:
    """The RMS entry of every token. It stays legal when it is rounded."""
    return min(
        problem.survey.scale, problem.view.domain.room * (1 - float(problem.view.box.epsilon))
    )


def random_pairs(problem: Problem, count: int) -> Float[np.ndarray, "count 2 width"]:
    X = problem.rng.standard_normal((count, 2, problem.width))
    return token_size(problem) * steering.NATURAL(X)


def ask_at_random(problem: Problem, count: int) -> Samples:
    X, rng = random_pairs(problem, count), problem.rng
    steps = np.where(rng.random(count) < _NEAR, _NEAREST ** rng.random(count), 1)[:, None]
    X[:, 0] = token_size(problem) * steering.NATURAL(
        steps * X[:, 0] + (1 - steps**2) ** 0.5 * X[:, 1]
    )
    return _ask(problem, X, _TRIPLES_AT_RANDOM)


def ask_steered(problem: Problem, model: Attention, errors: np.ndarray, count: int) -> Samples:
    """Each head gets pairs in proportion to the square of its error."""
    rng, shares = problem.rng, errors**2 + TINY
    owners = rng.choice(model.heads, count, p=shares / shares.sum())
    parts = np.array_split(owners, -(-count // _STEERED_AT_ONCE))
    X = [steering.telling_pairs(model, token_size(problem), each, rng).X for each in parts]
    return _ask(problem, np.concatenate(X), _TRIPLES_STEERED)


def tied(problem: Problem, samples: Samples) -> Samples:
    """With no way round a norm, if the survey found none.

    The search is allowed one, since a head of the wrong sign would otherwise call in helpers.
    """
    closed = problem.survey.norm and not problem.survey.residual
    return samples._replace(bypass=0 * samples.bypass) if closed else samples


def reweighted(student: Student, samples: Samples) -> Samples:
    """With the noise that the student's misfits show: a fixed part, and one that is relative."""
    own = student.samples
    squares = np.mean(student.misfits**2, axis=1) / own.weights**2
    unit, size = squares.mean() + TINY, np.mean(own.answers**2) + TINY

    def terms(answers: np.ndarray) -> np.ndarray:
        return np.column_stack([np.ones(len(answers)), np.mean(answers**2, axis=1) / size])

    parts = scipy.optimize.nnls(terms(own.answers), squares / unit)[0]
    return samples._replace(weights=(unit * (terms(samples.answers) @ parts + _QUIETEST)) ** -0.5)


def _ask(problem: Problem, X: np.ndarray, triples: float) -> Samples:
    survey, view, rng, count = problem.survey, problem.view, problem.rng, len(X)
    if survey.norm and survey.residual:  # Only a token's size tells the two ways through apart.
        X = X * rng.uniform(0.25, 1, (count, 1, 1))
    X = X.astype(view.box.dtype).astype(float)  # So that the rounding of tokens is not noise.
    lengths = np.unique(copies := 1 + (rng.random(count) < triples))
    found = view.ask_each(*(X[copies == m][:, [0] + [1] * m] for m in lengths))
    answers = np.empty((count, found[0].shape[1]))
    answers[np.argsort(copies, kind="stable")] = np.concatenate(found)
    x, q = (survey.norm(X) if survey.norm else X / survey.scale).swapaxes(0, 1)
    bypass = X[:, 1] / survey.scale
    weights = np.full(count, 1 / survey.noise)
    return Samples(
        x - q, np.insert(q, view.width, 1, axis=1), copies * 1.0, bypass, answers, weights
    )
