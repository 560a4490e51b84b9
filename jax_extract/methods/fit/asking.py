"""The queries of a fit: random at first, and then steered by the heads that are known."""

import numpy as np
import scipy.optimize
from jaxtyping import Float

from jax_extract.checking import steering
from jax_extract.engine.store import Samples
from jax_extract.model.estimate import Estimate
from jax_extract.numerics.significance import TINY
from jax_extract.survey.problem import Problem

# The share of queries with two copies of q. One copy shows the most, but only a second tells
# (W, v) from (−W, −v), which matters most while heads are sought.
_TRIPLES_AT_RANDOM = 1 / 3
_TRIPLES_STEERED = 0.1

_NEAR = 0.25  # The share of random pairs whose two tokens are close, which softens sharp heads.
_NEAREST = 0.1  # Heads ten times sharper than the others are soft at this distance.
_STEERED_AT_ONCE = 1024  # The work on so many pairs stays in a CPU's cache.
_LEAST_VARIANCE = 0.02  # Of the mean. No answer is trusted more, as the student errs by as much.


def ask_at_random(problem: Problem, count: int) -> Samples:
    """Asks pairs that favour no head."""
    rng = problem.rng
    X = steering.random_pairs(problem, count)
    distances = np.where(rng.random(count) < _NEAR, _NEAREST ** rng.random(count), 1)[:, None]
    closer = distances * X[:, 0] + (1 - distances**2) ** 0.5 * X[:, 1]
    X[:, 0] = steering.token_size(problem) * steering.NATURAL(closer)
    return _ask(problem, X, _TRIPLES_AT_RANDOM)


def ask_steered(problem: Problem, estimate: Estimate, count: int) -> Samples:
    """Asks pairs that each show much of one head, in proportion to its squared error."""
    shares = estimate.head_errors**2 + TINY
    heads = problem.rng.choice(len(shares), count, p=shares / shares.sum())
    size = steering.token_size(problem)
    X = [
        steering.steered_pairs(estimate.model, size, part, problem.rng).X
        for part in np.array_split(heads, -(-count // _STEERED_AT_ONCE))
    ]
    return _ask(problem, np.concatenate(X), _TRIPLES_STEERED)


def with_measured_noise(samples: Samples, misses: Float[np.ndarray, "fitted outputs"]) -> Samples:
    """Fits the noise, as a fixed part and a relative one, to the misses on the first rows."""
    squares = np.mean(misses**2, axis=1)
    variance = squares.mean() + TINY
    sizes = np.mean(samples.answers**2, axis=1)
    terms = np.column_stack([np.ones(len(sizes)), sizes / (sizes.mean() + TINY)])
    parts, _ = scipy.optimize.nnls(terms[: len(misses)], squares / variance)
    return samples._replace(noise=np.sqrt(variance * (terms @ parts + _LEAST_VARIANCE)))


def _ask(problem: Problem, X: Float[np.ndarray, "count 2 width"], triples: float) -> Samples:
    survey = problem.survey
    if survey.norm and survey.residual:  # Only a token's size tells the two paths apart.
        X = X * problem.rng.uniform(0.25, 1, (len(X), 1, 1))
    x, q = problem.view.box.as_received(X).swapaxes(0, 1)  # Their rounding is then not noise.
    copies = 1 + (problem.rng.random(len(X)) < triples)
    return Samples.ask(problem.view, x - q, q, copies, np.full(len(X), survey.noise))
