"""Tighter bounds on each head's errors, from vector answers.

The usual bound blames a whole residual, noise included, on one head. A model from rough vector
answers is far better than that. Here the noise is averaged away, and each part of each head is
looked at where little else shows. For a head that gives x the weight g in [x, q], with u = x − q:

- An error δ in its score moves the answer by δ·g(1 − g)·u·v_h, a known direction.
- If all other heads ignore x, an error in v_h is all that is wrong with f([x, q]) − f([q]).
"""

import numpy as np
from jaxtyping import Float
from scipy.special import expit

from jax_extract.arithmetic import rms
from jax_extract.engine.view import View
from jax_extract.model import formula
from jax_extract.model.attention import Attention
from jax_extract.model.formula import Factored
from jax_extract.model.norm import Norm
from jax_extract.model.positions import turned
from jax_extract.recovery.estimate import Estimate
from jax_extract.recovery.method import Problem
from jax_extract.recovery.significance import TINY

PROBES = 16
"""For each part of each head. They give its bound to about 20%."""

MARGIN = 1 + 2 / (2 * PROBES) ** 0.5
"""Two deviations of such a bound. These are so tight that one which fell short would let a model
pass that is just over the tolerance."""

QUERIES_A_HEAD = 3 * PROBES
"""In one repeat: two tokens for the scores, and two tokens and one for the values."""

_NUDGE = 0.05
"""The share by which entries are moved to change their rounding: several steps of bfloat16."""

_DECIDED = 4.0
"""A score at which a head gives a token 2% of its weight, or 98%."""

_PUSHES = 4
"""Newton steps towards the wanted scores. Each is undone a little by the return to natural size."""


def mean_residual(
    view: View, model: Attention, X: np.ndarray, repeats: int, rng: np.random.Generator
) -> np.ndarray:
    """Over sequences close to X. Rounding and noise differ between those, and errors do not."""
    total = np.zeros((len(X), model.outputs or 1))
    for _ in range(repeats):
        near = X * rng.uniform(1 - _NUDGE, 1, X.shape)
        total += view.ask(near) - model(near)
    return total / repeats


def head_bounds(problem: Problem, estimate: Estimate, repeats: int) -> Float[np.ndarray, " parts"]:
    """The relative error of each head's scores, and then of its values, if it alone is to blame."""
    model, rng, view = estimate.model, problem.rng, problem.view.but(readout=None)
    sizes, values, _ = estimate.yardsticks
    size = min(problem.survey.scale, view.domain.room)
    owner = np.eye(model.heads, dtype=bool).repeat(PROBES, axis=0)

    def asked(wanted: np.ndarray) -> tuple[np.ndarray, ...]:
        """Pairs, with their steps, the squares of their last token, and their owners' weights."""
        X = _pairs(model, wanted, size, rng)
        seen = model.normalised(X)
        scores = formula.scores(model.parameters.scoring, seen, model.positions)[..., 0]
        return X, seen[:, 0] - seen[:, 1], np.mean(seen[:, 1] ** 2, axis=1), expit(scores[owner])

    def ratios(residuals: np.ndarray, sensitivities: np.ndarray) -> np.ndarray:
        parts = zip(
            *(np.split(each, model.heads) for each in (residuals, sensitivities)), strict=True
        )
        return np.array([rms(residual) / (rms(felt) + TINY) for residual, felt in parts])

    X, steps, last, weights = asked(np.where(owner, 0.0, -_DECIDED))
    along = (steps.reshape(model.heads, PROBES, -1) @ model.v).reshape(len(X), -1)
    felt = weights * (1 - weights) * np.vecdot(along, along) ** 0.5
    # The error may lie in W or in w: whichever shows less.
    felt *= np.sqrt(np.mean(steps**2, axis=1) * np.minimum(last, 1))
    along /= np.linalg.norm(along, axis=1, keepdims=True) + TINY
    scoring = ratios(np.vecdot(mean_residual(view, model, X, repeats, rng), along), felt)

    X, steps, _, weights = asked(np.where(owner, _DECIDED, -_DECIDED))
    pair, single = (mean_residual(view, model, each, repeats, rng) for each in (X, X[:, 1:]))
    mixing = ratios(pair - single, weights * np.sqrt(np.mean(steps**2, axis=1)))
    return MARGIN * np.concatenate([scoring / sizes, mixing / values])


def _pairs(
    model: Attention, wanted: np.ndarray, size: float, rng: np.random.Generator
) -> np.ndarray:
    """Random [x, q] with entries of this size, moved until each head scores x about as wanted."""
    X, natural = rng.standard_normal((len(wanted), 2, model.width)), Norm("rms", 0.0)
    (keys, queries), positions = model.parameters.scoring, model.positions
    for _ in range(_PUSHES):
        X = size * natural(X)
        seen = model.normalised(X)
        z = formula.score_vectors(Factored(None, queries), seen[:, 1])
        z = (turned(z, positions.angles) if positions else z).swapaxes(0, 1)
        b = (z if keys is None else z @ keys.swapaxes(1, 2)).swapaxes(0, 1) * rms(seen) / size
        lacking = wanted - formula.scores(model.parameters.scoring, seen, positions)[..., 0]
        # A head that needs a step longer than a token must not use up the others'.
        damping = np.eye(model.heads) * (1 + lacking[..., None] ** 2) / (size**2 * model.width)
        pull = np.linalg.solve(b @ b.swapaxes(1, 2) + damping, lacking[..., None])
        X[:, 0] += (pull * b).sum(axis=1)
    return size * natural(X)
