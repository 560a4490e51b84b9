"""Whole heads fitted to answers, through JAX's derivatives of the model."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jax_extract.engine.queries import Pairs
from jax_extract.engine.view import View
from jax_extract.model.attention import Attention
from jax_extract.model.estimate import Errors, Estimate
from jax_extract.model.formula import Factored
from jax_extract.numerics import gauss_newton as solver

_COPIES = (1, 2, 5)
"""Of q. Several lengths tell (W, v) from (−W, −v), and each one more costs a compilation."""


class Samples(NamedTuple):
    """Answers to [q+u, q, …, q] with so many `copies` of q, and the noise to expect in each."""

    u: Float[np.ndarray, "count width"]
    q: Float[np.ndarray, "count width"]
    copies: Float[np.ndarray, " count"]
    answers: Float[np.ndarray, " count"]
    noise: Float[np.ndarray, " count"]


class Fit(NamedTuple):
    """`misfit` is the RMS residual in units of the expected noise."""

    estimate: Estimate
    misfit: float


def legal_copies(view: View) -> list[int]:
    return [copies for copies in _COPIES if copies < view.domain.max_length]


def by_length(u: np.ndarray, q: np.ndarray, copies: np.ndarray) -> list[Pairs]:
    """Pairs of each length. `in_order` puts their answers back in the order of the rows."""
    rows = {int(m): np.flatnonzero(copies == m) for m in np.unique(copies)}
    return [Pairs(u, q, at, at, (m,)) for m, at in rows.items()]


def in_order(answers: list[np.ndarray], copies: np.ndarray) -> np.ndarray:
    return np.concatenate(answers)[np.argsort(np.argsort(copies, kind="stable")), 0]


def fit(start: Attention, samples: Samples, *, steps: int, damping: float = 0.0) -> Fit:
    """Descend from a start. The options are those of the solver."""
    batch = jax.tree.map(lambda array: array[None].astype(float), samples)
    found = solver.minimise(
        misfit,
        _point(start)[None],
        batch,
        steps=steps,
        damping=damping,
        most_dense=solver.MOST_DENSE,
    )
    model = _model_at(found.points[0], start.width)
    return Fit(Estimate(model, _errors(found.deviations[0], start.width)), found.misfits[0])


def misfit(point: Array, sample: Samples) -> Array:
    """m copies of q weigh as one whose score is higher by log m."""
    X = jnp.stack([sample.q + sample.u, sample.q])[None]
    bias = jnp.log(jnp.array([1.0, sample.copies]))
    answer = _model_at(point, len(sample.q)).answer(X, bias=bias)[0]
    return (answer - sample.answers) / sample.noise


def unknowns(heads: int, width: int) -> int:
    return heads * width * (width + 2) + width + 1


def _point(model: Attention) -> np.ndarray:
    """Each head's [W | w | v], then skip + Σ v_h and the offset."""
    heads = np.concatenate([model.scoring, model.v[:, :, None]], axis=2)
    return np.concatenate([heads.ravel(), model.skip + model.v.sum(axis=0), [model.offset]])


def _model_at(point: Array | np.ndarray, width: int) -> Attention:
    heads, linear = point[: -width - 1].reshape(-1, width, width + 2), point[-width - 1 : -1]
    v = heads[:, :, -1:]
    skip = linear[:, None] - v.sum(axis=0)
    return Attention.of(
        Factored(None, heads[:, :, :-1]), Factored(None, v), skip, point[-1:], scalar=True
    )


def _errors(spreads: np.ndarray, width: int) -> Errors:
    heads, linear = spreads[: -width - 1].reshape(-1, width, width + 2), spreads[-width - 1 : -1]
    return Errors(heads[:, :, :-2], heads[:, :, -2], heads[:, :, -1], linear, spreads[-1])
